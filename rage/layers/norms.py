"""Normalization layers that Flax lacks."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array


class GemmaRMSNorm(nn.Module):
    """RMS normalization that multiplies by `1 + scale`, as in Gemma."""

    epsilon: float

    @nn.compact
    def __call__(self, hidden_states: Array) -> Array:
        """RMS-normalize the last axis and multiply by `1 + scale`, in float32. The result has the input's dtype."""
        # The 1 is added in float32, since bfloat16 would lose the low-order bits of a small scale.
        scale = 1 + self.param("scale", nn.initializers.zeros, hidden_states.shape[-1:]).astype(jnp.float32)
        normalized = nn.RMSNorm(self.epsilon, jnp.float32, use_scale=False)(hidden_states)
        return (normalized * jnp.broadcast_to(scale, hidden_states.shape)).astype(hidden_states.dtype)
