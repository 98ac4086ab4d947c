"""Frozen dataclasses that are pytrees, with traced hyperparameters ("settings") that may differ per row.

The metadata of a dataclass field gives its role: "static" for `static` fields, "range" and "ndim" for `setting`
fields, and no metadata for an ordinary pytree child.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Setting = Any  # A scalar, or a sequence or array with one value per row.

MAX_SETTING = 1e30  # Small enough that a setting times a log-probability does not overflow float32.


def static(**options: Any) -> Any:
    """Declare a static field of a `Node` (a pytree dataclass): a hashable value that selects a shape or a code path.

    Each new value causes a recompilation.

    Args:
        **options: Keyword arguments for `dataclasses.field`, such as `default`.

    Returns:
        A dataclass field.
    """
    return dataclasses.field(metadata={"static": True}, **options)


def setting(
    low: float = -MAX_SETTING, high: float = MAX_SETTING, *, dtype: Any = np.float32, ndim: int = 0, **options: Any
) -> Any:
    """Declare a traced hyperparameter of a `Node` (a pytree dataclass). A new value does not cause a recompilation.

    Args:
        low: Inclusive lower bound, checked when the node is constructed.
        high: Inclusive upper bound.
        dtype: The dtype to which values are converted.
        ndim: The rank of a single value. A value with an additional leading axis has one entry per row or prompt.
        **options: Keyword arguments for `dataclasses.field`, such as `default`.

    Returns:
        A dataclass field.
    """
    return dataclasses.field(metadata={"range": {"low": low, "high": high, "dtype": dtype}, "ndim": ndim}, **options)


def is_concrete(*trees: Any) -> bool:
    """Return whether the host can read all arrays in `trees`: none is a tracer or spans several devices."""
    arrays = (leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, Array))
    return not any(isinstance(array, jax.core.Tracer) or len(array.sharding.device_set) > 1 for array in arrays)


def validate_range(name: str, value: Setting, low: float, high: float = MAX_SETTING, dtype: Any = np.float32) -> Any:
    """Convert `value` to a scalar or array of `dtype`, so that 1 and 1.0 use the same compilation.

    Raises:
        ValueError: If `value` is concrete and an element is outside [low, high], or is fractional for an integer
            `dtype`. The message refers to the parameter as `name`. Traced values are not checked.
    """
    if not is_concrete(value):
        return jnp.asarray(value, dtype)
    if np.asarray(value).dtype.kind in "US":
        raise ValueError(f"{name} must be a number, not text; got {value!r}")
    values = np.asarray(value, np.float64)
    is_integer = np.issubdtype(dtype, np.integer)
    if is_integer:
        high = min(high, np.iinfo(dtype).max)
    is_valid = (low <= values) & (values <= high)
    if is_integer:
        is_valid &= values == np.floor(values)
    if not is_valid.all():
        expected_type = "an integer" if is_integer else "a number"
        invalid_value = values[~is_valid][0]
        raise ValueError(f"{name} must be {expected_type} from {low:.10g} to {high:.10g}, not {invalid_value:.10g}")
    return values.astype(dtype)[()]  # Indexing with () converts a 0-d array to a NumPy scalar.


@dataclass_transform(field_specifiers=(static, setting, dataclasses.field))
class Node:
    """Base class of pytree dataclasses: each subclass is a frozen dataclass that is registered with JAX.

    Fields declared with `static` are auxiliary data. All others, including those declared with `setting`, are
    children. A plain function in a child field is wrapped in `jax.tree_util.Partial`.

    Unflattening does not call `__init__`, because JAX fills pytrees with placeholders, such as the axis indices of
    `vmap`, that would fail validation.
    """

    def __init_subclass__(cls) -> None:
        """Make the subclass a frozen dataclass, and register it as a pytree node."""
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # type: ignore[arg-type]
        static_names = [field.name for field in fields if "static" in field.metadata]
        child_names = [field.name for field in fields if "static" not in field.metadata]

        def flatten_node(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            keyed_children = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in child_names]
            return keyed_children, tuple(getattr(node, name) for name in static_names)

        def unflatten_node(static_values: tuple[Any, ...], children: Any) -> Node:
            node = object.__new__(cls)
            vars(node).update(zip(static_names + child_names, (*static_values, *children), strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten_node, unflatten_node)

    def __post_init__(self) -> None:
        self.assign(**vars(self))

    def assign(self, **values: Any) -> None:
        """Validate fields and set them in place. Call this only from `__init__` or `__post_init__`.

        It writes to the instance dict, because the dataclass is frozen. Callables in non-static fields are wrapped in
        `jax.tree_util.Partial`, so that the node can be an argument of `jit`.

        Args:
            **values: New values by field name. A hyperparameter (a `setting` field) is range-checked and cast to its
                dtype, unless it and its default are None.
        """
        for name, value in values.items():
            field = self.__dataclass_fields__[name]  # type: ignore[attr-defined]
            is_unset = value is None and field.default is None
            if "range" in field.metadata and not is_unset:
                value = validate_range(f"{type(self).__name__}'s {name}", value, **field.metadata["range"])
            vars(self)[name] = value if "static" in field.metadata else as_pytree(value)

    def replace(self, **changes: Any) -> Self:
        """Copy this node with some fields changed, like `dataclasses.replace`.

        Args:
            **changes: New values by field name, validated as in `assign`.

        Returns:
            A shallow copy. Neither `__init__` nor `__post_init__` is called.
        """
        node = object.__new__(type(self))
        vars(node).update(vars(self))
        node.assign(**changes)
        return node


def as_pytree[T](tree: T) -> T:
    """Wrap each callable leaf of `tree` in `jax.tree_util.Partial`, so that `tree` can be an argument of `jit`."""

    def wrap_callable(leaf: Any) -> Any:
        """Make a callable `leaf` a pytree. Reject a `Node` subclass, which is callable but was not instantiated."""
        if isinstance(leaf, type) and issubclass(leaf, Node):
            raise ValueError(f"{leaf.__name__} is a class; expected an instance, as in {leaf.__name__}(...)")
        return jax.tree_util.Partial(leaf) if callable(leaf) else leaf

    return jax.tree.map(wrap_callable, tree)


def map_nodes[N, T](transform: Callable[[N], Any], tree: T, node_type: type[N]) -> T:
    """Replace each instance of `node_type` in the pytree `tree` with `transform(instance)`, in post-order."""

    def map_descendants(parent: Any) -> Any:
        """Transform the instances of `node_type` strictly below `parent`, innermost first."""

        def is_match(node: Any) -> bool:
            return node is not parent and isinstance(node, node_type)

        return jax.tree.map(
            lambda node: transform(map_descendants(node)) if is_match(node) else node, parent, is_leaf=is_match
        )

    return map_descendants([tree])[0]  # The list makes the root a descendant too.


def find_nodes[N](tree: Any, node_type: type[N]) -> list[N]:
    """Return all instances of `node_type` in the pytree `tree`, in the post-order of `map_nodes`."""
    nodes: list[N] = []
    map_nodes(_make_collector(nodes), tree, node_type)
    return nodes


def map_row_settings[T](transform: Callable[[Any], Any], tree: T) -> T:
    """Replace each `setting` in `tree` that has a leading batch axis with `transform(value)`."""

    def map_fields(node: Any) -> Any:
        if not isinstance(node, Node):
            return node
        changes = {}
        for field in dataclasses.fields(node):  # type: ignore[arg-type]
            value = getattr(node, field.name)
            if not field.metadata:  # An ordinary child, which may contain nodes.
                changes[field.name] = map_row_settings(transform, value)
            elif "ndim" in field.metadata and np.ndim(value) > field.metadata["ndim"]:
                changes[field.name] = transform(value)
        return node.replace(**changes)

    return jax.tree.map(map_fields, tree, is_leaf=lambda node: isinstance(node, Node))


def get_row_settings(tree: Any) -> list[Any]:
    """Return the values of the hyperparameters (`setting` fields) in `tree` that have a leading batch axis."""
    settings: list[Any] = []
    map_row_settings(_make_collector(settings), tree)
    return settings


def _make_collector[T](values: list[T]) -> Callable[[T], T]:
    """Return an identity function that also appends its argument to `values`."""

    def collect_value(value: T) -> T:
        values.append(value)
        return value

    return collect_value


def per_row(value: ArrayLike, like: Array, ndim: int = 0) -> Array:
    """Broadcast a hyperparameter to the batch.

    Args:
        value: A single value of rank `ndim`, or one value per row or per prompt along an additional leading axis.
            The samples and beams of a prompt are adjacent rows, so a per-prompt value is repeated for each of them.
        like: An array [*batch, n], such as the logits, whose leading axes are the batch shape.
        ndim: 0 if a single value is a scalar, or 1 if it is a vector [size].

    Returns:
        An array [*batch, 1] if `ndim` is 0, or [*batch, size] if it is 1.
    """
    value = jnp.asarray(value) if ndim else jnp.asarray(value)[..., None]
    batch_shape = like.shape[:-1]
    if value.ndim == 2 and len(batch_shape) == 1:
        (batch_size,) = batch_shape
        if batch_size % len(value):
            raise ValueError(
                f"a setting has {len(value)} entries for {batch_size} rows; expected 1, one per prompt or one per row"
            )
        return jnp.repeat(value, batch_size // len(value), axis=0)
    return jnp.broadcast_to(value, (*batch_shape, value.shape[-1]))
