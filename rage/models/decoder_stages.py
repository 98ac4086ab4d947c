"""The separately jitted stages of the decoder's forward pass: the embedding, a block, and the LM head."""

from typing import Any

import chex
import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from rage.core.jit import bounded_jit
from rage.core.types import Step
from rage.layers.attention import AttentionMetadata
from rage.layers.linear import project
from rage.layers.quantization import Weight, dequantize
from rage.models.block import Block, LayerEmbedding, TokenFeatures, compute_token_features, create_norm
from rage.models.config import DecoderConfig, LayerConfig
from rage.models.sharding import gather_logits, replicate_over_model_axis

# The entries of `Decoder.params` that are named in `EMBEDDING_NAMES`.
type EmbeddingTables = dict[str, Any]
# The hidden states that enter the first block, and the tokens' other features.
type BlockInputs = tuple[Array, TokenFeatures]
# The residual stream after the last block, then after each block in `Decoder.latent_layers`.
type BlockOutputs = list[Array]

EMBEDDING_NAMES = ("embedding", "positions", *LayerEmbedding.PARAMETER_NAMES)


def get_token_shape(tokens: Array) -> tuple[int, ...]:
    """Return the shape of token ids, or the shape of input embeddings without their last axis."""
    return tokens.shape[:-1] if jnp.issubdtype(tokens.dtype, jnp.floating) else tokens.shape


@bounded_jit(runs_model=False, static_argnums=0)
def initialize_params(module: nn.Module, key: Array, *example_inputs: Any) -> Any:
    """Return randomly initialized parameters of a Flax `module`."""
    return module.init(key, *example_inputs)["params"]


@bounded_jit(runs_model=False, static_argnums=0)
def embed_inputs(config: DecoderConfig, tables: EmbeddingTables, tokens: Array, positions: Array) -> BlockInputs:
    """Return the hidden states and features for `tokens` at `positions`, both [batch, sequence_length].

    `tokens` may also be input embeddings, [batch, sequence_length, hidden_size].
    """
    token_embedding = tables["embedding"]
    is_token_ids = get_token_shape(tokens) == tokens.shape
    hidden_states = dequantize(token_embedding[tokens]) if is_token_ids else tokens.astype(token_embedding.dtype)
    chex.assert_axis_dimension(hidden_states, -1, config.hidden_size)
    hidden_states = replicate_over_model_axis(config, hidden_states * config.embedding_scale)
    if "positions" in tables:
        # Only padding and finished sequences have positions out of range.
        return hidden_states + tables["positions"][jnp.clip(positions, 0, config.max_positions - 1)], TokenFeatures()
    features = compute_token_features(config, positions)
    if config.layer_input_size:
        if not is_token_ids:
            raise ValueError(
                "tokens are input embeddings; expected token ids, since the model has per-layer embeddings"
            )
        layer_inputs: Any = LayerEmbedding(config).apply({"params": tables}, tokens, hidden_states)
        features = features._replace(layer_inputs=layer_inputs)
    return hidden_states, features


@bounded_jit(runs_model=False, static_argnums=0)
def embed_decode_inputs(
    config: DecoderConfig, tables: EmbeddingTables, tokens: Array, positions: Array, num_generated: Array
) -> tuple[BlockInputs, Array, Array]:
    """Embed the `tokens` of a decode step, [batch] or [batch, query_length], which start at `positions` [batch].

    `tables` has the token and position embedding matrices, and `num_generated` [batch] counts the cached generated
    tokens. Returns the first block's inputs (hidden states, rotary embeddings), then `positions` and
    `num_generated`, each advanced by the query length.
    """
    chex.assert_equal_shape_prefix([tokens, positions], 1)
    if len(get_token_shape(tokens)) == 1:
        tokens = tokens[:, None]
    query_length = tokens.shape[1]
    inputs = embed_inputs(config, tables, tokens, positions[:, None] + jnp.arange(query_length)[None])
    return inputs, positions + query_length, num_generated + query_length


@bounded_jit(runs_model=False, static_argnums=(0, 1))
def apply_block(
    config: DecoderConfig,
    layer_config: LayerConfig,
    params: Any,
    hidden_states: Array,
    features: TokenFeatures,
    metadata: AttentionMetadata,
    cache: Any,
) -> Any:
    """Run a transformer block with `params`, and return its output and the layer's `cache` with the new tokens."""
    return Block(config, layer_config).apply({"params": params}, hidden_states, features, metadata, cache)


@bounded_jit(runs_model=False, static_argnums=(0, 4, 5))
def apply_lm_head(
    config: DecoderConfig,
    norm_params: Any,
    head: Weight,
    outputs: BlockOutputs,
    squeeze_sequence: bool,
    stack_latents: bool,
) -> Step:
    """Apply the final norm and the LM head, and return the float32 logits and latent (the reported hidden state).

    Args:
        config: The decoder's config.
        norm_params: The parameters of the final norm.
        head: The LM head, [vocab_size, hidden_size].
        outputs: The output of the last block, then the block outputs that form the latent, each
            [batch, sequence_length, hidden_size]. Without the latter, the latent is the output of the final norm.
        squeeze_sequence: Whether to remove the sequence axis, which must then have length 1.
        stack_latents: Whether the latent has a layer axis before its last axis.
    """
    if squeeze_sequence:
        outputs = [output[:, 0] for output in outputs]
    last_output, *layer_outputs = outputs
    normalized: Any = create_norm(config).apply({"params": norm_params}, last_output)
    if not layer_outputs:
        latent = normalized
    elif stack_latents:
        latent = jnp.stack(layer_outputs, -2)
    else:
        latent = layer_outputs[0]
    # The logits are float32, since those of gpt2 are near -100, where bfloat16 has a resolution of 0.5.
    logits = gather_logits(config, project(normalized, head, jnp.float32, is_sharded=config.mesh is not None))
    return Step(scale_logits(config, logits), latent.astype(jnp.float32))


def scale_logits(config: DecoderConfig, logits: Array) -> Array:
    """Apply the model's factor and soft cap to the LM head's output."""
    logits *= config.logit_scale
    softcap = config.final_logit_softcapping
    return logits if softcap is None else softcap * jnp.tanh(logits / softcap)
