"""Detokenization of generated tokens from their bytes, for finished and for running sequences."""

import codecs
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rage.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Detokenizer:
    """Converts the generated tokens of one sequence to text.

    Attributes:
        tokenizer: Provides the bytes of each token.
        stops: The UTF-8 encoded stop strings.
        strips_leading_space: Whether to omit a leading space of the first token. That space is either the prompt's
            trailing space under token healing, or SentencePiece's prefix at the start of a text.
    """

    tokenizer: Tokenizer
    stops: Sequence[bytes] = ()
    strips_leading_space: bool = False

    def get_token_bytes(self, token_ids: Sequence[int]) -> list[bytes]:
        """Return the bytes of each token, without the first token's leading space if `strips_leading_space` is set."""
        token_bytes = [self.tokenizer.spellings[token_id] for token_id in token_ids]
        if token_bytes and self.strips_leading_space:
            token_bytes[0] = token_bytes[0].removeprefix(b" ")
        return token_bytes

    def get_text_deltas(self, token_ids: Sequence[int]) -> list[str]:
        """Return the text that each token adds to the output, up to the first stop string. Special tokens add none."""
        chunks = self.get_token_bytes(token_ids)
        text_bytes = b"".join(chunks)
        stop_offsets = [text_bytes.index(stop) for stop in self.stops if stop in text_bytes]
        remaining_length = min(stop_offsets, default=len(text_bytes))
        output_chunks = []
        for token_id, chunk in zip(token_ids, chunks, strict=True):
            is_special = token_id in self.tokenizer.special_tokens
            output_chunks.append(b"" if is_special else chunk[: max(remaining_length, 0)])
            remaining_length -= len(chunk)
        return _decode_utf8_chunks(output_chunks)

    def get_display_tokens(self, token_ids: Sequence[int]) -> list[str]:
        """Return the display string of each token, including stop strings and the names of special tokens."""
        return _decode_utf8_chunks(self.get_token_bytes(token_ids))


class IncrementalDetokenizer:
    """Converts the tokens of a running sequence to text, in constant time for each token.

    It withholds an incomplete UTF-8 character, and any suffix that later tokens could extend to a stop string.

    Attributes:
        detokenizer: The tokenizer, stop strings and leading-space option of the sequence.
        token_count: Number of tokens consumed so far.
        character_count: Number of characters returned so far.
    """

    def __init__(self, detokenizer: Detokenizer) -> None:
        self.detokenizer = detokenizer
        self.token_count = 0
        self.character_count = 0
        self._stop_prefixes = tuple(stop[:length] for stop in detokenizer.stops for length in range(1, len(stop)))
        self._pending_bytes = b""
        # Whether each pending byte belongs in the output text. The bytes of a special token do not.
        self._pending_is_output: list[bool] = []
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add_tokens(self, token_ids: Sequence[int]) -> str:
        """Consume the next `token_ids`, which complete no stop string, and return the text that they make final.

        The names of special tokens take part in stop string matching, but are omitted from the text.
        """
        detokenizer = self.detokenizer
        # Only the first token of the sequence can have its leading space removed.
        if self.token_count:
            detokenizer = replace(detokenizer, strips_leading_space=False)
        for token_id, token_bytes in zip(token_ids, detokenizer.get_token_bytes(token_ids), strict=True):
            is_output = token_id not in detokenizer.tokenizer.special_tokens
            self._pending_bytes += token_bytes
            self._pending_is_output += [is_output] * len(token_bytes)
        withheld_length = max(map(len, filter(self._pending_bytes.endswith, self._stop_prefixes)), default=0)
        final_length = len(self._pending_bytes) - withheld_length
        final_bytes = bytes(itertools.compress(self._pending_bytes[:final_length], self._pending_is_output))
        self._pending_bytes = self._pending_bytes[final_length:]
        del self._pending_is_output[:final_length]

        text = self._decoder.decode(final_bytes)
        self.token_count += len(token_ids)
        self.character_count += len(text)
        return text


def _decode_utf8_chunks(chunks: list[bytes]) -> list[str]:
    """Decode consecutive chunks of a UTF-8 text to one string each.

    A character that spans several chunks is assigned to the last of them. An incomplete character becomes U+FFFD.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [decoder.decode(chunk, final=index == len(chunks) - 1) for index, chunk in enumerate(chunks)]
