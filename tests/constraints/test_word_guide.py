"""How `Including` leads to its words, with and without a lookahead predictor."""

import dataclasses
import re

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import make_history, make_keys, make_letter_model, make_turn

import rage
from rage.core.types import Step
from rage.models.model_directory import LOOKAHEAD_FILE_NAME

pytestmark = pytest.mark.usefixtures("fixed_batch_size")
WORDS = ["river", "bridge", "horse"]
TOP_10 = rage.Sample(rage.TopK(10))


def compute_reference_scores(lm, horizon, latent, words, weights, budget):
    """Compute each token's score in float64, from the stored arrays alone."""
    stored = safetensors.numpy.load_file(lm.world_directory / LOOKAHEAD_FILE_NAME)
    arrays = {re.sub("^statistics/|^.*?/(network/params/)?", "", key): np.float64(array)
              for key, array in stored.items() if key.startswith((horizon, "statistics"))}  # fmt: skip

    def apply_layer(name, inputs):
        return inputs @ arrays[f"{name}/kernel"] + arrays.get(f"{name}/bias", 0)

    head = 0.15 * (np.float64(lm.decoder.head) - arrays["head_mean"]) / arrays["head_scale"]
    count = max(sum(weights), 1)
    goal = weights @ np.array([head[word].mean(0) for word in words]) @ arrays["goal_projection"] / count**0.5
    state = ((latent - arrays["latent_mean"]) / arrays["latent_scale"]).clip(-8, 8)
    hidden = apply_layer("hidden", np.append(state, np.log([count, budget / 32])))
    hidden *= (1 + np.tanh((2 / np.pi) ** 0.5 * (hidden + 0.044715 * hidden**3))) / 2
    query = apply_layer("output", (1 + 0.1 * apply_layer("gain", hidden)) * (goal @ arrays["goal/kernel"]))
    return head @ arrays["token_projection"] @ query / 32


@pytest.fixture(scope="module")
def step(mini):
    output = jax.jit(type(mini.model).forward)(mini.model, *rage.pad_left([mini.encode("They walked down to")]))
    return Step(np.asarray(output.logits[:, -1]), np.asarray(output.latent[:, -1]))


def test_lookahead_cost_matches_float64_reference(mini, step):
    words = [mini.tokenizer.encode(word, bare=True) for word in (" planet", " zorblat")]
    expected = compute_reference_scores(mini, "topics", step.latent[0], words, np.ones(2), 32)
    cost, turn = rage.lookahead_cost(mini, "the planet, zorblat"), make_turn(*step)
    for tokens in (np.arange(len(expected)), np.arange(500, 510)):  # A dense product, and a gather.
        np.testing.assert_allclose(-cost(turn, tokens[None])[0], expected[tokens], atol=0.03)
    assert expected.std() > 0.1


def test_including_scores_only_pending_words(mini, step):
    """After " bridge", the other tokens' biases are the predictor's scores for the two remaining words."""
    words = [mini.tokenizer.encode(f" {word}", bare=True) for word in ("horse", "river")]
    bridge, the = mini.tokenizer.encode(" bridge the", bare=True)
    history = make_history([[the, bridge, the]], num_generated=2).replace(limit=np.array([20]))

    @jax.jit
    def compute_biases(constraint):
        state = constraint.init(make_turn(*step))
        for token in (bridge, the):
            state = state._replace(states=constraint.advance_states(state.states, np.array([[token]])))
        return constraint.replace(state=state).update_estimates(step, history, 0)(step.logits, history) - step.logits

    constraint = rage.constrain(mini, rage.Including(WORDS))
    biases = compute_biases(constraint)[0]
    weights = np.exp(step.logits[0, [word[0] for word in words]])
    scores = compute_reference_scores(mini, "words", step.latent[0], words, weights / weights.sum(), 3)
    tokens = np.array(mini.tokenizer.encode(" a the and of city large was bridge", bare=True))
    differences = biases[tokens] - constraint.guide.strength * scores[tokens]
    assert np.ptp(differences) < 0.05 < np.ptp(scores[tokens]) / 10


