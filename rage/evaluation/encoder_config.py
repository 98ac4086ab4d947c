"""Reads the pooling and truncation settings of a sentence encoder from its sentence-transformers files."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rage.io.files import read_json, read_optional_json
from rage.io.hub import download_files

CONFIG_FILE_PATTERNS = [
    "tokenizer_config.json", "config*.json", "modules.json", "sentence_bert_config.json", "*Pooling/config.json",
]  # fmt: skip
HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
DEFAULT_MAX_LENGTH = 512
# An ONNX export may omit its original's settings. These originals are mean-pooled, so they need no download.
ORIGINAL_MAX_LENGTHS = {"sentence-transformers/all-MiniLM-L6-v2": 256}
SUPPORTED_MODULES = "Transformer", "Pooling", "Normalize"

# Each maps hidden states [sequence_length, hidden_size] to an embedding [hidden_size].
POOLING_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / np.sqrt(len(states)),
    "weightedmean": lambda states: np.average(states, axis=0, weights=np.arange(len(states)) + 1),
    "lasttoken": lambda states: states[-1],
}
# Older pooling configs have one flag per mode. The embeddings are concatenated in this order.
LEGACY_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# The entries of sentence_bert_config.json for a transformer that outputs its last hidden states.
DEFAULT_TRANSFORMER_CONFIG = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}


class EncoderConfig(NamedTuple):
    pooling_modes: list[str]  # Keys of `POOLING_FUNCTIONS`, whose results are concatenated.
    max_length: int  # Tokens per window, including special tokens.
    lowercase: bool
    truncate_dim: int | None  # The number of leading embedding dimensions to keep.


def locate_config_directory(directory: Path, name: str) -> Path:
    """Return the directory with the sentence-transformers files of the Hub model `name`, downloaded to `directory`.

    An ONNX export may lack them. They are then downloaded from the original model that its config.json names.
    """
    if (directory / "modules.json").exists() or not (directory / "config.json").exists():
        return directory
    original_name = str(read_json(directory / "config.json").get("_name_or_path"))
    if original_name in (name, *ORIGINAL_MAX_LENGTHS) or not HUB_ID_PATTERN.fullmatch(original_name):
        return directory
    try:
        original_directory = download_files(original_name, CONFIG_FILE_PATTERNS)
    except ValueError as error:
        raise ValueError(
            f"the judge {name} needs the pooling settings of its original, {original_name}: {error}"
        ) from None
    return original_directory if (original_directory / "modules.json").exists() else directory


def read_encoder_config(directory: Path, name: str) -> EncoderConfig:
    """Read a sentence encoder's pooling and truncation settings from the sentence-transformers files in `directory`.

    Raises `ValueError` if they ask for a feature that rage lacks, since ignoring it would silently change the
    similarities. `name` identifies the encoder in that message.
    """
    module_paths = {
        module["type"].rpartition(".")[2]: module["path"] for module in read_optional_json(directory / "modules.json")
    }
    pooling_config = read_json(directory / module_paths["Pooling"] / "config.json") if "Pooling" in module_paths else {}
    pooling_modes = _get_pooling_modes(pooling_config)
    transformer_config = read_optional_json(directory / "sentence_bert_config.json")
    max_length = transformer_config.pop("max_seq_length", None) or _infer_max_length(directory, bool(module_paths))
    lowercase = bool(transformer_config.pop("do_lower_case", False))
    model_config = read_optional_json(directory / "config_sentence_transformers.json")

    unsupported = [f"the module {module}" for module in module_paths if module not in SUPPORTED_MODULES]
    unsupported += [f"the pooling {mode}" for mode in pooling_modes if mode not in POOLING_FUNCTIONS]
    unsupported += [
        f"the setting {key}"
        for key, value in transformer_config.items()
        if value and value != DEFAULT_TRANSFORMER_CONFIG.get(key)
    ]
    if (model_config.get("prompts") or {}).get(model_config.get("default_prompt_name")):
        unsupported.append("a default prompt")
    # Between unit vectors, all similarities of sentence-transformers except manhattan rank as the cosine does.
    similarity = model_config.get("similarity_fn_name") or "cosine"
    if similarity == "manhattan" or (similarity != "cosine" and "Normalize" not in module_paths):
        unsupported.append(f"the similarity {similarity}")
    reject_unsupported_features(name, unsupported)
    return EncoderConfig(pooling_modes, max_length, lowercase, model_config.get("truncate_dim"))


def reject_unsupported_features(judge_name: str, features: list[str]) -> None:
    """Raise `ValueError` if the sentence encoder `judge_name` needs any of the unimplemented `features`."""
    if features:
        raise ValueError(f"the judge {judge_name} needs features that rage does not implement: {', '.join(features)}")


def _get_pooling_modes(pooling_config: dict[str, Any]) -> list[str]:
    """Return the modes that the Pooling module's config selects, by name or by legacy flags; ["mean"] by default."""
    flagged_modes = [mode for flag, mode in LEGACY_POOLING_FLAGS.items() if pooling_config.get(flag)]
    modes = pooling_config.get("pooling_mode") or flagged_modes or "mean"
    return [modes] if isinstance(modes, str) else modes


def _infer_max_length(directory: Path, has_modules: bool) -> int:
    """Return the maximum input length in tokens for an encoder whose sentence-transformers files state none.

    An ONNX export without modules.json (`has_modules` is false) gets the length of the model that it was exported from,
    if that is known. Otherwise it is the smaller of the tokenizer's and the model's limits.
    """
    model_config = read_optional_json(directory / "config.json")
    original_name = model_config.get("_name_or_path")
    if not has_modules and original_name in ORIGINAL_MAX_LENGTHS:
        return ORIGINAL_MAX_LENGTHS[original_name]
    tokenizer_config = read_optional_json(directory / "tokenizer_config.json")
    limits = tokenizer_config.get("model_max_length"), model_config.get("max_position_embeddings")
    # transformers stores a huge number, such as 1e30, for a tokenizer without a limit.
    return min((int(limit) for limit in limits if limit and 0 < limit < 2**31), default=DEFAULT_MAX_LENGTH)
