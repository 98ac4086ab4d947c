"""Batched extraction of residual-stream activations."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import make_tiny_decoder

from rage.steering.activations import extract_activations
from rage.steering.example_target import RIDGE_COEFFICIENT, _fit_word_direction

TOKEN_LISTS = [[1, 2, 3], [1, 2, 4, 5], [6], [7, 8, 9], [3, 2, 1, 4]]


@pytest.mark.parametrize("span_lengths", [None, [2, 4, 1, 1, 3]], ids=["last_token", "span_mean"])
def test_extract_activations_matches_unpadded_forward_passes(span_lengths):
    decoder = make_tiny_decoder()
    activations = extract_activations(decoder, TOKEN_LISTS, 0, span_lengths, batch_size=2, with_logits=not span_lengths)
    assert len(activations.residuals) == len(activations.logits) == len(TOKEN_LISTS)
    for index, token_ids in enumerate(TOKEN_LISTS):
        output = decoder.reading(0).forward(np.array([token_ids]), np.ones((1, len(token_ids)), bool))
        span_length = 1 if span_lengths is None else span_lengths[index]
        np.testing.assert_allclose(activations.residuals[index], output.latent[0, -span_length:].mean(0), atol=1e-4)
        if span_lengths is None:
            np.testing.assert_allclose(activations.logits[index], output.logits[0, -1], atol=1e-4)


@pytest.mark.parametrize("num_texts", [3, 20], ids=["fewer_texts_than_features", "more_texts_than_features"])
def test_word_direction_matches_fisher_discriminant(num_texts):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(30, 12))
    word_space = SimpleNamespace(word_ids=np.arange(30), embed_tokens=vectors.__getitem__)
    classes = rng.integers(0, 30, (2, num_texts, 4))
    positive, negative = vectors[classes].sum(2) / 2
    covariance = np.cov(positive.T, bias=True) + np.cov(negative.T, bias=True)
    ridge = RIDGE_COEFFICIENT * np.trace(covariance) / 12 * np.eye(12)
    expected = np.linalg.solve(covariance + ridge, positive.mean(0) - negative.mean(0))
    np.testing.assert_allclose(_fit_word_direction(word_space, *classes.tolist()), expected, atol=1e-5)
