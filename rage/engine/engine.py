"""The host loop of continuous batching: run a few decode steps, return what has finished, and admit what waits."""

import collections
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from rage.backend.concurrency import interleave_concurrently
from rage.backend.mesh import to_host
from rage.core.profile import get_profile
from rage.core.types import Generation
from rage.engine.batch import Batch, Snapshot
from rage.engine.request import GenerationRequest
from rage.engine.reward_batch import RewardBatch
from rage.engine.scheduler import EMPTY_SLOT, Scheduler
from rage.engine.speculative_batch import SpeculativeBatch

MIN_STEPS_TO_SHRINK = 5  # Shrinking a batch copies its cache, which amortizes only over this many steps.


class RequestOutput(NamedTuple):
    """The state of one completion at a host sync.

    Attributes:
        completion_index: The index of the completion in its request.
        generation: Its tokens and scores, as NumPy arrays without a batch axis. `finish` is RUNNING if it is partial.
        step_infos: The strategy's `info` for its row at each step; empty unless requested.
    """

    completion_index: int
    generation: Generation
    step_infos: list[Any]


def run_request(
    request: GenerationRequest, streaming: bool = False, collect_infos: bool = False
) -> Iterator[list[RequestOutput]]:
    """Decode all sequence groups of `request`, and yield the newly finished completions at each host sync.

    Args:
        request: The validated prompts and options.
        streaming: Whether to sync after each step and also yield the running completions. It is ignored for a search,
            whose tokens are not final until it finishes.
        collect_infos: Whether to sync after each step and record a sampler's diagnostics, such as candidate tokens.
    """

    def run_scheduler(scheduler: Scheduler) -> Iterator[list[RequestOutput]]:
        while scheduler.waiting:
            yield from _run_batch(request, scheduler, streaming, collect_infos)

    return interleave_concurrently(list(map(run_scheduler, request.plan.create_schedulers())))


def _run_batch(
    request: GenerationRequest, scheduler: Scheduler, streaming: bool, collect_infos: bool
) -> Iterator[list[RequestOutput]]:
    """Start a batch with the next groups of `scheduler`, and run it until it is empty and can admit no other."""
    # Speculation generates the same tokens as plain steps, but reports no diagnostics.
    batch_class: type[Batch] = SpeculativeBatch if request.speculative and not collect_infos else Batch
    if request.reward_search:
        batch_class = RewardBatch
    batch = batch_class(request, scheduler.start_batch(), scheduler.limits.prompt_length)
    accepts_groups = batch.accepts_groups
    streaming = streaming and batch.state.step_output.parent_offsets is None and request.strategy.rows(1) == 1
    steps_per_sync = 1 if streaming or collect_infos else get_profile().steps_per_sync
    # Dispatching the next steps before each sync keeps the device busy, as concurrent batches do. A grammar and
    # speculation wait for the device within each step, so for them it would only delay the results.
    runs_ahead = batch_class is Batch and not batch.matchers and request.plan.num_concurrent_batches == 1
    runs_ahead &= not streaming or get_profile().runs_ahead_in_streams
    step_infos = collections.defaultdict[int, list[Any]](list)
    while True:
        snapshot = batch.take_snapshot(collect_infos)
        if runs_ahead:
            batch.run_steps(steps_per_sync)
        snapshot = Snapshot(snapshot.group_ids, *to_host(snapshot[1:]))
        yield list(_read_outputs(request, snapshot, streaming, step_infos))

        scheduler.release_slots(snapshot.group_ids[~snapshot.is_running])
        if accepts_groups and batch.admit_groups(scheduler.admit_groups()):
            continue  # The first tokens of the new groups may already finish them.
        if not scheduler.has_running_groups:
            return
        is_draining = not (accepts_groups and scheduler.can_admit())
        if is_draining and batch.num_remaining_steps >= MIN_STEPS_TO_SHRINK:
            source_slots = scheduler.shrink_batch()
            if source_slots is not None:
                batch.take_slots(source_slots, scheduler.group_ids)
        if not runs_ahead:
            batch.run_steps(steps_per_sync)


def _read_outputs(
    request: GenerationRequest, snapshot: Snapshot, streaming: bool, step_infos: dict[int, list[Any]]
) -> Iterator[RequestOutput]:
    """Yield the finished completions of a `snapshot` on the host, or all if `streaming`. Update `step_infos` by it."""
    has_group = snapshot.group_ids != EMPTY_SLOT
    is_ready = has_group & (streaming | ~snapshot.is_running)
    for slot in np.flatnonzero(is_ready if snapshot.info is None else has_group):
        for sample_index in range(request.plan.samples_per_group):
            completion_index = int(snapshot.group_ids[slot]) * request.plan.samples_per_group + sample_index
            generation = Generation(*(array[slot, sample_index] for array in snapshot.completions))
            infos = step_infos[completion_index]
            if snapshot.info is not None and len(infos) < generation.lengths:
                row = slot * request.plan.samples_per_group + sample_index
                infos.append(jax.tree.map(operator.itemgetter(row), snapshot.info))
            if not snapshot.is_running[slot]:
                del step_infos[completion_index]
            if is_ready[slot]:
                yield RequestOutput(completion_index, generation, infos)
