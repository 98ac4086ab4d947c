"""Stop strings and token healing, which operate on token bytes inside the jitted decode step."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from rage.backend.buckets import round_up_to_power_of_two
from rage.core.pytree import Node, Setting, per_row, setting, static
from rage.core.types import History, Logits
from rage.sampling.chain import Filter
from rage.sampling.filters import mask_logits
from rage.text.tokenizer import Tokenizer

# Sentinels outside the range of a byte.
WILDCARD_BYTE = -1  # Pads a stop string, and matches any value.
OUT_OF_TEXT_BYTE = 256  # Pads the generated text before its start.
UNMATCHABLE_BYTE = 257  # Fills the unused rows of the stop string table, and matches no value.

# The stop string table is padded to at least this shape, so that most calls use the same compiled step.
MIN_TABLE_ROWS = 4
MIN_TABLE_COLUMNS = 16


class PackedTokenBytes(NamedTuple):
    """The concatenated bytes of all tokens. Token `i` is `data[offsets[i] : offsets[i + 1]]`."""

    data: Int[Array, " num_bytes"]
    offsets: Int[Array, " vocab_size+1"]


class StopStrings(Node):
    """Stopping criterion that ends a row when its last token completes a stop string, at any token boundaries.

    Attributes:
        token_bytes: The bytes of each token.
        reversed_strings: The padded stop string table. Each row has the bytes of one string, last byte first.
        strips_leading_space: For each row, 1 if a leading space of the first generated token is not output text.
        max_token_length: Length in bytes of the longest token.
    """

    token_bytes: PackedTokenBytes
    reversed_strings: Int[Array | np.ndarray, "num_strings max_string_length"]
    strips_leading_space: Setting = setting(low=0, high=1, dtype=np.int32)
    max_token_length: int = static()

    @classmethod
    def create(
        cls, tokenizer: Tokenizer, strings: Sequence[bytes], strips_leading_space: Sequence[bool]
    ) -> "StopStrings":
        """Build the stopping criterion for the UTF-8 encoded `strings`. The table is padded, to limit recompilation."""
        num_rows = round_up_to_power_of_two(len(strings), MIN_TABLE_ROWS)
        num_columns = round_up_to_power_of_two(max(map(len, strings)), MIN_TABLE_COLUMNS)
        reversed_strings = np.full((num_rows, num_columns), WILDCARD_BYTE, np.int32)
        reversed_strings[len(strings) :] = UNMATCHABLE_BYTE
        for index, string in enumerate(strings):
            reversed_strings[index, : len(string)] = list(reversed(string))
        token_bytes, max_token_length = _pack_token_bytes(tokenizer)
        return cls(token_bytes, reversed_strings, strips_leading_space, max_token_length)

    def __call__(
        self, tokens: Int[Array, "batch max_new_tokens"], lengths: Int[Array, " batch"]
    ) -> Bool[Array, " batch"]:
        """Return whether each row must stop, given its generated `tokens`, of which the first `lengths` are valid."""
        strips_leading_space = per_row(self.strips_leading_space, tokens)[:, 0]
        return jax.vmap(self._has_stop_string)(tokens, lengths, strips_leading_space)

    def _has_stop_string(self, token_ids: Array, length: Array, strips_leading_space: Array) -> Bool[Array, ""]:
        """Return whether a stop string ends within the last `max_token_length` bytes of `token_ids[:length]`."""
        max_string_length = self.reversed_strings.shape[1]
        reversed_suffix = self._gather_reversed_suffix(token_ids, length, strips_leading_space)
        window_indices = np.add.outer(np.arange(self.max_token_length), np.arange(max_string_length))
        windows = reversed_suffix[window_indices]
        is_equal = windows[:, None] == self.reversed_strings[None]
        is_wildcard = self.reversed_strings == WILDCARD_BYTE
        return (is_equal | is_wildcard[None]).all(-1).any()

    def _gather_reversed_suffix(self, token_ids: Array, length: Array, strips_leading_space: Array) -> Array:
        """Return the last bytes of the text of `token_ids[:length]`, last byte first.

        The result has shape [max_token_length + max_string_length], and is padded with `OUT_OF_TEXT_BYTE`. Only the
        last `max_string_length` tokens are read: each has at least one byte, so no stop string spans more.
        """
        data, offsets = self.token_bytes
        max_string_length = self.reversed_strings.shape[1]
        positions = length - 1 - jnp.arange(max_string_length)
        starts = offsets[token_ids[positions]]
        ends = offsets[token_ids[positions] + 1]
        starts += (positions == 0) * strips_leading_space * (data[starts] == ord(" "))
        # For each token, the number of bytes from its start to the end of the text.
        suffix_lengths = jnp.cumsum(jnp.where(positions >= 0, ends - starts, 0))

        distances_from_end = jnp.arange(self.max_token_length + max_string_length)
        token_indices = jnp.searchsorted(suffix_lengths, distances_from_end, "right")
        data_indices = (starts + suffix_lengths)[token_indices] - 1 - distances_from_end
        return jnp.where(token_indices < max_string_length, data[data_indices], OUT_OF_TEXT_BYTE)


class TokenHealingFilter(Filter):
    """Token healing: if a prompt's trailing space was removed, the first generated token must start with a space.

    Attributes:
        starts_with_space: For each token of the tokenizer, whether its first byte is a space.
        is_healed: For each row, 1 if the trailing space of its prompt was removed.
    """

    starts_with_space: Bool[Array | np.ndarray, " vocab_size"]
    is_healed: Setting = setting(low=0, high=1, dtype=np.int32)

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Force the first generated token to start with a space, in the rows where `is_healed` is 1."""
        is_unconstrained = (per_row(self.is_healed, logits) == 0) | (per_row(history.count, logits) > 0)
        vocab_size = logits.shape[-1]  # The model's vocabulary may be larger or smaller than the tokenizer's.
        padding = (0, max(0, vocab_size - len(self.starts_with_space)))
        starts_with_space = jnp.pad(self.starts_with_space[:vocab_size], padding)
        return mask_logits(logits, is_unconstrained | starts_with_space[None])


@functools.lru_cache(maxsize=4)
def _pack_token_bytes(tokenizer: Tokenizer) -> tuple[PackedTokenBytes, int]:
    """Return the bytes of all tokens as device arrays, and the length in bytes of the longest token."""
    token_lengths = np.array([0, *map(len, tokenizer.spellings)], np.int32)
    offsets = token_lengths.cumsum(dtype=np.int32)
    data = np.frombuffer(b"".join(tokenizer.spellings), np.uint8).astype(np.int32)
    return PackedTokenBytes(*jax.device_put((data, offsets))), int(token_lengths.max())
