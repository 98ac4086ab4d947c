"""An adapter that turns any causal function from tokens to logits into a `Model`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from rage.core.pytree import Node, static
from rage.core.types import Cache, Step


class TokenBuffer(NamedTuple):
    """The cache of an `Uncached` model.

    Attributes:
        tokens: The prompt and the generated tokens of each row, starting at position 0.
        lengths: The number of valid tokens in each row.
    """

    tokens: Int[Array, "batch capacity"]
    lengths: Int[Array, " batch"]

    def rewound(self, counts: Array | int) -> "TokenBuffer":
        """Return the buffer without the last `counts` tokens of each row."""
        return TokenBuffer(self.tokens, self.lengths - counts)


class Uncached(Node):
    """A model without a KV cache: it runs `function` on the full sequence at each decode step.

    Attributes:
        function: Maps tokens [batch, sequence_length] to logits [batch, sequence_length, vocab_size], or to a `Step`
            if it also has hidden states for steering. It must be causal. It receives no attention mask, since each
            sequence starts at position 0. Bind weights with `jax.tree_util.Partial`, so that they are traced
            arguments instead of compile-time constants.
        vocab_size: The number of token ids.
        context: The maximum sequence length (`max_position_embeddings`), including the prompt.
        end_tokens: The end-of-sequence token ids (`eos_token_id`).
    """

    function: Callable[[Array], Array | Step]
    vocab_size: int = static()
    context: int = static(default=2**30)
    end_tokens: tuple[int, ...] = static(default=())

    supports_multi_token = True

    def forward(self, tokens: Array, mask: Array) -> Step:
        """Return the logits and hidden states at each position of the padded `tokens`: [batch, sequence_length, ...].

        The wrapped function takes no attention mask, so it runs on right-padded rows, and its outputs are gathered back
        to the original positions.
        """
        return self._compute_outputs(_move_padding_right(tokens, mask), jnp.cumsum(mask, 1) - 1)

    def prefill(self, tokens: Array, mask: Array, steps: int) -> tuple[Step, Cache]:
        """Return the output after each prompt [batch, ...], and a token buffer with capacity for `steps` new tokens."""
        buffer_tokens = jnp.pad(_move_padding_right(tokens, mask), ((0, 0), (0, steps)))
        buffer = TokenBuffer(buffer_tokens, mask.sum(1))
        return self._compute_last_output(buffer), buffer

    def extend(self, tokens: Array, cache: Cache) -> tuple[Step, Cache]:
        """Append `tokens`, [batch] or [batch, query_length]. Return the output after each, and the updated buffer.

        `cache` is a buffer of each row's token ids, not a KV cache, so the wrapped function reruns on the full
        sequence.
        """
        buffer_tokens, lengths = cache
        row_indices = jnp.arange(len(buffer_tokens))
        if tokens.ndim == 1:
            buffer = TokenBuffer(buffer_tokens.at[row_indices, lengths].set(tokens), lengths + 1)
            return self._compute_last_output(buffer), buffer
        query_length = tokens.shape[1]
        positions = lengths[:, None] + jnp.arange(query_length)[None]
        buffer = TokenBuffer(buffer_tokens.at[row_indices[:, None], positions].set(tokens), lengths + query_length)
        return self._compute_outputs(buffer.tokens, positions), buffer

    def _compute_last_output(self, buffer: TokenBuffer) -> Step:
        """Return the model output at each row's last valid token: [batch, ...]."""
        step = self._compute_outputs(buffer.tokens, buffer.lengths[:, None] - 1)
        return jax.tree.map(lambda array: array[:, 0], step)

    def _compute_outputs(self, tokens: Array, positions: Int[Array, "batch query_length"]) -> Step:
        """Run `function` on right-padded `tokens`, and gather its outputs at `positions`: [batch, query_length, ...].

        `self.function` is the wrapped causal model, whose input is truncated to `self.context`, the maximum sequence
        length. If it returns only logits instead of a `Step` (logits and hidden states), they also serve as the hidden
        states.
        """
        output = self.function(tokens[:, : self.context])
        step = output if isinstance(output, Step) else Step(output, output)
        return jax.tree.map(lambda array: jnp.take_along_axis(array, positions[..., None], 1, mode="clip"), step)


def _move_padding_right(tokens: Array, mask: Array) -> Array:
    """Reorder each row of `tokens` [batch, sequence_length] so that the tokens where `mask` is true come first."""
    return jnp.take_along_axis(tokens, jnp.argsort(~mask, axis=1, stable=True), 1)
