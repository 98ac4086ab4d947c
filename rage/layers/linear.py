"""The product of a small batch with a large weight matrix, which takes nearly all of the decoding time."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from rage.backend.cpu_kernels import matmul_on_cpu, matmul_transposed, select_kernel
from rage.core.jit import use_full_precision
from rage.layers.quantization import QuantizedWeight, Weight


@use_full_precision()
def project(
    inputs: Float[Array, "*batch in_features"],
    weight: Weight,
    dtype: Any = None,
    is_sharded: bool = False,
) -> Float[Array, "*batch out_features"]:
    """Linear projection, `inputs @ weight.T`, with the fastest kernel for the platform and the batch size.

    Args:
        inputs: The input vectors, [..., in_features].
        weight: The weight matrix, [out_features, in_features]. If it is quantized, or its dtype is narrower than that
            of `inputs`, such as bfloat16 under float32, the arithmetic is in the dtype of `inputs`.
        dtype: The dtype of the result, and the only precision to which the sums are rounded. By default it follows
            from the dtypes of the operands.
        is_sharded: Whether `weight` is sharded across devices. Such a weight must not be reshaped, which rules out
            the CPU kernel for small batches.

    Returns:
        The projected vectors, [..., out_features].
    """
    if isinstance(weight, QuantizedWeight):
        return _project_quantized(inputs, weight, is_sharded).astype(dtype or inputs.dtype)
    default_kernel = functools.partial(matmul_transposed, dtype=dtype)
    if is_sharded:
        return default_kernel(inputs, weight)
    return select_kernel(inputs, weight, cpu=functools.partial(matmul_on_cpu, dtype=dtype), default=default_kernel)


def _project_quantized(inputs: Array, weight: QuantizedWeight, is_sharded: bool) -> Array:
    """Return `inputs @ dequantize(weight).T` in float32. The scales apply to the inputs and the outputs."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    scaled_rows = rows if weight.column_scales is None else (rows * weight.column_scales).astype(rows.dtype)
    outputs = project(scaled_rows, weight.values, jnp.float32, is_sharded) * weight.row_scales.T
    if weight.column_offsets is not None:
        outputs += (rows * weight.column_offsets).sum(-1, keepdims=True)
    return outputs.reshape(*inputs.shape[:-1], -1)
