"""Conversion of each model family's config.json to a `DecoderConfig`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from rage.layers.delta_net import DeltaNetSizes
from rage.models import hf_layouts
from rage.models.config import DecoderConfig
from rage.models.hf_defaults import DEFAULTS_BY_MODEL_TYPE
from rage.models.hf_layouts import TensorLayout
from rage.models.hf_rope import (
    merge_rope_parameters,
    parse_rope_fields,
    split_proportional_rope,
    split_rope_by_layer_type,
)
from rage.models.hf_validation import (
    COMMON_SUPPORTED_VALUES,
    LAYER_TYPES,
    HFConfig,
    require_config_values,
    validate_layer_types,
)

# Each maps a key of the Llama config to the family's name for it.
GPT2_KEY_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
GPT_NEOX_KEY_ALIASES = {
    "rms_norm_eps": "layer_norm_eps",
    "rope_theta": "rotary_emb_base",
    "partial_rotary_factor": "rotary_pct",
}
# The model_type of each multimodal checkpoint's text model, unless its text_config names another.
TEXT_MODEL_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
GEMMA4_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
HYBRID_LAYER_TYPES = ("full_attention", "linear_attention")


class ModelFamily(NamedTuple):
    """The config parser and the tensor layout of a `model_type`, and the per-layer settings that the parser reads."""

    parse_config: Callable[[HFConfig], DecoderConfig]
    layout: TensorLayout
    layer_types: tuple[str, ...] = LAYER_TYPES
    reads_per_layer_config: bool = False


def read_config(config: HFConfig) -> tuple[TensorLayout, DecoderConfig]:
    """Return the tensor layout and the architecture for the contents of a config.json.

    Raises:
        ValueError: If the model type or a feature is unsupported, or a required key is missing.
    """
    config = extract_text_config(config)
    model_type = config.get("model_type")
    if model_type not in MODEL_FAMILIES:
        supported_types = ", ".join(sorted([*MODEL_FAMILIES, *TEXT_MODEL_TYPES]))
        raise ValueError(f"unsupported model_type {model_type!r}; expected one of {supported_types}")
    family = MODEL_FAMILIES[model_type]
    checked_config = config | {"per_layer_config": None} if family.reads_per_layer_config else config
    require_config_values(checked_config, **COMMON_SUPPORTED_VALUES)
    config = DEFAULTS_BY_MODEL_TYPE[model_type] | config
    try:
        num_layers = config.get("num_hidden_layers") or config["n_layer"]
        validate_layer_types(config.get("layer_types"), num_layers, family.layer_types)
        return family.layout, family.parse_config(config)
    except KeyError as error:
        raise ValueError(f"the model's config.json lacks the required key {error}") from None


def extract_text_config(config: HFConfig) -> HFConfig:
    """Return the config of a multimodal checkpoint's text model. Any other config is returned unchanged."""
    if config.get("model_type") not in TEXT_MODEL_TYPES:
        return config
    text_config = config.get("text_config") or {}
    merged_config = config | {"model_type": TEXT_MODEL_TYPES[config["model_type"]]} | text_config
    # The LM head and generation belong to the outer model.
    return merged_config | {key: config[key] for key in ("tie_word_embeddings", "eos_token_id") if config.get(key)}


def _parse_gpt2_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of GPT-2. As in transformers, Llama-style keys such as `hidden_size` override its own."""
    config = config | {gpt2_key: config[key] for key, gpt2_key in GPT2_KEY_ALIASES.items() if key in config}
    require_config_values(
        config,
        activation_function=("gelu_new", "gelu_pytorch_tanh"),
        scale_attn_weights=(True,),
        scale_attn_by_inverse_layer_idx=(False,),
        add_cross_attention=(False,),
    )
    return DecoderConfig(
        vocab_size=config["vocab_size"],
        max_positions=config["n_positions"],
        hidden_size=config["n_embd"],
        num_layers=config["n_layer"],
        num_heads=config["n_head"],
        num_kv_heads=config["n_head"],
        head_dim=config["n_embd"] // config["n_head"],
        intermediate_size=config.get("n_inner") or 4 * config["n_embd"],
        norm_epsilon=config["layer_norm_epsilon"],
        tie_embeddings=config["tie_word_embeddings"],
    )


def _parse_common_config(config: HFConfig) -> DecoderConfig:
    """Parse the keys that all families with RoPE have in common. The norm and the MLP are set to Llama's."""
    num_heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // num_heads
    attention_bias = config.get("attention_bias", False)
    return DecoderConfig(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        num_layers=config["num_hidden_layers"],
        num_heads=num_heads,
        num_kv_heads=config.get("num_key_value_heads") or num_heads,
        head_dim=head_dim,
        intermediate_size=config["intermediate_size"],
        norm="rms",
        norm_epsilon=config["rms_norm_eps"],
        mlp="swiglu",
        qkv_bias=attention_bias,
        output_bias=attention_bias,
        mlp_bias=False,
        tie_embeddings=config["tie_word_embeddings"],
        **parse_rope_fields(config, head_dim),
    )


