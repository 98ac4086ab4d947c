"""Tiny random checkpoints saved by transformers, whose outputs are the reference for rage's."""

import copy
import json

import numpy as np
import pytest
from helpers import get_token_lists, make_keys

import rage
from rage.models.hf_weights import read_checkpoint

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

GPT2_CONFIG = {
    "vocab_size": 31, "n_embd": 24, "n_inner": 20, "n_layer": 2, "n_head": 3, "n_positions": 40, "eos_token_id": 2,
}  # fmt: skip
LLAMA_CONFIG = {
    "vocab_size": 31, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 6,
    "num_key_value_heads": 2, "max_position_embeddings": 64, "eos_token_id": 2,
}  # fmt: skip
GEMMA_CONFIG = LLAMA_CONFIG | {"head_dim": 8, "query_pre_attn_scalar": 5, "sliding_window": 5}
SLIDING_WINDOW_CONFIG = LLAMA_CONFIG | {"use_sliding_window": True, "sliding_window": 5}
LINEAR_ROPE = {"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0}
LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}  # fmt: skip
YARN_ROPE = {
    "rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16, "beta_fast": 2,
}  # fmt: skip
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.7, 3.0], "long_factor": [2.0, 4.0, 9.0]}
PHI_CONFIG = LLAMA_CONFIG | {"pad_token_id": 0, "original_max_position_embeddings": 56}
GRANITE_SCALES = {
    "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 2.0,
}  # fmt: skip
EXPERT_CONFIG = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
ALTERNATING_WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
DELTA_NET_CONFIG = LLAMA_CONFIG | {
    "head_dim": 8, "partial_rotary_factor": 0.5, "full_attention_interval": 2, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 6, "linear_value_head_dim": 4, "linear_conv_kernel_dim": 3,
}  # fmt: skip
GEMMA4_CONFIG = LLAMA_CONFIG | ALTERNATING_WINDOW | {"head_dim": 4, "global_head_dim": 16}
GEMMA4_SHARED_KV_CONFIG = GEMMA4_CONFIG | {
    "num_hidden_layers": 4, "layer_types": 2 * GEMMA4_CONFIG["layer_types"], "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True, "hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 31,
    "final_logit_softcapping": 3.0,
}  # fmt: skip
GEMMA4_EQUAL_KV_CONFIG = GEMMA4_CONFIG | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERT_CONFIG = GEMMA4_EQUAL_KV_CONFIG | {
    "hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 5, "top_k_experts": 2,
    "moe_intermediate_size": 12,
}  # fmt: skip
# The model_type and the config of each tested architecture.
ARCHITECTURES = {
    "gpt2": ("gpt2", GPT2_CONFIG),
    "llama": ("llama", LLAMA_CONFIG | {"tie_word_embeddings": True}),
    "llama3": (
        "llama",
        LLAMA_CONFIG | {"head_dim": 16, "rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    ),
    "qwen2": ("qwen2", LLAMA_CONFIG | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen3": ("qwen3", LLAMA_CONFIG | {"head_dim": 8}),
    "linear": ("llama", LLAMA_CONFIG | {"rope_parameters": LINEAR_ROPE}),
    "yarn": ("qwen3", SLIDING_WINDOW_CONFIG | {"head_dim": 16, "rope_parameters": YARN_ROPE, "max_window_layers": 1}),
    "mistral": ("mistral", LLAMA_CONFIG | {"sliding_window": 5}),
    "ministral": (
        "ministral",
        LLAMA_CONFIG | {"head_dim": 4, "sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "ministral3": (
        "ministral3",
        LLAMA_CONFIG | {"head_dim": 8, "rope_parameters": YARN_ROPE | {"llama_4_scaling_beta": 0.5}},
    ),
    "mixtral": ("mixtral", LLAMA_CONFIG | {"num_local_experts": 4, "sliding_window": 5}),
    "qwen3_moe": ("qwen3_moe", SLIDING_WINDOW_CONFIG | EXPERT_CONFIG | {"head_dim": 8, "mlp_only_layers": [0]}),
    "phi3": ("phi3", PHI_CONFIG | {"sliding_window": 5}),
    "phi4": (
        "phi3",
        PHI_CONFIG | {"hidden_size": 48, "partial_rotary_factor": 0.75, "rope_parameters": LONGROPE},
    ),
    "granite": ("granite", LLAMA_CONFIG | GRANITE_SCALES),
    "olmo3": ("olmo3", LLAMA_CONFIG | ALTERNATING_WINDOW | {"head_dim": 8, "rope_scaling": YARN_ROPE}),
    "olmo2": ("olmo2", LLAMA_CONFIG),
    "smollm3": ("smollm3", SLIDING_WINDOW_CONFIG | {"no_rope_layer_interval": 2, "pad_token_id": 0, "bos_token_id": 1}),
    "gemma2": ("gemma2", GEMMA_CONFIG | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA_CONFIG | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": ("gemma4_text", GEMMA4_SHARED_KV_CONFIG),
    "gemma4_moe": ("gemma4_text", GEMMA4_EXPERT_CONFIG),
    "gemma4_unified": ("gemma4_unified_text", GEMMA4_EQUAL_KV_CONFIG),
    "qwen3_5": ("qwen3_5_text", DELTA_NET_CONFIG),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET_CONFIG | EXPERT_CONFIG | {"shared_expert_intermediate_size": 8}),
    "pythia": ("gpt_neox", LLAMA_CONFIG | {"num_attention_heads": 3, "num_key_value_heads": 3, "rotary_pct": 0.5}),
    "neox": ("gpt_neox", LLAMA_CONFIG | {"num_key_value_heads": 6, "rotary_pct": 1.0, "use_parallel_residual": False}),
}
# The default run covers the code of these through other architectures, or in test_families.py.
SLOW_ARCHITECTURES = ("phi3", "gemma4", "gemma4_unified", "qwen3_5")
ARCHITECTURE_MARKS = {name: pytest.mark.slow if name in SLOW_ARCHITECTURES else () for name in ARCHITECTURES}
VISION_CONFIG = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION_CONFIG = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 2, "out_hidden_size": 24}
# The text architecture and the other config values of each multimodal model_type.
MULTIMODAL_ARCHITECTURES = {
    "mistral3": ("ministral3", {"vision_config": VISION_CONFIG, "image_token_index": 99}),
    "gemma4": ("gemma4", {"vision_config": VISION_CONFIG | {"position_embedding_size": 4}}),
    "gemma4_unified": (
        "gemma4_unified",
        {"vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8}, "audio_config": {}},
    ),
    "qwen3_5": ("qwen3_5", {"vision_config": QWEN_VISION_CONFIG}),
    "qwen3_5_moe": ("qwen3_5_moe", {"vision_config": QWEN_VISION_CONFIG}),
}
VOCABULARY = "abcdefghijklmnopqrstuvwxyzABCDE"
INPUT_IDS = np.random.default_rng(0).integers(0, len(VOCABULARY), (2, 20))
ATTENTION_MASK = np.ones(INPUT_IDS.shape, bool)


def save_random_model(architecture, directory, dtype="float32", **save_options):
    """Save a model with seeded random weights to `directory`, and return its float32 logits for INPUT_IDS."""
    torch.manual_seed(0)
    model_type, config_values = ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(config_values))
    hf_model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    return _randomize_and_save(hf_model, directory, dtype, **save_options)


def save_random_multimodal_model(model_type, directory):
    """Save a random model with a vision tower to `directory`, and return its logits for the text INPUT_IDS."""
    torch.manual_seed(0)
    architecture, config_values = copy.deepcopy(MULTIMODAL_ARCHITECTURES[model_type])
    text_model_type, text_values = copy.deepcopy(ARCHITECTURES[architecture])
    text_config = text_values | {"model_type": text_model_type}
    config = transformers.AutoConfig.for_model(model_type, text_config=text_config, **config_values)
    hf_model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    return _randomize_and_save(hf_model, directory, "float32")


def _randomize_and_save(hf_model, directory, dtype, **save_options):
    torch_dtype = getattr(torch, dtype)
    with torch.no_grad():
        for name, weight in hf_model.named_parameters():
            # A delta net then has a time constant of about ten tokens. With one token, the model is ill-conditioned:
            # a change of 1 ulp in the weights moves transformers' own float32 logits by up to 3e-4.
            mean = -2 if name.endswith("A_log") else 0
            weight.copy_((mean + torch.randn_like(weight) * 0.4).to(torch_dtype))
        for name, buffer in hf_model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.fill_(0.75)
    logits = compute_hf_logits(hf_model)
    hf_model.to(torch_dtype).save_pretrained(directory, **save_options)
    return logits


def save_tokenizer(directory):
    """Write a GPT-2 tokenizer with one token for each character of VOCABULARY, as vocab.json and merges.txt."""
    (directory / "vocab.json").write_text(json.dumps({token: token_id for token_id, token in enumerate(VOCABULARY)}))
    (directory / "merges.txt").write_text("#version: 0.2\n")
    (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer", "eos_token": null}')


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_decoder(directory, vocab_size=None):
    decoder, _ = read_checkpoint(directory, vocab_size)
    return decoder


def load_hf_model(directory, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, **options)


def compute_hf_logits(hf_model):
    """Return the logits of a transformers or peft model for INPUT_IDS, as a NumPy array."""
    with torch.no_grad():
        return hf_model(torch.tensor(INPUT_IDS)).logits.numpy()


def assert_logits_close(decoder, expected_logits):
    np.testing.assert_allclose(decoder.forward(INPUT_IDS, ATTENTION_MASK).logits, expected_logits, atol=1e-4)


def assert_generation_matches(lm, hf_model):
    """Assert that greedy and beam search give the tokens of `hf_model.generate`.

    The prompts form one batch, differ in length, and share a prefix. The sequences exceed the sliding window.
    """
    max_new_tokens = 9
    prompt_ids = [INPUT_IDS[0, :12].tolist(), INPUT_IDS[0, :9].tolist(), INPUT_IDS[1, :2].tolist()]
    prompts = ["".join(VOCABULARY[token_id] for token_id in token_ids) for token_ids in prompt_ids]
    hf_model.generation_config.eos_token_id = None

    def generate_reference(token_ids, num_beams):
        output_ids = hf_model.generate(
            input_ids=torch.tensor([token_ids]),
            attention_mask=torch.ones(1, len(token_ids)),
            max_new_tokens=max_new_tokens,
            num_beams=num_beams,
            do_sample=False,
            pad_token_id=0,
        )
        return output_ids[0, -max_new_tokens:].tolist()

    for strategy, num_beams in ((rage.Greedy(), 1), (rage.Beam(3), 3)):
        expected = [generate_reference(token_ids, num_beams) for token_ids in prompt_ids]
        completions = rage.complete(lm, prompts, strategy, max_new_tokens=max_new_tokens, end_tokens=())
        assert [completion.tokens for completion in completions] == expected
    # The array API is checked with the last strategy, beam search.
    tokens, mask = rage.pad_left(prompt_ids)
    generation = rage.generate(make_keys(3), lm.model, strategy, tokens, mask, max_new_tokens, end_tokens=())
    assert get_token_lists(generation) == expected
