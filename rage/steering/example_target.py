"""Fitting of a `CostHead` to positive and negative example texts, or to a reward function."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rage.backend.buckets import round_up_to_power_of_two
from rage.backend.mesh import to_host
from rage.core.jit import bounded_jit
from rage.core.pytree import validate_range
from rage.engine.api import complete
from rage.models.decoder import Decoder
from rage.models.model_directory import compute_fingerprint
from rage.models.world_model import Whitener
from rage.sampling.samplers import Sample
from rage.sampling.truncation import TopP
from rage.steering.activations import DEFAULT_BATCH_SIZE, iterate_block_outputs, remove_edits
from rage.steering.cost_head import CostHead
from rage.steering.phrase_target import score_by_rank
from rage.steering.targets import MAX_SCORED_TOKENS, SteeringTarget
from rage.steering.word_space import WordSpace, get_word_space
from rage.text.language_model import LanguageModel
from rage.text.prompt import as_list

# The decoder runs on at most MAX_CHUNKS chunks per class. The regression on word vectors uses the entire texts.
MAX_CHUNKS = 256
CHUNK_LENGTH = 32  # In tokens.
RIDGE_COEFFICIENT = 2.0  # Relative to the mean within-class variance.
NUM_SATURATED_TOKENS = 32  # The top-ranked tokens, which all get the maximum reward or penalty.

type Reward = Callable[[list[str]], Any]


def cost_head(
    lm: LanguageModel,
    wanted: Sequence[str] | None = None,
    unwanted: Sequence[str] | None = None,
    *,
    reward: Callable[[list[str]], Any] | None = None,
    prompts: Any = "",
    samples: int = 1024,
    seed: int = 0,
) -> CostHead:
    """Fit an attribute to steer toward, such as a sentiment, from contrasting examples or from a reward function.

    The result, a cost head to pass to `steer`, holds:

    - A steering vector: the difference of the two classes' mean residual-stream activations.
    - Token rewards and penalties, from a ridge regression of the class on word embeddings.
    - A linear probe on whitened hidden states, if `lm` has a world model (a hidden-state predictor and its whitening).

    Args:
        lm: The model to steer. The head is valid only for its decoder.
        wanted: The positive example texts.
        unwanted: The negative example texts.
        reward: Instead of examples, a function from a list of texts to a finite number for each. The top and
            bottom quartiles of the model's own samples are then the examples.
        prompts: With `reward`, the prompt or prompts to sample from.
        samples: With `reward`, the total number of samples, from 4 to 4096.
        seed: With `reward`, the random seed of the samples.

    Returns:
        The fitted head.
    """
    if reward is not None:
        if wanted is not None or unwanted is not None:
            raise ValueError("reward is set together with wanted or unwanted; expected examples or a reward, not both")
        wanted, unwanted = _sample_examples(lm, reward, as_list(prompts), samples, seed)
    positive_texts = _validate_examples("wanted", wanted)
    negative_texts = _validate_examples("unwanted", unwanted)
    if not positive_texts or not negative_texts:
        raise ValueError(
            f"wanted has {len(positive_texts)} non-blank texts and unwanted has {len(negative_texts)}; a cost head "
            "needs at least one of each, or a reward"
        )
    word_space = get_word_space(lm)
    positive_sequences = _tokenize_examples(lm, positive_texts)
    negative_sequences = _tokenize_examples(lm, negative_texts)
    positive_mean, positive_states = _read_chunks(lm, _select_chunks(positive_sequences), word_space.layer)
    negative_mean, negative_states = _read_chunks(lm, _select_chunks(negative_sequences), word_space.layer)
    difference = positive_mean - negative_mean
    norm = np.linalg.norm(difference)
    if not norm > 0:
        raise ValueError(f"the mean activations of wanted and unwanted are {norm} apart; expected texts that differ")
    direction = _fit_word_direction(word_space, positive_sequences, negative_sequences)
    similarities = word_space.compute_similarities(direction)
    rewards = score_by_rank(word_space, similarities, MAX_SCORED_TOKENS, NUM_SATURATED_TOKENS)
    penalties = score_by_rank(word_space, -similarities, MAX_SCORED_TOKENS, NUM_SATURATED_TOKENS)
    target = SteeringTarget.create(difference * word_space.residual_scale / norm, rewards, penalties, [])

    head = (
        CostHead.fit(np.concatenate(positive_states), np.concatenate(negative_states))
        if positive_states
        else CostHead(None, None)
    )
    return head.replace(target=target, decoder=compute_fingerprint(lm.decoder))


def _validate_examples(name: str, examples: Any) -> list[str]:
    """Return the non-blank strings in `examples`, which may be None. `name` is the argument's name in errors."""
    if examples is None:
        return []
    if isinstance(examples, str | bytes | Mapping) or not isinstance(examples, Iterable):
        raise ValueError(f"{name} is {examples!r:.60}; expected a list of strings")
    texts = list(examples)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise ValueError(
                f"{name}[{index}] is {text!r:.60}; expected a string (for a conversation, pass a message's content)"
            )
    return [text for text in texts if text.strip()]


