"""The KV cache of a single layer.

Token `i` is in column `i`. Once a sliding-window layer's cache has grown to `get_ring_size`, it is a ring buffer, with
token `i` in column `i % ring_size`.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from rage.backend.cpu_kernels import apply_cpu_barrier

RING_HEADROOM = 16  # A ring holds this many tokens beyond its window, so that a step of that many can be rewound.


class LayerKV(NamedTuple):
    """The keys and values of one attention layer."""

    keys: Float[Array, "batch num_kv_heads sequence_length head_dim"]
    values: Float[Array, "batch num_kv_heads sequence_length head_dim"]


def get_ring_size(sliding_window: int | None) -> int | None:
    """Return the maximum number of columns of a layer with `sliding_window`, or None if it has no window."""
    return sliding_window and sliding_window + RING_HEADROOM


def limit_capacity(capacity: int, sliding_window: int | None) -> int:
    """Return the number of columns that a layer with `sliding_window` needs for sequences of `capacity` tokens."""
    return min(capacity, get_ring_size(sliding_window) or capacity)


def find_ring_tokens(lengths: Int[Any, " batch"], ring_size: int) -> Int[Any, "batch ring_size"]:
    """Return the index of the token in each column after `lengths` tokens. It is negative for an empty column."""
    last_indices = lengths[:, None] - 1
    return last_indices - (last_indices - np.arange(ring_size)[None]) % ring_size


def write_tokens(cache: LayerKV, new_kv: LayerKV, columns: Int[Array, "batch query_length"]) -> LayerKV:
    """Return `cache` with the tokens of `new_kv` at `columns` of its sequence axis. Other columns are dropped."""

    def write_head(cached: Array, update: Array, row_columns: Array) -> Array:
        return cached.at[row_columns].set(update, mode="drop", wrap_negative_indices=False)

    # Unlike indexing, vmap preserves the sharding of the batch and head axes.
    write_batch = jax.vmap(jax.vmap(write_head, (0, 0, None)))
    # Without the barrier, XLA repeats a single row's write in each reader, on a copy of the cache.
    return jax.tree.map(lambda cached, update: apply_cpu_barrier(write_batch(cached, update, columns)), cache, new_kv)
