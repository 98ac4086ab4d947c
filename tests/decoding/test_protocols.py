"""User-defined stateful components and strategies, and the nesting of wrappers."""

import jax.numpy as jnp
import pytest
from helpers import get_token_lists, make_keys, make_letter_model, make_random_table

import rage

LM = make_letter_model(make_random_table(0, 6), "abcde$", end_tokens=(5,))


class TokenCounter(rage.Stateful):
    """Keeps the count of each generated token, [batch, vocab_size], which can also be computed from the history."""

    def init(self, turn):
        return jnp.zeros_like(turn.logits)

    def update(self, turn, tokens, log_probs):
        return self.state.at[jnp.arange(len(tokens)), tokens].add(1)


class StatefulFrequencyPenalty(TokenCounter):
    penalty: float = rage.setting()

    def __call__(self, logits, history):
        return logits - rage.per_row(self.penalty, logits) * self.state


class StatefulCountCost(TokenCounter):
    def __call__(self, turn, tokens):
        return jnp.take_along_axis(self.state, tokens, 1)


def compute_count_cost(turn, tokens):
    """Return how often each candidate in `tokens` [batch, k] has been generated, according to the history."""
    return jnp.take_along_axis(turn.history.occurrences(6, turn.history.generated), tokens, 1)


@pytest.mark.parametrize(
    "create_strategy",
    [
        lambda penalty, _: rage.Sample(penalty),
        lambda penalty, _: rage.Beam(3, penalty),
        lambda penalty, cost: rage.Particles(4, rage.EnergySearch(rage.Weighted((1, cost)), 1, filters=(penalty,))),
    ],
)
def test_stateful_component_matches_stateless_equivalent(create_strategy):
    prompts = ["a", "bc", "d"]
    penalties = [0.5, 1, 2]
    stateful = create_strategy(StatefulFrequencyPenalty(penalties), StatefulCountCost())
    stateless = create_strategy(rage.FrequencyPenalty(penalties), compute_count_cost)
    expected_completions = rage.complete(LM, prompts, stateless, n=2, max_new_tokens=12)
    actual_completions = rage.complete(LM, prompts, stateful, n=2, max_new_tokens=12)
    for actual, expected in zip(actual_completions, expected_completions, strict=True):
        assert actual.tokens == expected.tokens
        assert actual.sampler_log_probs == pytest.approx(expected.sampler_log_probs, abs=1e-5)

    batch = rage.pad_left(list(map(LM.encode, prompts)))
    actual_generation = rage.generate(make_keys(3), LM.model, stateful, *batch, 12)
    expected_generation = rage.generate(make_keys(3), LM.model, stateless, *batch, 12)
    assert get_token_lists(actual_generation) == get_token_lists(expected_generation)


def test_custom_strategy_runs_in_complete_and_generate():
    class FixedRankStrategy(rage.Node):
        """Completion `i` of each prompt selects the token of rank `i + 1`."""

        def rows(self, n):
            return max(n, 3)

        def start(self, keys, rows):
            return jnp.tile(jnp.arange(3), len(keys))

        def step(self, state, turn, append):
            tokens = jnp.argsort(-turn.logits)[jnp.arange(len(state)), state]
            return rage.Move(append(tokens, jnp.zeros(len(state))), state)

        def result(self, state, rows, n):
            return rage.Generation(*(array.reshape(-1, 3, *array.shape[1:])[:, :n] for array in rows))

    completions = rage.complete(LM, ["a", "b"], FixedRankStrategy(), n=3, max_new_tokens=5)
    assert [set(completion.ranks) for completion in completions] == [{1}, {2}, {3}] * 2
    generation = rage.generate(make_keys(2, 3), LM.model, FixedRankStrategy(), [[0], [1]], [[True]] * 2, 5)
    assert get_token_lists(generation) == [completion.tokens for completion in completions]


def test_wrappers_nest_in_any_order(mini):
    edited_model = mini.model.editing(1, lambda residual, _: -residual)
    energy = rage.steer(mini, "planet")

    def get_last_token(generation):
        return generation.tokens[..., 3]

    outer_wrappers = rage.Hinted(
        rage.Using(edited_model, rage.BestOf(2, rage.Beam(3, energy=energy), get_last_token)), "moon"
    )
    inner_wrappers = rage.BestOf(
        2, rage.Beam(3, energy=rage.Using(edited_model, rage.Hinted(energy, "moon"))), get_last_token
    )
    edited_lm = rage.LanguageModel(edited_model, mini.tokenizer)
    beams = rage.complete(edited_lm, "Topic: moon.\n\nIt", rage.Beam(3, energy=energy), n=2, max_new_tokens=4)
    expected_tokens = min((beam.tokens for beam in beams), key=lambda tokens: tokens[3])
    for strategy in (outer_wrappers, inner_wrappers):
        (completion,) = rage.complete(mini, "It", strategy, max_new_tokens=4)
        assert completion.tokens == expected_tokens
    with pytest.raises(ValueError, match="only complete and stream"):
        rage.generate(make_keys(1), mini.model, inner_wrappers, [[1]], [[True]], 2)
