"""Top-k and top-mass selection without sorting the vocabulary, which on a CPU costs more than a decode step."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from rage.backend.cpu_kernels import apply_cpu_barrier, skip_unless
from rage.core.profile import get_profile

type Scores = Float[Array, "*batch size"]

BLOCK_SIZE = 64  # Number of adjacent scores that the two-level top-k represents by their maximum.
MIN_BLOCKS_PER_K = 8  # The two-level top-k is used for rows of at least `MIN_BLOCKS_PER_K * k` blocks.
FLOAT32_BITS = 32
SIGN_BIT = 1 << 31


def make_index_grid(scores: Array) -> Int[Array, "*batch size"]:
    """Return an int32 array with the shape of `scores` that holds each element's index along the last axis."""
    return lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 1)


def compute_unnormalized_probs(logits: Scores) -> Scores:
    """Return exp(logits - max(logits)). The maximum maps to exactly 1, so equal logits sum without rounding."""
    return jnp.exp(logits - logits.max(-1, keepdims=True))


def take_per_row(values: Array, indices: Int[Array, "*batch"]) -> Array:
    """Gather one element from the last axis of each row of `values` [*batch, size], giving [*batch]."""
    return jnp.take_along_axis(values, indices[..., None], -1)[..., 0]


def best(scores: Scores, k: int) -> tuple[Float[Array, "*batch k"], Int[Array, "*batch k"]]:
    """Top-k values and indices along the last axis, like `jax.lax.top_k` but faster on long rows on a CPU.

    A long row is first reduced to the `k` blocks of `BLOCK_SIZE` scores with the highest maxima.

    Args:
        scores: Floats of shape [*batch, size].
        k: Number of scores to select in each row. It must be a Python int, at most `size`.

    Returns:
        The `k` highest scores in descending order, and their indices, both [*batch, k]. Ties go to the lower index.
    """
    flat_scores = scores.reshape(-1, scores.shape[-1])
    if flat_scores.shape[1] < MIN_BLOCKS_PER_K * k * BLOCK_SIZE:
        values, indices = _select_top_k_directly(flat_scores, k)
    else:
        values, indices = _select_top_k_by_blocks(flat_scores, k)
    output_shape = (*scores.shape[:-1], k)
    return values.reshape(output_shape), indices.reshape(output_shape)


def _select_top_k_directly(scores: Float[Array, "batch size"], k: int) -> tuple[Array, Array]:
    """Return the values and indices [batch, k] of each row's `k` highest scores, by one `lax.top_k`."""
    without_negative_zeros = jnp.where(scores == 0, 0, scores)  # lax.top_k would rank 0.0 above -0.0.
    values, indices = lax.top_k(without_negative_zeros, k)
    # Without a barrier, XLA may merge a later slice into top_k and emit a full sort.
    # Each result has a separate barrier, because one around both aborts XLA on several devices.
    return apply_cpu_barrier(values), apply_cpu_barrier(indices)


def _select_top_k_by_blocks(scores: Float[Array, "batch size"], k: int) -> tuple[Array, Array]:
    """Return the values and indices [batch, k] of each row's `k` highest scores, by a two-level search.

    The top `k` scores lie in the `k` blocks with the highest maxima, and maxima are far cheaper than `lax.top_k`.
    """
    batch_size, size = scores.shape
    window = (1, BLOCK_SIZE)
    padding = ((0, 0), (0, -size % BLOCK_SIZE))
    block_maxima = lax.reduce_window(scores, -jnp.inf, lax.max, window, window, padding)
    # `best` is top-k: it returns values and indices.
    _, block_indices = best(block_maxima, k)
    block_indices = jnp.sort(block_indices)  # Ascending order makes ties go to the lower index.

    offsets = jnp.arange(BLOCK_SIZE)[None, None]
    candidate_indices = (block_indices[..., None] * BLOCK_SIZE + offsets).reshape(batch_size, -1)
    candidate_scores = jnp.take_along_axis(scores, candidate_indices, 1, mode="fill", fill_value=-jnp.inf)
    values, selected_indices = best(candidate_scores, k)
    return values, jnp.take_along_axis(candidate_indices, selected_indices, 1)


def mask_top_mass(scores: Scores, weights: Scores, target_mass: Float[Array, "*batch 1"]) -> Bool[Array, "*batch size"]:
    """Select the smallest non-empty set of highest-scoring elements whose `weights` sum to at least `target_mass`.

    The lowest selected score is computed by a search over the float32 values, a few bits at a time.

    Returns:
        A mask that is True on the selected elements. Among equal scores, lower indices are selected first.
    """
    target_mass = jnp.maximum(target_mass, jnp.finfo(jnp.float32).tiny)  # A target of 0 selects one element.

    def sum_weights(mask: Array) -> Array:
        return jnp.where(mask, weights, 0).sum(-1, keepdims=True)

    bits_per_pass = get_profile().threshold_bits_per_pass

    def set_next_digit(pass_index: Array, ordinal: Array) -> Array:
        """Set the next `bits_per_pass` bits of the threshold `ordinal` to the highest value that keeps the mass."""
        unit = jnp.uint32(1) << (FLOAT32_BITS - bits_per_pass * (pass_index + 1)).astype(jnp.uint32)
        trial_thresholds = [_convert_ordinal_to_float(ordinal + digit * unit) for digit in range(1, 2**bits_per_pass)]
        reaches_target = [sum_weights(scores >= threshold) >= target_mass for threshold in trial_thresholds]
        return ordinal + unit * jnp.stack(reaches_target).sum(0, dtype=jnp.uint32)

    num_passes = FLOAT32_BITS // bits_per_pass
    threshold_ordinal = lax.fori_loop(0, num_passes, set_next_digit, jnp.zeros(target_mass.shape, jnp.uint32))
    threshold = _convert_ordinal_to_float(threshold_ordinal)
    is_above = scores > threshold
    is_tied = scores == threshold

    def break_ties() -> Array:
        """Select the elements above the threshold, then tied ones in index order until `target_mass` is reached."""
        tied_weights = jnp.where(is_tied, weights, 0)
        preceding_tied_mass = jnp.cumsum(tied_weights, -1) - tied_weights
        return is_above | (is_tied & (sum_weights(is_above) + preceding_tied_mass < target_mass))

    # A CPU skips the cumulative sum unless a row has several scores at its threshold.
    has_ties = (is_tied.sum(-1) > 1).any()
    return skip_unless(has_ties, break_ties, lambda: is_above | is_tied)


def _convert_ordinal_to_float(ordinal: UInt32[Array, "..."]) -> Float[Array, "..."]:
    """Map uint32 to float32 monotonically, so that a binary search over integers is one over floats.

    The NaN bit patterns at the two ends map to -inf and inf. Subnormal values map to 0, because only some kernels
    distinguish them from 0.
    """
    sign_bit = jnp.uint32(SIGN_BIT)
    is_negative = ordinal < sign_bit
    value = lax.bitcast_convert_type(jnp.where(is_negative, ~ordinal, ordinal ^ sign_bit), jnp.float32)
    value = jnp.where(jnp.isnan(value), jnp.where(is_negative, -jnp.inf, jnp.inf), value)
    return jnp.where(jnp.abs(value) < jnp.finfo(jnp.float32).tiny, 0, value)
