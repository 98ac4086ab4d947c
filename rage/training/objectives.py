"""Loss functions and the metrics that training reports."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from rage.core.batch_ops import normalize_vectors
from rage.core.jit import use_full_precision
from rage.models.decoder import Decoder
from rage.models.world_model import PREDICTOR_DISCOUNTS, Whitener, apply_predictor
from rage.training.cross_entropy import compute_cross_entropy

States = Float[Array, "batch sequence_length state_size"]  # Whitened hidden states.
type Metrics = dict[str, Array]

WORLD_LOSS_WEIGHT = 0.3  # Relative to the cross-entropy.


def compute_discounted_mean(states: States, discount: float) -> States:
    """Return, at each position t, the mean of the states at positions s >= t, weighted by `discount ** (s - t)`.

    `states` are hidden states. The weights are normalized over the rest of the sequence. A `discount` of 0 is the
    identity.
    """
    if not discount:
        return states
    positions = jnp.arange(states.shape[1])
    offsets = positions[None] - positions[:, None]
    weights = jnp.where(offsets >= 0, discount ** jnp.abs(offsets), 0)
    return jnp.einsum("ts,bsw->btw", weights / weights.sum(1, keepdims=True), states)


def compute_world_loss(
    predictor_params: dict[str, Any], states: States, embeddings: Float[Array, "batch sequence_length hidden_size"]
) -> tuple[Array, Metrics]:
    """Return the sum of the predictors' mean squared errors, each divided by the mean square of its target.

    A predictor is a small network that maps the decoder's hidden state at position t and the embedding of token t + 1
    to the discounted mean of the hidden states from t + 1 on. Together the predictors are called the world model.

    Args:
        predictor_params: The parameters by predictor name. `PREDICTOR_DISCOUNTS` has each name's discount factor.
        states: The whitened hidden state at each position.
        embeddings: The standardized embedding of the token at each position.

    Returns:
        The scalar loss, and two metrics per predictor: the cosine similarity of its prediction to the target, and the
        same for a baseline that copies the current state.
    """
    loss = jnp.zeros(())
    metrics = {}
    for name, discount in PREDICTOR_DISCOUNTS.items():
        # Without the stop-gradient, the decoder could lower the loss by making its states trivial to predict.
        targets = lax.stop_gradient(compute_discounted_mean(states[:, 1:], discount))
        predictions = apply_predictor(predictor_params[name], states[:, :-1], embeddings[:, 1:])
        loss += jnp.square(predictions - targets).mean() / jnp.square(targets).mean()
        metrics[f"{name}_cosine"] = _compute_mean_cosine(predictions, targets)
        metrics[f"{name}_cosine_of_copying"] = _compute_mean_cosine(states[:, :-1], targets)
    return loss, metrics


def compute_joint_loss(
    decoder: Decoder,
    predictor_params: dict[str, Any],
    token_ids: Int[Array, "batch sequence_length"],
    dropout_key: Array | None,
) -> tuple[Array, Metrics]:
    """Return the next-token cross-entropy plus the weighted world-model loss, and the metrics of both.

    The world model is small networks, `predictor_params`, that regress the decoder's later hidden states (`latent`) on
    the current one and the next token. Hidden states are whitened with the statistics of the batch, which prevents
    representation collapse. Dropout is disabled if `dropout_key` is None.
    """
    input_ids = token_ids[:, :-1]
    hidden_states = decoder.forward(input_ids, jnp.ones_like(input_ids, bool), dropout_key).latent
    cross_entropy = compute_cross_entropy(hidden_states, decoder.head, token_ids[:, 1:])
    embeddings = decoder.embedding[input_ids]
    whitener = Whitener.fit(hidden_states, embeddings, is_smooth=True)
    world_loss, metrics = compute_world_loss(
        predictor_params, whitener(hidden_states), whitener.standardize_embeddings(embeddings)
    )
    return cross_entropy + WORLD_LOSS_WEIGHT * world_loss, {"cross_entropy": cross_entropy, **metrics}


@use_full_precision()
def compute_effective_rank(hidden_states: Float[Array, "*batch hidden_size"]) -> Float[Array, ""]:
    """Return exp of the entropy of the normalized singular values of the centered `hidden_states`.

    The result is 1 if they have collapsed to one direction, and `hidden_size` if they are isotropic.
    """
    covariance = jnp.cov(hidden_states.reshape(-1, hidden_states.shape[-1]), rowvar=False)
    singular_values = jnp.sqrt(jnp.maximum(jnp.linalg.eigvalsh(covariance), 0))
    return jnp.exp(jax.scipy.special.entr(singular_values / singular_values.sum()).sum())


def _compute_mean_cosine(predictions: States, targets: States) -> Float[Array, ""]:
    """Return the cosine similarity along the last axis, averaged over all positions."""
    return (normalize_vectors(predictions) * normalize_vectors(targets)).sum(-1).mean()
