"""Greedy selection and categorical sampling of token ids from logits, and the log-probability and rank of a token."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from rage.core.types import Logits
from rage.sampling.filters import as_logits
from rage.sampling.top_k import compute_unnormalized_probs, make_index_grid, take_per_row

BLOCK_SIZE = 256  # Number of adjacent token ids in a block of the two-level sampler.


def as_keys(keys: Array) -> Array:
    """Convert keys from either `jax.random.key` or `jax.random.PRNGKey` to typed PRNG keys."""
    return keys if jnp.issubdtype(keys.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(keys)


def has_valid_logits(logits: Logits) -> Bool[Array, "*batch"]:
    """Return whether each row defines a distribution: it has a finite logit, and neither NaN nor +inf."""
    return jnp.isfinite(compute_unnormalized_probs(logits).sum(-1))


@jax.jit
def greedy(logits: Logits) -> Int[Array, "*batch"]:
    """Greedy selection: the argmax of each row of `logits`. Ties go to the lower token id.

    Args:
        logits: Shape [*batch, vocab_size], with -inf on masked tokens.

    Returns:
        Token ids of shape [*batch]. The id is -1 where a row is fully masked, or contains NaN or +inf.
    """
    logits = as_logits(logits)
    return jnp.where(has_valid_logits(logits), logits.argmax(-1), -1).astype(jnp.int32)


@jax.jit
def sample(key: Array, logits: Logits) -> Int[Array, "*batch"]:
    """Categorical sampling: one token from softmax(`logits`) for each row.

    Args:
        key: A single PRNG key, or keys of shape [*batch]. With one key per row, a row's sample does not depend on
            the other rows of the batch.
        logits: Shape [*batch, vocab_size], with -inf on masked tokens.

    Returns:
        Token ids of shape [*batch]. The id is -1 where a row is fully masked, or contains NaN or +inf.
    """
    keys = as_keys(key)
    logits = as_logits(logits)
    batch_shape = logits.shape[:-1]
    if batch_shape and not keys.shape:
        keys = jax.random.split(keys, batch_shape)
    chex.assert_shape(keys, batch_shape)
    token_ids = jax.vmap(_sample_row)(keys.reshape(-1), logits.reshape(-1, logits.shape[-1]))
    return token_ids.reshape(batch_shape)


def _sample_row(key: Array, logits: Float[Array, " vocab_size"]) -> Int[Array, ""]:
    """Sample a token id from softmax(`logits`), or return -1 if the logits define no distribution.

    The Gumbel-max trick is applied twice: to select a block of `BLOCK_SIZE` ids, and then an id in that block. For a
    vocabulary of 50,000 tokens this needs about 450 noise values. Unlike inverting a float32 cumulative sum, it
    preserves the probabilities of the far tail.
    """
    padding = (0, -len(logits) % BLOCK_SIZE)
    block_probs = jnp.pad(compute_unnormalized_probs(logits), padding).reshape(-1, BLOCK_SIZE)
    block_masses = block_probs.sum(-1)
    # mode="high" uses more random bits, so that the noise can select tokens of very low probability.
    noise = jax.random.gumbel(key, (BLOCK_SIZE + len(block_probs),), jnp.float32, mode="high")
    block_index = jnp.argmax(jnp.log(block_masses) + noise[BLOCK_SIZE:])
    offset = jnp.argmax(jnp.log(block_probs[block_index]) + noise[:BLOCK_SIZE])
    token_id = block_index * BLOCK_SIZE + offset
    return jnp.where(jnp.isfinite(block_masses.sum()), token_id, -1).astype(jnp.int32)


def sample_from_candidates(
    keys: Array, candidates: Int[Array, "batch num_candidates"], logits: Float[Array, "batch num_candidates"]
) -> tuple[Int[Array, " batch"], Float[Array, " batch"]]:
    """Sample one of each row's `candidates` (token ids) from the softmax of the corresponding `logits`.

    Returns:
        The sampled token ids, with -1 where a row defines no distribution, and their log-probabilities.
    """
    indices = sample(keys, logits)
    token_ids = jnp.where(indices < 0, -1, take_per_row(candidates, indices))
    return token_ids, compute_log_prob(logits, indices)


def compute_log_prob(logits: Logits, tokens: Int[Array, "*batch"], rows: Any = ...) -> Float[Array, "*batch"]:
    """Return log_softmax(`logits[rows]`) at `tokens`, one id per row, without computing it for the other ids."""
    log_normalizer = jnp.log(compute_unnormalized_probs(logits).sum(-1))
    return take_per_row(logits[rows], tokens) - logits.max(-1)[rows] - log_normalizer[rows]


def compute_rank(logits: Logits, tokens: Int[Array, "*batch"]) -> Int[Array, "*batch"]:
    """Return the 1-based rank of one token id per row, by descending logit and then by ascending id.

    The greedy token has rank 1, and `top_k` keeps a token exactly if its rank is at most `k`.
    """
    token_logits = take_per_row(logits, tokens)[..., None]
    wins_tie = (logits == token_logits) & (make_index_grid(logits) < tokens[..., None])  # Equal logit, lower id.
    # XLA's CPU backend fuses the comparisons into a reduction of two arrays, but writes those of one to memory.
    counts = (logits > token_logits).astype(jnp.int32), wins_tie.astype(jnp.int32)
    num_greater, num_tied = jax.lax.reduce(
        counts, (jnp.int32(0),) * 2, lambda left, right: jax.tree.map(jnp.add, left, right), (logits.ndim - 1,)
    )
    return 1 + num_greater + num_tied
