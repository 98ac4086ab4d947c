"""Grouped-query attention of a decode step over a KV cache. `attention.py` describes the interface."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from rage.backend.cpu_kernels import apply_weights_on_cpu, compute_scores_on_cpu, select_kernel
from rage.core.batch_ops import deinterleave_rows, interleave_rows
from rage.core.profile import get_profile
from rage.layers.attention import AttentionOptions, Recurrence
from rage.layers.cudnn_attention import attend_with_cudnn, is_cudnn_correct
from rage.layers.kv_cache import RING_HEADROOM, LayerKV, find_ring_tokens, get_ring_size, write_tokens
from rage.layers.rotary import HeadStates

# Up to this many beams, each beam scores the keys of all of them. More beams gather their ancestors' keys instead.
MAX_DENSE_BEAMS = 8

# Axis 2 holds the queries of all heads that share a KV head.
type GroupedQueries = Float[Array, "batch num_kv_heads num_queries head_dim"]
type Scores = Float[Array, "batch num_kv_heads num_queries key_length"]


class SharedPrefix(NamedTuple):
    """One layer's keys and values of prompts that several adjacent rows continue. `mask` is False at padding.

    If the prompts are longer than the layer's sliding window, `kv` has only the last tokens of each, right-aligned.
    """

    kv: LayerKV
    mask: Bool[Array, "num_prompts prompt_length"]

    def get_kv_mask(self) -> Array:
        """Return the mask for the columns of `kv`."""
        num_columns = self.kv.keys.shape[2]
        if num_columns == self.mask.shape[1]:
            return self.mask
        return jnp.arange(num_columns, 0, -1)[None] <= self.mask.sum(1, keepdims=True)


class CachedDecode(NamedTuple):
    """Metadata for a decode step.

    Attributes:
        lengths: The number of tokens that each row has in the layer's cache.
        prefix: The tokens before those, or None if the layer's cache starts at position 0.
        source_offsets: For each row and column, the row that stores this token minus the row itself. None if each row
            stores its own tokens. It requires `prefix`, since beams share only the rows of their prompt.
    """

    lengths: Int[Array, " batch"]
    prefix: SharedPrefix | None = None
    source_offsets: Int[Array, "batch capacity"] | None = None

    def attend(
        self, queries: HeadStates, new_kv: LayerKV | None, cache: LayerKV, options: AttentionOptions
    ) -> tuple[HeadStates, LayerKV]:
        """Write `new_kv` to `cache`, and attend with a single softmax over the prefix and `cache`."""
        batch_size, num_heads, query_length, head_dim = queries.shape
        _, num_kv_heads, capacity, _ = cache.keys.shape
        columns = self.lengths[:, None] + jnp.arange(query_length)[None]
        is_ring = capacity == get_ring_size(options.sliding_window)
        if is_ring and query_length > RING_HEADROOM:
            raise ValueError(
                f"extend got {query_length} tokens per row; expected at most {RING_HEADROOM}, since the cache holds "
                "only a sliding window"
            )
        if new_kv is not None:
            cache = write_tokens(cache, new_kv, columns % capacity if is_ring else columns)
        if self._supports_cudnn(queries, cache, options):
            return attend_with_cudnn(queries, cache, self.lengths + 1), cache

        grouped_queries = queries.reshape(batch_size, num_kv_heads, -1, head_dim)
        query_columns = jnp.tile(columns, (1, num_heads // num_kv_heads))[:, None, :, None]
        key_indices, source_offsets = jnp.arange(capacity)[None], self.source_offsets
        if is_ring:
            key_indices = find_ring_tokens(self.lengths + query_length, capacity)
            if source_offsets is not None:
                source_offsets = jnp.take_along_axis(source_offsets, key_indices, 1, mode="clip")
        reader = self._create_reader(cache, source_offsets)
        relative_positions = query_columns - key_indices[:, None, None]
        is_visible = (relative_positions >= 0) & (key_indices[:, None, None] >= 0)
        scores = options.mask_scores(reader.compute_scores(grouped_queries), is_visible, relative_positions)
        if self.prefix is None:
            return reader.apply_weights(jax.nn.softmax(scores).astype(queries.dtype)).reshape(queries.shape), cache

        prefix_reader = _SharedReader(self.prefix.kv)
        prefix_mask = self.prefix.get_kv_mask().repeat(batch_size // len(self.prefix.mask), 0)[:, None, None]
        relative_positions = query_columns + prefix_mask.sum(-1, keepdims=True) - prefix_mask.cumsum(-1) + 1
        prefix_scores = options.mask_scores(
            prefix_reader.compute_scores(grouped_queries), prefix_mask, relative_positions
        )
        weights = jax.nn.softmax(jnp.concatenate([scores, prefix_scores], -1)).astype(queries.dtype)
        output = reader.apply_weights(weights[..., :capacity]) + prefix_reader.apply_weights(weights[..., capacity:])
        return output.reshape(queries.shape), cache

    def run_recurrence(self, recurrence: Recurrence, inputs: Array, cache: Any) -> tuple[Array, Any]:
        """Advance each row's state, `cache`, by `inputs`."""
        return recurrence(inputs, cache)

    def _supports_cudnn(self, queries: HeadStates, cache: LayerKV, options: AttentionOptions) -> bool:
        is_plain = self.prefix is None and options == AttentionOptions() and queries.shape[2] == 1
        is_enabled = get_profile().uses_cudnn_attention and queries.dtype.itemsize == 2
        return is_plain and is_enabled and is_cudnn_correct(queries.shape, cache.keys.shape, queries.dtype)

    def _create_reader(self, cache: LayerKV, source_offsets: Array | None) -> "_SharedReader | _BeamReader":
        if source_offsets is None or self.prefix is None:
            return _SharedReader(cache)
        num_prompts = len(self.prefix.mask)
        offsets = source_offsets.reshape(num_prompts, -1, source_offsets.shape[1])
        num_beams = offsets.shape[1]
        sources = offsets + jnp.arange(num_beams)[None, :, None]
        if num_beams <= MAX_DENSE_BEAMS:
            return _BeamReader(cache, sources[:, None] == jnp.arange(num_beams)[None, :, None, None])

        def gather_sources(array: Array) -> Array:
            groups = array.reshape(num_prompts, num_beams, *array.shape[1:])
            return jnp.take_along_axis(groups, sources[:, :, None, :, None], 1, mode="clip").reshape(array.shape)

        return _SharedReader(jax.tree.map(gather_sources, cache))


