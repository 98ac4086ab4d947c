"""Weight-only int8 quantization, with one scale per output channel."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int8

from rage.core.pytree import Node, static

MAX_INT8 = 127
MIN_SCALE = 1e-30  # The scale of a row or column that is all zeros.
QUANTIZATION_CHUNK_SIZE = 2**16  # The number of elements that are converted to float32 at a time.
SAMPLES_PER_WEIGHT = 16  # Fingerprints are stored in files, so this must not change.


class QuantizedWeight(Node):
    """A weight `values * row_scales * column_scales + column_offsets`. `project` takes it in place of an array.

    Attributes:
        values: The quantized elements.
        row_scales: The step size of each row.
        column_scales: The scale of each column, or None for 1.
        column_offsets: The mean of each column, or None for 0.
        sample: The result of `sample_weight` before quantization, which keeps the model's fingerprint.
        dtype: The dtype of the dequantized weight, in which the model computes.
    """

    values: Int8[Array, "*rows in_features"]
    row_scales: Float[Array, "*rows 1"]
    column_scales: Float[Array, "1 in_features"] | None
    column_offsets: Float[Array, "1 in_features"] | None
    sample: Float[Array, " num_samples"]
    dtype: np.dtype = static()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight."""
        return self.values.shape

    @property
    def size(self) -> int:
        """The number of elements of the weight."""
        return self.values.size

    def __getitem__(self, rows: Any) -> "QuantizedWeight":
        """Index the axes before the last."""
        return self.replace(values=self.values[rows], row_scales=self.row_scales[rows])


type Weight = Array | QuantizedWeight


def is_quantized(weight: Any) -> bool:
    """Return whether `weight` is a `QuantizedWeight`."""
    return isinstance(weight, QuantizedWeight)


def list_weights(tree: Any) -> list[Any]:
    """Return the leaves of the pytree `tree`, with each `QuantizedWeight` as a single leaf."""
    return jax.tree.leaves(tree, is_leaf=is_quantized)


def sample_weight(weight: Any) -> Any:
    """Return the start of the first row of `weight`: the elements that are hashed to identify a model."""
    if is_quantized(weight):
        return weight.sample
    return weight[(0,) * (weight.ndim - 1)][:SAMPLES_PER_WEIGHT]


def dequantize(weight: Weight) -> Array:
    """Return `weight` as a floating-point array."""
    return _dequantize(weight) if isinstance(weight, QuantizedWeight) else weight


def quantize(weight: np.ndarray, dtype: Any, standardize_columns: bool = False) -> QuantizedWeight:
    """Quantize a host array, so that each row's largest magnitude is 127. The result holds host arrays.

    Args:
        weight: The weight, [..., in_features].
        dtype: The dtype in which the model computes.
        standardize_columns: Whether to center and scale each column first. An LM head needs that: GPT-2's has nearly
            constant columns whose inputs are 500 times the median, and amplify a rounding error as much.
    """
    rows = weight.reshape(-1, weight.shape[-1])
    column_offsets, column_scales = _compute_column_ranges(rows) if standardize_columns else (None, None)
    values = np.empty(rows.shape, np.int8)
    row_scales = np.empty((len(rows), 1), np.float32)
    for indices, chunk in _iterate_chunks(rows):
        if column_offsets is not None:
            chunk = (chunk - column_offsets) / column_scales
        row_scales[indices] = np.maximum(np.abs(chunk).max(1, keepdims=True) / MAX_INT8, MIN_SCALE)
        values[indices] = np.rint(chunk / row_scales[indices])
    arrays: Any = values.reshape(weight.shape), row_scales.reshape(*weight.shape[:-1], 1), column_scales, column_offsets
    return QuantizedWeight(*arrays, sample_weight(weight).astype(np.float32), np.dtype(dtype))  # type: ignore[call-arg]


@jax.jit
def _dequantize(weight: QuantizedWeight) -> Array:
    rows = (weight.values * weight.row_scales).reshape(-1, weight.shape[-1])
    if weight.column_scales is not None and weight.column_offsets is not None:
        rows = rows * weight.column_scales + weight.column_offsets
    return rows.reshape(weight.shape).astype(weight.dtype)


def _iterate_chunks(rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield consecutive slices of `rows`, and a float32 copy of each."""
    rows_per_chunk = max(1, QUANTIZATION_CHUNK_SIZE // rows.shape[1])
    for start in range(0, len(rows), rows_per_chunk):
        indices = slice(start, start + rows_per_chunk)
        yield indices, rows[indices].astype(np.float32)


def _compute_column_ranges(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of each column and its largest deviation from that mean, both [1, in_features]."""
    means = np.zeros((1, rows.shape[1]), np.float32)
    deviations = np.full_like(means, MIN_SCALE)
    for _, chunk in _iterate_chunks(rows):
        means += chunk.sum(0) / len(rows)
    for _, chunk in _iterate_chunks(rows):
        deviations = np.maximum(deviations, np.abs(chunk - means).max(0))
    return means, deviations
