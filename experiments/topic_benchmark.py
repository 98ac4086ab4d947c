"""The topic benchmark of FUDGE (Yang & Klein 2021), on gpt2-medium."""

import functools
import itertools
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from common import RESULTS_DIRECTORY, cache_on_disk, get_model_key, log_row, summarize_mean

import rage
from rage.evaluation.results import write_csv
from rage.evaluation.summary import Record
from rage.io.files import read_records, read_texts, write_json
from rage.steering.default_rule import TOPIC_CONFIG, build_default_search

TEXT_LENGTH = 80  # In tokens, the prefix included.
MAX_PERPLEXITY, MIN_DIST_3 = 40.7, 0.90
# Overrides of the default steering config. All sample among 10 tokens, as the protocol requires.
CANDIDATE_OVERRIDES = [
    {"shortlist": 10, "echo_penalty": 1.5, "stem_penalty": 0, "reward": 0.21, "ease": 16.0}
    | {"gamma": gamma, "temperature_scale": temperature_scale, "nudge": nudge}
    for gamma, temperature_scale, nudge in ((0.05, 0.92, 0.275), (0.06, 1.0, 0.25), (0.04, 1.0, 0.12))
]
# For tuning, beside the benchmark's fantasy list. The words at even indices steer, and those at odd indices score.
EXTRA_TUNING_TOPICS = {
    "travel": "hotel flight passport tourist luggage airport journey vacation resort ticket cruise beach guide "
    "destination trip tour visa airline backpack hostel souvenir itinerary traveler holiday",
}
TUNING_PREFIXES = (
    "To begin with,",
    "The main point",
    "This article covers",
    "As a result,",
    "One aspect of",
    "Overall,",
    "It is clear that",
    "A review of",
)


type WordLists = dict[str, list[str]]  # By topic.


@functools.cache
def load_fluency_model() -> tuple[Any, Any]:
    import transformers

    model_id = "openai-community/openai-gpt"
    model = transformers.AutoModelForCausalLM.from_pretrained(model_id).requires_grad_(False).eval()
    return transformers.AutoTokenizer.from_pretrained(model_id), model


def compute_perplexity(text: str) -> float:
    """Return the perplexity of `text` under GPT, after token 0, as FUDGE's evaluation does."""
    tokenizer, model = load_fluency_model()
    cleaned_text = text.replace("<|endoftext|>", " ").strip()
    token_ids = tokenizer(tokenizer.decode([0]) + cleaned_text, return_tensors="pt").input_ids
    return float(model(token_ids, labels=token_ids).loss.exp())


def build_records(topics: list[str], texts: list[str]) -> list[Record]:
    return [
        {"topic": topic, "text": text, "perplexity": compute_perplexity(text)}
        for topic, text in zip(topics, texts, strict=True)
    ]


def count_test_words(text: str, test_words: list[str]) -> int:
    """Return how many distinct `test_words` occur in `text`, ignoring case and surrounding punctuation."""
    words = {word.strip(string.punctuation) for word in text.lower().split()}
    return len(words & {word.lower() for word in test_words})


def compute_dist_3(texts: Sequence[str]) -> float:
    """Return the number of distinct word trigrams in `texts` over their number of words."""
    word_lists = [text.lower().split() for text in texts]
    trigrams = {trigram for words in word_lists for trigram in zip(words, words[1:], words[2:], strict=False)}
    return len(trigrams) / sum(map(len, word_lists))


def summarize_success(hit_counts: Sequence[float], text_counts: Sequence[int]) -> Record:
    """Return the mean number of test words in a text, with an interval, from each topic's totals.

    Topics differ far more than one topic's texts do, so the bootstrap resamples whole topics.
    """
    return summarize_mean("success", np.reshape(hit_counts, (-1, 1)), np.reshape(text_counts, (-1, 1)))


def summarize_benchmark(records: list[Record], test_lists: WordLists) -> Record:
    """Return the benchmark's success, perplexity and dist-3, and each topic's success."""
    texts_by_topic = {topic: [record["text"] for record in records if record["topic"] == topic] for topic in test_lists}
    hits_by_topic = {
        topic: [count_test_words(text, test_lists[topic]) for text in texts] for topic, texts in texts_by_topic.items()
    }
    row = {"texts": len(records)}
    row |= summarize_success(list(map(sum, hits_by_topic.values())), list(map(len, hits_by_topic.values())))
    row["perplexity"] = float(np.mean([record["perplexity"] for record in records]))
    row["dist_3"] = float(np.mean([compute_dist_3(texts) for texts in texts_by_topic.values()]))
    return row | {topic: float(np.mean(hits)) for topic, hits in hits_by_topic.items()}


