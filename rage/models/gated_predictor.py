"""The gated predictor of a world model."""

from collections.abc import Callable

import chex
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from rage.core.batch_ops import NORM_EPSILON, normalize_vectors
from rage.core.pytree import Node, Setting, per_row
from rage.layers.linear import project


class Gated(Node):
    """A gated state predictor: Pred(z, a) = offset(z) + gain(z) * table[a], for a hidden state z and a token a.

    In this form, scoring the whole vocabulary against a goal takes only matrix products with `table` and `squares`.

    Attributes:
        gates: Maps hidden states, [..., hidden_size], to the offset and the gain, each [..., state_size].
        table: A vector for each token, [vocab_size, state_size].
        squares: The elementwise square of `table`, which the constructor computes.
    """

    gates: Callable[[Array], tuple[Array, Array]]
    table: Float[Array, "vocab_size state_size"]
    squares: Float[Array, "vocab_size state_size"]

    def __init__(self, gates: Callable[[Array], tuple[Array, Array]], table: Array) -> None:
        """Store the parts of the prediction `offset + gain * table[token]` of the whitened hidden state after `token`.

        `gates` maps the current hidden state, [..., hidden_size], to the offset and the gain, each [..., state_size],
        where state_size is the number of dimensions that whitening keeps. `table` [vocab_size, state_size] is a learned
        projection of the token embeddings. Its square is precomputed for the norms of the predictions, which
        `compute_cosines` needs to compare them with a steering direction.
        """
        self.assign(gates=gates, table=jnp.asarray(table), squares=jnp.square(table))

    def __call__(self, latent: Array, token: Array) -> Array:
        """Predict the whitened hidden state that follows a token, without running the decoder.

        Whitening is a linear map, fitted on a corpus, to zero mean and identity covariance. It keeps state_size <=
        hidden_size dimensions. `self.gates` whitens `latent` and maps it to an offset and a gain, and `self.table` has
        a learned vector per token.

        Args:
            latent: The decoder's hidden state before the token, not whitened, [..., hidden_size].
            token: The token id, [...].

        Returns:
            The predicted state, [..., state_size].
        """
        offset, gain = self.gates(latent)
        return offset + gain * self.table[token]

    def compute_cosines(
        self, latents: Float[Array, "batch hidden_size"], goal: Setting
    ) -> Float[Array, "batch vocab_size"]:
        """Compute the cosine similarity of `goal` to every token's predicted state, without materializing the states.

        A token's predicted state, the whitened hidden state after it, is `offset + gain * t`. `self.gates` computes
        the offset and the gain from `latents`, `t` is the token's row of `self.table`, and `self.squares` holds `t**2`.
        For a normalized `goal`, both parts of the cosine expand into matrix products with those two tables:

            dot(state, goal) = dot(offset, goal) + dot(t, gain * goal)
            norm(state)**2 = norm(offset)**2 + dot(t, 2 * gain * offset) + dot(t**2, gain**2)

        Args:
            latents: The hidden states, [batch, hidden_size].
            goal: The direction to steer toward, in the whitened space, [state_size] or [batch, state_size].

        Returns:
            The cosine similarities, [batch, vocab_size].
        """
        offset, gain = self.gates(latents)
        chex.assert_axis_dimension(goal, -1, offset.shape[-1])
        goal = normalize_vectors(per_row(goal, offset, ndim=1))  # `per_row` broadcasts it to [batch, state_size].
        table_products = project(jnp.vstack([gain * goal, 2 * gain * offset]), self.table)
        goal_terms, cross_terms = jnp.split(table_products, 2)
        dot_products = (offset * goal).sum(-1, keepdims=True) + goal_terms
        squared_norms = jnp.square(offset).sum(-1, keepdims=True) + cross_terms
        squared_norms += project(jnp.square(gain), self.squares)
        # Rounding can make the expanded squared norm negative, or a cosine exceed 1.
        return jnp.clip(dot_products * lax.rsqrt(jnp.maximum(squared_norms, 0) + NORM_EPSILON), -1, 1)
