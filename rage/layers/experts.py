"""A sparse mixture of experts, whose cost is that of the selected experts.

The (token, expert) assignments are sorted by expert and packed into tiles: fixed-size groups of rows that share an
expert. Each tile is one matrix product, and no token is dropped. `lax.ragged_dot` would compute every expert for every
token on a CPU.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from rage.backend.buckets import bucket_batch_size
from rage.backend.cpu_kernels import select_kernel
from rage.layers.quantization import Weight

MIN_TILE_SIZE = 4  # Up to this many rows, reading an expert's weights costs more than the arithmetic.
MAX_TILE_SIZE = 256
MAX_GATHERED_BYTES = 2**28  # An accelerator runs as many tiles at once as have this many bytes of weights.


class Routing(NamedTuple):
    """The experts that each token selects, and the coefficients of their outputs."""

    expert_indices: Int[Array, "num_tokens top_k"]
    coefficients: Float[Array, "num_tokens top_k"]


class _Tiles(NamedTuple):
    """Groups of rows that share an expert. The number of tiles is that of the worst case, so the last may be empty."""

    expert_indices: Int[Array, " num_tiles"]
    token_indices: Int[Array, "num_tiles tile_size"]
    loads: Int[Array, " num_tiles"]  # The number of used rows, which come first.
    output_rows: Int[Array, "num_tokens top_k"]  # Each assignment's row in the flattened tiles.

    def unpack(self, outputs: Float[Array, "num_tiles tile_size size"]) -> Float[Array, "num_tokens top_k size"]:
        """Return the row of `outputs` for each assignment."""
        return outputs.reshape(-1, outputs.shape[-1])[self.output_rows]


def route_tokens(router_logits: Float[Array, "num_tokens num_experts"], top_k: int, normalize: bool) -> Routing:
    """Select each token's `top_k` most probable experts. With `normalize`, their coefficients sum to 1."""
    probabilities, expert_indices = lax.top_k(jax.nn.softmax(router_logits.astype(jnp.float32)), top_k)
    return Routing(expert_indices, probabilities / probabilities.sum(-1, keepdims=True) if normalize else probabilities)


def apply_experts(
    apply_expert: Callable[[Any, Array], Array],
    weights: Sequence[Weight],
    inputs: Float[Array, "num_tokens hidden_size"],
    routing: Routing,
) -> Float[Array, "num_tokens hidden_size"]:
    """Return, for each token, the weighted sum of the outputs of its experts.

    Args:
        apply_expert: Maps one expert's weights and some rows of `inputs` to outputs of the same shape and dtype.
        weights: The experts' weights, each with the expert on axis 0.
        inputs: The tokens' hidden states.
        routing: The result of `route_tokens`.
    """
    num_experts = weights[0].shape[0]
    mean_load = math.ceil(routing.expert_indices.size / num_experts)

    def apply_tile(expert_index: Array, token_indices: Array) -> Array:
        return apply_expert([weight[expert_index] for weight in weights], inputs[token_indices])

    def run_sequentially(expert_indices: Array) -> Array:
        """Run one tile at a time, and only the quarters of it that are used. Most experts then need a single tile."""
        tiles = _pack_tiles(expert_indices, num_experts, 2 * mean_load)
        tile_size = tiles.token_indices.shape[1]
        row_counts = sorted({math.ceil(tile_size * quarters / 4) for quarters in range(5)})

        def apply_rows(num_rows: int, expert_index: Array, token_indices: Array) -> Array:
            outputs = apply_tile(expert_index, token_indices[:num_rows]) if num_rows else inputs[:0]
            return jnp.pad(outputs, ((0, tile_size - num_rows), (0, 0)))

        branches = [functools.partial(apply_rows, num_rows) for num_rows in row_counts]
        branch_indices = (tiles.loads[:, None] > jnp.array(row_counts)[None]).sum(1)
        operands = branch_indices, tiles.expert_indices, tiles.token_indices
        return tiles.unpack(lax.map(lambda tile: lax.switch(tile[0], branches, *tile[1:]), operands))

    def run_in_batches(expert_indices: Array) -> Array:
        """Run several tiles at a time, without a conditional, which would make an accelerator wait for the host."""
        tiles = _pack_tiles(expert_indices, num_experts, mean_load)
        expert_bytes = sum(weight.size * weight.dtype.itemsize for weight in weights) // num_experts
        batch_size = max(1, MAX_GATHERED_BYTES // expert_bytes)
        operands = tiles.expert_indices, tiles.token_indices
        return tiles.unpack(lax.map(lambda tile: apply_tile(*tile), operands, batch_size=batch_size))

    outputs = select_kernel(routing.expert_indices, cpu=run_sequentially, default=run_in_batches)
    return (outputs * routing.coefficients[..., None]).sum(1).astype(inputs.dtype)


def _pack_tiles(expert_indices: Int[Array, "num_tokens top_k"], num_experts: int, min_tile_size: int) -> _Tiles:
    """Group the assignments in `expert_indices` into tiles."""
    num_tokens, top_k = expert_indices.shape
    if num_tokens == 1:
        return _Tiles(expert_indices[0], jnp.zeros((top_k, 1), int), jnp.ones(top_k, int), jnp.arange(top_k)[None])
    num_assignments = num_tokens * top_k
    tile_size = min(max(bucket_batch_size(min_tile_size), MIN_TILE_SIZE), MAX_TILE_SIZE, num_tokens)
    # In the worst case, each selected expert's last tile has a single row.
    num_tiles = (num_assignments + min(num_assignments, num_experts) * (tile_size - 1)) // tile_size

    experts = expert_indices.ravel()
    loads = jnp.bincount(experts, length=num_experts)
    tile_counts = (loads + tile_size - 1) // tile_size
    tile_ends = tile_counts.cumsum()
    # An assignment's row is its index in sorted order, plus the padding in the tiles of all earlier experts.
    earlier_padding = (tile_ends - tile_counts) * tile_size - (loads.cumsum() - loads)
    order = jnp.argsort(experts)
    sorted_rows = jnp.arange(num_assignments) + earlier_padding[experts[order]]
    tile_tokens = jnp.zeros(num_tiles * tile_size, jnp.int32).at[sorted_rows].set(order // top_k)
    output_rows = jnp.zeros_like(sorted_rows).at[order].set(sorted_rows)
    tile_experts = jnp.searchsorted(tile_ends, jnp.arange(num_tiles), side="right", method="compare_all")
    tile_loads = jnp.bincount(sorted_rows // tile_size, length=num_tiles)
    return _Tiles(tile_experts, tile_tokens.reshape(num_tiles, -1), tile_loads, output_rows.reshape(num_tokens, -1))
