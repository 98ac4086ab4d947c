"""Generates the text for each row of a sweep's grid."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from rage.backend.mesh import count_data_shards
from rage.constraints.specs import Constraint
from rage.core.profile import get_profile
from rage.decoding.sliding_window import sliding_log_probs
from rage.engine.api import generate_completions
from rage.engine.request import GenerationRequest
from rage.evaluation.grid import Grid, Row
from rage.evaluation.summary import Record
from rage.text.chat import Messages
from rage.text.constraints import Constraints
from rage.text.language_model import LanguageModel
from rage.text.prompt import prepare_prompt


@dataclasses.dataclass(frozen=True)
class RecordGenerator:
    """Turns rows of `grid` into records: the row's coordinates and the fields of its `Completion`, without metrics.

    `conversations` maps a rendered prompt to its messages, and `template_variables` are the chat template's
    variables. The other fields are the arguments of `complete`.
    """

    lm: LanguageModel
    grid: Grid
    max_new_tokens: int
    end_tokens: Sequence[int] | None
    stop: str | Sequence[str] | None
    constraints: list[Constraint]
    conversations: dict[str, Messages]
    template_variables: dict[str, Any]

    @property
    def max_batch_size(self) -> int:
        """The number of rows that are generated together, over all devices."""
        return get_profile().max_batch_size * count_data_shards(self.lm.mesh)

    @functools.cached_property
    def _prompt_indices(self) -> dict[str, int]:
        """The index of each rendered prompt on the sweep's prompt axis."""
        return {prompt: index for index, prompt in enumerate(self.grid.prompts)}

    def validate_requests(self) -> None:
        """Raise for an invalid prompt, constraint or strategy now, before the output directory is created.

        Requests validate on construction, so one is built for all prompts, and one for each stack of strategies.
        """
        prompts = self.grid.prompts
        longest_prompt = max(prompts, key=len)
        rows = [Row(goal, longest_prompt, setting, seed=0) for goal, setting in self.grid.strategies]
        topic_prompts = {self.grid.get_topic_prompt(row) for row in rows}
        for topic_prompt, prompt in itertools.product(topic_prompts, prompts):
            self._encode_prompt(prompt, topic_prompt)
        self._create_request(prompts, strategy=None, seed=0, constraints=self.constraints)
        row_by_stack = {self.grid.get_location(row).stack_index: row for row in rows}
        for row in row_by_stack.values():
            self._create_batch_request([row])

    def generate_records(self, rows: Sequence[Row]) -> list[Record]:
        """Generate the records of `rows`, which must belong to one stack of strategies, in a single batch."""
        # A strategy can wrap the model, as activation steering does. Compute all log-probabilities with the unmodified
        # `base_model`, so that rows are comparable.
        request = dataclasses.replace(self._create_batch_request(rows), base_model=self.lm.model)
        # A completion's log-probabilities and ranks are lazy. Generating all first lets them run in full batches.
        completions = list(generate_completions(request))
        # `row.prompt` identifies the row on resuming, so store it without any added "Topic: ..." line or messages.
        return [
            self.grid.row_to_record(row)
            | dataclasses.replace(completion, prompt=row.prompt, messages=None).to_dict()
            | {"labels": completion.labels}
            for row, completion in zip(rows, completions, strict=True)
        ]

    def regenerate_records(self, stored_records: Sequence[Record]) -> Iterator[tuple[Record, Record]]:
        """Generate the rows of `stored_records` again, one batch at a time, and yield (stored, new) pairs."""
        record_by_row = {self.grid.record_to_row(record): record for record in stored_records}
        stored_mask = ~self.grid.compute_missing_mask(stored_records)
        for rows in self.grid.iterate_batches(stored_mask, self.max_batch_size):
            for row, new_record in zip(rows, self.generate_records(rows), strict=True):
                yield record_by_row[row], new_record

    def encode_record_prompt(self, record: Record) -> list[int]:
        """Return the prompt token ids from which the text `record` was generated, including any "Topic: ..." line."""
        topic_prompt = self.grid.get_topic_prompt(self.grid.record_to_row(record))
        return self._encode_prompt(self.get_prompt(record), topic_prompt)

    def compute_unhinted_log_probs(self, records: Sequence[Record]) -> list[Any]:
        """Return the token log-probabilities of each generated text in `records`, given its prompt alone.

        Some methods add a hint to the prompt, a "Topic: ..." line, which would lower the perplexity. Their texts are
        scored again without it. The others keep their stored `log_probs`.
        """
        log_probs = [record["log_probs"] for record in records]
        hinted_records = {
            index: record
            for index, record in enumerate(records)
            if self.grid.get_topic_prompt(self.grid.record_to_row(record))
        }
        prompts = [self._encode_prompt(self.get_prompt(record)) for record in hinted_records.values()]
        rescored = self.score_tokens(list(hinted_records.values()), prompts)
        for index, text_log_probs in zip(hinted_records, rescored, strict=True):
            log_probs[index] = text_log_probs
        return log_probs

    def score_tokens(self, records: Sequence[Record], prompts: Sequence[list[int]]) -> list[Any]:
        """Return the log-probabilities of each record's generated tokens after its token ids in `prompts`."""
        model = self.lm.model
        sequences = [prompt + record["tokens"] for prompt, record in zip(prompts, records, strict=True)]
        prompt_lengths = list(map(len, prompts))
        log_probs = sliding_log_probs(model, sequences, model.context, prompt_lengths=prompt_lengths)
        return [values[length - 1 :] for values, length in zip(log_probs, prompt_lengths, strict=True)]

    def get_prompt(self, record: Record) -> str:
        """Return the grid's object for the prompt of `record`, since JSON loses the type `ChatText`."""
        return self.grid.prompts[self._prompt_indices[record["prompt"]]]

    def _create_batch_request(self, rows: Sequence[Row]) -> GenerationRequest:
        """Create the request for `rows`, each with its strategy, seed and constraints."""
        # The seed does not depend on the setting (common random numbers), which reduces the variance of the
        # differences between settings. Nor does it depend on the other rows of the grid.
        seeds = [zlib.crc32(f"{row.goal or ''}\0{row.prompt}".encode(), row.seed) for row in rows]
        prompts = [row.prompt for row in rows]
        prompt_indices = [self._prompt_indices[prompt] for prompt in prompts]
        constraints = [constraint.select_prompts(prompt_indices) for constraint in self.constraints]
        return self._create_request(prompts, self.grid.get_batch_strategy(rows), seeds, constraints)

    def _create_request(
        self, prompts: Sequence[str], strategy: Any, seed: int | list[int], constraints: Constraints
    ) -> GenerationRequest:
        """Create a generation request for `prompts`, with the sweep's length limit and stop conditions.

        A prompt that a chat template rendered is replaced by its original messages from `self.conversations`.
        """
        has_conversations = any(prompt in self.conversations for prompt in prompts)
        return GenerationRequest.create(
            self.lm,
            [self.conversations.get(prompt, prompt) for prompt in prompts],
            strategy,
            self.max_new_tokens,
            seed=seed,
            stop=self.stop,
            end_tokens=self.end_tokens,
            chat_template_kwargs=self.template_variables if has_conversations else None,
            constraints=constraints,
        )

    def _encode_prompt(self, prompt: str, topic_prompt: str = "") -> list[int]:
        """Return the token ids of `prompt`, with `topic_prompt` inserted as during generation."""
        messages = self.conversations.get(prompt)
        if messages is None:
            return prepare_prompt(self.lm, prompt, hint=topic_prompt).tokens
        return prepare_prompt(self.lm, messages, hint=topic_prompt, chat_template_kwargs=self.template_variables).tokens
