import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import log_softmax, make_keys, make_turn, safe_log
from scipy.stats import chisquare

import rage


@pytest.mark.parametrize("vocab_size", [5, 700])
@pytest.mark.compute_bound
def test_sample_frequencies_pass_chi_square_test(vocab_size):
    logits = np.random.default_rng(0).normal(size=vocab_size).astype(np.float32)
    counts = np.bincount(rage.sample(jax.random.key(0), np.tile(logits, (40_000, 1))), minlength=vocab_size)
    assert chisquare(counts, 40_000 * np.exp(log_softmax(logits))).pvalue > 0.01


@pytest.mark.compute_bound
def test_sample_strategy_uses_and_reports_renormalized_distribution():
    probs = np.array([0.05, 0.5, 0.15, 0.3])
    sampler = rage.Sample(rage.Temperature(2), rage.TopP(0.75))
    tokens, log_probs = sampler(make_keys(20_000), make_turn(np.tile(safe_log(probs), (20_000, 1))))
    expected = np.sqrt(probs[1:]) / np.sqrt(probs[1:]).sum()
    assert 0 not in tokens
    assert chisquare(np.bincount(tokens)[1:], 20_000 * expected).pvalue > 0.01
    np.testing.assert_allclose(log_probs, np.log(expected)[tokens - 1], atol=1e-5)


def test_sample_is_unbiased_for_bfloat16_logits():
    tokens = np.asarray(rage.sample(make_keys(1000), jnp.zeros((1000, 1000), "bfloat16")))
    assert abs(tokens.mean() - 499.5) < 40
    assert len(set(tokens)) > 590


@pytest.mark.parametrize("select_tokens", [rage.greedy, lambda logits: rage.sample(make_keys(4), logits)])
def test_token_selection_returns_minus_one_for_invalid_rows(select_tokens):
    logits = np.array([[-np.inf] * 3, [1, np.nan, 5], [0, np.inf, 0], [-np.inf, -np.inf, 0]])
    assert select_tokens(logits).tolist() == [-1, -1, -1, 2]


def test_sample_matches_for_legacy_and_typed_keys():
    logits = np.zeros((9, 1000))
    assert (rage.sample(jax.random.PRNGKey(3), logits) == rage.sample(jax.random.key(3), logits)).all()
