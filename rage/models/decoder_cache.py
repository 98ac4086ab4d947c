"""The KV cache of all layers of a decoder, and the operations on any model's cache that contains it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from rage.core.batch_ops import repeat_rows, take_rows
from rage.core.jit import bounded_jit
from rage.core.pytree import Node, static
from rage.core.types import Cache, Shared
from rage.layers.decode_attention import CachedDecode, SharedPrefix
from rage.layers.delta_net import DeltaNetState
from rage.layers.kv_cache import LayerKV, limit_capacity

# A recurrent layer has a state, and a layer that reads an earlier one's cache has None.
type LayerCache = LayerKV | DeltaNetState | None


class KVCache(Node):
    """A decoder's keys and values, with one slot (row) per sequence on axis 0.

    Attributes:
        layers: For each layer, the generated tokens of each slot, after its prompt unless `prefix` holds that.
            A recurrent layer has its state after all of the slot's tokens.
        prefix: A pair of each layer's prompt keys and values, and the prompts' padding mask; or None. The slots that
            continue the same prompt share it.
        positions: The position of each row's next token in its sequence, prompt included.
        num_generated: The number of generated tokens that each row has in the cache.
        source_offsets: For each row and column of `layers`, the row that stores the token minus the row itself. A
            search reorders these instead of `layers`. None if each row stores its own tokens.
        is_resizable: Whether the engine allocated the cache, and grows it on demand.
        sliding_windows: Each layer's window or None, which limits its number of columns.
        fixed_capacity: The number of tokens per row for which a cache that is not resizable was allocated.
    """

    layers: list[LayerCache]
    prefix: Shared | None
    positions: Int[Array, " batch"]
    num_generated: Int[Array, " batch"]
    source_offsets: Int[Array, "batch capacity"] | None = None
    is_resizable: bool = static(default=False)
    sliding_windows: tuple[int | None, ...] = static(default=())
    fixed_capacity: int = static(default=0)

    @property
    def capacity(self) -> int:
        """The number of tokens per row for which the cache is allocated, at least."""
        return max([self.fixed_capacity, *(layer.keys.shape[2] for layer in self.layers if isinstance(layer, LayerKV))])

    def get_attention_metadata(self) -> list[CachedDecode]:
        """Return each layer's attention metadata for the next decode step."""
        if self.prefix is None:
            return [CachedDecode(self.positions)] * len(self.layers)
        prompt_kvs, mask = self.prefix.value
        return [CachedDecode(self.num_generated, SharedPrefix(kv, mask), self.source_offsets) for kv in prompt_kvs]

    def rewound(self, counts: Int[Array, " batch"] | int) -> "KVCache":
        """Return the cache with each row's last `counts` generated tokens cropped. Later steps overwrite them.

        With sliding-window layers, `counts` must be at most `RING_HEADROOM`. A recurrent state raises ValueError.
        """
        if any(isinstance(layer, DeltaNetState) for layer in self.layers):
            raise ValueError(
                "speculative decoding is not supported for a model with recurrent (gated delta-net) layers, such as "
                "Qwen3.5, because their state cannot be rewound; decode without Speculative"
            )
        positions, num_generated = _subtract_counts((self.positions, self.num_generated), counts)
        return self.replace(positions=positions, num_generated=num_generated)


def create_shared_cache(
    prompt_layers: list[LayerCache], mask: Array, capacity: int, sliding_windows: tuple[int | None, ...]
) -> KVCache:
    """Return a cache with `prompt_layers`, whose padding `mask` marks, as its prefix and `capacity` empty columns."""
    prompt_kvs: list[LayerCache] = [None] * len(prompt_layers)
    layers = list(prompt_layers)
    for index, (layer, window) in enumerate(zip(prompt_layers, sliding_windows, strict=True)):
        if isinstance(layer, LayerKV):
            prompt_kvs[index] = _take_last_tokens(layer, mask, window) if window and window < mask.shape[1] else layer
            layers[index] = _allocate_like(layer, limit_capacity(capacity, window))
    positions, num_generated = _count_tokens(mask)
    return KVCache(layers, Shared((prompt_kvs, mask)), positions, num_generated, sliding_windows=sliding_windows)


def track_ancestry(cache: Cache) -> Cache:
    """Give each `KVCache` in `cache` its `source_offsets`, so that `reorder_cache` moves no keys or values."""

    def add_offsets(kv_cache: KVCache) -> KVCache:
        if kv_cache.prefix is None:
            return kv_cache
        return kv_cache.replace(source_offsets=jnp.zeros((len(kv_cache.positions), kv_cache.capacity), jnp.int32))

    return _map_kv_caches(add_offsets, cache)


