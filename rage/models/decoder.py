"""The transformer decoder of all model families.

The forward pass is a sequence of jitted stages: the embedding, a block for each layer, and the LM head. Under `jit`
they fuse into a single computation. The engine compiles them separately; see `backend/staging.py`.
"""

from collections.abc import Iterable
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rage.backend.cpu_kernels import map_row_chunks
from rage.core.batch_ops import deinterleave_rows, interleave_rows
from rage.core.jit import bounded_jit
from rage.core.pytree import get_row_settings, static, validate_range
from rage.core.types import Edit, Model, Positions, Step
from rage.layers.attention import PADDED_PREFILL_CHUNK_SIZE, AttentionMetadata, PackedPrefill, PaddedPrefill
from rage.layers.decode_attention import MultiCacheDecode
from rage.layers.dense import initialize_normal
from rage.layers.kv_cache import LayerKV
from rage.layers.quantization import Weight, dequantize
from rage.models.block import Block, LayerEmbedding, TokenFeatures, create_norm
from rage.models.config import DecoderConfig
from rage.models.decoder_base import DecoderBase
from rage.models.decoder_cache import KVCache, LayerCache, create_shared_cache
from rage.models.decoder_stages import (
    EMBEDDING_NAMES,
    BlockInputs,
    BlockOutputs,
    EmbeddingTables,
    apply_block,
    apply_lm_head,
    embed_decode_inputs,
    embed_inputs,
    get_token_shape,
    initialize_params,
)
from rage.models.edits import apply_edit, compute_reply_offsets, depends_on_counts, validate_positions

INPUT_DROPOUT_RATE = 0.1


