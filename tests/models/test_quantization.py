"""`dtype="int8"`, compared with float32."""

import jax
import numpy as np
import pytest
from helpers import log_softmax

import rage
from rage.layers.linear import project
from rage.layers.quantization import dequantize, quantize
from rage.models.model_directory import compute_fingerprint

TEXT = "The river flows through the old city, and the bridge over it was built in the last century."


@pytest.fixture(scope="module")
def quantized_mini():
    return rage.load("mini", "int8")


def compute_log_probs(lm):
    tokens = np.array([lm.encode(TEXT)])
    return log_softmax(np.asarray(lm.model.forward(tokens, tokens >= 0).logits))


def test_quantize_rounds_to_half_a_step_and_keeps_zero_rows():
    weight = np.random.default_rng(0).normal(size=(2, 700, 64)) * np.arange(700)[:, None]
    quantized = quantize(weight, np.float32)
    assert quantized.values.dtype == np.int8
    assert (abs(np.asarray(dequantize(quantized)) - weight) <= abs(weight).max(-1, keepdims=True) / 253.9).all()


@pytest.mark.parametrize("num_rows", [1, 60])
def test_project_is_accurate_with_outlier_input_on_constant_column(num_rows):
    rng = np.random.default_rng(0)
    weight, inputs = rng.normal(size=(2047, 64)), rng.normal(size=(num_rows, 64)).astype(np.float32)
    weight[:, 0], inputs[:, 0] = 3 + weight[:, 0] / 100, 200
    quantized = quantize(weight, np.float32, standardize_columns=True)
    outputs = jax.jit(project)(inputs, quantized)
    np.testing.assert_allclose(outputs, inputs @ np.asarray(dequantize(quantized)).T, atol=2e-3)
    np.testing.assert_allclose(outputs, inputs @ weight.T, atol=0.4)
    assert abs(inputs @ (np.asarray(dequantize(quantize(weight, np.float32))) - weight).T).max() > 2


def test_int8_model_is_small_and_close_to_float32(mini, quantized_mini):
    num_bytes, float32_bytes = (sum(w.nbytes for w in jax.tree.leaves(lm.decoder)) for lm in (quantized_mini, mini))
    assert (quantized_mini.dtype, num_bytes <= 0.3 * float32_bytes) == ("int8", True)
    expected = compute_log_probs(mini)
    assert 0 < (np.exp(expected) * (expected - compute_log_probs(quantized_mini))).sum(-1).mean() < 2e-3


def test_int8_model_keeps_fingerprint_and_steers(mini, quantized_mini):
    assert compute_fingerprint(quantized_mini.decoder) == compute_fingerprint(mini.decoder)
    strategy = rage.steer(quantized_mini, "planet orbit telescope")
    (completion,) = rage.complete(quantized_mini, "Last week", strategy, max_new_tokens=16)
    assert any(word in completion.text for word in ("planet", "orbit", "telescope"))


def test_save_writes_dequantized_weights(quantized_mini, tmp_path):
    rage.save(quantized_mini, tmp_path)
    reloaded = rage.load(tmp_path, "float32")
    np.testing.assert_allclose(compute_log_probs(reloaded), compute_log_probs(quantized_mini), atol=1e-4)


def test_forward_does_not_dequantize_all_weights_at_once(quantized_mini):
    tokens = np.ones((1, 64), int)
    weight = quantized_mini.decoder.params["embedding"]
    compiled = jax.jit(lambda model: model.forward(tokens, tokens > 0).logits).lower(quantized_mini.model).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * weight.size
