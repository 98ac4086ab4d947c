"""Teacher forcing through the decode loop, to inspect what a strategy receives at each step."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from rage.core.checks import validate_token_ids
from rage.core.types import Append, Model, Move, Turn
from rage.decoding.generate import build_decode_inputs, scan_decode_steps
from rage.sampling.samplers import Sampler
from rage.sampling.top_k import take_per_row


def replay(
    model: Model,
    observe: Callable[[Turn], Any],
    tokens: Array,
    mask: Array,
    new_tokens: Array,
    *,
    end_tokens: Sequence[int] | None = None,
) -> Any:
    """Teacher forcing: decode the known continuations `new_tokens`, and call `observe` before each token.

    Args:
        model: The causal language model.
        observe: Maps a `Turn` (one step's logits, hidden state and token history) to a pytree of arrays [batch, ...].
        tokens: Prompt token ids [num_prompts, prompt_length], padded on the left.
        mask: Attention mask [num_prompts, prompt_length], false at padding positions.
        new_tokens: The continuations [batch, num_steps]. `batch` is a multiple of `num_prompts`, and the rows of one
            prompt are contiguous.
        end_tokens: The end-of-sequence token ids. Defaults to `model.end_tokens`.

    Returns:
        The outputs of `observe`, stacked into a pytree of arrays [batch, num_steps, ...].
    """
    batch_size, num_steps = new_tokens.shape
    num_prompts = len(tokens)
    keys = jax.random.split(jax.random.key(0), (num_prompts, batch_size // num_prompts))  # Only their shape matters.
    sampler = _TeacherForcingSampler(validate_token_ids(new_tokens, model.vocab_size), observe)
    inputs = build_decode_inputs(keys, model, sampler, tokens, mask, num_steps, end_tokens)
    _, observations = scan_decode_steps(model, inputs, sampler, keys)
    return jax.tree.map(lambda array: array.swapaxes(0, 1), observations)


class _TeacherForcingSampler(Sampler):
    """A sampler that emits `forced_tokens` in order, and reports `observe(turn)` as the `info` of each step."""

    forced_tokens: Int[Array, "batch num_steps"]
    observe: Callable[[Turn], Any]

    def step(self, state: Array, turn: Turn, append: Append) -> Move:
        """Append each row's next token of `forced_tokens`, with a sampler log-probability of 0.

        `turn` is the context of the current decode step, and `turn.history.count` the number of tokens generated so
        far. Returns the sequences from the `append` callback, the unchanged sampler `state`, and `observe(turn)` as the
        step's diagnostics.
        """
        next_tokens = take_per_row(self.forced_tokens, turn.history.count)
        sequences = append(next_tokens, jnp.zeros(len(self.forced_tokens)))
        return Move(sequences, state, info=self.observe(turn))