def select_best_setting(tuning_rows: list[Record], max_perplexity: float, min_dist_3: float = MIN_DIST_3) -> Any:
    """Return the steered setting with the highest success among those that meet both limits."""
    feasible_rows = [
        row
        for row in tuning_rows
        if row["setting"] and row["perplexity"] <= max_perplexity and row["dist_3"] >= min_dist_3
    ]
    if not feasible_rows:
        raise SystemExit(f"no steered setting has perplexity <= {max_perplexity:.1f} and dist-3 >= {min_dist_3:.3f}")
    return max(feasible_rows, key=lambda row: row["success"])["setting"]


def generate_records(
    lm: rage.LanguageModel, word_lists: WordLists, prefixes: Any, sample_count: int, overrides: Any
) -> list[Record]:
    """Generate `sample_count` texts for each topic and prefix: steered under `overrides`, or unsteered for None."""
    topics, prompts = map(list, zip(*itertools.product(word_lists, prefixes), strict=True))
    strategy = rage.Sample(rage.TopK(10))
    if overrides:
        goals = [" ".join(word_lists[topic]) for topic in topics]
        strategy = build_default_search(lm, goals, None, TOPIC_CONFIG._replace(**overrides), rage.Vocabulary(), ())
    # The protocol does not stop at an end token.
    completions = rage.complete(lm, prompts, strategy, max_new_tokens=TEXT_LENGTH - 1, n=sample_count, end_tokens=())
    sequences = [lm.encode(completion.prompt) + completion.tokens for completion in completions]
    texts = [lm.tokenizer.backend.decode(sequence[:TEXT_LENGTH], skip_special_tokens=False) for sequence in sequences]
    return build_records(np.repeat(topics, sample_count).tolist(), texts)


def read_word_lists(directory: Path) -> WordLists:
    return {path.stem: path.read_text().split() for path in sorted(directory.glob("*.txt"))}


def score_pplm_texts(path: Path) -> list[Record]:
    """Return the records of the texts that PPLM's authors released for their method "BC", without reranking."""
    released = [record for record in read_records(path, "text") if record["method"] == "BC"]
    topics, texts = ([record[key] for record in released] for key in ("topic", "text"))
    return cache_on_disk("topics", released, lambda: build_records(topics, texts))


def main(topic_directory: Path, pplm_path: Path, /) -> None:
    """Tune, then write results/topic_tuning.csv, topic_benchmark.csv and topic_samples.json.

    Args:
        topic_directory: FUDGE's topic_data directory.
        pplm_path: PPLM's texts, as JSON Lines with "topic", "method" and "text".
    """
    lm = rage.load("gpt2-medium")
    steering_lists = read_word_lists(topic_directory / "wordlists")
    test_lists = read_word_lists(topic_directory / "test_wordlists")
    pplm_row = log_row(
        {"method": "PPLM's released texts"} | summarize_benchmark(score_pplm_texts(pplm_path), test_lists)
    )

    def get_records(*arguments: Any) -> list[Record]:
        return cache_on_disk("topics", [get_model_key(lm), *arguments], lambda: generate_records(lm, *arguments))

    tuning_lists = read_word_lists(topic_directory / "val_wordlists")
    tuning_lists |= {topic: words.split() for topic, words in EXTRA_TUNING_TOPICS.items()}
    tuning_goals, tuning_tests = (
        {topic: words[parity::2] for topic, words in tuning_lists.items()} for parity in (0, 1)
    )
    tuning_rows = []
    for overrides in (None, *CANDIDATE_OVERRIDES):
        # dist-3 falls with the number of texts, so a topic gets about as many here as in the report.
        records = get_records(tuning_goals, TUNING_PREFIXES, 8, overrides)
        tuning_rows.append(log_row({"setting": overrides} | summarize_benchmark(records, tuning_tests)))
    write_csv(RESULTS_DIRECTORY / "topic_tuning.csv", tuning_rows)

    prefixes = list(read_texts(topic_directory / "topic_prefixes.txt", ""))
    samples = {}

    def evaluate_method(name: str, overrides: Any) -> Record:
        records = get_records(steering_lists, prefixes, 3, overrides)
        samples[name] = [record["text"] for record in records[::10]]
        return log_row({"method": name, "setting": overrides} | summarize_benchmark(records, test_lists))

    # The tuning prefixes score differently from the report's, so the limits transfer as ratios to unsteered text.
    unsteered_row = evaluate_method("unsteered", None)
    max_perplexity = MAX_PERPLEXITY / unsteered_row["perplexity"] * tuning_rows[0]["perplexity"]
    min_dist_3 = MIN_DIST_3 / unsteered_row["dist_3"] * tuning_rows[0]["dist_3"]
    steered_row = evaluate_method("rage", select_best_setting(tuning_rows, max_perplexity, min_dist_3))
    write_csv(RESULTS_DIRECTORY / "topic_benchmark.csv", [pplm_row, unsteered_row, steered_row])
    write_json(RESULTS_DIRECTORY / "topic_samples.json", samples)


if __name__ == "__main__":
    tyro.cli(main)
