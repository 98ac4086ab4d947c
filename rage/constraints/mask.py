"""The logits processor that enforces token tables on the device, inside the jitted decode loop."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from rage.constraints.automaton import DEAD_STATE
from rage.constraints.tables import TokenTable
from rage.constraints.word_guide import (
    WordGuide,
    compute_budgets,
    compute_potentials,
    compute_search_log_budgets,
    measure_rate_ratios,
)
from rage.core.pytree import Setting, per_row, setting
from rage.core.stateful import Stateful
from rage.core.types import History, Logits, Step, Turn
from rage.models.lookahead import unpack_goal_words, weigh_pending_words
from rage.sampling.chain import Filter

MIN_CAPACITY = 2**20  # Entries of `ConstraintFilter.data`. Typical patterns fit, so they share one compilation.
UNREACHABLE = 2**15 - 1  # The distance of a state from which no accepting state can be reached.
COST_RESOLUTION = 1 / 32  # Nats per unit of a quantized cost.
# The sections of a packed table, in order. See `_pack_table`.
TOKEN_CLASSES, STATE_METADATA, TRANSITIONS, FORCED_TOKENS = range(4)


def count_entries(table: TokenTable) -> int:
    """Return the number of int32 entries of the token-level DFA `table` once it is packed for the device.

    There is one class per token and, for each state and an added dead state, one transition per token class, one
    metadata entry and one forced token (the draft for speculative decoding).
    """
    num_states, num_classes = table.transitions.shape
    return len(table.token_classes) + (num_states + 1) * (num_classes + 2)


def estimate_filter_bytes(entry_count: int) -> int:
    """Return the peak memory, in bytes, of a `ConstraintFilter` whose DFA tables total `entry_count` int32 entries.

    The filter concatenates the tables into one array, padded to `_compute_capacity` entries to limit recompilation,
    which exists on both host and device. The tables also exist twice: as built, and flattened for the concatenation.
    """
    return 4 * (2 * _compute_capacity(entry_count) + 2 * entry_count) if entry_count else 0


def _compute_capacity(entry_count: int) -> int:
    """Round `entry_count` up to `MIN_CAPACITY` times a power of 4, so that few array sizes are compiled."""
    capacity = MIN_CAPACITY
    while capacity < entry_count:
        capacity *= 4
    return capacity


def _pack_table(table: TokenTable) -> list[np.ndarray]:
    """Flatten the token-level DFA `table` to four arrays, with the dead (rejecting) state added as the last state.

    - Token classes: each token's column in the transitions. Tokens with equal transitions share a class.
    - State metadata: the minimum token count to acceptance in the high 16 bits, and the cost in the low 16 bits, so
      that one gather reads both. The cost is the quantized surprisal of the likeliest path under a unigram token model.
    - Transitions: the next state for each state and class, in row-major order.
    - Forced tokens: a speculative draft for each state that allows only one next byte; -1 for any other state.
    """
    distances = np.append(table.min_tokens_to_accept, np.inf).clip(0, UNREACHABLE).astype(np.int32)
    costs = np.append(table.costs / COST_RESOLUTION, np.inf).clip(0, 0xFFFF).astype(np.int32)
    transitions = np.pad(table.transitions, ((0, 1), (0, 0)), constant_values=DEAD_STATE)
    transitions = transitions.ravel() % len(distances)  # Maps DEAD_STATE, which is -1, to the last state.
    return [table.token_classes, distances << 16 | costs, transitions, np.append(table.forced_tokens, -1)]


class AutomatonState(NamedTuple):
    """The state of each row. All fields but `states` serve the `guide`, and the size-1 axes broadcast against tokens.

    Attributes:
        states: The DFA state, [batch, 1].
        potentials: The sum of the biases of the row's tokens so far, [batch, 1].
        log_budgets: The log of the number of trials that each missing token is assumed to have, [batch, 1].
        rate_totals: The sums of `measure_rate_ratios` over the steps so far, [batch, 2].
        queries: The lookahead predictor's query at this step, [batch, query_size], or None without a predictor.
        score_offsets: A term of all of this step's lookahead scores, [batch, 1].
        scores: The lookahead score of the last token, which is part of `potentials`, [batch, 1].
    """

    states: Array
    potentials: Array
    log_budgets: Array
    rate_totals: Array
    queries: Array | None
    score_offsets: Array
    scores: Array


class ConstraintFilter(Filter, Stateful):
    """Masks each token after which the automaton cannot reach an accepting state within the remaining token budget.

    With a `guide`, it also applies potential-based shaping. A token's potential estimates the log-probability that the
    text is accepted in time after it, and its logit is biased by the change in potential. The biases of a complete
    text sum to 0, so the scores of beams and particles are unchanged.

    Attributes:
        data: The concatenated sections of all tables.
        layout: For each row, the offsets of its table's four sections, then the number of its token classes.
        guide: The required words, if there are any.
    """

    data: Int[Array, " capacity"]
    layout: Setting = setting(low=0, dtype=np.int32, ndim=1)
    guide: WordGuide | None = None

    @classmethod
    def from_tables(cls, tables: Sequence[TokenTable], guide: WordGuide | None = None) -> "ConstraintFilter":
        """Build a filter from token-level DFAs: one per prompt, or one for all. A repeated table is stored once."""
        sections: list[np.ndarray] = []
        layouts = {}
        entry_count = 0
        for table_id, table in {id(table): table for table in tables}.items():
            table_sections = _pack_table(table)
            *offsets, entry_count = np.cumsum([entry_count, *map(len, table_sections)]).tolist()
            sections += table_sections
            layouts[table_id] = (*offsets, table.transitions.shape[1])
        data = np.zeros(_compute_capacity(entry_count), np.int32)
        np.concatenate(sections, out=data[:entry_count], casting="unsafe")
        return cls(data, [layouts[id(table)] for table in tables], guide)  # type: ignore[arg-type]

    def init(self, turn: Turn) -> AutomatonState:
        """Return the DFA's start state, 0, for each row."""
        zeros = jnp.zeros((len(turn.logits), 1))
        queries = None
        lookahead = self.guide and self.guide.lookahead
        # Another model than the one that the filter was built for has other hidden states.
        if lookahead and np.shape(turn.latent) == (len(zeros), len(lookahead.latent_mean)):
            queries = zeros.repeat(lookahead.token_table.shape[1], 1)
        return AutomatonState(zeros.astype(jnp.int32), zeros, zeros, zeros.repeat(2, 1), queries, zeros, zeros)

    def update_estimates(self, step: Step, history: History, search_width: int) -> "ConstraintFilter":
        """Return this filter with the estimates that follow from the model's output `step`, before it is applied.

        A sampler cannot revise a token, so its potentials favor early words. A search of `search_width` > 0 rows
        compares rows by their potentials, so it needs those unbiased: it corrects the unigram model by the model's own
        probabilities, and carries the lookahead scores over to later steps.
        """
        if self.guide is None:
            return self
        state = self.state
        distances, costs = self.get_distances_and_costs(state.states)
        log_probs = jax.nn.log_softmax(step.logits.astype(jnp.float32))
        next_distances, next_costs = self.get_distances_and_costs(self._list_next_states(log_probs))
        is_progress = next_distances < distances
        if search_width:
            cost_reductions = jnp.where(is_progress, costs - next_costs, 0)
            rate_totals = state.rate_totals + measure_rate_ratios(log_probs, cost_reductions, distances, search_width)
            state = state._replace(
                rate_totals=rate_totals, log_budgets=compute_search_log_budgets(history, rate_totals)
            )
        else:
            initial_distances, _ = self.get_distances_and_costs(jnp.zeros_like(state.states))
            fractions = (distances.clip(min=1) / initial_distances.clip(min=1)).clip(max=1)
            state = state._replace(log_budgets=self.guide.compute_sampling_log_budgets(history, fractions))
        if self.guide.lookahead and state.queries is not None:
            words = unpack_goal_words(self.guide.word_token_ids, log_probs)
            # A word is pending if generating it would reduce the distance to an accepting state.
            is_pending = self.get_distances_and_costs(self.advance_words(words))[0] < distances
            weights = weigh_pending_words(log_probs, words, is_pending)
            budgets = per_row(self.guide.word_budget, costs)[:, 0]
            queries = self.guide.lookahead.compute_queries(step.latent, words, weights, budgets)
            queries *= per_row(self.guide.strength, queries)
            # The offset preserves the total probability of the tokens that do not advance the DFA.
            other_log_probs = jax.nn.log_softmax(jnp.where(is_progress, -jnp.inf, log_probs))
            scores = self.guide.lookahead.score_vocabulary(queries)
            offsets = -jnp.nan_to_num(jax.nn.logsumexp(other_log_probs + scores, -1, keepdims=True))
            if search_width:
                offsets += per_row(self.guide.decay, scores) * state.scores
            state = state._replace(queries=queries, score_offsets=offsets)
        return self.replace(state=state)

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Return `logits` plus each token's change in potential, which is -inf if the DFA can no longer accept.

        End-of-sequence tokens are allowed only in an accepting state.
        """
        potentials, _ = self._compute_potentials(self._list_next_states(logits), None, history)
        distances, _ = self.get_distances_and_costs(self.state.states)
        potentials = potentials.at[:, np.array(history.end_tokens, int)].set(jnp.where(distances == 0, 0, -jnp.inf))
        return logits + (potentials - self.state.potentials)

    def update(self, turn: Turn, tokens: Array, log_probs: Array) -> AutomatonState:
        """Return each row's state after its selected token. A potential of -inf is stored as 0, to avoid NaN."""
        states = self._apply_transitions(self.state.states, self._get_token_classes(tokens[:, None]))
        potentials, scores = self._compute_potentials(states, tokens[:, None], turn.history)
        return self.state._replace(states=states, potentials=jnp.nan_to_num(potentials, neginf=0), scores=scores)

    def get_forced_tokens(self, count: int) -> Int[Array, "batch count"]:
        """Return up to `count` tokens of the only text that each row's DFA allows next, right-padded with -1.

        They serve as drafts for speculative decoding. `self.state` is unchanged.
        """

        def take_forced_token(states: Array, _: None) -> tuple[Array, Array]:
            """Return the DFA `states` [batch, 1] after their forced tokens, and those tokens [batch]; -1 if none."""
            tokens = self._gather_from_table(FORCED_TOKENS, states)
            return self.advance_states(states, tokens), tokens[:, 0]

        _, forced_tokens = lax.scan(take_forced_token, self.state.states, length=count)
        return forced_tokens.T

    def advance_states(self, states: Int[Array, "batch k"], tokens: Int[Array, "batch k"]) -> Int[Array, "batch k"]:
        """Return the DFA state after each token, for `k` independent pairs per row. A token of -1 keeps its state."""
        return jnp.where(tokens < 0, states, self._apply_transitions(states, self._get_token_classes(tokens)))

    def advance_words(self, words: Int[Array, "batch num_words word_length"]) -> Int[Array, "batch num_words"]:
        """Return the DFA state that each of `words`, right-padded with -1, leads to from its row's current state."""
        states = jnp.broadcast_to(self.state.states, words.shape[:2])
        return lax.fori_loop(0, words.shape[-1], lambda i, states: self.advance_states(states, words[..., i]), states)

    def get_distances_and_costs(self, states: Array) -> tuple[Array, Array]:
        """Return the distance and the cost to acceptance of DFA `states` [batch, k], for any `k` states per row.

        - Distance: the minimum number of tokens that lead to an accepting state, or `UNREACHABLE`.
        - Cost: the negative log-probability, in nats, of the likeliest such path under a Zipf unigram model of tokens.
          It is 0 for all live states unless an `Including` constraint requires words.

        They are packed in the high and low 16 bits of one entry.
        """
        metadata = self._gather_from_table(STATE_METADATA, states)
        return metadata >> 16, COST_RESOLUTION * (metadata & 0xFFFF)

    def _get_token_classes(self, tokens: Int[Array, "batch k"]) -> Int[Array, "batch k"]:
        """Return the equivalence class of `tokens` in each row's DFA. Tokens of one class have equal transitions."""
        return self._gather_from_table(TOKEN_CLASSES, tokens)

    def _apply_transitions(self, states: Array, token_classes: Int[Array, "batch k"]) -> Int[Array, "batch k"]:
        """Return the next DFA states, `transitions[states, token_classes]`, from each row's flattened table.

        A token class is a set of tokens with equal transitions. `states` is [batch, 1] or [batch, k], for `k`
        candidates. The last column of `self.layout` is the table's class count.
        """
        num_classes = per_row(self.layout, token_classes, ndim=1)[:, -1:]
        return self._gather_from_table(TRANSITIONS, states * num_classes + token_classes)

    def _list_next_states(self, logits: Logits) -> Int[Array, "batch vocab_size"]:
        """Return the DFA state after each token. `logits` only gives the shape."""
        offsets = per_row(self.layout, logits, ndim=1)[:, TOKEN_CLASSES]
        token_classes = jax.vmap(lambda offset: lax.dynamic_slice_in_dim(self.data, offset, logits.shape[-1]))(offsets)
        return self._apply_transitions(self.state.states, token_classes)

    def _compute_potentials(
        self, next_states: Int[Array, "batch k"], tokens: Int[Array, "batch k"] | None, history: History
    ) -> tuple[Float[Array, "batch k"], Float[Array, "batch k"]]:
        """Return the potentials of `tokens` (by default all), which lead to `next_states`, and their lookahead scores.

        A potential is -inf if more tokens are missing than remain.
        """
        distances, costs = self.get_distances_and_costs(next_states)
        # The clip keeps `distances > budgets` true for a state with no path to acceptance, whatever the limit.
        budgets = compute_budgets(history).clip(max=UNREACHABLE - 1)
        potentials = scores = jnp.zeros(next_states.shape)
        if self.guide and self.guide.lookahead and self.state.queries is not None:
            lookahead, queries = self.guide.lookahead, self.state.queries
            scores = lookahead.score_vocabulary(queries) if tokens is None else lookahead.score_tokens(queries, tokens)
            # A score predicts later progress, so a token that advances the DFA has none, and a complete text has none.
            has_score = (distances >= self.get_distances_and_costs(self.state.states)[0]) & (distances > 0)
            scores = jnp.where(has_score, scores + self.state.score_offsets, 0)
        if self.guide:
            potentials = compute_potentials(distances, costs, self.state.log_budgets) + scores
        return jnp.where(distances > budgets, -jnp.inf, potentials), scores

    def _gather_from_table(self, section: int, indices: Int[Array, "batch k"]) -> Int[Array, "batch k"]:
        """Gather `k` entries per row at `indices` from one section, such as `TRANSITIONS`, of the row's DFA table.

        `self.data` is the flat concatenation of all tables, and `self.layout` has each row's section offsets in it.
        """
        offsets = per_row(self.layout, indices, ndim=1)[:, section, None]
        return jnp.take(self.data, offsets + indices, mode="clip")
