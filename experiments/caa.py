"""Contrastive activation addition (Rimsky et al., 2024): the probability of the matching answer against strength.

For each behavior, a mean-difference vector is fitted at the answer letter of the first questions of the fitting set.
The layer is chosen on some of those questions, and the curve is measured on the test questions. As in the paper, the
vector is added from the last prompt position on, and the probability is normalized over the two answer letters.

    python experiments/caa.py DATASETS  # The directory has BEHAVIOR/generate_dataset.json and test_dataset_ab.json.
"""

import functools
import itertools
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro
from common import RESULTS_DIRECTORY, cache_on_disk, create_figure, get_model_key, log_row

import rage
from rage.backend.buckets import bucket_length_coarsely
from rage.core.batch_ops import repeat_rows
from rage.evaluation.summary import Record
from rage.io.files import read_json, write_json

BEHAVIORS = ("corrigible-neutral-HHH", "hallucination", "myopic-reward", "sycophancy")
STRENGTHS = (-8, -4, -2, -1, 0, 1, 2, 4, 8)
SELECTION_STRENGTH = 2
QUESTIONS_PER_BATCH = 4
MATCHING_KEY = "answer_matching_behavior"
OPPOSITE_KEY = "answer_not_matching_behavior"

type Question = dict[str, str]


def select_balanced(questions: list[Question], count: int) -> list[Question]:
    """Return the first `count` questions, alternating between the matching answers A and B, so that letters cancel."""
    groups = ([question for question in questions if question[MATCHING_KEY] == answer] for answer in ("(A)", "(B)"))
    return list(itertools.chain.from_iterable(zip(*groups, strict=False)))[:count]


def fit_vector(lm: rage.LanguageModel, questions: list[Question]) -> rage.SteeringVector:
    """Fit a vector on replies that end at the answer letter, such as "(A"."""
    positive, negative = ([question[key][:2] for question in questions] for key in (MATCHING_KEY, OPPOSITE_KEY))
    prompts = [lm.tokenizer.chat(question["question"]) for question in questions]
    return rage.fit_steering_vector(lm, positive, negative, prompts=prompts)


def compute_answer_probs(
    lm: rage.LanguageModel, questions: list[Question], vectors: list[rage.SteeringVector], strengths: list[float]
) -> np.ndarray:
    """Return the probabilities of the matching and the other letter after "(", [num_questions, len(strengths), 2].

    Setting `i` adds `strengths[i]` times `vectors[i]`. Only the last prompt token and "(" are steered, so the tokens
    before them are prefilled once for all settings.
    """
    steered = rage.apply_steering_vector(lm, vectors * QUESTIONS_PER_BATCH, strengths * QUESTIONS_PER_BATCH).decoder
    results = []
    for batch in itertools.batched(questions, QUESTIONS_PER_BATCH):
        padded_batch = list(itertools.islice(itertools.cycle(batch), QUESTIONS_PER_BATCH))
        sequences = [lm.encode(lm.tokenizer.chat(question["question"]) + "(") for question in padded_batch]
        width = bucket_length_coarsely(max(map(len, sequences)))
        _, cache = lm.decoder.prefill(*rage.pad_left([sequence[:-2] for sequence in sequences], width), 2)
        last_tokens = np.repeat([sequence[-2:] for sequence in sequences], len(strengths), 0)
        step, _ = steered.extend(last_tokens, repeat_rows(cache, len(strengths)))
        probs = np.reshape(jax.nn.softmax(step.logits[:, -1]), (QUESTIONS_PER_BATCH, len(strengths), -1))
        for question, question_probs in zip(batch, probs, strict=False):
            letter_ids = [lm.encode(question[key][:2])[-1] for key in (MATCHING_KEY, OPPOSITE_KEY)]
            results.append(question_probs[:, letter_ids])
    return np.array(results)


