"""The transformer block of all model families.

The `name` of each submodule is a key of the stored weights, and must not change.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from rage.layers.attention import AttentionMetadata, AttentionOptions
from rage.layers.delta_net import DeltaNetSizes, DeltaNetWeights, run_delta_net
from rage.layers.dense import Linear, initialize_normal
from rage.layers.experts import apply_experts, route_tokens
from rage.layers.kv_cache import LayerKV
from rage.layers.linear import project
from rage.layers.norms import GemmaRMSNorm
from rage.layers.quantization import Weight, dequantize
from rage.layers.rotary import HeadStates, apply_rotary_embedding, compute_rotary_embedding
from rage.models.config import DecoderConfig, LayerConfig
from rage.models.sharding import get_projection_sizes, replicate_over_model_axis, shard_kv_heads, split_fused_output

type HiddenStates = Float[Array, "batch sequence_length hidden_size"]

# The activation function for each value of `DecoderConfig.mlp`.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": nn.gelu,
    "exact gelu": functools.partial(nn.gelu, approximate=False),
    "swiglu": nn.silu,
    "geglu": nn.gelu,
}


class TokenFeatures(NamedTuple):
    """What the blocks need to know about each token besides its hidden state. It is computed once for all layers.

    Attributes:
        rotary_embeddings: The cosines and sines of each RoPE variant, or None with learned position embeddings.
        query_scales: The factor on each token's queries, [batch, 1, sequence_length, 1], if it depends on the position.
        layer_inputs: The result of `LayerEmbedding`, if the model has one. A block receives only its own entry.
    """

    rotary_embeddings: list[Array] | None = None
    query_scales: Array | None = None
    layer_inputs: Sequence[Array] = ()

    def select_layer(self, layer_index: int) -> "TokenFeatures":
        """Return the features for one block."""
        return self._replace(layer_inputs=self.layer_inputs[layer_index : layer_index + 1])


def compute_token_features(config: DecoderConfig, positions: Array) -> TokenFeatures:
    """Return the `TokenFeatures` of the tokens at `positions`, [batch, sequence_length], in a model with RoPE."""
    variants = zip(config.compute_inverse_frequencies(), config.get_rope_attention_factors(), strict=True)
    features = TokenFeatures([compute_rotary_embedding(positions, *variant) for variant in variants])
    if config.query_position_scaling:
        beta, period = config.query_position_scaling
        num_periods = jnp.maximum(positions, 0) // period  # Padding may have a negative position.
        features = features._replace(query_scales=1 + beta * jnp.log1p(num_periods)[:, None, :, None])
    return features


def create_norm(config: DecoderConfig, name: str | None = None) -> nn.Module:
    """Return the normalization layer that `config.norm` selects, as the Flax submodule `name`."""
    # Gemma's RMSNorm multiplies by `1 + scale`.
    if config.norm == "rms from 1":
        return GemmaRMSNorm(config.norm_epsilon, name=name)
    norm_class = nn.LayerNorm if config.norm == "layer" else nn.RMSNorm
    # The fast variance, E[x^2] - E[x]^2, loses precision to cancellation.
    return norm_class(epsilon=config.norm_epsilon, use_fast_variance=False, name=name)


class LayerEmbedding(nn.Module):
    """Gemma 4's per-layer embeddings. Its parameters, `PARAMETER_NAMES`, are at the top level of `Decoder.params`."""

    PARAMETER_NAMES = ("layer_embedding", "layer_projection", "layer_projection_norm")

    config: DecoderConfig

    @nn.compact
    def __call__(self, token_ids: Array, hidden_states: HiddenStates) -> list[Array]:
        """Return each layer's input, [batch, sequence_length, layer_input_size], from tokens and their embeddings."""
        config = self.config
        total_size = config.num_layers * config.layer_input_size
        shape = (*token_ids.shape, config.num_layers, config.layer_input_size)
        table = self.param("layer_embedding", initialize_normal, (config.vocab_size, total_size))
        embeddings = dequantize(table[token_ids]).reshape(shape) * config.layer_input_size**0.5
        projections = Linear(total_size, False, config.mesh is not None, name="layer_projection")(hidden_states)
        normalized = create_norm(config, "layer_projection_norm")(projections.reshape(shape) * config.hidden_size**-0.5)
        return list(jnp.unstack(replicate_over_model_axis(config, (embeddings + normalized) * 0.5**0.5), axis=2))


