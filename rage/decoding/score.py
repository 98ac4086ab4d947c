"""Log-probabilities and ranks of known token sequences, from one forward pass."""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from rage.backend.cpu_kernels import map_row_chunks
from rage.core.checks import validate_prompt_batch
from rage.core.jit import bounded_jit
from rage.core.pytree import Setting, find_nodes, get_row_settings, is_concrete, map_nodes, validate_range
from rage.core.types import Model, ReplyAware
from rage.sampling.categorical import compute_log_prob, compute_rank
from rage.sampling.top_k import best

SCORE_CHUNK_SIZE = 512  # The tokens per batch of sliding windows, and per forward pass on a single CPU device.
_REPLY_AWARE: Any = ReplyAware  # mypy rejects a protocol where a class is expected.


class Scores(NamedTuple):
    """Per-token log-probabilities and ranks. Padding positions and each row's first token hold zeros.

    Attributes:
        log_probs: The log-probability of each token given the preceding ones, [batch, sequence_length].
        ranks: The rank of each token in the same distribution, [batch, sequence_length]. The most probable has rank 1.
        mask: True at the positions that have a score, [batch, sequence_length].
    """

    log_probs: Float[Array, "batch sequence_length"]
    ranks: Int[Array, "batch sequence_length"]
    mask: Bool[Array, "batch sequence_length"]


def score(model: Model, tokens: Array, mask: Array, prompt_lengths: Setting | None = None) -> Scores:
    """Compute the log-probability and rank of each token given the preceding ones (teacher forcing).

    Args:
        model: The causal language model.
        tokens: Token ids [batch, sequence_length], padded on either side.
        mask: Attention mask [batch, sequence_length], false at padding positions.
        prompt_lengths: The number of prompt tokens, without padding: a scalar, or one for each row. It is required if
            an activation intervention treats prompt and generated tokens differently, and the scores then equal those
            of generation.

    Returns:
        `log_probs`, `ranks` (1 is the most probable) and `mask`, each aligned with `tokens`. At padding and at each
        row's first token, `mask` is false and the scores are 0.

    Raises:
        ValueError: If a row exceeds `model.context`, the maximum sequence length. Under tracing, the excess tokens
            score NaN instead.
    """
    tokens, mask = validate_prompt_batch(tokens, mask, model.vocab_size)
    lengths = mask.sum(1, dtype=np.int32)
    if is_concrete(mask) and lengths.max() > model.context:
        raise ValueError(f"tokens has a row of length {lengths.max()}; expected at most the context of {model.context}")
    # Each row's number of tokens after its prompt, or None if no intervention depends on where the prompt ends.
    reply_lengths = get_reply_lengths(model, lengths, prompt_lengths)
    if reply_lengths is None:
        return score_batch(model, tokens, mask)[0]
    # Interventions locate the prompt by each token's offset from the last prompt token, listed from the row's end.
    return score_batch(model, tokens, mask, build_reversed_offsets(reply_lengths, lengths, tokens.shape[1]))[0]


def get_reply_lengths(model: Model, lengths: Any, prompt_lengths: Setting | None) -> Any:
    """Return each row's number of tokens after its prompt, or None if `model` does not depend on where prompts end.

    A model depends on it if an activation intervention treats prompt and generated tokens differently. `lengths`
    [batch] and `prompt_lengths` (a scalar or [batch]) count tokens without padding. Raises `ValueError` if
    `prompt_lengths` is invalid, or is required but None.
    """
    # `_REPLY_AWARE` matches the submodels that support interventions (edits). Each detects one that is limited to some
    # `positions` or, by tracing at this batch size, one that reads the generated-token `counts`, as a schedule of
    # start steps (`starts`) does.
    is_required = any(submodel.needs_prompt_lengths(len(lengths)) for submodel in find_nodes(model, _REPLY_AWARE))
    if prompt_lengths is None:
        if is_required:
            raise ValueError(
                "prompt_lengths is None, but an edit of this model depends on where the prompt ends (through "
                "positions, counts or starts); expected the number of prompt tokens in each row"
            )
        return None
    prompt_lengths = validate_range("prompt_lengths", prompt_lengths, low=0, dtype=np.int32)
    if prompt_lengths.shape not in ((), lengths.shape):
        raise ValueError(f"prompt_lengths has shape {prompt_lengths.shape}; expected a scalar or {lengths.shape}")
    reply_lengths = lengths - prompt_lengths
    if is_concrete(reply_lengths) and (reply_lengths < 0).any():
        row = int(reply_lengths.argmin())
        raise ValueError(
            f"prompt_lengths is {lengths[row] - reply_lengths[row]} for row {row}; expected at most its "
            f"{lengths[row]} unpadded tokens"
        )
    return reply_lengths if is_required else None


