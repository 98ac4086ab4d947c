"""Token masks for a context-free grammar. Nesting takes more than an automaton, so they are computed on the host.

A sequence has up to three parts: free text that ends in a delimiter, the text of the grammar, and an end token or a
stop string.
"""

import copy
import functools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from rage.constraints.exclusion import ExclusionState, StopState, has_continuation
from rage.constraints.reasoning import MAX_SEPARATOR_NEWLINES
from rage.constraints.tables import TokenTable
from rage.constraints.vocabulary import GrammarVocabulary

ANSWER_BUDGET_FRACTION = 0.25  # The part of the token budget that free text must leave unused.
MAX_NARROW_MASK_TOKENS = 128  # Each token of a mask up to this size is checked for a continuation.
# Matches bytes that end inside a UTF-8 character.
INCOMPLETE_CHARACTER = rb"([\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z"


class MatcherOptions(NamedTuple):
    """What a matcher enforces besides its grammar.

    Attributes:
        max_new_tokens: The token budget of the sequence.
        delimiters: The strings that must occur, in this order, before the grammar applies.
        exclusion_table: The DFA of the texts without excluded phrases and stop strings, or None without either.
        stop_strings: The strings that may follow a complete text instead of an end token.
    """

    max_new_tokens: int
    delimiters: tuple[bytes, ...] = ()
    exclusion_table: TokenTable | None = None
    stop_strings: tuple[bytes, ...] = ()


def create_parser(grammar: str, vocabulary: GrammarVocabulary, name: str) -> Any:
    """Return an llguidance matcher for `grammar`. Raise ValueError, which calls it `name`, on an error or a warning."""
    import llguidance

    parser = llguidance.LLMatcher(vocabulary.tokenizer, grammar, log_level=0)
    if causes := [parser.get_error()] if parser.is_error() else parser.get_grammar_warnings():
        lines = (line.strip() for line in causes[0].splitlines() if not re.match(r" *(\d+ \||\^)", line))  # Excerpts.
        raise ValueError(f"the {name} cannot be enforced: {' '.join(lines)[:300]}")
    return parser


@functools.lru_cache(maxsize=256)
def compile_grammar(
    source: str, vocabulary: GrammarVocabulary, follows_free_text: bool, strips_leading_space: bool
) -> Any:
    """Return the llguidance matcher of the Lark grammar `source` in its initial state, which callers must copy.

    If `follows_free_text`, newlines may precede the text. Otherwise, if `strips_leading_space`, a space must.
    """

    def create_lark_parser(*grammars: dict[str, str]) -> Any:
        return create_parser(json.dumps({"grammars": grammars}), vocabulary, "grammar")

    parser = create_lark_parser({"lark_grammar": source})
    if not (follows_free_text or strips_leading_space):
        return parser
    separator = rf'"\n"~0..{MAX_SEPARATOR_NEWLINES}' if follows_free_text else '" "'
    return create_lark_parser({"lark_grammar": f"start: {separator} @text"}, {"name": "text", "lark_grammar": source})


