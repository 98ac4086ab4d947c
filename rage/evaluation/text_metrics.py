"""Computes the standard and user-defined metrics of each generated text."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rage.evaluation.classifier import Classifier
from rage.evaluation.judges import Judge
from rage.evaluation.likelihood import text_log_probs
from rage.evaluation.metrics import distinct_n, loops, opens_on_goal, remove_goal_words, repeated_stems
from rage.evaluation.summary import RESERVED_KEYS, Record
from rage.text.language_model import LanguageModel

Metric = Callable[[Sequence[Record]], ArrayLike]
"""A user-defined metric: a function from records to one number per record, NaN where the metric is undefined."""


class RecordScorer(NamedTuple):
    """Adds metrics to the records of a sweep.

    Attributes:
        judge: The similarity scorer for affinity, or None if the sweep has no goals.
        reference_lm: The model under which the texts are tokenized again and scored for perplexity, if any.
        metrics: The user-defined metrics by column name.
        compute_log_probs: Returns each record's token log-probabilities. It is used if `reference_lm` is None.
    """

    judge: Judge | None
    reference_lm: LanguageModel | None
    metrics: dict[str, Metric]
    compute_log_probs: Callable[[Sequence[Record]], Sequence[Any]]

    def score_records(self, records: Sequence[Record]) -> list[Record]:
        """Return copies of `records` with all metrics added. A user-defined metric that is not finite becomes None.

        A record is the dict of one generated text. `self.judge` scores its similarity to its goal (target topic).
        Perplexity is under `self.reference_lm` or, if that is None, under the model that generated the text.
        """
        texts, prompts, goals = ([record[key] for record in records] for key in ("text", "prompt", "goal"))
        if self.reference_lm is None:
            log_probs = self.compute_log_probs(records)
        else:
            log_probs = text_log_probs(self.reference_lm, texts, prompts, as_written=True)
        standard_metrics = compute_standard_metrics(texts, log_probs, goals, self.judge)
        scored_records = [record | metrics for record, metrics in zip(records, standard_metrics, strict=True)]
        for name, metric in self.metrics.items():
            values = np.asarray(metric(scored_records), float)
            if values.shape != (len(records),):
                raise ValueError(
                    f"metrics[{name!r}] returned the shape {values.shape}; expected ({len(records)},), one per text"
                )
            for record, value in zip(scored_records, values.tolist(), strict=True):
                record[name] = value if np.isfinite(value) else None
        return scored_records


def compute_standard_metrics(
    texts: Sequence[str], log_probs: Sequence[Any], goals: Sequence[Any], judge: Judge | None
) -> list[Record]:
    """Return a dict of built-in metrics for each text.

    - "surprisal" and "worst_token": the sum and the maximum of the tokens' negative log-probabilities.
    - "distinct_2": the fraction of word bigrams that are distinct.
    - "repeated_stems": the fraction of content words whose stem has occurred before.
    - "loops": whether a substring repeats back to back.
    - "affinity" and "bare_affinity": the similarity of the text to its goal, before and after the goal's words are
      removed from the text.
    - "opens_on_goal": whether the text starts with a word of its goal.

    Args:
        texts: The generated texts.
        log_probs: For each text, its token log-probabilities under the reference model.
        goals: For each text, its goal (a target topic phrase), or None to omit the last three metrics.
        judge: A function from texts and goals to similarities. If None, those three metrics are always omitted.
    """
    records = []
    for text, token_log_probs in zip(texts, log_probs, strict=True):
        record: Record = {
            "surprisal": -float(np.sum(token_log_probs)),
            "scored_tokens": len(token_log_probs),
            "distinct_2": distinct_n(text),
            "repeated_stems": repeated_stems(text),
            "loops": loops(text),
        }
        if len(token_log_probs):
            record["worst_token"] = -float(np.min(token_log_probs))
        records.append(record)

    indices_with_goal = [index for index, goal in enumerate(goals) if goal is not None]
    if indices_with_goal and judge is not None:
        # The judge scores each text twice in one call: unchanged, then without the goal's words.
        judge_texts: list[str] = []
        judge_goals: list[str] = []
        for index in indices_with_goal:
            judge_texts += texts[index], remove_goal_words(texts[index], goals[index])
            judge_goals += goals[index], goals[index]
        affinities = np.reshape(judge(judge_texts, judge_goals), (-1, 2)).astype(float).tolist()
        for index, (affinity, bare_affinity) in zip(indices_with_goal, affinities, strict=True):
            records[index] |= {
                "affinity": affinity,
                "bare_affinity": bare_affinity,
                "opens_on_goal": opens_on_goal(texts[index], goals[index]),
            }
    return records


def resolve_metrics(metrics: Mapping[str, str | Metric] | None) -> dict[str, Metric]:
    """Validate the column names in `metrics`, and load a `Classifier` for each value that is a model name.

    The suffixes _low and _high are reserved for the bounds of confidence intervals.
    """
    metrics = metrics or {}
    for name in metrics:
        if not isinstance(name, str) or name in RESERVED_KEYS or name.endswith(("_low", "_high")):
            raise ValueError(
                f"a metric cannot be named {name!r}; expected a string that is not a built-in column and does not end "
                "in _low or _high"
            )
    return {name: metric if callable(metric) else Classifier(metric) for name, metric in metrics.items()}
