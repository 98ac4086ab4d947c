"""The recurrent core of a gated delta net, Qwen3.5's linear attention.

Each head has a memory matrix S, [key_dim, value_dim]. A token decays it, moves the value stored at its key toward its
own value, and reads it with its query:

    S = exp(log_decay) * S;  S += outer(key, beta * (value - key @ S));  output = query @ S
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

DELTA_CHUNK_SIZE = 64  # The number of tokens whose updates are solved at once.
L2_NORM_EPSILON = 1e-6

type Memory = Float[Array, "batch num_heads key_dim value_dim"]


class DeltaNetSizes(NamedTuple):
    """The sizes of a gated delta net. Adjacent value heads share a head of queries and keys."""

    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel_dim: int

    @property
    def projection_sizes(self) -> list[int]:
        """The sizes of the convolution's input (queries, keys, values), the betas, the steps and the output gate."""
        value_size = self.num_value_heads * self.value_head_dim
        num_channels = 2 * self.num_key_heads * self.key_head_dim + value_size
        return [num_channels, self.num_value_heads, self.num_value_heads, value_size]


class DeltaNetWeights(NamedTuple):
    """The parameters of the recurrence. A head's log-decay is `-exp(log_rate) * softplus(step + step_bias)`."""

    kernel: Float[Array, "num_channels 1 kernel_size"]
    log_rates: Float[Array, " num_value_heads"]
    step_bias: Float[Array, " num_value_heads"]


class DeltaNetState(NamedTuple):
    """The cache of one gated delta-net layer, whose size does not depend on the sequence length."""

    recent_inputs: Float[Array, "batch kernel_size-1 num_channels"]  # The last inputs of the convolution.
    memory: Memory


class DeltaRuleInputs(NamedTuple):
    """The float32 operands of the delta rule. A token whose fields are all zero leaves the memory unchanged."""

    queries: Float[Array, "batch num_heads sequence_length key_dim"]
    keys: Float[Array, "batch num_heads sequence_length key_dim"]
    values: Float[Array, "batch num_heads sequence_length value_dim"]
    log_decays: Float[Array, "batch num_heads sequence_length 1"]
    betas: Float[Array, "batch num_heads sequence_length 1"]


