"""The values that transformers uses for keys that a config.json omits."""

from typing import Any

_LLAMA_DEFAULTS = {
    "vocab_size": 32_000, "max_position_embeddings": 2048, "hidden_size": 4096, "intermediate_size": 11_008,
    "num_hidden_layers": 32, "num_attention_heads": 32, "rms_norm_eps": 1e-6, "tie_word_embeddings": False,
}  # fmt: skip
_QWEN_DEFAULTS = _LLAMA_DEFAULTS | {
    "vocab_size": 151_936, "max_position_embeddings": 32_768, "intermediate_size": 22_016, "num_key_value_heads": 32,
    "use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28,
}  # fmt: skip
_MISTRAL_DEFAULTS = _LLAMA_DEFAULTS | {
    "max_position_embeddings": 131_072, "intermediate_size": 14_336, "num_key_value_heads": 8, "sliding_window": 4096,
}  # fmt: skip
_GEMMA_DEFAULTS = _LLAMA_DEFAULTS | {
    "vocab_size": 256_000, "max_position_embeddings": 8192, "hidden_size": 2304, "intermediate_size": 9216,
    "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
    "tie_word_embeddings": True, "query_pre_attn_scalar": 256, "sliding_window": 4096,
}  # fmt: skip
_GEMMA4_DEFAULTS = _GEMMA_DEFAULTS | {
    "vocab_size": 262_144, "max_position_embeddings": 131_072, "num_hidden_layers": 30, "sliding_window": 512,
    "global_head_dim": 512, "vocab_size_per_layer_input": 262_144, "hidden_size_per_layer_input": 256,
}  # fmt: skip
_QWEN3_5_DEFAULTS = _LLAMA_DEFAULTS | {
    "vocab_size": 248_320, "max_position_embeddings": 32_768, "intermediate_size": 12_288, "num_attention_heads": 16,
    "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}  # fmt: skip
DEFAULTS_BY_MODEL_TYPE: dict[str, dict[str, Any]] = {
    "gpt2": {
        "vocab_size": 50_257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
        "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True,
    },
    "llama": _LLAMA_DEFAULTS,
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
    "mistral": _MISTRAL_DEFAULTS,
    "ministral": _MISTRAL_DEFAULTS,
    "ministral3": _MISTRAL_DEFAULTS | {
        "vocab_size": 131_072, "max_position_embeddings": 262_144, "num_hidden_layers": 34, "head_dim": 128,
        "rms_norm_eps": 1e-5, "sliding_window": None,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16_384,
            "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
        },
    },
    "mixtral": _MISTRAL_DEFAULTS | {
        "rms_norm_eps": 1e-5, "sliding_window": None, "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2,
    },
    "qwen3_moe": _QWEN_DEFAULTS | {
        "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "decoder_sparse_step": 1,
        "norm_topk_prob": False,
    },
    "phi3": _LLAMA_DEFAULTS | {
        "vocab_size": 32_064, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
        "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5,
    },
    "granite": _LLAMA_DEFAULTS | {
        "embedding_multiplier": 1.0, "residual_multiplier": 1.0, "attention_multiplier": 1.0, "logits_scaling": 1.0,
    },
    "olmo3": _LLAMA_DEFAULTS | {"vocab_size": 50_304, "rms_norm_eps": 1e-5, "sliding_window": 4096, "rope_theta": 5e5},
    "olmo2": _LLAMA_DEFAULTS | {"vocab_size": 50_304, "rms_norm_eps": 1e-5},
    "smollm3": _LLAMA_DEFAULTS | {
        "vocab_size": 128_256, "max_position_embeddings": 32_768, "hidden_size": 2048, "num_hidden_layers": 36,
        "num_attention_heads": 16, "num_key_value_heads": 4, "tie_word_embeddings": True, "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
    },
    "gemma2": _GEMMA_DEFAULTS | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
    "gemma3_text": _GEMMA_DEFAULTS | {
        "vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 6,
    },
    "gemma4_text": _GEMMA4_DEFAULTS,
    "gemma4_unified_text": _GEMMA4_DEFAULTS | {
        "max_position_embeddings": 262_144, "sliding_window": 1024, "hidden_size_per_layer_input": 0,
    },
    "qwen3_5_text": _QWEN3_5_DEFAULTS,
    "qwen3_5_moe_text": _QWEN3_5_DEFAULTS | {
        "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256,
        "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    },
    "gpt_neox": {
        "vocab_size": 50_432, "max_position_embeddings": 2048, "hidden_size": 6144, "intermediate_size": 24_576,
        "num_hidden_layers": 44, "num_attention_heads": 64, "layer_norm_eps": 1e-5, "tie_word_embeddings": False,
        "rotary_emb_base": 1e4, "rotary_pct": 0.25, "attention_bias": True, "use_parallel_residual": True,
        "hidden_act": "gelu",
    },
}  # fmt: skip
