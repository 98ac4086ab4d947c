"""Loading of a transformers checkpoint into a `Decoder`. A missing or unexpected tensor is an error."""

import fnmatch
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from rage.io.files import read_json
from rage.io.progress import track_progress
from rage.layers.quantization import Weight, sample_weight
from rage.models.config import DecoderConfig
from rage.models.decoder import Decoder
from rage.models.hf_configs import extract_text_config, read_config
from rage.models.hf_layouts import HEAD_TENSOR_NAME, TensorLayout
from rage.models.hf_shards import TensorReader, TensorReaders, list_shards, open_tensors
from rage.models.lora import merge_adapter
from rage.models.model_directory import compute_stored_fingerprints
from rage.models.sharding import EXPERT_LAYERS, VOCABULARY_TABLES, get_model_parallel_mesh, shard_weight

type ParamPath = tuple[str, ...]  # A key path in `Decoder.params`, such as ("block_0", "qkv", "weight").

WEIGHTS_PATTERN = "model*.safetensors*"  # A glob pattern for the weight files and their index.
GENERATION_CONFIG_NAME = "generation_config.json"
ADAPTER_CONFIG_NAME = "adapter_config.json"
ADAPTER_WEIGHTS_NAME = "adapter_model.safetensors"
PROGRESS_BAR_THRESHOLD = 5e8  # A model with more parameters shows a progress bar while it loads.
# The error message for each glob pattern of an unsupported weight format.
UNSUPPORTED_FORMAT_MESSAGES = {
    "pytorch_model*.bin": "has its weights in pytorch_model.bin, a pickle that can run code; save them as safetensors",
    "*.gguf": "has its weights as GGUF; pass the safetensors checkpoint that they were converted from",
}


def require_weights(model_name: str | Path, file_names: list[str]) -> None:
    """Raise ValueError unless `file_names` include safetensors weights. The error names any other weight format."""
    if fnmatch.filter(file_names, WEIGHTS_PATTERN):
        return
    for pattern, message in UNSUPPORTED_FORMAT_MESSAGES.items():
        if fnmatch.filter(file_names, pattern):
            raise ValueError(f"{model_name} {message}")
    raise ValueError(f"{model_name} has no model.safetensors or rage.json; expected a transformers or rage checkpoint")


def read_checkpoint(
    directory: Path,
    vocab_size: int | None = None,
    dtype: Any = np.float32,
    mesh: Mesh | None = None,
    adapter_directory: Path | None = None,
    num_optional_tokens: int = 0,
) -> tuple[Decoder, tuple[str, str]]:
    """Load a transformers checkpoint.

    Args:
        directory: The directory with config.json and the safetensors files.
        vocab_size: The tokenizer's vocabulary size. Embedding and LM head rows beyond it are padding, and are dropped.
        dtype: The dtype of the loaded weights.
        mesh: The device mesh on which to place the weights.
        adapter_directory: The directory of a LoRA adapter to merge into the weights.
        num_optional_tokens: The number of the tokenizer's last tokens for which the model may lack embeddings.

    Returns:
        The decoder, and two fingerprints that identify it: hashes of a sample of its weights, as stored and in float16.
    """
    layout, config = read_model_config(directory)
    readers = open_tensors(list_shards(directory), layout)
    if config.tie_embeddings:
        _remove_tied_head(readers, layout.embedding_tensor_name)
    _require_tensors(readers, [layout.embedding_tensor_name], directory)
    _remove_shared_kv_tensors(readers, config)
    if adapter_directory:
        readers, config = _apply_adapter(adapter_directory, readers, layout, config)

    vocab_size = vocab_size or config.vocab_size
    if vocab_size - num_optional_tokens > config.vocab_size:
        raise ValueError(f"the tokenizer has {vocab_size} tokens; expected at most the model's {config.vocab_size}")
    vocab_size = min(vocab_size, config.vocab_size)

    expected_shapes = flatten_dict(jax.eval_shape(lambda: Decoder.random(jax.random.key(0), config).params))
    sharded_config = replace(config, mesh=get_model_parallel_mesh(mesh))
    fingerprint_samples = {}

    def load_weight(path: ParamPath) -> Weight:
        """Read, fuse and shard the parameter at the key `path`, removing its checkpoint tensors from `readers`.

        Waiting for the transfer bounds the number of host copies in memory.
        """
        tensor_names = layout.get_tensor_names(path, config, readers)
        _require_tensors(readers, tensor_names, directory)
        tensors = {name: readers.pop(name)() for name in tensor_names}
        weight = _convert_weight(tensors, path, expected_shapes[path].shape, layout, config.num_heads)
        if path[0] in VOCABULARY_TABLES:
            weight = weight[:vocab_size]
        fingerprint_samples[path] = sample_weight(weight).copy()
        return jax.block_until_ready(shard_weight(sharded_config, path, weight, mesh, dtype))

    # Loading a weight takes several times its size, so the largest are loaded first, while memory is still free.
    paths = sorted(expected_shapes, key=lambda path: -expected_shapes[path].size)
    with ThreadPoolExecutor(2) as executor:  # Reading one tensor overlaps with transferring another.
        weights: Any = executor.map(load_weight, paths)
        if sum(shape.size for shape in expected_shapes.values()) > PROGRESS_BAR_THRESHOLD:
            weights = track_progress(weights, "Loading", len(paths))
        params = unflatten_dict(dict(zip(paths, weights, strict=True)))
    if readers:
        raise ValueError(f"the checkpoint in {directory} has the tensor {min(readers)}, which its config does not use")

    end_tokens = _read_end_tokens(directory, adapter_directory)
    decoder = Decoder(params, replace(sharded_config, vocab_size=vocab_size, end_tokens=end_tokens))
    return decoder, compute_stored_fingerprints(unflatten_dict(fingerprint_samples))


