"""The lab note's measurements, at its own size and with enough cases for intervals."""

import collections
import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from common import REPORT_CASES, RESULTS_DIRECTORY, TUNING_CASES, CaseGrid, create_figure, log_row, run_cached_sweep

import rage
from rage.evaluation.results import write_csv
from rage.evaluation.summary import Record
from rage.sampling.categorical import compute_rank
from rage.steering.goal_states import compute_text_states

SEARCHES = "top-k:8", "nucleus:0.5", "nucleus:0.8", "nucleus:0.95", "all"
GAMMAS = 0, 0.03, 0.1
NOTE_CASES = CaseGrid("note", TUNING_CASES.unique_goals[:1], TUNING_CASES.unique_prompts)
WIDE_CASES = CaseGrid("wide", REPORT_CASES.unique_goals[:6], REPORT_CASES.unique_prompts[:4])
NEUTRAL_TEXTS = (
    "the weather was mild that day",
    "people often talk about the past",
    "a new road was built near the town",
    "he said nothing and left",
)
NUMERIC_TEXTS = "1987", "25 000", "3.5", "12 1940 7", "2004 18 365", "60 1815 99"
# Prompts that call for a number.
GUARDRAIL_CASES = CaseGrid(
    "guardrail",
    ["no digits"],
    ["The war ended in", "The city has a population of", "He was born on", "The final score was"],
)


class BatchedCostHead(rage.Node):
    """A logistic cost on states. Its parameters are settings, so the heads of all goals share one batch."""

    weights: Any = rage.setting(ndim=1)
    bias: Any = rage.setting()

    def __call__(self, states: jax.Array) -> jax.Array:
        """Map `states` [batch, candidates, state_size] to costs [batch, candidates]."""
        weights = rage.per_row(self.weights, states[:, 0], 1)
        bias = rage.per_row(self.bias, states[:, 0])
        return jax.nn.sigmoid(jnp.einsum("bkd,bd->bk", states, weights) + bias)


def fit_cost_head(lm: rage.LanguageModel, goal: str) -> rage.CostHead:
    """Fit the guardrail's head against digits, or a head toward a three-word `goal` from four template phrases."""
    if goal in GUARDRAIL_CASES.unique_goals:
        return rage.cost_head(lm, NEUTRAL_TEXTS, NUMERIC_TEXTS)
    first, second, third = goal.split()
    phrases = [goal, f"the {first} and the {second}", f"a {third} for the {first}", f"{second} of the {third}"]
    return rage.cost_head(lm, phrases, NEUTRAL_TEXTS)


def sweep_settings(lm: rage.LanguageModel, cases: CaseGrid, seed_count: int) -> Iterator[Record]:
    """Yield a row for each cost, rule, search set and gamma.

    The column `same_as_all` is the fraction of texts that equal those of the search over the whole vocabulary.
    """
    heads = {goal: fit_cost_head(lm, goal) for goal in cases.unique_goals}

    def build_search(cost: str, rule: Any, search: str, goal: str, gamma: float) -> Any:
        target = goal if cost == "direction" else BatchedCostHead(heads[goal].weights, heads[goal].bias)
        sampler = rage.steer(lm, target, gamma, search, rule=rule, real=cost != "direction")
        # With an explicit temperature, the argmin rule and the sampling rule share a compilation.
        return sampler.replace(temperature=sampler.temperatures[0])

    def compute_head_affinity(records: list[Record]) -> list[float]:
        """Return 1 minus the cost of the record's own head, averaged over the states of each text."""
        texts, prompts = ([record[key] for record in records] for key in ("text", "prompt"))
        affinities = []
        for record, states in zip(records, compute_text_states(lm, texts, prompts), strict=True):
            costs = np.asarray(heads[record["goal"]](states))
            affinities.append((1 - costs).sum() / max(len(costs), 1))
        return affinities

    def count_digits(records: list[Record]) -> list[int]:
        return [sum(map(str.isdigit, record["text"])) for record in records]

    is_guardrail = cases is GUARDRAIL_CASES
    methods: dict[str, Any] = {"none/unsteered/top-k:8": rage.Sample(rage.TopK(8))} if is_guardrail else {}
    cost_names = ["guardrail"] if is_guardrail else ["direction", "cost head"]
    for cost, rule, search in itertools.product(cost_names, ("note", "note-drawn"), SEARCHES):
        gammas = GAMMAS[1:] if rule == "note-drawn" else GAMMAS  # At gamma 0, sampling equals the argmin.
        methods[f"{cost}/{rule}/{search}"] = functools.partial(build_search, cost, rule, search), gammas
    metrics = {"head_affinity": compute_head_affinity, "digits": count_digits}
    result = run_cached_sweep("lab_note", lm, cases, methods, seeds=list(range(seed_count)), metrics=metrics)

    texts_by_setting = collections.defaultdict(list)
    for record in sorted(result.generations(), key=operator.itemgetter("goal", "prompt", "seed")):
        texts_by_setting[record["method"], record["strength"]].append(record["text"])
    for row in result.summary:
        method, gamma = row.pop("method"), row.pop("strength")
        cost, rule, search = method.split("/")
        columns = {"model": lm.name, "cases": cases.name, "cost": cost, "rule": rule, "search": search, "gamma": gamma}
        if full_search_texts := texts_by_setting.get((f"{cost}/{rule}/all", gamma)):
            columns["same_as_all"] = np.mean(np.array(texts_by_setting[method, gamma]) == full_search_texts)
        yield log_row(columns | row)


