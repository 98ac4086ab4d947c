"""A tokenizer's vocabulary, indexed for the masks of grammars and JSON Schemas."""

import functools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

MAX_LOOKUP_BYTES = 24  # Longer tokens are ignored when a closing suffix is tokenized.
# Every byte, ordered so that a search for one that a grammar allows usually ends early.
SEARCH_BYTES = bytes(dict.fromkeys(b'"}],0 a' + bytes(range(32, 128)) + bytes(range(256))))


class GrammarVocabulary:
    """The first `size` tokens of the `tokenizers.Tokenizer` `backend`, with cached lookups by their bytes."""

    def __init__(
        self,
        backend: Any,
        token_bytes: Sequence[bytes],
        special_tokens: Collection[int],
        size: int,
        end_tokens: Sequence[int],
    ) -> None:
        """Index `token_bytes`, truncated or padded to `size`. `token_ids` omits the special and end tokens."""
        import llguidance

        self.size = size
        self.end_tokens = list(end_tokens)
        self.token_bytes = [*token_bytes[:size], *[b""] * (size - len(token_bytes))]
        self.token_ids = {
            data: token
            for token, data in enumerate(self.token_bytes)
            if data and token not in special_tokens and token not in end_tokens
        }
        # Each text of a grammar can be spelled with these: the single bytes, then the special tokens.
        byte_tokens = (self.token_ids.get(bytes([byte])) for byte in SEARCH_BYTES)
        self.atomic_tokens = [token for token in byte_tokens if token is not None]
        self.atomic_tokens += [token for token in special_tokens if token < size and token not in end_tokens]
        full_size = max(size, backend.get_vocab_size())  # The model may lack the last special tokens.
        try:
            self.tokenizer = llguidance.LLTokenizer(
                backend.to_str(), full_size, self.end_tokens, llguidance.LLTokenizer.json_slices()
            )
        except ValueError as error:
            raise ValueError(f"Json and Grammar need a byte-level or byte-fallback tokenizer: {error}") from None
        # Per-instance caches, since the same queries recur at each decode step. Callers must not mutate the results.
        self.match_tokens = functools.lru_cache(maxsize=256)(self._match_tokens)
        self.count_tokens_by_first_token = functools.lru_cache(maxsize=1024)(self._count_tokens)

    def _match_tokens(self, pattern: bytes) -> np.ndarray:
        """Return a boolean mask [vocab_size] of the tokens whose bytes contain a match of the regex `pattern`."""
        search = re.compile(pattern, re.DOTALL).search
        return np.array([search(data) is not None for data in self.token_bytes])

    def encode_bytes(self, data: bytes) -> list[int] | None:
        """Return the id of the single-byte token for each byte of `data`, or None if a byte has no such token."""
        tokens = [self.token_ids.get(bytes([byte]), -1) for byte in data]
        return None if -1 in tokens else tokens

    def _count_tokens(self, data: bytes) -> dict[int, float]:
        """Map each token that can start `data` to the minimum length of a tokenization that starts with it."""
        counts = [0.0] * (len(data) + 1)  # `counts[start]` is the minimum token count of `data[start:]`.
        for start in range(len(data) - 1, 0, -1):
            counts[start] = 1 + min((counts[end] for _, end in self._iterate_prefixes(data, start)), default=np.inf)
        return {token: 1 + counts[end] for token, end in self._iterate_prefixes(data, 0)}

    def _iterate_prefixes(self, data: bytes, start: int) -> Iterator[tuple[int, int]]:
        """Yield `(token, end)` for each token of at most `MAX_LOOKUP_BYTES` whose bytes equal `data[start:end]`."""
        for end in range(start + 1, min(len(data), start + MAX_LOOKUP_BYTES) + 1):
            if (token := self.token_ids.get(data[start:end])) is not None:
                yield token, end
