"""`RewardSearch` in the engine. When all candidates of a completion have ended a step, they are scored and forked."""

from typing import Any, Self

import jax
import numpy as np
from jax import Array

from rage.backend.mesh import shard_batch, to_host
from rage.core.batch_ops import rewind_cache, select_rows, take_rows
from rage.core.jit import bounded_jit
from rage.core.types import Finish
from rage.decoding.inputs import MAX_NEW_TOKENS
from rage.decoding.step import DecodeState, StepOutput
from rage.engine.batch import Batch, Snapshot
from rage.engine.request import GenerationRequest
from rage.engine.scheduler import EMPTY_SLOT
from rage.search.reward import RewardSearch, Selector
from rage.text.detokenizer import Detokenizer
from rage.text.prompt import Prompt

FORK_STREAM_ID = 2**31  # Folded into a row's key after each step. It exceeds any token count, which is folded in too.


class Population:
    """The host state of the candidates of one completion.

    Attributes:
        rows: The batch rows of the candidates.
        token_ids: The generated tokens of each candidate.
        finish: The `Finish` value of each candidate.
        step_starts: The token count of each candidate when it was last scored.
        is_finished: Whether the search has ended, with its result in all rows.
    """

    rows: slice
    token_ids: list[tuple[int, ...]]
    finish: np.ndarray

    def __init__(self, request: GenerationRequest, search: RewardSearch, prompt: Prompt, key: np.ndarray) -> None:
        self.search = search
        self.prompt = prompt
        self.detokenizer = Detokenizer(request.lm.tokenizer, request.stop_strings, prompt.strips_leading_space)
        self.selector = Selector(search, np.random.default_rng(key))
        self.step_starts = np.zeros(search.num_candidates, int)
        self.is_finished = False

    def read_rows(self, rows: slice, tokens: np.ndarray, lengths: np.ndarray, finish: np.ndarray) -> None:
        """Update the candidates from `rows` of the batch's sequences."""
        self.rows = rows
        self.token_ids = [tuple(row[:length].tolist()) for row, length in zip(tokens[rows], lengths[rows], strict=True)]
        self.finish = finish[rows]

    def count_step_tokens(self) -> np.ndarray:
        """Return for each candidate how many tokens it may generate before its step can end: 0 if it has ended."""
        step_size = self.search.step_size
        steps = [token_ids[start:] for token_ids, start in zip(self.token_ids, self.step_starts, strict=True)]
        if isinstance(step_size, str):
            token_bytes = self.detokenizer.tokenizer.spellings
            counts = [int(step_size.encode() not in b"".join(token_bytes[token] for token in step)) for step in steps]
        else:
            counts = [(step_size or MAX_NEW_TOKENS) - len(step) for step in steps]
        return np.where(self.finish == Finish.RUNNING, counts, 0)

    def decode_unscored_texts(self) -> dict[int, str]:
        """Return by index the text of each candidate that has grown since it was last scored, and has not failed."""
        return {
            index: "".join(self.detokenizer.get_text_deltas(token_ids[:-1] if finish == Finish.EOS else token_ids))
            for index, (token_ids, finish) in enumerate(zip(self.token_ids, self.finish.tolist(), strict=True))
            if len(token_ids) > self.step_starts[index] and finish != Finish.FAILED
        }

    def select_parents(self, new_rewards: dict[int, float]) -> np.ndarray:
        """Record the rewards of `decode_unscored_texts`, start a new step, and return each candidate's parent."""
        self.selector.rewards[list(new_rewards)] = list(new_rewards.values())
        self.selector.rewards[self.finish == Finish.FAILED] = np.nan
        parents = self.selector.select_parents(self.finish == Finish.RUNNING, self.token_ids)
        self.token_ids = [self.token_ids[parent] for parent in parents]
        self.finish = self.finish[parents]
        self.step_starts = np.array(list(map(len, self.token_ids)))
        self.is_finished = not (self.finish == Finish.RUNNING).any()
        return parents


