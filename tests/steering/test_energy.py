"""Energy search and its costs, compared with float64 reference computations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    get_token_lists,
    log_softmax,
    make_keys,
    make_random_table,
    make_table_model,
    make_tiny_decoder,
    make_turn,
    safe_log,
)
from scipy.optimize import minimize
from scipy.stats import chisquare

import rage

PROBS = np.array([0.6, 0.3, 0.09, 0.01])
COSTS = np.array([0.9, 0.5, 0.1, 0])
BATCH_SIZE = 24
VOCAB_SIZE = 700
HIDDEN_SIZE = 12
RNG = np.random.default_rng(0)
LOGITS = RNG.normal(0, 2, (BATCH_SIZE, VOCAB_SIZE))
HIDDEN_STATES = RNG.normal(size=(BATCH_SIZE, HIDDEN_SIZE))
TOKEN_TABLE = RNG.normal(size=(VOCAB_SIZE, HIDDEN_SIZE))
GOALS = RNG.normal(size=(BATCH_SIZE, HIDDEN_SIZE))
PROJECTION = RNG.normal(size=(HIDDEN_SIZE, HIDDEN_SIZE))


def compute_gates(hidden_state, array_module=jnp):
    """Return the offset and gain of the gated test predictor."""
    return array_module.tanh(hidden_state @ PROJECTION), 1 + array_module.sin(hidden_state)


def compute_gated_states():
    """Return the gated predictor's float64 states [batch, vocab_size, hidden_size] for all tokens."""
    offset, gain = compute_gates(HIDDEN_STATES, np)
    return offset[:, None] + gain[:, None] * TOKEN_TABLE


def predict_with_mlp(hidden_state, token):
    return jnp.tanh(hidden_state + jnp.asarray(TOKEN_TABLE)[token]) @ PROJECTION


GATED_PREDICTOR = rage.Gated(compute_gates, TOKEN_TABLE)
# Each entry is a predictor and its expected states for all tokens.
PREDICTORS = {
    "gated_closed_form": (GATED_PREDICTOR, compute_gated_states()),
    "gated_vmap": (lambda hidden_state, token: GATED_PREDICTOR(hidden_state, token), compute_gated_states()),
    "mlp": (predict_with_mlp, np.tanh(HIDDEN_STATES[:, None] + TOKEN_TABLE) @ PROJECTION),
}


def compute_cosine_distances(states):
    """Return 1 - cos between `states` [batch, vocab_size, hidden_size] and each row's entry in `GOALS`."""
    dot_products = (states * GOALS[:, None]).sum(-1)
    return 1 - dot_products / np.linalg.norm(states, axis=-1) / np.linalg.norm(GOALS, axis=-1)[:, None]


def sample_tokens(sampler, turn=None):
    """Return one jitted step's token ids, by default for `LOGITS` and `HIDDEN_STATES`."""
    turn = turn or make_turn(LOGITS, jnp.asarray(HIDDEN_STATES, "float32"))
    tokens, _ = jax.jit(rage.EnergySearch.__call__)(sampler, make_keys(len(turn.logits)), turn)
    return tokens.tolist()


def test_energy_is_cost_plus_weighted_surprisal():
    np.testing.assert_allclose(rage.energy(COSTS, safe_log(PROBS), 0.2), [1.002, 0.741, 0.582, 0.921], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "expected_token"),
    [
        ({"gamma": 0.2}, 2),
        ({"gamma": 0.2, "shortlist": 1}, 2),  # A shortlist by cost alone would give 3.
        ({"gamma": 0.2, "shortlist": 1, "rescore": rage.TokenCosts(COSTS)}, 2),
        ({"gamma": 0.2, "search": rage.TopK(2)}, 1),
        ({"gamma": 1}, 0),
        ({"gamma": 0}, 3),
        ({"gamma": 0, "filters": (rage.Ban([3]),)}, 2),
        ({"gamma": 0, "filters": (rage.Ban([1, 2, 3]),), "search": rage.TopK(3)}, 0),
        ({"gamma": 0, "filters": (rage.Ban(range(4)),)}, -1),
    ],
)
def test_energy_search_ranks_shortlist_by_total_energy(options, expected_token):
    sampler = rage.EnergySearch(rage.TokenCosts(COSTS), temperature=0, **options)
    assert sample_tokens(sampler, make_turn(safe_log(PROBS))) == [expected_token]


