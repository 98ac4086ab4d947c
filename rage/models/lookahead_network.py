"""The trainable form of a lookahead predictor: a Flax network, and two projections of the decoder's LM head."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx
from jax import Array
from jaxtyping import Float

from rage.core.jit import bounded_jit, use_full_precision
from rage.core.pytree import Node, static
from rage.io.files import write_atomically
from rage.models.lookahead import Horizon, Lookahead
from rage.models.model_directory import LOOKAHEAD_FILE_NAME, compute_fingerprint

Predictor = nn.Module | nnx.Module  # Maps states [..., hidden_size + 2] and goals [..., GOAL_SIZE] to queries.

GOAL_SIZE = 256
NUM_STATE_SCALARS = 2  # See `build_predictor_inputs`.
PROJECTION_SCALE = 0.15  # Lowers the learning rate of the projections, so that they keep their initial structure.
GAIN_SCALE = 0.1  # Keeps an untrained network near a gain of 1.


class GatedPredictor(nn.Module):
    """The default network: query = output(gain(state) * goal_layer(goal)).

    A token's score is linear in the goal, so it has the form Pred(z, a) . goal, where Pred is gated by the state z.
    """

    width: int = 384
    query_size: int = 128

    @nn.compact
    def __call__(self, states: Array, goals: Array) -> Array:
        """Return the queries [..., query_size], which are 0 before training."""
        hidden = nn.gelu(nn.Dense(self.width, name="hidden")(states))
        gains = 1 + GAIN_SCALE * nn.Dense(self.width, name="gain")(hidden)
        output_layer = nn.Dense(self.query_size, use_bias=False, kernel_init=nn.initializers.zeros, name="output")
        return output_layer(gains * nn.Dense(self.width, name="goal")(goals))


class Network(Node):
    """A Linen module or an NNX graph definition with its parameters, as a pytree that can be called."""

    definition: Any = static()
    params: Any

    @classmethod
    def create(cls, predictor: Predictor, key: Array, hidden_size: int) -> "Network":
        """Initialize a Linen `predictor` from `key`, or take the parameters that an NNX one already has."""
        if isinstance(predictor, nnx.Module):
            definition, state = nnx.split(predictor)
            if nnx.state(predictor, nnx.Not(nnx.Param)):
                raise ValueError(
                    "predictor has variables other than nnx.Param; expected no dropout or batch statistics"
                )
            return cls(definition, nnx.to_pure_dict(state))
        if not isinstance(predictor, nn.Module):
            raise ValueError(f"predictor is {predictor!r:.60}; expected an instance of a Flax module")
        return cls(predictor, predictor.init(key, *_create_dummy_inputs(hidden_size)).get("params", {}))

    def __call__(self, states: Array, goals: Array) -> Any:
        if isinstance(self.definition, nn.Module):
            return self.definition.apply({"params": self.params}, states, goals)
        return nnx.merge(self.definition, self.params)(states, goals)


class Statistics(NamedTuple):
    """The center and scale of each coordinate of the hidden states and of the LM head's rows, [hidden_size]."""

    latent_mean: Any
    latent_scale: Any
    head_mean: Any
    head_scale: Any


class LookaheadParams(NamedTuple):
    """The trained parameters for one horizon. The field names are stored keys.

    Attributes:
        network: The predictor network.
        token_projection: Maps a standardized row of the LM head to the token's vector, [hidden_size, query_size].
        goal_projection: Maps such a row to the token's vector as part of a goal, [hidden_size, GOAL_SIZE].
    """

    network: Network
    token_projection: Any
    goal_projection: Any


def initialize_lookahead(predictor: Predictor, key: Array, components: Float[Array, "size size"]) -> LookaheadParams:
    """Return untrained parameters, whose projections are the leading columns of `components`, repeated if necessary.

    Raises:
        ValueError: If `predictor` does not return one vector for each state.
    """
    hidden_size = len(components)
    network = Network.create(predictor, key, hidden_size)
    inputs = _create_dummy_inputs(hidden_size)
    queries = jax.eval_shape(network, *inputs)
    if np.shape(queries)[:-1] != inputs[0].shape[:-1]:
        raise ValueError(
            f"predictor returned the shape {np.shape(queries)} for states of shape {inputs[0].shape}; expected one "
            "vector for each state"
        )
    token_projection, goal_projection = (
        components[:, np.arange(size) % hidden_size] / PROJECTION_SCALE for size in (queries.shape[-1], GOAL_SIZE)
    )
    return LookaheadParams(network, token_projection, goal_projection)