class RewardBatch(Batch):
    """A batch whose completions are searches. Each advances independently, so new groups can be admitted.

    Attributes:
        populations: The state of each search in the batch, by completion index.
        is_paused: For each row, whether it has reached a delimiter and waits for the other candidates.
        steps_to_sync: The number of decode steps after which a candidate may end its step.
    """

    is_paused: np.ndarray
    steps_to_sync: int

    def __init__(
        self, request: GenerationRequest, group_ids: np.ndarray, prompt_length: int, parent: Self | None = None
    ) -> None:
        assert request.reward_search
        self.search = request.reward_search
        self.populations: dict[int, Population] = {}
        super().__init__(request, group_ids, prompt_length, parent)
        if isinstance(self.search.step_size, str):
            try:
                rewind_cache(self.state.cache, num_tokens=0)
            except ValueError:
                raise ValueError(
                    f"step_size is {self.search.step_size!r}, but a row cannot wait at a delimiter, because the "
                    "model's cache cannot be rewound; expected a number of tokens"
                ) from None

    @property
    def num_remaining_steps(self) -> int:
        return max(super().num_remaining_steps, 1)  # Rows advance unequally, so the shortest may need more.

    def take_snapshot(self, include_info: bool) -> Snapshot:
        """Advance each search whose candidates have all ended their step, and return the results so far."""
        self._read_populations()
        running = [population for population in self.populations.values() if not population.is_finished]
        if ready := [population for population in running if not population.count_step_tokens().any()]:
            self._fork_rows(ready, self._compute_rewards(ready))
        self.is_paused = np.zeros(len(self.state.step_output.tokens), bool)
        self.steps_to_sync = MAX_NEW_TOKENS
        for population in running:
            token_counts = population.count_step_tokens()
            self.is_paused[population.rows] = (population.finish == Finish.RUNNING) & (token_counts == 0)
            self.steps_to_sync = int(token_counts[token_counts > 0].min(initial=self.steps_to_sync))
        return super().take_snapshot(include_info)

    def take_slots(self, source_slots: np.ndarray, group_ids: np.ndarray) -> None:
        self.is_paused = self.is_paused.reshape(len(self.group_ids), -1)[source_slots].ravel()
        super().take_slots(source_slots, group_ids)

    def run_steps(self, max_steps: int) -> None:
        """Run up to `max_steps` decode steps. A paused row reads its last token again, which is then cropped."""
        super().run_steps(min(max_steps, self.steps_to_sync))
        if self.is_paused.any():
            counts = shard_batch(self.is_paused.astype(np.int32), self.mesh)
            self.state = self.state._replace(cache=rewind_cache(self.state.cache, counts))

    def _select_tokens(
        self, decode_state: DecodeState, previous_output: StepOutput | None, active_mask: Any = True
    ) -> StepOutput:
        if previous_output is None or not self.is_paused.any():
            return super()._select_tokens(decode_state, previous_output)
        is_active = shard_batch(~self.is_paused, self.mesh)
        step_output = super()._select_tokens(decode_state, previous_output, is_active)
        return _select_rows(is_active, step_output, previous_output)

    def _read_populations(self) -> None:
        """Update `populations` and `generated_lengths` from the device, for the groups that are in the slots."""
        request, count = self.request, self.search.num_candidates
        sequences = self.state.step_output.search_state.sequences
        tokens, lengths, finish = to_host((sequences.tokens, sequences.lengths, sequences.finish))
        self.generated_lengths = lengths.reshape(len(self.group_ids), -1).max(1)
        completion_indices, keys = request.get_completion_indices(self.group_ids), request.get_keys(self.group_ids)
        previous, self.populations = self.populations, {}
        for position, (slot, sample_index) in enumerate(np.ndindex(completion_indices.shape)):
            if self.group_ids[slot] == EMPTY_SLOT:
                continue
            index = int(completion_indices[slot, sample_index])
            prompt = request.get_completion_prompt(index)
            population = previous.get(index) or Population(request, self.search, prompt, keys[slot, sample_index])
            population.read_rows(slice(position * count, (position + 1) * count), tokens, lengths, finish)
            self.populations[index] = population

    def _compute_rewards(self, populations: list[Population]) -> list[dict[int, float]]:
        """Score the new texts of all `populations` in one call, and return each one's rewards by candidate index."""
        texts = [population.decode_unscored_texts() for population in populations]
        prompts = [population.prompt.text for population, group in zip(populations, texts, strict=True) for _ in group]
        flat_texts = [text for group in texts for text in group.values()]
        rewards = iter(self.search.compute_rewards(prompts, flat_texts) if flat_texts else ())
        return [{index: next(rewards) for index in group} for group in texts]

    def _fork_rows(self, populations: list[Population], rewards: list[dict[int, float]]) -> None:
        """Make each row of `populations` continue the candidate that its search selects, with a copy of its cache."""
        parents = np.arange(len(self.state.step_output.tokens), dtype=np.int32)
        starts_step = np.zeros(len(parents), bool)
        for population, new_rewards in zip(populations, rewards, strict=True):
            parents[population.rows] = population.rows.start + population.select_parents(new_rewards)
            starts_step[population.rows] = True
        step_output = _fork_step_output(self.state.step_output, *shard_batch((parents, starts_step), self.mesh))
        self.state = self.state._replace(step_output=step_output)
        if not all(population.is_finished for population in populations):
            self.state = self.state._replace(cache=take_rows(self.state.cache, parents))
            if self.matchers:
                self.matchers = [self.matchers[parent].clone() for parent in parents]


_select_rows = bounded_jit(runs_model=False)(select_rows)


@bounded_jit(runs_model=False)
def _fork_step_output(step_output: StepOutput, parents: Array, starts_step: Array) -> StepOutput:
    """Gather the rows `parents`, but keep each row's own PRNG key, which is renewed where `starts_step` is true.

    A row that forks a shorter candidate would otherwise reuse the random numbers of its earlier tokens.
    """
    keys = step_output.search_state.strategy_state
    new_keys = jax.vmap(lambda key: jax.random.fold_in(key, np.uint32(FORK_STREAM_ID)))(keys)
    step_output = take_rows(step_output, parents)
    search_state = step_output.search_state._replace(strategy_state=select_rows(starts_step, new_keys, keys))
    return step_output._replace(search_state=search_state)
