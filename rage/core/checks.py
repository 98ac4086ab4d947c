"""Value checks: on the host for concrete arrays, and inside jitted code under `checked`."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rage.core.pytree import is_concrete, validate_range

# A JAX user context is included in jit's cache key, so a function is traced separately with and without checks.
_checks_enabled = jax.make_user_context(False)


def checked[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Enable runtime value assertions (`chex.chexify`) in `function`, for debugging.

    For example, `checked(rage.generate)(...)` also asserts that no logit is NaN. Checked code is slower.

    Args:
        function: A function that calls rage. It may be jitted.

    Returns:
        A function with the same signature that raises `AssertionError` when an invariant is violated.
    """

    @functools.wraps(function)
    def call_with_checks(*args: P.args, **kwargs: P.kwargs) -> T:
        # The closure keeps chexify from tracing the arguments, some of which are static or are not arrays.
        with _checks_enabled(True):
            return chex.chexify(lambda: function(*args, **kwargs), async_check=False)()

    return call_with_checks


def assert_invariant(condition: Array, message: str) -> None:
    """Under `checked`, fail with `message` at run time unless all elements of `condition` are true."""
    if _checks_enabled.value:
        chex.assert_trees_all_equal(jnp.all(condition), jnp.array(True), custom_message=message)


def validate_token_ids(token_ids: Any, vocab_size: int = 2**31) -> Any:
    """Return `token_ids` as int32. Raise ValueError for a concrete id outside [0, vocab_size).

    JAX would silently clamp or wrap such an index.
    """
    return validate_range("a token id", token_ids, low=0, high=vocab_size - 1, dtype=np.int32)


def validate_prompt_batch(tokens: Any, mask: Any, vocab_size: int) -> tuple[Array, Array]:
    """Check the shapes and token ids of a padded batch.

    Args:
        tokens: Token ids [batch, sequence_length].
        mask: False at padding [batch, sequence_length].
        vocab_size: Exclusive upper bound of the token ids.

    Returns:
        The int32 token ids, with 0 at padding, and the boolean mask.
    """
    # Concrete inputs stay in NumPy, so that the check runs on the host and compiles nothing.
    xp = np if is_concrete(tokens, mask) else jnp
    tokens = xp.asarray(tokens)
    mask = xp.asarray(mask, bool)
    chex.assert_rank(tokens, 2)
    chex.assert_equal_shape([tokens, mask])
    chex.assert_axis_dimension_gt(tokens, 1, 0)
    tokens = validate_token_ids(xp.where(mask, tokens, 0), vocab_size)
    # `validate_token_ids` skips traced ids. This run-time assertion covers them under `rage.checked`.
    assert_invariant(
        (tokens >= 0) & (tokens < vocab_size), f"a token id is outside the vocabulary; expected 0 to {vocab_size - 1}"
    )
    return tokens, mask