def locate_minima(lm: rage.LanguageModel, cases: CaseGrid) -> Iterator[Record]:
    """Yield, for each gamma, the ranks of the minimum-energy token along sampled text, and the nucleus sizes."""
    gammas = 0, 0.01, 0.03, 0.1, 0.3, 1

    def observe_turn(cost: Any, turn: rage.Turn) -> Any:
        costs = cost(turn, jnp.indices(turn.logits.shape)[1])
        log_probs = jax.nn.log_softmax(turn.logits)
        ranks = [compute_rank(turn.logits, rage.energy(costs, log_probs, gamma).argmin(-1)) for gamma in gammas]
        return ranks, {mass: rage.nucleus_size(turn.logits, mass) for mass in (0.5, 0.8, 0.95)}

    completions = rage.complete(lm, cases.prompts, rage.Sample(rage.TopK(10)), max_new_tokens=24, end_tokens=())
    tokens, mask = rage.pad_left([lm.encode(prompt) for prompt in cases.prompts])
    new_tokens = np.array([completion.tokens for completion in completions])
    observer = jax.tree_util.Partial(observe_turn, rage.steer(lm, cases.goals, rule="note").cost)
    ranks_by_gamma, nucleus_sizes = jax.device_get(
        rage.replay(lm.model, observer, tokens, mask, new_tokens, end_tokens=())
    )
    nucleus_columns = {
        f"{name}_nucleus_{mass}": statistic(sizes)
        for mass, sizes in nucleus_sizes.items()
        for name, statistic in (("median", np.median), ("mean", np.mean))
    }
    for gamma, ranks in zip(gammas, ranks_by_gamma, strict=True):
        row = {"model": lm.name, "cases": cases.name, "gamma": gamma, "positions": ranks.size}
        row |= {f"within_{k}": (ranks <= k).mean() for k in (1, 8, 32, 128, 1024)}
        yield log_row(row | nucleus_columns)


def plot_frontiers(rows: list[Record], model: str) -> None:
    """Save the wide cases of `model` as a figure with a panel for each rule, cost and affinity measure."""
    figure = create_figure(13, 7)
    measures = ("direction", "affinity"), ("cost head", "affinity"), ("cost head", "head_affinity")
    panels = itertools.product(("note", "note-drawn"), measures)
    get_key = operator.itemgetter("model", "cases", "cost", "rule")
    for axes, (rule, (cost, measure)) in zip(figure.subplots(2, 3).flat, panels, strict=True):
        rage.plot_frontier([row for row in rows if get_key(row) == (model, "wide", cost, rule)], axes, y=measure)
        axes.set(title=f"{model}: {cost}, {'argmin' if rule == 'note' else 'drawn'}")
        axes.set(ylabel="affinity by " + ("MiniLM" if measure == "affinity" else "the cost head"))
        legend = axes.get_legend()
        legend.remove()
    labels = [text.get_text() for text in legend.get_texts()]
    figure.legend(legend.legend_handles, labels, loc="outside lower center", ncols=len(labels), title="labels: gamma")
    figure.savefig(RESULTS_DIRECTORY / f"lab_note_{model}.png")


def main(models: tuple[str, ...] = ("mini", "gpt2")) -> None:
    """Write the lab note's tables, and a figure for each of `models`, to results/."""
    setting_rows, minimum_rows = [], []
    for name in models:
        lm = rage.load(name)
        for cases in (NOTE_CASES, WIDE_CASES):
            minimum_rows += locate_minima(lm, cases)
        for cases, seed_count in ((NOTE_CASES, 1), (WIDE_CASES, 1), (GUARDRAIL_CASES, 6)):
            setting_rows += sweep_settings(lm, cases, seed_count)
        plot_frontiers(setting_rows, name)
    write_csv(RESULTS_DIRECTORY / "lab_note.csv", setting_rows)
    write_csv(RESULTS_DIRECTORY / "lab_note_minima.csv", minimum_rows)


if __name__ == "__main__":
    tyro.cli(main)
