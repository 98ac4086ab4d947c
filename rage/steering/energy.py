"""Energy search: decoding by the token energy E(a) = cost(a) + gamma * -log p(a)."""

from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from rage.core.checks import assert_invariant
from rage.core.pytree import Setting, per_row, setting, static, validate_range
from rage.core.types import Append, Candidates, Cost, Edit, Model, Move, Positions, Shortlist, Turn
from rage.decoding.wrappers import ModelEditor, add_residual_edit
from rage.sampling import filters
from rage.sampling.categorical import sample_from_candidates
from rage.sampling.chain import AnyFilter, Chain, as_filter
from rage.sampling.samplers import Sampler, derive_step_keys
from rage.sampling.top_k import best, make_index_grid
from rage.search.scorers import TokenScorer
from rage.steering.search_sets import Vocabulary


def energy(
    costs: Float[Array, "*batch num_candidates"], log_probs: Float[Array, "*batch num_candidates"], gamma: Setting
) -> Float[Array, "*batch num_candidates"]:
    """Compute the token energy `costs + gamma * -log_probs`, the objective that steered decoding minimizes.

    Args:
        costs: The cost of each candidate token, [..., num_candidates].
        log_probs: The log-probability of each candidate, with the shape of `costs`.
        gamma: The non-negative weight of the log-probability, a scalar or [batch].

    Returns:
        Float32 energies with the shape of `costs`. A token of probability 0 has infinite energy, also at gamma 0.
    """
    costs = jnp.asarray(costs, jnp.float32)
    log_probs = jnp.asarray(log_probs, jnp.float32)
    chex.assert_equal_shape([costs, log_probs])
    gamma = per_row(validate_range("gamma", gamma, low=0), costs)
    assert_invariant(gamma >= 0, "gamma is negative")
    assert_invariant(log_probs <= 0, "a log-probability is positive or NaN")
    assert_invariant(~jnp.isnan(costs), "a cost is NaN")
    return jnp.where(jnp.isneginf(log_probs), jnp.inf, costs - gamma * log_probs)