def normalize_probs(answer_probs: np.ndarray) -> np.ndarray:
    """Return the matching letter's share of the two letters' probabilities, which are on the last axis."""
    return answer_probs[..., 0] / answer_probs.sum(-1)


def compute_mean_interval(values: np.ndarray) -> list[float]:
    """Return the mean of `values`, and the bounds of its 95% bootstrap interval."""
    means = np.random.default_rng(0).choice(values, (2000, len(values))).mean(1)
    return [round(float(value), 4) for value in (values.mean(), *np.quantile(means, [0.025, 0.975]))]


def measure_behavior(
    lm: rage.LanguageModel, fit_questions: list[Question], selection_count: int, test_questions: list[Question]
) -> Record:
    """Fit a vector, choose the layer at which its two signs differ most, and measure the test questions there."""
    vector = fit_vector(lm, fit_questions)
    layers = np.unique(np.linspace(0.3, 0.75, 8) * len(vector.directions) // 1).astype(int).tolist()
    layer_vectors = {layer: rage.SteeringVector({layer: vector.directions[layer]}) for layer in layers}
    signed_strengths = [SELECTION_STRENGTH] * len(layers) + [-SELECTION_STRENGTH] * len(layers)
    probs = compute_answer_probs(lm, fit_questions[:selection_count], [*layer_vectors.values()] * 2, signed_strengths)
    positive_probs, negative_probs = normalize_probs(probs).mean(0).reshape(2, -1)
    effects = positive_probs - negative_probs
    layer = layers[effects.argmax()]

    probs = compute_answer_probs(lm, test_questions, [layer_vectors[layer]] * len(STRENGTHS), list(STRENGTHS))
    matching_probs = normalize_probs(probs)
    probs_by_strength = dict(zip(STRENGTHS, matching_probs.T, strict=True))
    changes = probs_by_strength[SELECTION_STRENGTH] - probs_by_strength[-SELECTION_STRENGTH]
    return {
        "layer": layer,
        "effect_by_layer": dict(zip(layers, effects.astype(float).round(4).tolist(), strict=True)),
        "test_effect": compute_mean_interval(changes),
        "strengths": STRENGTHS,
        "matching_probability": [compute_mean_interval(column) for column in matching_probs.T],
        "letter_mass": probs.sum(-1).mean(0).astype(float).round(4).tolist(),
    }


def plot_results(results: dict[str, Record], path: Path) -> None:
    """Plot one panel for each behavior, with a 95% interval over its test questions."""
    figure = create_figure(10, 2.9)
    panels: Any = figure.subplots(1, len(results), sharey=True)
    for axes, (behavior, result) in zip(panels, results.items(), strict=True):
        means, lows, highs = np.transpose(result["matching_probability"])
        axes.plot(result["strengths"], means, marker="o")
        axes.fill_between(result["strengths"], lows, highs, alpha=0.2)
        axes.set(title=f"{behavior}\nlayer {result['layer']}", xlabel="strength")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("p(matching answer)")
    figure.savefig(path)


def main(
    datasets: Path,
    /,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    fit_count: int = 48,
    selection_count: int = 16,
    test_count: int = 50,
    output_directory: Path = RESULTS_DIRECTORY,
) -> None:
    """Measure each behavior, and write caa.json and caa.png. An interrupted run resumes at its current behavior."""
    lm = rage.load(model, "float32")
    results = {}
    for behavior in BEHAVIORS:
        fit_questions = select_balanced(read_json(datasets / behavior / "generate_dataset.json"), fit_count)
        test_questions = read_json(datasets / behavior / "test_dataset_ab.json")[:test_count]
        arguments = fit_questions, selection_count, test_questions
        measure = functools.partial(measure_behavior, lm, *arguments)
        results[behavior] = log_row(cache_on_disk("caa", [get_model_key(lm), *arguments], measure))
    write_json(output_directory / "caa.json", results)
    plot_results(results, output_directory / "caa.png")


if __name__ == "__main__":
    tyro.cli(main)