class Decoder(DecoderBase):
    """A decoder-only transformer and its weights. It implements `rage.Model`.

    The latent of each `Step` is the hidden state after the final norm, unless `reading` selects other layers.
    Wherever a method takes token ids, it also accepts input embeddings, which have an extra last axis of hidden_size.

    Attributes:
        params: The weights, as a nested dict.
        config: The architecture.
        edits: The interventions on the residual stream that `editing` has added, in order.
        edited_layers: For each of `edits`, the indices of the blocks whose output it changes.
        latent_layers: The index or indices of the blocks whose outputs form the latent, or () for the default.
        edited_positions: For each of `edits`, the token positions at which it applies.
        reversed_offsets: Each token's reply offset in `forward`, last token first; see `ReplyAware`.
    """

    params: Any
    config: DecoderConfig = static()
    edits: tuple[Edit, ...] = ()
    edited_layers: tuple[tuple[int, ...], ...] = static(default=())
    latent_layers: int | tuple[int, ...] = static(default=())
    edited_positions: tuple[Positions, ...] = static(default=())
    reversed_offsets: Array | None = None

    supports_multi_token = True

    @classmethod
    def random(cls, key: Array, config: DecoderConfig) -> "Decoder":
        """Return a decoder with the architecture `config`, whose weights are initialized from the PRNG `key`."""
        keys = iter(jax.random.split(key, config.num_layers + 3))  # Three for the embeddings and the LM head.
        params = {"embedding": initialize_normal(next(keys), (config.vocab_size, config.hidden_size))}
        if not config.tie_embeddings:
            params["head"] = initialize_normal(next(keys), (config.vocab_size, config.hidden_size))
        if config.rope_theta is None:
            params["positions"] = initialize_normal(next(keys), (config.max_positions, config.hidden_size))
        # A one-token dummy input, from which Flax infers the parameter shapes.
        hidden_states = jnp.zeros((1, 1, config.hidden_size))
        metadata = PaddedPrefill(jnp.ones((1, 1), bool))
        features = TokenFeatures(layer_inputs=[jnp.zeros((1, 1, config.layer_input_size))])
        for layer_index in range(config.num_layers):
            block_config = config.get_block_config(layer_index)
            zeros = jnp.zeros((1, block_config.num_kv_heads, 1, block_config.head_dim))
            cache = LayerKV(zeros, zeros) if block_config.qkv_projections == "q" else None
            block = Block(block_config, config.get_layer_config(layer_index))
            params[f"block_{layer_index}"] = initialize_params(
                block, next(keys), hidden_states, features, metadata, cache
            )
        if config.layer_input_size:
            params |= initialize_params(LayerEmbedding(config), key, jnp.zeros((1, 1), int), hidden_states)
        params["final_norm"] = initialize_params(create_norm(config), key, hidden_states)
        return cls(params, config)

    @property
    def vocab_size(self) -> int:
        """The number of tokens in the vocabulary."""
        return self.config.vocab_size

    @property
    def context(self) -> int:
        """The maximum sequence length (`max_position_embeddings`), prompt included."""
        return self.config.max_positions

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The end-of-sequence token ids (`eos_token_id`)."""
        return self.config.end_tokens

    @property
    def compute_dtype(self) -> np.dtype:
        """The dtype of the activations and the KV cache."""
        return self.params["embedding"].dtype

    @property
    def embedding(self) -> Array:
        """The token embedding matrix, [vocab_size, hidden_size]. In an int8 model it is a dequantized copy."""
        return dequantize(self.params["embedding"])

    @property
    def head(self) -> Array:
        """The LM head (`lm_head`), [vocab_size, hidden_size], dequantized. With tied weights it is `embedding`."""
        return dequantize(self.head_weight)

    @property
    def head_weight(self) -> Weight:
        """The LM head as it is stored, which may be quantized."""
        return self.params.get("head", self.params["embedding"])

    def editing(self, layer: int | Iterable[int], edit: Edit, positions: Positions = "all") -> "Decoder":
        """Add an intervention on the residual stream, like a forward hook.

        Args:
            layer: The index of the block whose output passes through `edit`, or several indices.
            edit: Maps the residual stream at one position, [batch, hidden_size], and the number of tokens generated
                up to that position, [batch], to the new residual stream.
            positions: "all", "prompt" or "reply". The reply starts at the last prompt position, whose output
                predicts the first generated token.

        Returns:
            A decoder with the same weights that applies `edit` after its existing edits.
        """
        layer_indices = tuple(np.ravel(self._validate_layers(layer)).tolist())
        if not layer_indices:
            raise ValueError(f"layer is {layer!r}; expected a layer index or a non-empty list of them")
        return self.replace(
            edits=(*self.edits, edit),
            edited_layers=(*self.edited_layers, layer_indices),
            edited_positions=(*self.edited_positions, validate_positions(positions)),
        )

    def reading(self, layers: int | Iterable[int]) -> "Decoder":
        """Select the hidden states to output, like `output_hidden_states` in transformers.

        Args:
            layers: The index of a block, or several indices.

        Returns:
            A decoder with the same weights whose `Step.latent` is the output of that block, [..., hidden_size], or
            of those blocks, [..., len(layers), hidden_size].
        """
        return self.replace(latent_layers=self._validate_layers(layers))

    def needs_prompt_lengths(self, batch_size: int) -> bool:
        """Return whether any residual-stream intervention in `edits` treats prompt and generated tokens differently.

        That is the case if an intervention applies only to the prompt or only to the generated tokens, or if it reads
        its `counts` argument, the number of generated tokens. Tracing it on `batch_size` rows detects such a read.
        """
        if any(positions != "all" for positions in self.edited_positions):
            return True
        residual = jax.ShapeDtypeStruct((batch_size, self.config.hidden_size), self.compute_dtype)
        return any(depends_on_counts(edit, residual) for edit in self.edits)

    def with_reply_offsets(self, reversed_offsets: Array) -> "Decoder":
        """Return a decoder whose residual-stream interventions (`edits`) know where each prompt ends in `forward`.

        `reversed_offsets` [batch, sequence_length] holds each token's position relative to the last prompt token of its
        row, listed from the row's last token backward.
        """
        return self.replace(reversed_offsets=reversed_offsets) if self.edits else self

    @bounded_jit()
    def forward(self, tokens: Array, mask: Array, dropout: Array | None = None) -> Step:
        """Run a forward pass without a KV cache.

        Args:
            tokens: Token ids, [batch, sequence_length], or input embeddings.
            mask: The attention mask, [batch, sequence_length], which is False at padding.
            dropout: A PRNG key that enables dropout on the input embeddings, for training.

        Returns:
            A `Step`, here for every position: `logits`, [batch, sequence_length, vocab_size], and `latent`, the hidden
            states after the final norm, [batch, sequence_length, hidden_size]. If `self.latent_layers` has block
            indices, `latent` holds those blocks' outputs instead.
        """
        outputs, _ = self.run_padded_batch(tokens, mask, dropout)
        return self.compute_step(outputs)

    @bounded_jit(static_argnames="steps")
    def prefill(self, tokens: Array, mask: Array, steps: int) -> tuple[Step, KVCache]:
        """Prefill the KV cache with a batch of prompts.

        Args:
            tokens: Left-padded token ids, [batch, prompt_length], or input embeddings.
            mask: The attention mask, [batch, prompt_length], which is False at padding.
            steps: The number of generated tokens for which the cache has capacity.

        Returns:
            The logits, [batch, vocab_size], and the hidden state at each prompt's last token; and the cache.
        """

        def prefill_chunk(chunk_tokens: Array, chunk_mask: Array) -> tuple[BlockOutputs, list[LayerCache]]:
            """Prefill some rows. Return the block outputs at the last position, and each layer's keys and values."""
            outputs, prompt_kvs = self.run_padded_batch(chunk_tokens, chunk_mask)
            return [output[:, -1:] for output in outputs], prompt_kvs

        batch_size, prompt_length = tokens.shape[:2]
        # On a CPU, chunks of rows keep the working set in the cache. An activation intervention (edit) with per-row
        # hyperparameters needs the entire batch at once.
        rows_per_chunk = batch_size if self._has_per_row_edits else PADDED_PREFILL_CHUNK_SIZE // prompt_length
        last_outputs, prompt_kvs = map_row_chunks(prefill_chunk, rows_per_chunk, tokens, mask)
        cache = create_shared_cache(prompt_kvs, mask, steps, self.config.sliding_windows).replace(fixed_capacity=steps)
        return self.compute_step(last_outputs, squeeze_sequence=True), cache

    @bounded_jit(inline=jax.Inline.JAX_EARLY)
    def extend(self, tokens: Array, cache: KVCache) -> tuple[Step, KVCache]:
        """Run a decode step.

        Args:
            tokens: The next token of each row, [batch], or its next several tokens, [batch, query_length].
            cache: The cache from `prefill` or from the previous step.

        Returns:
            The logits, [batch, vocab_size] or [batch, query_length, vocab_size], and the hidden state after each of
            `tokens`; and the cache with `tokens` appended.
        """
        step, layers, positions, num_generated = self._run_decode_step(
            tokens, cache.positions, cache.num_generated, cache.get_attention_metadata(), cache.layers
        )
        return step, cache.replace(layers=layers, positions=positions, num_generated=num_generated)

    def extend_caches(self, tokens: Array, caches: list[KVCache]) -> list[tuple[Step, KVCache]]:
        """Return `extend(tokens, cache)` for each of `caches`, from a single pass over the weights."""
        interleaved_tokens, positions, num_generated = interleave_rows(
            [(tokens, cache.positions, cache.num_generated) for cache in caches]
        )
        metadata_by_layer = _transpose_lists(cache.get_attention_metadata() for cache in caches)
        step, layers, positions, num_generated = self._run_decode_step(
            interleaved_tokens,
            positions,
            num_generated,
            [MultiCacheDecode(metadata) for metadata in metadata_by_layer],
            _transpose_lists(cache.layers for cache in caches),
        )
        layers = [layer or [None] * len(caches) for layer in layers]  # A layer that shares a cache returns None.
        results = deinterleave_rows((step, positions, num_generated), len(caches))
        return [
            (step, cache.replace(layers=cache_layers, positions=positions, num_generated=num_generated))
            for cache, cache_layers, (step, positions, num_generated) in zip(
                caches, _transpose_lists(layers), results, strict=True
            )
        ]

    def run_packed_chunk(
        self, tokens: Array, positions: Array, reply_offsets: Array, metadata: PackedPrefill, layers: list[LayerCache]
    ) -> tuple[BlockOutputs, list[LayerCache]]:
        """Run the blocks on tokens of several prompts that are packed into one row, [1, chunk_length].

        The per-row hyperparameters of `edits` must have one entry per token. Returns the block outputs for
        `compute_step`, and `layers`, the KV buffers of `metadata`, with the chunk written to them.
        """
        inputs = embed_inputs(self.config, self._embedding_tables, tokens, positions)
        return self._run_blocks(inputs, [metadata] * len(layers), reply_offsets, layers, batch_axis=1)

    def compute_step(self, outputs: BlockOutputs, squeeze_sequence: bool = False) -> Step:
        """Apply the final norm and the LM head to the block `outputs`, and select the hidden state to report.

        `squeeze_sequence` removes a sequence axis of length 1.
        """
        stack_latents = not isinstance(self.latent_layers, int)
        norm_params = self.params["final_norm"]
        return apply_lm_head(self.config, norm_params, self.head_weight, outputs, squeeze_sequence, stack_latents)

    @property
    def _embedding_tables(self) -> EmbeddingTables:
        """The parameters that `embed_inputs` reads."""
        return {name: self.params[name] for name in EMBEDDING_NAMES if name in self.params}

    @property
    def _has_per_row_edits(self) -> bool:
        """Whether any residual-stream intervention has a hyperparameter with a separate value for each batch row."""
        return bool(get_row_settings(self.edits))

    def _validate_layers(self, layers: int | Iterable[int]) -> int | tuple[int, ...]:
        """Return a layer index as an int, or several as a tuple. Raise ValueError if any is out of range."""
        values: Any = layers if isinstance(layers, int | np.integer) else list(layers)
        indices = validate_range("layer", values, low=0, high=self.config.num_layers - 1, dtype=np.int32).tolist()
        return tuple(indices) if isinstance(indices, list) else indices

    def run_padded_batch(
        self, tokens: Array, mask: Array, dropout_key: Array | None = None
    ) -> tuple[BlockOutputs, list[LayerCache]]:
        """Embed `tokens` [batch, sequence_length], where `mask` is False at padding, and run all blocks.

        `dropout_key` enables dropout on the embeddings. Returns a list of hidden states, each [batch, sequence_length,
        hidden_size]: the last block's output, then that of each block index in `self.latent_layers`. Also returns each
        layer's keys and values.
        """
        chex.assert_rank(mask, 2)
        chex.assert_shape(mask, get_token_shape(tokens))
        positions = jnp.cumsum(mask, 1) - 1
        hidden_states, features = embed_inputs(self.config, self._embedding_tables, tokens, positions)
        if dropout_key is not None:
            dropout = nn.Dropout(INPUT_DROPOUT_RATE, deterministic=False).bind({})
            hidden_states = dropout(hidden_states, rng=dropout_key)
        mask = jnp.asarray(mask, bool)
        # Activation interventions (`edits`) need each token's reply offset: its position relative to the last prompt
        # token. `self.reversed_offsets` lists them from last token to first, or is None if all tokens are prompt.
        reply_offsets = compute_reply_offsets(mask, self.reversed_offsets) if self.edits else None
        # `PaddedPrefill` selects causal self-attention that ignores the padding.
        layer_metadata = [PaddedPrefill(mask)] * self.config.num_layers
        return self._run_blocks((hidden_states, features), layer_metadata, reply_offsets)

    def _run_decode_step(
        self,
        tokens: Array,
        positions: Array,
        num_generated: Array,
        layer_metadata: Iterable[AttentionMetadata],
        layers: list[Any],
    ) -> tuple[Step, list[Any], Array, Array]:
        """Return the output after `tokens`, each layer's updated cache, and the two counters advanced past `tokens`."""
        inputs, next_positions, next_num_generated = embed_decode_inputs(
            self.config, self._embedding_tables, tokens, positions, num_generated
        )
        outputs, layers = self._run_blocks(inputs, layer_metadata, num_generated, layers)
        step = self.compute_step(outputs, squeeze_sequence=len(get_token_shape(tokens)) == 1)
        return step, layers, next_positions, next_num_generated

    def _run_blocks(
        self,
        inputs: BlockInputs,
        layer_metadata: Iterable[AttentionMetadata],
        reply_offsets: Array | np.ndarray | None,
        layers: list[Any] | None = None,
        batch_axis: int = 0,
    ) -> tuple[BlockOutputs, list[Any]]:
        """Run the transformer blocks in order, and apply the interventions `edits` to the outputs of their layers.

        Args:
            inputs: The hidden states and the tokens' other features.
            layer_metadata: For each layer, which keys each token attends to.
            reply_offsets: Each token's position relative to the last prompt token, for `edits`.
            layers: Each layer's KV cache; None in a padded prefill.
            batch_axis: The axis of the hidden states that the per-row hyperparameters of `edits` index.

        Returns:
            A list of the last block's output and the outputs of the blocks in `self.latent_layers`, whose hidden states
            the caller requested; and each layer's cache entry.
        """
        hidden_states, features = inputs
        layer_metadata = list(layer_metadata)
        latent_layers = np.ravel(self.latent_layers).tolist()
        latents: dict[int, Array] = {}
        cache_entries: list[Any] = []
        for layer_index, metadata in enumerate(layer_metadata):
            layer_config = self.config.get_layer_config(layer_index)
            params = self.params[f"block_{layer_index}"]
            layer_cache = layers[layer_index] if layers else None
            if (source_index := self.config.find_kv_source(layer_index)) != layer_index:
                metadata, layer_cache = layer_metadata[source_index], cache_entries[source_index]
            block_config, block_features = self.config.get_block_config(layer_index), features.select_layer(layer_index)
            hidden_states, cache_entry = apply_block(
                block_config, layer_config, params, hidden_states, block_features, metadata, layer_cache
            )
            cache_entries.append(cache_entry)
            for edit, edited_layers, positions in zip(
                self.edits, self.edited_layers, self.edited_positions, strict=True
            ):
                if layer_index in edited_layers:
                    hidden_states = apply_edit(edit, positions, hidden_states, reply_offsets, batch_axis)
            if layer_index in latent_layers:
                latents[layer_index] = hidden_states
        return [hidden_states, *(latents[layer_index] for layer_index in latent_layers)], cache_entries


@bounded_jit()
def compute_latents(model: Model, tokens: Array, mask: Array) -> Array:
    """Return the hidden state of `model` at every position of `tokens`, [batch, sequence_length, hidden_size].

    The logits are unused, so the compiler eliminates the LM head.
    """
    return model.forward(tokens, mask).latent


def _transpose_lists[T](rows: Iterable[list[T]]) -> list[list[T]]:
    return [list(column) for column in zip(*rows, strict=True)]
