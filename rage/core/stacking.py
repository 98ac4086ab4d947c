"""Merge strategies that differ only in their hyperparameters into one strategy with per-row hyperparameters."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from rage.core.pytree import Node, find_nodes


def get_stacking_key(tree: Any) -> Hashable:
    """Return a key that is equal for pytrees that differ only in the values of their `setting` fields.

    The key contains object ids, so it is valid only while `tree` is alive.
    """
    setting_ids = {
        id(getattr(node, field.name))
        for node in find_nodes(tree, Node)
        for field in dataclasses.fields(node)  # type: ignore[arg-type]
        if "ndim" in field.metadata
    }

    def get_leaf_key(leaf: Any) -> Hashable:
        """Compare a hyperparameter by shape, any other array (weights) by identity, and a scalar by value."""
        if id(leaf) in setting_ids:
            return np.shape(leaf)
        if np.ndim(leaf):
            return id(leaf)
        return (np.asarray(leaf).item(),)

    leaves, treedef = jax.tree.flatten(tree)
    return treedef, *map(get_leaf_key, leaves)


def stack_settings[T](trees: Sequence[T]) -> T:
    """Merge `trees` into one pytree whose hyperparameters for batch row `i` are those of `trees[i]`.

    The trees must differ only in traced hyperparameters (`setting` fields), as an equal `get_stacking_key` ensures.
    Differing values are stacked on a new leading axis; a value that is equal in all `trees` stays a single value.
    """

    def stack_nodes(first_node: Any, *other_nodes: Any) -> Any:
        if not isinstance(first_node, Node):
            return first_node
        changes = {}
        for field in dataclasses.fields(first_node):  # type: ignore[arg-type]
            values = [getattr(node, field.name) for node in (first_node, *other_nodes)]
            if not field.metadata:  # An ordinary child, which may contain nodes.
                changes[field.name] = stack_settings(values)
            elif "ndim" in field.metadata and not all(np.array_equal(value, values[0]) for value in values):
                changes[field.name] = np.stack(values)
        return first_node.replace(**changes)

    return jax.tree.map(stack_nodes, *trees, is_leaf=lambda node: isinstance(node, Node))
