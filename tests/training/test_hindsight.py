"""Hindsight goals, the sampled softmax, and fitting a lookahead predictor."""

import dataclasses
import json

import flax.linen as nn
import numpy as np
import pytest
from flax import nnx

import rage
from rage.models.lookahead import WINDOW_LENGTH
from rage.models.lookahead_network import describe_predictor
from rage.models.world_model import Whitener
from rage.training import fit_lookahead, optimize
from rage.training.hindsight_goals import TOPIC_SPAN, TokenProperties, sample_goals

SEPARATOR, FUNCTION_WORD, SUFFIX = range(3)
PROPERTIES = TokenProperties(
    surprisals=np.array([np.inf, *np.linspace(2, 12, 39)]),
    starts_word=np.arange(40) > SUFFIX,
    continues_word=np.arange(40) == SUFFIX,
)
LENGTH = 70


@pytest.mark.parametrize("horizon", ["words", "topics"])
def test_sample_goals_matches_definition(horizon):
    rng = np.random.default_rng(0)
    targets = rng.choice([*range(40), FUNCTION_WORD, *[SUFFIX] * 8], (20, LENGTH + 60))
    goals = sample_goals(rng, targets, LENGTH, horizon, PROPERTIES)
    selected = np.argwhere(goals.is_pending.any(1))
    assert len(selected) > 30
    for row, word_index in selected:
        text = targets[row].tolist()
        word = [token for token in goals.words[row, word_index] if token >= 0]
        start, *_ = positions = np.flatnonzero(goals.is_pending[row, :, word_index]).tolist()
        if horizon == "words":
            word_starts = [column for column in range(start + 1, len(text)) if text[column] != SUFFIX]
            span = word_starts[: int(goals.budgets[row, start]) - 1]
            assert positions == [start]
        else:
            end = min(start + WINDOW_LENGTH, LENGTH)
            span = range(end, end + TOPIC_SPAN)
            assert positions == list(range(start, end)) and start % WINDOW_LENGTH == 0 and word[0] > SUFFIX
        column = next(column for column in span if text[column : column + len(word)] == word)
        assert SEPARATOR not in text[start + 1 : column + 1]
        assert set(word[1:]) <= {SUFFIX}
    assert np.mean(goals.words[goals.is_pending.any(1)][:, 0]) > 26  # Rare tokens, with high ids, are preferred.


def test_sample_candidates_estimates_normalizer_without_bias():
    rng = np.random.default_rng(0)
    values = rng.exponential(size=40)
    estimates = []
    for _ in range(3000):
        token_ids, log_weights = fit_lookahead.sample_candidates(rng, PROPERTIES.surprisals, [5, 39], 20)
        assert log_weights[np.isin(token_ids, [5, 39])].tolist() == [0, 0]
        estimates.append(values[token_ids] @ np.exp(log_weights))
    assert np.mean(estimates) == pytest.approx(values.sum(), rel=0.04)


class LinenTable(nn.Module):
    @nn.compact
    def __call__(self, states, goals):
        return nn.Dense(48, kernel_init=nn.initializers.zeros)(goals)


class NnxTable(nnx.Module):
    def __init__(self, use_bias=True):
        self.layer = nnx.Linear(256, 48, use_bias=use_bias, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))

    def __call__(self, states, goals):
        return self.layer(goals)


def test_fit_learns_topics_with_custom_predictor_and_resumes(tang, tmp_path, monkeypatch):
    """Each document draws its characters from one of two sets, so any of its later words reveals the set."""
    rng = np.random.default_rng(0)
    character_sets = ["山水云风", "人酒花月"]
    corpus_path = tmp_path / "text.txt"
    documents = ["".join(rng.choice(list(character_sets[index % 2]), 400)) for index in range(60)]
    corpus_path.write_text("\n".join(documents), encoding="utf-8")
    monkeypatch.setattr(optimize, "NUM_CHECKPOINTS", 1)
    monkeypatch.setattr(fit_lookahead, "LEARNING_RATE", 0.008)
    directory = tmp_path / "out"

    def run_fit(predictor):
        return rage.fit(corpus_path, tang, directory, steps=3e1, seed=np.int64(0), predictor=predictor)

    horizons = []

    def interrupt_topics(rng, targets, length, horizon, properties):
        horizons.append(horizon)
        if horizons.count("topics") == 10:
            raise KeyboardInterrupt
        return sample_goals(rng, targets, length, horizon, properties)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fit_lookahead, "sample_goals", interrupt_topics)
        run_fit(NnxTable())
    assert [path.name for path in (directory / "work/topics-steps").iterdir()] == ["7"]
    with pytest.raises(ValueError, match=r"other settings \(predictor\)"):
        run_fit(LinenTable())
    monkeypatch.setattr("rage.training.hidden_states._compute_hidden_states", None)  # They are cached.
    monkeypatch.setattr(Whitener, "fit", None)  # On another device it could give other signs.
    metrics = run_fit(NnxTable())
    assert metrics["topics_gain"] > 0.3
    assert json.loads((directory / "rage.json").read_text())["gain_curves"]["topics"][-1][1] == metrics["topics_gain"]

    lm = rage.load(directory, predictor=NnxTable())
    search = rage.EnergySearch(rage.lookahead_cost(lm, ["山水", "酒花"]), gamma=0.5)
    completions = rage.complete(lm, ["白日"] * 2, search, end_tokens=())
    counts = [
        [sum(map(completion.text.count, characters)) for characters in character_sets] for completion in completions
    ]
    assert counts[0][0] > 3 * counts[0][1] and counts[1][1] > 3 * counts[1][0]
    with pytest.raises(ValueError, match=r"rage.load\(directory, predictor=module\)"):
        rage.lookahead_cost(dataclasses.replace(lm, predictor=None), "山")
    predictor_without_bias = NnxTable(use_bias=False)
    with pytest.raises(ValueError, match=r"differ in the array .*bias"):
        rage.lookahead_cost(dataclasses.replace(lm, predictor=predictor_without_bias), "山")
    with pytest.raises(ValueError, match=r"goal is \[\]"):
        rage.lookahead_cost(lm, [])


def test_describe_predictor_distinguishes_activation_functions():
    def describe_network(activation):
        return describe_predictor(nn.Sequential([lambda _, goals: goals, nn.Dense(8), activation]), hidden_size=4)

    assert describe_network(nn.relu) == describe_network(lambda inputs: inputs.clip(min=0))
    assert describe_network(nn.relu) != describe_network(nn.gelu)


def test_token_properties_treat_accented_subword_as_continuation(mini):
    properties = TokenProperties.from_model(mini)
    (token_id,) = mini.tokenizer.encode("é", bare=True)
    assert properties.continues_word[token_id] and not properties.starts_word[token_id]


class ScalarPredictor(nn.Module):
    def __call__(self, states, goals):
        return goals.sum(-1)


@pytest.mark.parametrize(
    ("predictor", "message"),
    [
        (LinenTable, "instance of a Flax module"),
        (ScalarPredictor(), "one vector for each"),
        (nnx.BatchNorm(4, rngs=nnx.Rngs(0)), "other than nnx.Param"),
    ],
)
def test_fit_rejects_invalid_predictor_before_writing(tang, tmp_path, predictor, message):
    with pytest.raises(ValueError, match=message):
        rage.fit(None, tang, tmp_path / "out", predictor=predictor)
    assert not (tmp_path / "out").exists()
