"""A decode step's attention on cuDNN, which reads only the filled part of each row's cache."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rage.layers.kv_cache import LayerKV
from rage.layers.rotary import HeadStates

TOLERANCE = 0.05  # For outputs of magnitude 1, in a 16-bit dtype.


def attend_with_cudnn(queries: HeadStates, cache: LayerKV, lengths: Array) -> HeadStates:
    """Attend from one scaled query per row and head over the first `lengths` [batch] tokens of `cache`."""
    return _attend_by_length(queries, cache, lengths, "cudnn")


@functools.cache
def is_cudnn_correct(query_shape: tuple[int, ...], cache_shape: tuple[int, ...], dtype: Any) -> bool:
    """Return whether `attend_with_cudnn` supports these shapes here, and agrees with XLA on random inputs."""
    with jax.core.eval_context():  # The caller is being traced.
        query_key, keys_key, values_key = jax.random.split(jax.random.key(0), 3)
        queries = jax.random.normal(query_key, query_shape, dtype) * query_shape[-1] ** -0.5
        cache = LayerKV(*(jax.random.normal(key, cache_shape, dtype) for key in (keys_key, values_key)))
        lengths = np.linspace(cache_shape[2] - 1, 1, cache_shape[0], dtype=np.int32)
        try:
            actual = np.asarray(attend_with_cudnn(queries, cache, lengths), np.float32)  # type: ignore[arg-type]
        except Exception:  # JAX reports an unsupported GPU, library version or shape with several exception types.
            return False
        expected = np.asarray(_attend_by_length(queries, cache, lengths, "xla"), np.float32)
    is_correct = np.allclose(actual, expected, atol=TOLERANCE)
    if not is_correct:
        warnings.warn(
            f"cuDNN attention differs from XLA's for a cache of shape {cache_shape}; using XLA's", stacklevel=1
        )
    return is_correct


@functools.partial(jax.jit, static_argnums=3)
def _attend_by_length(queries: HeadStates, cache: LayerKV, lengths: Array, implementation: Any) -> HeadStates:
    """Call `jax.nn.dot_product_attention` with one batch entry per KV head, which needs no transpose of `cache`."""
    _, num_kv_heads, capacity, head_dim = cache.keys.shape
    keys, values = (array.reshape(-1, capacity, 1, head_dim) for array in cache)
    lengths = lengths.clip(1, capacity).repeat(num_kv_heads)  # A finished row may have run past the capacity.
    outputs = jax.nn.dot_product_attention(
        queries.reshape(len(keys), 1, -1, head_dim),
        keys,
        values,
        scale=1.0,
        query_seq_lengths=jnp.ones_like(lengths),
        key_value_seq_lengths=lengths,
        implementation=implementation,
    )
    return outputs.reshape(queries.shape)
