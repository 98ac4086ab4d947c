"""The sparse mixture of experts, compared with a dense computation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rage.core.profile import PROFILES, use_profile
from rage.layers.experts import Routing, apply_experts

NUM_EXPERTS = 7
WEIGHTS = jnp.array(np.random.default_rng(0).normal(size=(NUM_EXPERTS, 5, 5)))


def apply_expert(weights, rows):
    return jnp.tanh(rows @ weights[0])


def make_inputs(num_tokens, num_selected_experts=NUM_EXPERTS):
    """Return random hidden states, and a routing of each to two of the first `num_selected_experts` experts."""
    rng = np.random.default_rng(num_tokens)
    expert_indices = rng.random((num_tokens, num_selected_experts)).argsort()[:, :2]
    return rng.normal(size=(num_tokens, 5)).astype(np.float32), Routing(
        jnp.array(expert_indices), rng.random((num_tokens, 2))
    )


def compute_dense_outputs(inputs, routing):
    outputs = jnp.tanh(jnp.einsum("ti,tkio->tko", inputs, WEIGHTS[routing.expert_indices]))
    return jnp.einsum("tko,tk->to", outputs, routing.coefficients)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("num_tokens", [1, 3, 41])
def test_apply_experts_matches_dense_for_balanced_and_skewed_routing(num_tokens, platform):
    apply_sparse = jax.jit(lambda *arguments: apply_experts(apply_expert, *arguments))
    for num_selected_experts in (2, NUM_EXPERTS):
        inputs, routing = make_inputs(num_tokens, num_selected_experts)
        expected = compute_dense_outputs(inputs, routing)
        with use_profile(PROFILES[platform]):
            np.testing.assert_allclose(apply_sparse([WEIGHTS], inputs, routing), expected, atol=1e-5)


def test_apply_experts_gradient_matches_dense():
    inputs, routing = make_inputs(3)
    gradient = jax.jit(jax.grad(lambda rows: apply_experts(apply_expert, [WEIGHTS], rows, routing).sum()))
    expected = jax.grad(lambda rows: compute_dense_outputs(rows, routing).sum())(inputs)
    np.testing.assert_allclose(gradient(inputs), expected, atol=1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator also runs the unused tiles")
def test_apply_experts_runs_only_selected_experts():
    executed_experts = []

    def record_expert(weights, rows):
        jax.debug.callback(lambda index: executed_experts.append(int(index)), weights[0])
        return rows

    inputs, routing = make_inputs(3, num_selected_experts=2)
    apply_experts(record_expert, [jnp.arange(NUM_EXPERTS)], jnp.array(inputs), routing).block_until_ready()
    jax.effects_barrier()
    assert sorted(executed_experts) == [0, 1]
