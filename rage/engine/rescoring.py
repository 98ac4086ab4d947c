"""Scoring completions under the unsteered model, when their scores are first read."""

import functools
import threading
from typing import Any, NamedTuple

import jax
import numpy as np

from rage.core.pytree import map_row_settings
from rage.core.types import Model
from rage.decoding.sliding_window import score_in_windows


class _QueuedCompletion(NamedTuple):
    """A completion that has not been scored.

    Attributes:
        completion_index: Its index in the call.
        prompt_tokens: The token ids of its prompt.
        new_tokens: Its generated token ids.
        scores: An empty dictionary, which receives the lists "log_probs", "ranks" and "top_log_probs".
    """

    completion_index: int
    prompt_tokens: list[int]
    new_tokens: list[int]
    scores: dict[str, list[Any]]


class DeferredScorer:
    """Queues the completions of one call, and scores all queued ones in batches when any score is read.

    Args:
        model: The unsteered model.
        completion_count: The number of completions in the call, for selecting `model`'s per-row hyperparameters.
        top_k: The number of most probable tokens to report at each position.
    """

    def __init__(self, model: Model, completion_count: int, top_k: int = 0) -> None:
        self.top_k = top_k
        self._model = model
        self._completion_count = completion_count
        self._queue: list[_QueuedCompletion] = []
        self._lock = threading.Lock()

    def submit(self, index: int, prompt_tokens: list[int], new_tokens: list[int], names: list[str]) -> dict[str, Any]:
        """Queue completion `index`, and return the fields `names` of its `Completion`.

        Each is a function without arguments that returns one value per token of `new_tokens`, and scores the queue if
        necessary. With several JAX processes, they are computed immediately and returned as lists.
        """
        if not (names and new_tokens):
            return {name: [] for name in names}
        scores: dict[str, list[Any]] = {}
        with self._lock:
            self._queue.append(_QueuedCompletion(index, prompt_tokens, list(new_tokens), scores))
        if jax.process_count() > 1:  # Scoring is a collective operation, and only some hosts may read the scores.
            return {name: self._get_scores(scores, name) for name in names}
        return {name: functools.partial(self._get_scores, scores, name) for name in names}

    def _get_scores(self, scores: dict[str, list[Any]], name: str) -> list[Any]:
        """Return `scores[name]` of one completion, after scoring the queue if that completion is still in it.

        `scores` is empty until `_score_queue` fills it in place.
        """
        with self._lock:
            if name not in scores:
                self._score_queue()
        return scores[name]

    def _score_queue(self) -> None:
        """Score all queued completions under the unsteered model, fill their `scores`, and empty the queue.

        Each `scores` dictionary receives the log-probability, the rank and the alternatives of every generated token.
        """
        indices, prompts, continuations, destinations = zip(*self._queue, strict=True)
        # Even without steering, the model may have hyperparameters (settings) with a batch axis. Their `values` has 1
        # element, one per prompt or one per completion, so completion `i` uses `i * len(values) // completion_count`.
        model = map_row_settings(
            lambda values: values[np.array(indices) * len(values) // self._completion_count], self._model
        )
        sequences = [prompt + continuation for prompt, continuation in zip(prompts, continuations, strict=True)]
        # One window covers each entire sequence; 2 is the minimum window size.
        window = max(2, *map(len, sequences))
        results = score_in_windows(model, sequences, window, prompt_lengths=list(map(len, prompts)), top_k=self.top_k)
        for result, continuation, scores in zip(results, continuations, destinations, strict=True):
            log_probs, ranks, top_tokens, top_values = (array[-len(continuation) :].tolist() for array in result)
            top_log_probs = [dict(zip(*pair, strict=True)) for pair in zip(top_tokens, top_values, strict=True)]
            scores.update(log_probs=log_probs, ranks=ranks, top_log_probs=top_log_probs)
        self._queue.clear()
