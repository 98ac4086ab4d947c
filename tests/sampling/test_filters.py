import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import get_unmasked_ids, log_softmax, make_history, make_keys, safe_log

import rage
from rage.sampling.chain import Chain

DYADIC_LOGITS = safe_log([1 / 8, 1 / 2, 1 / 16, 1 / 4, 1 / 16])
FILTERS = [
    (rage.temperature, 0.7), (rage.top_k, 2), (rage.top_k, np.int32(2)), (rage.top_p, 0.5), (rage.min_p, 0.3),
    (rage.typical, 0.5), (rage.epsilon, 0.2), (rage.eta, 0.2), (rage.top_n_sigma, 1.0),
]  # fmt: skip


@pytest.mark.parametrize(("p", "expected"), [(0, {1}), (0.74, {1, 3}), (0.76, {0, 1, 3}), (1, {0, 1, 2, 3, 4})])
def test_top_p_keeps_token_that_crosses_threshold(p, expected):
    assert get_unmasked_ids(rage.top_p(DYADIC_LOGITS, p)) == expected


@pytest.mark.parametrize(("vocab_size", "p", "count"), [(4, 0.5, 2), (4096, 0.5, 2048), (150_000, 0.9999999, 150_000)])
def test_top_p_breaks_ties_by_lower_id_without_size_limit(vocab_size, p, count):
    assert get_unmasked_ids(rage.top_p(np.zeros(vocab_size), p)) == set(range(count))


def test_top_p_of_one_keeps_far_tail():
    assert get_unmasked_ids(rage.top_p([0.0, -200.0], 1)) == {0, 1}


@pytest.mark.parametrize("rounded", [False, True])
def test_top_k_and_top_p_match_stable_sort(rounded):
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(200, 300)) * rng.uniform(0.1, 5, (200, 1))).astype(np.float32)
    logits = logits.round() if rounded else logits  # Rounding creates many ties, and zeros of both signs.
    order = np.argsort(-logits, stable=True)
    ranks = np.argsort(order)
    k_values = rng.integers(1, 300, 200)
    p_values = rng.uniform(0, 1, 200)
    probs = np.take_along_axis(np.exp(log_softmax(logits)), order, 1)
    preceding_mass = np.take_along_axis(probs.cumsum(1) - probs, ranks, 1)
    is_unambiguous = abs(preceding_mass - p_values[:, None]) > 1e-6  # Rounding cannot move these across the threshold.
    assert (np.isfinite(rage.top_p(logits, p_values)) == (preceding_mass < p_values[:, None]))[is_unambiguous].all()
    assert (np.isfinite(rage.top_k(logits, k_values)) == (ranks < k_values[:, None])).all()
    assert (np.isfinite(rage.top_k(logits, 150)) == (ranks < 150)).all()


@pytest.mark.parametrize("k", [1, 7, 40])
def test_top_k_matches_stable_sort_on_large_vocabulary(k):
    logits = np.random.default_rng(0).normal(size=(48, 30_001)).round(1).astype(np.float32)
    logits[0, :-3] = -np.inf
    expected = np.argsort(np.argsort(-logits, stable=True)) < k
    for k_argument in (k, np.int32(k)):
        assert (np.isfinite(rage.top_k(logits, k_argument)) == (expected & np.isfinite(logits))).all()


def test_top_k_of_one_matches_greedy_on_tie():
    logits = np.tile([1.0, 3, 3, 0], (100, 1))
    assert set(rage.sample(make_keys(100), rage.top_k(logits, 1)).tolist()) == set(rage.greedy(logits).tolist()) == {1}


def test_top_k_of_zero_or_above_vocab_size_keeps_all():
    logits = np.tile([0.3, 0.1, 0.4, 0.2], (4, 1))
    assert np.isfinite(rage.top_k(logits, [0, 2, 4, 99])).sum(1).tolist() == [4, 2, 4, 4]
    assert [len(get_unmasked_ids(rage.top_k(logits[0], k))) for k in (0, 2, 4, 99)] == [4, 2, 4, 4]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("t", [0, 1e-45, 1e-38, 1e-8, 1e-4])
def test_temperature_near_zero_is_greedy(dtype, t):
    logits = rage.temperature(jnp.tile(jnp.array([[10, 11, 9]], dtype), (20, 1)), t)
    assert not np.isnan(logits).any()
    assert set(rage.sample(make_keys(20), logits).tolist()) == {1}


def test_temperature_scales_per_row():
    np.testing.assert_allclose(rage.temperature([[1.0, 2]] * 3, t=[0.5, 0, 4]), [[2, 4], [-np.inf, 2], [0.25, 0.5]])


