"""Packed prefill of a decoder, from the host: it computes no padding, and a shared prefix once."""

import hashlib
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rage.backend.buckets import bucket_length_coarsely, round_up_to_power_of_two, split_into_equal_batches
from rage.backend.staging import compile_in_stages
from rage.core.batch_ops import take_row_settings
from rage.core.jit import bounded_jit
from rage.core.profile import get_profile
from rage.core.pytree import get_row_settings, is_concrete
from rage.core.types import Step
from rage.engine.prefix_tree import PrefixTree, count_common_prefix
from rage.layers.attention import PADDED_PREFILL_CHUNK_SIZE, PackedPrefill
from rage.layers.delta_net import DeltaNetState
from rage.layers.kv_cache import LayerKV, find_ring_tokens, limit_capacity
from rage.models.decoder import Decoder
from rage.models.decoder_cache import KVCache, LayerCache, create_shared_cache, resize_axis
from rage.models.decoder_stages import BlockOutputs

ROW_KEY_STRIDE = 2**32  # Adding a multiple of this to a token's trie key makes it unique to its row.


class _NodeBuffers(NamedTuple):
    """The block outputs [1, capacity, hidden_size] and each layer's keys and values, for the nodes of a trie.

    A recurrent layer has its state after each prompt instead.
    """

    outputs: BlockOutputs
    layers: list[LayerCache]


