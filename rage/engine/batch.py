"""The device state of the sequence groups that are decoded together, with one slot for each."""

import inspect
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import cachetools
import jax
import numpy as np
from jax import Array

from rage.backend.mesh import put_row_groups, replicate_arrays, shard_batch, take_row_groups, to_host
from rage.backend.staging import compile_in_stages
from rage.constraints.grammar_matcher import advance_matchers, compute_bitmasks
from rage.core.jit import bounded_jit
from rage.core.profile import get_profile
from rage.core.types import Cache, Finish, Generation, Model, Rewindable, Step, Strategy
from rage.decoding.generate import finalize_generation
from rage.decoding.inputs import DecodeInputs
from rage.decoding.speculative import LoopState
from rage.decoding.step import DecodeState, SearchState, StepOutput, init_search_state, repeat_prefill, select_tokens
from rage.engine.narrow_weights import narrow_weights
from rage.engine.request import GenerationRequest
from rage.engine.runner import ModelRunner, run_staged_decode_step
from rage.engine.scheduler import EMPTY_SLOT
from rage.models.decoder_cache import resize_cache, track_ancestry

CACHE_HEADROOM = 32  # A cache is allocated or grown for this many more tokens per row.

_init_search_state = compile_in_stages(init_search_state)
_select_tokens = compile_in_stages(select_tokens)


class Snapshot(NamedTuple):
    """The results of a batch so far, on the device. The batch may continue while the host waits for them.

    Attributes:
        group_ids: The running group in each slot, or `EMPTY_SLOT`.
        is_running: Whether each slot has an unfinished row, [num_slots].
        completions: The strategy's result, with arrays [num_slots, samples_per_group, ...].
        info: The strategy's diagnostics of the last step, with arrays [batch, ...], if they were requested.
    """

    group_ids: np.ndarray
    is_running: Array
    completions: Generation
    info: Any


