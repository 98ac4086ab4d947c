"""Token scorers: the next-token energies that guide beam search and sequential Monte Carlo."""

from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from rage.core.pytree import Node, per_row
from rage.core.types import Candidates, Turn
from rage.decoding.wrappers import strip_wrappers
from rage.sampling.chain import AnyFilter, Chain, Filter
from rage.sampling.samplers import Sample, Sampler
from rage.sampling.top_k import make_index_grid


class TokenScorer(Node):
    """Base class of a token scorer, the `energy` of `Beam` and `Particles`. A subclass implements `energies`.

    `Beam` minimizes the total energy of a sequence, and `Particles` samples in proportion to exp(-total energy).
    With the energy -log p, those are plain beam search and plain sampling. A plain function from a `Turn` to
    energies is accepted wherever a scorer is.
    """

    def energies(self, turn: Turn) -> Float[Array, "batch vocab_size"]:
        """Compute the energy of each next token: a cost, such as -log p, that a search sums over the sequence.

        Args:
            turn: The step context, with the logits [batch, vocab_size] and the token history.

        Returns:
            Energies [batch, vocab_size]. Lower is better, and inf excludes a token.
        """
        raise NotImplementedError

    def score_beams(self, turn: Turn, filters: Sequence[AnyFilter]) -> Float[Array, "batch vocab_size"]:
        """Compute the score that each next token would add to its beam's cumulative score, [batch, vocab_size].

        A score is the token's negated cost, `-self.energies(turn)` (for example log p), after `filters`.

        Args:
            turn: The step context, with the token history and the logits, in which constraints have masked tokens.
            filters: The logits processors of the beam search.
        """
        # `_compute_log_weights` negates the costs, and `reweigh` applies the filters. Only a temperature renormalizes.
        log_weights = Chain(*filters).reweigh(self._compute_log_weights(turn), turn.history)
        # A softmax of the masked logits renormalizes over the allowed tokens. Adding the log of their original mass, as
        # [batch, 1], undoes that, so that a beam is penalized for a forced improbable token.
        return log_weights + per_row(turn.log_mass, turn.logits)

    def propose_tokens(self, turn: Turn) -> tuple[Candidates, Float[Array, "batch num_candidates"]]:
        """Compute the next-token proposal distribution for sequential Monte Carlo.

        Args:
            turn: The step context, with the logits and the token history.

        Returns:
            The token ids that each particle may sample, and their unnormalized log-weights, both
            [batch, num_candidates]. Unless overridden, these are all tokens and `-self.energies(turn)`. An energy is
            a token's cost, such as -log p, which the subclass defines.
        """
        # `make_index_grid` gives the token ids 0 to vocab_size - 1 in each row.
        return make_index_grid(turn.logits), self._compute_log_weights(turn)

    def validate_for_sampling(self) -> None:
        """Raise `ValueError` if the hyperparameters leave no distribution for sequential Monte Carlo to sample from.

        A subclass may override this. By default, all hyperparameters are valid.
        """

    def _compute_log_weights(self, turn: Turn) -> Float[Array, "batch vocab_size"]:
        """Return the negated per-token costs, `energies`, for the step context `turn`.

        A token that the constraints have masked in `turn.logits` gets -inf, whatever its cost.
        """
        energies = self.energies(turn)
        chex.assert_equal_shape([energies, turn.logits])
        return jnp.where(jnp.isneginf(turn.logits), -jnp.inf, -energies)


class LogProbScorer(TokenScorer):
    """Scores a token by its log-probability, as reweighted by `filters`."""

    filters: tuple[AnyFilter, ...] = ()

    def energies(self, turn: Turn) -> Float[Array, "batch vocab_size"]:
        """Return each token's cost at the step context `turn`: its negated log-probability after `filters`."""
        return -self._compute_log_weights(turn)

    def _compute_log_weights(self, turn: Turn) -> Float[Array, "batch vocab_size"]:
        """Return the token log-probabilities at the step context `turn`, after the logits processors `filters`.

        `reweigh` applies the filters in order. Truncation, unlike a temperature, does not renormalize, so the results
        are unnormalized log-weights. Beam search sums them, and sequential Monte Carlo samples from them.
        """
        return Chain(*self.filters).reweigh(jax.nn.log_softmax(turn.logits), turn.history)


class FunctionScorer(TokenScorer):
    """Adapts a plain function from a `Turn` to energies."""

    function: Callable[[Turn], Float[Array, "batch vocab_size"]]

    def energies(self, turn: Turn) -> Float[Array, "batch vocab_size"]:
        """Return the per-token costs, lower being better, that the user's `function` gives the step context `turn`."""
        return self.function(turn)


def as_scorer(energy: Any) -> TokenScorer:
    """Convert the `energy` argument of a search to a `TokenScorer`, which gives each next token an energy (a cost).

    `energy` is one of:

    - A `TokenScorer`, such as its subclass `EnergySearch`, which is returned as is.
    - None, for -log p, the model's negative log-probability.
    - A `Sample` (ancestral sampling), for -log p after its logits processors. Other samplers expose no energies.
    - A function from a `Turn`, the context of a decode step, to energies [batch, vocab_size].

    Wrappers around it, such as a model override, are removed, because `resolve_strategy` applies them before decoding.
    """
    energy = strip_wrappers(energy)
    if isinstance(energy, TokenScorer):
        return energy
    if energy is None:
        return LogProbScorer()
    if isinstance(energy, Sample):
        return LogProbScorer(energy.filters)
    if not callable(energy) or isinstance(energy, Sampler | Filter | type):
        raise ValueError(
            f"energy is a {type(energy).__name__}; expected an EnergySearch as from rage.steer, a Sample, a "
            "TokenScorer, or a function from a Turn to energies"
        )
    return FunctionScorer(energy)