class PackedPrefiller:
    """Prefills batches of prompts. It keeps the last one's buffers, so that the next one skips a prefix they share.

    Args:
        num_layers: The number of blocks that `run_blocks` needs. The default is all of them, as `prefill` requires.
    """

    def __init__(self, num_layers: int | None = None) -> None:
        self._num_layers = num_layers
        self._buffers: _NodeBuffers | None = None
        self._decoder_leaves: list[Any] = []
        self._decoder_structure: Any = jax.tree.structure(None)
        self._reusable_keys = np.zeros(0, np.int64)  # The keys of the first nodes in the buffers, which form a path.

    def prefill(
        self,
        decoder: Decoder,
        tokens: np.ndarray,
        mask: np.ndarray,
        shares_prompts: bool,
        get_capacity: Callable[[np.ndarray], int],
    ) -> tuple[Step, KVCache]:
        """Return the equivalent of `decoder.prefill`, with a resizable cache.

        Args:
            decoder: The model.
            tokens: Token ids [num_prompts, prompt_length], or input embeddings. The last column is not padding.
            mask: False at padding, [num_prompts, prompt_length].
            shares_prompts: Whether to store the prompts as the cache's shared prefix, and not in its slots.
            get_capacity: Maps the number of prompt tokens in each slot to the capacity of the cache.
        """
        buffers, node_indices = self._fill_buffers(decoder, tokens, mask)
        lengths = mask.sum(1, np.int32)
        windows = decoder.config.sliding_windows
        if shares_prompts:
            step, layers = _unpack_nodes(decoder, buffers, node_indices[:, -1:], (node_indices, node_indices))
            cache = create_shared_cache(layers, jax.device_put(mask), get_capacity(np.zeros_like(lengths)), windows)
            return step, cache.replace(is_resizable=True)
        slot_indices = np.zeros((len(mask), get_capacity(lengths)), np.int32)
        slot_indices[np.arange(slot_indices.shape[1]) < lengths[:, None]] = node_indices[mask]
        num_columns = limit_capacity(slot_indices.shape[1], decoder.config.sliding_window)
        ring_indices = np.take_along_axis(slot_indices, find_ring_tokens(lengths, num_columns).clip(0), 1)
        step, layers = _unpack_nodes(decoder, buffers, node_indices[:, -1:], (slot_indices, ring_indices))
        positions, num_generated = jax.device_put((lengths, np.zeros_like(lengths)))
        return step, KVCache(layers, None, positions, num_generated, is_resizable=True, sliding_windows=windows)

    def run_blocks(self, decoder: Decoder, tokens: np.ndarray, mask: np.ndarray, num_columns: int) -> BlockOutputs:
        """Return the block outputs at the last columns of `tokens`, each [num_prompts, num_columns, hidden_size]."""
        buffers, node_indices = self._fill_buffers(decoder, tokens, mask)
        return _gather_nodes(buffers.outputs, node_indices[:, -num_columns:])

    def _fill_buffers(self, decoder: Decoder, tokens: np.ndarray, mask: np.ndarray) -> tuple[_NodeBuffers, np.ndarray]:
        is_packable = not decoder.config.recurrent_layers and is_concrete(decoder)
        return (self._run_chunks if is_packable else _run_padded_rows)(decoder, tokens, mask)

    def _run_chunks(self, decoder: Decoder, tokens: np.ndarray, mask: np.ndarray) -> tuple[_NodeBuffers, np.ndarray]:
        """Run the blocks on the prompts' trie. Return the buffers, and the node of each entry of `mask`."""
        chunk_size = get_profile().prefill_chunk_size
        tree = PrefixTree.from_keys(_compute_trie_keys(decoder, tokens, mask), mask, chunk_size)
        chunks = list(tree.iterate_chunks(self._count_reusable_nodes(decoder, tree), chunk_size))
        capacity = round_up_to_power_of_two(int(chunks[-1][-1]) + 1, chunk_size) if chunks else 0
        buffers = self._reserve_buffers(decoder, capacity)
        for nodes in chunks:
            rows, columns = tree.prompt_indices[nodes], tree.columns[nodes]
            chunk_decoder = decoder.replace(edits=take_row_settings(decoder.edits, rows, len(mask)))
            # Only the sign of a reply offset matters in a prompt: it is 0 at the last token, and negative before.
            reply_offsets = (columns == mask.shape[1] - 1).astype(np.int32) - 1
            inputs = tokens[rows, columns][None], tree.positions[nodes][None], reply_offsets[None]
            buffers = _run_chunk(
                chunk_decoder, *jax.device_put((inputs, tree.build_attention_metadata(nodes))), buffers
            )
        self._buffers = buffers
        self._reusable_keys = tree.first_prompt_keys[:-1]  # An edit may treat a prompt's last token differently.
        return buffers, tree.node_indices.clip(0)

    def _count_reusable_nodes(self, decoder: Decoder, tree: PrefixTree) -> int:
        """Return how many of the first nodes of `tree` the buffers hold, and record `decoder` for the next call."""
        prompt_edits = [
            edit
            for edit, positions in zip(decoder.edits, decoder.edited_positions, strict=True)
            if positions != "reply"
        ]
        leaves, structure = jax.tree.flatten(decoder.replace(edits=prompt_edits))
        if structure != self._decoder_structure:
            self._buffers = None
        is_same_decoder = self._buffers is not None and all(map(operator.is_, leaves, self._decoder_leaves))
        self._decoder_leaves, self._decoder_structure = leaves, structure
        return count_common_prefix(self._reusable_keys, tree.first_prompt_keys) if is_same_decoder else 0

    def _reserve_buffers(self, decoder: Decoder, capacity: int) -> _NodeBuffers:
        """Take the buffers, which the chunks donate, with capacity for at least `capacity` nodes."""
        buffers, self._buffers = self._buffers, None
        if buffers is None:
            config, dtype = decoder.config, decoder.compute_dtype
            num_outputs = 1 + np.size(decoder.latent_layers)
            outputs = [np.zeros((1, 0, config.hidden_size), dtype)] * num_outputs
            arrays: Any = [shape and np.zeros((1, shape[0], 0, shape[1]), dtype) for shape in config.list_kv_shapes()]
            empty_layers: Any = [None if array is None else LayerKV(array, array) for array in arrays]
            buffers = _NodeBuffers(outputs, empty_layers[: self._num_layers])  # type: ignore[arg-type]
        if buffers.outputs[0].shape[1] >= capacity:
            return buffers
        layers = [resize_axis(layer, capacity, -2) for layer in buffers.layers]
        return _NodeBuffers(resize_axis(buffers.outputs, capacity, -2), layers)


