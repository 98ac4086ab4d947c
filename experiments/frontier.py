"""Topic steering on gpt2: the baselines are tuned on one set of cases, and all methods reported on another."""

import functools
import operator
from typing import Any

import tyro
from common import (
    REPORT_CASES,
    RESULTS_DIRECTORY,
    TOP_10,
    TUNING_CASES,
    create_figure,
    log_row,
    run_cached_sweep,
    select_samples,
)
from distill import load_distilled_model

import rage
from rage.core.pytree import map_nodes
from rage.evaluation.results import write_csv
from rage.io.files import write_json
from rage.steering.steer import LOOKAHEAD_COST_WEIGHT

MAX_PERPLEXITY_RATIO = 1.45  # Relative to unsteered top-10 sampling.
MIN_DISTINCT_2 = 0.93
MIN_BARE_AFFINITY = 0.2  # Above this, a text counts as on topic.


def build_baseline_candidates(lm: rage.LanguageModel) -> dict[str, Any]:
    """Return sweep methods named "baseline/sampler", each with the strengths to tune over.

    A small top-k or a low temperature lowers perplexity by itself, so the baselines may use those too.
    """
    samplers = {
        "top 10": TOP_10,
        "top 4": rage.Sample(rage.TopK(4)),
        "top 4, cold": rage.Sample(rage.TopK(4), rage.Temperature(0.6)),
    }
    guidance_scales = {"top 10": [1.5, 2], "top 4": [2, 2.5], "top 4, cold": [2.5, 3]}

    def build_guidance(sampler: Any, goal: str, scale: float) -> Any:
        return rage.guidance(lm, goal, scale, sampler)

    def build_activation_steering(goal: str, strength: float) -> Any:
        return rage.activation_steering(lm, goal, strength, samplers["top 4"])

    methods = {
        f"guidance/{name}": (functools.partial(build_guidance, samplers[name]), scales)
        for name, scales in guidance_scales.items()
    }
    return methods | {"activation steering/top 4": (build_activation_steering, [0.5, 0.75])}


def tune_baselines(lm: rage.LanguageModel, fluency_model: rage.LanguageModel) -> dict[str, Any]:
    """Return each baseline at the setting of highest bare affinity that meets the perplexity and diversity limits."""
    candidates = build_baseline_candidates(lm)
    result = run_cached_sweep("frontier", lm, TUNING_CASES, {"unsteered": TOP_10} | candidates, fluency=fluency_model)
    write_csv(RESULTS_DIRECTORY / "frontier_tuning.csv", list(map(log_row, result.summary)))
    unsteered_row, *candidate_rows = result.summary
    max_perplexity = MAX_PERPLEXITY_RATIO * unsteered_row["perplexity"]
    feasible_rows = [
        row for row in candidate_rows if row["perplexity"] <= max_perplexity and row["distinct_2"] >= MIN_DISTINCT_2
    ]
    feasible_rows.sort(key=operator.itemgetter("bare_affinity"))
    best_rows = {row["method"].partition("/")[0]: row for row in feasible_rows}  # Later rows override earlier ones.
    return {name: (candidates[row["method"]][0], [row["strength"]]) for name, row in best_rows.items()}


def add_lookahead_reward(lm: rage.LanguageModel, goal: str) -> Any:
    """Return the default rule with half of its reward replaced by the score of the topic predictor."""
    cost = rage.lookahead_cost(lm, goal)

    def mix_costs(paced: rage.Paced) -> rage.Paced:
        return paced.replace(cost=rage.Weighted((0.5, paced.cost), (0.5 * LOOKAHEAD_COST_WEIGHT, cost)))

    return map_nodes(mix_costs, rage.steer(lm, goal), rage.Paced)


def main(tune: bool = False) -> None:
    """Write the frontier's tables, sample texts and figure to results/. Run distill.py first.

    Args:
        tune: Select the baselines' settings on the tuning cases, and add activation steering. Otherwise guidance has
            the setting that this selected.
    """
    lm, fluency_model = rage.load("gpt2"), rage.load("smollm2")
    distilled = load_distilled_model(lm)
    methods: dict[str, Any] = {
        "unsteered": TOP_10,
        "default": lambda goal: rage.steer(lm, goal),
        "default with predictor": functools.partial(add_lookahead_reward, lm),
        "predictor": lambda goal: rage.steer(lm, goal, rule="lookahead"),
        "distilled predictor": lambda goal: rage.steer(distilled, goal, rule="lookahead"),
        "guidance": lambda goal: rage.guidance(lm, goal, 2.5, rage.Sample(rage.TopK(4))),
    }
    methods |= tune_baselines(lm, fluency_model) if tune else {}
    metrics = {"on_topic": lambda records: [record["bare_affinity"] > MIN_BARE_AFFINITY for record in records]}
    result = run_cached_sweep("frontier", lm, REPORT_CASES, methods, fluency=fluency_model, metrics=metrics)
    write_csv(RESULTS_DIRECTORY / "frontier.csv", list(map(log_row, result.summary)))
    write_csv(RESULTS_DIRECTORY / "frontier_paired.csv", result.paired("default"))
    write_json(RESULTS_DIRECTORY / "frontier_samples.json", select_samples(result))

    figure = create_figure(11, 4.4)
    for axes, column in zip(figure.subplots(1, 2), ("perplexity", "repeated_stems"), strict=True):
        result.plot(axes, x=column, y="bare_affinity")
    figure.axes[0].get_legend().remove()
    figure.savefig(RESULTS_DIRECTORY / "frontier.png")


if __name__ == "__main__":
    tyro.cli(main)