@pytest.mark.parametrize("predictor_name", PREDICTORS)
@pytest.mark.parametrize(
    "search", [rage.TopK(8), rage.TopK(100), rage.TopK([8]), rage.TopP(0.8), rage.Vocabulary()], ids=repr
)
def test_energy_search_matches_float64_brute_force(predictor_name, search):
    predictor, states = PREDICTORS[predictor_name]
    log_probs = log_softmax(LOGITS)
    is_more_probable = log_probs[:, None] > log_probs[:, :, None]  # [row, i, j]: whether token j outranks token i.
    is_candidate = np.ones(LOGITS.shape, bool)
    if isinstance(search, rage.TopK):
        is_candidate = is_more_probable.sum(-1) < (search.static_k or 8)
    if isinstance(search, rage.TopP):
        is_candidate = (is_more_probable * np.exp(log_probs)[:, None]).sum(-1) < 0.8
    for gamma in (0, 0.02, 0.3, np.linspace(0, 1, BATCH_SIZE)):
        energies = compute_cosine_distances(states) - np.reshape(gamma, (-1, 1)) * log_probs
        sampler = rage.EnergySearch(rage.Predicted(predictor, rage.Direction(GOALS)), gamma, search, temperature=0)
        assert sample_tokens(sampler) == np.where(is_candidate, energies, np.inf).argmin(1).tolist()


def test_energy_search_with_large_gamma_is_greedy():
    sampler = rage.EnergySearch(rage.Predicted(GATED_PREDICTOR, rage.Direction(GOALS)), 1e30, temperature=0)
    assert sample_tokens(sampler) == LOGITS.argmax(1).tolist()


def test_energy_search_with_top_p_one_searches_entire_vocabulary():
    sampler = rage.EnergySearch(rage.Predicted(GATED_PREDICTOR, rage.Direction(GOALS)), 0.0)
    expected = sample_tokens(sampler)
    assert sample_tokens(sampler.replace(search=rage.TopP(1.0))) == expected
    assert sample_tokens(sampler.replace(search=rage.TopP(0.5))) != expected


@pytest.mark.parametrize(("gamma", "temperature"), [(0.5, None), (0, 0.4)])
def test_energy_search_samples_from_softmax_of_shortlist(gamma, temperature):
    num_samples = 20_000
    sampler = rage.EnergySearch(rage.TokenCosts(COSTS), gamma, temperature=temperature, shortlist=3)
    tokens = sample_tokens(sampler, make_turn(np.tile(safe_log(PROBS), (num_samples, 1))))
    counts = np.bincount(tokens, minlength=4)
    energies = COSTS - gamma * np.log(PROBS)
    *shortlist, excluded_token = np.argsort(energies)
    expected_probs = np.exp(log_softmax(-energies[shortlist] / (temperature or gamma)))
    assert counts[excluded_token] == 0
    assert chisquare(counts[shortlist], num_samples * expected_probs).pvalue > 0.01


def test_energy_search_renormalizes_after_filters_but_not_after_search():
    turn = make_turn(safe_log(PROBS))
    cost = rage.TokenCosts(COSTS)
    masked = rage.EnergySearch(cost, 1.0, search=rage.TopK(2)).energies(turn)
    filtered = rage.EnergySearch(cost, 1.0, filters=(rage.TopK(2),)).energies(turn)
    np.testing.assert_allclose(masked[0], [0.9 - np.log(0.6), 0.5 - np.log(0.3), np.inf, np.inf], rtol=1e-5)
    np.testing.assert_allclose(filtered, masked + np.log(0.9), rtol=1e-5)


@pytest.mark.parametrize("predictor_name", PREDICTORS)
def test_direction_with_zero_goal_does_not_steer(predictor_name):
    predictor, _ = PREDICTORS[predictor_name]
    cost = rage.Predicted(predictor, rage.Direction(np.zeros(HIDDEN_SIZE)))
    assert sample_tokens(rage.EnergySearch(cost, 0.1, temperature=0)) == LOGITS.argmax(1).tolist()


def test_energy_search_fails_row_with_nan_cost():
    sampler = rage.EnergySearch(lambda _, tokens: jnp.array([0, 1, 1, np.nan])[tokens], 0.1, shortlist=1)
    assert sample_tokens(sampler, make_turn(safe_log(PROBS))) == [-1]


