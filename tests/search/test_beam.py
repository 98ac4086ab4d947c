import itertools

import numpy as np
import pytest
from helpers import get_token_lists, log_softmax, make_keys, make_random_table, make_table_model, make_tiny_decoder

import rage
from rage import Finish

START, EOS, A, B, C, D, LOOP = range(7)


def make_markov_model(transitions):
    """Return a bigram model from {token: {next token: probability}}. An unlisted token always repeats."""
    probs = np.eye(7)
    for previous_token, next_probs in transitions.items():
        probs[previous_token] = [next_probs.get(token, 0) for token in range(7)]
    return make_table_model(probs, end_tokens=(EOS,))


SHALLOW_MODEL = make_markov_model({START: {EOS: 0.4, A: 0.6}, A: {EOS: 0.55, B: 0.45}, B: {EOS: 1}})
DEEP_MODEL = make_markov_model({START: {EOS: 0.55, A: 0.45}, A: {EOS: 0.8, B: 0.2}, B: {C: 1}, C: {D: 1}, D: {EOS: 1}})


def run_beam_search(model, beam, prompts=([START],), steps=6):
    return rage.beam_search(model, beam, *rage.pad_left(prompts), steps)


@pytest.mark.parametrize(
    ("model", "length_penalty", "early_stopping", "expected_tokens", "expected_score"),
    [
        (SHALLOW_MODEL, 0, False, [EOS], -0.9163),
        (SHALLOW_MODEL, 1, True, [A, EOS], -0.5543),
        (SHALLOW_MODEL, 1, False, [A, B, EOS], -0.4364),
        (SHALLOW_MODEL, 1, "never", [A, B, EOS], -0.4364),
        (DEEP_MODEL, 1, True, [A, EOS], -0.5108),
        (DEEP_MODEL, 1, False, [A, EOS], -0.5108),
        (DEEP_MODEL, 1, "never", [A, B, C, D, EOS], -0.4816),
    ],
)
def test_beam_early_stopping_is_independent_of_prompt_length_and_batch(
    model, length_penalty, early_stopping, expected_tokens, expected_score
):
    beam = rage.Beam(2, length_penalty=length_penalty, early_stopping=early_stopping)
    result = run_beam_search(model, beam, [[START], [START] * 20, [LOOP]])
    assert get_token_lists(result.sequences)[::2] == [expected_tokens, expected_tokens, [LOOP] * 6]
    np.testing.assert_allclose(result.scores[:2, 0], expected_score, atol=1e-4)


def test_beam_temperature_renormalizes_each_step():
    result = run_beam_search(SHALLOW_MODEL, rage.Beam(2, rage.Temperature(0.25), length_penalty=0))
    assert get_token_lists(result.sequences)[0] == [A, EOS]
    expected = 0.6**4 / (0.6**4 + 0.4**4) * 0.55**4 / (0.55**4 + 0.45**4)
    assert np.exp(result.scores[0, 0]) == pytest.approx(expected, 1e-4)


def test_beam_accepts_per_prompt_length_penalty():
    result = run_beam_search(SHALLOW_MODEL, rage.Beam(2, length_penalty=[0, 1]), [[START], [START]])
    assert get_token_lists(result.sequences)[::2] == [[EOS], [A, B, EOS]]


@pytest.mark.parametrize("width", [4, 9])
def test_beam_marks_empty_slots_unfilled(width):
    result = run_beam_search(SHALLOW_MODEL, rage.Beam(width, length_penalty=0))
    np.testing.assert_allclose(result.scores[0], [-0.9163, -1.1087, -1.3093] + [-np.inf] * (width - 3), atol=1e-4)
    assert result.sequences.finish[0].tolist() == [Finish.EOS] * 3 + [Finish.UNFILLED] * (width - 3)
    assert get_token_lists(result.sequences)[3] == []


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("length_penalty", [0, 1, -0.5, 2])
@pytest.mark.parametrize(("end_tokens", "gamma"), [((), None), ((0,), None), ((0, 2), None), ((0,), 0.3)])
def test_beam_of_full_width_matches_exhaustive_search(seed, length_penalty, end_tokens, gamma):
    probs = make_random_table(seed, 3)
    costs = np.array([0.9, 0.1, 0.5])
    token_scores = np.log(probs) if gamma is None else gamma * np.log(probs) - costs
    expected = {
        sequence: token_scores[(1, *sequence[:-1]), sequence].sum() / length**length_penalty
        for length in range(1, 5)
        for sequence in itertools.product(range(3), repeat=length)
        if not set(sequence[:-1]) & set(end_tokens) and (length == 4 or sequence[-1] in end_tokens)
    }
    energy = None if gamma is None else rage.EnergySearch(rage.TokenCosts(costs), gamma)
    beam = rage.Beam(81, length_penalty=length_penalty, early_stopping="never", energy=energy)
    result = run_beam_search(make_table_model(probs, end_tokens=end_tokens), beam, [[1]], 4)
    sequences = map(tuple, get_token_lists(result.sequences)[: len(expected)])
    actual = dict(zip(sequences, result.scores[0].tolist(), strict=False))
    assert actual == pytest.approx(expected, abs=1e-4)
    assert list(actual.values()) == sorted(actual.values(), reverse=True)
    assert np.isneginf(result.scores[0, len(expected) :]).all()


