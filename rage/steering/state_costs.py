"""Costs on the hidden state that follows a token, as a world model predicts it or as the decoder computes it."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from rage.core.batch_ops import normalize_vectors
from rage.core.pytree import Node, Setting, per_row, setting
from rage.core.types import Candidates, Turn
from rage.models.gated_predictor import Gated
from rage.models.lookahead import GATHER_COST_RATIO

States = Float[Array, "batch num_candidates state_size"]
StateCost = Callable[[States], Float[Array, "batch num_candidates"]]
StatePredictor = Callable[[Array, Array], Array]  # (hidden state [hidden_size], token id) -> next state [state_size]

MAX_STATES_PER_CHUNK = 4096  # Bounds the memory of the predicted states.


class Direction(Node):
    """Cosine distance to a goal vector, as a cost on states: 1 - cos(state, goal).

    Attributes:
        goal: [state_size], or [num_prompts, state_size].
    """

    goal: Setting = setting(ndim=1)

    def __call__(self, states: States) -> Float[Array, "batch num_candidates"]:
        """Return 1 - cos(state, goal) for each candidate token's hidden state and its row's target vector `goal`."""
        chex.assert_axis_dimension(self.goal, -1, states.shape[-1])
        unit_goals = normalize_vectors(per_row(self.goal, states[:, 0], ndim=1))
        return 1 - (normalize_vectors(states) * unit_goals[:, None]).sum(-1)


class Predicted(Node):
    """A token cost from a world model: `cost` of the state that `predictor` predicts after each candidate token.

    Attributes:
        predictor: A function from one hidden state [hidden_size] and one token id to a state [state_size].
        cost: A function from states [batch, num_candidates, state_size] to costs [batch, num_candidates].
    """

    predictor: StatePredictor
    cost: StateCost

    def __call__(self, turn: Turn, tokens: Candidates) -> Float[Array, "batch num_candidates"]:
        """Return `self.cost` of the hidden state that `predictor` predicts after each candidate id in `tokens`.

        The prediction starts from `turn.latent`, the decoder's hidden state at this decode step. For a `Gated`
        predictor (affine in a token's vector) and a `Direction` cost (cosine distance), matrix products score the
        entire vocabulary, which is cheaper than gathering many candidates. Otherwise the states are predicted in
        chunks, to bound memory.
        """
        batch_size, num_candidates = tokens.shape
        is_dense_cheaper = GATHER_COST_RATIO * num_candidates > turn.logits.shape[-1]
        if is_dense_cheaper and isinstance(self.predictor, Gated) and isinstance(self.cost, Direction):
            vocab_costs = 1 - self.predictor.compute_cosines(turn.latent, self.cost.goal)
            return jnp.take_along_axis(vocab_costs, tokens, -1, mode="clip")

        predict_states = jax.vmap(jax.vmap(self.predictor, (None, 0)))
        chunk_size = min(num_candidates, max(1, MAX_STATES_PER_CHUNK // batch_size))
        padded_tokens = jnp.pad(tokens, ((0, 0), (0, -num_candidates % chunk_size)))
        chunks = padded_tokens.reshape(batch_size, -1, chunk_size).swapaxes(0, 1)  # [num_chunks, batch, chunk_size]
        costs = lax.map(lambda chunk: self.cost(predict_states(turn.latent, chunk)), chunks)
        return costs.swapaxes(0, 1).reshape(batch_size, -1)[:, :num_candidates]


class Real(Node):
    """A lookahead cost: `cost` of the hidden state that the decoder computes after each candidate token.

    Each candidate takes one row of a decode step, so use it as the `rescore` of an `EnergySearch`.

    Attributes:
        cost: A function from states [batch, num_candidates, state_size] to costs [batch, num_candidates].
        view: An optional map from hidden states to the space of `cost`, such as `lm.world.frame`.
    """

    cost: StateCost
    view: Callable[[Array], Array] | None = None

    def __call__(self, turn: Turn, tokens: Candidates) -> Float[Array, "batch num_candidates"]:
        """Run each candidate id in `tokens` through the decoder, and return `self.cost` of the resulting hidden state.

        `turn` is the context of the decode step, and its `lookahead` leaves the cache unchanged. `view`, if set, first
        maps the hidden states to the space of `cost`, for example by whitening.
        """
        hidden_states = turn.lookahead(tokens)
        return self.cost(hidden_states if self.view is None else self.view(hidden_states))
