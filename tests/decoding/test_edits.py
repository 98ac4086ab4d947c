"""Edits by layer and position, in generation and in scoring."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import get_token_lists, log_softmax, make_keys, make_letter_model, make_random_table, make_tiny_decoder

import rage
from rage.decoding.sliding_window import score_in_windows
from rage.engine.runner import ModelRunner

VECTORS = np.random.default_rng(0).normal(0, 3, (3, 16)).astype(np.float32)
PROMPTS = [[1, 2], [1, 2, 3, 4], [1, 2], [1]]  # Includes a duplicate, and prefixes of a longer prompt.
PROMPT_LENGTHS = [len(prompt) for prompt in PROMPTS]


def add_count_scaled_vector(residual, counts):
    """Add `VECTORS[0]`, scaled by each row's number of generated tokens, to `residual` [batch, hidden_size]."""
    return residual + counts[:, None] * VECTORS[:1]


def compute_reference_logits(tokens, additions):
    """Compute logits in NumPy after adding `additions` [sequence_length, hidden_size] to the last block's output."""
    decoder = make_tiny_decoder()
    residual = decoder.reading(1).forward(*rage.pad_left([tokens])).latent[0, -len(tokens) :] + additions
    norm = jax.tree.map(np.asarray, decoder.params["final_norm"])
    normalized = (residual - residual.mean(-1, keepdims=True)) / residual.std(-1, keepdims=True)
    return (normalized * norm["scale"][None] + norm["bias"][None]) @ decoder.head.T


@pytest.mark.parametrize(
    ("edit", "positions", "weights"),
    [
        (rage.Nudge(VECTORS[0]), "reply", [0, 0, 1, 1, 1, 1]),
        (rage.Nudge(VECTORS[0]), "prompt", [1, 1, 1, 0, 0, 0]),
        (add_count_scaled_vector, "all", [0, 0, 0, 1, 2, 3]),
        (rage.Nudge(VECTORS[0], starts=(2,)), "all", [0, 0, 0, 0, 1, 1]),
        (rage.Nudge(np.outer([3, 2], VECTORS[0]).ravel(), starts=(3, 1)), "all", [0, 0, 0, 2, 2, 3]),
    ],
)
def test_editing_applies_at_expected_positions(edit, positions, weights):
    model = make_tiny_decoder().editing(1, edit, positions)
    prompt = [5, 6, 7]
    generation = rage.generate(make_keys(1), model, rage.Sample(), *rage.pad_left([prompt]), 4)
    tokens = prompt + get_token_lists(generation)[0]
    expected = log_softmax(compute_reference_logits(tokens[:-1], np.outer(weights, VECTORS[0])))[range(6), tokens[1:]]
    np.testing.assert_allclose(generation.log_probs[0], expected[2:], atol=1e-3)
    right_padded = np.array([[*tokens, 0, 0]]), np.arange(9)[None] < 7
    np.testing.assert_allclose(rage.score(model, *right_padded, 3).log_probs[0, 1:7], expected, atol=1e-3)


def test_editing_applies_to_every_listed_layer():
    decoder = make_tiny_decoder()
    batch = rage.pad_left(PROMPTS)
    params = jax.tree.map(np.array, decoder.params)
    for layer in range(2):
        params[f"block_{layer}"]["down"]["bias"] += VECTORS[0]
    expected = decoder.replace(params=params).forward(*batch).logits[:, -1]
    actual = decoder.editing([0, 1], rage.Nudge(VECTORS[0])).forward(*batch).logits[:, -1]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("vector", [VECTORS[0], VECTORS[[0, 1, 2, 0]]])
def test_packed_prefill_matches_padded_prefill_under_reply_edit(vector):
    model = make_tiny_decoder().editing(0, rage.Nudge(vector), "reply")
    batch = rage.pad_left(PROMPTS)
    actual, packed_cache, _ = ModelRunner().prefill(model, *batch, 2)
    expected, padded_cache = model.prefill(*batch, 2)
    np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-3)
    actual, _ = model.extend(np.arange(4), packed_cache)
    expected, _ = model.extend(np.arange(4), padded_cache)
    np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-3)


