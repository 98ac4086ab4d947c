"""Speculative decoding in the engine, with an adaptive draft length in each round."""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from rage.backend.mesh import count_data_shards, to_host
from rage.constraints.grammar_matcher import compute_forced_drafts
from rage.core.batch_ops import rewind_cache
from rage.core.types import Finish, Step
from rage.decoding.drafts import MAX_PENDING_TOKENS, SOURCE_CONSTRAINT, DraftModelState, Drafts, propose_without_model
from rage.decoding.inputs import DecodeInputs
from rage.decoding.speculative import MAX_DRAFT_TOKENS, VerifyState, verify_drafts
from rage.decoding.step import DecodeState, StepOutput
from rage.engine.batch import Batch
from rage.engine.draft_length import AcceptanceTracker, DraftPlan
from rage.engine.request import GenerationRequest
from rage.engine.runner import ModelRunner
from rage.models.memory import estimate_memory

DRAFT_SYNC_CHUNK_SIZE = 16  # Tokens per pass, to update the cache of a draft model that was skipped for some rounds.


class SpeculativeBatch(Batch):
    """A batch that advances by rounds of speculative decoding.

    Attributes:
        tracker: The acceptance statistics, from which each round's draft length is selected.
        draft_model: The draft model, or None to draft only by n-gram lookup and from the constraints.
        draft_cost: The latency of a draft model step, relative to a target model step.
    """

    def __init__(
        self, request: GenerationRequest, group_ids: np.ndarray, prompt_length: int, parent: Self | None = None
    ) -> None:
        assert request.speculative
        self.tracker = AcceptanceTracker(request.speculative.guesses or MAX_DRAFT_TOKENS)
        self.draft_model = request.speculative.draft
        super().__init__(request, group_ids, prompt_length, parent)
        rewind_cache(self.state.cache, num_tokens=0)  # Raises for a cache that is not rewindable.

    @property
    def num_remaining_steps(self) -> int:
        return max(super().num_remaining_steps, 1)  # Rows advance unequally, so the shortest may need more.

    def run_steps(self, max_steps: int) -> None:
        """Run one speculative round, or up to `max_steps` plain steps if those have a higher throughput.

        On either path, the drafts are then compared with the generated tokens, to update the acceptance rates.
        """
        sequences = self.state.step_output.search_state.sequences
        lengths, finish = to_host((sequences.lengths, sequences.finish))
        is_running = finish == Finish.RUNNING
        self.generated_lengths = lengths.reshape(len(self.group_ids), -1).max(1)
        self._reserve_capacity(max(MAX_DRAFT_TOKENS + 1, DRAFT_SYNC_CHUNK_SIZE))
        drafts, plan = self._propose_drafts(is_running, lengths)
        if plan.num_draft_tokens:
            decode_fn = functools.partial(self._run_decode_step, self.step_model)
            self.state = verify_drafts(
                self.state, drafts, plan.query_length, decode_fn, self._select_verified_tokens, _run_while_loop
            )
        else:
            super().run_steps(max_steps)
        self._record_acceptance(drafts, lengths)

    def _create_runners(self) -> list[ModelRunner]:
        return [ModelRunner(self.mesh, self.request.plan.shares_prompts) for _ in ("target", "draft")]

    def _prefill_draft_model(self, inputs: DecodeInputs, target_step: Step) -> DraftModelState | None:
        """Prefill the draft model, unless there is none or it gives no speedup even at batch size 1."""
        if not self.draft_model:
            return None
        self.draft_cost = estimate_memory(self.draft_model, 1, 1).step_bytes / self.request.plan.memory.step_bytes
        if not self.tracker.plan_model_drafts(1, self.draft_cost).num_draft_tokens:
            return None
        _, draft_cache = self._prefill(self.runners[1], self.draft_model, inputs)
        return DraftModelState.from_prefill(draft_cache, target_step)

    def _select_verified_tokens(self, decode_state: DecodeState, verify_state: VerifyState) -> StepOutput:
        return self._select_tokens(decode_state, verify_state.step_output, verify_state.is_active)

    def _propose_drafts(self, is_running: np.ndarray, lengths: np.ndarray) -> tuple[Drafts, DraftPlan]:
        """Return n-gram and constraint drafts, or the draft model's if their expected throughput is higher.

        `is_running` and `lengths` [batch] are each row's status and number of generated tokens. The plan gives the
        number of drafts to verify. If the draft model runs, `state.draft_state` is updated.
        """
        step_output, _, draft_state = self.state
        search_state = step_output.search_state
        max_draft_tokens = self.tracker.max_draft_tokens
        forced_tokens = None
        if self.matchers:
            forced_tokens = compute_forced_drafts(
                self.matchers, to_host(step_output.tokens), is_running, max_draft_tokens
            )
        drafts = propose_without_model(self.inputs, self.strategy, search_state, max_draft_tokens, forced_tokens)

        # A round generates its accepted drafts plus one token, so longer drafts exceed the limits of all rows.
        remaining_tokens = self.token_budgets.repeat(self.request.plan.rows_per_group) - lengths
        max_usable_drafts = int(remaining_tokens[is_running].max()) - 1
        sources = to_host(drafts.sources)[is_running]
        rows_per_shard = len(is_running) // count_data_shards(self.mesh)
        plan = self.tracker.plan_drafts(sources[:, :max_usable_drafts], rows_per_shard)
        # The draft model is not constrained by a grammar, so tokens that the grammar forces take precedence.
        if not self.draft_model or not draft_state or (self.matchers and SOURCE_CONSTRAINT in sources):
            return drafts, plan
        model_plan = self.tracker.plan_model_drafts(rows_per_shard, self.draft_cost, max_usable_drafts)
        if not model_plan.num_draft_tokens or model_plan.throughput <= plan.throughput:
            return drafts, plan

        decode_fn = functools.partial(self._run_decode_step, self.draft_model)
        # `propose_drafts` accepts a cache that lacks at most `MAX_PENDING_TOKENS` tokens. After rounds without the
        # draft model, process the missing tokens in chunks, except for the last one, whose logits it needs.
        while (lengths - to_host(draft_state.cache_lengths)).max() > MAX_PENDING_TOKENS:
            _, draft_state = draft_state.extend_cache(
                decode_fn, search_state.sequences, DRAFT_SYNC_CHUNK_SIZE, num_excluded=1
            )
        drafts, draft_state = draft_state.propose_drafts(
            decode_fn, self.inputs, self.strategy, search_state, model_plan.num_draft_tokens
        )
        self.state = self.state._replace(draft_state=draft_state)
        return drafts, model_plan

    def _record_acceptance(self, drafts: Drafts, previous_lengths: np.ndarray) -> None:
        """Update the acceptance counts by comparing `drafts` with the tokens generated after `previous_lengths`.

        A draft token counts as verified if a token was generated at its position and all earlier drafts matched, and
        as accepted if it also matches. This works even if the round decoded without the drafts.
        """
        sequences = self.state.step_output.search_state.sequences
        (draft_tokens, sources), tokens, lengths = to_host((drafts, sequences.tokens, sequences.lengths))
        positions = previous_lengths[:, None] + np.arange(draft_tokens.shape[1])
        is_match = np.take_along_axis(tokens, positions.clip(max=tokens.shape[1] - 1), 1) == draft_tokens
        earlier_mismatch_counts = np.cumsum(~is_match, 1) - ~is_match
        is_verified = (earlier_mismatch_counts == 0) & (positions < lengths[:, None])
        self.tracker.update_counts(sources, is_verified, is_match)


def _run_while_loop[T](condition: Callable[[T], Any], body: Callable[[T], T], state: T) -> T:
    """Run the equivalent of `lax.while_loop` on the host, so that `body` can advance a grammar."""
    while to_host(condition(state)):
        state = body(state)
    return state