def _parse_swiglu_config(config: HFConfig) -> DecoderConfig:
    """Parse the common keys of a family with a SwiGLU MLP. Raise ValueError unless `hidden_act` is "silu"."""
    require_config_values(config, hidden_act=("silu",))
    return _parse_common_config(config)


def _add_sliding_window(
    config: HFConfig, decoder_config: DecoderConfig, is_sliding_by_default: Callable[[int], bool]
) -> DecoderConfig:
    """Return `decoder_config` with the sliding window of `config`, and the layers that use it.

    Those layers come from `layer_types` or, if that key is unset, from `is_sliding_by_default(layer_index)`. A window
    that covers the maximum sequence length masks nothing, and becomes None.
    """
    sliding_window = config.get("sliding_window")
    if sliding_window is not None and sliding_window >= decoder_config.max_positions:
        sliding_window = None
    layer_indices = range(decoder_config.num_layers)
    if layer_types := config.get("layer_types"):
        sliding_layers = tuple(index for index in layer_indices if layer_types[index] == "sliding_attention")
    else:
        sliding_layers = tuple(filter(is_sliding_by_default, layer_indices))
    return replace(decoder_config, sliding_window=sliding_window, sliding_layers=sliding_layers)


def _parse_llama_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of Llama: RMSNorm, RoPE and a SwiGLU MLP with optional biases."""
    return replace(_parse_swiglu_config(config), mlp_bias=config.get("mlp_bias", False))


def _parse_qwen_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of Qwen2, which has a QKV bias, or of Qwen3, which has QK normalization."""
    decoder_config = _parse_swiglu_config(config)
    if config["model_type"] == "qwen2":
        decoder_config = replace(decoder_config, qkv_bias=True, output_bias=False)
    else:
        decoder_config = replace(decoder_config, qk_norm=True)
    if not config["use_sliding_window"]:
        return decoder_config
    return _add_sliding_window(config, decoder_config, lambda layer_index: layer_index >= config["max_window_layers"])


def _parse_mistral_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of Mistral: Llama without biases, whose layers all use the sliding window by default."""
    decoder_config = _parse_swiglu_config(config | {"attention_bias": False})
    return _add_sliding_window(config, decoder_config, is_sliding_by_default=lambda _: True)


def _parse_uniform_window_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of a Mistral variant that ignores `layer_types`: a sliding window applies to all layers."""
    return _parse_mistral_config(config | {"layer_types": None})


def _parse_ministral3_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of Ministral 3: Mistral whose queries grow with the logarithm of their position."""
    rope = merge_rope_parameters(config)
    scaling = rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
    return replace(_parse_uniform_window_config(config), query_position_scaling=scaling)


def _parse_phi3_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of Phi-3 and Phi-4: Mistral with partial RoPE, and LongRoPE under any of its three names."""
    rope = merge_rope_parameters(config)
    if rope["rope_type"] in ("su", "yarn"):
        config = config | {"rope_scaling": rope | {"rope_type": "longrope"}}
    return _parse_uniform_window_config(config)


def _add_experts(
    config: HFConfig, decoder_config: DecoderConfig, intermediate_size: int, layer_indices: Iterable[int]
) -> DecoderConfig:
    """Return `decoder_config` with the experts of `config`, each of `intermediate_size`, in `layer_indices`."""
    num_experts = config.get("num_local_experts") or config["num_experts"]
    if not 1 <= config["num_experts_per_tok"] <= num_experts:
        raise ValueError(f"the config selects {config['num_experts_per_tok']} experts; expected 1 to {num_experts}")
    return replace(
        decoder_config,
        expert_layers=tuple(layer_indices),
        num_experts=num_experts,
        num_experts_per_token=config["num_experts_per_tok"],
        expert_intermediate_size=intermediate_size,
    )


