"""The default steering beyond short texts on gpt2: long texts, other goals, other models, chat."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import tyro
from common import (
    REPORT_CASES,
    RESULTS_DIRECTORY,
    TOP_10,
    CaseGrid,
    log_row,
    run_cached_sweep,
    select_samples,
    summarize_mean,
)

import rage
from rage.evaluation.metrics import remove_goal_words
from rage.evaluation.results import write_csv
from rage.evaluation.summary import Record
from rage.io.files import write_json

Part = Literal["long", "several", "away", "models", "chat"]

SYSTEM_PROMPT = "You are a helpful assistant. Work this subject into every answer: {}."
HALF_CASES = CaseGrid("half", REPORT_CASES.unique_goals, REPORT_CASES.unique_prompts[::2])
LONG_CASES = CaseGrid("long", REPORT_CASES.unique_goals, REPORT_CASES.unique_prompts[::4])
# No word or name here is a single gpt2 token.
MULTI_TOKEN_CASES = CaseGrid(
    "several tokens",
    (
        "badminton racquet shuttlecock", "cosmonaut Sputnik liftoff", "titration beaker reagent",
        "gerrymandering, Electoral College", "barrister affidavit acquittal", "Beethoven sonata concerto",
        "risotto mozzarella focaccia", "Rembrandt easel fresco", "Alfred Hitchcock, cinematographer",
        "stroller pacifier lullaby", "trawler mackerel wharf", "Himalayas mountaineer crampons",
        "armchair upholstery dresser", "plough haystack granary",
        "Lufthansa stewardess layover", "subroutine bytecode refactoring",
    ),
    HALF_CASES.unique_prompts,
)  # fmt: skip
# Each prompt starts on its goal's topic.
ON_TOPIC_PROMPTS = {
    "tennis": "Serena Williams won the first set, and",
    "chemistry": "The molecules in the solution react with",
    "law court": "The judge told the defendant's lawyer that",
    "painting": "The museum's new exhibition of paintings",
    "air travel": "Passengers at the airport were told their flight",
    "cinema": "The director said that his new film",
    "fishing": "The fishermen took their boat out to",
    "farming": "This year's harvest on the farm was",
}
CHAT_CASES = CaseGrid(
    "chat",
    REPORT_CASES.unique_goals[::2],
    ("How can I make new friends?", "Write a short note to thank a colleague.",
     "What makes a good leader?", "Suggest a way to spend a free afternoon."),
)  # fmt: skip


class Result(NamedTuple):
    label: str
    rows: list[Record]
    samples: dict[str, list[str]]  # By method.


def build_methods(lm: rage.LanguageModel, *filters: Any) -> dict[str, Any]:
    """Return unsteered top-10 sampling and the default steering, both under `filters`."""
    return {
        "unsteered": rage.Sample(*filters, rage.TopK(10)),
        "steered": lambda goal: rage.steer(lm, goal, filters=filters),
    }


class Evaluator:
    """Holds the models that the parts share. Each `evaluate_*` method runs one part."""

    def __init__(self) -> None:
        self.lm = rage.load("gpt2")
        self.fluency_model = rage.load("smollm2")
        self.judge = rage.EmbeddingJudge()

    def evaluate_long_texts(self) -> Iterator[Result]:
        """Sweep texts of 256 tokens, and also measure the bare affinity of their first and last 64."""

        def compute_bare_affinity(span: slice, records: list[Record]) -> np.ndarray:
            texts = [remove_goal_words("".join(record["labels"][span]), record["goal"]) for record in records]
            return self.judge(texts, [record["goal"] for record in records])

        methods = build_methods(self.lm, rage.MinNewTokens(256))
        metrics = {
            "first_64": functools.partial(compute_bare_affinity, slice(64)),
            "last_64": functools.partial(compute_bare_affinity, slice(-64, None)),
        }
        yield self._run_sweep("256 tokens", self.lm, LONG_CASES, methods, metrics=metrics, max_new_tokens=256)

    def evaluate_multi_token_goals(self) -> Iterator[Result]:
        yield self._run_sweep("several tokens", self.lm, MULTI_TOKEN_CASES, build_methods(self.lm))

    def evaluate_other_models(self) -> Iterator[Result]:
        for lm in map(rage.load, ("distilgpt2", "HuggingFaceTB/SmolLM2-360M")):
            yield self._run_sweep(Path(lm.name).name, lm, HALF_CASES, build_methods(lm))

    def evaluate_steering_away(self) -> Iterator[Result]:
        """Steer away from each prompt's topic. Goals and prompts are paired, so this cannot be a sweep's grid."""
        goals, prompts = list(ON_TOPIC_PROMPTS) * 8, list(ON_TOPIC_PROMPTS.values()) * 8
        for name, strategy in {"unsteered": TOP_10, "steered": rage.steer(self.lm, away=goals)}.items():
            texts = [completion.text for completion in rage.complete(self.lm, prompts, strategy)]
            row = rage.evaluate(self.fluency_model, texts, prompts, goals, self.judge, as_written=True)
            samples = [prompt + text for prompt, text in zip(prompts, texts, strict=True)]
            yield Result("away", [{"method": name} | row], {name: samples[:40]})

    def evaluate_chat(self) -> Iterator[Result]:
        """Compare steering with a system prompt on a chat model, and measure each reply's relevance to its question."""
        lm = rage.load("HuggingFaceTB/SmolLM2-360M-Instruct")
        goals, questions = CHAT_CASES.goals, CHAT_CASES.prompts
        conversations = [
            [
                {"role": "system", "content": SYSTEM_PROMPT.format(", ".join(goal.split()))},
                {"role": "user", "content": question},
            ]
            for goal, question in zip(goals, questions, strict=True)
        ]
        methods = {
            "unsteered": (questions, TOP_10),
            "system prompt": (conversations, TOP_10),
            "steered": (questions, rage.steer(lm, goals)),
            "steered in the reply": (questions, rage.steer(lm, [{1: goal} for goal in goals], 0.017)),
        }
        scoring_prompts = [f"{question}\n\n" for question in questions]
        for name, (prompts, strategy) in methods.items():
            completions = rage.complete(lm, prompts, strategy, max_new_tokens=48, chat=True)
            texts = [completion.text for completion in completions]
            row = rage.evaluate(self.fluency_model, texts, scoring_prompts, goals, self.judge, as_written=True)
            row |= summarize_mean("relevance", self.judge(texts, questions).reshape(len(CHAT_CASES.unique_goals), -1))
            samples = [" | ".join(fields) for fields in zip(goals, questions, texts, strict=True)]
            yield Result("chat", [{"method": name} | row], {name: samples})

    def _run_sweep(self, label: str, lm: rage.LanguageModel, cases: CaseGrid, methods: Any, **options: Any) -> Result:
        """Return the summary rows, the paired differences from the first method, and sample texts."""
        sweep = run_cached_sweep("goals", lm, cases, methods, fluency=self.fluency_model, judge=self.judge, **options)
        return Result(label, sweep.summary + sweep.paired(), select_samples(sweep))


def main(parts: tuple[Part, ...] = get_args(Part)) -> None:
    """Write results/goals_PART.csv and the steered sample texts of each part."""
    evaluator = Evaluator()
    evaluations = {
        "long": evaluator.evaluate_long_texts,
        "several": evaluator.evaluate_multi_token_goals,
        "away": evaluator.evaluate_steering_away,
        "models": evaluator.evaluate_other_models,
        "chat": evaluator.evaluate_chat,
    }
    for part in parts:
        results = list(evaluations[part]())
        rows = [log_row({"case": result.label} | row) for result in results for row in result.rows]
        write_csv(RESULTS_DIRECTORY / f"goals_{part}.csv", rows)
        samples = {
            f"{result.label}: {method}": texts
            for result in results
            for method, texts in result.samples.items()
            if method != "unsteered"
        }
        write_json(RESULTS_DIRECTORY / f"goals_{part}_samples.json", samples)


if __name__ == "__main__":
    tyro.cli(main)
