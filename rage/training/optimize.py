"""The optimization loop of `fit` and `train`.

Each batch and dropout key is a function of the step index, so a resumed run reproduces an uninterrupted one.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from rage.backend.mesh import make_mesh, shard_batch, to_host
from rage.core.jit import bounded_jit
from rage.io import checkpoint
from rage.io.progress import log_message, track_progress
from rage.training.objectives import Metrics

# Maps (params, batch, dropout_key) to (loss, metrics). `dropout_key` is None during validation.
type LossFn = Callable[[Any, Any, Array | None], tuple[Array, Metrics]]

NUM_CHECKPOINTS = 20
# The columns of a loss curve, which has one row per checkpoint. The training loss is the mean since the previous row.
STEP_COLUMN, TRAIN_LOSS_COLUMN, VALIDATION_LOSS_COLUMN = range(3)


class TrainState(NamedTuple):
    """The state that a checkpoint stores. Leaves are stored by index, so the order of the fields is fixed.

    Attributes:
        step: The number of completed steps.
        params: The current parameters.
        opt_state: The optimizer state.
        loss_curve: [num_checkpoints, 3]: the step, training loss and validation loss at each checkpoint.
        best_loss: The lowest validation loss so far. A stored state may omit this field and the next.
        best_params: The parameters that had `best_loss`.
    """

    step: Any
    params: Any
    opt_state: Any
    loss_curve: Any
    best_loss: Any
    best_params: Any


def make_optimizer(num_steps: int, learning_rate: float, block_lr_scale: float = 1.0) -> optax.GradientTransformation:
    """Return AdamW with gradient clipping, and a linear warm-up followed by cosine decay over `num_steps`.

    The learning rate of the transformer blocks is multiplied by `block_lr_scale`. At the high learning rate that the
    embeddings need, blocks with a large hidden size learn to add a constant vector to the residual stream. That vector
    dominates the token embeddings, so all hidden states become nearly equal.
    """

    def get_weight_decay_mask(params: Any) -> Any:
        """Select the matrices, so that biases and norm scales get no weight decay."""
        return jax.tree.map(lambda param: param.ndim > 1, params)

    def get_block_mask(params: Any) -> Any:
        """Select the parameters of the transformer blocks, whose learning rate is scaled separately."""
        return jax.tree.map_with_path(lambda path, _: "block_" in jax.tree_util.keystr(path), params)

    schedule = optax.warmup_cosine_decay_schedule(
        init_value=0,
        peak_value=learning_rate,
        warmup_steps=num_steps // 30,
        decay_steps=num_steps,
        end_value=learning_rate / 50,
    )
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(schedule, b2=0.98, weight_decay=0.1, mask=get_weight_decay_mask),
        optax.masked(optax.scale(block_lr_scale), get_block_mask),
    )


def make_train_step(loss_fn: LossFn, optimizer: optax.GradientTransformation, seed: int) -> Callable[..., Any]:
    """Return a jitted function from (step, params, opt_state, batch) to the new (params, opt_state) and the loss."""

    @bounded_jit()
    def run_train_step(step: int, params: Any, opt_state: Any, batch: Any) -> tuple[Any, Any, Array]:
        """Apply one optimizer update. The dropout key depends only on `seed` and `step`, so resuming reproduces it."""
        dropout_key = jax.random.fold_in(jax.random.key(seed), step)
        (loss, _), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, batch, dropout_key)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    return run_train_step


def optimize_params(
    loss_fn: LossFn,
    initial_params: Any,
    get_batch: Callable[[int], Any],
    validation_batches: Sequence[Any],
    *,
    num_steps: int,
    learning_rate: float,
    seed: int,
    checkpoint_directory: Path,
    block_lr_scale: float = 1.0,
) -> tuple[Any, np.ndarray, dict[str, float]]:
    """Minimize `loss_fn`, resuming from the latest checkpoint if there is one.

    The loop validates and saves a checkpoint at `NUM_CHECKPOINTS` evenly spaced steps. It also saves on Ctrl-C.

    Args:
        loss_fn: Maps (params, batch, dropout_key) to (loss, metrics).
        initial_params: The parameters at step 0.
        get_batch: Returns the training batch for a step index.
        validation_batches: The batches that the validation loss and the metrics are averaged over.
        num_steps: The total number of optimizer steps.
        learning_rate: The peak learning rate.
        seed: The seed of the dropout keys.
        checkpoint_directory: Where checkpoints are saved and restored.
        block_lr_scale: The learning rate multiplier of the transformer blocks.

    Returns:
        The parameters with the lowest validation loss, the loss curve, and the validation metrics of those parameters.
        The curve is [num_checkpoints, 3], with the columns step, mean training loss and validation loss.
    """
    optimizer = make_optimizer(num_steps, learning_rate, block_lr_scale)
    mesh = make_mesh()
    run_train_step = make_train_step(loss_fn, optimizer, seed)
    jitted_loss_fn = bounded_jit()(loss_fn)  # `jax.jit` with a bounded cache of executables.

    def evaluate_params(params: Any) -> tuple[float, dict[str, float]]:
        """Return the loss and the metrics of `params`, averaged over the validation batches."""
        outputs = to_host([jitted_loss_fn(params, shard_batch(batch, mesh), None) for batch in validation_batches])
        return jax.tree.map(lambda *values: float(np.mean(values)), *outputs)

    checkpoint_steps = np.unique(np.ceil(np.linspace(0, num_steps, NUM_CHECKPOINTS + 1)[1:])).astype(int)
    interval_lengths = np.diff(checkpoint_steps, prepend=0)
    initial_state = TrainState(
        step=0,
        params=initial_params,
        opt_state=optimizer.init(initial_params),
        loss_curve=np.column_stack([checkpoint_steps, np.zeros((len(checkpoint_steps), 2))]),
        best_loss=np.inf,
        best_params=initial_params,
    )
    state = checkpoint.restore_step(checkpoint_directory, initial_state)
    try:
        for step in track_progress(range(int(state.step), num_steps), "Training"):
            batch = shard_batch(get_batch(step), mesh)
            params, opt_state, device_loss = run_train_step(step, state.params, state.opt_state, batch)
            loss = float(to_host(device_loss))
            if not np.isfinite(loss):
                raise ValueError(f"training diverged: the loss is {loss} at step {step}")

            interval = int(np.searchsorted(checkpoint_steps, step + 1))
            loss_curve = state.loss_curve.copy()
            loss_curve[interval, TRAIN_LOSS_COLUMN] += loss / interval_lengths[interval]
            next_state = state._replace(step=step + 1, params=params, opt_state=opt_state, loss_curve=loss_curve)
            is_checkpoint_step = step + 1 == checkpoint_steps[interval]
            if is_checkpoint_step:
                validation_loss, _ = evaluate_params(params)
                # This also updates `best_loss` and `best_params` if `validation_loss` is the lowest so far.
                next_state = _record_validation_loss(next_state, interval, validation_loss)
            state = next_state  # A single assignment, so that Ctrl-C never saves a partially updated state.
            if is_checkpoint_step:
                checkpoint.save_step(checkpoint_directory, step + 1, state)
    except KeyboardInterrupt:
        checkpoint.save_step(checkpoint_directory, int(state.step), state)
        raise

    final_loss = state.loss_curve[-1, VALIDATION_LOSS_COLUMN]
    best_params = state.best_params if state.best_loss < final_loss else state.params
    return to_host(best_params), state.loss_curve, evaluate_params(best_params)[1]


def _record_validation_loss(state: TrainState, interval: int, validation_loss: float) -> TrainState:
    """Log `validation_loss`, and return `state` with it in row `interval` of the loss curve.

    If it is the lowest so far, the current parameters become the best parameters.
    """
    loss_curve = state.loss_curve.copy()
    loss_curve[interval, VALIDATION_LOSS_COLUMN] = validation_loss
    train_loss = loss_curve[interval, TRAIN_LOSS_COLUMN]
    log_message(f"step {state.step}: training loss {train_loss:.3f}, validation loss {validation_loss:.3f}")
    if validation_loss < state.best_loss:
        state = state._replace(best_loss=validation_loss, best_params=state.params)
    return state._replace(loss_curve=loss_curve)
