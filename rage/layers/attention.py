"""Grouped-query attention: its interface, and its implementations for a prefill.

A metadata class determines which keys each query attends to; those of a decode step are in `decode_attention.py`. The
queries arrive already scaled. A relative position is the position of a query minus that of a key; a negative one masks
the key.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int

from rage.layers.kv_cache import LayerKV
from rage.layers.rotary import HeadStates

PADDED_PREFILL_CHUNK_SIZE = 1024  # Tokens per chunk of a padded prefill; see `map_row_chunks`.
MIN_QUERY_BLOCK_SIZE = 192
MAX_QUERY_BLOCKS = 8
MASK_VALUE = -1e30  # Finite, so that a padding query, whose keys are all masked, does not produce NaN.

# Maps inputs [batch, sequence_length, ...] and a state, which is None at the start, to outputs and the next state.
# Leading inputs of zeros must have no effect.
type Recurrence = Callable[[Array, Any], tuple[Array, Any]]


class AttentionOptions(NamedTuple):
    """The sliding window and the logit soft cap of a layer. None disables either."""

    sliding_window: int | None = None
    logit_softcap: float | None = None

    def mask_scores(self, scores: Array, mask: Array, relative_positions: Array) -> Array:
        """Soft-cap `scores`, then set them to MASK_VALUE where `mask` is False or the key is outside the window.

        `mask` and `relative_positions` (query position minus key position) broadcast to the shape of `scores`.
        """
        if self.logit_softcap is not None:
            scores = self.logit_softcap * jnp.tanh(scores / self.logit_softcap)
        if self.sliding_window is not None:
            mask = mask & (relative_positions < self.sliding_window)
        return jnp.where(mask, scores, MASK_VALUE)


class AttentionMetadata(Protocol):
    """One way to run a layer's attention. An implementation must be a pytree."""

    def attend(
        self, queries: HeadStates, new_kv: LayerKV | None, cache: Any, options: AttentionOptions, /
    ) -> tuple[Array, Any]:
        """Return the attention output, in the shape of `queries`, and the layer's `cache` with `new_kv` added.

        `new_kv` is None if `cache` is the result of an earlier layer's call, and so has the new tokens already.
        """

    def run_recurrence(self, recurrence: Recurrence, inputs: Array, cache: Any, /) -> tuple[Array, Any]:
        """Return the outputs of `recurrence` for `inputs`, and its state after them, in place of attention."""


class PaddedPrefill(NamedTuple):
    """Metadata for a padded batch with one sequence in each row. `mask` is False at padding."""

    mask: Bool[Array, "batch sequence_length"]

    def attend(
        self, queries: HeadStates, new_kv: LayerKV | None, cache: Any, options: AttentionOptions
    ) -> tuple[HeadStates, LayerKV]:
        """Return the causal self-attention of `queries` over `new_kv`, and `new_kv` as the cache entry.

        The queries are processed in blocks. A block skips the keys after it, and the scores of only one block are
        in memory at a time.
        """
        kv: LayerKV = new_kv or cache
        sequence_length = queries.shape[2]
        # `self.mask` is False at padding, which therefore does not count toward the sliding window.
        positions = self.mask.cumsum(1)

        def attend_block(start: int, end: int) -> Array:
            """Return causal attention for the queries in columns [start, end), over the keys before column `end`.

            Padding keys and future keys get the relative position -1, which masks them.
            """
            is_visible = jnp.tri(end - start, end, start, bool)[None] & self.mask[:, None, :end]
            relative_positions = positions[:, start:end, None] - positions[:, None, :end]
            prefix_kv = LayerKV(kv.keys[:, :, :end], kv.values[:, :, :end])
            block_queries = queries[:, :, start:end]
            return _compute_attention(block_queries, prefix_kv, jnp.where(is_visible, relative_positions, -1), options)

        boundaries = [*range(0, sequence_length, get_query_block_size(sequence_length)), sequence_length]
        block_outputs = [attend_block(start, end) for start, end in itertools.pairwise(boundaries)]
        return jnp.concatenate(block_outputs, 2), kv

    def run_recurrence(self, recurrence: Recurrence, inputs: Array, cache: None) -> tuple[Array, Any]:
        """Run `recurrence` from its initial state, with each row's padding zeroed and moved to the start."""
        take_columns = jax.vmap(lambda row, columns: row[columns])
        order = jnp.argsort(self.mask, stable=True)
        outputs, state = recurrence(take_columns(jnp.where(self.mask[..., None], inputs, 0), order), None)
        return take_columns(outputs, jnp.argsort(order)), state