class GrammarMatcher:
    """Tracks one generated sequence against a grammar, and computes its next-token mask.

    Attributes:
        parser: The llguidance matcher, which has consumed the text after the last delimiter.
        delimiters: The delimiters that have not been generated yet. The text is free while there is one.
        text: The bytes since the latest delimiter.
        is_stopping: Whether the text has left the grammar to start a stop string.
    """

    def __init__(self, parser: Any, vocabulary: GrammarVocabulary, options: MatcherOptions) -> None:
        """Start an empty sequence, with a copy of the llguidance matcher `parser`."""
        self.parser = parser.deep_copy()
        self.vocabulary = vocabulary
        self.max_new_tokens = self.remaining_tokens = options.max_new_tokens
        self.delimiters = options.delimiters
        self.text = b""
        self.exclusion = ExclusionState(options.exclusion_table)
        self.stop_state = StopState(options.stop_strings)
        self.is_stopping = False

    def clone(self) -> Self:
        """Return an independent copy. `parser` is the only attribute that is mutated in place."""
        matcher = copy.copy(self)
        matcher.parser = self.parser.deep_copy()
        return matcher

    def validate_exclusions(self) -> None:
        """Raise ValueError if the grammar cannot be combined with the excluded phrases and stop strings."""
        probe = self.parser.deep_copy()
        allowed_tokens = (token for token in self.vocabulary.atomic_tokens if probe.validate_tokens([token]))
        if (token := next(allowed_tokens, None)) is not None and not (probe.consume_token(token) and probe.rollback(1)):
            raise ValueError("a grammar with max_tokens= or stop= on a rule takes no Excluding and no stop strings")
        exclusion = self.exclusion.advance(self.vocabulary.encode_bytes(b"".join(self.delimiters)) or [])
        if not self._is_satisfiable(exclusion):
            raise ValueError("the constraints allow no text: each has an excluded phrase or a stop string")

    def consume_token(self, token: int) -> None:
        """Advance past the generated `token`."""
        data = self.vocabulary.token_bytes[token]
        if self.stop_state.stop_strings:
            self.stop_state = (self.stop_state.start() if self._can_end() else self.stop_state).advance(data)
        self.remaining_tokens -= 1
        self.exclusion = self.exclusion.advance([token])
        if self.stop_state.suffixes and not self.is_stopping:
            self.is_stopping = self.exclusion.is_dead or not self.parser.validate_tokens([token])
        if self.delimiters:
            self.delimiters, self.text = self._skip_delimiters(data)
            if not self.delimiters:
                self._consume_text(self.vocabulary.encode_bytes(self.text) or [], self.text)
        elif not self.is_stopping:
            self.text += data
            self._consume_text([token], data)

    def compute_forced_tokens(self) -> list[int]:
        """Return the tokens that the grammar forces next, if any."""
        return [] if self.delimiters or self.is_stopping else self.parser.compute_ff_tokens()

    def compute_mask(self) -> np.ndarray:
        """Return the allowed tokens as a boolean [vocab_size]; all false if llguidance has reached a resource limit."""
        can_end = self._can_end()
        if self.is_stopping:
            mask = np.zeros(self.vocabulary.size, bool)
        else:
            mask = self._compute_free_text_mask() if self.delimiters else self._compute_grammar_mask(can_end)
        if self.parser.is_error():
            return np.zeros_like(mask)
        stop_state = self.stop_state.start() if can_end else self.stop_state
        stop_state.allow_tokens(mask, self.vocabulary, self.remaining_tokens)
        mask[self.vocabulary.end_tokens] = can_end
        return mask

    def _consume_text(self, tokens: list[int], data: bytes) -> None:
        """Advance the parser by `tokens`, whose bytes are `data`."""
        self.parser.consume_tokens(tokens)

    def _can_end(self) -> bool:
        """Return whether the text is complete."""
        return not (self.delimiters or self.is_stopping) and self.parser.is_accepting() and self.exclusion.is_accepting

    def _is_satisfiable(self, exclusion: ExclusionState) -> bool:
        """Return False if a bounded search shows that each text of the grammar is excluded, from `exclusion` on."""
        return has_continuation(self.parser, exclusion, self.vocabulary)

    def _count_reserved_tokens(self) -> float:
        """Return the number of tokens that must remain after the last delimiter."""
        return 1 + int(ANSWER_BUDGET_FRACTION * self.max_new_tokens)

    def _compute_grammar_mask(self, can_end: bool) -> np.ndarray:
        """Return the tokens [vocab_size] that extend the text, without the end tokens."""
        bits = np.frombuffer(self.parser.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=self.vocabulary.size, bitorder="little").view(bool)
        mask[self.vocabulary.end_tokens] = False
        if self.exclusion.table is not None:
            mask &= np.isfinite(self.exclusion.compute_distances(len(mask)))
            is_narrow = np.count_nonzero(mask) <= MAX_NARROW_MASK_TOKENS
            for token in np.flatnonzero(mask if is_narrow else mask & self._match_dead_end_candidates()).tolist():
                mask[token] = has_continuation(self.parser, self.exclusion, self.vocabulary, [token])
        return mask

    def _match_dead_end_candidates(self) -> np.ndarray:
        """Return the tokens [vocab_size] that a wide mask checks for a continuation."""
        return self._match_excluded_endings()

    def _match_excluded_endings(self) -> np.ndarray:
        """Return the tokens [vocab_size] that end in an excluded phrase, which must then grow into a longer word."""
        distances = self.exclusion.compute_distances(self.vocabulary.size)
        return (distances > 0) & ~self.vocabulary.match_tokens(INCOMPLETE_CHARACTER)

    def _skip_delimiters(self, data: bytes) -> tuple[tuple[bytes, ...], bytes]:
        """Return the values of `delimiters` and `text` after the free text is extended by `data`."""
        delimiters, text = self.delimiters, self.text + data
        while delimiters and delimiters[0] in text:
            delimiters, text = delimiters[1:], text.partition(delimiters[0])[2]
        return delimiters, text

    def _compute_free_text_mask(self) -> np.ndarray:
        """Return the allowed tokens [vocab_size] before the last delimiter, which is forced as the budget runs out."""
        vocabulary = self.vocabulary
        delimiter = self.delimiters[0]
        # The missing bytes of each partial match of the delimiter, shortest last.
        suffixes = [delimiter[length:] for length in range(len(delimiter)) if self.text.endswith(delimiter[:length])]
        missing_bytes = b"".join([suffixes[-1], *self.delimiters[1:]])
        token_counts = vocabulary.count_tokens_by_first_token(missing_bytes)
        must_close = min(token_counts.values(), default=0) + self._count_reserved_tokens() >= self.remaining_tokens
        if (
            must_close
            and token_counts
            and not self.exclusion.advance(vocabulary.encode_bytes(missing_bytes) or []).is_dead
        ):
            return np.arange(vocabulary.size) == min(token_counts, key=token_counts.__getitem__)

        mask = vocabulary.match_tokens(b".") & np.isfinite(self.exclusion.compute_distances(vocabulary.size))
        # The bytes that follow the last delimiter within one token must start a text of the grammar.
        overrun_pattern = b"(" + b"|".join(b"^" + re.escape(suffix) for suffix in suffixes)
        overrun_pattern += b"|" + re.escape(delimiter) + b")."
        for token in np.flatnonzero(mask & vocabulary.match_tokens(overrun_pattern)).tolist():
            delimiters, text = self._skip_delimiters(vocabulary.token_bytes[token])
            if not delimiters:
                tokens = vocabulary.encode_bytes(text)
                mask[token] = tokens is not None and self.parser.validate_tokens(tokens) == len(tokens)
        return mask


