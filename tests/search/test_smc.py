import collections
import itertools

import numpy as np
import pytest
from helpers import get_token_lists, log_softmax, make_keys, make_table_model, make_tiny_decoder

import rage

# Token 1 has the lowest cost, but is usually followed by token 2, which has the highest. Stepwise sampling therefore
# selects token 1 more often than the sequence-level target does.
PROBS = np.array([[0.4, 0.3, 0.2, 0.1], [0.02, 0.02, 0.94, 0.02], [0.1, 0.1, 0.7, 0.1], [0.25] * 4])
COSTS = np.array([0.3, 0.0, 1.5, 0.8])
GAMMA = 0.5
ENERGY = rage.EnergySearch(rage.TokenCosts(COSTS), GAMMA)


def compute_total_variation(sequences, weights, end_tokens):
    """Return the total variation distance of the weighted sequences from the target p(x) * exp(-cost / GAMMA)."""
    target = {
        sequence: np.prod(PROBS[(0, *sequence[:-1]), sequence]) * np.exp(-COSTS[list(sequence)].sum() / GAMMA)
        for length in range(1, 5)
        for sequence in itertools.product(range(4), repeat=length)
        if not set(sequence[:-1]) & set(end_tokens) and (length == 4 or sequence[-1] in end_tokens)
    }
    actual = collections.Counter()
    for sequence, weight in zip(sequences, weights, strict=True):
        actual[tuple(sequence)] += weight
    normalizer = sum(target.values())
    return sum(abs(actual[sequence] - target.get(sequence, 0) / normalizer) for sequence in {*target, *actual}) / 2


@pytest.mark.parametrize("end_tokens", [(), (3,)])
@pytest.mark.compute_bound
def test_particles_match_exact_target_unlike_stepwise_sampling(end_tokens):
    model = make_table_model(PROBS, end_tokens=end_tokens)
    num_samples = 40_000
    population = rage.particle_search(make_keys(1), model, rage.Particles(num_samples, ENERGY), [[0]], [[True]], 4)
    stepwise = rage.generate(make_keys(1, num_samples), model, ENERGY, [[0]], [[True]], 4)
    weights = np.exp(population.log_weights[0])
    assert compute_total_variation(get_token_lists(population.sequences), weights, end_tokens) < 0.02
    assert compute_total_variation(get_token_lists(stepwise), [1 / num_samples] * num_samples, end_tokens) > 0.2


def test_particles_reorder_cache_within_each_prompt():
    model = make_tiny_decoder()
    prompts = [[1, 2, 3], [4]]
    particles = rage.Particles(6, rage.EnergySearch(rage.TokenCosts(np.linspace(0, 3, 23)), 0.3))
    batched = rage.particle_search(make_keys(2), model, particles, *rage.pad_left(prompts), 8).sequences
    unbatched = rage.particle_search(make_keys(2)[1:], model, particles, *rage.pad_left(prompts[1:]), 8).sequences
    assert get_token_lists(batched)[6:] == get_token_lists(unbatched)
    sequences = [prompts[index // 6] + token_ids for index, token_ids in enumerate(get_token_lists(batched))]
    log_probs = log_softmax(model.forward(*rage.pad_left(sequences)).logits[:, -9:-1])
    expected = np.take_along_axis(log_probs, np.reshape(batched.tokens, (12, 8, 1)), -1)
    np.testing.assert_allclose(batched.log_probs.ravel(), expected.ravel(), atol=1e-4)


def test_particles_fail_only_if_all_reach_dead_end():
    model = make_table_model([[0, 0.5, 0.5, 0], [0, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0, 1]])
    particles = rage.Particles(16, ENERGY.replace(filters=(rage.Ban([3]),)))
    sequences, log_weights = rage.particle_search(make_keys(2), model, particles, [[0], [2]], [[True]] * 2, 3)
    assert np.exp(log_weights[0])[(sequences.tokens[0] == 1).all(1)].sum() == pytest.approx(1)
    assert (sequences.finish[1] == rage.Finish.FAILED).all()


def test_particles_reject_zero_gamma():
    with pytest.raises(ValueError, match="gamma or temperature"):
        rage.Particles(4, ENERGY.replace(gamma=0))
