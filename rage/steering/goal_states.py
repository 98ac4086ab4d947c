"""Encoding of texts and goal phrases as vectors in a world model's state space. A new goal needs no training."""

from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from rage.backend.buckets import bucket_length, pad_left, split_into_equal_batches
from rage.backend.mesh import to_host
from rage.core.jit import bounded_jit
from rage.core.types import Model
from rage.models.decoder import compute_latents
from rage.models.world_model import Whitener
from rage.steering.activations import remove_edits
from rage.text.language_model import LanguageModel
from rage.text.tokenizer import split_goal_words

Phrases = str | Sequence[str]

MAX_TOKENS_PER_BATCH = 1024


def encode_phrases(goal: Phrases, encode: Callable[[str], np.ndarray]) -> np.ndarray:
    """Apply `encode` to `goal`, one phrase or a list of them, and stack a list's results. Duplicates run once."""
    if isinstance(goal, str):
        return encode(goal)
    if not len(goal):
        raise ValueError(f"goal is {goal!r}; expected a phrase or a non-empty list of them")
    vectors = {phrase: encode(phrase) for phrase in dict.fromkeys(goal)}
    return np.stack([vectors[phrase] for phrase in goal])


def tokenize_goal(lm: LanguageModel, phrase: str) -> list[int]:
    """Tokenize `phrase`, a topic to steer toward, as in mid-sentence: "sea,Ship" as " sea Ship".

    Commas are dropped, each word follows one space, and case is kept. `bare` omits special tokens such as BOS.
    """
    return lm.tokenizer.encode(_normalize_phrase(lm, phrase), bare=True)


def compute_text_states(
    lm: LanguageModel, texts: Sequence[str], prompts: Sequence[str] | None = None
) -> list[np.ndarray]:
    """Return, for each of `texts`, the decoder's whitened hidden states [num_tokens, state_size] after its tokens.

    A text longer than the decoder's maximum sequence length is run in overlapping sliding windows.

    Args:
        lm: The model. It must have `lm.world`: a small predictor fitted on the decoder's hidden states, together with
            their whitening transform, `lm.world.frame`. Only the transform is used here.
        texts: The texts, which are tokenized without special tokens (`bare=True`).
        prompts: One prefix per text, which conditions it but yields no states. By default, only the start token.
    """
    windows = []  # (text index, token ids, number of trailing text tokens that no earlier window covers)
    for text_index, (text, prompt) in enumerate(zip(texts, prompts or [""] * len(texts), strict=True)):
        for token_ids, num_new in _split_into_windows(lm, lm.encode(prompt), lm.tokenizer.encode(text, bare=True)):
            windows.append((text_index, token_ids, num_new))
    text_indices, window_tokens, new_token_counts = zip(*windows, strict=True)
    padded_length = bucket_length(max(map(len, window_tokens)))

    whitener, decoder = lm.world.frame, remove_edits(lm.decoder)
    states_by_text: list[list[np.ndarray]] = [[] for _ in texts]
    for indices in split_into_equal_batches(len(windows), MAX_TOKENS_PER_BATCH // padded_length):
        tokens, mask = pad_left([window_tokens[index] for index in indices], padded_length)
        batch_states = to_host(_compute_whitened_states(decoder, whitener, tokens, mask))
        for states, index in zip(batch_states, indices[indices >= 0], strict=False):  # An index of -1 is padding.
            states_by_text[text_indices[index]].append(states[padded_length - new_token_counts[index] :])
    return [np.concatenate(states) for states in states_by_text]


def _split_into_windows(
    lm: LanguageModel, prompt_ids: list[int], text_ids: list[int]
) -> Iterator[tuple[list[int], int]]:
    """Yield sliding windows over `prompt_ids + text_ids` that fit the context, with a stride of half the context.

    Each item is the window's token ids, and the number of its trailing text tokens that no earlier window covers.
    If the sequence begins with the start token, so does each window.
    """
    token_ids = prompt_ids + text_ids
    context_length = lm.model.context  # The maximum sequence length.
    stride = context_length // 2
    prefix = token_ids[:1] if token_ids[0] == lm.start_token else []
    previous_end = len(prompt_ids)
    first_end = max(context_length, previous_end + stride)
    for end in [*range(first_end, len(token_ids), stride), len(token_ids)]:
        start = max(end - context_length, 0) + len(prefix)
        yield prefix + token_ids[start:end], end - previous_end
        previous_end = end


@bounded_jit()
def _compute_whitened_states(model: Model, whitener: Whitener, tokens: jax.Array, mask: jax.Array) -> jax.Array:
    """Return the whitened hidden states [batch, sequence_length, state_size] of left-padded `tokens`."""
    return whitener(compute_latents(model, tokens, mask))


@jax.core.eval_context()  # Runs eagerly even under a caller's `jit`, because NumPy needs concrete arrays.
def compute_future_goal(lm: LanguageModel, phrase: str) -> np.ndarray:
    """Embed the topic `phrase` as a vector [state_size]: the mean of its tokens' rows in `lm.world.future.table`.

    `lm.world.future` is the small network that predicts the discounted mean of the decoder's future whitened hidden
    states, and a row of its table is a token's contribution to that prediction. The steering method "future" prefers
    the tokens whose prediction has a high cosine with the returned vector.
    """
    tokens, mask = pad_left([tokenize_goal(lm, phrase)])
    return to_host(_gather_rows(lm.world.future.table, tokens))[mask].mean(0)


@jax.jit
def _gather_rows(table: jax.Array, indices: jax.Array) -> jax.Array:
    return table[indices]


@jax.core.eval_context()  # Runs eagerly even under a caller's `jit`, because NumPy needs concrete arrays.
def compute_state_goal(lm: LanguageModel, phrase: str) -> np.ndarray:
    """Embed the topic `phrase` as a vector [state_size]: the mean of the decoder's whitened hidden states over it.

    Steering then prefers the tokens whose predicted next hidden state has a high cosine with this vector.
    """
    return compute_phrase_states(lm, phrase).mean(0)


def compute_phrase_states(lm: LanguageModel, phrase: str) -> np.ndarray:
    """Return the decoder's whitened hidden states [num_tokens, state_size] after each token of `phrase`."""
    return compute_text_states(lm, [_normalize_phrase(lm, phrase)])[0]


def _normalize_phrase(lm: LanguageModel, phrase: str) -> str:
    """Format the topic `phrase` so that its words tokenize as in mid-sentence: "sea,Ship" becomes " sea Ship".

    `split_goal_words` splits at commas and whitespace, and changes nothing else. The words are joined by a space, if
    the vocabulary has spaces. `leading_space` is " ", or "" if it has none or the tokenizer adds that space itself.
    """
    separator = " " if lm.tokenizer.starts_with_space.any() else ""
    return lm.tokenizer.leading_space + separator.join(split_goal_words(phrase))