class MultiCacheDecode(NamedTuple):
    """Metadata for a decode step over several KV caches, which share the layer's matrix multiplications.

    The rows are interleaved: row `i` belongs to cache `i % len(cache_metadata)`.
    """

    cache_metadata: list[CachedDecode]

    def attend(
        self, queries: HeadStates, new_kv: LayerKV | None, caches: list[LayerKV], options: AttentionOptions
    ) -> tuple[HeadStates, list[LayerKV]]:
        """Run `CachedDecode.attend` on the rows of each of `caches`."""
        cache_inputs = deinterleave_rows((queries, new_kv), len(caches))
        results = [
            metadata.attend(cache_queries, cache_kv, cache, options)
            for metadata, (cache_queries, cache_kv), cache in zip(
                self.cache_metadata, cache_inputs, caches, strict=True
            )
        ]
        return interleave_rows([output for output, _ in results]), [cache for _, cache in results]

    def run_recurrence(self, recurrence: Recurrence, inputs: Array, caches: list[Any]) -> tuple[Array, list[Any]]:
        """Run `recurrence` on the rows of each of `caches`."""
        outputs, states = zip(*map(recurrence, deinterleave_rows(inputs, len(caches)), caches), strict=True)
        return interleave_rows(list(outputs)), list(states)


class _SharedReader(NamedTuple):
    """Reads keys and values of which each row serves one or more adjacent rows of queries."""

    kv: LayerKV

    def compute_scores(self, queries: GroupedQueries) -> Scores:
        scores = _compute_scores(_merge_rows(queries, len(self.kv.keys)), self.kv.keys)
        return _split_rows(scores, len(queries))

    def apply_weights(self, weights: Scores) -> GroupedQueries:
        outputs = _apply_weights(_merge_rows(weights, len(self.kv.values)), self.kv.values)
        return _split_rows(outputs, len(weights))


class _BeamReader(NamedTuple):
    """Reads a cache in which a beam's tokens lie in the rows of its ancestors, without moving them.

    Attributes:
        kv: The cache, with `num_beams` adjacent rows per prompt.
        is_source: Whether each row (axis 1) stores the token that each beam (axis 2) has at each column.
    """

    kv: LayerKV
    is_source: Bool[Array, "num_prompts num_beams num_beams capacity"]

    def compute_scores(self, queries: GroupedQueries) -> Scores:
        num_prompts, num_beams, _, capacity = self.is_source.shape
        all_scores = _compute_scores(_merge_rows(queries, num_prompts).repeat(num_beams, 0), self.kv.keys)
        # Axes: prompt, storing row, KV head, beam, query, column.
        all_scores = all_scores.reshape(num_prompts, num_beams, queries.shape[1], num_beams, -1, capacity)
        scores = jnp.where(self.is_source[:, :, None, :, None], all_scores, 0).sum(1)
        return scores.swapaxes(1, 2).reshape(*queries.shape[:3], capacity)

    def apply_weights(self, weights: Scores) -> GroupedQueries:
        num_prompts, num_beams, _, capacity = self.is_source.shape
        batch_size, num_kv_heads, _, _ = weights.shape
        merged_weights = _merge_rows(weights, num_prompts).reshape(
            num_prompts, 1, num_kv_heads, num_beams, -1, capacity
        )
        all_weights = jnp.where(self.is_source[:, :, None, :, None], merged_weights, 0)
        outputs = _apply_weights(all_weights.reshape(batch_size, num_kv_heads, -1, capacity), self.kv.values)
        return _split_rows(outputs.reshape(num_prompts, num_beams, *outputs.shape[1:]).sum(1), batch_size)


def _merge_rows(array: Array, num_groups: int) -> Array:
    """Merge adjacent rows into the query axis: [batch, heads, queries, size] to [num_groups, heads, -1, size]."""
    batch_size, num_kv_heads, _, size = array.shape
    array = array.reshape(num_groups, batch_size // num_groups, num_kv_heads, -1, size).swapaxes(1, 2)
    return array.reshape(num_groups, num_kv_heads, -1, size)


def _split_rows(array: Array, batch_size: int) -> Array:
    """Invert `_merge_rows`."""
    num_groups, num_kv_heads, _, size = array.shape
    array = array.reshape(num_groups, num_kv_heads, batch_size // num_groups, -1, size).swapaxes(1, 2)
    return array.reshape(batch_size, num_kv_heads, -1, size)


def _compute_scores(queries: GroupedQueries, keys: Array) -> Scores:
    """Return the float32 dot product of each query with each key."""

    def multiply(queries: Array, keys: Array) -> Array:
        return jnp.einsum("bhqd,bhkd->bhqk", queries, keys, preferred_element_type=jnp.float32)

    return select_kernel(queries, keys, cpu=compute_scores_on_cpu, default=multiply)


def _apply_weights(weights: Scores, values: Array) -> GroupedQueries:
    """Return the sum of `values` under the attention `weights` of each query."""
    return select_kernel(weights, values, cpu=apply_weights_on_cpu, default=jnp.matmul)
