"""Serializes a strategy's parameters, so that a sweep can reject a method that changed between runs.

A parameter's key is its path of field indices, and only public or user-defined names are stored. Renaming an
internal class, field or module therefore leaves the serialized form unchanged, and so does appending a field.
"""

import dataclasses
import functools
import inspect
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import rage
from rage.backend.mesh import to_host
from rage.core.pytree import Node
from rage.models.decoder import Decoder
from rage.models.model_directory import compute_fingerprint
from rage.steering.model_edits import GuidanceWrapper

MAX_ARRAY_SIZE = 2**18  # Covers a vocabulary. Of a larger array, only the leading rows are summarized.
SCALAR_TOLERANCE = 1e-6  # Relative; a few float32 ulps.
PRIMITIVE_TYPES = bool, int, float, str, np.generic
ARRAY_TYPES = np.ndarray, jax.Array


class Parameter(NamedTuple):
    path: str  # Field indices from the strategy's root, such as "/1/0". It is the stored key.
    label: str  # Such as "Beam.width". It appears in error messages and is never stored.
    value: Any  # A JSON scalar, or the list from `summarize_float_array`.


class ParameterSerializer:
    """Flattens strategies into parameters. Weights that several strategies share are read once."""

    def __init__(self) -> None:
        # Maps id(object) to (object, summary). The reference keeps the object alive, so its id stays unique.
        self._summaries: dict[int, tuple[Any, Any]] = {}

    def serialize_strategy(self, strategy: Any) -> list[Parameter]:
        """Flatten `strategy` into its parameters, in depth-first order."""
        return list(self._flatten_value(strategy, "/", "strategy", is_internal=False))

    def _flatten_value(self, value: Any, path: str, label: str, is_internal: bool) -> Iterator[Parameter]:
        """Yield the parameter for `value`, then those of its descendants.

        `is_internal` is true inside an instance of a non-public class of rage; see `_summarize_array`.
        """
        if value is None or isinstance(value, PRIMITIVE_TYPES):
            yield Parameter(path, label, _serialize_scalar(value))
            return
        if isinstance(value, ARRAY_TYPES):
            yield Parameter(path, label, self._summarize_array(value, is_internal))
            return
        children: list[tuple[str, Any]]
        if type(value) in (list, tuple) or isinstance(value, Mapping):
            items = sorted(value.items(), key=lambda item: str(item[0])) if isinstance(value, Mapping) else value
            yield Parameter(path, label, f"{len(items)} items")
            children = [(label, item) for item in items]
        else:
            definition = _get_definition(value)
            name = _get_stable_name(definition)
            yield Parameter(path, label, name)
            # `GuidanceWrapper` holds a tokenized prompt, which rounding cannot change.
            is_internal = not name and not isinstance(value, GuidanceWrapper)
            children = [(f"{name or label}.{key}", child) for key, child in self._get_fields(value)]
        for index, (child_label, child) in enumerate(children):
            yield from self._flatten_value(child, f"{path}{index}/", child_label, is_internal)

    def _get_fields(self, value: Any) -> list[tuple[str, Any]]:
        """Return the (name, value) pairs that determine the behavior of an object or function, in a stable order.

        rage's functions, and its objects other than `Node`s, have none, so that refactoring them does not invalidate a
        stored sweep.
        """
        if isinstance(value, Decoder):
            if id(value.params) not in self._summaries:
                self._summaries[id(value.params)] = value.params, compute_fingerprint(value.params)
            fingerprint = self._summaries[id(value.params)][1]
            fields = _get_dataclass_fields(value)
            return [(name, fingerprint if child is value.params else child) for name, child in fields]
        if isinstance(value, Node):
            return _get_dataclass_fields(value)
        if isinstance(value, functools.partial):
            function = getattr(value.func, "fun", value.func)  # `jax.tree_util.Partial` wraps a nested partial.
            fields = [("func", function), ("args", value.args), ("keywords", tuple(value.keywords.values()))]
            if _get_stable_name(_get_definition(function)):  # An internal function's parameters may be renamed.
                fields.append(("keyword names", tuple(value.keywords)))
            return fields
        if isinstance(value, tuple):  # A named tuple. The caller flattens plain tuples itself.
            return list(zip(getattr(value, "_fields", ()), value, strict=False))
        if inspect.ismethod(value):
            return [("self", value.__self__)]
        if _is_defined_in_rage(_get_definition(value)):
            return []
        function = inspect.unwrap(value)
        if inspect.isfunction(function):
            return _get_captured_variables(function)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return _get_dataclass_fields(value)
        return _select_serializable_variables(getattr(value, "__dict__", {}))

    def _summarize_array(self, array: Any, is_internal: bool) -> Any:
        """Return a JSON summary of the leading rows of `array`: `summarize_float_array` for floats, or else a checksum.

        An internal array may be sorted by computed scores, which rounding can permute, so only its norm is kept.
        """
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        if not is_float and (is_internal or jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)):
            return "array"
        if id(array) not in self._summaries:
            leading_rows = array
            if array.size > MAX_ARRAY_SIZE:
                leading_rows = array[: max(1, MAX_ARRAY_SIZE * len(array) // array.size)]
            values = np.ravel(to_host(leading_rows))
            summary = summarize_float_array(values) if is_float else f"crc32 {zlib.crc32(values.astype('<i8')):08x}"
            self._summaries[id(array)] = array, summary
        summary = self._summaries[id(array)][1]
        return summary[:1] if is_internal else summary


def summarize_float_array(values: np.ndarray) -> list[float]:
    """Return the L2 norm of the vector `values` and three fixed pseudorandom projections of it.

    A perturbation of `values` changes each projection by about the norm of that perturbation, so unlike a checksum, the
    summary can be compared with a tolerance. The directions cos(frequency * index ** 2) do not depend on an RNG.
    """
    values = np.nan_to_num(values.astype(np.float64), posinf=1, neginf=-1)
    phases = np.arange(1, len(values) + 1, dtype=np.float64) ** 2
    projections = (values @ np.cos(frequency * phases) for frequency in (1, 2, 3))
    return [float(f"{statistic:.6g}") for statistic in (np.linalg.norm(values), *projections)]


def find_changed_parameter(stored: Mapping[str, Any], current: list[Parameter], array_tolerance: float) -> str | None:
    """Describe the first of a strategy's `current` parameters that differs from `stored`, or return None.

    Each entry of an array's summary may differ by `array_tolerance` times the stored norm.
    """
    for path, label, value in current:
        expected = stored.get(path, value)  # A missing path is a field that a later release appended.
        if isinstance(value, list) and isinstance(expected, list):
            errors = [abs(actual - statistic) for actual, statistic in zip(value, expected, strict=False)]
            if max(errors) > array_tolerance * expected[0]:
                return f"the array {label} differs from the stored one by more than {array_tolerance:.0%} of its norm"
        elif not _are_scalars_equal(value, expected):
            return f"{label} is {value!r}, but the stored value is {expected!r}"
    return None


def _are_scalars_equal(actual: Any, expected: Any) -> bool:
    if isinstance(actual, float) and isinstance(expected, float):
        return math.isclose(actual, expected, rel_tol=SCALAR_TOLERANCE)
    return bool(actual == expected)


def _serialize_scalar(value: Any) -> Any:
    """Convert a Python or NumPy scalar to a JSON value. Infinities and NaN become strings."""
    if isinstance(value, np.generic):
        # `str` gives the shortest decimal representation, so float32(0.9) is stored as 0.9.
        value = float(str(value)) if jnp.issubdtype(value.dtype, jnp.floating) else value.item()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _get_definition(value: Any) -> Any:
    """Return `value` if it is a named function or a class, and otherwise its type. All partials have one type."""
    if isinstance(value, functools.partial):
        return functools.partial
    is_function = callable(value) and not isinstance(value, Node) and hasattr(value, "__name__")
    return value if is_function else type(value)


def _is_defined_in_rage(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] == "rage"


def _get_stable_name(definition: Any) -> str:
    """Return the name of a public or user-defined class or function; "" for an internal one.

    rage's internal names may change between releases, and must not make a stored sweep look changed.
    """
    name: str = definition.__name__
    is_public = name in getattr(rage, "__all__", ()) and getattr(rage, name) is definition
    return name if is_public or not _is_defined_in_rage(definition) else ""


def _get_dataclass_fields(instance: Any) -> list[tuple[str, Any]]:
    return [(field.name, getattr(instance, field.name)) for field in dataclasses.fields(instance)]


def _get_captured_variables(function: Any) -> list[tuple[str, Any]]:
    """Return the default arguments and closure variables of `function` that hold a scalar, an array or a `Node`."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    return _select_serializable_variables(defaults | dict(inspect.getclosurevars(function).nonlocals))


def _select_serializable_variables(variables: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return the (name, value) pairs of `variables` whose value is a scalar, an array or a pytree dataclass."""
    supported_types = *PRIMITIVE_TYPES, *ARRAY_TYPES, Node
    return [(name, value) for name, value in variables.items() if isinstance(value, supported_types)]
