"""Speculative decoding on models that wrap another model."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import get_token_lists, make_keys, make_letter_model, make_table_model, make_tiny_decoder

import rage
from rage.decoding.multi_token import find_single_token_model

# Token 0 is always the most probable. Without it, greedy decoding cycles through 1, 2, 3.
CYCLIC_MODEL = make_table_model(
    [[0.6, 0.3, 0.05, 0.05], [0.6, 0.05, 0.3, 0.05], [0.6, 0.05, 0.05, 0.3], [0.6, 0.3, 0.05, 0.05]]
)
CYCLIC_MODEL = jax.tree.map(jnp.asarray, CYCLIC_MODEL)  # A closure indexes the table with traced tokens.


class SingleTokenWrapper(rage.Node):
    """Masks token 0. With tokens [batch, query_length], it would mask the first position instead."""

    inner: Any
    vocab_size, context, end_tokens = 4, 64, ()

    def prefill(self, tokens, mask, steps):
        return self.mask_token(*self.inner.prefill(tokens, mask, steps))

    def extend(self, tokens, cache):
        return self.mask_token(*self.inner.extend(tokens, cache))

    def mask_token(self, step, cache):
        return step._replace(logits=step.logits.at[:, 0].set(-jnp.inf)), cache


class MultiTokenWrapper(SingleTokenWrapper):
    supports_multi_token = True

    def mask_token(self, step, cache):
        return step._replace(logits=step.logits.at[..., 0].set(-jnp.inf)), cache


class ClosureWrapper(rage.Node):
    """Calls a model that is not part of its pytree."""

    def prefill(self, tokens, mask, steps):
        return CYCLIC_MODEL.prefill(tokens, mask, steps)

    def extend(self, tokens, cache):
        return CYCLIC_MODEL.extend(tokens, cache)


class ExtendOverride(rage.Uncached):
    def extend(self, tokens, cache):
        return super().extend(tokens, cache)


class CustomCache(NamedTuple):
    lengths: Any

    def rewound(self, counts):
        return CustomCache(self.lengths - counts)


class CustomCacheModel(ClosureWrapper):
    def prefill(self, tokens, mask, steps):
        return CYCLIC_MODEL.prefill(tokens, mask, steps)[0], CustomCache(mask.sum(1))


def generate_speculatively(model):
    """Return 6 greedy tokens after the prompt [1, 2, 3], from speculative decoding with n-gram drafts."""
    batch = rage.pad_left([[1, 2, 3]])
    return get_token_lists(rage.generate(make_keys(1), model, rage.Speculative(rage.Greedy()), *batch, 6))


def test_generate_falls_back_to_non_speculative_decoding_for_single_token_wrapper():
    with pytest.warns(UserWarning, match="SingleTokenWrapper"):
        assert generate_speculatively(SingleTokenWrapper(CYCLIC_MODEL)) == [[1, 2, 3] * 2]


def test_complete_falls_back_to_non_speculative_decoding_for_single_token_wrapper():
    strategy = rage.Speculative(rage.Using(SingleTokenWrapper(CYCLIC_MODEL), rage.Greedy()))
    with pytest.warns(UserWarning, match="SingleTokenWrapper"):
        (completion,) = rage.complete(make_letter_model(np.eye(4), "abcd"), "bcdbcd", strategy, max_new_tokens=9)
    assert completion.text == "bcd" * 3


@pytest.mark.filterwarnings("error")
def test_generate_speculates_on_declared_wrapper():
    assert generate_speculatively(MultiTokenWrapper(CYCLIC_MODEL)) == [[1, 2, 3] * 2]


def test_find_single_token_model_accepts_builtin_models_and_custom_caches():
    guided = rage.Guided(rage.SoftPrompt(make_tiny_decoder(), np.zeros((1, 16))), [1], [1], 2)
    for model in (CYCLIC_MODEL, guided, CustomCacheModel()):
        assert find_single_token_model(model) is None


def test_find_single_token_model_finds_nested_and_indirect_wrappers():
    nested = rage.Guided(SingleTokenWrapper(CYCLIC_MODEL), [1], [1], 2)
    models = nested, ClosureWrapper(), ExtendOverride(CYCLIC_MODEL.function, 4)
    expected = [SingleTokenWrapper, ClosureWrapper, ExtendOverride]
    assert [type(find_single_token_model(model)) for model in models] == expected