def reorder_cache(cache: Cache, parent_offsets: Int[Array, " batch"]) -> Cache:
    """Make each row `i` of `cache` continue row `i + parent_offsets[i]`, which must belong to the same prompt."""

    def reorder_node(node: Cache) -> Cache:
        if isinstance(node, KVCache) and node.prefix is None:  # Each prompt has a single row.
            return node
        if not isinstance(node, KVCache) or node.source_offsets is None:
            return take_rows(node, jnp.arange(len(parent_offsets)) + parent_offsets)
        # The rows of a prompt have equal positions, since a search extends all of them at each step.
        offsets = _reorder_offsets(node.source_offsets, parent_offsets, node.num_generated)
        layers = [reorder_node(layer) if isinstance(layer, DeltaNetState) else layer for layer in node.layers]
        return node.replace(layers=layers, source_offsets=offsets)

    return jax.tree.map(reorder_node, cache, is_leaf=lambda node: isinstance(node, KVCache | Shared))


def repeat_cache(cache: Cache, num_repeats: int) -> Cache:
    """Repeat each row of `cache` consecutively, like `repeat_rows`."""

    def scale_offsets(kv_cache: KVCache) -> KVCache:
        offsets = kv_cache.source_offsets
        return kv_cache if offsets is None else kv_cache.replace(source_offsets=offsets * num_repeats)

    return _map_kv_caches(scale_offsets, repeat_rows(cache, num_repeats))


def resize_cache(cache: Cache, capacity: int) -> Cache:
    """Pad or truncate each resizable `KVCache` in `cache` to `capacity` tokens per row."""

    def resize_layer(layer: LayerCache, sliding_window: int | None) -> LayerCache:
        size = limit_capacity(capacity, sliding_window)
        return resize_axis(layer, size, -2) if isinstance(layer, LayerKV) and layer.keys.shape[2] != size else layer

    def resize_node(kv_cache: KVCache) -> KVCache:
        if not kv_cache.is_resizable:
            return kv_cache
        layers = list(map(resize_layer, kv_cache.layers, kv_cache.sliding_windows))
        offsets = kv_cache.source_offsets
        return kv_cache.replace(
            layers=layers, source_offsets=None if offsets is None else resize_axis(offsets, capacity, 1)
        )

    return _map_kv_caches(resize_node, cache)


@bounded_jit(runs_model=False, static_argnums=(1, 2))
def resize_axis[T](tree: T, size: int, axis: int) -> T:
    """Truncate `axis` of each array in `tree` to `size`, or pad it with zeros."""

    def resize_array(array: Array) -> Array:
        padding = [(0, 0, 0)] * array.ndim
        padding[axis] = (0, size - array.shape[axis], 0)
        return jax.lax.pad(array, jnp.zeros((), array.dtype), padding)

    return jax.tree.map(resize_array, tree)


def _map_kv_caches(transform: Callable[[KVCache], KVCache], cache: Cache) -> Cache:
    def is_kv_cache(node: Cache) -> bool:
        return isinstance(node, KVCache)

    return jax.tree.map(lambda node: transform(node) if is_kv_cache(node) else node, cache, is_leaf=is_kv_cache)


@bounded_jit(runs_model=False, static_argnums=2)
def _take_last_tokens(kv: LayerKV, mask: Array, num_tokens: int) -> LayerKV:
    """Return each row's last `num_tokens` tokens, right-aligned. The padding may be anywhere in `mask`."""
    columns = jnp.argsort(mask, stable=True)[:, None, -num_tokens:, None]
    return jax.tree.map(lambda array: jnp.take_along_axis(array, columns, 2, mode="clip"), kv)


@bounded_jit(runs_model=False, static_argnums=1)
def _allocate_like(kv: LayerKV, capacity: int) -> LayerKV:
    """Return zeros like `kv`, with `capacity` tokens per row."""
    return jax.tree.map(lambda array: jnp.zeros((*array.shape[:2], capacity, array.shape[3]), array.dtype), kv)


@bounded_jit(runs_model=False)
def _count_tokens(mask: Array) -> tuple[Array, Array]:
    """Return the `positions` and `num_generated` of a cache after prompts with the padding `mask`."""
    return mask.sum(1, dtype=jnp.int32), jnp.zeros(len(mask), jnp.int32)


@bounded_jit(runs_model=False)
def _subtract_counts(arrays: tuple[Array, ...], counts: Array) -> list[Array]:
    return [array - counts for array in arrays]


@bounded_jit(runs_model=False)
def _reorder_offsets(source_offsets: Array, parent_offsets: Array, lengths: Array) -> Array:
    """Return the offsets of each row's parent, relative to the row. It stores the columns from `lengths` on itself."""
    inherited_offsets = source_offsets[jnp.arange(len(lengths)) + parent_offsets] + parent_offsets[:, None]
    return jnp.where(jnp.arange(source_offsets.shape[1])[None] < lengths[:, None], inherited_offsets, 0)