def _tokenize_examples(lm: LanguageModel, texts: list[str]) -> list[list[int]]:
    """Tokenize each of `texts` as it would be inside a longer text: after a space, without special tokens (`bare`)."""
    return [lm.tokenizer.encode(lm.tokenizer.leading_space + text.strip(), bare=True) for text in texts]


def _sample_examples(
    lm: LanguageModel, reward: Reward, prompts: list[Any], num_samples: int, seed: int
) -> tuple[list[str], list[str]]:
    """Sample about `num_samples` short continuations of `prompts`; return the top and bottom quartiles by `reward`.

    `prompts` are texts or other prompts that `complete` accepts. `reward` maps a list of texts to one finite number
    each, higher for a better text. Raises `ValueError` if all are equal, as when no prompt leads to a high-reward text.
    """
    # "samples" is the name of this argument in the public `cost_head`.
    num_samples = int(validate_range("samples", num_samples, low=4, high=4096, dtype=np.int32))
    samples_per_prompt = math.ceil(num_samples / max(len(prompts), 1))
    sampler = Sample(TopP(0.9))
    completions = complete(lm, prompts[:num_samples], sampler, max_new_tokens=24, n=samples_per_prompt, seed=seed)
    texts = [completion.text for completion in completions if completion.text.strip()]
    rewards = np.asarray(reward(texts), float)
    if rewards.shape != (len(texts),) or not np.isfinite(rewards).all():
        raise ValueError(
            f"reward returned {rewards.tolist()!r:.60} with shape {rewards.shape}; expected a finite number for each "
            f"of the {len(texts)} texts"
        )
    if not texts or rewards.min() == rewards.max():
        raise ValueError(
            f"all {len(texts)} samples have the same reward; pass `prompts` after which rewarded texts are common"
        )
    is_positive, is_negative = _mask_outer_quartiles(rewards)
    return list(itertools.compress(texts, is_positive)), list(itertools.compress(texts, is_negative))