class PackedPrefill(NamedTuple):
    """Metadata for a chunk of tokens from several sequences, packed into a single row.

    The layer's cache is a buffer [1, num_kv_heads, capacity, head_dim] for the tokens of all chunks.

    Attributes:
        start: The index in the buffer of the chunk's first token.
        prefix_indices: The indices in the buffer of the earlier tokens that the chunk attends to.
        relative_positions: The relative position of each query to each prefix key and chunk key; -1 masks the key.
    """

    start: Int[Array | np.ndarray, ""]
    prefix_indices: Int[Array | np.ndarray, " prefix_length"]
    relative_positions: Int[Array | np.ndarray, "chunk_length prefix_length+chunk_length"]

    def attend(
        self, queries: HeadStates, new_kv: LayerKV | None, cache: LayerKV, options: AttentionOptions
    ) -> tuple[HeadStates, LayerKV]:
        """Write `new_kv` to `cache`, and attend over the prefix and the chunk."""
        start = self.start
        if new_kv is None:
            new_kv = jax.tree.map(lambda cached: lax.dynamic_slice_in_dim(cached, start, queries.shape[2], 2), cache)
        else:
            cache = jax.tree.map(lambda old, new: lax.dynamic_update_slice_in_dim(old, new, start, 2), cache, new_kv)
        kv = jax.tree.map(
            lambda cached, new: jnp.concatenate([cached[:, :, self.prefix_indices], new], 2), cache, new_kv
        )
        return _compute_attention(queries, kv, jnp.asarray(self.relative_positions)[None], options), cache

    def run_recurrence(self, recurrence: Recurrence, inputs: Array, cache: Any) -> tuple[Array, Any]:
        """Raise ValueError: a recurrence needs a row for each sequence."""
        raise ValueError("a recurrent layer cannot run on packed sequences; expected a padded prefill")


def get_query_block_size(sequence_length: int) -> int:
    """Return the number of queries that a padded prefill processes at a time.

    Blocks bound the memory of the attention scores. Their count is capped, since each is unrolled at compile time.
    """
    return max(MIN_QUERY_BLOCK_SIZE, math.ceil(sequence_length / MAX_QUERY_BLOCKS))


def _compute_attention(
    queries: HeadStates,
    kv: LayerKV,
    relative_positions: Int[Array, "batch query_length key_length"],
    options: AttentionOptions,
) -> HeadStates:
    """Return softmax(queries @ keys.T) @ values, with the keys at negative `relative_positions` masked.

    `queries` [batch, num_heads, query_length, head_dim] are already scaled. A relative position is the query's minus
    the key's, and `options` has the sliding window and the soft cap. The scores are float32, and the softmax is
    normalized after the product with the values.
    """
    relative_positions = relative_positions[:, None, None]
    num_kv_heads = kv.keys.shape[1]
    # Axes: b is the batch, h the KV head, g the query head in its group, q the query, k the key, d the head dimension.
    grouped_queries = queries.reshape(len(queries), num_kv_heads, -1, *queries.shape[2:])
    scores = jnp.einsum("bhgqd,bhkd->bhgqk", grouped_queries, kv.keys, preferred_element_type=jnp.float32)
    scores = options.mask_scores(scores, relative_positions >= 0, relative_positions)
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    output = jnp.einsum("bhgqk,bhkd->bhgqd", weights.astype(queries.dtype), kv.values)
    return (output / weights.sum(-1, keepdims=True)).astype(queries.dtype).reshape(queries.shape)