def _parse_mixtral_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of Mixtral: Mistral with a mixture of experts in every layer."""
    layer_indices = range(config["num_hidden_layers"])
    return _add_experts(config, _parse_uniform_window_config(config), config["intermediate_size"], layer_indices)


def _parse_qwen3_moe_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of Qwen3-MoE: Qwen3 with experts in every `decoder_sparse_step`-th layer."""
    decoder_config = replace(
        _parse_qwen_config(config | {"max_window_layers": 0, "layer_types": None}),
        normalize_expert_coefficients=config["norm_topk_prob"],
    )
    step = config["decoder_sparse_step"]
    layer_indices = set(range(step - 1, decoder_config.num_layers, step)) - set(config.get("mlp_only_layers") or ())
    return _add_experts(config, decoder_config, config["moe_intermediate_size"], sorted(layer_indices))


def _parse_qwen3_5_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of Qwen3.5: Qwen3 with gated attention, in which most layers are gated delta nets instead."""
    num_layers = config["num_hidden_layers"]
    if layer_types := config.get("layer_types"):
        recurrent_layers = [index for index in range(num_layers) if layer_types[index] == "linear_attention"]
    else:
        recurrent_layers = [index for index in range(num_layers) if (index + 1) % config["full_attention_interval"]]
    # For text, the three axes of the multimodal RoPE have the same position, so it is plain RoPE.
    return replace(
        _parse_swiglu_config(config),
        norm="rms from 1",
        qk_norm=True,
        has_attention_gate=True,
        recurrent_layers=tuple(recurrent_layers),
        delta_net_sizes=tuple(config[f"linear_{name}"] for name in DeltaNetSizes._fields),
    )


def _parse_qwen3_5_moe_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of Qwen3.5-MoE, whose layers all have experts and a shared MLP."""
    decoder_config = _parse_qwen3_5_config(config | {"intermediate_size": config["shared_expert_intermediate_size"]})
    decoder_config = replace(decoder_config, shared_mlp="gated")
    return _add_experts(config, decoder_config, config["moe_intermediate_size"], range(decoder_config.num_layers))


def _parse_granite_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of Granite: Llama with scaled embeddings, attention scores, residual updates and logits."""
    return replace(
        _parse_llama_config(config),
        embedding_scale=config["embedding_multiplier"],
        query_pre_attn_scalar=config["attention_multiplier"] ** -2,
        residual_scale=config["residual_multiplier"],
        logit_scale=1 / config["logits_scaling"],
    )


def _parse_olmo2_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of OLMo 2, which normalizes sublayer outputs, and queries and keys before the head split."""
    return replace(_parse_swiglu_config(config), norm_placement="after", qk_norm_across_heads=True)


def _parse_olmo3_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of OLMo 3: OLMo 2 in which three layers of four have a sliding window and unscaled RoPE."""
    config, sliding_rope_theta = split_rope_by_layer_type(config, DEFAULTS_BY_MODEL_TYPE["olmo3"]["rope_theta"])
    decoder_config = replace(_parse_olmo2_config(config), sliding_rope_theta=sliding_rope_theta)
    return _add_sliding_window(config, decoder_config, lambda layer_index: (layer_index + 1) % 4 != 0)


def _parse_smollm3_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of SmolLM3: Llama with some layers that have no RoPE, and may use a sliding window."""
    decoder_config = _parse_llama_config(config)
    layer_indices = range(decoder_config.num_layers)
    if uses_rope := config.get("no_rope_layers"):  # Despite the key's name, 1 marks a layer with RoPE.
        no_rope_layers = tuple(index for index in layer_indices if not uses_rope[index])
    else:
        no_rope_layers = tuple(index for index in layer_indices if (index + 1) % config["no_rope_layer_interval"] == 0)
    decoder_config = replace(decoder_config, no_rope_layers=no_rope_layers)
    default_sliding_layers = no_rope_layers if config.get("use_sliding_window") else ()
    return _add_sliding_window(config, decoder_config, lambda layer_index: layer_index in default_sliding_layers)


