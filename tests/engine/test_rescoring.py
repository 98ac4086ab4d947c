"""Deferred scoring of steered completions under the unsteered model."""

import pickle

import numpy as np
import pytest
from helpers import log_softmax

import rage
from rage.engine import rescoring

PROMPTS = ["Last week", "The most important thing"]


def assert_scored_by(model, lm, completion):
    """Assert that the log-probabilities and ranks of `completion` match a forward pass of `model`."""
    tokens = lm.encode(completion.prompt) + completion.tokens
    logits = model.forward(*rage.pad_left([tokens], 32)).logits[0, -len(completion.tokens) - 1 : -1]
    distributions = log_softmax(logits)
    expected = distributions[np.arange(len(logits)), completion.tokens]
    np.testing.assert_allclose(completion.log_probs, expected, atol=1e-3)
    assert completion.ranks == (1 + (distributions > expected[:, None]).sum(1)).tolist()


@pytest.mark.parametrize(
    "create_strategy",
    [
        lambda lm: rage.steer(lm, ["football", "planet"]),
        lambda lm: rage.Beam(2, energy=rage.steer(lm, "planet")),
        lambda lm: rage.guidance(lm, "planet", 2.0, rage.Sample()),
        lambda lm: rage.activation_steering(lm, "planet", 0.8, rage.Sample()),
    ],
)
def test_steered_completions_report_scores_of_loaded_model(mini, create_strategy):
    for completion in rage.complete(mini, PROMPTS, create_strategy(mini), max_new_tokens=6, n=2):
        assert_scored_by(mini.model, mini, completion)


def test_steered_override_reports_scores_of_each_prompts_override(mini):
    vectors = np.random.default_rng(0).normal(size=(2, 192)).astype(np.float32)
    strategy = rage.Using(mini.decoder.editing(0, rage.Nudge(vectors)), rage.steer(mini, "planet"))
    for index, completion in enumerate(rage.complete(mini, PROMPTS, strategy, max_new_tokens=6, n=2)):
        assert_scored_by(mini.decoder.editing(0, rage.Nudge(vectors[index // 2])), mini, completion)


def test_scores_are_computed_once_on_first_access(mini, monkeypatch):
    batch_sizes = []
    score_in_windows = rescoring.score_in_windows

    def record_call(model, sequences, *arguments, **options):
        batch_sizes.append(len(sequences))
        return score_in_windows(model, sequences, *arguments, **options)

    monkeypatch.setattr(rescoring, "score_in_windows", record_call)
    first, second = rage.complete(mini, PROMPTS, rage.steer(mini, ["football", "planet"]), max_new_tokens=6)
    assert first.text
    assert batch_sizes == []
    serialized = pickle.dumps(first)
    assert len(serialized) < 2000
    assert pickle.loads(serialized) == first
    assert len(second.to_dict()["ranks"]) == len(second.tokens)
    assert batch_sizes == [2]