def _run_padded_rows(decoder: Decoder, tokens: np.ndarray, mask: np.ndarray) -> tuple[_NodeBuffers, np.ndarray]:
    """Return the equivalent of `_run_chunks` from groups of padded rows, for recurrent or sharded models."""
    num_prompts, prompt_length = mask.shape
    num_columns = min(bucket_length_coarsely(prompt_length - int(mask.any(0).argmax())), prompt_length)
    groups = []
    for padded_rows in split_into_equal_batches(num_prompts, PADDED_PREFILL_CHUNK_SIZE // num_columns):
        rows = padded_rows % num_prompts  # Padding repeats the last prompt.
        group_decoder = decoder.replace(edits=take_row_settings(decoder.edits, rows, num_prompts))
        groups.append(_run_group(group_decoder, tokens[rows, -num_columns:], mask[rows, -num_columns:]))
    outputs, *layers = (_join_groups(parts, num_prompts) for parts in zip(*groups, strict=True))
    columns = np.arange(num_columns - prompt_length, num_columns, dtype=np.int32).clip(0)
    return _NodeBuffers(outputs, layers), num_columns * np.arange(num_prompts, dtype=np.int32)[:, None] + columns


@compile_in_stages
def _run_group(decoder: Decoder, tokens: Array, mask: Array) -> list[Any]:
    """Return the block outputs of padded rows, then each layer's cache."""
    outputs, layers = decoder.run_padded_batch(tokens, mask)
    return [outputs, *layers]


@bounded_jit(runs_model=False, static_argnums=1)
def _join_groups(groups: tuple[Any, ...], num_rows: int) -> Any:
    """Join the first `num_rows` rows of `groups`: recurrent states on axis 0, and tokens as the nodes of one row."""
    rows = jax.tree.map(lambda *arrays: jnp.concatenate(arrays)[:num_rows], *groups)
    if isinstance(rows, DeltaNetState):
        return rows
    return jax.tree.map(
        lambda array: jnp.moveaxis(array, 0, -3).reshape(1, *array.shape[1:-2], -1, array.shape[-1]), rows
    )


def _compute_trie_keys(decoder: Decoder, tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return an integer for each token, such that prefixes with equal keys have equal activations in `decoder`."""
    if tokens.ndim == mask.ndim:
        keys = tokens.astype(np.int64)
    else:  # A key must identify an embedding across calls, whose prefixes are compared.
        keys = np.array([list(map(_hash_embedding, row)) for row in tokens], np.int64)
    is_last = np.arange(mask.shape[1]) == mask.shape[1] - 1
    is_row_specific = np.zeros_like(is_last)
    for edit, positions in zip(decoder.edits, decoder.edited_positions, strict=True):
        if any(len(setting) > 1 for setting in get_row_settings(edit)):
            is_row_specific |= is_last | (positions != "reply")
    keys += ROW_KEY_STRIDE * np.outer(np.arange(len(keys)), is_row_specific)
    # The reply starts at a prompt's last token, which therefore gets a key that no longer prompt has.
    return np.where(is_last, ~keys, keys) if "reply" in decoder.edited_positions else keys


def _hash_embedding(embedding: np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(embedding.tobytes(), digest_size=7).digest())


def _write_chunk(
    decoder: Decoder, inputs: tuple[Array, Array, Array], metadata: PackedPrefill, buffers: _NodeBuffers
) -> _NodeBuffers:
    outputs, layers = decoder.run_packed_chunk(*inputs, metadata, buffers.layers)
    return _NodeBuffers(_write_outputs(buffers.outputs, outputs, metadata.start), layers)


_run_chunk = compile_in_stages(_write_chunk, donated_argument=3)


@compile_in_stages
def _unpack_nodes(
    decoder: Decoder, buffers: _NodeBuffers, last_nodes: Array, nodes: tuple[Array, Array]
) -> tuple[Step, list[LayerCache]]:
    """Return the model's output at `last_nodes` [batch, 1], and each layer's cache.

    `nodes` has the nodes whose keys and values the full-attention layers get, then those of the sliding-window layers.
    """
    step = decoder.compute_step(_gather_nodes(buffers.outputs, last_nodes), squeeze_sequence=True)
    return step, [
        _gather_nodes(layer, nodes[window is not None]) if isinstance(layer, LayerKV) else layer
        for layer, window in zip(buffers.layers, decoder.config.sliding_windows, strict=True)
    ]


@bounded_jit(runs_model=False)
def _write_outputs(buffers: BlockOutputs, outputs: BlockOutputs, start: Array) -> BlockOutputs:
    return jax.tree.map(
        lambda buffer, output: lax.dynamic_update_slice_in_dim(buffer, output, start, 1), buffers, outputs
    )


@bounded_jit(runs_model=False)
def _gather_nodes[T](buffers: T, nodes: Array) -> T:
    """Gather `nodes` [batch, length] from each array [1, ..., capacity, size], giving [batch, ..., length, size]."""

    def gather_buffer(buffer: Array) -> Array:
        # Indices into the flattened buffer give the result's layout directly, without a transposed copy.
        *head_shape, capacity, size = buffer.shape[1:]
        offsets = capacity * np.arange(math.prod(head_shape), dtype=np.int32)
        rows = jnp.take(buffer.reshape(-1, size), nodes[:, None] + offsets[None, :, None], 0, mode="clip")
        return rows.reshape(len(nodes), *head_shape, -1, size)

    return jax.tree.map(gather_buffer, buffers)
