"""The division of a request into sequence groups and batches, and the padded sizes of their prompts and caches."""

import functools
from dataclasses import dataclass

import numpy as np

from rage.backend.buckets import bucket_length, bucket_length_coarsely
from rage.core.profile import get_profile
from rage.core.pytree import find_nodes, get_row_settings
from rage.core.types import Model, Strategy
from rage.decoding.generate import has_independent_samples
from rage.decoding.memory_estimate import create_memory_error, estimate_max_prompts
from rage.decoding.speculative import MAX_DRAFT_TOKENS, Speculative
from rage.engine.runner import can_pack_prefill
from rage.engine.scheduler import BatchLimits, Scheduler, get_max_groups_per_batch
from rage.models.memory import MemoryEstimate, estimate_memory
from rage.sampling.samplers import Sampler
from rage.text.constraints import BoundConstraints

SHORT_PROMPT_LENGTH = 32  # Up to this length, or `max_new_tokens`, each sample may keep a copy of the prompt cache.
MIN_PACKED_PROMPT_LENGTH = 64  # Of the token history alone, since a packed prefill computes no padding.
SHARED_CACHE_CAPACITIES = (128, 64)  # A cache is padded to the first of these that adds at most `MAX_PADDING_COST`.
MIN_CACHE_CAPACITY = 32
MAX_PADDING_COST = 0.1  # As a fraction of a decode step.
MAX_ROW_PADDING_COST = 1 / 32  # A prompt joins much longer ones if its padding adds at most this fraction to a step.
SORT_WINDOW_BATCHES = 8  # Prompts are sorted only within this many batches, so that results arrive steadily.