@pytest.mark.parametrize("rotary", [False, True])
@pytest.mark.parametrize("scoring", ["plain", "penalty", "energy"])
def test_beam_reorders_cache_and_history(rotary, scoring):
    model = make_tiny_decoder(rotary)
    prompts = [[1, 2, 3], [4]]

    def compute_repeat_costs(turn, tokens):
        return (tokens[:, :, None] == turn.history.tokens[:, None]).sum(-1, where=turn.history.generated[:, None]) * 0.7

    beam = {
        "plain": rage.Beam(3),
        "penalty": rage.Beam(3, rage.FrequencyPenalty(0.7)),
        "energy": rage.Beam(3, energy=rage.EnergySearch(compute_repeat_costs, 1.0)),
    }[scoring]
    result = run_beam_search(model, beam, prompts)
    generated_sequences = get_token_lists(result.sequences)
    for index, generated_tokens in enumerate(generated_sequences):
        sequence = np.array([prompts[index // 3] + generated_tokens])
        log_probs = log_softmax(model.forward(sequence, sequence >= 0).logits[0, -7:-1])[range(6), generated_tokens]
        repeat_count = sum(generated_tokens[:position].count(token) for position, token in enumerate(generated_tokens))
        total_penalty = 0 if scoring == "plain" else 0.7 * repeat_count
        np.testing.assert_allclose(result.sequences.log_probs.reshape(6, 6)[index], log_probs, atol=1e-4)
        assert result.scores.ravel()[index] == pytest.approx((log_probs.sum() - total_penalty) / 6, abs=1e-4)
    assert len({tuple(sequence[:2]) for sequence in generated_sequences[:3]}) < 3, "the beams were never reordered"


def test_beam_reports_finish_reason_of_prompts_that_cannot_continue():
    model = make_table_model([[1, 0, 0], [0, 1, 0], [0.5, np.nan, 0.5]], context=4)
    result = run_beam_search(model, rage.Beam(2, rage.Ban([0])), [[0], [1], [2], [1] * 4])
    assert result.sequences.finish[:, 0].tolist() == [Finish.FAILED, Finish.CONTEXT_FULL] * 2
    assert get_token_lists(result.sequences)[::2] == [[], [1, 1, 1], [], []]


def test_beam_finds_sequence_that_greedy_misses():
    start, greedy_first, best_first, other, best_second, best_last, other_last, *unlikely_tokens = range(10)
    probs = np.full((10, 10), 0.1)
    probs[[start, greedy_first, best_first, best_second, *unlikely_tokens]] = 0
    probs[start, [greedy_first, best_first, other]] = 0.42, 0.35, 0.23
    probs[greedy_first, unlikely_tokens] = 0.38, 0.34, 0.28
    probs[best_first, [best_second, other]] = 0.62, 0.38
    probs[best_second, [best_last, other_last]] = 0.78, 0.22
    # The greedy sequence is less probable even if its last token has probability 1.
    probs[unlikely_tokens, best_last] = 1
    model = make_table_model(probs)
    greedy = rage.generate(make_keys(1), model, rage.Greedy(), [[start]], [[True]], 3)
    beams = run_beam_search(model, rage.Beam(2, length_penalty=0), [[start]], 3)
    assert get_token_lists(greedy) == [[greedy_first, unlikely_tokens[0], best_last]]
    assert get_token_lists(beams.sequences)[0] == [best_first, best_second, best_last]
    assert np.exp(beams.scores[0, 0]) == pytest.approx(0.35 * 0.62 * 0.78)
