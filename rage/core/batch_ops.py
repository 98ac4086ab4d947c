"""Gather, repeat and regroup the rows (axis 0) of batched pytrees.

The rows of one prompt (its samples, beams or particles) are adjacent and form a group. A `Shared` subtree has one
row per prompt instead of one per sequence.
"""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from rage.core.jit import bounded_jit
from rage.core.pytree import map_row_settings
from rage.core.types import Cache, Rewindable, Shared

NORM_EPSILON = 1e-20  # Added to a squared norm, so that a zero vector stays zero.


def is_shared(node: Any) -> bool:
    """Return whether `node` is a `Shared` subtree."""
    return isinstance(node, Shared)


def take_rows[T](tree: T, indices: Int[Array | np.ndarray, " new_batch"]) -> T:
    """Gather the rows `indices` from each array [batch, ...] of `tree`.

    `Shared` subtrees are returned without a copy, so `indices` must cover the same prompts in the same order.
    """
    leaves, treedef = jax.tree.flatten(tree, is_leaf=is_shared)
    batched_arrays = [leaf for leaf in leaves if not is_shared(leaf)]
    gathered_arrays = iter(_gather_rows(batched_arrays, indices))
    return jax.tree.unflatten(treedef, [leaf if is_shared(leaf) else next(gathered_arrays) for leaf in leaves])


@bounded_jit(runs_model=False)
def _gather_rows(arrays: list[Array], indices: Int[Array, " new_batch"]) -> list[Array]:
    """Index axis 0 of all `arrays` with `indices`, in one jitted call."""
    return [array[indices] for array in arrays]


def take_row_settings[T](tree: T, indices: Int[np.ndarray, " new_batch"], batch_size: int) -> T:
    """Return `tree` with its per-row hyperparameters gathered for the rows `indices` of a batch of `batch_size`.

    A hyperparameter (a `setting` field) has one entry in total, one per prompt or one per row. A single entry is kept;
    otherwise the result has one entry for each of `indices`.
    """

    def take_setting(setting: Any) -> Any:
        if batch_size % len(setting):
            raise ValueError(f"a setting has {len(setting)} entries for {batch_size} rows; expected 1 or {batch_size}")
        if len(setting) == 1:
            return setting
        rows_per_entry = batch_size // len(setting)
        return setting[indices // rows_per_entry]

    return map_row_settings(take_setting, tree)


def repeat_rows[T](tree: T, num_repeats: int) -> T:
    """Repeat each row of `tree`, except in `Shared` subtrees: [batch, ...] to [batch * num_repeats, ...]."""
    batched_arrays = [leaf for leaf in jax.tree.leaves(tree, is_leaf=is_shared) if not is_shared(leaf)]
    if not batched_arrays or num_repeats <= 1:
        return tree
    batch_size = len(batched_arrays[0])
    return take_rows(tree, np.arange(batch_size).repeat(num_repeats))


@bounded_jit(runs_model=False)
def interleave_rows[T](trees: list[T]) -> T:
    """Merge pytrees of arrays [batch, ...] so that row `i` of `trees[j]` becomes row `i * len(trees) + j`."""
    return jax.tree.map(lambda *arrays: lax.collapse(jnp.stack(arrays, 1), 0, 2), *trees)


@bounded_jit(runs_model=False, static_argnums=1)
def deinterleave_rows[T](tree: T, num_trees: int) -> list[T]:
    """Invert `interleave_rows`: result `j` holds rows `j`, `j + num_trees`, ... of each array in `tree`."""
    return [
        jax.tree.map(operator.itemgetter(np.s_[:, index]), group_rows(tree, num_trees)) for index in range(num_trees)
    ]


def flatten_group_indices(indices: Int[Array, "num_prompts n"], group_size: int) -> Int[Array, " num_prompts*n"]:
    """Convert `indices` within each prompt's group of `group_size` adjacent rows to row indices of the batch."""
    group_offsets = group_size * jnp.arange(len(indices))[:, None]
    return (indices + group_offsets).reshape(-1)


def group_rows[T](tree: T, group_size: int) -> T:
    """Reshape each array of `tree` from [num_prompts * group_size, ...] to [num_prompts, group_size, ...]."""
    return jax.tree.map(lambda array: array.reshape(len(array) // group_size, group_size, *array.shape[1:]), tree)


def take_from_groups[T](tree: T, indices: Int[Array, "num_prompts n"]) -> T:
    """Gather `indices` along axis 1 of each array [num_prompts, group_size, ...], giving [num_prompts, n, ...]."""
    return jax.tree.map(lambda array: array[jnp.arange(len(indices))[:, None], indices], tree)


def select_rows[T](condition: Bool[Array, " batch"], on_true: T, on_false: T) -> T:
    """Take each row from the pytree `on_true` where `condition` is true, and from `on_false` elsewhere.

    `Shared` subtrees must be equal in both.
    """

    def select_leaf(true_leaf: Any, false_leaf: Any) -> Any:
        if is_shared(true_leaf):
            return true_leaf
        return jax.vmap(lax.select)(condition, true_leaf, false_leaf)

    return jax.tree.map(select_leaf, on_true, on_false, is_leaf=is_shared)


@bounded_jit(runs_model=False)
def take_position[T](tree: T, positions: Any) -> T:
    """Index each array [batch, sequence_length, ...] of `tree` at `positions` (a scalar or [batch]): [batch, ...]."""
    position_axis = 0 if jnp.ndim(positions) else None
    # Mapping over the batch axis keeps sharded rows on their devices.
    index_rows = jax.vmap(lambda row, position: row[position], (0, position_axis))
    return jax.tree.map(lambda array: index_rows(array, positions), tree)


def rewind_cache(cache: Cache, num_tokens: Any) -> Cache:
    """Remove each row's last `num_tokens` (a scalar or [batch]) generated tokens from a KV cache.

    `cache` may contain several caches. Raise ValueError unless each is `Rewindable`.
    """

    def rewind_node(node: Any) -> Any:
        if not isinstance(node, Rewindable):
            raise ValueError(
                "speculative decoding rewinds the cache; expected a cache with a `rewound` method, "
                f"got {type(cache).__name__}"
            )
        return node.rewound(num_tokens)

    return jax.tree.map(rewind_node, cache, is_leaf=lambda node: isinstance(node, Rewindable))


def normalize_vectors(vectors: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """Scale `vectors` to unit L2 norm along the last axis. A zero vector stays zero."""
    return vectors * lax.rsqrt(jnp.square(vectors).sum(-1, keepdims=True) + NORM_EPSILON)
