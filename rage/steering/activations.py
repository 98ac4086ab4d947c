"""Extraction of residual-stream activations, from which steering vectors are built."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rage.backend.buckets import bucket_length_coarsely, pad_left
from rage.backend.mesh import to_host
from rage.engine.prefill import PackedPrefiller
from rage.models.decoder import Decoder
from rage.models.decoder_stages import BlockOutputs

DEFAULT_BATCH_SIZE = 32


class Activations(NamedTuple):
    """Decoder outputs with one row per input sequence, as float32 host arrays."""

    residuals: np.ndarray  # [num_sequences, hidden_size]
    logits: np.ndarray  # [num_sequences, vocab_size], or [num_sequences, 0] if they were not requested.


def remove_edits(decoder: Decoder) -> Decoder:
    """Return `decoder` without residual-stream edits, so that a goal does not depend on other steering of the model."""
    return Decoder(decoder.params, decoder.config)


def iterate_block_outputs(
    decoder: Decoder,
    token_lists: Sequence[Sequence[int]],
    batch_size: int,
    is_last_only: bool,
    needs_last_block: bool,
) -> Iterator[BlockOutputs]:
    """Yield the block outputs [batch_size, sequence_length, hidden_size] of each batch of `token_lists`, left-padded.

    Args:
        decoder: The model, whose `latent_layers` are the blocks to read.
        token_lists: The token ids of each sequence. The last batch is filled with repeated sequences.
        batch_size: The rows per pass.
        is_last_only: Whether to return each sequence's last token alone.
        needs_last_block: If false, the blocks after `latent_layers` may be skipped, and the first output is arbitrary.
    """
    prefiller = PackedPrefiller(None if needs_last_block else int(np.max(decoder.latent_layers)) + 1)
    num_batches = math.ceil(len(token_lists) / batch_size)
    for indices in np.resize(np.arange(len(token_lists)), (num_batches, batch_size)).tolist():
        batch = [token_lists[index] for index in indices]
        tokens, mask = pad_left(batch, bucket_length_coarsely(max(map(len, batch))))
        yield prefiller.run_blocks(decoder, tokens, mask, 1 if is_last_only else mask.shape[1])


def extract_activations(
    decoder: Decoder,
    token_lists: Sequence[Sequence[int]],
    layer: int | Sequence[int],
    span_lengths: Sequence[int] | None = None,
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    with_logits: bool = False,
) -> Activations:
    """Run `token_lists` through `decoder`, and return each sequence's residual stream after block `layer`.

    Args:
        decoder: The model to run.
        token_lists: The token ids of each sequence. There must be at least one sequence.
        layer: The index of the block whose output is extracted, or several, which add an axis before `hidden_size`.
        span_lengths: For each sequence, the number (>= 1) of trailing tokens to average over. None selects the
            last token.
        batch_size: The rows per pass.
        with_logits: Whether to compute each sequence's next-token logits.
    """
    reader = decoder.reading(layer)
    rows, logit_batches = [], []
    remaining_spans = iter(span_lengths or [1] * len(token_lists))
    for outputs in iterate_block_outputs(reader, token_lists, batch_size, span_lengths is None, with_logits):
        states = np.stack(to_host(outputs[1:]), -2, dtype=np.float32)  # [batch, length, num_layers, hidden_size]
        rows += [row[-span_length:].mean(0) for row, span_length in zip(states, remaining_spans, strict=False)]
        logits = np.empty((batch_size, 0), np.float32)
        if with_logits:
            logits = to_host(reader.compute_step([output[:, -1:] for output in outputs], squeeze_sequence=True).logits)
        logit_batches.append(logits)
    residuals = np.stack(rows)[:, 0] if isinstance(reader.latent_layers, int) else np.stack(rows)
    return Activations(residuals, np.concatenate(logit_batches)[: len(token_lists)])
