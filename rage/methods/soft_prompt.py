"""Soft prompts (Lester et al. 2021): embedding vectors that are prepended to the text in place of tokens."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import rage


class SoftPrompt(rage.Node):
    """A soft prompt (prompt tuning): a `Model` that prepends `vectors` to the input embeddings of each sequence.

    Attributes:
        decoder: The decoder to run, such as `lm.decoder`.
        vectors: The virtual token embeddings, [num_virtual_tokens, hidden_size].
    """

    decoder: Any
    vectors: Array

    supports_multi_token = True

    @property
    def vocab_size(self) -> int:
        return self.decoder.vocab_size

    @property
    def context(self) -> int:
        """The maximum sequence length that remains after the soft prompt."""
        return self.decoder.context - len(self.vectors)

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The wrapped decoder's end-of-sequence token ids."""
        return self.decoder.end_tokens

    def forward(self, tokens: Array, mask: Array) -> rage.Step:
        """Return the logits and hidden states, [batch, sequence_length, ...], of `tokens` after the soft prompt.

        The decoder receives input embeddings: `self.vectors`, then those of `tokens` [batch, sequence_length], padding
        included. `mask` is False at padding, and is extended with True for the vectors, whose outputs are dropped.
        """
        output = self.decoder.forward(*self._prepend_vectors(tokens, mask))
        return jax.tree.map(lambda array: array[:, len(self.vectors) :], output)

    def prefill(self, tokens: Array, mask: Array, steps: int) -> tuple[rage.Step, Any]:
        """Prefill a KV cache with the soft prompt and the left-padded prompts `tokens` [batch, prompt_length].

        The decoder receives input embeddings: `self.vectors`, then those of `tokens`, so the padding lies between them.
        `mask` is False at padding, and is extended with True for the vectors.

        Returns the logits [batch, vocab_size] and hidden state [batch, hidden_size] at each prompt's last token, and a
        cache with capacity for `steps` more tokens.
        """
        return self.decoder.prefill(*self._prepend_vectors(tokens, mask), steps)

    def extend(self, tokens: Array, cache: Any) -> tuple[rage.Step, Any]:
        """Run a decode step on `tokens`. The soft prompt is already in `cache`."""
        return self.decoder.extend(tokens, cache)

    def _prepend_vectors(self, tokens: Array, mask: Array) -> tuple[Array, Array]:
        """Return `vectors` followed by the embeddings of `tokens`, [batch, length, hidden_size], and their mask.

        Padding may remain between the two, because the decoder derives positions from the mask.
        """
        vectors = jnp.broadcast_to(self.vectors, (len(tokens), *self.vectors.shape))
        embeddings = jnp.hstack([vectors, self.decoder.embedding[tokens]])
        return embeddings, jnp.hstack([jnp.ones(vectors.shape[:2], bool), mask])
