"""Lazy access to the tensors in the safetensors files of a transformers checkpoint."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from rage.io.files import read_json
from rage.models.hf_layouts import TensorLayout

type TensorReader = Callable[[], np.ndarray]
type TensorReaders = dict[str, TensorReader]  # By tensor name.

# The modules that the text model does not use: other modalities, and Qwen's head for multi-token prediction.
NON_TEXT_MODULE_PATTERN = re.compile(
    r"(^|\.)((vision|audio)_tower|embed_(vision|audio)|vision_embedder|multi_modal_projector|visual|mtp)\."
)
SUPPORTED_DTYPES = ("F32", "F16", "BF16", "F64")


def list_shards(directory: Path) -> list[Path]:
    """Return the weight files in `directory`. model.safetensors takes precedence over an index, as in transformers."""
    single_file = directory / "model.safetensors"
    index_path = directory / "model.safetensors.index.json"
    if single_file.exists() or not index_path.exists():
        return [single_file]
    index = read_json(index_path)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ValueError(f"{index_path} has no valid weight_map; expected an object of tensor names to file names")
    file_names = sorted(set(weight_map.values()))
    for name in file_names:
        if not _is_inside_directory(directory, Path(name)):
            raise ValueError(f"weight_map in {index_path} names {name!r}; expected a file inside the model directory")
    return [directory / name for name in file_names]


def open_tensors(paths: list[Path], layout: TensorLayout | None) -> TensorReaders:
    """Return, by tensor name, a function that reads each text-model tensor in the safetensors files `paths`.

    With the model family's `layout`, non-weight buffers are skipped, and prefixes such as "model." are removed from the
    names. Raise ValueError for an unreadable file or a quantized tensor.
    """
    readers: TensorReaders = {}
    for path in paths:
        try:
            file = safe_open(path, "numpy")
        except (OSError, SafetensorError) as error:
            raise ValueError(f"cannot read the weights {path}: {error}") from None
        for name in file.offset_keys():
            if NON_TEXT_MODULE_PATTERN.search(name):
                continue
            if layout and name.endswith(layout.buffer_suffixes):
                continue
            dtype = file.get_slice(name).get_dtype()
            if dtype not in SUPPORTED_DTYPES:
                expected = ", ".join(SUPPORTED_DTYPES)
                raise ValueError(f"the tensor {name} in {path} has dtype {dtype}; expected unquantized {expected}")
            normalized_name = layout.normalize_name(name) if layout else name
            readers[normalized_name] = functools.partial(_read_tensor, path, name)
    return readers


def _is_inside_directory(directory: Path, relative_path: Path) -> bool:
    """Whether `relative_path` resolves into `directory` or, from a Hub cache snapshot, into that cache's blobs."""
    if relative_path.anchor or ".." in relative_path.parts:
        return False
    directory = directory.resolve()
    allowed_roots = [directory]
    if directory.match("models--*/snapshots/*"):  # Blobs belong to one repository, or are shared by the cache.
        allowed_roots += [(parent / "blobs").resolve() for parent in directory.parents[1:3]]
    resolved_path = (directory / relative_path).resolve()
    return any(resolved_path.is_relative_to(root) for root in allowed_roots)


def _read_tensor(path: Path, name: str) -> np.ndarray:
    """Read the tensor `name` from the safetensors file at `path`.

    The file is memory-mapped again for each tensor, since a mapping keeps every page that it has read resident.
    """
    return safe_open(path, "numpy").get_tensor(name)