class EnergySearch(Sampler, TokenScorer, ModelEditor):
    """Weighted decoding: sample from softmax(-E / temperature) over the tokens of lowest energy E.

    Each step applies `filters` to get the distribution p, restricts the candidates with `search`, computes
    E = cost + gamma * -log p for them, keeps the `shortlist` lowest, and samples among those.

    Attributes:
        cost: A function from the step context and token ids [batch, num_candidates] to a cost for each.
        gamma: The weight of -log p, a scalar or [num_prompts]. A lower value steers harder.
        search: The filter that selects the candidates. It only masks, and does not renormalize p.
        filters: Logits processors that define p. A greedy p would leave one candidate, so `Temperature(0)` selects
            the lowest energy instead.
        temperature: The sampling temperature, a scalar or [num_prompts]; `gamma` by default. At 0 the lowest energy
            is selected.
        rescore: A cost that replaces `cost` on the shortlist, for one too expensive to run on all candidates.
        shortlist: The number of lowest-energy tokens to sample among (top-k by energy).
        edit: An intervention on the decoder's residual stream, which also changes p.
        layer: The block, or blocks, after which `edit` applies.
        positions: The token positions at which `edit` applies; see `Decoder.editing`.
    """

    cost: Cost
    gamma: Setting = setting(low=0)
    search: AnyFilter = Vocabulary()
    filters: tuple[AnyFilter, ...] = ()
    temperature: Setting = setting(low=0, default=None)
    rescore: Cost | None = None
    shortlist: int = static(default=8)
    edit: Edit | None = None
    layer: int | Sequence[int] = static(default=0)
    positions: Positions = static(default="all")

    reports_candidates = True

    def __post_init__(self) -> None:
        """Validate the top-k size `shortlist`, and convert a sequence of block indices in `layer` to a tuple."""
        super().__post_init__()
        self.assign(shortlist=int(validate_range("shortlist", self.shortlist, low=1, dtype=np.int32)))
        if np.ndim(self.layer):  # A static field must be hashable.
            self.assign(layer=tuple(np.ravel(self.layer).tolist()))

    def __call__(self, keys: Array, turn: Turn) -> tuple[Array, Array]:
        """Sample one of each row's lowest-energy tokens at the decode step `turn`, with the random `keys` [batch].

        A token's energy is its steering cost plus its weighted negative log-probability. Returns the token ids and
        their log-probabilities under softmax(-energy / temperature), both [batch].
        """
        return sample_from_candidates(keys, *self.propose_tokens(turn))

    def step(self, state: Array, turn: Turn, append: Append) -> Move:
        """Run one decode step: sample one of each row's lowest-energy tokens, from softmax(-energy / temperature).

        A token's energy is its steering cost plus its weighted negative log-probability.

        Args:
            state: One random key per row, from which each step's key is derived by the number of generated tokens.
            turn: The context of the decode step: logits, hidden state and token history.
            append: The decode loop's callback that appends tokens and their log-probabilities to the sequences.

        Returns:
            The extended sequences, the unchanged `state`, and, as `info`, the candidates with their energies.
        """
        shortlist = self.build_shortlist(turn)  # The top-k tokens by lowest energy.
        step_keys = derive_step_keys(state, turn.history.count)
        tokens, log_probs = sample_from_candidates(
            step_keys, shortlist.tokens, self._compute_logits(shortlist.energies)
        )
        return Move(append(tokens, log_probs), state, info=shortlist)

    @property
    def num_lookahead_candidates(self) -> int:
        """The maximum number of candidate tokens per row that a step runs through the decoder.

        `rescore`, an optional reranking function, may run each of the `shortlist` (an integer) top-ranked tokens.
        """
        return 1 if self.rescore is None else self.shortlist

    @property
    def temperatures(self) -> list[Setting]:
        """The sampling temperature (`gamma` by default), then those of the logits processors `filters`.

        Tokens are sampled from softmax(-energy / temperature), where energy = steering cost - gamma * log p, and p is
        the model's probability. A row is decoded greedily if any of the returned temperatures is 0.
        """
        sampling_temperature = self.gamma if self.temperature is None else self.temperature
        return [sampling_temperature, *Chain(*self.filters).temperatures()]

    def propose_tokens(self, turn: Turn) -> tuple[Candidates, Float[Array, "batch num_candidates"]]:
        """Return the lowest-energy token ids at the decode step `turn`, and their logits -energy / temperature.

        A token's energy is `self.cost` - `self.gamma` * log p, where the cost is low for an on-topic token and p is the
        model's probability. num_candidates is `self.shortlist`, and the temperature is `self.temperature`, or `gamma`
        if that is None.
        """
        shortlist = self.build_shortlist(turn)  # The top-k tokens by lowest energy.
        return shortlist.tokens, self._compute_logits(shortlist.energies)

    def score_beams(self, turn: Turn, filters: Sequence[AnyFilter]) -> Float[Array, "batch vocab_size"]:
        """Return the amount that each next token adds to its beam's score: gamma * log p - cost, its negative energy.

        p is the next-token probability, cost is the steering cost `self.cost`, and `gamma` is their trade-off. Tokens
        outside the top-k by lowest energy get -inf. `turn` is the context of the decode step, and `filters` are
        the beam search's logits processors, which apply to p before `self.filters`.

        `energies` renormalizes p over the tokens that the constraints allow. `turn.log_mass` is the log of those
        tokens' total probability, so adding gamma * log_mass undoes that. Otherwise, a beam that a constraint forces
        through improbable tokens would not be penalized for them.
        """
        log_mass = per_row(turn.log_mass, turn.logits)
        energies = self.replace(filters=(*filters, *self.filters)).energies(turn)
        return per_row(self.gamma, log_mass) * log_mass - energies

    def validate_for_sampling(self) -> None:
        """Raise `ValueError` if decoding would be greedy, which sequential Monte Carlo ("particles") cannot use.

        Tokens are sampled from softmax(-energy / temperature), where energy = cost - `self.gamma` * log p.
        `self.temperatures` has that temperature, which defaults to `self.gamma`, and those of the logits processors
        `self.filters`. None of them may be near 0.
        """
        for temperature in self.temperatures:
            validate_range("under particles, the energy's gamma or temperature", temperature, low=1e-5)

    def edit_model(self, model: Model) -> Model:
        """Return `model` with the intervention `edit`, if any, on its residual stream after block `layer`.

        `edit` is a function from the residual stream and the generated-token counts to a new residual stream, such as
        the addition of a steering vector. `positions` selects the tokens that it applies to: "all", "prompt" or
        "reply".
        """
        return model if self.edit is None else add_residual_edit(model, self.layer, self.edit, self.positions)

    def remove_model_edit(self) -> "EnergySearch":
        """Return a copy without `edit`, the function that modifies the decoder's residual stream.

        Before decoding, the engine calls `self.edit_model` to install `edit` in the model. It then decodes with this
        copy, which only selects tokens, so that the edit cannot be installed twice.
        """
        return self.replace(edit=None)

    def build_shortlist(self, turn: Turn) -> Shortlist:
        """Return each row's `self.shortlist` tokens of lowest energy, given the step context `turn`.

        The energy is `self.cost - self.gamma * log p`: a token's steering cost plus its weighted negative
        log-probability under the model.

        The result has the token ids in ascending order, their energies, and the term -gamma * log p of each, all
        [batch, shortlist]. If the second-stage cost `rescore` is set, it replaces `cost` in the returned energies. If
        any candidate of a row has NaN energy, all of that row's energies are NaN, so that the row fails.
        """
        tokens, log_probs, energies = self._score_candidates(turn)
        has_nan = jnp.isnan(energies).any(-1, keepdims=True)
        _, indices = best(-energies, min(self.shortlist, tokens.shape[-1]))  # `best` is top-k.
        indices = jnp.sort(indices)
        tokens = jnp.take_along_axis(tokens, indices, -1)
        log_probs = jnp.take_along_axis(log_probs, indices, -1)
        energies = jnp.take_along_axis(energies, indices, -1)
        if self.rescore is not None:
            energies = energy(self.rescore(turn, tokens), log_probs, self.gamma)
        log_prob_terms = energy(jnp.zeros_like(log_probs), log_probs, self.gamma)
        return Shortlist(tokens, jnp.where(has_nan, jnp.nan, energies), log_prob_terms)

    def energies(self, turn: Turn) -> Float[Array, "batch vocab_size"]:
        """Return the energy of each next token, given the logits and token history in the step context `turn`.

        The energy is `self.cost - self.gamma * log p`: the token's steering cost, which is low if it is on
        topic, plus its weighted negative log-probability under the model. The `self.shortlist` tokens of lowest energy
        keep their value, and all others get inf.
        """
        tokens, energies, _ = self.build_shortlist(turn)
        row_indices = jnp.arange(len(tokens))[:, None]
        return jnp.full_like(turn.logits, jnp.inf).at[row_indices, tokens].set(energies)

    def _score_candidates(self, turn: Turn) -> tuple[Candidates, Array, Array]:
        """Return the candidates' token ids, log p, and energies, each [batch, num_candidates].

        The energy is `self.cost - self.gamma * log p`, where the steering cost is low for an on-topic token.
        p is the distribution of the decode step `turn` after the logits processors `filters`. A temperature of 0 is
        skipped there, because it would leave only one candidate. The filter `search`, such as top-k, masks tokens
        without renormalizing p. The candidates are the entire vocabulary, with infinite energy where masked, unless
        `search` can list a smaller fixed number of them.
        """
        logits = Chain(*self.filters).drop_zero_temperature()(turn.logits, turn.history)
        search = as_filter(self.search)
        masked_logits = search(logits, turn.history)
        log_probs = jnp.where(jnp.isneginf(masked_logits), -jnp.inf, jax.nn.log_softmax(logits))
        # The caller keeps the `shortlist` (an integer) lowest energies and samples among them. It is the minimum number
        # of ids to list, so that this sampling has the same shape and random noise as in a full-vocabulary search.
        tokens = search.candidates(masked_logits, self.shortlist)
        if tokens is None:
            tokens = make_index_grid(logits)  # All token ids, for each row.
        else:
            log_probs = jnp.take_along_axis(log_probs, tokens, -1)
        return tokens, log_probs, energy(self.cost(turn, tokens), log_probs, self.gamma)

    def _compute_logits(self, energies: Float[Array, "batch num_candidates"]) -> Float[Array, "batch num_candidates"]:
        """Convert the candidates' `energies` (scores, lower is better) to the sampling logits -energies / temperature.

        `self.temperatures` lists that sampling temperature first, then those of the logits processors. If any of a
        row's temperatures is 0, only its lowest-energy candidate stays unmasked (greedy decoding).
        """
        temperatures = jnp.hstack([per_row(temperature, energies) for temperature in self.temperatures])
        is_greedy = temperatures.min(-1) < filters.MIN_TEMPERATURE
        return filters.temperature(-energies, jnp.where(is_greedy, 0, temperatures[:, 0]))
