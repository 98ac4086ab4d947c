"""Checks that reject transformers and peft configs whose features rage does not implement."""

from typing import Any

type HFConfig = dict[str, Any]  # A parsed config file, or a nested object in it.

# Keys that transformers applies in every model family, with the values that rage implements.
COMMON_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "quantization_config": (None,),
    "is_causal": (True,),
    "per_layer_config": (None, {}),
    "attention_chunk_size": (None,),
    "kv_sharing_modes": (None,),
    "transformers_weights": (None, "model.safetensors"),
}
LAYER_TYPES = ("full_attention", "sliding_attention")


def require_config_values(config: HFConfig, **supported_values: tuple[Any, ...]) -> None:
    """Raise ValueError if `config` sets a key of `supported_values` to a value that is not listed for that key."""
    for key, values in supported_values.items():
        if key in config and config[key] not in values:
            expected = " or ".join(map(repr, values))
            raise ValueError(f"unsupported model config: {key} = {config[key]!r}; expected {expected}")


def validate_layer_types(layer_types: list[str] | None, num_layers: int, supported_types: tuple[str, ...]) -> None:
    """Raise ValueError if `layer_types` is set, but does not give a supported attention type for each layer."""
    if layer_types and (len(layer_types) < num_layers or set(layer_types) - set(supported_types)):
        raise ValueError(
            f"unsupported model config: layer_types has {len(layer_types)} entries of {sorted(set(layer_types))}; "
            f"expected {num_layers} entries of {list(supported_types)}"
        )