@pytest.mark.parametrize(
    "wrap_decoder",
    [
        lambda decoder: rage.SoftPrompt(decoder, jnp.asarray(VECTORS)),
        lambda decoder: rage.Guided(decoder, [1, 8, 9], [1, 1, 1], [2, 1, 0.5, 3], start_token=1),
    ],
)
def test_score_matches_generation_through_wrapper(wrap_decoder):
    model = wrap_decoder(
        make_tiny_decoder().editing(0, rage.Nudge(VECTORS[1]), "reply").editing(0, add_count_scaled_vector)
    )
    generation = rage.generate(make_keys(4), model, rage.Sample(), *rage.pad_left(PROMPTS), 3)
    sequences = [prompt + reply for prompt, reply in zip(PROMPTS, get_token_lists(generation), strict=True)]
    scores = jax.jit(rage.score)(model, *rage.pad_left(sequences), np.array(PROMPT_LENGTHS))
    np.testing.assert_allclose(scores.log_probs[:, -3:], generation.log_probs, atol=1e-3)
    window_scores = score_in_windows(model, sequences, prompt_lengths=PROMPT_LENGTHS)
    np.testing.assert_allclose([row.log_probs[-3:] for row in window_scores], generation.log_probs, atol=1e-3)


def test_sliding_log_probs_keeps_counts_and_row_settings_across_windows():
    tokens = [0, 3, 4, 5, 6, 7, 8, 9]
    strengths = [1.0, -2.0]
    nudge = rage.Nudge(VECTORS[0], strengths, starts=(4,))
    rows = rage.sliding_log_probs(make_tiny_decoder().editing(1, nudge), [tokens, tokens], 4, 2, 0, prompt_lengths=3)
    for actual, strength in zip(rows, strengths, strict=True):
        logits = compute_reference_logits([0, 7, 8], strength * np.outer([0, 0, 1], VECTORS[0]))
        np.testing.assert_allclose(actual[-2:], log_softmax(logits)[[1, 2], [8, 9]], atol=1e-3)


def test_text_log_probs_matches_generation_under_reply_edit():
    lm = make_letter_model(make_random_table(0, 23), "abcdefghijklmnopqrstuvw")
    lm = dataclasses.replace(lm, model=make_tiny_decoder().editing(0, rage.Nudge(VECTORS[:2]), "reply"))
    generation = rage.generate(make_keys(2), lm.model, rage.Sample(), *rage.pad_left(PROMPTS[:2]), 3)
    actual = rage.text_log_probs(
        lm, [lm.tokenizer.decode(reply) for reply in get_token_lists(generation)], ["bc", "bcde"]
    )
    np.testing.assert_allclose(actual, generation.log_probs, atol=1e-3)


def test_score_gradient_under_reply_edit_matches_finite_difference():
    def compute_total_log_prob(strength):
        model = make_tiny_decoder().editing(0, rage.Nudge(VECTORS[0], strength), "reply")
        return rage.score(model, *rage.pad_left([[1, 2, 3, 4]]), 2).log_probs.sum()

    expected = (compute_total_log_prob(0.51) - compute_total_log_prob(0.49)) / 0.02
    assert abs(expected) > 0.1
    np.testing.assert_allclose(jax.grad(compute_total_log_prob)(0.5), expected, rtol=0.02)


def test_score_requires_prompt_lengths_only_for_position_dependent_edits():
    decoder = make_tiny_decoder()
    batch = rage.pad_left([[1, 2, 3]])
    for edit in (rage.Nudge(VECTORS[0], starts=(0,)), jax.jit(lambda residual, counts: -residual)):
        jax.eval_shape(rage.score, decoder.editing(0, edit), *batch)
    for arguments in (
        (add_count_scaled_vector,),
        (rage.Nudge(VECTORS[0], starts=(1,)),),
        (rage.Nudge(VECTORS[0]), "reply"),
    ):
        with pytest.raises(ValueError, match="prompt_lengths is None"):
            rage.score(decoder.editing(0, *arguments), *batch)
    for prompt_lengths in (4, -1, [1, 2]):
        with pytest.raises(ValueError, match="prompt_lengths"):
            rage.score(decoder, *batch, prompt_lengths)


@pytest.mark.parametrize(("layer", "positions"), [([], "all"), ([0, 2], "all"), (0, "answer")])
def test_editing_rejects_invalid_arguments(layer, positions):
    with pytest.raises(ValueError, match=r"layer|positions"):
        make_tiny_decoder().editing(layer, add_count_scaled_vector, positions)
