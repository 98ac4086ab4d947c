"""The scheduler: it keeps the waiting sequence groups, and assigns them to the slots of a batch as those free."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rage.backend.buckets import bucket_batch_size
from rage.core.profile import get_profile

EMPTY_SLOT = -1  # The group id of a slot without a running group.
ADMISSIONS_PER_BATCH = 8  # Groups enter this fraction of the slots at a time, so that their prefill is efficient.
MAX_LATENCY_AFTER_SHRINK = 0.85  # A batch shrinks if that reduces the latency of a step to this fraction.


class BatchLimits(NamedTuple):
    """Which sequence groups may share a batch.

    Attributes:
        prompt_length: The padded prompt length, which no prompt may exceed.
        min_prompt_length: Shorter prompts would waste too much on padding.
        max_groups: The maximum number of slots.
    """

    prompt_length: int
    min_prompt_length: int
    max_groups: int


class Scheduler:
    """Decides which sequence groups run in one batch after another. It holds no device array.

    A slot is the batch rows of one group. Groups start in the order of `waiting`.

    Args:
        waiting: The id and the prompt length of each group.
        get_limits: Maps the length of a batch's first prompt to the limits of that batch.
        rows_per_group: The number of rows in a slot.
        num_data_shards: The number of data-parallel replicas, which divides the number of slots.

    Attributes:
        group_ids: The running group in each slot of the current batch, or `EMPTY_SLOT`.
        limits: The limits of the current batch.
    """

    group_ids: np.ndarray
    limits: BatchLimits

    def __init__(
        self,
        waiting: Iterable[tuple[int, int]],
        get_limits: Callable[[int], BatchLimits],
        rows_per_group: int,
        num_data_shards: int = 1,
    ) -> None:
        self.waiting = collections.deque(waiting)
        self._get_limits = get_limits
        self._rows_per_group = rows_per_group
        self._num_data_shards = num_data_shards

    @property
    def has_running_groups(self) -> bool:
        return bool((self.group_ids != EMPTY_SLOT).any())

    def start_batch(self) -> np.ndarray:
        """Fill the slots of a new batch with waiting groups, and return `group_ids`."""
        _, first_prompt_length = self.waiting[0]
        self.limits = self._get_limits(first_prompt_length)
        group_ids = self._pop_groups(self.limits.max_groups)
        self.group_ids = _pad_group_ids(group_ids, self._count_slots(len(group_ids)))
        return self.group_ids

    def release_slots(self, finished_ids: np.ndarray) -> None:
        """Free the slots of the groups `finished_ids`."""
        self.group_ids[np.isin(self.group_ids, finished_ids)] = EMPTY_SLOT

    def admit_groups(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Move waiting groups into free slots, and yield their ids and slots, a fixed number at a time.

        The last ids may be padded with `EMPTY_SLOT`, for which the slot is out of range.
        """
        admission_size = self._count_slots(max(1, len(self.group_ids) // ADMISSIONS_PER_BATCH))
        while True:
            free_slots = np.flatnonzero(self.group_ids == EMPTY_SLOT)[:admission_size]
            has_too_few_slots = len(free_slots) < min(admission_size, len(self.waiting))
            if has_too_few_slots or not (group_ids := self._pop_groups(len(free_slots))):
                return
            slots = free_slots[: len(group_ids)]
            self.group_ids[slots] = group_ids
            padded_slots = np.pad(slots, (0, admission_size - len(slots)), constant_values=len(self.group_ids))
            yield _pad_group_ids(group_ids, admission_size), padded_slots.astype(np.int32)

    def shrink_batch(self) -> np.ndarray | None:
        """Drop free slots if that reaches `MAX_LATENCY_AFTER_SHRINK`. Return each new slot's old index, or None."""
        is_free = self.group_ids == EMPTY_SLOT
        slot_count = self._count_slots(int((~is_free).sum()))
        rows_per_slot = self._rows_per_group / self._num_data_shards
        latency, new_latency = (
            get_profile().estimate_step_latency(count * rows_per_slot) for count in (len(is_free), slot_count)
        )
        if new_latency > MAX_LATENCY_AFTER_SHRINK * latency:
            return None
        source_slots = np.argsort(is_free, stable=True)[:slot_count].astype(np.int32)
        self.group_ids = self.group_ids[source_slots]
        return source_slots

    def can_admit(self) -> bool:
        """Return whether the next waiting group may enter the current batch."""
        return bool(self.waiting) and self.limits.min_prompt_length <= self.waiting[0][1] <= self.limits.prompt_length

    def _pop_groups(self, max_count: int) -> list[int]:
        group_ids: list[int] = []
        while len(group_ids) < max_count and self.can_admit():
            group_ids.append(self.waiting.popleft()[0])
        return group_ids

    def _count_slots(self, group_count: int) -> int:
        return pad_group_count(group_count, self._rows_per_group, self._num_data_shards)


def get_max_groups_per_batch(max_groups_in_memory: int, rows_per_group: int, num_concurrent_batches: int) -> int:
    """Return the maximum number of sequence groups per batch on one device, or 0 if none fits in memory.

    Each of the `num_concurrent_batches` batches gets an equal share of the memory and of the maximum batch size. The
    result stays within both shares after padding to a batch size bucket.
    """
    memory_limit = max_groups_in_memory // num_concurrent_batches
    batch_size_limit = max(1, get_profile().max_batch_size // num_concurrent_batches // rows_per_group)
    limit = min(memory_limit, batch_size_limit)
    for group_count in range(limit, 0, -1):
        if pad_group_count(group_count, rows_per_group) <= limit:
            return group_count
    return min(limit, 1)


def pad_group_count(group_count: int, rows_per_group: int, num_data_shards: int = 1) -> int:
    """Round `group_count` up so that each data shard has the same number of groups, whose rows fill a batch bucket.

    Buckets limit the number of compiled batch sizes. A shard with a single group is not padded.
    """
    groups_per_shard = -(-group_count // num_data_shards)
    if groups_per_shard == 1:
        return num_data_shards
    return num_data_shards * (bucket_batch_size(groups_per_shard * rows_per_group) // rows_per_group)


def _pad_group_ids(group_ids: list[int], slot_count: int) -> np.ndarray:
    return np.pad(group_ids, (0, slot_count - len(group_ids)), constant_values=EMPTY_SLOT)