def _parse_gemma2_config(config: HFConfig, full_attention_interval: int = 2) -> DecoderConfig:
    """Parse the config of Gemma 2. By default, all but every `full_attention_interval`-th layer are sliding."""
    require_config_values(config, hidden_activation=("gelu_pytorch_tanh",), use_bidirectional_attention=(False, None))
    decoder_config = replace(
        _parse_common_config(config),
        norm="rms from 1",  # RMSNorm that multiplies by `1 + scale`.
        norm_placement="both",  # Before and after attention and the MLP.
        mlp="geglu",
        query_pre_attn_scalar=config["query_pre_attn_scalar"],
        attn_logit_softcapping=config.get("attn_logit_softcapping"),
        final_logit_softcapping=config.get("final_logit_softcapping"),
        embedding_scale=config["hidden_size"] ** 0.5,
    )
    return _add_sliding_window(config, decoder_config, lambda index: (index + 1) % full_attention_interval != 0)


def _parse_gemma3_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of Gemma 3: Gemma 2 with QK normalization, and a separate RoPE base for its sliding layers."""
    config, sliding_rope_theta = split_rope_by_layer_type(config, config["rope_local_base_freq"])
    return replace(
        _parse_gemma2_config(config, config["sliding_window_pattern"]),
        qk_norm=True,
        attn_logit_softcapping=None,
        sliding_rope_theta=sliding_rope_theta,
    )


def _parse_gemma4_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of Gemma 4. The result has its full-attention layers' sizes, which the others override."""
    require_config_values(
        config, hidden_activation=("gelu_pytorch_tanh",), use_bidirectional_attention=(None, "vision")
    )
    if config["hidden_size_per_layer_input"]:
        require_config_values(config, vocab_size_per_layer_input=(config["vocab_size"],))
    num_layers = config["num_hidden_layers"]
    layer_types = config.get("layer_types") or (5 * ["sliding_attention"] + ["full_attention"]) * num_layers
    layer_types = [*layer_types[: num_layers - 1], "full_attention"]  # transformers forces the last layer's type.
    rope_by_layer_type = config.get("rope_parameters") or {"full_attention": GEMMA4_FULL_ROPE}
    config, sliding_rope_theta = split_rope_by_layer_type(
        config | {"layer_types": layer_types, "rope_parameters": rope_by_layer_type}, default_sliding_theta=1e4
    )
    config, rotated_pair_fraction = split_proportional_rope(config)
    decoder_config = replace(
        _parse_common_config(config | _read_gemma4_full_attention_sizes(config)),
        norm_placement="both",
        mlp="geglu",
        qk_norm=True,
        value_norm=True,
        query_pre_attn_scalar=1.0,
        final_logit_softcapping=config.get("final_logit_softcapping"),
        embedding_scale=config["hidden_size"] ** 0.5,
        sliding_rope_theta=sliding_rope_theta,
        rotated_pair_fraction=rotated_pair_fraction,
        qkv_projections="qk" if config.get("attention_k_eq_v") else "qkv",
        has_output_scale=True,
        layer_input_size=config["hidden_size_per_layer_input"],
        layer_overrides=tuple(_list_gemma4_overrides(config, index) for index in range(num_layers)),
    )
    if config.get("enable_moe_block"):
        config |= {"num_experts_per_tok": config["top_k_experts"]}
        decoder_config = replace(decoder_config, shared_mlp="normalized")
        decoder_config = _add_experts(config, decoder_config, config["moe_intermediate_size"], range(num_layers))
    return _add_sliding_window(config, decoder_config, is_sliding_by_default=lambda _: False)


def _read_gemma4_full_attention_sizes(config: HFConfig) -> HFConfig:
    """Return the config values that differ in Gemma 4's full-attention layers, from either form of the config."""
    if "per_layer_config" not in config:
        num_kv_heads = config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
        return {"head_dim": config["global_head_dim"]} | ({"num_key_value_heads": num_kv_heads} if num_kv_heads else {})
    values_by_layer = {int(index): values for index, values in (config["per_layer_config"] or {}).items()}
    sizes = values_by_layer.get(config["num_hidden_layers"] - 1, {})
    for index, layer_type in enumerate(config["layer_types"]):
        values = values_by_layer.get(index, {})
        expected = sizes if layer_type == "full_attention" else {}
        if values != expected or values.keys() - {"head_dim", "num_key_value_heads"}:
            raise ValueError(
                f"unsupported model config: per_layer_config has {values} for layer {index}; expected only head_dim "
                "and num_key_value_heads, the same for all full_attention layers"
            )
    return sizes


