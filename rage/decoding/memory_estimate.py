"""An estimate of the memory that decoding requires, and of the number of prompts that fit in free memory."""

import bisect
from collections.abc import Callable

from rage.backend.memory import get_free_bytes
from rage.core.pytree import find_nodes
from rage.core.types import Model, Strategy
from rage.decoding.speculative import MAX_DRAFT_TOKENS, Speculative
from rage.models.decoder_base import find_decoders
from rage.models.memory import FLOAT32_BYTES, estimate_memory
from rage.sampling.samplers import Sampler

NUM_LOGITS_BUFFERS = 8  # The number of float32 arrays [batch, vocab_size] that a strategy holds simultaneously.
OUTPUT_BYTES_PER_TOKEN = 96  # A token id with its log-probabilities and rank, including the copies made by a search.
CACHE_COPIES = 2  # A cache is copied when it is resized, and when its batch shrinks.


def estimate_max_prompts(
    model: Model,
    strategy: Strategy,
    num_samples: int,
    prompt_length: int,
    max_new_tokens: int,
    speculative: Speculative | None = None,
    estimate_table_bytes: Callable[[int], int] = lambda num_prompts: 0,
) -> int:
    """Return the largest number of prompts that can be decoded together in the free memory of one device.

    Args:
        model: The target model.
        strategy: The decoding strategy, which determines the number of rows (samples or beams) per prompt.
        num_samples: The number of completions per prompt.
        prompt_length: The padded length of the prompts.
        max_new_tokens: The maximum number of generated tokens per completion.
        speculative: The options of speculative decoding, if it is enabled.
        estimate_table_bytes: Maps a number of prompts to the size of their constraints' DFA tables; non-decreasing.
    """
    estimate = estimate_memory(model, prompt_length, max_new_tokens)
    samplers = find_nodes(strategy, Sampler)
    # A lookahead runs the model on a copy of a row for each candidate token.
    num_candidates = max((sampler.num_lookahead_candidates for sampler in samplers), default=1)
    rows_per_prompt = strategy.rows(num_samples) * num_candidates

    logits_bytes = FLOAT32_BYTES * model.vocab_size
    # `row_bytes` is the cache of one row's generated tokens, and `prompt_bytes` the cache that a prompt's rows share.
    # Caches count `CACHE_COPIES` times, since resizing one copies it.
    bytes_per_row = CACHE_COPIES * estimate.row_bytes + NUM_LOGITS_BUFFERS * logits_bytes
    bytes_per_row += OUTPUT_BYTES_PER_TOKEN * (prompt_length + max_new_tokens)
    if speculative:
        # The logits of a verification pass.
        bytes_per_row += (MAX_DRAFT_TOKENS + 1) * logits_bytes
    # A draft model, or the amateur of contrastive decoding. In the worst case, it caches the prompt once per row.
    for auxiliary_model in find_decoders((strategy, speculative)):
        auxiliary_estimate = estimate_memory(auxiliary_model, prompt_length, max_new_tokens)
        bytes_per_row += CACHE_COPIES * (auxiliary_estimate.prompt_bytes + auxiliary_estimate.row_bytes)

    # The buffers of a packed prefill hold another copy of the prompts.
    bytes_per_prompt = (CACHE_COPIES + 1) * estimate.prompt_bytes + rows_per_prompt * bytes_per_row
    available_bytes = max(0, get_free_bytes() - estimate.scratch_bytes)
    prompt_counts = range(1, available_bytes // bytes_per_prompt + 1)
    return bisect.bisect_right(
        prompt_counts, available_bytes, key=lambda count: count * bytes_per_prompt + estimate_table_bytes(count)
    )


def create_memory_error(row_count: int, sequence_length: int) -> ValueError:
    """Return the error for a batch of `row_count` rows of `sequence_length` tokens that exceeds free memory."""
    noun = "rows" if row_count > 1 else "row"
    return ValueError(
        f"{row_count} {noun} of {sequence_length} tokens would not fit in the {get_free_bytes() / 1e9:.1f} GB "
        "of free memory"
    )
