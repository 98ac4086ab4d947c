"""Temperature scaling and truncation, as pure functions from logits to float32 logits with -inf on masked tokens.

Each hyperparameter is a scalar or has one value per row. No filter masks all tokens, and none sorts the vocabulary.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rage.backend.cpu_kernels import map_row_chunks, skip_unless
from rage.core.checks import assert_invariant
from rage.core.pytree import MAX_SETTING, Setting, per_row, validate_range
from rage.core.types import Logits
from rage.sampling.top_k import best, compute_unnormalized_probs, make_index_grid, mask_top_mass

LOGITS_CHUNK_SIZE = 2**18  # Number of logits in one chunk of rows, for a filter that makes many passes over them.
MIN_TEMPERATURE = 1e-6  # A lower temperature is treated as 0: dividing by it risks overflow and has no other effect.


def as_logits(logits: Any) -> Logits:
    """Validate `logits` and cast them to float32. Sampling noise and cumulative sums are biased at lower precision."""
    logits = jnp.asarray(logits, jnp.float32)
    chex.assert_shape(logits, (..., None))
    chex.assert_axis_dimension_gt(logits, -1, 0)
    assert_invariant(~jnp.isnan(logits), "the logits contain NaN")
    assert_invariant(jnp.isfinite(logits.max(-1)), "a row has no finite maximum logit")
    return logits


def _define_filter(
    min_value: float, max_value: float = MAX_SETTING, dtype: Any = np.float32, process_in_row_chunks: bool = False
) -> Callable[..., Callable[..., Logits]]:
    """Return a decorator that jits a function of `(logits, hyperparameter)` and validates both arguments.

    The decorated function receives float32 logits, and its hyperparameter broadcast to [*batch, 1].

    Args:
        min_value: Inclusive lower bound of the hyperparameter. A traced value is checked only under the debugging
            decorator `rage.checked`.
        max_value: Inclusive upper bound of the hyperparameter.
        dtype: The type to which the hyperparameter is cast.
        process_in_row_chunks: Whether to process a batch in chunks of rows, so that a function that makes many
            passes over the logits stays within the CPU cache.
    """

    def decorate(filter_fn: Callable[[Logits, Array], Logits]) -> Callable[..., Logits]:
        """Wrap `filter_fn(logits, hyperparameter)` in `jax.jit` and in range checks of its hyperparameter."""
        name = filter_fn.__name__.lstrip("_")

        @jax.jit
        def apply_jitted(logits: Logits, hyperparameter: Array) -> Logits:
            """Call `filter_fn` on float32 `logits`, with `hyperparameter` broadcast to [*batch, 1]."""
            logits = as_logits(logits)
            is_in_range = (min_value <= hyperparameter) & (hyperparameter <= jnp.float32(max_value))
            assert_invariant(is_in_range, f"{name} is out of range")
            row_values = per_row(hyperparameter, logits)
            if not process_in_row_chunks or logits.ndim != 2:
                return filter_fn(logits, row_values)
            return map_row_chunks(filter_fn, LOGITS_CHUNK_SIZE // logits.shape[-1], logits, row_values)

        @functools.wraps(filter_fn)
        def validate_and_apply(logits: Logits, *args: Setting, **kwargs: Setting) -> Logits:
            """Check the hyperparameter, passed by position or by name, before tracing. Then apply the filter."""
            _, hyperparameter = inspect.signature(filter_fn).bind(logits, *args, **kwargs).args
            return apply_jitted(jnp.asarray(logits), validate_range(name, hyperparameter, min_value, max_value, dtype))

        return validate_and_apply

    return decorate


def mask_logits(logits: Logits, keep_mask: Array) -> Logits:
    """Set `logits` to -inf where `keep_mask` is False. NaN is preserved, so that an invalid row stays detectable."""
    return jnp.where(keep_mask | jnp.isnan(logits), logits, -jnp.inf)


def _mask_unless_disabled(is_disabled: Array, logits: Logits, compute_keep_mask: Callable[[], Array]) -> Logits:
    """Mask `logits` by `compute_keep_mask()`, except in the rows where `is_disabled` [*batch, 1] is True.

    The mask is expensive, so a CPU does not compute it if all rows are disabled.
    """
    return skip_unless(
        ~is_disabled.all(), lambda: mask_logits(logits, is_disabled | compute_keep_mask()), lambda: logits
    )


def _compute_max_logit(logits: Logits) -> Array:
    return logits.max(-1, keepdims=True)


def _compute_log_probs_and_entropy(logits: Logits) -> tuple[Array, Array]:
    """Return log_softmax(`logits`) and its entropy in nats, [*batch, 1]. Masked tokens contribute 0 to the entropy."""
    log_probs = jax.nn.log_softmax(logits)
    weighted_log_probs = jnp.where(jnp.isneginf(log_probs), 0, jnp.exp(log_probs) * log_probs)
    return log_probs, -weighted_log_probs.sum(-1, keepdims=True)


@_define_filter(min_value=0)
def temperature(logits: Logits, t: Array) -> Logits:
    """Temperature scaling: divide the logits by `t`.

    Args:
        logits: Shape [*batch, vocab_size].
        t: Non-negative temperature, a scalar or one per row. Below 1e-6, all but the greedy token are masked.

    Returns:
        float32 logits of the same shape, with -inf on masked tokens.
    """
    is_greedy = t < MIN_TEMPERATURE
    # `best(logits, 1)[1]` is the argmax. It is skipped if no row needs it, and the zeros are then unused.
    greedy_token_ids = skip_unless(is_greedy.any(), lambda: best(logits, k=1)[1], lambda: jnp.zeros(t.shape, jnp.int32))
    scaled_logits = logits / jnp.where(is_greedy, 1, t)
    return mask_logits(scaled_logits, ~is_greedy | (make_index_grid(logits) == greedy_token_ids))


def top_k(logits: Logits, k: Setting) -> Logits:
    """Top-k truncation: keep exactly the `k` most probable tokens. Ties go to the lower token id.

    Args:
        logits: Shape [*batch, vocab_size].
        k: Number of tokens to keep; 0 keeps all. A Python int is static: it is faster, but each value compiles
            separately. An array is traced, and may have one value per row.

    Returns:
        float32 logits of the same shape, with -inf on masked tokens.
    """
    if isinstance(k, int):
        static_k = int(validate_range("top_k", k, low=0, dtype=np.int32))
        return _apply_static_top_k(jnp.asarray(logits), static_k)
    # A traced `k` cannot be an array size, so it needs a threshold search.
    return _top_k(logits, k)


@functools.partial(jax.jit, static_argnums=1)
def _apply_static_top_k(logits: Logits, k: int) -> Logits:
    """Mask all but the `k` highest logits of each row, with ties going to the lower id. A `k` of 0 masks nothing."""
    logits = as_logits(logits)
    if not 0 < k < logits.shape[-1]:
        return logits
    top_logits, top_token_ids = best(logits, k)  # `best` is top-k, in descending order.
    kth_logit = top_logits[..., -1:]
    wins_tie = (logits == kth_logit) & (make_index_grid(logits) <= top_token_ids[..., -1:])
    return mask_logits(logits, (logits > kth_logit) | wins_tie)


@_define_filter(min_value=0, dtype=np.int32, process_in_row_chunks=True)
def _top_k(logits: Logits, k: Array) -> Logits:
    """Keep each row's `k` [*batch, 1] highest logits, or all if it is 0, and set the others to -inf.

    `lax.top_k` needs a static `k`, so `mask_top_mass` selects the highest logits until weights of 1 each sum to `k`.
    """
    return _mask_unless_disabled(k == 0, logits, lambda: mask_top_mass(logits, jnp.ones_like(logits), k))


@_define_filter(min_value=0, max_value=1, process_in_row_chunks=True)
def top_p(logits: Logits, p: Array) -> Logits:
    """Nucleus truncation: keep the smallest set of most probable tokens whose total probability is at least `p`.

    Ties go to the lower token id.

    Args:
        logits: Shape [*batch, vocab_size].
        p: Probability mass in [0, 1], a scalar or one per row. 0 keeps only the greedy token, and 1 keeps all.

    Returns:
        float32 logits of the same shape, with -inf on masked tokens.
    """
    weights = compute_unnormalized_probs(logits)

    def compute_keep_mask() -> Array:
        """Select the highest `weights`, the unnormalized probabilities, up to the fraction `p` of their sum."""
        return mask_top_mass(weights, weights, p * weights.sum(-1, keepdims=True))

    return _mask_unless_disabled(p == 1, logits, compute_keep_mask)


@_define_filter(min_value=0, max_value=1)
def min_p(logits: Logits, p: Array) -> Logits:
    """Min-p truncation: keep the tokens whose probability is at least `p` times the highest probability.

    Args:
        logits: Shape [*batch, vocab_size].
        p: Ratio in [0, 1], a scalar or one per row. 0 keeps all tokens.

    Returns:
        float32 logits of the same shape, with -inf on masked tokens.
    """
    return mask_logits(logits, logits - _compute_max_logit(logits) >= jnp.log(p))


@_define_filter(min_value=0, max_value=1, process_in_row_chunks=True)
def typical(logits: Logits, mass: Array) -> Logits:
    """Locally typical truncation: keep the tokens whose surprisal, -log p, is closest to the entropy.

    Tokens are added in order of that distance until their total probability is at least `mass`. The most probable
    token may be masked.

    Args:
        logits: Shape [*batch, vocab_size].
        mass: Probability mass in [0, 1], a scalar or one per row. 1 keeps all tokens.

    Returns:
        float32 logits of the same shape, with -inf on masked tokens.
    """
    log_probs, entropy = _compute_log_probs_and_entropy(logits)

    def compute_keep_mask() -> Array:
        """Select tokens by increasing |surprisal - entropy| until their probabilities sum to at least `mass`."""
        typicality = -jnp.abs(log_probs + entropy)
        return mask_top_mass(typicality, jnp.exp(log_probs), mass)

    return _mask_unless_disabled(mass == 1, logits, compute_keep_mask)


@_define_filter(min_value=0, max_value=1)
def epsilon(logits: Logits, floor: Array) -> Logits:
    """Epsilon truncation: keep the tokens whose probability is at least `floor`, and always the most probable.

    Args:
        logits: Shape [*batch, vocab_size].
        floor: Probability threshold in [0, 1], a scalar or one per row. 0 keeps all tokens.

    Returns:
        float32 logits of the same shape, with -inf on masked tokens.
    """
    reaches_floor = jax.nn.log_softmax(logits) >= jnp.log(floor)
    return mask_logits(logits, reaches_floor | (logits == _compute_max_logit(logits)))


@_define_filter(min_value=0, max_value=1)
def eta(logits: Logits, floor: Array) -> Logits:
    """Eta truncation: keep the tokens whose probability is at least min(floor, sqrt(floor) * exp(-entropy)).

    The most probable token is always kept.

    Args:
        logits: Shape [*batch, vocab_size].
        floor: Upper bound of the threshold, in [0, 1], a scalar or one per row. 0 keeps all tokens.

    Returns:
        float32 logits of the same shape, with -inf on masked tokens.
    """
    _, entropy = _compute_log_probs_and_entropy(logits)
    threshold = jnp.minimum(floor, jnp.sqrt(floor) * jnp.exp(-entropy))
    return epsilon(logits, threshold[..., 0])


@_define_filter(min_value=0)
def top_n_sigma(logits: Logits, n: Array) -> Logits:
    """Top-n-sigma truncation: keep the tokens whose logit is within `n` standard deviations of the highest logit.

    Args:
        logits: Shape [*batch, vocab_size]. Masked tokens are excluded from the standard deviation.
        n: Non-negative number of standard deviations, a scalar or one per row.

    Returns:
        float32 logits of the same shape, with -inf on masked tokens.
    """
    standard_deviation = jnp.std(logits, -1, keepdims=True, where=jnp.isfinite(logits))
    return mask_logits(logits, logits >= _compute_max_logit(logits) - n * standard_deviation)
