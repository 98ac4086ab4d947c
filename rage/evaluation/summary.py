"""Aggregates per-text metrics into one summary row per setting, with bootstrap confidence intervals."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from rage.evaluation.metrics import compute_bootstrap_means, compute_interval

Record = dict[str, Any]  # One text with its setting and metrics, or one row of a summary.
type SweepSetting = tuple[Any, ...]  # A method's name, then its hyperparameters.
type CellKey = tuple[Any, Any]  # (goal, prompt)

# The record keys of a setting, for the default grid and for user-defined methods.
STEER_COLUMNS = "search", "gamma", "temperature"
METHOD_COLUMNS = "method", "strength"
GOAL_METRICS = "affinity", "bare_affinity", "opens_on_goal"
STANDARD_METRICS = *GOAL_METRICS, "perplexity", "worst_token", "distinct_2", "repeated_stems", "loops", "in_top_8"
RESERVED_KEYS = {
    *STANDARD_METRICS, *STEER_COLUMNS, *METHOD_COLUMNS, "seed", "goal", "prompt", "text", "tokens",
    "labels", "log_probs", "ranks", "sampler_log_probs", "finish_reason", "messages", "surprisal", "scored_tokens",
    "texts", "median_rank", "looping", "affinity_judge", "against",
}  # fmt: skip
# A setting beyond either threshold is flagged as `looping`.
MAX_LOOP_FRACTION = 0.1
MIN_DISTINCT_2 = 0.85


class MetricAccumulator:
    """Accumulates the metrics of one setting's records. Each metric is a ratio of a sum to a count.

    Attributes:
        metric_names: The standard metrics, then the user-defined ones.
        cells: For each (goal, prompt), the sum and the count of each metric: [num_metrics, 2].
        rank_counts: The number of generated tokens of each rank.
    """

    def __init__(self, user_metric_names: Sequence[str] = ()) -> None:
        self.metric_names = *STANDARD_METRICS, *user_metric_names
        self.cells: dict[CellKey, np.ndarray] = {}
        self.rank_counts = collections.Counter[int]()
        self.num_texts = 0

    def add_record(self, record: Record) -> None:
        """Add the metrics of one text. "perplexity" and "in_top_8" count its tokens; the others count it once."""
        ranks = record.get("ranks", [])
        terms = {name: (record[name], 1) for name in self.metric_names if record.get(name) is not None}
        # `scored_tokens` counts the tokens in `surprisal`. It can differ from `len(ranks)`, since the perplexity model
        # may have another tokenizer, and texts from other tools have no ranks.
        terms["perplexity"] = record["surprisal"], record["scored_tokens"]
        terms["in_top_8"] = sum(rank <= 8 for rank in ranks), len(ranks)
        sums_and_counts = np.array([terms.get(name, (0, 0)) for name in self.metric_names], float)
        key = record.get("goal"), record["prompt"]
        self.cells[key] = self.cells.get(key, 0) + sums_and_counts
        self.num_texts += 1
        self.rank_counts.update(ranks)

    def sort_cells(self, goals: Sequence[str | None], prompts: Sequence[str]) -> None:
        """Order `cells` by `goals`, then by `prompts`. Cells with an unlisted key come last."""
        keys = itertools.product(goals, prompts)
        self.cells = {key: self.cells[key] for key in keys if key in self.cells} | self.cells

    def compute_summary(self) -> Record:
        """Return the number of texts, each metric with its confidence interval, `median_rank` and `looping`."""
        summary: Record = {"texts": self.num_texts}
        for name, estimates in self._bootstrap_metrics(list(self.cells)).items():
            summary |= _summarize_estimates(name, estimates)
        if self.rank_counts:
            ranks, counts = zip(*self.rank_counts.items(), strict=True)
            summary["median_rank"] = int(np.quantile(ranks, 0.5, weights=counts, method="inverted_cdf"))
        summary["looping"] = summary["loops"] > MAX_LOOP_FRACTION or summary["distinct_2"] < MIN_DISTINCT_2
        return summary

    def compute_paired_differences(self, reference: Self) -> Record:
        """Return each metric minus that of `reference`, with a paired bootstrap interval over their common cells.

        The bootstrap has a fixed seed, so both accumulators draw the same resamples.
        """
        common_keys = [key for key in self.cells if key in reference.cells]
        reference_estimates = reference._bootstrap_metrics(common_keys)
        differences: Record = {}
        for name, estimates in self._bootstrap_metrics(common_keys).items():
            if name in reference_estimates:
                differences |= _summarize_estimates(name, estimates - reference_estimates[name])
        return differences

    def _bootstrap_metrics(self, keys: list[CellKey]) -> dict[str, np.ndarray]:
        """Return, by metric, its mean over the cells `keys` and then over each bootstrap resample: [1 + num_resamples].

        Metrics that no text has are omitted.
        """
        goal_indices = _index_distinct_values(goal for goal, _ in keys)
        prompt_indices = _index_distinct_values(prompt for _, prompt in keys)
        tables = np.zeros((len(self.metric_names), 2, len(goal_indices), len(prompt_indices)))
        for goal, prompt in keys:
            tables[..., goal_indices[goal], prompt_indices[prompt]] = self.cells[goal, prompt]
        estimates = {}
        for name, (sums, counts) in zip(self.metric_names, tables, strict=True):
            if counts.any():
                means = compute_bootstrap_means(sums, counts)
                estimates[name] = np.exp(means) if name == "perplexity" else means
        return estimates


def accumulate_metrics(
    records: Iterable[Record], setting_columns: Sequence[str], user_metric_names: Sequence[str] = ()
) -> dict[SweepSetting, MetricAccumulator]:
    """Sum the metrics of `records` in one pass, grouped by their values of `setting_columns`."""
    accumulators: dict[SweepSetting, MetricAccumulator]
    accumulators = collections.defaultdict(lambda: MetricAccumulator(user_metric_names))
    for record in records:
        accumulators[tuple(record[column] for column in setting_columns)].add_record(record)
    return dict(accumulators)


def summarize_records(records: Iterable[Record]) -> Record:
    """Return each metric's mean and bootstrap interval over all `records`, which hold the metrics of one text each."""
    return accumulate_metrics(records, setting_columns=())[()].compute_summary()


def _index_distinct_values(values: Iterable[Any]) -> dict[Any, int]:
    """Map each distinct value to 0, 1, 2, ... in order of first occurrence."""
    return {value: index for index, value in enumerate(dict.fromkeys(values))}


def _summarize_estimates(name: str, estimates: np.ndarray) -> Record:
    """Return the point estimate `estimates[0]` under `name`, with the 95% interval of the bootstrap resamples after it.

    The bounds `<name>_low` and `<name>_high` are omitted if all resamples are NaN.
    """
    point_estimate, low, high = compute_interval(estimates)
    if np.isnan(low):
        return {name: point_estimate}
    return {name: point_estimate, f"{name}_low": low, f"{name}_high": high}