class Batch:
    """Sequence groups that are decoded together. The constructor prefills them and selects their first tokens.

    Between method calls, each row has selected a token on which the model has not yet run.

    Args:
        request: The request that the groups belong to.
        group_ids: The group in each slot, or `EMPTY_SLOT`. The scheduler owns this array, and updates it in place.
        prompt_length: The padded length of the prompts.
        parent: The batch that will admit these groups, whose runners have its last prompts cached.

    Attributes:
        state: The last token selection and the caches. Each array has the slots in order on axis 0.
        capacity: The number of tokens per row that the resizable caches hold.
        reserved_lengths: For each slot, the number of those that its prompt takes.
        generated_lengths: For each slot, the number of tokens that its rows have generated or been run for. It may lag
            by one speculative round, which `CACHE_HEADROOM` must therefore cover.
        matchers: The host-side grammar state of each row; empty without a grammar.
    """

    state: LoopState

    def __init__(
        self, request: GenerationRequest, group_ids: np.ndarray, prompt_length: int, parent: Self | None = None
    ) -> None:
        self.request = request
        self.mesh = request.lm.mesh
        self.prompt_length = prompt_length
        self.runners: list[ModelRunner] = parent.runners if parent else self._create_runners()
        self.matchers = request.create_matchers(group_ids)
        self.generated_lengths = np.ones(len(group_ids), np.int32)
        self.reserved_lengths = np.zeros_like(self.generated_lengths)
        model, inputs = self._bind_groups(group_ids)
        step, cache = self._prefill(self.runners[0], model, inputs)
        keys = shard_batch(request.get_keys(group_ids), self.mesh)
        self._reads_cache = _reads_cache(self.model, self.inputs, self.strategy, keys, step, cache)
        search_state = _init_search_state(
            self.model, self.inputs, self.strategy, keys, step, cache if self._reads_cache else None
        )
        step_output = self._select_tokens(DecodeState(search_state, step, cache), previous_output=None)
        if step_output.parent_offsets is not None:
            cache = track_ancestry(cache)
        self.state = LoopState(step_output, cache, self._prefill_draft_model(inputs, step))
        self._resize_caches(self._plan_capacity(self.reserved_lengths))

    @property
    def accepts_groups(self) -> bool:
        """Whether rows may be at different steps. A cache without `rewound` may keep one position for all of them."""
        nodes = jax.tree.leaves(self.state.cache, is_leaf=lambda node: isinstance(node, Rewindable))
        return all(isinstance(node, Rewindable) for node in nodes)

    @property
    def num_remaining_steps(self) -> int:
        """The number of steps after which all running groups have reached their token limits."""
        return int((self.token_budgets - self.generated_lengths)[self.group_ids != EMPTY_SLOT].max(initial=0))

    def run_steps(self, max_steps: int) -> None:
        """Dispatch `max_steps` decode steps, or fewer if all token limits are reached, without waiting for them."""
        num_steps = min(max_steps, self.num_remaining_steps)
        self._reserve_capacity(num_steps)
        for _ in range(num_steps):
            step_output, cache, draft_state = self.state
            step, cache = self._run_decode_step(self.step_model, step_output.tokens, cache, step_output.parent_offsets)
            next_output = self._select_tokens(DecodeState(step_output.search_state, step, cache), step_output)
            self.state = LoopState(next_output, cache, draft_state)
            self.generated_lengths += 1

    def take_snapshot(self, include_info: bool) -> Snapshot:
        """Dispatch the computation of the results so far."""
        step_output = self.state.step_output
        batch_shape = np.empty((len(self.group_ids), self.request.plan.samples_per_group, 0), bool)
        results = _summarize_slots(self.strategy, step_output.search_state, batch_shape)
        return Snapshot(self.group_ids.copy(), *results, step_output.info if include_info else None)

    def admit_groups(self, admissions: Iterator[tuple[np.ndarray, np.ndarray]]) -> bool:
        """Prefill each pair of group ids and slots from `Scheduler.admit_groups`. Return whether there was any."""
        has_admitted = False
        for group_ids, slots in admissions:
            self._insert_batch(type(self)(self.request, group_ids, self.prompt_length, self), slots)
            has_admitted = True
        if has_admitted:
            self._bind_groups(self.group_ids)
        return has_admitted

    def take_slots(self, source_slots: np.ndarray, group_ids: np.ndarray) -> None:
        """Copy the batch, so that slot `i` holds what slot `source_slots[i]` held: the group `group_ids[i]`."""
        self.state = take_row_groups(self.state, source_slots, len(self.group_ids), self.mesh)
        if self.matchers:
            self.matchers = [matcher for slot in source_slots for matcher in self.matchers[self._get_rows(slot)]]
        self.generated_lengths = self.generated_lengths[source_slots]
        self.reserved_lengths = self.reserved_lengths[source_slots]
        self._bind_groups(group_ids)

    def _run_decode_step(
        self, model: Model, tokens: Array, cache: Cache, parent_offsets: Array | None = None
    ) -> tuple[Step, Cache]:
        # Concurrent batches share their step counts, so thread timing would determine the first fused step of each.
        fuse = self.request.plan.num_concurrent_batches == 1
        return run_staged_decode_step(model, tokens, parent_offsets, cache, fuse=fuse)

    def _create_runners(self) -> list[ModelRunner]:
        return [ModelRunner(self.mesh, self.request.plan.shares_prompts)]

    def _prefill(self, runner: ModelRunner, model: Model, inputs: DecodeInputs) -> tuple[Step, Cache]:
        """Prefill the prompts of `inputs`, update `reserved_lengths`, and repeat the result for each row of a slot."""
        tokens, mask = np.asarray(inputs.prompt_tokens), np.asarray(inputs.prompt_mask)
        step, cache, lengths = runner.prefill(model, tokens, mask, self.request.plan.cache_length, self._plan_capacity)
        self.reserved_lengths = np.maximum(self.reserved_lengths, lengths)
        return repeat_prefill(model, len(tokens), self.request.plan.rows_per_group, step, cache)

    def _prefill_draft_model(self, inputs: DecodeInputs, target_step: Step) -> Any:
        """Return the initial `LoopState.draft_state`."""
        return None

    def _insert_batch(self, batch: Self, padded_slots: np.ndarray) -> None:
        """Write the groups of `batch` into the slots `padded_slots`, in place."""
        is_group = batch.group_ids != EMPTY_SLOT
        slots = padded_slots[is_group]
        for name in ("token_budgets", "generated_lengths", "reserved_lengths"):
            getattr(self, name)[slots] = getattr(batch, name)[is_group]
        if self.matchers:
            for source_slot, slot in enumerate(slots):
                self.matchers[self._get_rows(slot)] = batch.matchers[self._get_rows(source_slot)]
        self._resize_caches(max(self._plan_capacity(self.reserved_lengths), batch.capacity))
        step_output = put_row_groups(self.state.step_output, batch.state.step_output, padded_slots, self.mesh)
        caches = put_row_groups(self.state[1:], batch.state[1:], padded_slots, self.mesh, donate=True)
        self.state = LoopState(step_output, *caches)

    def _bind_groups(self, group_ids: np.ndarray) -> tuple[Model, DecodeInputs]:
        """Set the model, inputs and strategy for `group_ids` on the device. Return the first two on the host."""
        self.group_ids = group_ids
        self.token_budgets = self.request.get_token_budgets(group_ids)
        model, inputs, strategy = self.request.build_batch_inputs(group_ids, self.prompt_length)
        self.model, self.inputs, self.strategy = replicate_arrays((model, inputs, strategy), self.mesh)
        is_small = len(group_ids) * self.request.plan.rows_per_group <= get_profile().max_narrow_batch_size
        self.step_model = narrow_weights(self.model) if is_small else self.model
        return model, inputs

    def _plan_capacity(self, reserved_lengths: np.ndarray, num_steps: int = 0) -> int:
        """Return a bucketed capacity for `num_steps` more steps, and at least `CACHE_HEADROOM`."""
        required_capacity = self._count_cached_tokens(reserved_lengths, max(num_steps, CACHE_HEADROOM))
        return self.request.plan.pad_cache_capacity(required_capacity, len(self.group_ids))

    def _count_cached_tokens(self, reserved_lengths: np.ndarray, num_steps: int) -> int:
        """Return the most tokens that a running row has cached after `num_steps` steps, with one of lookahead."""
        lengths = reserved_lengths + np.minimum(self.generated_lengths + num_steps, self.token_budgets)
        return int(lengths[self.group_ids != EMPTY_SLOT].max(initial=0))

    def _reserve_capacity(self, num_steps: int) -> None:
        if self._count_cached_tokens(self.reserved_lengths, num_steps) > self.capacity:
            self._resize_caches(self._plan_capacity(self.reserved_lengths, num_steps))

    def _resize_caches(self, capacity: int) -> None:
        self.capacity = capacity
        self.state = LoopState(self.state.step_output, *resize_cache(self.state[1:], capacity))

    def _select_tokens(
        self, decode_state: DecodeState, previous_output: StepOutput | None, active_mask: Any = True
    ) -> StepOutput:
        """Select each row's next token. `matchers` first advance by `previous_output` where `active_mask` is true."""
        inputs = self.inputs
        if self.matchers:  # This host computation overlaps with the forward pass on the device.
            finish, active_mask = to_host((decode_state.search_state.sequences.finish, active_mask))
            is_active = (finish == Finish.RUNNING) & active_mask
            if previous_output:
                tokens, offsets = to_host((previous_output.tokens, previous_output.parent_offsets))
                parents = None if offsets is None else offsets + np.arange(len(offsets))
                self.matchers = advance_matchers(self.matchers, tokens, parents, is_active)
            inputs = inputs.replace(token_bitmask=shard_batch(compute_bitmasks(self.matchers, is_active), self.mesh))
        if not self._reads_cache:  # Without the cache, selection is not compiled again when its capacity changes.
            decode_state = decode_state._replace(cache=None)
        return _select_tokens(self.model, inputs, self.strategy, decode_state)

    def _get_rows(self, slot: int) -> slice:
        return slice(slot * self.request.plan.rows_per_group, (slot + 1) * self.request.plan.rows_per_group)