def test_lookahead_raises_probability_of_word(mini, step):
    """Under the decoder, a word is likelier after the tokens that the predictor prefers."""
    prompt, candidates = mini.encode("They walked down to"), np.argsort(-step.logits[0])[:64]
    logits = jax.jit(type(mini.model).forward)(mini.model, *rage.pad_left([[*prompt, t] for t in candidates])).logits
    log_probs = np.asarray(jax.nn.log_softmax(logits[:, -1]))
    correlations = []
    for word in ("river", "century", "known", "of", "species", "build"):
        (word_id,) = mini.tokenizer.encode(f" {word}", bare=True)
        scores = compute_reference_scores(mini, "words", step.latent[0], [[word_id]], np.ones(1), 2)
        correlations.append(np.corrcoef(scores[candidates], log_probs[:, word_id])[0, 1])
    assert np.mean(correlations) > 0.3


def test_beam_scores_are_unchanged_by_lookahead(mini):
    beams = rage.complete(mini, "It was", rage.Beam(3), n=3, constraints=rage.Including(WORDS), max_new_tokens=12)
    for completion in beams:
        assert sum(completion.sampler_log_probs) == pytest.approx(sum(completion.log_probs), abs=2e-3)
        assert completion.sampler_log_probs != pytest.approx(completion.log_probs, abs=0.1)


@pytest.mark.parametrize("has_predictor", [True, False])
def test_sampling_does_not_leave_words_to_the_end(mini, has_predictor, tmp_path):
    lm = mini if has_predictor else dataclasses.replace(mini, world_directory=tmp_path)
    completions = rage.complete(lm, "Last week", TOP_10, n=32, constraints=rage.Including(WORDS), end_tokens=())
    word_lists = [re.findall(r"\w+", completion.text) for completion in completions]
    assert all(set(WORDS) <= set(words) for words in word_lists)
    assert np.mean([not set(WORDS).isdisjoint(words[-2:]) for words in word_lists]) < 0.15


def test_particles_match_conditional_despite_wrong_unigram_estimate():
    """The model gives the required word 0.01, where the estimate from its token id is about a third."""
    lm = make_letter_model([[1e-9, 0.6, 0.39, 0.01]] * 4, ["$", " a", " b", " dog"], end_tokens=(0,))
    particles = rage.Particles(16, rage.Sample(rage.constrain(lm, rage.Including("dog"))))
    tokens = rage.generate(make_keys(1, 1000), lm.model, particles, *rage.pad_left([[1]]), 6).tokens[0]
    frequencies = np.bincount((np.asarray(tokens) == 3).argmax(-1), minlength=6) / 1000
    expected = 0.99 ** np.arange(6) / (0.99 ** np.arange(6)).sum()
    assert abs(frequencies - expected).sum() / 2 < 0.06


def test_word_cost_generates_words_without_mask(mini):
    search = rage.EnergySearch(rage.lookahead_cost(mini, " ".join(WORDS), "words"), gamma=1)
    counts = [
        sum(word in completion.text for completion in rage.complete(mini, "Last week", strategy, n=8) for word in WORDS)
        for strategy in (search, search.replace(gamma=1e3))
    ]
    assert counts[0] > 12 > 4 * counts[1]


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [("tang", ["山"], "no lookahead predictor; run `rage fit"), ("mini", ["a", "soon"], "horizon is 'soon'"),
     ("mini", [np.ones(3)], "takes a phrase")],
)  # fmt: skip
def test_lookahead_cost_rejects_invalid_arguments(request, model, arguments, message):
    with pytest.raises(ValueError, match=message):
        rage.lookahead_cost(request.getfixturevalue(model), *arguments)


def test_lookahead_follows_weights_and_final_hidden_state(mini):
    assert mini.with_model(jax.tree.map(lambda weight: weight, mini.model)).find_lookahead(
        "words"
    ) is mini.find_lookahead("words")
    assert mini.with_model(mini.decoder.reading(1)).find_lookahead("words") is None