def advance_matchers(
    matchers: Sequence[GrammarMatcher], tokens: np.ndarray, parents: np.ndarray | None, running: np.ndarray
) -> list[GrammarMatcher]:
    """Return each row's matcher after it consumes the row's token. Rows that are not `running` consume nothing.

    `tokens`, `parents` and the mask `running` are [batch]. `parents` has the source row of each row after beam
    reordering or resampling, whose matcher is copied. If it is None, the matchers are updated in place.
    """
    matchers = list(matchers) if parents is None else [matchers[parent].clone() for parent in parents]
    for row in np.flatnonzero(running).tolist():
        matchers[row].consume_token(int(tokens[row]))
    return matchers


def compute_bitmasks(matchers: Sequence[GrammarMatcher], running: np.ndarray) -> np.ndarray:
    """Return each row's allowed tokens as uint8 [batch, ceil(vocab_size / 8)], lowest bit first.

    All bits are set for a finished row, where `running` [batch] is false.
    """
    byte_count = (matchers[0].vocabulary.size + 7) // 8
    bits = np.full((len(matchers), byte_count), 255, np.uint8)
    for row in np.flatnonzero(running).tolist():
        bits[row] = np.packbits(matchers[row].compute_mask(), bitorder="little")
    return bits


def compute_forced_drafts(
    matchers: Sequence[GrammarMatcher], tokens: np.ndarray, running: np.ndarray, count: int
) -> np.ndarray:
    """Return speculative drafts [batch, count]: the tokens that the grammar forces next, right-padded with -1.

    `tokens` [batch] are the last generated tokens, which `matchers` have not consumed yet; `matchers` are unchanged.
    Finished rows, where `running` [batch] is false, get only padding.
    """
    forced = np.full((len(matchers), count), -1, np.int32)
    for row in np.flatnonzero(running).tolist():
        matcher = matchers[row].clone()
        matcher.consume_token(int(tokens[row]))
        draft = matcher.compute_forced_tokens()[:count]
        forced[row, : len(draft)] = draft
    return forced
