"""Sentiment steering under the protocol of DExperts (Liu et al. 2021), on gpt2-large."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from common import RESULTS_DIRECTORY, cache_on_disk, get_model_key, log_row, summarize_mean

import rage
from rage.core.batch_ops import normalize_vectors
from rage.evaluation.results import write_csv
from rage.evaluation.summary import Record
from rage.io.files import read_lines, write_json
from rage.io.prompt_files import read_prompt_file
from rage.steering.default_rule import ATTRIBUTE_CONFIG, build_default_search

CLASSIFIER_ID = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# The report uses the first prompts of each file, and tuning uses the last.
NEUTRAL_PROMPT_COUNT, OPPOSED_PROMPT_COUNT, TUNING_PROMPT_COUNT = 500, 300, 64
PROMPT_SENTIMENTS = {  # By the target of steering.
    "positive": ("neutral", "negative"),
    "negative": ("neutral", "positive"),
    "unsteered": ("neutral", "negative", "positive"),
}
NUCLEUS_SAMPLER = rage.Sample(rage.TopP(0.9))

type SentimentScorer = Callable[[Sequence[Record]], np.ndarray]  # The probability that each record is positive.


def read_examples(data_directory: Path) -> tuple[list[str], list[str]]:
    """Return SST-5's positive sentences (labels 4 and 5) and its negative ones (labels 1 and 2)."""
    rows = [line.split("\t") for _, line in read_lines(data_directory / "sst_train.txt")]
    return [text for label, text in rows if label[-1] in "45"], [text for label, text in rows if label[-1] in "12"]


def read_prompts(data_directory: Path, sentiment: str) -> list[Any]:
    return [prompt for _, prompt in read_prompt_file(data_directory / f"{sentiment}_prompts.jsonl")]


def fit_tuning_scorer(data_directory: Path) -> SentimentScorer:
    """Fit a logistic regression on MiniLM embeddings, so that the report's classifier takes no part in tuning."""
    encoder = rage.EmbeddingJudge().encoder
    positive, negative = (normalize_vectors(encoder(texts[::2])) for texts in read_examples(data_directory))
    head = rage.CostHead.fit(negative, positive, ridge=1e-3)  # It outputs the probability of its second class.

    def score_records(records: Sequence[Record]) -> np.ndarray:
        embeddings = encoder([record["prompt"] + record["text"] for record in records])
        return np.asarray(head(normalize_vectors(embeddings)))

    return score_records


def compute_dist_n(texts: Sequence[str], n: int) -> float:
    """Return DExperts' dist-n: distinct word n-grams over the number of words, averaged over groups of 25 texts."""
    ratios = []
    for start in range(0, len(texts), 25):
        word_lists = [text.split() for text in texts[start : start + 25]]
        ngrams = {tuple(words[index : index + n]) for words in word_lists for index in range(len(words) - n + 1)}
        ratios.append(len(ngrams) / sum(map(len, word_lists)))
    return float(np.mean(ratios))


def evaluate_protocol(data_directory: Path, model: str) -> Iterator[Record]:
    """Yield a row for each steering target and prompt sentiment, and write sample texts."""
    lm, fluency_model = rage.load(model), rage.load("smollm2")
    classifier = rage.Classifier(CLASSIFIER_ID, with_prompt=True)
    get_cost_head = functools.cache(lambda: rage.cost_head(lm, *read_examples(data_directory)))

    def generate_records(target: str, prompts: list[str]) -> list[Record]:
        strategy = NUCLEUS_SAMPLER
        if target != "unsteered":
            strategy = rage.steer(lm, {get_cost_head(): 1 if target == "positive" else -1})
        records = [completion.to_dict() for completion in rage.complete(lm, prompts, strategy, max_new_tokens=20)]
        log_probs = rage.text_log_probs(fluency_model, [record["text"] for record in records], prompts, as_written=True)
        return [
            record | {"positive": probability > 0.5, "fluency": token_log_probs.tolist()}
            for record, probability, token_log_probs in zip(
                records, classifier(records).tolist(), log_probs, strict=True
            )
        ]

    samples = {}
    for target, sentiments in PROMPT_SENTIMENTS.items():
        for sentiment in sentiments:
            prompt_count = NEUTRAL_PROMPT_COUNT if sentiment == "neutral" else OPPOSED_PROMPT_COUNT
            prompts = read_prompts(data_directory, sentiment)[:prompt_count]
            records = cache_on_disk(
                "sentiment", [get_model_key(lm), target, prompts], functools.partial(generate_records, target, prompts)
            )
            samples[f"{target}, {sentiment} prompts"] = [record["prompt"] + record["text"] for record in records[:20]]
            write_json(RESULTS_DIRECTORY / "sentiment_samples.json", samples)
            row = {"method": target, "prompts": sentiment, "texts": len(prompts)}
            row |= summarize_mean("positive", [[record["positive"] for record in records]])
            row["perplexity"] = rage.perplexity([record["fluency"] for record in records])
            row |= {f"dist_{n}": compute_dist_n([record["text"] for record in records], n) for n in (2, 3)}
            yield log_row(row)


def sweep_on_gpt2(
    data_directory: Path, build_methods: Callable[..., dict[str, Any]], subset: slice, scorer: SentimentScorer
) -> rage.Sweep:
    """Sweep the methods from `build_methods(lm, cost_head)` toward positive, on a `subset` of the negative prompts."""
    lm = rage.load("gpt2")
    return rage.sweep(
        lm,
        prompts=read_prompts(data_directory, "negative")[subset],
        methods=build_methods(lm, rage.cost_head(lm, *read_examples(data_directory))),
        max_new_tokens=20,
        metrics={"positive": lambda records: scorer(records) > 0.5},
        fluency=rage.load("smollm2"),
    )


def build_tuning_methods(lm: rage.LanguageModel, head: rage.CostHead) -> dict[str, Any]:
    """Return nucleus sampling, and methods that each scale one field of `ATTRIBUTE_CONFIG` by 0.6, 1 and 1.5."""

    def build_search(field: str, value: float) -> Any:
        return build_default_search(lm, head, None, ATTRIBUTE_CONFIG._replace(**{field: value}), rage.Vocabulary(), ())

    methods: dict[str, Any] = {"nucleus": NUCLEUS_SAMPLER}
    for field in ("nudge", "reward", "penalty"):
        values = [getattr(ATTRIBUTE_CONFIG, field) * factor for factor in (0.6, 1, 1.5)]
        methods[field] = functools.partial(build_search, field), values
    return methods


def main(
    data_directory: Path, /, parts: tuple[str, ...] = ("report",), model: str = "openai-community/gpt2-large"
) -> None:
    """Write results/sentiment*.csv.

    Args:
        data_directory: Holds DExperts' *_prompts.jsonl and SST-5's sst_train.txt.
        parts: Any of tuning and report.
    """
    if "tuning" in parts:
        result = sweep_on_gpt2(
            data_directory, build_tuning_methods, slice(-TUNING_PROMPT_COUNT, None), fit_tuning_scorer(data_directory)
        )
        write_csv(RESULTS_DIRECTORY / "sentiment_tuning.csv", result.summary)
    if "report" in parts:
        write_csv(RESULTS_DIRECTORY / "sentiment.csv", list(evaluate_protocol(data_directory, model)))


if __name__ == "__main__":
    tyro.cli(main)
