"""`Tokenizer`: conversion between text and token ids, special tokens, and token search."""

import codecs
import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from rage.text.chat import ChatText, Messages, as_messages, render_chat_template
from rage.text.token_bytes import compute_token_bytes
from rage.text.tokenizer_files import END_OF_TEXT_TOKEN, get_named_tokens, read_tokenizer

PREFIX_TOKEN_MARGIN = 256  # A prefix that ends inside a token can have more tokens alone than within the full text.
FUNCTION_WORDS = {
    "a", "an", "and", "are", "as", "at", "be", "but", "by", "for", "from", "he", "i", "in", "is", "it", "of", "on",
    "or", "she", "that", "the", "they", "this", "to", "was", "we", "were", "with", "you",
}  # fmt: skip
# With the rest of English's closed word classes, which may be a goal, but whose repetition is not penalized.
NON_CONTENT_WORDS = FUNCTION_WORDS | {
    "about", "after", "all", "also", "any", "because", "been", "before", "being", "between", "both", "can", "could",
    "did", "does", "down", "each", "had", "has", "have", "her", "here", "him", "his", "how", "into", "its", "just",
    "may", "more", "most", "much", "must", "not", "off", "one", "only", "other", "our", "out", "over", "should", "some",
    "such", "than", "their", "them", "then", "there", "these", "those", "through", "too", "under", "very", "what",
    "when", "where", "which", "while", "who", "why", "will", "would", "your",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """Tokenizer: a `tokenizers.Tokenizer` with its special tokens, its chat template and the bytes of each token.

    Attributes:
        backend: The tokenizer of the `tokenizers` library.
        settings: The contents of tokenizer_config.json, such as `bos_token`, `eos_token` and `chat_template`.
    """

    backend: tokenizers.Tokenizer
    settings: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def read(cls, directory: str | Path) -> "Tokenizer":
        """Load a tokenizer from disk.

        Args:
            directory: A checkpoint directory with tokenizer.json, or with vocab.json and merges.txt.
        """
        return cls(*read_tokenizer(Path(directory)))

    @property
    def vocab_size(self) -> int:
        """Number of tokens, including added tokens. It may differ from the model's `vocab_size`."""
        return self.backend.get_vocab_size()

    @functools.cached_property
    def spellings(self) -> list[bytes]:
        """Token bytes, by token id: what each token decodes to in mid-text. A special token decodes to its name."""
        return compute_token_bytes(self.backend)

    def has_same_tokens(self, other: "Tokenizer") -> bool:
        """Return whether all ids in both vocabularies have the same bytes in both, ignoring special tokens."""
        special_token_ids = self.special_tokens | other.special_tokens
        byte_pairs = zip(self.spellings, other.spellings, strict=False)
        return all(
            token_bytes == other_bytes or token_id in special_token_ids
            for token_id, (token_bytes, other_bytes) in enumerate(byte_pairs)
        )

    @functools.cached_property
    def special_tokens(self) -> set[int]:
        """The ids of the special tokens, which are omitted from decoded text."""
        added_tokens = self.backend.get_added_tokens_decoder()
        return {token_id for token_id, added_token in added_tokens.items() if added_token.special}

    @property
    def num_trailing_special_tokens(self) -> int:
        """Number of special tokens at the end of the vocabulary. A model, such as a small Gemma 3, may lack them."""
        for count, token_id in enumerate(reversed(range(self.vocab_size))):
            if token_id not in self.special_tokens:
                return count
        return 0

    @property
    def end_tokens(self) -> list[int]:
        """The id of the `eos_token` of tokenizer_config.json as a one-element list, or [] if there is none."""
        return self._lookup_token_ids(get_named_tokens(self.settings).get("eos_token"))

    @property
    def unknown_token_id(self) -> int | None:
        """The id of the UNK token, or None if there is none."""
        return self.backend.token_to_id(getattr(self.backend.model, "unk_token", None) or "")

    @functools.cached_property
    def prefix_token_ids(self) -> list[int]:
        """The ids of the special tokens, such as BOS, that the backend prepends to each text."""
        # Token 0 makes the encoding non-empty even if "a" is not in the vocabulary.
        encoding = self.backend.encode(f"a{self.backend.id_to_token(0)}")
        prefix_length = [*encoding.special_tokens_mask, 0].index(0)
        return encoding.ids[:prefix_length]

    @functools.cached_property
    def start_token(self) -> int | None:
        """The id of the token that precedes a document, or None if there is none.

        In order of precedence: the first special token that the backend prepends to each text; the BOS token of the
        config files (`settings`), unless it starts each chat message; "<|endoftext|>".
        """
        bos_token_ids = self._lookup_token_ids(get_named_tokens(self.settings).get("bos_token"))
        if not bos_token_ids and self.settings.get("bos_token_id") in self.special_tokens:
            bos_token_ids = [self.settings["bos_token_id"]]
        bos_token_ids = [token_id for token_id in bos_token_ids if not self._is_message_delimiter(token_id)]
        candidates = self.prefix_token_ids + bos_token_ids + self._lookup_token_ids(END_OF_TEXT_TOKEN)
        return candidates[0] if candidates else None

    @functools.cached_property
    def adds_prefix_space(self) -> bool:
        """Whether encoding prepends a space to the first word of a text, as SentencePiece does."""
        return self.to_bytes(self.backend.encode("a", add_special_tokens=False).ids).startswith(b" ")

    @functools.cached_property
    def starts_with_space(self) -> np.ndarray:
        """A boolean array [vocab_size] that is True for the tokens whose first byte is a space."""
        return np.array([token_bytes.startswith(b" ") for token_bytes in self.spellings])

    @property
    def leading_space(self) -> str:
        """The prefix, " " or "", with which a single word is tokenized as it would be in mid-text.

        It is "" if no token starts with a space, or if the tokenizer adds the space itself, as SentencePiece does.
        """
        return " " if self.starts_with_space.any() and not self.adds_prefix_space else ""

    @functools.cached_property
    def merges_spaces(self) -> bool:
        """Whether the vocabulary merges a space with the word that follows it, as in " the"."""
        return any(token_bytes.startswith(b" ") and token_bytes.strip() for token_bytes in self.spellings)

    def encode(self, text: str, *, bare: bool = False) -> list[int]:
        """Tokenize `text` as a prefix to be continued, so without a final EOS token.

        Args:
            text: The text. A `ValueError` is raised if a character has only the UNK token.
            bare: Whether to omit the leading special tokens, such as BOS, like `add_special_tokens=False`. They are
                never added to the output of `chat`, or to a text that already starts with them.

        Returns:
            The token ids.
        """
        text.encode()  # Raises a clear error for a lone surrogate, which tokenizers would report as a type error.
        encoding = self.backend.encode(text, add_special_tokens=False)
        token_ids = encoding.ids
        unknown_token_id = self.unknown_token_id
        for token_id, (start, end) in zip(token_ids, encoding.offsets, strict=True):
            # A literal UNK string in `text`, such as "<unk>", is allowed.
            if token_id == unknown_token_id and text[start:end].strip() != self.backend.id_to_token(token_id):
                raise ValueError(
                    f"the character {text[start:end]!r} is not in this model's vocabulary, in {text[:40]!r}"
                )
        if bare or isinstance(text, ChatText):
            return token_ids
        has_prefix = token_ids[: len(self.prefix_token_ids)] == self.prefix_token_ids
        return token_ids if has_prefix else self.prefix_token_ids + token_ids

    def exceeds_length(self, text: str, max_token_count: int) -> bool:
        """Return True if a proper prefix of `text` already has over `max_token_count` tokens.

        This rejects a very long text without tokenizing all of it, so False does not imply that `text` fits. Prefixes
        start at 4 characters per token, a typical ratio, and double in length. `PREFIX_TOKEN_MARGIN` allows for the
        extra tokens of a prefix that ends inside a token.
        """
        prefix_length = 4 * max_token_count
        while prefix_length < len(text):
            prefix = text[:prefix_length].encode(errors="replace").decode()  # Replaces lone surrogates.
            if len(self.backend.encode(prefix)) > max_token_count + PREFIX_TOKEN_MARGIN:
                return True
            prefix_length *= 2
        return False

    def to_bytes(self, tokens: Iterable[int]) -> bytes:
        """Return the concatenated bytes of the ids `tokens`, including the names of special tokens."""
        return b"".join(self.spellings[token_id] for token_id in tokens)

    def label(self, token: int) -> str:
        """Return the display string of the id `token`, with backslash escapes for bytes that are invalid UTF-8."""
        return self.spellings[token].decode(errors="backslashreplace")

    def decode(self, tokens: Sequence[int]) -> str:
        """Detokenize a text.

        Args:
            tokens: The token ids, from the start of the text.

        Returns:
            The text, without special tokens or the space that `encode` may prepend. Invalid UTF-8 becomes U+FFFD.
        """
        text_bytes = self.to_bytes(token_id for token_id in tokens if token_id not in self.special_tokens)
        if self.adds_prefix_space:
            text_bytes = text_bytes.removeprefix(b" ")
        return codecs.decode(text_bytes, errors="replace")

    def containing(self, substrings: str | Iterable[str]) -> list[int]:
        """Token search: find the tokens that contain any of several substrings, for example to pass them to `Ban`.

        A substring of several bytes can also be generated across several tokens. Those tokens are not returned.

        Args:
            substrings: The strings to search for. A single string stands for its individual characters.

        Returns:
            The ids of the matching tokens in ascending order, excluding special tokens.
        """
        if isinstance(substrings, str) and _contains_capitalized_word(substrings):
            raise ValueError(
                f"{substrings!r} looks like a word, but containing treats a string as a set of characters; pass [word] "
                "for a substring or list(word) for its characters, or use Ban([lm.tokenizer.encode(phrase, bare=True)])"
            )
        return sorted(set().union(*map(self._find_tokens_with_substring, substrings)))

    def chat(self, messages: str | Messages, **template_variables: Any) -> ChatText:
        """Apply the chat template, like transformers' `apply_chat_template`.

        Args:
            messages: A conversation, or the text of one user message. A final assistant message is continued.
            **template_variables: Variables such as `tools`, `enable_thinking` or `add_generation_prompt`.

        Returns:
            The prompt for the reply. It includes its special tokens, so `encode` adds none.
        """
        variables = get_named_tokens(self.settings) | template_variables
        return render_chat_template(self.settings.get("chat_template"), as_messages(messages), variables)

    def _find_tokens_with_substring(self, substring: str) -> set[int]:
        """Return the ids of the non-special tokens whose bytes contain `substring`.

        Raise ValueError if `substring` takes several tokens, since a `Ban` of no tokens would silently have no effect.
        """
        substring_bytes = substring.encode()
        token_ids = {token_id for token_id, token_bytes in enumerate(self.spellings) if substring_bytes in token_bytes}
        token_ids -= self.special_tokens
        if not token_ids:
            encoded_ids = self.backend.encode(substring, add_special_tokens=False).ids
            if encoded_ids not in ([], [self.unknown_token_id]):
                raise ValueError(f"no single token contains {substring!r}: this model encodes it as several tokens")
        return token_ids

    def _lookup_token_ids(self, token: str | None) -> list[int]:
        """Return the id of the vocabulary string `token` as a one-element list, or an empty list if it is absent."""
        token_id = self.backend.token_to_id(token or "")
        return [] if token_id is None else [token_id]

    def _is_message_delimiter(self, token_id: int) -> bool:
        """Return whether the chat template writes `token_id` before each message, as some do with their BOS token.

        One user message renders with two headers, its own and the reply's, so such a token occurs more than once.
        """
        try:
            return self.chat("Hi").count(self.label(token_id)) > 1
        except ValueError:  # The chat template is missing or invalid.
            return False


def _contains_capitalized_word(text: str) -> bool:
    """Return whether `text` looks like a name such as "New York" and not like a set of characters such as "ea".

    A capitalized run of three or more letters counts as a word, unless the distinct letters of `text` are in
    alphabetical order, as in "Abc": character sets are often listed in that order, and words rarely have it.
    """
    letters = list(dict.fromkeys(filter(str.isalpha, text.lower())))
    return bool(re.search(r"\b[A-Z][a-z]{2,}\b", text)) and letters != sorted(letters)


def split_goal_words(goal: str) -> list[str]:
    """Split `goal`, the topic to steer toward, at commas and whitespace. Raise `ValueError` if it has no words."""
    words = goal.replace(",", " ").split()
    if not words:
        raise ValueError(f"the goal is empty ({goal!r}); expected at least one word")
    return words