def build_reversed_offsets(
    last_offsets: Any, lengths: Any, sequence_length: int
) -> Int[Array, "batch sequence_length"]:
    """Return each token's position relative to the last prompt token of its row, with the row's last token first.

    Row `i` counts down from `last_offsets[i]`, the position of its last token, over its `lengths[i]` unpadded tokens.
    Its remaining columns hold -1. `ReplyAware.with_reply_offsets` expects this layout.
    """
    distances = np.arange(sequence_length, dtype=np.int32)[None]
    return jnp.where(distances < lengths[:, None], last_offsets[:, None] - distances, -1)


@bounded_jit(static_argnames="top_k")
def score_batch(model: Model, tokens: Array, *row_arrays: Array, top_k: int = 0) -> tuple[Scores, Array, Array]:
    """Compute each token's log-probability and rank for `tokens` [batch, sequence_length], without validation.

    On a single CPU device, rows run sequentially in chunks of up to `SCORE_CHUNK_SIZE` tokens, which reduces the
    working set.

    Args:
        model: The causal language model.
        tokens: Token ids. A row may be a prompt followed by a generated continuation.
        *row_arrays: The attention mask and, if an activation intervention treats the prompt differently, an array of
            offsets. Both have the shape of `tokens`. Column `j` holds the offset of the row's `j`-th token from the
            end, relative to the last prompt token: negative before that token, and positive after it.
        top_k: The number of most probable alternatives to report for each token.

    Returns:
        Scores aligned with `tokens`, with ranks from 1; padding and each row's first token score 0. Then the ids and
        the log-probabilities of the alternatives, each [batch, sequence_length, top_k].
    """
    # A hyperparameter with one value per row, such as a steering strength, is not sliced, so it requires a single
    # chunk.
    rows_per_chunk = len(tokens) if get_row_settings(model) else SCORE_CHUNK_SIZE // tokens.shape[1]
    return map_row_chunks(functools.partial(_score_chunk, model, top_k), rows_per_chunk, tokens, *row_arrays)


def _score_chunk(
    model: Model, top_k: int, tokens: Array, mask: Array, reversed_offsets: Array | None = None
) -> tuple[Scores, Array, Array]:
    """Compute each token's log-probability and rank under the logits of the preceding position.

    The arrays are a slice of the batch's rows, [num_rows, sequence_length]. The most probable token has rank 1. Padding
    and each row's first token score 0. Tokens beyond `model.context`, the maximum sequence length, score NaN, since
    traced code cannot raise an error.

    `reversed_offsets` tells activation interventions where each prompt ends. Column `j` holds the offset of the row's
    `j`-th token from the end, relative to the last prompt token: negative before that token, and positive after it.
    This order stays aligned if a model prepends tokens.
    """
    if reversed_offsets is not None:
        # Store the offsets in each submodel that can distinguish the prompt from the reply (the generated tokens).
        model = map_nodes(lambda submodel: submodel.with_reply_offsets(reversed_offsets), model, _REPLY_AWARE)
    logits = model.forward(tokens, mask).logits.astype(jnp.float32)
    chex.assert_shape(logits, (*tokens.shape, model.vocab_size))
    next_tokens = jnp.roll(tokens, -1, axis=1)
    log_probs = jnp.roll(compute_log_prob(logits, next_tokens), 1, axis=1)
    ranks = jnp.roll(compute_rank(logits, next_tokens), 1, axis=1)
    has_score = (mask & jnp.roll(mask, 1, axis=1)).at[:, 0].set(False)
    log_probs = jnp.where(jnp.cumsum(mask, 1) > model.context, jnp.nan, log_probs)
    scores = Scores(jnp.where(has_score, log_probs, 0), jnp.where(has_score, ranks, 0), has_score)
    if not top_k:
        return scores, jnp.zeros((*tokens.shape, 0), jnp.int32), jnp.zeros((*tokens.shape, 0))
    top_logits, top_tokens = best(logits, top_k)
    top_log_probs = top_logits - jax.nn.logsumexp(logits, -1, keepdims=True)
    return scores, jnp.roll(top_tokens, 1, axis=1), jnp.roll(top_log_probs, 1, axis=1)
