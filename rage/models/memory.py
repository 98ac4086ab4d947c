"""The device memory that a model needs for generation."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rage.core.batch_ops import is_shared
from rage.core.jit import bounded_jit
from rage.core.profile import get_profile
from rage.core.pytree import map_row_settings
from rage.core.types import Cache, Model, Step
from rage.layers.attention import PADDED_PREFILL_CHUNK_SIZE, get_query_block_size
from rage.layers.kv_cache import limit_capacity
from rage.models.config import DecoderConfig
from rage.models.decoder_base import find_decoders, is_builtin_decoder

FLOAT32_BYTES = 4
MIN_STEP_BYTES = 2**26  # The fixed overhead of a decode step, expressed as bytes read.
NUM_SCORE_BUFFERS = 4  # An allowance for the temporaries of the softmax.


class MemoryEstimate(NamedTuple):
    """The device memory that generation needs, in bytes."""

    prompt_bytes: int  # The cache for each distinct prompt.
    row_bytes: int  # The cache and the attention scores for the generated tokens of each row.
    scratch_bytes: int  # The temporary buffers of a prefill.
    weight_bytes: int

    @property
    def step_bytes(self) -> int:
        """The minimum cost of a decode step in bytes read: the weights, or a fixed overhead for a small model."""
        return max(self.weight_bytes, MIN_STEP_BYTES)


def estimate_memory(model: Model, prompt_length: int, max_new_tokens: int) -> MemoryEstimate:
    """Estimate the memory to prefill prompts of `prompt_length` tokens and to generate `max_new_tokens`."""
    prompt_bytes, row_bytes = _count_cache_bytes(model, prompt_length, max_new_tokens)
    configs = [decoder.config for decoder in find_decoders(model)]
    if not configs:  # Many other models compute the logits at every prompt position.
        prompt_bytes += FLOAT32_BYTES * model.vocab_size * prompt_length
    num_heads = sum(config.num_heads for config in configs)
    row_bytes += FLOAT32_BYTES * NUM_SCORE_BUFFERS * num_heads * (prompt_length + max_new_tokens)
    scratch_bytes = max((_estimate_prefill_bytes(config, prompt_length) for config in configs), default=0)
    return MemoryEstimate(prompt_bytes, row_bytes, scratch_bytes, count_bytes(model))


def count_bytes(tree: Any) -> int:
    """Return the total size in bytes of the arrays and `ShapeDtypeStruct`s in a pytree."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array | np.ndarray | jax.ShapeDtypeStruct)]
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


@bounded_jit(static_argnums=3)
def run_prefill(model: Model, tokens: Array, mask: Array, max_new_tokens: int) -> tuple[Step, Cache]:
    """Run `model.prefill` as one jitted call."""
    return model.prefill(tokens, mask, max_new_tokens)


def _count_cache_bytes(model: Any, prompt_length: int, max_new_tokens: int) -> tuple[int, int]:
    """Return the size of the cache that the rows of one prompt share, and of the cache of one row."""
    if is_builtin_decoder(model) and not model.config.recurrent_layers:  # This saves tracing the prefill.
        prompt_bytes = row_bytes = 0
        for shape, window in zip(model.config.list_kv_shapes(), model.config.sliding_windows, strict=True):
            token_bytes = 2 * math.prod(shape) * model.compute_dtype.itemsize if shape else 0
            prompt_bytes += token_bytes * prompt_length  # A prefill holds the entire prompt, even with a window.
            row_bytes += token_bytes * limit_capacity(max_new_tokens, window)
        return prompt_bytes, row_bytes
    tokens = jax.ShapeDtypeStruct((1, prompt_length), jnp.int32)
    mask = jax.ShapeDtypeStruct((1, prompt_length), bool)
    single_row_model = map_row_settings(lambda setting: setting[:1], model)
    _, cache = run_prefill.eval_shape(single_row_model, tokens, mask, max_new_tokens)  # type: ignore[attr-defined]
    shared_bytes = count_bytes(list(filter(is_shared, jax.tree.leaves(cache, is_leaf=is_shared))))
    return shared_bytes, count_bytes(cache) - shared_bytes


def _estimate_prefill_bytes(config: DecoderConfig, prompt_length: int) -> int:
    """Estimate the size of the activations and attention scores of one prefill chunk."""
    packed_chunk_size = get_profile().prefill_chunk_size
    chunk_length = max(prompt_length, PADDED_PREFILL_CHUNK_SIZE, packed_chunk_size)
    query_length = max(get_query_block_size(prompt_length), packed_chunk_size)
    # An allowance for a block's live activations: 8 of the hidden size and 4 of the MLP size per token.
    num_activations = chunk_length * (8 * config.hidden_size + 4 * config.intermediate_size)
    num_scores = NUM_SCORE_BUFFERS * config.num_heads * query_length * (prompt_length + query_length)
    return FLOAT32_BYTES * (num_activations + num_scores)
