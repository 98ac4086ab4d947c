"""Rotary position embeddings (RoPE)."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from rage.backend.cpu_kernels import apply_cpu_barrier

type HeadStates = Float[Array, "batch num_heads sequence_length head_dim"]
type RotaryEmbedding = Float[Array, "2 batch 1 sequence_length num_pairs"]  # The cosines, then the sines.


def compute_rotary_embedding(
    positions: Int[Array, "batch sequence_length"],
    inverse_frequencies: Float[np.ndarray, " num_pairs"],
    attention_factor: float,
) -> RotaryEmbedding:
    """Return the cosines and sines for `positions`, scaled by `attention_factor` (YaRN and LongRoPE).

    `inverse_frequencies` are in radians per position. The result's axis of size 1 broadcasts over the heads.
    """
    angles = positions[:, None, :, None] * inverse_frequencies[None, None, None]
    # Without the barrier, XLA would recompute each sine and cosine for every head.
    return apply_cpu_barrier(jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * attention_factor)


def apply_rotary_embedding(states: HeadStates, embedding: RotaryEmbedding) -> HeadStates:
    """Rotate each pair of dimensions (i, i + num_pairs) of `states`. Dimensions from 2 * num_pairs on are unchanged.

    `states` are queries or keys, [batch, num_heads, sequence_length, head_dim]. `embedding` stacks RoPE's cosines and
    sines, each [batch, 1, sequence_length, num_pairs].
    """
    cos, sin = embedding
    num_pairs = cos.shape[-1]
    first_half, second_half, unrotated = jnp.split(states, [num_pairs, 2 * num_pairs], -1)
    rotated_halves = [first_half * cos - second_half * sin, second_half * cos + first_half * sin]
    return jnp.concatenate([*rotated_halves, unrotated], -1).astype(states.dtype)
