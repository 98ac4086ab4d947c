"""The world model: two gated predictors over a decoder's whitened hidden states.

A latent is a hidden state of the decoder, and a state is a whitened latent.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from rage.core.jit import use_full_precision
from rage.core.pytree import Node
from rage.layers.whitening import compute_whitening_matrix
from rage.models.gated_predictor import Gated

MAX_STATE_SIZE = 192
COVARIANCE_RIDGE = 1e-3  # Added to the diagonal of the covariance, relative to the median variance.
VARIANCE_EPSILON = 1e-12
GATE_SCALE = 0.1  # Keeps an untrained predictor near an offset of 0 and a gain of 1.
# The discount factor with which each predictor's target averages the later states.
PREDICTOR_DISCOUNTS = {"next_state": 0.0, "future": 0.9}


class Whitener(Node):
    """A whitening transform for a decoder's hidden states, with a standardization for its token embeddings.

    Attributes:
        latent_mean: The mean hidden state.
        whitening: Maps centered hidden states to states with identity covariance.
        embedding_mean: The mean token embedding.
        embedding_scale: The standard deviation of each embedding dimension.
    """

    latent_mean: Float[Array, " hidden_size"]
    whitening: Float[Array, "hidden_size state_size"]
    embedding_mean: Float[Array, " hidden_size"]
    embedding_scale: Float[Array, " hidden_size"]

    @classmethod
    @use_full_precision()
    def fit(
        cls,
        latents: Float[Array, "*tokens hidden_size"],
        embeddings: Float[Array, "*tokens hidden_size"],
        is_smooth: bool = False,
    ) -> "Whitener":
        """Fit a whitening transform to the hidden states `latents`, and a mean and scale to the token `embeddings`.

        It keeps at most `MAX_STATE_SIZE` dimensions: the principal components or, if `is_smooth`, the first
        coordinates. Those are whitened by a Cholesky factor which, unlike PCA, varies smoothly with `latents`, so that
        training can differentiate it and all batches share one basis.
        """
        hidden_size = latents.shape[-1]
        latents = latents.reshape(-1, hidden_size)
        embeddings = embeddings.reshape(-1, hidden_size)
        covariance = jnp.cov(latents, rowvar=False)
        # The ridge keeps the covariance positive definite. The median scales it, since a few variances are outliers.
        covariance += COVARIANCE_RIDGE * jnp.median(jnp.diag(covariance)) * jnp.eye(hidden_size)
        if hidden_size > MAX_STATE_SIZE and not is_smooth:
            eigenvalues, eigenvectors = jnp.linalg.eigh(covariance)
            whitening = eigenvectors[:, -MAX_STATE_SIZE:] * jax.lax.rsqrt(eigenvalues[None, -MAX_STATE_SIZE:])
        else:
            whitening = compute_whitening_matrix(covariance[:MAX_STATE_SIZE, :MAX_STATE_SIZE])
            whitening = jnp.pad(whitening, ((0, hidden_size - len(whitening)), (0, 0)))
        return cls(latents.mean(0), whitening, embeddings.mean(0), jnp.sqrt(embeddings.var(0) + VARIANCE_EPSILON))

    @classmethod
    def from_record(cls, record: dict[str, Array]) -> "Whitener":
        """Return the whitening transform whose arrays `to_record` has stored in the checkpoint dict `record`."""
        return cls(record["latent_mean"], record["whitening"], record["embedding_mean"], record["embedding_scale"])

    def to_record(self) -> dict[str, Array]:
        """Return this transform's arrays by their keys in a checkpoint.

        A decoder hidden state (latent) is whitened as `(latent - latent_mean) @ whitening`, where `whitening` is
        [hidden_size, state_size]. The other arrays are [hidden_size]; `embedding_mean` and `embedding_scale` are the
        mean and standard deviation of each token embedding dimension.
        """
        return {
            "latent_mean": self.latent_mean,
            "whitening": self.whitening,
            "embedding_mean": self.embedding_mean,
            "embedding_scale": self.embedding_scale,
        }

    @use_full_precision()
    def __call__(self, latents: Float[Array, "*batch hidden_size"]) -> Float[Array, "*batch state_size"]:
        """Center and whiten hidden states.

        Args:
            latents: The decoder's hidden states, [..., hidden_size].

        Returns:
            States with zero mean and identity covariance, [..., state_size].
        """
        return (latents - jnp.broadcast_to(self.latent_mean, latents.shape)) @ self.whitening

    def standardize_embeddings(
        self, embeddings: Float[Array, "*batch hidden_size"]
    ) -> Float[Array, "*batch hidden_size"]:
        """Return token embeddings with zero mean and unit variance in each dimension."""
        mean = jnp.broadcast_to(self.embedding_mean, embeddings.shape)
        scale = jnp.broadcast_to(self.embedding_scale, embeddings.shape)
        return (embeddings - mean) / scale


class GatedNetwork(nn.Module):
    """The trainable predictor Pred(z, e) = offset(z) + gain(z) * token(e).

    z is a whitened state, and e a standardized token embedding. `token` is linear, so it is 0 for the mean embedding.
    """

    state_size: int

    def setup(self) -> None:
        """Create the layers of the predictor offset(state) + gain(state) * token(embedding).

        `hidden` and `output` form an MLP that yields the offset and the gain, and `shortcut` adds a linear term to the
        offset. `token` starts at zero, so that an untrained predictor ignores the token.
        """
        # Flax uses these four attribute names as the keys of the stored weights, so they must not change.
        self.hidden = nn.Dense(2 * self.state_size)
        self.output = nn.Dense(2 * self.state_size)
        self.shortcut = nn.Dense(self.state_size, use_bias=False)
        self.token = nn.Dense(self.state_size, use_bias=False, kernel_init=nn.initializers.zeros)

    def compute_gates(self, states: Array) -> tuple[Array, Array]:
        """Return the offset and the gain of the prediction offset + gain * token_vector, for whitened hidden `states`.

        All three are [..., state_size]. `GATE_SCALE` keeps an untrained network near an offset of 0 and a gain of 1.
        """
        offset, gain = jnp.split(self.output(nn.gelu(self.hidden(states))), 2, -1)
        return GATE_SCALE * (offset + self.shortcut(states)), 1 + GATE_SCALE * gain

    def project_embeddings(self, embeddings: Array) -> Array:
        """Map standardized token `embeddings`, [..., hidden_size], to token vectors with the Dense layer `self.token`.

        The result is [..., state_size], the size of a whitened hidden state. `__call__` predicts the state after a
        token as offset + gain * token_vector, where `compute_gates` derives the offset and gain from the current state.
        """
        return self.token(embeddings)

    def __call__(self, states: Array, embeddings: Array) -> Array:
        """Predict the decoder's whitened hidden state after the next token, [..., state_size].

        `states` are the current whitened hidden states, and `embeddings` [..., hidden_size] the standardized embeddings
        of the next tokens.
        """
        offset, gain = self.compute_gates(states)
        return offset + gain * self.project_embeddings(embeddings)


def initialize_predictors(key: Array, hidden_size: int) -> dict[str, Any]:
    """Return random `GatedNetwork` parameters for each predictor name, for a decoder of `hidden_size`.

    "next_state" predicts the decoder's next whitened hidden state, and "future" a discounted mean of the next and later
    ones. Whitening keeps at most `MAX_STATE_SIZE` dimensions.
    """
    state_size = min(hidden_size, MAX_STATE_SIZE)
    predictor_keys = jax.random.split(key, len(PREDICTOR_DISCOUNTS))
    return {
        name: GatedNetwork(state_size).init(predictor_key, jnp.zeros(state_size), jnp.zeros(hidden_size))["params"]
        for name, predictor_key in zip(PREDICTOR_DISCOUNTS, predictor_keys, strict=True)
    }


@use_full_precision()
def apply_predictor(params: Any, *inputs: Array, method: str = "__call__") -> Any:
    """Call `method` of the `GatedNetwork` with the parameters `params` on `inputs`.

    That Flax module predicts the decoder's whitened hidden states. Their size is the output size of its "token" layer,
    which projects token embeddings.
    """
    state_size = params["token"]["kernel"].shape[1]
    return GatedNetwork(state_size).apply({"params": params}, *inputs, method=method)


class WorldModel(Node):
    """A latent dynamics model, which predicts the decoder's whitened hidden state without running the decoder.

    Attributes:
        frame: The whitening transform. `frame(latents)` maps hidden states, [..., hidden_size], to states,
            [..., state_size].
        next_state: `next_state(latent, token)` predicts the state after `token`.
        future: `future(latent, token)` predicts the discounted mean of that state and the later ones.
    """

    frame: Whitener
    next_state: Gated
    future: Gated

    @classmethod
    def create(
        cls, whitener: Whitener, predictor_params: dict[str, Any], embedding: Float[Array, "vocab_size hidden_size"]
    ) -> "WorldModel":
        """Build the world model from each predictor's `GatedNetwork` parameters and the decoder's embedding matrix.

        A world model is two small networks that predict the decoder's hidden states, whitened by `whitener`, without
        running the decoder. They are the entries of `predictor_params`:

        - "next_state" predicts the hidden state after a token.
        - "future" predicts a discounted mean of that hidden state and the later ones.

        Each prediction is `offset + gain * table[token]`. `Gated` is the inference form of a `GatedNetwork`: its table,
        the network's projection of `embedding`, is precomputed, and `_compute_gates` maps the current hidden state to
        the offset and the gain.
        """
        tables = _compute_token_tables(whitener, predictor_params, embedding)
        predictors = {
            name: Gated(jax.tree_util.Partial(_compute_gates, predictor_params[name], whitener), tables[name])
            for name in PREDICTOR_DISCOUNTS  # Its keys are "next_state" and "future".
        }
        return cls(whitener, **predictors)


def _compute_gates(params: Any, whitener: Whitener, latents: Array) -> tuple[Array, Array]:
    """Whiten the hidden states `latents`, and return the offset and gain of the `GatedNetwork` with `params`.

    Both are [..., state_size]. The predicted whitened hidden state after a token is offset + gain * token_vector.
    """
    return apply_predictor(params, whitener(latents), method="compute_gates")


@jax.jit
def _compute_token_tables(whitener: Whitener, predictor_params: dict[str, Any], embedding: Array) -> dict[str, Array]:
    """Return, by predictor name, the vector of each token in the decoder's `embedding`, [vocab_size, state_size].

    A predictor estimates the whitened hidden state after a token as offset + gain * token_vector.
    """
    return {
        name: apply_predictor(params, whitener.standardize_embeddings(embedding), method="project_embeddings")
        for name, params in predictor_params.items()
    }
