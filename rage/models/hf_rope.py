"""The RoPE parameters of a transformers config."""

import math
from typing import Any

from rage.models.hf_validation import LAYER_TYPES, HFConfig, require_config_values

# The only RoPE parameters that are also read from the top level of a config.
TOP_LEVEL_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "max_position_embeddings", "rope_interleaved")
LLAMA3_SCALING_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
# The other types ignore partial_rotary_factor, or fail on it.
PARTIAL_ROPE_MODEL_TYPES = ("gpt_neox", "phi3", "qwen3_5_text", "qwen3_5_moe_text")


def parse_rope_fields(config: HFConfig, head_dim: int) -> dict[str, Any]:
    """Return the keyword arguments of `DecoderConfig` for RoPE and the maximum sequence length."""
    rope = merge_rope_parameters(config)
    require_config_values(
        rope, rope_type=("default", "linear", "llama3", "yarn", "longrope"), rope_interleaved=(False,)
    )
    if config["model_type"] not in PARTIAL_ROPE_MODEL_TYPES:
        require_config_values(rope, partial_rotary_factor=(1, None))
    fields = {
        "rope_theta": rope.get("rope_theta", 10_000.0),
        "partial_rotary_factor": rope.get("partial_rotary_factor") or 1.0,
        "max_positions": config["max_position_embeddings"],
    }
    rotary_dim = int(head_dim * fields["partial_rotary_factor"])
    match rope["rope_type"]:
        case "linear":
            fields["linear_scaling"] = rope["factor"]
        case "llama3":
            fields["llama3_scaling"] = tuple(rope[key] for key in LLAMA3_SCALING_KEYS)
        case "yarn":
            fields["yarn_scaling"] = _parse_yarn_scaling(rope, fields["rope_theta"], rotary_dim)
            # A config that enables YaRN often keeps the unscaled max_position_embeddings.
            factor = fields["yarn_scaling"][0]
            scaled_length = int(factor * rope["original_max_position_embeddings"])
            fields["max_positions"] = max(fields["max_positions"], scaled_length)
        case "longrope":
            fields["longrope_scaling"] = _parse_longrope_scaling(rope, rotary_dim)
            # Past this length, LongRoPE changes the frequencies of all earlier tokens, which invalidates a KV cache.
            fields["max_positions"] = min(fields["max_positions"], rope["original_max_position_embeddings"])
    return fields


def split_rope_by_layer_type(config: HFConfig, default_sliding_theta: float) -> tuple[HFConfig, float]:
    """Return `config` with only its full-attention layers' RoPE parameters, and its sliding layers' RoPE base."""
    rope_by_layer_type = config.get("rope_parameters") or {}
    sliding_rope = rope_by_layer_type.get("sliding_attention") or {}
    require_config_values(sliding_rope, rope_type=("default",))
    full_rope = rope_by_layer_type.get("full_attention") or {"rope_type": "default"}
    # rope_scaling updates the full-attention parameters instead of replacing them.
    full_rope = full_rope | (config.get("rope_scaling") or {})
    # The other two keys would override the full-attention parameters.
    overrides = {"rope_parameters": full_rope, "rope_scaling": None, "original_max_position_embeddings": None}
    return config | overrides, sliding_rope.get("rope_theta", default_sliding_theta)


def split_proportional_rope(config: HFConfig) -> tuple[HFConfig, float]:
    """Return `config` with "proportional" RoPE as linear RoPE over the entire head, and the fraction that rotates."""
    rope = config["rope_parameters"]
    if rope.get("rope_type") != "proportional":
        return config, 1.0
    linear_rope = {"factor": 1.0} | rope | {"rope_type": "linear", "partial_rotary_factor": 1}
    return config | {"rope_parameters": linear_rope}, rope.get("partial_rotary_factor", 1.0)


def merge_rope_parameters(config: HFConfig) -> HFConfig:
    """Return the top-level and nested RoPE parameters of `config` in one dict, with transformers' precedence."""
    # transformers 4 writes rope_theta and rope_scaling; transformers 5 writes both under rope_parameters.
    nested_parameters = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if nested_parameters.keys() & LAYER_TYPES:
        raise ValueError(
            f"unsupported model config: rope_parameters by layer type in {config['model_type']}; "
            "expected the same parameters for all layers"
        )
    rope = {key: config[key] for key in TOP_LEVEL_ROPE_KEYS if key in config} | nested_parameters
    if original_length := config.get("original_max_position_embeddings"):  # Overrides the nested value.
        rope["original_max_position_embeddings"] = original_length
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    return rope


def _parse_longrope_scaling(rope: HFConfig, rotary_dim: int) -> tuple[float, ...]:
    """Return LongRoPE's divisor of each pair's frequency within the original length, then its attention factor."""
    divisors = rope["short_factor"]
    if len(divisors) != rotary_dim // 2:
        raise ValueError(f"the config's short_factor has {len(divisors)} entries; expected {rotary_dim // 2}")
    original_length = rope["original_max_position_embeddings"]
    factor = rope.get("factor") or rope["max_position_embeddings"] / original_length
    return *divisors, rope.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1), original_length))


def _parse_yarn_scaling(rope: HFConfig, theta: float, rotary_dim: int) -> tuple[float, ...]:
    """Return YaRN's scaling factor, the first and last pair index of its ramp, and its attention factor.

    `rope` holds the RoPE parameters, `theta` is the RoPE base, and `rotary_dim` the number of rotated dimensions.
    """
    original_length = rope["original_max_position_embeddings"]
    factor = rope["factor"] or rope["max_position_embeddings"] / original_length

    def find_pair_index(num_rotations: float) -> float:
        """Return the fractional index of the RoPE pair that turns `num_rotations` times in `original_length`."""
        return rotary_dim / 2 * math.log(original_length / (2 * math.pi * num_rotations), theta)

    def compute_mscale(coefficient: float) -> float:
        """Return YaRN's attention scale, 1 + 0.1 * coefficient * ln(factor), for the context extension `factor`."""
        return 1 + 0.1 * coefficient * math.log(max(factor, 1))

    # Pairs before the ramp keep their frequency, and those after it are divided by `factor`. The defaults of 32 and 1
    # rotations are those of the YaRN paper.
    ramp_start = find_pair_index(rope.get("beta_fast") or 32)
    ramp_end = find_pair_index(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        ramp_start = math.floor(ramp_start)
        ramp_end = math.ceil(ramp_end)
    if rope.get("attention_factor"):
        attention_factor = rope["attention_factor"]
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        attention_factor = compute_mscale(rope["mscale"]) / compute_mscale(rope["mscale_all_dim"])
    else:
        attention_factor = compute_mscale(1)
    return factor, max(ramp_start, 0), min(ramp_end, rotary_dim - 1), attention_factor
