"""Tests of the optimization loop, its checkpoints and the loss functions."""

import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import read_json_output, start_python

from rage.io import checkpoint
from rage.models.world_model import Whitener
from rage.training.cross_entropy import compute_cross_entropy
from rage.training.objectives import compute_discounted_mean, compute_effective_rank
from rage.training.optimize import VALIDATION_LOSS_COLUMN, make_optimizer, optimize_params


def optimize_scalar(checkpoint_directory, interrupt_step=None):
    """Train one weight from 0 toward 1 for 10 steps. It overshoots 0.3, where the validation loss is lowest."""

    def get_batch(step):
        if step == interrupt_step:
            raise KeyboardInterrupt
        return np.ones(8)

    def compute_loss(weight, targets, _dropout_key):
        return jnp.square(weight - targets).mean(), {"weight": weight}

    return optimize_params(
        compute_loss,
        jnp.zeros(()),
        get_batch,
        validation_batches=[np.full(8, 0.3)],
        num_steps=10,
        learning_rate=0.15,
        seed=0,
        checkpoint_directory=checkpoint_directory,
    )


def test_optimize_params_keeps_best_params_across_resume(tmp_path):
    weight, loss_curve, metrics = optimize_scalar(tmp_path / "uninterrupted")
    assert weight == metrics["weight"] == pytest.approx(0.3, abs=0.03)
    assert loss_curve[-1, VALIDATION_LOSS_COLUMN] > 0.4**2
    with pytest.raises(KeyboardInterrupt):
        optimize_scalar(tmp_path / "resumed", interrupt_step=6)
    resumed_weight, _, _ = optimize_scalar(tmp_path / "resumed")
    assert resumed_weight == weight


@pytest.mark.parametrize("interrupt_step", [1, 9])
def test_optimize_params_resumes_checkpoint_without_best_params(interrupt_step, tmp_path):
    _, expected_curve, _ = optimize_scalar(tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        optimize_scalar(tmp_path / "resumed", interrupt_step)
    step_directory = tmp_path / "resumed" / str(interrupt_step)
    leaves = checkpoint.restore_tree(step_directory)
    # The last two leaves are `best_loss` and `best_params`.
    checkpoint.save_tree(step_directory, {str(index): leaves[str(index)] for index in range(len(leaves) - 2)})
    weight, loss_curve, _ = optimize_scalar(tmp_path / "resumed")
    np.testing.assert_array_equal(loss_curve, expected_curve)
    best_loss_after_resume = expected_curve[interrupt_step:, VALIDATION_LOSS_COLUMN].min()
    assert (weight - 0.3) ** 2 == pytest.approx(best_loss_after_resume, abs=1e-6)


def test_make_optimizer_scales_only_block_updates():
    params = {"decoder": {"block_0": {"up": jnp.zeros(2)}, "embedding": jnp.zeros(2)}}
    optimizer = make_optimizer(num_steps=10, learning_rate=1.0, block_lr_scale=0.25)
    updates, _ = optimizer.update(jax.tree.map(jnp.ones_like, params), optimizer.init(params), params)
    assert updates["decoder"]["block_0"]["up"][0] == pytest.approx(-0.25, abs=1e-4)
    assert updates["decoder"]["embedding"][0] == pytest.approx(-1, abs=1e-4)


def test_save_step_reports_write_failure_in_one_line_and_keeps_previous_checkpoint(tmp_path):
    script = """
import pathlib, resource, sys, numpy
from rage.io import checkpoint
directory = pathlib.Path(sys.argv[1])
checkpoint.save_step(directory, 1, [numpy.arange(3)])
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
try:
    checkpoint.save_step(directory, 2, list(numpy.random.default_rng(0).normal(size=(30, 10_000))))
except OSError as error:
    sys.exit(str(error))"""
    _, stderr = start_python(script, tmp_path, stderr=subprocess.PIPE).communicate(timeout=300)
    (message,) = stderr.splitlines()
    assert message.startswith(f"cannot write {tmp_path / '2'}: File too large;")
    assert checkpoint.restore_step(tmp_path, [0])[0].tolist() == [0, 1, 2]


def test_restore_tree_reads_array_saved_from_two_devices(tmp_path):
    script = """
import pathlib, sys, numpy
from rage.backend.mesh import make_mesh, shard_array
from rage.io import checkpoint
array = shard_array(numpy.arange(8.0), make_mesh())
checkpoint.save_tree(pathlib.Path(sys.argv[1]), {"array": array})
print(len(array.addressable_data(0)))"""
    shard_length = read_json_output(start_python(script, tmp_path / "saved", num_devices=2))
    assert shard_length == 4
    assert checkpoint.restore_tree(tmp_path / "saved")["array"].tolist() == list(range(8))


def test_cross_entropy_value_and_gradients_match_optax():
    rng = np.random.default_rng(0)
    hidden_states = jnp.asarray(rng.normal(size=(3, 32, 5)))
    lm_head = jnp.asarray(rng.normal(size=(7, 5)))
    target_ids = rng.integers(7, size=(3, 32))

    def compute_reference_loss(hidden_states, lm_head, target_ids):
        return optax.softmax_cross_entropy_with_integer_labels(hidden_states @ lm_head.T, target_ids).mean()

    def assert_close(actual_leaf, expected_leaf):
        np.testing.assert_allclose(actual_leaf, expected_leaf, atol=1e-5)

    actual = jax.value_and_grad(compute_cross_entropy, (0, 1))(hidden_states, lm_head, target_ids)
    expected = jax.value_and_grad(compute_reference_loss, (0, 1))(hidden_states, lm_head, target_ids)
    jax.tree.map(assert_close, actual, expected)


def test_discounted_mean_matches_closed_form():
    means = compute_discounted_mean(jnp.array([[[1.0], [2], [4]]]), 0.5)
    np.testing.assert_allclose(means.ravel(), [3 / 1.75, 4 / 1.5, 4], rtol=1e-6)


def test_effective_rank_counts_independent_dimensions():
    isotropic_states = np.random.default_rng(0).normal(size=(5000, 6))
    collapsed_states = isotropic_states[:, [0] * 6]
    assert compute_effective_rank(isotropic_states) == pytest.approx(6, abs=0.05)
    assert compute_effective_rank(collapsed_states) == pytest.approx(1, abs=0.05)


def test_smooth_whitener_of_large_hidden_size_has_same_basis_for_all_batches():
    first_batch, second_batch = np.random.default_rng(0).normal(0, 2, (2, 4000, 200)).astype(np.float32)
    fit_whitener = jax.jit(lambda batch: Whitener.fit(batch, batch, is_smooth=True))
    for batch in (first_batch, second_batch):
        np.testing.assert_allclose(fit_whitener(batch).whitening, np.eye(200, 192) / 2, atol=0.06)