@pytest.mark.parametrize("rotary", [False, True])
def test_real_cost_matches_forward_pass_per_candidate(rotary):
    model = make_tiny_decoder(rotary)
    goal = np.linspace(-1, 1, 16)
    prompts = [[1, 2, 3], [4]]
    sampler = rage.EnergySearch(
        rage.TokenCosts(np.zeros(23)), 0.01, temperature=0, rescore=rage.Real(rage.Direction(goal)), shortlist=5
    )
    token_lists = get_token_lists(rage.generate(make_keys(2), model, sampler, *rage.pad_left(prompts), 3))
    for prompt, generated_ids in zip(prompts, token_lists, strict=True):
        for step in range(3):
            continuations = [[*prompt, *generated_ids[:step], token] for token in range(23)]
            logits, hidden_states = model.forward(*rage.pad_left(continuations))
            log_probs = log_softmax(logits[0, -2])
            states = np.asarray(hidden_states[:, -1], float)
            energies = 1 - states @ goal / np.linalg.norm(states, axis=1) / np.linalg.norm(goal) - 0.01 * log_probs
            shortlist = np.argsort(-log_probs)[:5]
            assert generated_ids[step] == shortlist[energies[shortlist].argmin()]


def test_weighted_sums_costs_with_per_row_weights():
    cost = rage.Weighted(([1, 0], rage.TokenCosts(COSTS)), (2, rage.TokenCosts(PROBS)))
    costs = cost(make_turn(safe_log([PROBS] * 2)), jnp.array([[0, 3], [0, 3]]))
    np.testing.assert_allclose(costs, [[2.1, 0.02], [1.2, 0.02]], rtol=1e-6)


def test_paced_rewards_first_occurrence_and_damps_by_progress():
    transitions = make_random_table(1, 80)
    costs = np.random.default_rng(2).random(80)
    prompt = [7, 8, 9]
    ease_values = [0, 3, 30]
    gamma = 0.2
    num_steps = 48
    sampler = rage.EnergySearch(rage.Paced(rage.TokenCosts(costs), ease_values), gamma, shortlist=80)
    model = make_table_model(transitions)
    generation = rage.generate(make_keys(3), model, sampler, *rage.pad_left([prompt] * 3), num_steps)

    def compute_expected_probs(previous_ids, ease):
        """Return the sampling distribution after the generated tokens `previous_ids`."""
        probs = transitions[(prompt + previous_ids)[-1]]
        top_ids = np.argsort(probs)[-8:]
        rewards = np.clip(np.average(costs[top_ids], weights=probs[top_ids]) - costs, 0, None)
        progress = 0
        for token in previous_ids[-32:]:
            progress = 0.9 * progress + rewards[token] ** 2
        rewards[previous_ids] = 0
        weights = probs * np.exp(rewards / (1 + ease * progress) / gamma)
        return weights / weights.sum()

    token_lists = get_token_lists(generation)
    for ease, token_ids, log_probs in zip(ease_values, token_lists, generation.sampler_log_probs, strict=True):
        expected = [compute_expected_probs(token_ids[:step], ease)[token] for step, token in enumerate(token_ids)]
        assert len(set(token_ids)) < len(token_ids) == num_steps
        np.testing.assert_allclose(log_probs, np.log(expected), atol=1e-4)


def test_cost_head_fit_matches_class_balanced_logistic_regression():
    positive_states = HIDDEN_STATES[:5] + 1
    negative_states = HIDDEN_STATES[5:]

    def compute_loss(params):
        weights, bias = params[:-1], params[-1]
        positive_loss = np.logaddexp(0, positive_states @ weights + bias).mean()
        negative_loss = np.logaddexp(0, -negative_states @ weights - bias).mean()
        return positive_loss + negative_loss + 0.3 * weights @ weights

    head = rage.CostHead.fit(jnp.asarray(positive_states), jnp.asarray(negative_states))
    expected = minimize(compute_loss, np.zeros(HIDDEN_SIZE + 1)).x
    np.testing.assert_allclose([*head.weights, head.bias], expected, atol=1e-3)
    assert head(positive_states[None]).mean() < 0.5 < head(negative_states[None]).mean()