@compile_in_stages
@bounded_jit(runs_model=False)
def _summarize_slots(strategy: Strategy, search_state: SearchState, template: Array) -> tuple[Array, Generation]:
    """Return whether each slot is running, and its completions. `template` is [num_slots, samples_per_group, 0]."""
    is_running = (search_state.sequences.finish == Finish.RUNNING).reshape(len(template), -1).any(1)
    return is_running, finalize_generation(strategy, search_state, template.shape[:2])


@cachetools.cached(
    cachetools.LRUCache(256),
    lambda model, _, strategy, *arrays: jax.tree.structure((model, strategy)),
    threading.Lock(),
)
def _reads_cache(model: Model, inputs: DecodeInputs, strategy: Strategy, keys: Any, step: Step, cache: Cache) -> bool:
    """Return whether `strategy` passes `cache` to any operation, as a lookahead does."""

    def select_first_tokens(cache: Cache, *arguments: Any) -> StepOutput:
        model, inputs, strategy, keys, step = arguments
        # The jitted forms would be single operations that take all arguments.
        search_state = inspect.unwrap(init_search_state)(model, inputs, strategy, keys, step, cache)
        return inspect.unwrap(select_tokens)(model, inputs, strategy, DecodeState(search_state, step, cache))

    jaxpr = jax.make_jaxpr(select_first_tokens)(cache, model, inputs, strategy, keys, step)
    cache_ids = set(map(id, jaxpr.invars[: len(jax.tree.leaves(cache))]))
    return not cache_ids or any(id(operand) in cache_ids for equation in jaxpr.eqns for operand in equation.invars)
