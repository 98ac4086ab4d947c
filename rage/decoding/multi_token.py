"""Detection of models whose `extend` accepts tokens [batch, query_length], as speculative decoding requires."""

from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from rage.core.pytree import find_nodes, map_row_settings
from rage.core.types import Model

SUPPORT_ATTRIBUTE = "supports_multi_token"


@runtime_checkable
class _CachedModel(Protocol):
    """Any pytree node with the prefill and decode methods of a `Model`."""

    def prefill(self, tokens: Any, mask: Any, steps: int) -> Any:
        """Run the prompts `tokens`, and return the last output and a KV cache with room for `steps` more tokens."""

    def extend(self, tokens: Any, cache: Any) -> Any:
        """Run one decode step on `tokens` [batch], and return its output and the updated KV `cache`."""


def find_single_token_model(model: Model) -> Any | None:
    """Return the innermost submodel of `model` that is not known to accept tokens [batch, query_length], or None.

    Speculative decoding requires the result None. A submodel is assumed to accept that shape in either case:

    - It sets `supports_multi_token = True`.
    - It wraps no other model and defines its own cache class. The decode loop later checks that this cache can be
      cropped, which implies multi-token support. That check does not cover a wrapper, which reuses the inner cache.
    """
    model_class: Any = _CachedModel  # mypy rejects a protocol where a class is expected.
    for submodel in find_nodes(model, model_class):
        is_wrapper = len(find_nodes(submodel, model_class)) > 1
        if not _declares_multi_token_support(submodel) and (is_wrapper or _has_builtin_cache(submodel)):
            return submodel
    return None


def _declares_multi_token_support(model: Any) -> bool:
    """Return `model.supports_multi_token`, or False if it is undefined or a subclass overrides the decode step.

    The attribute states that `extend` accepts several tokens per row. An inherited value does not apply to an override.
    """
    for base_class in type(model).__mro__:
        if SUPPORT_ATTRIBUTE in vars(base_class):
            return bool(getattr(model, SUPPORT_ATTRIBUTE))
        if "extend" in vars(base_class):
            break
    return False


def _has_builtin_cache(model: Model) -> bool:
    """Return whether `model`'s cache contains a built-in cache class, which implies that it wraps a built-in model.

    This detects a wrapper that calls its decoder through a closure, which a pytree traversal cannot find. The cache
    structure comes from an abstractly evaluated prefill of one token.
    """

    def is_builtin_cache(node: Any) -> bool:
        """Return whether `node` is a cache with a `rewound` (crop) method, whose class is defined in this package."""
        return hasattr(node, "rewound") and type(node).__module__.startswith("rage.")

    # Per-row hyperparameters must match the batch size of 1.
    single_row_model = map_row_settings(lambda setting: setting[:1], model)
    tokens = jax.ShapeDtypeStruct((1, 1), jnp.int32)
    mask = jax.ShapeDtypeStruct((1, 1), bool)
    _, cache = jax.eval_shape(lambda model, *prompt: model.prefill(*prompt, 1), single_row_model, tokens, mask)
    return any(map(is_builtin_cache, jax.tree.leaves(cache, is_leaf=is_builtin_cache)))
