"""Saving of a model and its tokenizer as a transformers checkpoint."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from rage.backend.mesh import is_main_process, is_true_on_any_process
from rage.io.files import TEMPORARY_PREFIX, write_json
from rage.layers.quantization import list_weights
from rage.models.hf_export import build_hf_config, iterate_shards
from rage.models.hf_weights import GENERATION_CONFIG_NAME
from rage.text.language_model import LanguageModel
from rage.text.tokenizer import Tokenizer
from rage.text.tokenizer_files import get_named_tokens, get_token_content

CONFIG_NAME = "config.json"
# The loader adds the first two to a tokenizer's settings. "auto_map" names Python files that are not saved.
UNSAVED_TOKENIZER_KEYS = ("bos_token_id", "added_token_ids", "auto_map")


def save(lm: LanguageModel, output_directory: str | Path, dtype: Any = None, max_shard_size: int | str = "5GB") -> None:
    """Save a model as a checkpoint that transformers and `rage.load` read, like `save_pretrained`.

    Args:
        lm: A model from `rage.load` or `LanguageModel.with_params`. A LoRA adapter is saved merged. The world model is
            not saved.
        output_directory: A new or empty directory. With several JAX processes, all must call this function.
        dtype: The dtype of the saved weights: float32, bfloat16 or float16. By default, each weight keeps its own,
            and int8 weights are dequantized.
        max_shard_size: The size above which the weights are split over several files, in bytes or as in "5GB".
    """
    directory = Path(output_directory)
    decoder = lm.decoder
    if decoder.edits:
        raise ValueError("lm has residual-stream edits, which a checkpoint cannot hold; expected the unsteered model")
    if dtype is not None and jnp.dtype(dtype).name not in ("float32", "bfloat16", "float16"):
        raise ValueError(f"dtype must be float32, bfloat16 or float16, not {jnp.dtype(dtype)}")
    if is_true_on_any_process(is_main_process() and _is_occupied(directory)):
        raise ValueError(f"{directory} already exists and is not an empty directory; pass another output_directory")

    layout, config = build_hf_config(decoder.config, lm.hf_configs.get(CONFIG_NAME))
    end_tokens = list(decoder.end_tokens)
    eos_entry = {"eos_token_id": end_tokens[0] if len(end_tokens) == 1 else end_tokens or None}
    # transformers computes in the config's dtype, which must therefore hold each of the weights exactly.
    config_dtype = jnp.dtype(dtype or jnp.result_type(*(weight.dtype for weight in list_weights(decoder.params))))
    shards = iterate_shards(decoder, layout, dtype, max_shard_size)
    if not is_main_process():
        for _ in shards:  # Gathering a weight is a collective operation.
            pass
        return
    with _stage_files(directory) as staging_directory:
        _write_weights(shards, staging_directory)
        _write_tokenizer(lm.tokenizer, staging_directory, lm.hf_configs.get(CONFIG_NAME) is not None)
        write_json(
            staging_directory / GENERATION_CONFIG_NAME, lm.hf_configs.get(GENERATION_CONFIG_NAME, {}) | eos_entry
        )
        write_json(staging_directory / CONFIG_NAME, config | eos_entry | {"dtype": config_dtype.name})


def _is_occupied(directory: Path) -> bool:
    """Return whether `directory` is a file, or holds anything but the temporary files of an interrupted write."""
    if not directory.is_dir():
        return directory.exists()
    return any(not path.name.startswith(TEMPORARY_PREFIX) for path in directory.iterdir())


@contextlib.contextmanager
def _stage_files(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, and move its files into `directory` on success, config.json last."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=directory) as staging_name:
        yield Path(staging_name)
        for path in sorted(Path(staging_name).iterdir(), key=lambda path: path.name == CONFIG_NAME):
            path.rename(directory / path.name)


def _write_weights(shards: Iterable[tuple[str, dict[str, np.ndarray]]], directory: Path) -> None:
    """Write each (file name, tensors) pair of `shards` to `directory`, with an index if there are several."""
    weight_map: dict[str, str] = {}
    total_size = 0
    for file_name, tensors in shards:
        path = directory / file_name
        path.touch()
        default_mode = path.stat().st_mode
        try:
            safetensors.numpy.save_file(tensors, path, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {file_name} in {directory.parent}: {error}") from None
        path.chmod(default_mode)  # safetensors ignores the umask, and uses the mode 0600.
        weight_map |= dict.fromkeys(tensors, file_name)
        total_size += sum(tensor.nbytes for tensor in tensors.values())
    if len(set(weight_map.values())) > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        write_json(directory / "model.safetensors.index.json", index)


def _write_tokenizer(tokenizer: Tokenizer, directory: Path, is_pretrained: bool) -> None:
    """Write tokenizer.json and tokenizer_config.json, which includes the chat template, to `directory`."""
    settings = {key: value for key, value in tokenizer.settings.items() if key not in UNSAVED_TOKENIZER_KEYS}
    # Tokens that came from special_tokens_map.json are objects, which transformers rejects in this file.
    settings |= get_named_tokens(settings)
    if extra_tokens := settings.get("additional_special_tokens"):
        settings["additional_special_tokens"] = list(map(get_token_content, extra_tokens))
    if not is_pretrained:  # AutoTokenizer would otherwise impose the pre-tokenizer of Llama or GPT-2.
        settings.setdefault("tokenizer_class", "PreTrainedTokenizerFast")
    (directory / "tokenizer.json").write_text(tokenizer.backend.to_str(), encoding="utf-8")
    write_json(directory / "tokenizer_config.json", settings)