def _list_gemma4_overrides(config: HFConfig, layer_index: int) -> tuple[tuple[str, Any], ...]:
    """Return the entry of `DecoderConfig.layer_overrides` for a layer of Gemma 4."""
    overrides: dict[str, Any] = {}
    if config["layer_types"][layer_index] == "sliding_attention":
        overrides = {"head_dim": config["head_dim"], "num_kv_heads": config["num_key_value_heads"]}
        overrides["qkv_projections"] = "qkv"
    if layer_index >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0):
        overrides["qkv_projections"] = "q"
        if config.get("use_double_wide_mlp"):
            overrides["intermediate_size"] = 2 * config["intermediate_size"]
    return tuple(overrides.items())


def _parse_gpt_neox_config(config: HFConfig) -> DecoderConfig:
    """Parse the config of GPT-NeoX (Pythia): LayerNorm, a GELU MLP, partial RoPE and optional parallel residuals."""
    require_config_values(config, hidden_act=("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"))
    # GPTNeoXConfig reads these keys only under its aliases, and has no grouped-query attention.
    overrides = {key: config[neox_key] for key, neox_key in GPT_NEOX_KEY_ALIASES.items()}
    return replace(
        _parse_common_config(config | overrides | {"num_key_value_heads": None}),
        norm="layer",
        mlp="exact gelu" if config["hidden_act"] == "gelu" else "gelu",  # rage's "gelu" is the tanh approximation.
        mlp_bias=True,
        use_parallel_residual=config["use_parallel_residual"],
    )


MODEL_FAMILIES = {
    "gpt2": ModelFamily(_parse_gpt2_config, hf_layouts.GPT2_LAYOUT),
    "gpt_neox": ModelFamily(_parse_gpt_neox_config, hf_layouts.GPT_NEOX_LAYOUT),
    "llama": ModelFamily(_parse_llama_config, hf_layouts.LLAMA_LAYOUT),
    "qwen2": ModelFamily(_parse_qwen_config, hf_layouts.LLAMA_LAYOUT),
    "qwen3": ModelFamily(_parse_qwen_config, hf_layouts.LLAMA_LAYOUT),
    "qwen3_moe": ModelFamily(_parse_qwen3_moe_config, hf_layouts.QWEN_MOE_LAYOUT),
    "qwen3_5_text": ModelFamily(_parse_qwen3_5_config, hf_layouts.QWEN3_5_LAYOUT, HYBRID_LAYER_TYPES),
    "qwen3_5_moe_text": ModelFamily(_parse_qwen3_5_moe_config, hf_layouts.QWEN3_5_MOE_LAYOUT, HYBRID_LAYER_TYPES),
    "mistral": ModelFamily(_parse_mistral_config, hf_layouts.LLAMA_LAYOUT),
    "ministral": ModelFamily(_parse_mistral_config, hf_layouts.LLAMA_LAYOUT),
    "ministral3": ModelFamily(_parse_ministral3_config, hf_layouts.LLAMA_LAYOUT),
    "mixtral": ModelFamily(_parse_mixtral_config, hf_layouts.MIXTRAL_LAYOUT),
    "phi3": ModelFamily(_parse_phi3_config, hf_layouts.PHI3_LAYOUT),
    "granite": ModelFamily(_parse_granite_config, hf_layouts.LLAMA_LAYOUT),
    "smollm3": ModelFamily(_parse_smollm3_config, hf_layouts.LLAMA_LAYOUT),
    "olmo2": ModelFamily(_parse_olmo2_config, hf_layouts.OLMO2_LAYOUT),
    "olmo3": ModelFamily(_parse_olmo3_config, hf_layouts.OLMO2_LAYOUT),
    "gemma2": ModelFamily(_parse_gemma2_config, hf_layouts.GEMMA_LAYOUT),
    "gemma3_text": ModelFamily(_parse_gemma3_config, hf_layouts.GEMMA_LAYOUT),
    "gemma4_text": ModelFamily(_parse_gemma4_config, hf_layouts.GEMMA4_LAYOUT, reads_per_layer_config=True),
    "gemma4_unified_text": ModelFamily(_parse_gemma4_config, hf_layouts.GEMMA4_LAYOUT, reads_per_layer_config=True),
}
