"""A linear probe on world model states, used as a cost, and its safetensors format."""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax import Array
from jaxtyping import Float

from rage.core.jit import bounded_jit, use_full_precision
from rage.core.pytree import Node, static
from rage.io.files import write_atomically
from rage.steering.state_costs import States
from rage.steering.targets import SteeringTarget

FORMAT_VERSION = 1
NUM_NEWTON_STEPS = 12
MAX_CG_STEPS = 100  # Conjugate gradient iterations for each Newton step.
MIN_GRADIENT_NORM = 1e-6
# The tensor name of each field of `SteeringTarget`. The names are part of the file format, and never change.
TARGET_TENSOR_NAMES = {
    "vector": "nudge",
    "reward_token_ids": "sought",
    "rewards": "rewards",
    "penalty_token_ids": "shunned",
    "penalties": "penalties",
    "word_token_ids": "spellings",
}


class CostHead(Node):
    """A linear probe (logistic regression) whose cost is the probability that a state is of the negative class.

    Attributes:
        weights: The probe's weights [state_size], or None if the model had no world model.
        bias: The probe's scalar bias, or None if the model had no world model.
        target: The steering vector and token lists that the default rule steers by. `rage.cost_head` sets it.
        decoder: The fingerprint of the decoder that the head was fitted on. `rage.cost_head` sets it.
    """

    weights: Float[Array | np.ndarray, " state_size"] | None
    bias: Float[Array | np.ndarray, ""] | None
    target: SteeringTarget | None = None
    decoder: str | None = static(default=None)

    @use_full_precision()
    def __call__(self, states: States) -> Float[Array, "batch num_candidates"]:
        """Return the logistic probe's probability that each of `states` is of the negative (undesired) class.

        `states` are the decoder's whitened hidden states after candidate tokens, predicted or actual. The probe has
        weights only if it was fitted with a world model, which supplies the whitening transform.
        """
        if self.weights is None or self.bias is None:
            raise ValueError(
                "CostHead.weights is None, so it cannot score states; expected a cost head fitted with a world model"
            )
        return jax.nn.sigmoid(states @ self.weights + self.bias)

    def save(self, path: str | Path) -> None:
        """Write this head to the safetensors file `path`, atomically. Fields that are None are omitted."""
        fields = {"weights": self.weights, "bias": self.bias}
        if self.target is not None:
            fields |= {name: getattr(self.target, field) for field, name in TARGET_TENSOR_NAMES.items()}
        tensors = {name: np.array(value) for name, value in fields.items() if value is not None}
        metadata = {"rage": str(FORMAT_VERSION), "decoder": self.decoder or ""}
        with write_atomically(Path(path)) as temporary_path:
            temporary_path.write_bytes(safetensors.numpy.save(tensors, metadata))

    @classmethod
    def load(cls, path: str | Path) -> "CostHead":
        """Read the file `path` that `save` wrote. Raises `ValueError` for any other file or format version."""
        try:
            tensors = safetensors.numpy.load_file(path)
            metadata = safetensors.safe_open(path, "numpy").metadata() or {}
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is not a cost head; expected a file from CostHead.save ({error})") from None
        if metadata.get("rage") != str(FORMAT_VERSION):
            raise ValueError(f"{path} has cost head format {metadata.get('rage')}; expected format {FORMAT_VERSION}")
        target = None
        if TARGET_TENSOR_NAMES["vector"] in tensors:
            target = SteeringTarget(**{field: tensors[name] for field, name in TARGET_TENSOR_NAMES.items()})
        return cls(tensors.get("weights"), tensors.get("bias"), target, metadata["decoder"] or None)

    @classmethod
    def fit(
        cls,
        wanted: Float[Array | np.ndarray, "num_positive state_size"],
        unwanted: Float[Array | np.ndarray, "num_negative state_size"],
        ridge: float = 0.3,
    ) -> "CostHead":
        """Fit a class-balanced logistic regression on hidden states: both classes have equal weight in the loss.

        Args:
            wanted: The positive states [num_positive, state_size], which get a low cost.
            unwanted: The negative states [num_negative, state_size], which get a high cost.
            ridge: The coefficient of the L2 penalty on the weights.

        Returns:
            A head with `weights` and `bias` only.
        """
        chex.assert_shape([wanted, unwanted], (None, wanted.shape[-1]))
        params = _fit_logistic_regression(wanted, unwanted, ridge)
        return cls(params[:-1], params[-1])


@bounded_jit(runs_model=False)
def _fit_logistic_regression(positive_states: Array, negative_states: Array, ridge: float) -> Array:
    """Return the weights, then the bias, of a logistic regression in which `negative_states` have the label 1."""

    def compute_loss(params: Array) -> Array:
        """Return the sum of both classes' mean cross-entropies and the L2 penalty."""
        weights, bias = params[:-1], params[-1]
        positive_loss = jax.nn.softplus(positive_states @ weights + bias).mean()
        negative_loss = jax.nn.softplus(-negative_states @ weights - bias).mean()
        return positive_loss + negative_loss + ridge * jnp.square(weights).sum()

    def take_newton_step(_: Array, params: Array) -> Array:
        """Return `params` after one undamped Newton step on the convex loss, without forming its Hessian."""
        gradient, apply_hessian = jax.linearize(jax.grad(compute_loss), params)
        step, _ = jax.scipy.sparse.linalg.cg(
            apply_hessian, gradient, tol=1e-3, atol=MIN_GRADIENT_NORM, maxiter=MAX_CG_STEPS
        )
        return params - step

    initial_params = jnp.zeros(positive_states.shape[-1] + 1, jnp.float32)
    return jax.lax.fori_loop(0, NUM_NEWTON_STEPS, take_newton_step, initial_params)
