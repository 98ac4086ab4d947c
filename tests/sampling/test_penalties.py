import jax.numpy as jnp
import numpy as np
import pytest
from helpers import get_unmasked_ids, make_history

import rage


def test_repetition_penalty_applies_once_and_depends_on_sign():
    penalty = rage.RepetitionPenalty(2)
    assert penalty(jnp.array([[2, -2, 0, 1.5]]), make_history([[0, 0, 1, 2]])).tolist() == [[1, -4, 0, 1.5]]
    penalized_logits = penalty(jnp.array([[2, 1.5], [0.2, -0.3]]), make_history([[0], [0]]))
    assert penalized_logits.argmax(1).tolist() == [1, 0]


def test_penalties_ignore_padding_and_unused_positions():
    logits = jnp.array([[2, 1.5, 0, 0]] * 2)
    assert rage.RepetitionPenalty(2)(logits, make_history([[3], [3, 3, 3]])).argmax(1).tolist() == [0, 0]
    assert np.isfinite(rage.NoRepeatNgram(2)(logits, make_history([[1, 0], [3, 2, 1, 0]]))).all()


def test_frequency_and_presence_penalties_count_only_generated_tokens():
    logits = jnp.zeros((2, 4))
    history = make_history([[3, 1, 1, 2]] * 2, num_generated=3)
    assert rage.FrequencyPenalty([1, 0.5])(logits, history).tolist() == [[0, -2, -1, 0], [0, -1, -0.5, 0]]
    assert rage.PresencePenalty([1, -1])(logits, history).tolist() == [[0, -1, -1, 0], [0, 1, 1, 0]]


def test_no_repeat_ngram_matches_brute_force_with_per_row_size():
    rng = np.random.default_rng(0)
    sequences = [rng.integers(0, 3, rng.integers(1, 14)).tolist() for _ in range(300)]
    ngram_sizes = rng.integers(0, 6, 300)
    filtered_logits = rage.NoRepeatNgram(ngram_sizes)(jnp.zeros((300, 4)), make_history(sequences, num_generated=1))
    for sequence, size, logits in zip(sequences, ngram_sizes, np.asarray(filtered_logits), strict=True):
        ngrams = [sequence[start : start + size] for start in range(len(sequence) - size + 1)]
        expected = {token for token in range(4) if size == 0 or [*sequence, token][-size:] not in ngrams}
        assert get_unmasked_ids(logits) == expected


def test_bias_ban_and_min_new_tokens_change_only_listed_tokens():
    logits = jnp.zeros((2, 3))
    history = make_history([[0, 1]] * 2, num_generated=1, end_tokens=(0, 2))
    assert rage.Bias({2: [1, -3], 0: 0.5})(logits, history).tolist() == [[0.5, 0, 1], [0.5, 0, -3]]
    assert get_unmasked_ids(rage.Ban({1})(logits, history)[0]) == {0, 2}
    assert [get_unmasked_ids(row) for row in rage.MinNewTokens([1, 2])(logits, history)] == [{0, 1, 2}, {1}]


@pytest.mark.parametrize("token", [3, -1, 0.5])
@pytest.mark.parametrize("create_filter", [lambda token: rage.Ban([token]), lambda token: rage.Bias({token: 1})])
def test_ban_and_bias_reject_ids_outside_vocabulary(create_filter, token):
    with pytest.raises(ValueError, match="token id"):
        create_filter(token)(jnp.zeros((1, 3)), make_history([[0]]))


def test_ban_and_bias_apply_to_phrase_only_after_its_prefix():
    rng = np.random.default_rng(0)
    sequences = [rng.integers(0, 3, rng.integers(1, 5)).tolist() for _ in range(200)]
    biases = {(0, 1): 1.0, (0, 0, 1): 2.0, (2, 1, 0, 2): 4.0, (3,): 8.0}
    history = make_history(sequences, num_generated=1)
    logits = jnp.zeros((200, 4))

    def sum_suffix_biases(sequence):
        return sum(bias for phrase, bias in biases.items() if sequence[-len(phrase) :] == phrase)

    expected = np.array([[sum_suffix_biases((*sequence, token)) for token in range(4)] for sequence in sequences])
    np.testing.assert_array_equal(rage.Bias(biases)(logits, history), expected)
    np.testing.assert_array_equal(np.isneginf(rage.Ban(map(list, biases))(logits, history)), expected > 0)
