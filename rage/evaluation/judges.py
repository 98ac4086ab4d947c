"""Scorers of the similarity between a text and its goal. None of them uses the predictor that steered the text."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from rage.engine.api import complete
from rage.evaluation.encoder import ENCODER_FILE_PATTERNS, SentenceEncoder, import_onnxruntime
from rage.evaluation.encoder_config import locate_config_directory
from rage.io.hub import download_files
from rage.steering.goal_states import compute_phrase_states, compute_text_states, encode_phrases
from rage.text.language_model import LanguageModel

Judge = Callable[[Sequence[str], Sequence[str]], np.ndarray]
"""A similarity scorer: a function from texts and one goal per text to one affinity per text."""

MINILM = "Xenova/all-MiniLM-L6-v2"
# The unsteered samples from which `StateJudge` computes its baseline. Lengths are in tokens.
NUM_BASELINE_SAMPLES = 64
BASELINE_SAMPLE_LENGTH = 32
MAX_BASELINE_OFFSET = 8
# The first hidden states of a text differ systematically from later ones, and a goal has few others. So each of
# these positions has a separate baseline.
NUM_INITIAL_POSITIONS = 4


class EmbeddingJudge:
    """A similarity scorer: the cosine similarity between the sentence embeddings of a text and its goal.

    Args:
        name: A Hub id or a directory with onnx/model.onnx and tokenizer.json.

    Attributes:
        encoder: A function from texts to their unnormalized embeddings [num_texts, embedding_size].
    """

    def __init__(self, name: str = MINILM) -> None:
        import_onnxruntime()  # Fail before the download.
        self.name = name
        if Path(name).is_dir():
            self.encoder = SentenceEncoder(Path(name), Path(name), name)
        else:
            directory = download_files(name, ENCODER_FILE_PATTERNS)
            # An ONNX export may lack the pooling config, which is then downloaded from the original model.
            self.encoder = SentenceEncoder(directory, locate_config_directory(directory, name), name)

    def __str__(self) -> str:
        return f"embeddings of {Path(self.name).name}"

    def __call__(self, texts: Sequence[str], goals: Sequence[str]) -> np.ndarray:
        """Return the cosine between the sentence embeddings of each text and its target phrase in `goals`.

        The result is [num_texts]. Each distinct string is embedded once.
        """
        unique_strings, inverse_indices = np.unique(np.array([*texts, *goals], object), return_inverse=True)
        text_embeddings, goal_embeddings = np.split(self.encoder(unique_strings.tolist())[inverse_indices], 2)
        return compute_cosines(text_embeddings, goal_embeddings)


class StateJudge:
    """A similarity scorer: the cosine similarity between the decoder's hidden states for a text and for its goal.

    The states are centered on those of unsteered text, and summed over positions. This needs no download, and works
    in any language of the decoder, but is not independent of the model that generated the text.

    Args:
        lm: The model whose hidden states are compared.
    """

    def __init__(self, lm: LanguageModel) -> None:
        self.lm = lm

    def __str__(self) -> str:
        return "the decoder's real states"  # Manifests store this name.

    def __call__(self, texts: Sequence[str], goals: Sequence[str]) -> np.ndarray:
        """Return the similarity of each text to its phrase in `goals`: [num_texts]."""
        text_vectors = np.stack([self._sum_centered_states(states) for states in compute_text_states(self.lm, texts)])
        goal_vectors = encode_phrases(
            goals, lambda goal: self._sum_centered_states(compute_phrase_states(self.lm, goal))
        )
        return compute_cosines(text_vectors, goal_vectors)

    def _sum_centered_states(self, states: np.ndarray) -> np.ndarray:
        """Subtract each position's baseline from `states` [sequence_length, hidden_size], and sum over positions."""
        return (states - self._baseline_states[_get_position_buckets(len(states))]).sum(0)

    @functools.cached_property
    def _baseline_states(self) -> np.ndarray:
        """The mean state of unconditional samples, per position bucket: [NUM_INITIAL_POSITIONS + 1, hidden_size]."""
        max_new_tokens = BASELINE_SAMPLE_LENGTH + MAX_BASELINE_OFFSET
        samples = complete(self.lm, "", max_new_tokens=max_new_tokens, n=NUM_BASELINE_SAMPLES, end_tokens=())
        # The texts to score can start mid-sentence, so the samples are cut at varying offsets.
        texts = []
        for index, sample in enumerate(samples):
            offset = 1 + index % MAX_BASELINE_OFFSET
            texts.append(self.lm.tokenizer.decode(sample.tokens[offset : offset + BASELINE_SAMPLE_LENGTH]))
        sample_states = compute_text_states(self.lm, texts)
        buckets = np.concatenate([_get_position_buckets(len(states)) for states in sample_states])
        bucket_masks = buckets == np.arange(NUM_INITIAL_POSITIONS + 1)[:, None]  # [num_buckets, num_tokens]
        return bucket_masks @ np.concatenate(sample_states) / np.maximum(bucket_masks.sum(1, keepdims=True), 1)


def _get_position_buckets(sequence_length: int) -> np.ndarray:
    """Return a bucket index per position: one bucket per initial position, and a last one for all later positions."""
    return np.minimum(np.arange(sequence_length), NUM_INITIAL_POSITIONS)


def compute_cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the cosine similarity along the last axis. It is 0 where either vector is zero."""
    norm_products = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return (first * second).sum(-1) / np.maximum(norm_products, 1e-20)


def get_judge_name(judge: Judge) -> str:
    """Return the name of the similarity scorer `judge`, for reports and the sweep's manifest.

    It omits memory addresses, since a resumed run must give the same name.
    """
    return getattr(judge, "__name__", None) or re.sub(r" at 0x[0-9a-fA-F]+", "", str(judge))


def resolve_judge(lm: LanguageModel, judge: str | Judge | None = None) -> Judge:
    """Return the text-to-topic similarity scorer for `judge`: "minilm", "states", a Hub id, a directory or a function.

    "states" compares the hidden states of `lm`, and other strings name a sentence encoder. The default is "minilm", or
    "states" for a model from `rage train`, whose language the MiniLM encoder may not support.
    """
    if callable(judge):
        return judge
    if judge == "states" or (judge is None and lm.is_locally_trained):
        return StateJudge(lm)
    return EmbeddingJudge(MINILM if judge in (None, "minilm") else str(judge))