@use_full_precision()
def describe_predictor(predictor: Predictor, hidden_size: int) -> str:
    """Validate `predictor`, and return its class name, its size and a checksum of its output for fixed random values.

    The checksum distinguishes modules with equal parameter shapes, such as two with different activation functions.
    """
    rng = np.random.default_rng(0)

    def sample_normal_array(array: Any) -> np.ndarray:
        return rng.normal(0, 0.2, array.shape).astype(array.dtype)

    network = jax.eval_shape(lambda: initialize_lookahead(predictor, jax.random.key(0), jnp.eye(hidden_size))).network
    network, inputs = jax.tree.map(sample_normal_array, (network, _create_dummy_inputs(hidden_size)))
    queries = np.asarray(jax.jit(Network.__call__)(network, *inputs), np.float32)
    checksum = (queries * sample_normal_array(queries)).sum()
    param_count = sum(param.size for param in jax.tree.leaves(network))
    return f"{type(predictor).__name__} of {param_count} parameters, checksum {checksum:.3g}"


def project_tokens(params: LookaheadParams, statistics: Statistics, head_rows: Array) -> Array:
    """Return the vectors by whose product with a query the tokens with the LM head rows `head_rows` are scored."""
    vectors = _project_standardized(head_rows, statistics, params.token_projection)
    return vectors / math.sqrt(8 * vectors.shape[-1])  # Larger vectors would make the first updates overshoot.


def project_goal_tokens(params: LookaheadParams, statistics: Statistics, head_rows: Array) -> Array:
    """Return the goal vectors of the tokens with the LM head rows `head_rows`."""
    return _project_standardized(head_rows, statistics, params.goal_projection)


def save_lookaheads(directory: Path, statistics: Statistics, params: dict[Horizon, LookaheadParams]) -> None:
    """Write `statistics` in float32 and each horizon's `params` in float16 to a model `directory`."""
    tree = {"statistics": statistics, **jax.tree.map(lambda array: np.asarray(array, np.float16), params)}
    tensors = {_get_key(path): np.asarray(array, order="C") for path, array in jax.tree.leaves_with_path(tree)}
    with write_atomically(directory / LOOKAHEAD_FILE_NAME) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(tensors))


def load_lookahead(directory: Path, horizon: Horizon, predictor: Predictor | None, head: Array) -> Lookahead:
    """Read the predictor for `horizon` from a model `directory`, for the decoder with the LM head `head`.

    Raises:
        ValueError: If the file is damaged, or its arrays are not those of `predictor` (by default `GatedPredictor`).
    """
    path = directory / LOOKAHEAD_FILE_NAME
    try:
        tensors = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None

    def create_template() -> dict[str, Any]:
        identity = jnp.eye(head.shape[1])
        params = initialize_lookahead(predictor or GatedPredictor(), jax.random.key(0), identity)
        return {"statistics": Statistics(*identity[:4]), horizon: params}

    template = jax.eval_shape(create_template)
    expected_shapes = {_get_key(key_path): array.shape for key_path, array in jax.tree.leaves_with_path(template)}
    stored_shapes = {key: array.shape for key, array in tensors.items() if key.startswith(tuple(template))}
    if mismatches := expected_shapes.items() ^ stored_shapes.items():
        raise ValueError(
            f"{path} and the predictor differ in the array {min(mismatches)[0]}; pass the Flax module that it was "
            "fitted with, as in rage.load(directory, predictor=module)"
        )
    tree = jax.tree.map_with_path(
        lambda key_path, _: jax.device_put(tensors[_get_key(key_path)].astype(np.float32)), template
    )
    statistics, params = tree["statistics"], tree[horizon]
    tables = _compute_tables(params, statistics, head)
    fingerprint = compute_fingerprint([params.token_projection, params.goal_projection])
    return Lookahead(params.network, statistics.latent_mean, statistics.latent_scale, *tables, fingerprint)


@bounded_jit(runs_model=False)
def _compute_tables(params: LookaheadParams, statistics: Statistics, head: Array) -> tuple[Array, Array]:
    return project_tokens(params, statistics, head), project_goal_tokens(params, statistics, head).astype(jnp.bfloat16)


def _project_standardized(head_rows: Array, statistics: Statistics, projection: Array) -> Array:
    """Standardize and project `head_rows` [num_tokens, hidden_size], without a standardized copy of them."""
    scaled_projection = PROJECTION_SCALE * projection / statistics.head_scale[:, None]
    return head_rows @ scaled_projection - statistics.head_mean[None] @ scaled_projection


def _create_dummy_inputs(hidden_size: int) -> tuple[Array, Array]:
    return jnp.zeros((1, 1, hidden_size + NUM_STATE_SCALARS)), jnp.zeros((1, 1, GOAL_SIZE))


def _get_key(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
