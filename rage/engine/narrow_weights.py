"""A lossless bfloat16 copy of float32 weights, as for a checkpoint that is stored in bfloat16.

On a CPU, a small batch's decode step takes as long as reading the weights, so it is faster from the copy. The
arithmetic stays float32, and so do the model's own weights, which users differentiate and update.
"""

import threading
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rage.backend.memory import get_free_bytes
from rage.core.pytree import is_concrete, map_nodes
from rage.core.types import Model
from rage.models.decoder import Decoder
from rage.models.decoder_base import is_builtin_decoder
from rage.models.sharding import EXPERT_LAYERS

MIN_WEIGHT_SIZE = 2**16  # Smaller matrices gain nothing.
FREE_MEMORY_FACTOR = 4  # A copy is made only if the free memory is this many times the size of the float32 weights.

# For the id of each live weight, its copy, or None if a copy would lose precision.
_copies: dict[int, Array | None] = {}
_lock = threading.Lock()


def narrow_weights(model: Model) -> Model:
    """Return `model` with bfloat16 copies of its decoders' matrices, where those are exact and fit in memory."""
    with _lock:
        return map_nodes(_narrow_decoder, model, Decoder)


def _narrow_decoder(decoder: Decoder) -> Decoder:
    head = decoder.head_weight
    if (
        not is_builtin_decoder(decoder)
        or not isinstance(head, Array)
        or head.dtype != jnp.float32
        or not is_concrete(head)
    ):
        return decoder
    if id(head) not in _copies:
        weight_bytes = sum(weight.nbytes for weight in jax.tree.leaves(decoder.params))
        if get_free_bytes() < FREE_MEMORY_FACTOR * weight_bytes:
            return decoder

    def narrow_parameter(path: tuple[Any, ...], weight: Array) -> Array:
        return _get_copy(weight) if path[-1].key in ("weight", *EXPERT_LAYERS) else weight

    return decoder.replace(params=jax.tree.map_with_path(narrow_parameter, decoder.params) | {"head": _get_copy(head)})


def _get_copy(weight: Array) -> Array:
    """Return `weight` in bfloat16 if that is exact, and otherwise `weight`. The copy lives as long as `weight`."""
    if not isinstance(weight, Array) or weight.dtype != jnp.float32 or weight.size < MIN_WEIGHT_SIZE:
        return weight
    if id(weight) not in _copies:
        bits = np.asarray(weight).view(np.uint32)
        # bfloat16 is the upper half of float32. The first row rejects most other weights quickly.
        is_exact = not any(np.bitwise_or.reduce(part, None) & 0xFFFF for part in (bits[0], bits))
        _copies[id(weight)] = weight.astype(jnp.bfloat16) if is_exact else None
        weakref.finalize(weight, _copies.pop, id(weight))
    copy = _copies[id(weight)]
    return weight if copy is None else copy
