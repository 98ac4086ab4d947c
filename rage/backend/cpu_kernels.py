"""Workarounds for XLA's CPU backend."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Shaped

from rage.backend.buckets import bucket_batch_size
from rage.core.profile import HAS_BATCHED_REDUCTION, get_profile

MAX_WEIGHT_FIRST_BATCH_SIZE = 128  # Larger batches are fastest as a plain product.
# For larger batches, converting narrow weights before the product amortizes.
MAX_REDUCTION_BATCH_SIZE = 48 if HAS_BATCHED_REDUCTION else 8
MAX_REDUCTION_QUERIES = 4 if HAS_BATCHED_REDUCTION else 1  # Per KV head, in decode attention.
MAX_CONVERTED_ELEMENTS = 2**21  # The number of narrow weights that are converted at a time.


def select_kernel[T](*operands: Any, cpu: Callable[..., T], default: Callable[..., T]) -> T:
    """Return `cpu(*operands)` in a program that is lowered for a CPU under its profile, else `default(*operands)`."""
    if not get_profile().uses_cpu_kernels:
        return default(*operands)
    return lax.platform_dependent(*operands, cpu=cpu, default=default)


def apply_cpu_barrier(array: Array) -> Array:
    """Stop XLA's CPU backend from fusing or reordering across `array`. On other platforms this is the identity."""
    return select_kernel(array, cpu=lax.optimization_barrier, default=lambda array: array)


def skip_unless[T](is_needed: Array, compute: Callable[..., T], skip: Callable[..., T], *operands: Any) -> T:
    """Return `compute(*operands)`. If `is_needed` is false, a CPU returns the cheaper, equivalent `skip(*operands)`.

    Accelerators get no conditional, because XLA's GPU backend copies each predicate to the host.
    """
    return select_kernel(*operands, cpu=functools.partial(lax.cond, is_needed, compute, skip), default=compute)


def matmul_transposed(inputs: Array, weight: Array, dtype: Any) -> Array:
    """Return `inputs @ weight.T` in `dtype`, as a single `dot_general`. This is the kernel of all other platforms."""
    weight = weight.astype(jnp.promote_types(inputs.dtype, weight.dtype))
    return lax.dot_general(inputs, weight, (((inputs.ndim - 1,), (1,)), ((), ())), preferred_element_type=dtype)


def matmul_on_cpu(
    inputs: Float[Array, "*batch in_features"], weight: Shaped[Array, "out_features in_features"], dtype: Any
) -> Float[Array, "*batch out_features"]:
    """Return `inputs @ weight.T` in `dtype`. With float32 `inputs`, `weight` may be narrower: bfloat16 or int8."""
    num_rows = math.prod(inputs.shape[:-1])
    if inputs.dtype == jnp.float32 and weight.dtype.itemsize < inputs.dtype.itemsize:
        if num_rows <= MAX_REDUCTION_BATCH_SIZE:
            return _matmul_by_reduction(inputs, weight).astype(dtype or inputs.dtype)
        return _matmul_by_blocks(inputs, weight).astype(dtype or inputs.dtype)
    if num_rows > MAX_WEIGHT_FIRST_BATCH_SIZE:
        return matmul_transposed(inputs, weight, dtype)
    return _matmul_weight_first(inputs, weight, dtype)


def _matmul_by_reduction(inputs: Array, weight: Array) -> Array:
    """Compute `inputs @ weight.T` as a multiply-reduce, which converts `weight` in registers and not in memory."""
    flat_inputs = lax.optimization_barrier(inputs.reshape(-1, inputs.shape[-1]))
    outputs = (weight.astype(inputs.dtype)[None] * flat_inputs[:, None]).sum(-1)
    return outputs.reshape(*inputs.shape[:-1], -1)


def _matmul_by_blocks(inputs: Array, weight: Array) -> Array:
    """Compute `inputs @ weight.T` in a loop that converts some rows of `weight` at a time.

    Without a loop, XLA converts all weights of a program at its start, and holds the entire model in float32.
    """
    num_blocks = max(2, math.ceil(weight.size / MAX_CONVERTED_ELEMENTS))
    block_size = math.ceil(len(weight) / num_blocks)

    def multiply_block(index: Array, outputs: Array) -> Array:
        start = index * block_size  # Both slices clamp it, so the last block may overlap the previous one.
        block = lax.optimization_barrier(lax.dynamic_slice_in_dim(weight, start, block_size).astype(inputs.dtype))
        block_outputs = lax.optimization_barrier(matmul_transposed(inputs, block, None))
        return lax.dynamic_update_slice_in_dim(outputs, block_outputs, start, -1)

    return lax.fori_loop(0, num_blocks, multiply_block, jnp.zeros((*inputs.shape[:-1], len(weight)), inputs.dtype))


