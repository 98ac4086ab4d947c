"""The quality of models from `rage train`: `mini` beside simple baselines, and steering in Portuguese."""

import collections
import itertools
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
import torch
import transformers
import tyro
from common import RESULTS_DIRECTORY, CaseGrid, log_row, run_cached_sweep

import rage
from rage.evaluation.judges import compute_cosines
from rage.io.files import read_texts, write_json
from rage.models.decoder import compute_latents

WINDOW_LENGTH = 128
PORTUGUESE_CASES = CaseGrid(
    "pt",
    ["futebol gol campeonato"],
    [
        "Na semana passada",
        "O presidente disse que",
        "Ontem",
        "A empresa",
        "Segundo ele,",
        "No ano passado",
        "Para o governo,",
        "Hoje",
    ],
)


def compute_trigram_perplexity(
    train_ids: list[int], windows: np.ndarray, vocab_size: int, discount: float = 0.75
) -> float:
    """Fit an interpolated Kneser-Ney trigram model on `train_ids`, and score `windows` from their second token on."""
    # Trigrams have raw counts. Lower orders have continuation counts: the number of distinct preceding tokens.
    counts = {3: collections.Counter(zip(train_ids, train_ids[1:], train_ids[2:], strict=False))}
    for order in (2, 1):
        counts[order] = collections.Counter(ngram[1:] for ngram in counts[order + 1])
    context_totals, successor_counts = collections.Counter(), collections.Counter()
    for ngram, count in itertools.chain.from_iterable(counter.items() for counter in counts.values()):
        context_totals[ngram[:-1]] += count
        successor_counts[ngram[:-1]] += 1

    def compute_probability(ngram: tuple[int, ...]) -> float:
        """Return the probability of the last token of `ngram`, given the others."""
        if not ngram:
            return 1 / vocab_size
        context = ngram[:-1]
        backoff = compute_probability(ngram[1:])
        if not context_totals[context]:
            return backoff
        discounted_count = max(counts[len(ngram)][ngram] - discount, 0)
        return (discounted_count + discount * successor_counts[context] * backoff) / context_totals[context]

    ngrams = (tuple(window[max(end - 3, 0) : end]) for window in windows.tolist() for end in range(2, len(window) + 1))
    return rage.perplexity([np.log([compute_probability(ngram) for ngram in ngrams])])


def select_windows(token_ids: list[int], window_count: int) -> np.ndarray:
    """Split `token_ids` into windows of `WINDOW_LENGTH`, and return `window_count` evenly spaced ones."""
    windows = np.reshape(token_ids[: len(token_ids) // WINDOW_LENGTH * WINDOW_LENGTH], (-1, WINDOW_LENGTH))
    return windows[:: len(windows) // window_count][:window_count]


def evaluate_mini(wikipedia_directory: Path) -> dict[str, float]:
    """Return `mini`'s held-out perplexity and its predictor's cosine with the next state, each beside baselines."""
    lm = rage.load("mini")
    train_ids, valid_ids = (
        [token for text in read_texts(wikipedia_directory / f"{split}.jsonl", "text") for token in lm.encode(text)]
        for split in ("train", "valid")
    )
    train_windows, valid_windows = select_windows(train_ids, 4096), select_windows(valid_ids, 512)

    def compute_window_latents(windows: np.ndarray) -> np.ndarray:
        batches = np.split(windows, len(windows) // 32)
        return np.concatenate([compute_latents(lm.model, batch, batch >= 0) for batch in batches])

    # A token's mean state is the best prediction from the token alone. Its sum has the same cosine.
    state_sums = np.zeros((lm.model.vocab_size, lm.world.future.table.shape[1]))
    np.add.at(state_sums, train_windows, np.asarray(lm.world.frame(compute_window_latents(train_windows))))
    valid_latents = compute_window_latents(valid_windows)
    states = np.asarray(lm.world.frame(valid_latents))
    next_tokens, next_states = valid_windows[:, 1:], states[:, 1:]
    predictions = jax.vmap(jax.vmap(lm.world.next_state))(valid_latents[:, :-1], next_tokens)
    return {
        "perplexity": rage.perplexity(rage.sliding_log_probs(lm.model, valid_windows.tolist())),
        "trigram_perplexity": compute_trigram_perplexity(train_ids, valid_windows, lm.model.vocab_size),
        "predictor_cosine": float(compute_cosines(np.asarray(predictions), next_states).mean()),
        "token_alone_cosine": float(compute_cosines(state_sums[next_tokens], next_states).mean()),
        "copying_cosine": float(compute_cosines(states[:, :-1], next_states).mean()),
    }


def evaluate_portuguese(model_directory: Path) -> dict[str, object]:
    """Compare steered and unsteered texts of a Portuguese model, with a multilingual sentence encoder as the judge."""
    encoder_id = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder_id)
    encoder = transformers.AutoModel.from_pretrained(encoder_id)

    @torch.no_grad()
    def compute_affinity(texts: Sequence[str], goals: Sequence[str]) -> np.ndarray:
        inputs = tokenizer([*texts, *goals], padding=True, return_tensors="pt")
        embeddings = (encoder(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1).numpy()
        return compute_cosines(*np.split(embeddings, 2))

    lm = rage.load(model_directory)
    methods = {"unsteered": rage.Sample(rage.TopK(10)), "steered": lambda goal: rage.steer(lm, goal, rule="future")}
    result = run_cached_sweep("small_models", lm, PORTUGUESE_CASES, methods, seeds=[0, 1, 2, 3], judge=compute_affinity)
    return {"summary": result.summary, "gain": result.paired()[0]}


def main(wikipedia_directory: Path, bosque_model: Path, /) -> None:
    """Write results/small_models.json.

    Args:
        wikipedia_directory: Holds train.jsonl and valid.jsonl.
        bosque_model: The directory of a model that `rage train` made from Bosque.
    """
    results = {
        "mini": log_row(evaluate_mini(wikipedia_directory)),
        "bosque": log_row(evaluate_portuguese(bosque_model)),
    }
    write_json(RESULTS_DIRECTORY / "small_models.json", results)


if __name__ == "__main__":
    tyro.cli(main)