def read_model_config(directory: Path) -> tuple[TensorLayout, DecoderConfig]:
    """Parse the config.json in `directory`. Raise ValueError if it is missing or unsupported."""
    path = directory / "config.json"
    if not path.exists():
        raise ValueError(f"{directory} has no config.json")
    config = read_json(path)
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds a {type(config).__name__}; expected a JSON object")
    return read_config(config)


def _require_tensors(readers: TensorReaders, tensor_names: list[str], directory: Path) -> None:
    """Raise ValueError unless the checkpoint in `directory`, whose tensors are `readers`, has all `tensor_names`."""
    for name in tensor_names:
        if name not in readers:
            raise ValueError(f"the checkpoint in {directory} lacks the tensor {name}")


def _remove_tied_head(readers: TensorReaders, embedding_name: str) -> None:
    """Update `readers` in place so that tied weights, stored under either name or both, are under `embedding_name`.

    Raise ValueError if the LM head and the embedding differ.
    """
    if HEAD_TENSOR_NAME not in readers:
        return
    read_head = readers.pop(HEAD_TENSOR_NAME)
    read_embedding = readers.setdefault(embedding_name, read_head)
    if not _are_tensors_equal(read_embedding, read_head):
        raise ValueError(f"tie_word_embeddings is true, but {HEAD_TENSOR_NAME} differs from {embedding_name}")


def _remove_shared_kv_tensors(readers: TensorReaders, config: DecoderConfig) -> None:
    """Remove from `readers` the unused key and value weights that Gemma 4 stores for the layers that share a cache."""
    prefixes = tuple(
        f"layers.{index}.self_attn.{projection}_"
        for index in range(config.num_layers)
        if config.find_kv_source(index) != index
        for projection in "kv"
    )
    for name in [name for name in readers if name.startswith(prefixes)]:
        del readers[name]


def _convert_weight(
    tensors: dict[str, np.ndarray],
    path: ParamPath,
    expected_shape: tuple[int, ...],
    layout: TensorLayout,
    num_heads: int,
) -> np.ndarray:
    """Fuse checkpoint `tensors`, given by name, into the parameter at `path` of `Decoder.params`.

    Linear weights become [out_features, in_features], and a QKV weight is ordered as all queries, all keys, then all
    values. Raise ValueError if the result does not have `expected_shape`.
    """
    arrays = list(tensors.values())
    weight = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
    if layout.is_transposed and path[-1] == "weight":
        weight = weight.T
    if path[-1] in EXPERT_LAYERS and weight.shape == (math.prod(expected_shape[:2]), expected_shape[2]):
        weight = weight.reshape(expected_shape)
    if weight.shape != expected_shape:
        raise ValueError(
            f"{' + '.join(list(tensors)[:4])} has shape {weight.shape}, but the config implies {expected_shape}"
        )
    if layout.is_qkv_interleaved and "qkv" in path:
        weight = weight.reshape(num_heads, 3, -1).swapaxes(0, 1).reshape(weight.shape)
    return weight


def _apply_adapter(
    adapter_directory: Path, base_readers: TensorReaders, layout: TensorLayout, config: DecoderConfig
) -> tuple[TensorReaders, DecoderConfig]:
    """Return the tensor readers and the config of the base model with the LoRA adapter merged in.

    The adapter may resize the vocabulary, and untie the LM head from the embedding.
    """
    embedding_name = layout.embedding_tensor_name
    adapter_readers = open_tensors([adapter_directory / ADAPTER_WEIGHTS_NAME], layout=None)
    tied_names = (embedding_name, HEAD_TENSOR_NAME) if config.tie_embeddings else ()
    base_readers = base_readers | dict.fromkeys(tied_names, base_readers[embedding_name])
    readers = merge_adapter(
        base_readers, adapter_readers, read_json(adapter_directory / ADAPTER_CONFIG_NAME), layout, tied_names
    )
    read_embedding = readers[embedding_name]
    if read_embedding is not base_readers[embedding_name]:
        config = replace(config, vocab_size=len(read_embedding()))
    is_tied = config.tie_embeddings and _are_tensors_equal(read_embedding, readers[HEAD_TENSOR_NAME])
    if is_tied:
        del readers[HEAD_TENSOR_NAME]
    return readers, replace(config, tie_embeddings=is_tied)


def _are_tensors_equal(read_first: TensorReader, read_second: TensorReader) -> bool:
    """Return whether two lazy tensor readers give equal arrays. Identical readers are not called."""
    return read_first is read_second or np.array_equal(read_first(), read_second())


def _read_end_tokens(directory: Path, adapter_directory: Path | None) -> tuple[int, ...]:
    """Return the first eos_token_id in the adapter's generation config, the base model's, or config.json."""
    paths = [directory / GENERATION_CONFIG_NAME, directory / "config.json"]
    if adapter_directory:
        paths.insert(0, adapter_directory / GENERATION_CONFIG_NAME)
    for path in filter(Path.exists, paths):
        eos_token_id = extract_text_config(read_json(path)).get("eos_token_id")
        if eos_token_id is not None:
            return tuple(np.ravel(eos_token_id).tolist())
    return ()
