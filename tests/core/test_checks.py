import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_keys, make_random_table, make_table_model

import rage

MODEL = make_table_model(make_random_table(0, 3))
VALUES = jnp.array([0.0, 1.0])  # Used as logits or costs and, negated, as log-probabilities.
TOKENS = jnp.array([[0, 1]])
MASK = jnp.array([[True, True]])


def generate_tokens(tokens, mask, sampler=None):
    """Generate three tokens with `MODEL` after a single prompt [1, prompt_length]."""
    return rage.generate(make_keys(1), MODEL, sampler or rage.Sample(rage.TopP(0.9)), tokens, mask, 3).tokens


@pytest.mark.parametrize(
    ("function", "valid_args", "invalid_args", "message"),
    [
        (rage.greedy, [VALUES], [jnp.array([0, np.nan])], "contain NaN"),
        (rage.greedy, [VALUES], [jnp.full(2, -np.inf)], "no finite maximum"),
        (rage.top_p, [VALUES, 0.5], [VALUES, 1.5], "top_p is out of range"),
        (rage.temperature, [VALUES, 0.5], [VALUES, -1.0], "temperature is out of range"),
        (rage.energy, [VALUES, -VALUES, 1.0], [VALUES, -VALUES, -1.0], "gamma is negative"),
        (rage.energy, [VALUES, -VALUES, 1.0], [VALUES, VALUES, 1.0], "log-probability is positive"),
        (rage.energy, [VALUES, -VALUES, 1.0], [VALUES * np.nan, -VALUES, 1.0], "cost is NaN"),
        (generate_tokens, [TOKENS, MASK], [TOKENS + 2, MASK], "outside the vocabulary"),
        (generate_tokens, [TOKENS, MASK], [TOKENS, jnp.array([[True, False]])], "on the left"),
        (
            generate_tokens,
            [TOKENS, MASK, rage.EnergySearch(rage.TokenCosts(np.zeros(3)), 1.0)],
            [TOKENS, MASK, rage.EnergySearch(lambda _, tokens: tokens * np.nan, 1.0)],
            "cost is NaN",
        ),
    ],
)
def test_invariant_fails_under_jit_only_when_checked(function, valid_args, invalid_args, message):
    jitted_function = jax.jit(function)
    jitted_function(*invalid_args)
    np.testing.assert_array_equal(rage.checked(jitted_function)(*valid_args), jitted_function(*valid_args))
    with pytest.raises(AssertionError, match=message):
        rage.checked(jitted_function)(*invalid_args)


@pytest.mark.parametrize(
    "call_with_wrong_shape",
    [
        lambda: rage.greedy(jnp.zeros(())),
        lambda: rage.top_p(jnp.zeros((2, 0)), 0.5),
        lambda: rage.sample(make_keys(3), jnp.zeros((2, 4))),
        lambda: rage.energy(jnp.zeros(3), jnp.zeros(4), 1),
        lambda: rage.generate(make_keys(2), MODEL, rage.Greedy(), TOKENS, MASK, 1),
        lambda: rage.generate(make_keys(1), MODEL, rage.Greedy(lambda logits, _: logits[:, 1:]), TOKENS, MASK, 1),
        lambda: rage.beam_search(MODEL, rage.Beam(2), TOKENS[0], MASK[0], 1),
        lambda: rage.score(MODEL, TOKENS, MASK[:, 1:]),
    ],
)
def test_array_functions_reject_wrong_shapes(call_with_wrong_shape):
    with pytest.raises(AssertionError, match="Chex"):
        call_with_wrong_shape()


@pytest.mark.parametrize(
    ("make_strategy", "message"),
    [
        (lambda lm: rage.Using(lm.model, rage.Using(lm.model, rage.Greedy())), "one Using"),
        (lambda lm: rage.Hinted(rage.Hinted(rage.Greedy(), "war"), "sea"), "one Hinted"),
        (lambda lm: rage.Greedy, "Greedy is a class"),
        (lambda lm: rage.Speculative(rage.Greedy), "Greedy is a class"),
        (lambda lm: rage.Sample([rage.TopK(5)]), "is not a filter"),
        (lambda lm: rage.Sample(rage.TopK), "TopK is a class"),
        (lambda lm: rage.Sample(rage.Greedy()), "Greedy is a strategy, not a filter"),
        (lambda lm: lambda keys, turn: turn.logits.argmax(-1), "expected the pair"),
        (lambda lm: rage.steer(lm, []), "one for each prompt"),
        (lambda lm: rage.Contrastive(0, 0.6), "expected an integer"),
    ],
)
def test_complete_rejects_invalid_strategy(mini, make_strategy, message):
    with pytest.raises(ValueError, match=message):
        rage.complete(mini, "It was", make_strategy(mini), max_new_tokens=1)


def test_generate_rejects_setting_length_that_mismatches_prompts(tang):
    with pytest.raises(ValueError, match="3 entries for 2 prompts"):
        rage.generate(
            make_keys(2, 3), tang.model, rage.Sample(rage.Temperature([1, 2, 3])), *rage.pad_left([[1], [2]]), 2
        )
