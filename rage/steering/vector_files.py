"""The two file formats of a steering vector: versioned safetensors, and the GGUF control vector of llama.cpp.

In both, the tensor "direction.N" belongs to the output of the block with index N, counted from 0.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from rage.io.files import write_atomically

type Directions = dict[int, np.ndarray]

FORMAT_VERSION = 1
VERSION_KEY = "rage_steering_vector"
UNKNOWN_MODEL_TYPE = "unknown"
TENSOR_NAME_PATTERN = re.compile(r"direction\.([0-9]+)")
GGUF_MAGIC = b"GGUF"
GGUF_ARCHITECTURE = "controlvector"
GGUF_MODEL_TYPE_KEY = "controlvector.model_hint"
# llama.cpp rejects a file with the tensor "direction.0", so that direction is stored as metadata, which it ignores.
GGUF_FIRST_LAYER_KEY = "rage.direction.0"


def write_vector_file(path: Path, directions: Directions, model_type: str) -> None:
    """Atomically write `directions` to `path`: as GGUF if its suffix is ".gguf", and otherwise as safetensors."""
    is_gguf = path.suffix.lower() == ".gguf"
    if is_gguf and list(directions) == [0]:
        raise ValueError("the vector has only layer 0, which llama.cpp cannot steer; save it as .safetensors")
    tensors = {f"direction.{layer}": direction for layer, direction in directions.items()}
    with write_atomically(path) as temporary_path:
        if is_gguf:
            _write_gguf(temporary_path, tensors, model_type)
        else:
            metadata = {VERSION_KEY: str(FORMAT_VERSION), "model_type": model_type}
            temporary_path.write_bytes(safetensors.numpy.save(tensors, metadata))


def read_vector_file(path: Path) -> tuple[Directions, str]:
    """Return the directions and the model type in `path`, whose format is detected from its first bytes."""
    with path.open("rb") as file:
        is_gguf = file.read(len(GGUF_MAGIC)) == GGUF_MAGIC
    tensors, model_type = _read_gguf(path) if is_gguf else _read_safetensors(path)
    directions = {}
    for name, tensor in tensors.items():
        match = TENSOR_NAME_PATTERN.fullmatch(name)
        if not match or tensor.dtype.kind != "f":
            raise ValueError(f"it has the {tensor.dtype} tensor {name}; expected floating-point tensors direction.N")
        directions[int(match[1])] = tensor
    return directions, model_type


def _read_safetensors(path: Path) -> tuple[dict[str, np.ndarray], str]:
    """Return the tensors by name and the model type, after checking the format version."""
    try:
        metadata = safetensors.safe_open(path, "numpy").metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is neither safetensors nor GGUF ({error})") from None
    if VERSION_KEY not in metadata:
        raise ValueError(f"its metadata lacks {VERSION_KEY}; expected a file from SteeringVector.save")
    if metadata[VERSION_KEY] != str(FORMAT_VERSION):
        raise ValueError(
            f"it has format {metadata[VERSION_KEY]}, and this release of rage reads format {FORMAT_VERSION}"
        )
    return safetensors.numpy.load_file(path), metadata.get("model_type", UNKNOWN_MODEL_TYPE)


def _write_gguf(path: Path, tensors: Mapping[str, np.ndarray], model_type: str) -> None:
    """Write a control vector with the keys that llama.cpp's generator and repeng write."""
    import gguf  # Deferred, since only this format needs it.

    writer = gguf.GGUFWriter(path, GGUF_ARCHITECTURE)
    writer.add_string(GGUF_MODEL_TYPE_KEY, model_type or UNKNOWN_MODEL_TYPE)
    writer.add_uint32("controlvector.layer_count", len(tensors.keys() - {"direction.0"}))
    for name, tensor in tensors.items():
        if name == "direction.0":
            writer.add_array(GGUF_FIRST_LAYER_KEY, tensor.tolist())
        else:
            writer.add_tensor(name, tensor)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _read_gguf(path: Path) -> tuple[dict[str, np.ndarray], str]:
    """Return the tensors by name and the model type of a GGUF control vector."""
    import gguf  # Deferred, since only this format needs it.

    try:
        reader = gguf.GGUFReader(path)
    except (IndexError, KeyError, ValueError) as error:
        raise ValueError(f"it is truncated or invalid GGUF ({error})") from None
    keys = "general.architecture", GGUF_MODEL_TYPE_KEY, GGUF_FIRST_LAYER_KEY
    metadata = {key: reader.fields[key].contents() for key in keys if key in reader.fields}
    architecture = metadata.get("general.architecture", GGUF_ARCHITECTURE)
    if architecture != GGUF_ARCHITECTURE:
        raise ValueError(f"its GGUF architecture is {architecture!r}; expected {GGUF_ARCHITECTURE!r}")
    tensors: dict[str, np.ndarray] = {tensor.name: tensor.data for tensor in reader.tensors}
    if GGUF_FIRST_LAYER_KEY in metadata:
        tensors["direction.0"] = np.array(metadata[GGUF_FIRST_LAYER_KEY], np.float32)
    return tensors, metadata.get(GGUF_MODEL_TYPE_KEY, UNKNOWN_MODEL_TYPE)
