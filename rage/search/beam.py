"""Beam search.

Each prompt has `width` running beams and a pool of its `width` best finished sequences. Each step:

1. expands the running beams by one token, and selects the best candidates;
2. moves to the pool the finished candidates that rank among the first `width`;
3. keeps the best `width` unfinished candidates as the running beams;
4. ends the search of each prompt whose running beams are not expected to enter its pool.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from rage.core.batch_ops import flatten_group_indices, group_rows, take_from_groups
from rage.core.jit import bounded_jit
from rage.core.pytree import Node, Setting, per_row, setting, static, validate_range
from rage.core.types import Append, Finish, Generation, Model, Move, StopRule, Turn
from rage.decoding.generate import build_decode_inputs, scan_decode_steps
from rage.decoding.wrappers import resolve_strategy
from rage.sampling.categorical import has_valid_logits
from rage.sampling.chain import AnyFilter
from rage.sampling.samplers import derive_step_keys
from rage.sampling.top_k import best, make_index_grid
from rage.search.scorers import as_scorer

EarlyStopping = bool | Literal["never"]

MAX_NUM_BEAMS = 4096


class Beams(NamedTuple):
    """Beam search output: the finished sequences of each prompt, by descending score.

    Attributes:
        sequences: A `Generation` with leading axes [num_prompts, num_beams]. Its `sampler_log_probs` are the token
            scores that the search summed. A slot without a sequence has length 0.
        scores: Length-normalized scores [num_prompts, num_beams], with -inf in the slots without a sequence.
    """

    sequences: Generation
    scores: Float[Array, "num_prompts num_beams"]


class BeamState(NamedTuple):
    """The state that `Beam` carries between decode steps."""

    keys: Array  # [num_prompts] PRNG keys, for a subclass whose `select` samples.
    running_scores: Float[Array, "num_prompts num_beams"]  # Sums of token scores; -inf in an inactive slot.
    finished: Beams  # The pool of finished sequences.
    has_failed: Bool[Array, " num_prompts"]  # A running beam had invalid scores, so the pool is unreliable.
    fallback_finish: Int[Array, " num_prompts"]  # The `Finish` value to report if the pool stays empty.


class BeamCandidates(NamedTuple):
    """Running beams extended by one token, in the order that `Beam.select` returned them."""

    sequences: Generation  # Leading axes [num_prompts, num_candidates].
    cumulative_scores: Float[Array, "num_prompts num_candidates"]
    parent_rows: Int[Array, "num_prompts num_candidates"]  # The batch row of the beam that each candidate extends.


class Beam(Node):
    """Beam search: keeps the `width` highest-scoring prefixes of each prompt, and returns the best finished sequences.

    A sequence's score is the sum of its token scores, divided by `length ** length_penalty`. The length counts the
    generated tokens, including EOS. A token's score is its log-probability, or its negated energy if `energy` is set.
    A subclass can override `compute_token_scores` and `select`.

    Args:
        width: Number of beams (transformers' `num_beams`), from 1 to 4096. It bounds `n`, the number of completions.
        *filters: Logits processors, applied in order to the token scores. Only `Temperature` renormalizes them. With
            an `EnergySearch`, they apply to the distribution p in its energy.
        length_penalty: Exponent of the length, in [-10, 10], a scalar or one per prompt. 0 ranks by the plain sum,
            and higher values favor longer sequences if token scores are negative.
        early_stopping: When to end the search of a prompt that has `width` finished sequences. True: immediately.
            False: when no running beam would outscore the worst of them if it ended at its current length.
            "never": when none could at any allowed length, assuming that no token score is positive.
        energy: Any token scorer: a `TokenScorer` such as the `EnergySearch` from `rage.steer`, a `Sample`, or a
            function from a `Turn` to energies [batch, vocab_size], where lower is better. None stands for -log p.
    """

    width: int = static()
    filters: tuple[AnyFilter, ...]
    length_penalty: Setting = setting(low=-10, high=10)
    early_stopping: EarlyStopping = static()
    energy: Any

    def __init__(
        self,
        width: int,
        *filters: AnyFilter,
        length_penalty: Setting = 1.0,
        early_stopping: EarlyStopping = False,
        energy: Any = None,
    ) -> None:
        """Validate and store the hyperparameters.

        `width` is the number of beams, and `filters` are logits processors. `length_penalty` and `early_stopping` are
        as in transformers. `energy` gives each token a cost to minimize; None stands for -log p.
        """
        if early_stopping not in (True, False, "never"):
            raise ValueError(f'early_stopping is {early_stopping!r}; expected True, False or "never"')
        as_scorer(energy)  # Validates the argument.
        self.assign(
            width=int(validate_range("Beam's width", width, low=1, high=MAX_NUM_BEAMS, dtype=np.int32)),
            filters=filters,
            length_penalty=length_penalty,
            early_stopping=early_stopping,
            energy=energy,
        )

    @property
    def search_width(self) -> int:
        """The number of adjacent rows whose scores are compared, which `ConstraintFilter` reads."""
        return self.width

    def rows(self, n: int) -> int:
        """Return the number of batch rows per prompt: `width`, the beam count. One search gives all `n` completions."""
        if n > self.width:
            raise ValueError(f"a beam search of width {self.width} cannot give {n} completions; expected n <= width")
        return self.width

    def start(self, keys: Array, rows: Generation) -> BeamState:
        """Return the initial search state: no finished sequences, and one running beam per prompt.

        The other beams would be identical to it, so they start at a score of -inf. `keys` [num_prompts, n] has one PRNG
        key per completion. `rows` are the empty sequences, `width` (the beam count) per prompt. They have already ended
        if the prompt is empty or has the model's maximum sequence length. If no sequence finishes, a prompt reports the
        finish reason `fallback_finish`: that of such rows, or else `FAILED`.
        """
        empty_sequences = group_rows(rows, self.width)
        empty_scores = jnp.full((len(keys), self.width), -jnp.inf, jnp.float32)
        initial_finish = empty_sequences.finish[:, 0]
        return BeamState(
            keys=keys[:, 0],  # One search gives all `n` completions, so it needs one key.
            running_scores=empty_scores.at[:, 0].set(0),
            finished=Beams(empty_sequences, empty_scores),
            has_failed=jnp.zeros(len(keys), bool),  # Set only by a step in which a running beam has invalid scores.
            fallback_finish=jnp.where(initial_finish == Finish.RUNNING, Finish.FAILED, initial_finish),
        )

    def step(self, state: BeamState, turn: Turn, append: Append) -> Move:
        """Extend the beams by one token, update the pool of finished sequences, and apply `early_stopping`.

        `state` holds the beam scores and that pool. `turn` is the step context, with the logits and the token history,
        and `append` is the callback that extends sequences. The result holds the `width` best unfinished sequences of
        each prompt, the new state, and each row's parent row, by which the KV cache is reordered.
        """
        candidates, has_failed = self._expand_beams(state, turn, append)
        is_finished = candidates.sequences.finish != Finish.RUNNING
        finished = self._update_finished(state.finished, candidates, is_finished)

        # `best` is top-k, and `take_from_groups` gathers along each prompt's candidate axis.
        running_scores, indices = best(jnp.where(is_finished, -jnp.inf, candidates.cumulative_scores), self.width)
        sequences, _, parent_rows = take_from_groups(candidates, indices)
        should_continue = self._should_continue(finished, running_scores, sequences.lengths, turn)
        running_scores = jnp.where(should_continue, running_scores, -jnp.inf)
        # A beam with a score of -inf is inactive. `UNFILLED` tells the decode loop that its row has ended.
        finish = jnp.where(jnp.isfinite(running_scores), sequences.finish, Finish.UNFILLED)

        flat_sequences = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), sequences._replace(finish=finish))
        state = state._replace(
            running_scores=running_scores, finished=finished, has_failed=state.has_failed | has_failed
        )
        return Move(flat_sequences, state, parent_rows.reshape(-1))

    def result(self, state: BeamState, rows: Generation, n: int) -> Generation:
        """Return each prompt's `n` best finished sequences, [num_prompts, n, ...], from the search state `state`.

        `rows`, the running beams, are unused.
        """
        return jax.tree.map(lambda array: array[:, :n], _finalize_beams(state).sequences)

    def compute_token_scores(self, turn: Turn) -> Float[Array, "batch vocab_size"]:
        """Compute the token scores of one step: by default the log-probabilities, after the logits processors.

        If the token scorer `self.energy` is set, its negated costs replace the log-probabilities.

        Args:
            turn: The step context, with the logits and the token history of `num_prompts * width` rows.

        Returns:
            The amount that each next token would add to its beam's sum, [batch, vocab_size]. -inf excludes a token.
        """
        return as_scorer(self.energy).score_beams(turn, self.filters)

    def select(
        self, keys: Array, cumulative_scores: Float[Array, "num_prompts num_beams*vocab_size"], count: int
    ) -> Int[Array, "num_prompts count"]:
        """Select the candidates of one step. The default is top-k selection.

        Args:
            keys: PRNG keys [num_prompts], which differ at each step.
            cumulative_scores: The cumulative score of each (beam, next token) pair, [num_prompts, width * vocab_size].
            count: Number of candidates to select for each prompt.

        Returns:
            Indices into the last axis of `cumulative_scores`, [num_prompts, count], best first.
        """
        _, indices = best(cumulative_scores, count)  # Top-k values and indices.
        return indices

    def _expand_beams(
        self, state: BeamState, turn: Turn, append: Append
    ) -> tuple[BeamCandidates, Bool[Array, " num_prompts"]]:
        """Score all one-token extensions of the running beams, and build the best ones as candidate sequences.

        `state` holds the beams' cumulative scores, and `turn` is the step context with the logits and the token
        history. `append(token_ids, scores, parent_rows)` returns the sequences in `parent_rows`, each extended by its
        token. `compute_token_scores` gives the token scores, by default log-probabilities.

        Returns:
            The candidates, and for each prompt whether a running beam had NaN scores or invalid logits (NaN, +inf, or
                all -inf).
        """
        num_prompts = len(state.running_scores)
        vocab_size = turn.logits.shape[-1]
        # `turn.log_mass` is the log of the probability mass that the constraints allow. `per_row` makes it [batch, 1].
        allowed_log_mass = per_row(turn.log_mass, turn.logits)
        is_dead_end = jnp.isneginf(allowed_log_mass)  # The constraints allow no token. This ends only that beam.
        token_scores = jnp.where(is_dead_end, allowed_log_mass, self.compute_token_scores(turn))

        is_active = turn.running & jnp.isfinite(state.running_scores).reshape(-1)
        has_invalid_scores = ~has_valid_logits(turn.logits) | jnp.isnan(token_scores).any(-1)
        has_failed = is_active & ~is_dead_end[:, 0] & has_invalid_scores
        cumulative_scores = state.running_scores.reshape(-1, 1) + token_scores
        cumulative_scores = jnp.where((is_active & ~has_failed)[:, None], cumulative_scores, -jnp.inf)
        cumulative_scores = cumulative_scores.reshape(num_prompts, -1)

        # With this many candidates, `width` are unfinished even if the best tokens of all beams are EOS tokens.
        num_candidates = self.width * min(max(2, 1 + len(turn.history.end_tokens)), vocab_size)
        # `count` is each row's number of generated tokens, so its maximum is the index of this step.
        step_counts = turn.history.count.reshape(num_prompts, self.width).max(1)
        # `select` returns the top-k indices. The PRNG keys are for a subclass that samples instead.
        indices = self.select(derive_step_keys(state.keys, step_counts), cumulative_scores, num_candidates)
        # Convert each prompt's beam indices to row indices of the batch.
        parent_rows = flatten_group_indices(indices // vocab_size, self.width)
        token_ids = indices.reshape(-1) % vocab_size
        sequences = append(token_ids, token_scores[parent_rows, token_ids], parent_rows)
        candidates = BeamCandidates(
            sequences=group_rows(sequences, num_candidates),
            cumulative_scores=jnp.take_along_axis(cumulative_scores, indices, 1),
            parent_rows=parent_rows.reshape(indices.shape),
        )
        return candidates, has_failed.reshape(num_prompts, self.width).any(1)

    def _update_finished(
        self, finished: Beams, candidates: BeamCandidates, is_finished: Bool[Array, "num_prompts num_candidates"]
    ) -> Beams:
        """Merge the finished `candidates` into the pool `finished`, and keep each prompt's `width` best sequences.

        `candidates` are one-token extensions of the beams, best first. As in transformers, only the first `width` of a
        prompt are eligible: the others are reserves that replace finished beams. The pool is ranked by
        length-normalized score.
        """
        is_eligible = is_finished & (make_index_grid(candidates.cumulative_scores) < self.width)
        scores = self._apply_length_penalty(candidates.cumulative_scores, candidates.sequences.lengths)
        newly_finished = Beams(candidates.sequences, jnp.where(is_eligible, scores, -jnp.inf))
        merged = jax.tree.map(lambda *arrays: jnp.concatenate(arrays, 1), finished, newly_finished)
        _, indices = best(merged.scores, self.width)  # Top-k values and indices.
        return take_from_groups(merged, indices)

    def _should_continue(
        self,
        finished: Beams,
        running_scores: Float[Array, "num_prompts num_beams"],
        lengths: Int[Array, "num_prompts num_beams"],
        turn: Turn,
    ) -> Bool[Array, "num_prompts 1"]:
        """Return whether a prompt's best running beam may still enter `finished`, its `width` best ended sequences.

        Beams are sorted best first. As in transformers, the search continues, depending on `early_stopping`:

        - True: until `finished` is full.
        - False: while the best running beam, normalized by its current length, outscores the worst finished sequence.
        - "never": the same, but normalized by the most favorable length up to `turn.history.limit`, the token budget.
        """
        worst_finished_score = finished.scores[:, -1:]  # -inf until the pool is full.
        if self.early_stopping not in (False, "never"):  # Also a NumPy boolean.
            return jnp.isneginf(worst_finished_score)
        best_running_score = running_scores[:, :1]
        assumed_length = lengths[:, :1]
        if self.early_stopping == "never":
            # A positive length penalty scores a negative sum highest at the maximum length.
            max_length = jnp.asarray(turn.history.limit)[:: self.width, None]
            favors_longer = per_row(self.length_penalty, best_running_score) > 0
            assumed_length = jnp.where(favors_longer, max_length, assumed_length)
        return self._apply_length_penalty(best_running_score, assumed_length) > worst_finished_score

    def _apply_length_penalty(self, cumulative_scores: Array, lengths: Array) -> Array:
        """Return `cumulative_scores / lengths ** length_penalty`, where a length of 0 counts as 1."""
        return cumulative_scores / jnp.maximum(lengths, 1.0) ** per_row(self.length_penalty, cumulative_scores)


def beam_search(
    model: Model,
    beam: Beam,
    tokens: Array,
    mask: Array,
    steps: int,
    *,
    end_tokens: Sequence[int] | None = None,
    stop: StopRule | None = None,
) -> Beams:
    """Run beam search on token arrays, and return all beams with their scores.

    Args:
        model: The causal language model.
        beam: The search hyperparameters.
        tokens: Left-padded prompt token ids, [num_prompts, prompt_length].
        mask: Same shape as `tokens`; False on padding.
        steps: Maximum number of new tokens.
        end_tokens: EOS token ids. The default is `model.end_tokens`.
        stop: An additional stopping criterion.

    Returns:
        The best continuations of each prompt, best first: `sequences` with leading axes [num_prompts, beam.width],
        and `scores` of that shape. A score is the sum of the token scores (by default log-probabilities), divided by
        `length ** beam.length_penalty`. It is -inf in a slot without a sequence.
    """
    placeholder_keys = jax.random.split(jax.random.key(0), len(tokens))  # `Beam.select` uses no randomness.
    # `beam.energy`, which gives each next token a cost, may specify another model or activation steering. Apply those
    # to `model`. The unused results are the unsteered model and options such as speculative decoding.
    model, _, strategy, _ = resolve_strategy(model, beam)
    inputs = build_decode_inputs(placeholder_keys, model, strategy, tokens, mask, steps, end_tokens, stop)
    search_state, _ = scan_decode_steps(model, inputs, strategy, placeholder_keys)
    return _finalize_beams(search_state.strategy_state)


@bounded_jit(runs_model=False)
def _finalize_beams(state: BeamState) -> Beams:
    """Return the finished sequences of the beam search `state`, with empty slots zeroed and marked `UNFILLED`.

    A slot is empty if its score is -inf, or if a beam of its prompt had invalid scores (`has_failed`). If a prompt has
    no sequence, its first slot reports the cause, the finish reason `fallback_finish`.
    """
    scores = jnp.where(state.has_failed[:, None], -jnp.inf, state.finished.scores)
    is_filled = ~jnp.isneginf(scores)

    def zero_empty_slots(array: Array) -> Array:
        """Zero `array` [num_prompts, num_beams, ...] in the beam slots that hold no finished sequence."""
        return jnp.where(jnp.expand_dims(is_filled, range(2, array.ndim)), array, 0)

    sequences = jax.tree.map(zero_empty_slots, state.finished.sequences)
    empty_slot_finish = jnp.where(make_index_grid(scores) == 0, state.fallback_finish[:, None], Finish.UNFILLED)
    finish = jnp.where(is_filled, sequences.finish, empty_slot_finish)
    return Beams(sequences._replace(finish=finish), scores)
