"""Goal words under constraints and bans."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_history, make_letter_model, make_turn

import rage
from rage.constraints.word_checks import WordChecker, bind_constraints
from rage.steering.targets import SteeringTarget
from rage.steering.word_completion import SkipBlockedWords, WordCompletionFilter

pytestmark = pytest.mark.usefixtures("fixed_batch_size")
ALPHABET = "$abcqz ."
CHECKER = WordChecker(separator_ids=(6, 7), letter_ids=(4, 5))
TARGET = SteeringTarget.create(np.zeros(1), {}, {}, [[1, 2, 3]])  # The goal word is "abc".
WORD_FILTER = WordCompletionFilter(TARGET.word_token_ids, [0], checker=CHECKER)


def create_filter(constraint, generated):
    """Return `constraint` as a filter, in its state after the token ids `generated`."""
    if isinstance(constraint, rage.Ban):
        return constraint
    mask_filter = rage.constrain(make_letter_model(np.full((8, 8), 1 / 8), ALPHABET, end_tokens=(0,)), constraint)
    context = make_turn(np.zeros(8), None, make_history([[6]]).replace(limit=jnp.array([9])))
    mask_filter = mask_filter.replace(state=mask_filter.init(context))
    for token in generated:
        mask_filter = mask_filter.replace(state=mask_filter.update(context, jnp.array([token]), jnp.zeros(1)))
    return mask_filter


@pytest.mark.parametrize(
    ("constraint", "first_token_cost", "second_token_sign"),
    [
        (rage.Excluding(["abc"]), 0, -1),
        (rage.Excluding(["ab", "a"]), -1, 1),
        (rage.OneOf(["abcq", "z"]), -1, 1),
        (rage.OneOf(["abz", "aq"]), 0, 0),
        (rage.Ban([3]), 0, -1),
        (rage.Ban([[2, 3]]), 0, -1),
        (rage.Ban([[6, 1, 2, 3]]), 0, -1),
        (rage.Ban([4, [7, 1, 2, 3]]), -1, 1),
    ],
)
def test_word_completion_rewards_and_forces_only_allowed_words(constraint, first_token_cost, second_token_sign):
    cost = bind_constraints(SkipBlockedWords(rage.TokenCosts([-1] * 8), WORD_FILTER), create_filter(constraint, []))
    costs = cost(make_turn(np.zeros(8), None, make_history([[6]])), np.array([[1, 4]]))
    assert costs.tolist() == [[first_token_cost, -1]]
    logits = bind_constraints(WORD_FILTER, create_filter(constraint, [1]))(jnp.zeros((1, 8)), make_history([[6, 1]], 1))
    assert np.sign(logits[0]).tolist() == [0, 0, second_token_sign, 0, 0, 0, 0, 0]


def test_word_completion_suppresses_excluded_single_token_word_unless_it_starts_a_goal_word():
    word_filter = bind_constraints(
        WORD_FILTER.replace(reward_token_ids=[1, 2, 3]), create_filter(rage.Excluding(["a", "c"]), [])
    )
    assert np.flatnonzero(word_filter(jnp.zeros((1, 8)), make_history([[6]]))[0] < 0).tolist() == [3]


def test_steer_does_not_begin_excluded_goal_word(mini):
    def count_matches(**options):
        completions = rage.complete(mini, ["The composer"] * 8, rage.steer(mini, "Beethoven"), **options)
        return sum(bool(re.search("Beeth", completion.text)) for completion in completions)

    assert count_matches() > 0
    assert count_matches(constraints=rage.Excluding(["Beethoven"])) == 0