@pytest.mark.parametrize(
    ("filters", "expected", "expected_reversed"),
    [
        ((rage.Temperature(2), rage.TopP(0.75)), {0, 1, 2}, {0, 1}),
        ((rage.Temperature(2), rage.MinP(0.2)), {0, 1, 2, 3}, {0, 1, 2}),
        ((rage.TopK(2), rage.TopP(0.6)), {0}, {0, 1}),
    ],
)
def test_chain_applies_filters_in_argument_order(filters, expected, expected_reversed):
    logits = safe_log([[0.5, 0.3, 0.15, 0.05]])
    assert get_unmasked_ids(Chain(*filters)(logits, make_history([[0]]))) == expected
    assert get_unmasked_ids(Chain(*filters[::-1])(logits, make_history([[0]]))) == expected_reversed


@pytest.mark.parametrize("extra_probs", [[], [0]])
@pytest.mark.parametrize(("mass", "expected"), [(0.2, {1}), (0.3, {1, 2}), (0.5, {0, 1, 2})])
def test_typical_can_mask_most_probable_token(mass, expected, extra_probs):
    assert get_unmasked_ids(rage.typical(safe_log([0.4, 0.25, 0.2, 0.15, *extra_probs]), mass)) == expected


def test_min_p_threshold_is_relative_to_max_probability():
    assert [get_unmasked_ids(rage.min_p(DYADIC_LOGITS, p)) for p in (0.24, 0.26)] == [{0, 1, 3}, {1, 3}]


def test_top_n_sigma_ignores_masked_tokens():
    logits = np.random.default_rng(0).normal(size=(50, 40)).astype(np.float32)
    expected = logits >= logits.max(1, keepdims=True) - 1.5 * logits.astype(float).std(1, keepdims=True)
    padded = np.pad(logits, ((0, 0), (0, 5)), constant_values=-np.inf)
    assert (np.isfinite(rage.top_n_sigma(padded, 1.5))[:, :40] == expected).all()


@pytest.mark.parametrize(("filter_fn", "value"), FILTERS)
def test_filters_accept_any_batch_axes_and_never_sort(filter_fn, value):
    logits = np.random.default_rng(0).normal(size=(2, 3, 50)).astype(np.float32)
    batched_output = filter_fn(logits, value)
    np.testing.assert_allclose(batched_output[1, 2], filter_fn(logits[1, 2], value), rtol=1e-6)
    np.testing.assert_allclose(
        batched_output, jax.vmap(lambda row_logits: filter_fn(row_logits, value))(logits), rtol=1e-6
    )
    assert " sort[" not in str(jax.make_jaxpr(lambda row_logits: filter_fn(row_logits, value))(logits))


@pytest.mark.parametrize(("filter_fn", "value"), FILTERS)
def test_filters_preserve_nan(filter_fn, value):
    assert rage.greedy(filter_fn([1.0, np.nan, 5.0], value)) == -1


@pytest.mark.parametrize("filter_fn", [rage.top_p, rage.min_p, rage.typical, rage.epsilon, rage.eta, rage.top_n_sigma])
@pytest.mark.parametrize("value", [0, 1])
def test_filters_keep_at_least_one_token(filter_fn, value):
    assert get_unmasked_ids(filter_fn(DYADIC_LOGITS, value))


@pytest.mark.parametrize(
    "call_with_invalid_value",
    [
        lambda: rage.top_k(DYADIC_LOGITS, -1), lambda: rage.top_k(DYADIC_LOGITS, 1.5),
        lambda: rage.top_p(DYADIC_LOGITS, 1.1),
        lambda: rage.temperature(DYADIC_LOGITS, -1), lambda: rage.TopK(-1), lambda: rage.TopP([0.5, -0.1]),
        lambda: rage.Temperature(float("nan")), lambda: rage.MinP(2), lambda: rage.RepetitionPenalty(0),
        lambda: rage.Bias({1: float("inf")}), lambda: rage.Beam(0), lambda: rage.Beam(10**9), lambda: rage.TopP(None),
    ],
)  # fmt: skip
def test_hyperparameters_out_of_range_are_rejected(call_with_invalid_value):
    with pytest.raises(ValueError, match="must be"):
        call_with_invalid_value()


def test_traced_top_k_handles_float32_extremes():
    logits = np.tile(np.float32([3e38, 1e-37, 1e-42, 0, -0.0, -1e-37, -3e38, -np.inf]), (8, 1))
    assert [get_unmasked_ids(row) for row in rage.top_k(logits, np.arange(1, 9))] == [
        set(range(min(k, 7))) for k in range(1, 9)
    ]