def _matmul_weight_first(
    inputs: Float[Array, "*batch in_features"], weight: Float[Array, "out_features in_features"], dtype: Any
) -> Float[Array, "*batch out_features"]:
    """Compute `inputs @ weight.T` in `dtype` as `(weight @ inputs.T).T`, which is faster on a CPU.

    XLA's CPU kernels repack their right operand on each call, so it must be the smaller one. The optimization
    barriers stop XLA from swapping the operands back, and from fusing a single-row product into a slow loop.
    """
    out_features, in_features = weight.shape
    flat_inputs = inputs.reshape(-1, inputs.shape[-1])
    num_rows = len(flat_inputs)
    if num_rows > 1:
        # The kernels are faster for row counts such as 8 and 16 than for those between them.
        padded_inputs = jnp.pad(flat_inputs, ((0, bucket_batch_size(num_rows) - num_rows), (0, 0)))
        product = jnp.matmul(weight, lax.optimization_barrier(padded_inputs.T), preferred_element_type=dtype)
    else:
        # A batched product over the two halves of the weight selects a faster kernel than a matrix-vector product.
        num_blocks = math.gcd(out_features, 2)  # 1 if `out_features` is odd.
        weight_blocks = weight.reshape(num_blocks, -1, in_features)
        repeated_inputs = lax.optimization_barrier(flat_inputs.repeat(num_blocks, 0))
        product = jnp.einsum("boi,bi->bo", weight_blocks, repeated_inputs, preferred_element_type=dtype)
    padded_outputs = lax.optimization_barrier(product).reshape(out_features, -1).T
    return padded_outputs[:num_rows].reshape(*inputs.shape[:-1], -1)


def compute_scores_on_cpu(queries: Array, keys: Array) -> Array:
    """Return the float32 attention scores [batch, heads, num_queries, key_length] of a decode step."""
    # XLA's CPU kernels repack the right operand at every call, so the large operand, `keys`, is on the left.
    scores = jnp.einsum("bhkd,bhqd->bhkq", keys, queries, preferred_element_type=jnp.float32)
    # The barrier stops XLA from folding the transpose into the product, which would swap the operands back.
    return lax.optimization_barrier(scores).swapaxes(2, 3)


def apply_weights_on_cpu(weights: Array, values: Array) -> Array:
    """Return the sums [batch, heads, num_queries, head_dim] of `values` under a decode step's attention `weights`."""
    if weights.shape[2] > (MAX_REDUCTION_QUERIES if values.dtype == jnp.float32 else 1):
        return weights @ values
    # XLA runs a multiply-reduce faster than products with so few rows. The barrier stops it from fusing the softmax
    # into that, and recomputing each weight for every head dimension.
    return (lax.optimization_barrier(weights)[..., None] * values[:, :, None]).sum(3)


def take_columns(values: Shaped[Array, "batch size"], columns: Array) -> Shaped[Array, "batch num_columns"]:
    """Return `jnp.take_along_axis(values, columns, 1, mode="clip")`, for as many `columns` as a vocabulary has."""

    def take_flat(values: Array, columns: Array) -> Array:
        """XLA's CPU backend would write a (row, column) pair for each element to memory."""
        batch_size, size = values.shape
        indices = jnp.where(columns < 0, columns + size, columns).clip(0, size - 1)
        return jnp.take(values.ravel(), indices + size * jnp.arange(batch_size)[:, None], mode="clip")

    default = functools.partial(jnp.take_along_axis, axis=1, mode="clip")
    return select_kernel(values, columns, cpu=take_flat, default=default)


def map_row_chunks[T](function: Callable[..., T], max_chunk_size: int, *arrays: Array) -> T:
    """Compute `function(*arrays)`, where `function` treats the rows of `arrays` [batch, ...] independently.

    On a single CPU device, it runs sequentially on equal chunks of up to `max_chunk_size` rows, so that its working
    set fits in the CPU cache.
    """
    batch_size = len(arrays[0])
    size_limit = max(1, min(max_chunk_size, batch_size))
    chunk_size = max(size for size in range(1, size_limit + 1) if batch_size % size == 0)
    if chunk_size == batch_size or not get_profile().uses_cpu_kernels or jax.device_count() > 1:
        return function(*arrays)
    chunked_arrays = [array.reshape(-1, chunk_size, *array.shape[1:]) for array in arrays]
    chunked_outputs = lax.map(lambda chunk: function(*chunk), chunked_arrays)
    return jax.tree.map(lambda array: array.reshape(batch_size, *array.shape[2:]), chunked_outputs)
