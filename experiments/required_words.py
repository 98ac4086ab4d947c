"""`Including` on gpt2, with the gated predictor, with a fixed table, and without a world model."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro
from benchmarks.timing import measure_best_times
from common import REPORT_CASES, RESULTS_DIRECTORY, RUNS_DIRECTORY, TOP_10, TUNING_CASES, CaseGrid, log_row
from lookahead import load_table_model

import rage
from rage.evaluation.results import write_csv
from rage.evaluation.summary import Record, accumulate_metrics
from rage.evaluation.text_metrics import compute_standard_metrics
from rage.io.files import read_records, write_json

# Indices into CommonGen's 993 dev sets. The first 493 have three words, the next 250 four, and the rest five.
BEAM_SETS = {
    "report": [*range(393, 493), *range(493, 993, 5)],  # In the proportions of the whole set.
    "tune": [*range(0, 200, 7), *range(495, 743, 15), *range(745, 993, 15)],
}
SAMPLING_SETS = {"report": range(305, 743, 14), "tune": range(300, 743, 28)}
FEW_SHOT_SETS = [index for step in range(6) for index in (250 + 8 * step, 496 + 40 * step, 746 + 40 * step)]
WORD_PATTERN = re.compile(r"[^\W_]+")


def remove_world_model(lm: rage.LanguageModel) -> rage.LanguageModel:
    """Return `lm` with a world model directory that has no predictor."""
    return dataclasses.replace(lm, world_directory=RUNS_DIRECTORY / "none")


def build_sampling_cases(dataset: Sequence[Record], split: str) -> CaseGrid:
    """Return word sets as goals, each with four prompts that have nothing to do with it."""
    word_sets = [dataset[index]["concept_set"].replace("#", " ") for index in SAMPLING_SETS[split]]
    return CaseGrid(
        split, word_sets, REPORT_CASES.unique_prompts[4:] if split == "report" else TUNING_CASES.unique_prompts
    )


def sample_records(lm: rage.LanguageModel, fluency_model: Any, cases: CaseGrid, is_constrained: bool) -> list[Record]:
    """Sample 32 tokens among the top 10 for each of `cases`, and return each text with its metrics."""
    word_sets = [goal.split() for goal in cases.goals]
    constraints = rage.Including(word_sets) if is_constrained else ()
    texts = [completion.text for completion in rage.complete(lm, cases.prompts, TOP_10, constraints=constraints)]
    log_probs = rage.text_log_probs(fluency_model, texts, cases.prompts, as_written=True)
    records = compute_standard_metrics(texts, log_probs, [None] * len(texts), None)
    for record, required_words, prompt, text in zip(records, word_sets, cases.prompts, texts, strict=True):
        words = WORD_PATTERN.findall(text)
        record |= {"goal": " ".join(required_words), "prompt": prompt, "text": text}
        record["coverage"] = float(np.isin(required_words, words).mean())
        record["ends_on_word"] = bool(np.isin(required_words, words[-2:]).any())
    return records


def evaluate_sampling(lm: rage.LanguageModel, dataset: Sequence[Record], split: str) -> Iterator[Record]:
    """Yield each method's metrics, then the gated predictor's paired differences from the others."""
    fluency_model, cases = rage.load("smollm2"), build_sampling_cases(dataset, split)
    models = {"free": lm, "no world model": remove_world_model(lm), "fixed table": load_table_model(), "gated": lm}
    records = [
        {"method": name} | record
        for name, model in models.items()
        for record in sample_records(model, fluency_model, cases, name != "free")
    ]
    samples = {
        name: [f"[{record['goal']}] {record['prompt']}{record['text']}" for record in group][1::3][:40]
        for name, group in itertools.groupby(records, lambda record: record["method"])
    }
    write_json(RESULTS_DIRECTORY / "required_words_samples.json", samples)
    accumulators = accumulate_metrics(records, ["method"], ["coverage", "ends_on_word"])
    for (name,), accumulator in accumulators.items():
        yield {"method": name} | accumulator.compute_summary()
    for name in ("fixed table", "no world model"):
        differences = accumulators["gated",].compute_paired_differences(accumulators[name,])
        yield {"method": f"gated less {name}"} | differences


def list_inflections(lm: rage.LanguageModel, word: str) -> tuple[str, ...]:
    """Return `word`, and those of its regular -s, -ed and -ing forms that are a single token."""
    doubles_consonant = re.fullmatch("[^aeiou]*[aeiou][^aeiouwxy]", word)
    stem = word + word[-1] if doubles_consonant else word.removesuffix("e")
    plural = word + ("es" if word.endswith(("s", "x", "z", "ch", "sh")) else "s")
    return word, *(form for form in (plural, stem + "ed", stem + "ing") if len(lm.encode(f" {form}")) == 1)


def select_typical_reference(references: Sequence[str]) -> str:
    """Return the full sentence that starts with an article and has the highest BLEU against the other `references`."""
    import sacrebleu

    def compute_bleu(sentence: str) -> float:
        others = [reference for reference in references if reference != sentence]
        return sacrebleu.sentence_bleu(sentence, others, lowercase=True).score

    return max((sentence for sentence in references if re.fullmatch(r"(The|A) .*\.", sentence)), key=compute_bleu)


def run_commongen(lm: rage.LanguageModel, dataset: Sequence[Record], split: str, beam: rage.Beam) -> Record:
    """Write a sentence for each word set after a few examples, and score it against the references."""
    import sacrebleu
    from rouge_score import rouge_scorer

    def format_words(example: Record) -> str:
        return f"Words: {example['concept_set'].replace('#', ', ')}\nSentence:"

    examples = [dataset[index] for index in BEAM_SETS[split]]
    shots = [dataset[index] for index in FEW_SHOT_SETS]
    prefix = "".join(f"{format_words(shot)} {select_typical_reference(shot['scene'])}\n\n" for shot in shots)
    forms = [[list_inflections(lm, word) for word in example["concept_set"].split("#")] for example in examples]
    prompts = [prefix + format_words(example) for example in examples]
    completions = rage.complete(lm, prompts, beam, max_new_tokens=20, stop="\n", constraints=rage.Including(forms))
    texts = [completion.text.strip() for completion in completions]
    references = [example["scene"] for example in examples]
    rouge = rouge_scorer.RougeScorer(["rougeL"])
    rouge_scores = [rouge.score_multi(*pair)["rougeL"].fmeasure for pair in zip(references, texts, strict=True)]
    is_covered = [
        not set(WORD_PATTERN.findall(text)).isdisjoint(word_forms)
        for text, set_forms in zip(texts, forms, strict=True)
        for word_forms in set_forms
    ]
    return {
        "coverage": np.mean(is_covered),
        "bleu_4": sacrebleu.corpus_bleu(texts, list(itertools.zip_longest(*references)), lowercase=True).score,
        "rouge_l": 100 * np.mean(rouge_scores),
        "words": np.mean([len(text.split()) for text in texts]),
        "texts": texts,
    }


def evaluate_commongen(lm: rage.LanguageModel, dataset: Sequence[Record], split: str) -> Iterator[Record]:
    # `NoRepeatNgram` would also block the n-grams of the examples, such as "Sentence: The".
    row = run_commongen(lm, dataset, split, rage.Beam(8, length_penalty=0.5))
    write_json(RESULTS_DIRECTORY / "required_words_commongen_samples.json", row.pop("texts")[::5])
    yield row


def time_steps(lm: rage.LanguageModel) -> Iterator[Record]:
    """Yield the seconds for 32 tokens, with and without required words. Run this part alone."""
    sampler = rage.Sample(rage.MinNewTokens(32), rage.TopK(10))
    for batch_size in (1, 16):
        prompts, words = ["It was late"] * batch_size, rage.Including(["river", "bridge", "horse"])
        functions = {
            "plain_s": lambda prompts=prompts: rage.complete(lm, prompts, sampler),
            "including_s": lambda prompts=prompts, words=words: rage.complete(lm, prompts, sampler, constraints=words),
        }
        yield {"rows": batch_size} | measure_best_times(functions, 4, time_budget=8)


def main(
    dev_path: Path,
    /,
    parts: tuple[Literal["sampling", "commongen", "speed"], ...] = ("sampling", "commongen", "speed"),
    split: Literal["report", "tune"] = "report",
) -> None:
    """Write results/required_words_PART.csv. `dev_path` is CommonGen's dev.jsonl. Run lookahead.py first."""
    lm, dataset = rage.load("gpt2"), list(read_records(dev_path, "concept_set"))
    row_iterators = {
        "sampling": evaluate_sampling(lm, dataset, split),
        "commongen": evaluate_commongen(lm, dataset, split),
        "speed": time_steps(lm),
    }
    for part in parts:
        write_csv(RESULTS_DIRECTORY / f"required_words_{part}.csv", list(map(log_row, row_iterators[part])))


if __name__ == "__main__":
    tyro.cli(main)
