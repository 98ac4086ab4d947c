import itertools

import jax
import numpy as np
import pytest
from helpers import get_token_lists, make_keys, make_letter_model, make_random_table, make_table_model

import rage

PROBABILITIES = make_random_table(0, 3)
COSTS = np.array([0.0, 1.5, -0.5], np.float32)
SEQUENCES = list(itertools.product(range(3), repeat=3))


def compute_energies(turn):
    return COSTS[None] - 0.5 * jax.nn.log_softmax(turn.logits)


class ScaledScorer(rage.TokenScorer):
    scale: float = rage.setting()

    def energies(self, turn):
        return rage.per_row(self.scale, turn.logits) * compute_energies(turn)


def compute_total_energy(sequence):
    pairs = itertools.pairwise((0, *sequence))
    return sum(COSTS[token] - 0.5 * np.log(PROBABILITIES[previous, token]) for previous, token in pairs)


@pytest.mark.parametrize("scorer", [compute_energies, ScaledScorer(1)])
def test_beam_with_custom_scorer_matches_exhaustive_search(scorer):
    beam = rage.Beam(27, length_penalty=0, energy=scorer)
    sequences, scores = rage.beam_search(make_table_model(PROBABILITIES), beam, *rage.pad_left([[0]]), 3)
    np.testing.assert_allclose(-scores[0], sorted(map(compute_total_energy, SEQUENCES)), atol=1e-5)
    assert tuple(get_token_lists(sequences)[0]) == min(SEQUENCES, key=compute_total_energy)


def test_particles_with_custom_scorer_match_enumeration():
    model = make_table_model(PROBABILITIES)
    particles = rage.Particles(20_000, compute_energies)
    sequences, log_weights = rage.particle_search(make_keys(1), model, particles, *rage.pad_left([[0]]), 3)
    actual = np.bincount(np.asarray(sequences.tokens[0]) @ [9, 3, 1], np.exp(log_weights[0]), 27)
    expected = np.exp([-compute_total_energy(sequence) for sequence in SEQUENCES])
    np.testing.assert_allclose(actual, expected / expected.sum(), atol=0.015)


def test_custom_scorer_cannot_override_constraints():
    lm = make_letter_model(PROBABILITIES, "$ab", end_tokens=(0,))
    beam = rage.Beam(2, energy=lambda turn: jax.numpy.broadcast_to(COSTS, turn.logits.shape))
    assert rage.complete(lm, "a", beam, constraints=rage.Regex("aba"))[0].text == "aba"


@pytest.mark.parametrize("energy", [rage.Greedy(), rage.TopK(3), "football"])
def test_searches_reject_non_scorers(energy):
    for create_search in (lambda: rage.Beam(2, energy=energy), lambda: rage.Particles(2, energy)):
        with pytest.raises(ValueError, match="expected an EnergySearch"):
            create_search()