def run_delta_net(
    sizes: DeltaNetSizes, weights: DeltaNetWeights, inputs: Array, state: DeltaNetState | None
) -> tuple[Float[Array, "batch sequence_length num_value_heads value_head_dim"], DeltaNetState]:
    """Return the float32 output of each head, and the state after the last token.

    Args:
        sizes: The layer's sizes.
        weights: The layer's parameters.
        inputs: The first three of `sizes.projection_sizes`, concatenated, [batch, sequence_length, size].
        state: The state before `inputs`, or None at the start. Leading inputs of zeros do not change the latter.
    """
    batch_size, sequence_length, _ = inputs.shape
    num_heads, num_channels = sizes.num_value_heads, sizes.projection_sizes[0]
    if state is None:
        state = DeltaNetState(
            jnp.zeros((batch_size, sizes.conv_kernel_dim - 1, num_channels), inputs.dtype),
            jnp.zeros((batch_size, num_heads, sizes.key_head_dim, sizes.value_head_dim), jnp.float32),
        )

    def split_heads(states: Array, head_dim: int) -> Array:
        """Return `states` as [batch, num_heads, sequence_length, head_dim], repeating the heads that are shared."""
        heads = states.astype(jnp.float32).reshape(batch_size, sequence_length, -1, head_dim).swapaxes(1, 2)
        return heads.repeat(num_heads // heads.shape[1], 1)

    channels, betas, steps = jnp.split(inputs, [num_channels, num_channels + num_heads], -1)
    convolved, recent_inputs = _convolve_causally(channels, weights.kernel, state.recent_inputs)
    key_size = sizes.num_key_heads * sizes.key_head_dim
    queries, keys, values = jnp.split(jax.nn.silu(convolved), [key_size, 2 * key_size], -1)
    log_rates, step_bias = (weight.astype(jnp.float32)[None, None] for weight in (weights.log_rates, weights.step_bias))
    rule_inputs = DeltaRuleInputs(
        _normalize_l2(split_heads(queries, sizes.key_head_dim)) * sizes.key_head_dim**-0.5,
        _normalize_l2(split_heads(keys, sizes.key_head_dim)),
        split_heads(values, sizes.value_head_dim),
        split_heads(-jnp.exp(log_rates) * jax.nn.softplus(steps + step_bias), 1),
        jax.nn.sigmoid(split_heads(betas, 1)),
    )
    outputs, memory = apply_delta_rule(rule_inputs, state.memory)
    return outputs.swapaxes(1, 2), DeltaNetState(recent_inputs, memory)


def _normalize_l2(vectors: Array) -> Array:
    """Scale `vectors` to unit length along the last axis."""
    return vectors * lax.rsqrt(jnp.square(vectors).sum(-1, keepdims=True) + L2_NORM_EPSILON)


def _convolve_causally(
    inputs: Float[Array, "batch sequence_length num_channels"],
    kernel: Float[Array, "num_channels 1 kernel_size"],
    recent_inputs: Float[Array, "batch kernel_size-1 num_channels"],
) -> tuple[Array, Array]:
    """Return the depthwise convolution of `inputs`, which follow `recent_inputs`, and the next `recent_inputs`."""
    sequence_length = inputs.shape[1]
    history = jnp.concatenate([recent_inputs, inputs], 1)
    taps = kernel[:, 0].T.astype(jnp.float32)[:, None, None]
    products = [history[:, offset : offset + sequence_length] * tap for offset, tap in enumerate(taps)]
    return sum(products[1:], products[0]), history[:, sequence_length:]


def apply_delta_rule(inputs: DeltaRuleInputs, memory: Memory) -> tuple[Array, Memory]:
    """Return each token's output, in the shape of `inputs.values`, and the memory after the last token."""
    batch_size, num_heads, sequence_length, _ = inputs.values.shape
    if sequence_length == 1:
        return _apply_to_token(inputs, memory)
    chunk_size = min(sequence_length, DELTA_CHUNK_SIZE)

    def split_chunks(array: Array) -> Array:
        """Pad the sequence axis with zeros, and split it into chunks along a new leading axis."""
        padded = jnp.pad(array, ((0, 0), (0, 0), (0, -sequence_length % chunk_size), (0, 0)))
        return jnp.moveaxis(padded.reshape(batch_size, num_heads, -1, chunk_size, array.shape[-1]), 2, 0)

    memory, outputs = lax.scan(_apply_to_chunk, memory, jax.tree.map(split_chunks, inputs))
    outputs = jnp.moveaxis(outputs, 0, 2).reshape(batch_size, num_heads, -1, outputs.shape[-1])
    return outputs[:, :, :sequence_length], memory


def _apply_to_token(token: DeltaRuleInputs, memory: Memory) -> tuple[Array, Memory]:
    """Run the recurrence for a single token. One product reads the memory at both the query and the key."""
    queries, keys, values, log_decays, betas = token
    decays = jnp.exp(log_decays)
    at_queries, at_keys = jnp.split(decays * (jnp.concatenate([queries, keys], 2) @ memory), 2, 2)
    updates = betas * (values - at_keys)
    outputs = at_queries + (queries * keys).sum(-1, keepdims=True) * updates
    return outputs, decays * memory + keys.mT * updates


def _apply_to_chunk(memory: Memory, chunk: DeltaRuleInputs) -> tuple[Memory, Array]:
    """Run the recurrence for several tokens, whose updates depend on each other through a triangular system."""
    queries, keys, values, log_decays, betas = chunk
    cumulative = log_decays.cumsum(2)
    is_causal = jnp.tri(keys.shape[2], dtype=bool)[None, None]
    pair_decays = jnp.exp(jnp.where(is_causal, cumulative - cumulative.mT, -jnp.inf))
    decays = jnp.exp(cumulative)
    errors = betas * (values - decays * (keys @ memory))
    interactions = betas * (keys @ keys.mT) * pair_decays
    updates = lax.linalg.triangular_solve(interactions, errors, left_side=True, lower=True, unit_diagonal=True)
    outputs = decays * (queries @ memory) + (queries @ keys.mT * pair_decays) @ updates
    return decays[:, :, -1:] * memory + (keys * pair_decays[:, :, -1:].mT).mT @ updates, outputs
