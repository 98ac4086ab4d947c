"""The chunked delta rule, compared with its recurrence in float64."""

import jax
import numpy as np
import pytest

from rage.layers.delta_net import DELTA_CHUNK_SIZE, DeltaRuleInputs, apply_delta_rule


@pytest.mark.parametrize("sequence_length", [1, 2 * DELTA_CHUNK_SIZE + 5])
def test_apply_delta_rule_matches_recurrence(sequence_length):
    rng = np.random.default_rng(0)
    queries, keys, values = rng.normal(size=(3, 3, sequence_length, 4))
    keys[1] = 1  # Repeated keys make the updates depend most strongly on each other.
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    betas = rng.random((3, sequence_length, 1))
    log_decays = -rng.random(betas.shape) * np.array([0.1, 0.001, 30])[:, None, None]
    memory = rng.normal(size=(3, 4, 4))
    inputs = DeltaRuleInputs(*(array[None].astype(np.float32) for array in (queries, keys, values, log_decays, betas)))
    outputs, final_memory = jax.jit(apply_delta_rule)(inputs, memory[None].astype(np.float32))

    for index in range(sequence_length):
        query, key, value, log_decay, beta = (
            array[:, index, None] for array in (queries, keys, values, log_decays, betas)
        )
        memory = memory * np.exp(log_decay)
        memory += key.mT @ (beta * (value - key @ memory))
        np.testing.assert_allclose(outputs[0, :, index, None], query @ memory, atol=1e-4)
    np.testing.assert_allclose(final_memory[0], memory, atol=1e-4)