@dataclass(frozen=True, eq=False)
class BatchPlan:
    """How the completions of a `GenerationRequest`, whose attributes these are, fit into batches.

    The unit of scheduling is the sequence group: `samples_per_group` consecutive completions of one prompt, which share
    its prompt cache and leave a batch together.
    """

    model: Model
    strategy: Strategy
    prompt_lengths: np.ndarray
    num_samples: int
    max_new_tokens: int
    constraints: BoundConstraints
    speculative: Speculative | None
    num_data_shards: int
    allows_threads: bool

    def validate_memory(self) -> None:
        """Raise `ValueError` if one group of the longest prompt does not fit in memory."""
        if not self._estimate_max_groups(self.samples_per_group, self._max_prompt_length):
            raise create_memory_error(self.rows_per_group, self._max_prompt_length + self.max_new_tokens)

    @functools.cached_property
    def samples_per_group(self) -> int:
        """`num_samples`, as always for beams, or 1 if each independent sample leaves the batch when it finishes."""
        if self.num_samples == 1 or not has_independent_samples(self.strategy, self.num_samples):
            return self.num_samples
        has_short_prompts = self._max_prompt_length <= max(self.max_new_tokens, SHORT_PROMPT_LENGTH)
        is_cheap_to_copy = self._packs_prefill and has_short_prompts
        # With a hyperparameter for each completion, the samples' prefills differ.
        has_per_sample_model = any(len(setting) > len(self.prompt_lengths) for setting in get_row_settings(self.model))
        exceeds_batch_size = self.strategy.rows(self.num_samples) > get_profile().max_batch_size
        is_too_large = exceeds_batch_size or not self._estimate_max_groups(self.num_samples, self._max_prompt_length)
        return 1 if is_cheap_to_copy or has_per_sample_model or is_too_large else self.num_samples

    @functools.cached_property
    def rows_per_group(self) -> int:
        """The number of batch rows, samples or beams, of one group."""
        return self.strategy.rows(self.samples_per_group)

    @functools.cached_property
    def shares_prompts(self) -> bool:
        """Whether several rows continue each prompt: samples, beams, or the candidate tokens of a lookahead."""
        return self.rows_per_group > 1 or self._looks_ahead

    @functools.cached_property
    def cache_length(self) -> int:
        """The number of generated tokens for which `model.prefill` is asked to allocate its cache."""
        # A speculative pass may write past the last token: its drafts, their predecessor and a lookahead.
        return bucket_length_coarsely(self.max_new_tokens) + (MAX_DRAFT_TOKENS + 2 if self.speculative else 0)

    @functools.cached_property
    def memory(self) -> MemoryEstimate:
        """The model's memory estimate for the longest prompt."""
        return estimate_memory(self.model, *map(bucket_length_coarsely, (self._max_prompt_length, self.max_new_tokens)))

    @functools.cached_property
    def num_concurrent_batches(self) -> int:
        """The profile's number of concurrent batches if those fit in memory and are needed, and otherwise 1."""
        num_batches = get_profile().num_concurrent_batches if self._packs_prefill and self.allows_threads else 1
        max_groups = self._estimate_max_groups(self.samples_per_group, self._max_prompt_length, num_batches)
        num_groups = len(self.prompt_lengths) * self.num_samples // self.samples_per_group
        return num_batches if 0 < max_groups < num_groups else 1

    def create_schedulers(self) -> list[Scheduler]:
        """Divide the sequence groups among one scheduler for each concurrent batch, long prompts first."""
        lengths = self.prompt_lengths.repeat(self.num_samples // self.samples_per_group)
        num_batches = self.num_concurrent_batches
        get_limits = functools.cache(self._compute_limits)
        window_size = SORT_WINDOW_BATCHES * num_batches * get_limits(int(lengths.min())).max_groups
        padded_lengths = np.array(list(map(self._pad_prompt_length, lengths.tolist())))
        queues: list[list[tuple[int, int]]] = [[] for _ in range(num_batches)]
        for start in range(0, len(lengths), window_size):
            order = start + np.argsort(-padded_lengths[start : start + window_size], stable=True)
            # Each batch gets prompts of similar length, so that the short ones read a short cache.
            for queue, group_ids in zip(queues, np.array_split(order, num_batches), strict=True):
                queue += zip(group_ids.tolist(), lengths[group_ids].tolist(), strict=True)
        return [Scheduler(queue, get_limits, self.rows_per_group, self.num_data_shards) for queue in queues]

    def pad_cache_capacity(self, token_count: int, slot_count: int) -> int:
        """Return a capacity for `token_count` tokens a row. A larger one is compiled less often, but read in full."""
        cheap_capacity = MAX_PADDING_COST / (self._token_cost * slot_count * self.rows_per_group)
        if self._looks_ahead:  # Each step copies the cache for each candidate.
            cheap_capacity = 0
        for capacity in SHARED_CACHE_CAPACITIES:
            if capacity <= cheap_capacity or token_count > capacity:
                return bucket_length_coarsely(token_count, capacity)
        return max(bucket_length(token_count), MIN_CACHE_CAPACITY)

    def _compute_limits(self, prompt_length: int) -> BatchLimits:
        """Return the limits of a batch whose first prompt has `prompt_length` tokens."""
        padded_length = self._pad_prompt_length(prompt_length)
        max_groups = self._estimate_max_groups(self.samples_per_group, padded_length, self.num_concurrent_batches)
        # Padding may double a sequence's length, or be as long as is cheap to read.
        max_padding = max((prompt_length + self.max_new_tokens) / 2, MAX_ROW_PADDING_COST / self._token_cost)
        # `validate_memory` has checked that one group fits.
        return BatchLimits(padded_length, prompt_length - int(max_padding), max(1, max_groups) * self.num_data_shards)

    def _pad_prompt_length(self, prompt_length: int) -> int:
        if self._packs_prefill and not self.shares_prompts:
            return bucket_length_coarsely(prompt_length, MIN_PACKED_PROMPT_LENGTH)
        return bucket_length_coarsely(prompt_length)

    @functools.cached_property
    def _looks_ahead(self) -> bool:
        return any(sampler.num_lookahead_candidates > 1 for sampler in find_nodes(self.strategy, Sampler))

    @functools.cached_property
    def _packs_prefill(self) -> bool:
        return can_pack_prefill(self.model)

    @functools.cached_property
    def _token_cost(self) -> float:
        """The size of one token's cache, as a fraction of the bytes that a decode step reads anyway."""
        sequence_length = sum(map(bucket_length_coarsely, (self._max_prompt_length, self.max_new_tokens)))
        return max(self.memory.prompt_bytes + self.memory.row_bytes, 1) / sequence_length / self.memory.step_bytes

    @functools.cached_property
    def _max_prompt_length(self) -> int:
        return int(self.prompt_lengths.max())

    def _estimate_max_groups(self, samples_per_group: int, prompt_length: int, num_concurrent_batches: int = 1) -> int:
        """Return the maximum number of groups in each of the batches on one device, or 0 if none fits in memory."""

        def estimate_table_bytes(group_count: int) -> int:
            """Constraint tables are replicated, so a device also holds those of the other data shards."""
            groups_per_batch = -(-group_count // num_concurrent_batches) * self.num_data_shards
            return num_concurrent_batches * self.constraints.estimate_bytes(groups_per_batch)

        max_groups_in_memory = estimate_max_prompts(
            self.model,
            self.strategy,
            samples_per_group,
            bucket_length_coarsely(prompt_length),
            bucket_length_coarsely(self.max_new_tokens),
            self.speculative,
            estimate_table_bytes,
        )
        rows_per_group = self.strategy.rows(samples_per_group)
        return get_max_groups_per_batch(max_groups_in_memory, rows_per_group, num_concurrent_batches)
