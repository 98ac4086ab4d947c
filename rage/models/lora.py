"""LoRA adapters in peft's format, merged into each base weight as it is read."""

import functools
import re

import numpy as np

from rage.models.hf_layouts import HEAD_TENSOR_NAME, TensorLayout
from rage.models.hf_shards import TensorReader, TensorReaders
from rage.models.hf_validation import HFConfig, require_config_values

# Name components that peft's wrapper modules add to the name of a tensor.
WRAPPER_NAME_PATTERN = re.compile(r"^base_model\.model\.|\.base_layer|\.modules_to_save(\.default)?")
FACTOR_NAME_PATTERN = re.compile(r"(?P<module>.*)\.lora_(?P<factor>[AB]\.weight|embedding_[AB])")
# Each of these options changes what an adapter computes.
UNSUPPORTED_OPTIONS = (
    "use_dora", "lora_bias", "use_qalora", "layer_replication", "alora_invocation_tokens", "target_parameters",
    "trainable_token_indices", "arrow_config", "use_bdlora", "kasa_config", "monteclora_config",
)  # fmt: skip
# The values of init_lora_weights that leave the base weights unchanged.
SUPPORTED_INITIALIZATIONS = ("true", "false", "gaussian", "eva", "orthogonal")


def validate_adapter_config(adapter_config: HFConfig) -> None:
    """Raise ValueError unless the contents of adapter_config.json describe plain LoRA on unchanged base weights."""
    require_config_values(adapter_config, peft_type=("LORA",), **dict.fromkeys(UNSUPPORTED_OPTIONS, (None, False)))
    initialization = str(adapter_config.get("init_lora_weights", True)).lower()
    if initialization not in SUPPORTED_INITIALIZATIONS:
        raise ValueError(
            f"the adapter's init_lora_weights is {initialization!r}, which also changes the base weights; "
            f"expected one of {', '.join(SUPPORTED_INITIALIZATIONS)}"
        )


def merge_adapter(
    base_readers: TensorReaders,
    adapter_readers: TensorReaders,
    adapter_config: HFConfig,
    layout: TensorLayout,
    tied_names: tuple[str, ...] = (),
) -> TensorReaders:
    """Return readers for the base model's tensors with an adapter applied. An unchanged tensor keeps its reader object.

    A reader is a function that loads one tensor, so each LoRA update is merged only when its weight is read.

    Args:
        base_readers: The base model's tensors, by normalized name.
        adapter_readers: The adapter's tensors, by their names in peft: LoRA factors, and full replacement tensors.
        adapter_config: The contents of adapter_config.json.
        layout: The tensor layout of the base model.
        tied_names: The names of tensors that are a single parameter in the base model.
    """
    factors_by_module: dict[str, TensorReaders] = {}
    replacements: TensorReaders = {}
    tied_replacements: TensorReaders = {}
    modules_to_save = tuple(adapter_config.get("modules_to_save") or ())
    for stored_name, reader in adapter_readers.items():
        if ".original_module." in stored_name:  # The inactive copy of a module in modules_to_save.
            continue
        unwrapped_name = WRAPPER_NAME_PATTERN.sub("", stored_name)
        if match := FACTOR_NAME_PATTERN.fullmatch(unwrapped_name):
            factors_by_module.setdefault(match["module"], {})[match["factor"]] = reader
            continue
        name = layout.normalize_name(unwrapped_name)
        replacements[name] = reader
        # peft copies a module in modules_to_save, which unties it unless ensure_weight_tying is set.
        is_copy = unwrapped_name.removesuffix(".weight").endswith(modules_to_save)
        if name in tied_names and (adapter_config.get("ensure_weight_tying") or not is_copy):
            tied_replacements = dict.fromkeys(tied_names, reader)

    readers = base_readers | tied_replacements | replacements
    # Rank-stabilized LoRA scales by alpha / sqrt(rank) instead of alpha / rank.
    rank_exponent = 0.5 if adapter_config.get("use_rslora") else 1
    for module_name, factors in factors_by_module.items():
        name = layout.normalize_name(f"{module_name}.weight")
        if name not in readers:
            raise ValueError(f"the adapter targets {module_name}, but its base model lacks the tensor {name}")
        if len(factors) != 2:
            raise ValueError(f"the adapter has the LoRA factors {sorted(factors)} for {module_name}; expected A and B")
        read_lora_a, read_lora_b = (factors[factor_name] for factor_name in sorted(factors))
        alpha = _get_lora_alpha(adapter_config, module_name)
        # Embeddings and GPT-2's Conv1D weights are stored as [in_features, out_features].
        is_transposed = "embedding_A" in factors or (layout.is_transposed and name != HEAD_TENSOR_NAME)
        readers[name] = functools.partial(
            _read_merged_weight, readers[name], read_lora_a, read_lora_b, alpha, rank_exponent, is_transposed
        )
    return readers


def _get_lora_alpha(adapter_config: HFConfig, module_name: str) -> float:
    """Return the alpha of the first `alpha_pattern` entry that matches the end of `module_name`, or `lora_alpha`."""
    for pattern, alpha in (adapter_config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module_name):
            return alpha
    return adapter_config.get("lora_alpha", 8)  # peft's default.


def _read_merged_weight(
    read_base_weight: TensorReader,
    read_lora_a: TensorReader,
    read_lora_b: TensorReader,
    alpha: float,
    rank_exponent: float,
    is_transposed: bool,
) -> np.ndarray:
    """Return W + (alpha / rank ** rank_exponent) * B @ A in float32.

    A is [rank, in_features] and B is [out_features, rank]. With `is_transposed`, W is [in_features, out_features].
    """
    lora_a = read_lora_a().astype(np.float32)
    scaling = np.float32(alpha / len(lora_a) ** rank_exponent)
    delta = read_lora_b().astype(np.float32) @ (lora_a * scaling)
    return read_base_weight().astype(np.float32) + (delta.T if is_transposed else delta)
