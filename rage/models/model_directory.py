"""Model directories in rage's format, and the fingerprint that ties a world model to its decoder."""

import hashlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import rage_checkpoints
from flax.traverse_util import path_aware_map
from jax.sharding import Mesh

from rage.backend.mesh import to_host
from rage.io.files import read_manifest
from rage.layers.quantization import list_weights, sample_weight
from rage.models.config import DecoderConfig
from rage.models.decoder import Decoder
from rage.models.sharding import get_model_parallel_mesh, shard_weight

MODEL_FORMAT_VERSION = 2
MODEL_MANIFEST_NAME = "rage.json"
LOOKAHEAD_FILE_NAME = "lookahead.safetensors"
BUNDLED_MODELS_DIRECTORY = Path(rage_checkpoints.__file__).parent
# Fingerprints are stored in files, so this must not change.
FINGERPRINT_LENGTH = 16  # In hexadecimal digits.


def compute_fingerprint(weights: Any) -> str:
    """Return a hash of a sample of each array in the pytree `weights`. It is equal in float32, bfloat16 and int8."""
    if isinstance(weights, Decoder):  # Its other leaves are those of residual-stream edits.
        weights = weights.params
    return _hash_samples(to_host(_sample_weights(list_weights(weights))))


def compute_stored_fingerprints(weights: Any) -> tuple[str, str]:
    """Return two hashes that identify the host pytree `weights`: in its stored dtype, and once cast to float16.

    Each hashes a sample of every array, rounded to bfloat16. The two can differ, since rounding to float16 and then to
    bfloat16 is not the same as rounding to bfloat16.
    """
    samples = np.concatenate([sample_weight(weight).astype(np.float32) for weight in jax.tree.leaves(weights)])
    return _hash_samples(samples), _hash_samples(samples.astype(np.float16))


@jax.jit
def _sample_weights(weights: list[jax.Array]) -> jax.Array:
    """Return the `sample_weight` of each of `weights`, as one vector.

    They are hashed to identify the model. Concatenating them takes a single transfer to the host.
    """
    return jnp.concatenate([sample_weight(weight) for weight in weights])


def _hash_samples(samples: np.ndarray) -> str:
    """Return the truncated SHA-256 digest of `samples` after rounding to bfloat16.

    `samples` are elements of a model's weights. The rounding gives float32 and bfloat16 copies the same hash.
    """
    rounded_samples = samples.astype(np.float32).astype(jnp.bfloat16)
    return hashlib.sha256(rounded_samples.tobytes()).hexdigest()[:FINGERPRINT_LENGTH]


def find_bundled_world_model(decoder: Decoder) -> Path | None:
    """Return the bundled model directory whose world model was trained for `decoder`, if there is one.

    A world model is a small network that predicts a decoder's next hidden states. The directories ship in the
    `rage_checkpoints` package, and are matched by a hash of the decoder's weights.
    """
    return find_bundled_directory(compute_fingerprint(decoder))


def find_bundled_directory(*fingerprints: str) -> Path | None:
    """Return the bundled model directory whose decoder has any of `fingerprints`, if there is one.

    A fingerprint is a hash of a decoder's weights. The directories ship in the `rage_checkpoints` package.
    """
    for manifest_path in BUNDLED_MODELS_DIRECTORY.glob(f"*/{MODEL_MANIFEST_NAME}"):
        if read_model_manifest(manifest_path.parent)["fingerprint"] in fingerprints:
            return manifest_path.parent
    return None


def read_model_manifest(directory: Path) -> dict[str, Any]:
    """Return the contents of the rage.json in `directory`, after checking its format version."""
    return read_manifest(directory / MODEL_MANIFEST_NAME, MODEL_FORMAT_VERSION)


def restore_world_model(directory: Path) -> Any:
    """Return the world model's checkpoint in a model `directory`, as a nested dict of float32 arrays.

    A world model is a small network that predicts a decoder's next hidden states.
    """
    return jax.tree.map(lambda weight: jnp.asarray(weight, jnp.float32), _restore_checkpoint(directory / "world"))


def restore_decoder(directory: Path, dtype: Any, mesh: Mesh | None) -> tuple[Decoder, tuple[str, str]]:
    """Return the decoder that `train` wrote to `directory`, in `dtype` on `mesh`, and its stored fingerprints.

    The fingerprints identify the decoder: they are hashes of a sample of its weights, as stored and in float16.
    """
    stored_params = _restore_checkpoint(directory / "decoder")
    config = DecoderConfig.from_record(read_model_manifest(directory)["config"], get_model_parallel_mesh(mesh))
    params = path_aware_map(lambda path, weight: shard_weight(config, path, weight, mesh, dtype), stored_params)
    return Decoder(params, config), compute_stored_fingerprints(stored_params)


def _restore_checkpoint(path: Path) -> Any:
    """Return the pytree in the Orbax checkpoint at `path`."""
    from rage.io import checkpoint  # Deferred, since Orbax is slow to import and Hub models do not need it.

    return checkpoint.restore_tree(path)
