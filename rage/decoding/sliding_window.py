"""Scoring token sequences of any length in overlapping windows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rage.backend.buckets import bucket_length, pad_left
from rage.backend.mesh import to_host
from rage.core.batch_ops import take_row_settings
from rage.core.checks import validate_prompt_batch
from rage.core.pytree import Setting, validate_range
from rage.core.types import Model
from rage.decoding.score import SCORE_CHUNK_SIZE, build_reversed_offsets, get_reply_lengths, score_batch

SMALL_BATCH_SIZES = (1, 2, 8)  # A small call is padded to one of these, since each batch size compiles separately.
DEFAULT_WINDOW = 1024


class _Window(NamedTuple):
    """One model input, which scores the tokens `row[start:stop]` of a longer row.

    Attributes:
        row_index: The index of that row.
        tokens: The model input: context tokens, followed by `row[start:stop]`.
        start: The position in the row of the first scored token.
        stop: The position in the row after the last scored token.
        suffix_length: The number of trailing `tokens` that are a suffix of `row[:stop]`. It excludes a start token
            that was moved to the front.
    """

    row_index: int
    tokens: list[int]
    start: int
    stop: int
    suffix_length: int


class SequenceScores(NamedTuple):
    """The scores of each token of a sequence but the first, and the `top_k` most probable tokens in its place."""

    log_probs: np.ndarray
    ranks: np.ndarray
    top_tokens: np.ndarray
    top_log_probs: np.ndarray


def sliding_log_probs(
    model: Model,
    rows: Sequence[Sequence[int]],
    window: int | None = None,
    stride: int | None = None,
    start_token: int | None = None,
    prompt_lengths: Setting | None = None,
) -> list[np.ndarray]:
    """Sliding-window scoring: compute the log-probability of each token but the first, in sequences of any length.

    Args:
        model: The causal language model. A per-row hyperparameter has one entry for each of `rows`.
        rows: The sequences of token ids, without padding.
        window: The number of tokens per forward pass. Defaults to 1024, or the model's maximum sequence length if less.
        stride: The number of tokens by which the window advances. Defaults to `window // 2`.
        start_token: The beginning-of-sequence token id. A row that begins with it has it at the front of each window.
        prompt_lengths: The number of prompt tokens in each row. It is required if an activation intervention treats
            prompt and generated tokens differently.

    Returns:
        For each row, an array [len(row) - 1]. Each token is scored exactly once.
    """
    return [scores.log_probs for scores in score_in_windows(model, rows, window, stride, start_token, prompt_lengths)]


def score_in_windows(
    model: Model,
    rows: Sequence[Sequence[int]],
    window: int | None = None,
    stride: int | None = None,
    start_token: int | None = None,
    prompt_lengths: Setting | None = None,
    top_k: int = 0,
) -> list[SequenceScores]:
    """Return all scores of each of `rows`. `sliding_log_probs` describes the other arguments."""
    window = min(model.context, DEFAULT_WINDOW) if window is None else window
    # `context` is the maximum sequence length.
    validate_range("window", window, low=2, high=model.context, dtype=np.int32)
    stride = window // 2 if stride is None else stride
    validate_range("stride", stride, low=1, high=window - 1, dtype=np.int32)
    if not len(rows):
        return []
    lengths = np.array([len(row) for row in rows], np.int32)
    # Each row's number of tokens after its prompt, or None if no intervention depends on where the prompt ends.
    reply_lengths = get_reply_lengths(model, lengths, prompt_lengths)
    outputs = [
        SequenceScores(np.zeros(count), np.zeros(count, int), np.zeros((count, top_k), int), np.zeros((count, top_k)))
        for count in (lengths - 1).clip(0)
    ]
    windows: list[_Window] = []
    for row_index, row in enumerate(rows):
        windows.extend(_split_into_windows(row_index, list(row), window, stride, start_token))

    for batch, batch_size, sequence_length in _batch_windows(windows):
        padded_batch = batch + [batch[0]] * (batch_size - len(batch))  # Each sequence length compiles one batch size.
        row_indices = np.array([span.row_index for span in padded_batch], np.int32)
        tokens, mask = pad_left([span.tokens for span in padded_batch], sequence_length)
        arrays = [*validate_prompt_batch(tokens, mask, model.vocab_size)]  # The tokens and the attention mask.
        if reply_lengths is not None:
            stops = np.array([span.stop for span in padded_batch], np.int32)
            # Each window's length, without a `start_token` that was moved to its front.
            suffix_lengths = np.array([span.suffix_length for span in padded_batch], np.int32)
            # The position of each window's last token relative to the last prompt token of its row.
            last_offsets = reply_lengths[row_indices] - (lengths[row_indices] - stops)
            # That position for every token, listed from the window's end. It tells the interventions which tokens
            # belong to the prompt.
            arrays.append(build_reversed_offsets(last_offsets, suffix_lengths, sequence_length))
        # Each window uses the model's per-row hyperparameters for the row that it came from.
        scores, *alternatives = score_batch(take_row_settings(model, row_indices, len(rows)), *arrays, top_k=top_k)
        batch_arrays = to_host((scores.log_probs, scores.ranks, *alternatives))
        for batch_index, span in enumerate(batch):
            # A window scores `row[start:stop]`, its last columns. The output omits the row's first token.
            for output, array in zip(outputs[span.row_index], batch_arrays, strict=True):
                output[span.start - 1 : span.stop - 1] = array[batch_index, span.start - span.stop :]
    return outputs


def _batch_windows(windows: list[_Window]) -> Iterator[tuple[list[_Window], int, int]]:
    """Yield (windows, padded batch size, padded length) for batches of similar length, longest first.

    A window is a slice of a token sequence that one forward pass scores. A batch has at most `SCORE_CHUNK_SIZE` tokens,
    or one window. Each shape compiles separately, so `bucket_length` rounds lengths up to a few multiples of 16.
    """
    pending = sorted(windows, key=lambda window: len(window.tokens))
    # Use the first of `SMALL_BATCH_SIZES` that holds all windows. If none does, only the token limit applies: a batch
    # of `SCORE_CHUNK_SIZE` tokens cannot have more rows than that.
    max_batch_size = next((size for size in SMALL_BATCH_SIZES if size >= len(pending)), SCORE_CHUNK_SIZE)
    while pending:
        sequence_length = bucket_length(len(pending[-1].tokens))
        batch_size = max(1, min(max_batch_size, SCORE_CHUNK_SIZE // sequence_length))
        batch = [pending.pop() for _ in range(min(batch_size, len(pending)))]
        yield batch, batch_size, sequence_length


def _split_into_windows(
    row_index: int, row: list[int], window: int, stride: int, start_token: int | None
) -> Iterator[_Window]:
    """Yield windows of at most `window` tokens, `stride` apart, that together score each token of `row[1:]` once.

    Each window scores `row[start:stop]`, and its earlier tokens are only context. If `row` begins with `start_token`
    (BOS), later windows begin with it too, as the model expects. `suffix_length` is the window's length without that
    moved token.
    """
    start = 1
    stop = min(window, len(row))
    while start < stop:
        tokens = row[max(stop - window, 0) : stop]
        suffix_length = len(tokens)
        # The start token replaces the oldest token, unless that is the predecessor of the first scored token.
        if stop > window and row[0] == start_token and len(tokens) > stop - start + 1:
            tokens[0] = row[0]
            suffix_length -= 1
        yield _Window(row_index, tokens, start, stop, suffix_length)
        start = stop
        stop = min(stop + stride, len(row))