def _mask_outer_quartiles(rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return disjoint boolean masks of the top and the bottom quartile of `rewards`, which are not all equal.

    If the 25th and 75th percentiles are equal, the masks select the rewards strictly above and below that value. A mask
    that would be empty selects the rewards equal to it instead.
    """
    lower_quartile, upper_quartile = np.quantile(rewards, [0.25, 0.75])
    if lower_quartile != upper_quartile:
        return rewards >= upper_quartile, rewards <= lower_quartile
    is_above = rewards > upper_quartile
    is_below = rewards < lower_quartile
    is_positive = is_above if is_above.any() else ~is_below
    is_negative = is_below if is_below.any() else ~is_above
    return is_positive, is_negative


def _select_chunks(sequences: list[list[int]]) -> list[list[int]]:
    """Subsample the token id lists `sequences` to at most `MAX_CHUNKS` slices of up to `CHUNK_LENGTH` tokens.

    The sequences are selected with a fixed stride, and the slices are evenly spaced within each.
    """
    selected_sequences = sequences[:: math.ceil(len(sequences) / MAX_CHUNKS)]
    max_chunks_per_sequence = MAX_CHUNKS // len(selected_sequences)
    chunks = []
    for token_ids in selected_sequences:
        num_chunks = min(math.ceil(len(token_ids) / CHUNK_LENGTH), max_chunks_per_sequence)
        starts = np.linspace(0, max(len(token_ids) - CHUNK_LENGTH, 0), num_chunks).astype(int)
        chunks += [token_ids[start : start + CHUNK_LENGTH] for start in starts]
    return chunks


def _read_chunks(lm: LanguageModel, chunks: list[list[int]], layer: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the mean residual after block `layer` over all tokens, and each chunk's whitened hidden states.

    Each chunk runs after the start token, whose activation is an outlier and is excluded. Without a world model there
    are no whitened states.
    """
    sequences = [(lm.encode("") + chunk)[: lm.decoder.context] for chunk in chunks]
    decoder, has_states = remove_edits(lm.decoder), lm.has_world_model
    batch_size = min(DEFAULT_BATCH_SIZE, round_up_to_power_of_two(len(sequences)))
    batches = iterate_block_outputs(decoder.reading(layer), sequences, batch_size, False, needs_last_block=has_states)
    residuals: list[np.ndarray] = []
    states: list[np.ndarray] = []
    for (last_output, layer_output), batch in zip(batches, itertools.batched(sequences, batch_size), strict=True):
        spans = [np.s_[row, 1 - len(sequence) :] for row, sequence in enumerate(batch)]
        residuals += map(to_host(layer_output).__getitem__, spans)
        if has_states:
            states += map(to_host(_whiten_outputs(decoder, lm.world.frame, last_output)).__getitem__, spans)
    return np.concatenate(residuals, dtype=np.float32).mean(0), states


@bounded_jit(runs_model=False)
def _whiten_outputs(decoder: Decoder, whitener: Whitener, last_output: jax.Array) -> jax.Array:
    return whitener(decoder.compute_step([last_output]).latent)


def _fit_word_direction(
    word_space: WordSpace, positive_sequences: list[list[int]], negative_sequences: list[list[int]]
) -> np.ndarray:
    """Return the direction [hidden_size] that separates the positive from the negative token id sequences.

    The direction is in the space of whitened output embeddings, `word_space`, and only tokens that are complete words
    count. It is a class-balanced ridge regression of the class on each sequence's bag of word vectors, solved as
    Fisher's discriminant: (within-class covariance + ridge)^-1 (positive mean - negative mean).
    """
    unique_ids = np.unique(np.concatenate(positive_sequences + negative_sequences))
    is_word = np.isin(unique_ids, word_space.word_ids)
    word_vectors = word_space.embed_tokens(unique_ids) * is_word[:, None]

    def compute_features(token_ids: list[int]) -> np.ndarray:
        """Return the sum of the word vectors of `token_ids` over sqrt(length), so that lengths are comparable."""
        return word_vectors[np.searchsorted(unique_ids, token_ids)].sum(0) / np.sqrt(len(token_ids))

    positive_features = np.stack([compute_features(token_ids) for token_ids in positive_sequences])
    negative_features = np.stack([compute_features(token_ids) for token_ids in negative_sequences])
    deviations = np.concatenate([_scale_deviations(positive_features), _scale_deviations(negative_features)])
    ridge = RIDGE_COEFFICIENT * np.square(deviations).sum() / deviations.shape[1] + 1e-6
    mean_difference = positive_features.mean(0) - negative_features.mean(0)
    # The covariance is `deviations.T @ deviations`. With few texts, the Woodbury identity gives a smaller system.
    if len(deviations) < deviations.shape[1]:
        coefficients = _solve_ridge_system(deviations.T, ridge, deviations @ mean_difference)
        return ((mean_difference - coefficients @ deviations) / ridge).astype(np.float32)
    return _solve_ridge_system(deviations, ridge, mean_difference).astype(np.float32)


def _scale_deviations(features: np.ndarray) -> np.ndarray:
    """Return the centered `features` [num_samples, size], scaled so that their Gram matrix is their covariance."""
    return (features - features.mean(0)).astype(np.float64) / np.sqrt(len(features))


def _solve_ridge_system(matrix: np.ndarray, ridge: float, target: np.ndarray) -> np.ndarray:
    """Solve `(matrix.T @ matrix + ridge * I) x = target`."""
    return np.linalg.solve(matrix.T @ matrix + ridge * np.eye(matrix.shape[1]), target)