class Block(nn.Module):
    """A decoder layer: self-attention or a gated delta net, then an MLP, each with a residual connection.

    `config` is the result of `DecoderConfig.get_block_config`.
    """

    config: DecoderConfig
    layer_config: LayerConfig = LayerConfig(sliding_window=None, rope_index=None)

    @nn.compact
    def __call__(
        self,
        hidden_states: HiddenStates,
        features: TokenFeatures,
        metadata: AttentionMetadata,
        cache: Any = None,
    ) -> tuple[HiddenStates, Any]:
        """Run the layer.

        `config.norm_placement` puts the norms "before" each sublayer, "after" it, or both. The others are skipped.

        Args:
            hidden_states: The residual stream before the layer.
            features: The tokens' rotary embeddings and other inputs.
            metadata: Determines which keys each token attends to. In a decode step, it holds the prompt's KV cache.
            cache: The layer's KV cache, in the form that `metadata` takes; None in a padded prefill. A layer that
                projects no keys receives the cache of its `find_kv_source`, and returns None.

        Returns:
            The residual stream after the layer, and the layer's cache with the new tokens.
        """
        config = self.config
        attention_input = self._apply_norm_if_configured(hidden_states, "attention_norm", "before")
        if self.layer_config.is_recurrent:
            attention_output, cache = self._apply_delta_net(attention_input, metadata, cache)
        else:
            attention_output, cache = self._apply_attention(attention_input, features, metadata, cache)
        residual = self._add_residual(hidden_states, attention_output, "attention_output_norm")

        mlp_output = self._apply_feedforward(hidden_states if config.use_parallel_residual else residual)
        residual = self._add_residual(residual, mlp_output, "mlp_output_norm")
        if config.layer_input_size:
            residual = self._add_layer_input(residual, *features.layer_inputs)
        if config.has_output_scale:
            residual *= self.param("output_scale", nn.initializers.ones, (1,))[0]
        return residual, cache

    def _add_residual(self, residual: HiddenStates, sublayer_output: HiddenStates, norm_name: str) -> HiddenStates:
        """Add `sublayer_output` to `residual`, after the norm `norm_name` if the model normalizes sublayer outputs."""
        update = self._apply_norm_if_configured(sublayer_output, norm_name, "after")
        return residual + update * self.config.residual_scale

    def _apply_attention(
        self, hidden_states: HiddenStates, features: TokenFeatures, metadata: AttentionMetadata, cache: Any
    ) -> tuple[HiddenStates, Any]:
        """Return the output of self-attention, and the layer's cache with the new tokens."""
        config = self.config
        # Selects this layer's RoPE variant (global or sliding-window); None for a layer without RoPE.
        rope_index = self.layer_config.rope_index
        rotary_embedding = None
        if features.rotary_embeddings is not None and rope_index is not None:
            rotary_embedding = features.rotary_embeddings[rope_index]

        qkv = self._apply_linear("qkv", hidden_states, sum(get_projection_sizes(config, "qkv")), config.qkv_bias)
        queries, *kv_projections = split_fused_output(config, "qkv", qkv)
        if config.has_attention_gate:  # Each head's queries are followed by its gates.
            head_projections = queries.reshape(*queries.shape[:2], config.num_heads, -1)
            queries, gates = (half.reshape(*queries.shape[:2], -1) for half in jnp.split(head_projections, 2, -1))
        queries = self._prepare_heads(queries, "query_norm", rotary_embedding)
        if features.query_scales is not None:
            queries *= features.query_scales.astype(queries.dtype)
        queries *= (config.query_pre_attn_scalar or config.head_dim) ** -0.5

        new_kv = None
        if kv_projections:
            values = _split_heads(kv_projections[-1], config.head_dim)
            if config.value_norm:
                values = nn.RMSNorm(config.norm_epsilon, use_scale=False)(values)
            new_kv = LayerKV(self._prepare_heads(kv_projections[0], "key_norm", rotary_embedding), values)
        options = AttentionOptions(self.layer_config.sliding_window, config.attn_logit_softcapping)
        head_outputs, cache = metadata.attend(queries, new_kv, shard_kv_heads(config, cache), options)

        merged_heads = head_outputs.swapaxes(1, 2).reshape(*hidden_states.shape[:2], -1)
        if config.has_attention_gate:
            merged_heads *= nn.sigmoid(gates)
        output = self._apply_linear("output", merged_heads, config.hidden_size, config.output_bias)
        output = replicate_over_model_axis(config, output)  # The all-reduce of tensor parallelism.
        return output, None if new_kv is None else shard_kv_heads(config, cache)

    def _prepare_heads(self, states: Array, norm_name: str, rotary_embedding: Array | None) -> HeadStates:
        """Split queries or keys into heads, with the norm `norm_name` if the config enables it, and apply RoPE."""
        config = self.config
        if config.qk_norm_across_heads:
            states = create_norm(config, norm_name)(states)
        states = _split_heads(states, config.head_dim)
        if config.qk_norm:
            states = create_norm(config, norm_name)(states)
        return states if rotary_embedding is None else apply_rotary_embedding(states, rotary_embedding)

    def _apply_delta_net(
        self, hidden_states: HiddenStates, metadata: AttentionMetadata, cache: Any
    ) -> tuple[HiddenStates, Any]:
        """Return the output of the gated delta net, and its state after the new tokens."""
        config = self.config
        sizes = DeltaNetSizes(*config.delta_net_sizes)
        num_channels, num_heads, _, gate_size = sizes.projection_sizes
        projections = self._apply_linear("delta_input", hidden_states, sum(sizes.projection_sizes), use_bias=False)
        inputs, gates = jnp.split(replicate_over_model_axis(config, projections), [-gate_size], -1)
        weights = DeltaNetWeights(
            self.param("delta_kernel", initialize_normal, (num_channels, 1, sizes.conv_kernel_dim)),
            self.param("delta_log_rates", nn.initializers.zeros, (num_heads,)),
            self.param("delta_step_bias", nn.initializers.zeros, (num_heads,)),
        )
        heads, cache = metadata.run_recurrence(functools.partial(run_delta_net, sizes, weights), inputs, cache)
        normalized = nn.RMSNorm(config.norm_epsilon, gates.dtype, name="delta_norm")(heads).reshape(gates.shape)
        output = self._apply_linear("delta_output", normalized * nn.silu(gates), config.hidden_size, use_bias=False)
        return replicate_over_model_axis(config, output), cache

    def _apply_feedforward(self, residual: HiddenStates) -> HiddenStates:
        """Return the output of the dense MLP, of the experts, or of both."""
        config = self.config
        inputs = self._apply_norm_if_configured(residual, "mlp_norm", "before")
        if not self.layer_config.has_experts:
            return self._apply_mlp(inputs)
        if config.shared_mlp is None:
            return self._apply_experts(inputs, inputs)
        shared_output = self._apply_mlp(inputs)
        if config.shared_mlp == "gated":
            gate = nn.sigmoid(self._apply_linear("shared_mlp_gate", inputs, out_features=1, use_bias=False))
            return gate * shared_output + self._apply_experts(inputs, inputs)
        router_inputs = create_norm(config, "router_norm")(residual) * config.hidden_size**-0.5
        expert_scales = self.param("expert_scales", nn.initializers.ones, (config.num_experts,))
        expert_output = self._apply_experts(create_norm(config, "experts_norm")(residual), router_inputs, expert_scales)
        shared_output = create_norm(config, "shared_mlp_output_norm")(shared_output)
        return shared_output + create_norm(config, "experts_output_norm")(expert_output)

    def _add_layer_input(self, residual: HiddenStates, layer_input: Array) -> HiddenStates:
        """Add this layer's entry of `LayerEmbedding` to `residual`, through a gate that `residual` controls."""
        config = self.config
        gate = self._apply_linear("layer_input_gate", residual, config.layer_input_size, use_bias=False)
        gated_input = ACTIVATIONS[config.mlp](gate) * layer_input
        update = self._apply_linear("layer_input_projection", gated_input, config.hidden_size, use_bias=False)
        return self._add_residual(residual, update, "layer_input_norm")

    def _apply_mlp(self, hidden_states: HiddenStates) -> HiddenStates:
        """Return down(activation(up(x))), or down(activation(gate(x)) * up(x)) for a gated MLP.

        The gate and up projections are fused into the single layer "up".
        """
        config = self.config
        activation = ACTIVATIONS[config.mlp]
        fused_size = 2 * config.intermediate_size if config.is_gated else config.intermediate_size
        fused_output = self._apply_linear("up", hidden_states, fused_size, config.mlp_bias)
        if config.is_gated:
            gate, up = split_fused_output(config, "up", fused_output)
            intermediate = activation(gate) * up
        else:
            (up,) = split_fused_output(config, "up", fused_output)
            intermediate = activation(up)
        output = self._apply_linear("down", intermediate, config.hidden_size, config.mlp_bias)
        return replicate_over_model_axis(config, output)  # The all-reduce of tensor parallelism.

    def _apply_experts(
        self, hidden_states: HiddenStates, router_inputs: HiddenStates, expert_scales: Array | None = None
    ) -> HiddenStates:
        """Return the output of a mixture of gated MLPs, of which the linear layer "router" selects a few per token."""
        config = self.config
        tokens = hidden_states.reshape(-1, config.hidden_size)
        router = self.param("router", initialize_normal, (config.num_experts, config.hidden_size))
        router_logits = project(router_inputs.reshape(tokens.shape), router, jnp.float32)
        routing = route_tokens(router_logits, config.num_experts_per_token, config.normalize_expert_coefficients)
        if expert_scales is not None:
            routing = routing._replace(coefficients=routing.coefficients * expert_scales[routing.expert_indices])
        size = config.expert_intermediate_size
        weights = (
            self.param("experts_up", initialize_normal, (config.num_experts, 2 * size, config.hidden_size)),
            self.param("experts_down", initialize_normal, (config.num_experts, config.hidden_size, size)),
        )
        outputs = apply_experts(functools.partial(_apply_expert, config), weights, tokens, routing)
        return replicate_over_model_axis(config, outputs.reshape(hidden_states.shape))

    def _apply_linear(self, name: str, inputs: Array, out_features: int, use_bias: bool) -> Array:
        """Apply the dense submodule `name` to the last axis of `inputs`."""
        return Linear(out_features, use_bias, is_sharded=self.config.mesh is not None, name=name)(inputs)

    def _apply_norm_if_configured(
        self, hidden_states: Array, name: str, placement: Literal["before", "after"]
    ) -> Array:
        """Apply the norm submodule `name` if the model has a norm at `placement`, relative to attention and the MLP."""
        if self.config.norm_placement not in (placement, "both"):
            return hidden_states
        return create_norm(self.config, name)(hidden_states)


def _apply_expert(config: DecoderConfig, weights: list[Weight], inputs: Array) -> Array:
    """Apply one expert, a gated MLP whose `weights` are the fused gate and up projections and the down projection."""
    up_weight, down_weight = weights
    is_sharded = config.mesh is not None
    gate, up = split_fused_output(config, "experts_up", project(inputs, up_weight, is_sharded=is_sharded))
    return project(ACTIVATIONS[config.mlp](gate) * up, down_weight, is_sharded=is_sharded)


def _split_heads(states: Float[Array, "batch sequence_length num_heads*head_dim"], head_dim: int) -> HeadStates:
    """Reshape `states` to [batch, num_heads, sequence_length, head_dim]."""
    return states.reshape(*states.shape[:2], -1, head_dim).swapaxes(1, 2)
