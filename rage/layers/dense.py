"""The Flax dense layer."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from rage.layers.linear import project

initialize_normal = nn.initializers.normal(stddev=0.02)


class Linear(nn.Module):
    """A dense layer whose weight has the shape [out_features, in_features], as in PyTorch.

    `is_sharded` states whether the weight is sharded across devices.
    """

    out_features: int
    use_bias: bool
    is_sharded: bool

    @nn.compact
    def __call__(self, inputs: Float[Array, "*batch in_features"]) -> Float[Array, "*batch out_features"]:
        """Return `inputs @ weight.T` plus an optional bias.

        `self.is_sharded` states that `weight` is split across devices, along either axis. `project` then skips its
        small-batch CPU implementation, which would reshape `weight`.
        """
        weight = self.param("weight", initialize_normal, (self.out_features, inputs.shape[-1]))
        outputs = project(inputs, weight, is_sharded=self.is_sharded)
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.out_features,))
            outputs += jnp.broadcast_to(bias, outputs.shape)
        return outputs
