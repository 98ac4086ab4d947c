"""Token masks for a JSON Schema.

llguidance's grammar gives the base mask. It is narrowed to exclude duplicate keys, overlong numbers and tokens after
which the document cannot be closed within the token budget. An end token requires a document that validates.
"""

import functools
import json
from typing import Any, NamedTuple

import numpy as np

from rage.constraints.exclusion import ExclusionState
from rage.constraints.grammar_matcher import GrammarMatcher, MatcherOptions, create_parser
from rage.constraints.json_scanner import ScanState, is_bounded_number, scan_bytes
from rage.constraints.json_schema import create_validator, is_valid_document, restrict_schema
from rage.constraints.json_suffix import find_suffix
from rage.constraints.reasoning import MAX_SEPARATOR_NEWLINES
from rage.constraints.vocabulary import GrammarVocabulary

# Given free white space, a small model may write nothing else. Without \u and \/, a key has a single spelling.
COMPILE_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allowed_escapes": '"\\bfnrt',
}
# Slack is the remaining token budget minus the tokens of the closing suffix and the end token.
LOOKAHEAD_SLACK = 24  # At or below this slack, tokens that may lengthen the suffix are checked individually.
ESCAPE_SLACK = 4  # Needed to start an escape or a multi-byte character.
KEY_SLACK = 4  # Needed to extend a key, which may then equal an earlier key and need further bytes.
MAX_CHECK_INTERVAL = 16  # Steps between suffix searches when the slack is large or negative.
MAX_LOOKAHEAD_TOKENS = 24  # A mask of at most this many tokens is checked in full.


class CompiledSchema(NamedTuple):
    parser: Any  # An llguidance matcher in its initial state.
    validator: Any
    vocabulary: GrammarVocabulary
    has_key_patterns: bool


@functools.lru_cache(maxsize=256)
def compile_schema(source: str, vocabulary: GrammarVocabulary, follows_free_text: bool) -> CompiledSchema:
    """Compile the JSON Schema text `source` to an llguidance parser and a validator.

    The document may be preceded by a space or, if `follows_free_text` (such as a reasoning block), by
    newlines. Raise ValueError if llguidance reports an error or a warning. The cache lets prompts share a parser.
    """
    separator = rf"/ |\n{{1,{MAX_SEPARATOR_NEWLINES}}}/" if follows_free_text else '" "'
    validator = create_validator(json.loads(source))
    # `close_objects` forbids undeclared keys. The validator applies the original schema, so the branches of a oneOf
    # must be disjoint without that restriction too. The pass with False only has llguidance check this.
    close_object_modes = (False, True) if '"oneOf"' in source else (True,)
    for close_objects in close_object_modes:
        schema = restrict_schema(validator, close_objects) | {"x-guidance": COMPILE_OPTIONS}
        grammar = f"start: {separator}? value\nvalue: %json {json.dumps(schema)}"
        parser = create_parser(grammar, vocabulary, "schema")
    return CompiledSchema(parser, validator, vocabulary, '"patternProperties"' in source)


class JsonMatcher(GrammarMatcher):
    """Tracks one generated sequence against a schema, and computes its next-token mask.

    Attributes:
        state: The open containers, string and number.
        next_check: The value of `remaining_tokens` at the next search for a suffix that closes the document.
        min_document_tokens: The token count of a short valid document; only computed if free text precedes it.
    """

    def __init__(self, schema: CompiledSchema, options: MatcherOptions) -> None:
        """Start an empty sequence, whose document and end token must fit in `options.max_new_tokens`."""
        super().__init__(schema.parser, schema.vocabulary, options)
        self.schema = schema
        self.state = ScanState()
        self.next_check = options.max_new_tokens
        document = self._find_suffix(ExclusionState()) if options.delimiters else None
        self.min_document_tokens = min(self.vocabulary.count_tokens_by_first_token(document or b"").values(), default=0)

    def _consume_text(self, tokens: list[int], data: bytes) -> None:
        super()._consume_text(tokens, data)
        self.state = scan_bytes(self.state, data)

    def _can_end(self) -> bool:
        return super()._can_end() and is_valid_document(self.schema.validator, self.text)

    def _is_satisfiable(self, exclusion: ExclusionState) -> bool:
        # The search for a whole document is conclusive only if it finds one without the exclusions.
        has_document = self._find_suffix(exclusion) is not None or self._find_suffix(ExclusionState()) is None
        return has_document and super()._is_satisfiable(exclusion)

    def _count_reserved_tokens(self) -> float:
        return super()._count_reserved_tokens() + self.min_document_tokens

    def _match_dead_end_candidates(self) -> np.ndarray:
        # A token that closes a string may also commit to a member whose key or value is excluded.
        return super()._match_dead_end_candidates() | self.vocabulary.match_tokens(b'".*[,:]')

    def _compute_grammar_mask(self, can_end: bool) -> np.ndarray:
        """Return the grammar's mask without duplicate keys, overlong numbers and tokens that exceed the budget."""
        mask = super()._compute_grammar_mask(can_end)
        self._mask_duplicate_keys(mask)
        self._mask_long_numbers(mask)
        # The budget check also runs on an empty mask, to which it adds the first token of a closing suffix.
        if self.remaining_tokens <= self.next_check or not (can_end or mask.any()):
            self._mask_over_budget(mask, can_end)
        return mask

    def _mask_duplicate_keys(self, mask: np.ndarray) -> None:
        """Clear the tokens in `mask` [vocab_size] that complete a duplicate object key, or make one unavoidable."""
        # Outside a key, a token needs two quotes to complete one.
        pattern = b'"' if self.state.expects_key else b'".*"'
        for token in np.flatnonzero(mask & self.vocabulary.match_tokens(pattern)).tolist():
            mask[token] = not scan_bytes(self.state, self.vocabulary.token_bytes[token]).has_duplicate_key
        if self.schema.has_key_patterns and any(self.state.containers[-1:]):
            # The innermost object already has keys, and `patternProperties` may match finitely many, so a comma or a
            # key prefix may lead only to duplicates. Such a token has no suffix that completes the document.
            if self.state.expects_key and np.count_nonzero(mask) <= MAX_LOOKAHEAD_TOKENS:
                pattern = b"."  # Few tokens are allowed, so a costly suffix search after each is affordable.
            else:
                # Only tokens with a comma that starts a member; inside a string, it must follow the closing quote.
                pattern = b"," if self.state.string is None else b'",'
            for token in np.flatnonzero(mask & self.vocabulary.match_tokens(pattern)).tolist():
                mask[token] = self._find_suffix_after(token) is not None

    def _mask_long_numbers(self, mask: np.ndarray) -> None:
        """Clear the tokens in `mask` [vocab_size] after which the open number fails `is_bounded_number`."""
        number = self.state.number  # The unfinished number; empty outside one.
        if len(number) > 8 or b"e" in number.lower():
            pattern = rb"^[\d.eE+-]"
        elif self.state.string is None:  # Outside a string, where digits form numbers.
            pattern = rb"\d{8}"  # A number of at most 8 characters needs 8 more digits to exceed 15.
        else:
            return
        for token in np.flatnonzero(mask & self.vocabulary.match_tokens(pattern)).tolist():
            data = self.vocabulary.token_bytes[token]
            mask[token] = is_bounded_number(scan_bytes(self.state, data).number)

    def _mask_over_budget(self, mask: np.ndarray, can_end: bool) -> None:
        """Clear the tokens in `mask` [vocab_size] after which the document cannot be closed within the token budget.

        Nothing is cleared if the slack is large, or if no closing suffix fits. If `mask` is empty and the text cannot
        end, the first token of a suffix is set.
        """
        suffix = self._find_suffix(self.exclusion)
        suffix_lengths = self.vocabulary.count_tokens_by_first_token(suffix or b"")
        slack = self._compute_slack(suffix, suffix_lengths)
        if 0 <= slack <= LOOKAHEAD_SLACK:
            self._mask_by_lookahead(mask, suffix_lengths, slack)
        else:
            self._postpone_check(slack - LOOKAHEAD_SLACK)
        if suffix_lengths and not (can_end or mask.any()):
            mask[min(suffix_lengths, key=suffix_lengths.__getitem__)] = True

    def _mask_by_lookahead(self, mask: np.ndarray, suffix_lengths: dict[int, float], slack: float) -> None:
        """Update `mask` [vocab_size] to allow only tokens after which the JSON can be completed within the budget.

        `suffix_lengths` maps each token that can start a closing suffix to that suffix's token count. A search is
        costly, so in a wide mask it runs only after the tokens that may lengthen the suffix.
        """
        needs_search = mask.copy()
        if np.count_nonzero(mask) > MAX_LOOKAHEAD_TOKENS:
            in_string = self.state.string is not None
            # Tokens that may start a member or value, which must then be completed too.
            lengthens_suffix = self.vocabulary.match_tokens(rb'".*[,:]' if in_string else rb'[,"\[{tfn.-]')
            needs_search &= lengthens_suffix | self._match_excluded_endings()
            # Any other token uses one token of slack, but an extended key may equal an earlier key and need more bytes.
            has_slack = slack >= (KEY_SLACK if self.state.expects_key else 1)
            mask &= needs_search | has_slack
            if slack < ESCAPE_SLACK:
                # An escape, a multi-byte character or an exponent may need several tokens to finish.
                mask &= ~self.vocabulary.match_tokens(rb"[\\\x80-\xff]" if in_string else rb"^[eE]")
            # The first tokens of the suffix need no slack, so restore them if they were cleared for lack of it. The
            # last loop checks their known counts.
            needs_search[list(suffix_lengths)] = False
            mask[list(suffix_lengths)] |= not has_slack
        for token in np.flatnonzero(needs_search).tolist():
            if token not in suffix_lengths:
                next_suffix = self._find_suffix_after(token)
                # This is the slack without counting `token`, so at least 1 is needed. It is -1 if no suffix is found.
                mask[token] = (
                    self._compute_slack(next_suffix, self.vocabulary.count_tokens_by_first_token(next_suffix or b""))
                    > 0
                )
        for token, count in suffix_lengths.items():
            mask[token] &= count < self.remaining_tokens

    def _compute_slack(self, suffix: bytes | None, suffix_lengths: dict[int, float]) -> float:
        """Return the number of tokens that would be left after `suffix` and an end token; -1 if `suffix` is None."""
        return -1 if suffix is None else self.remaining_tokens - 1 - min(suffix_lengths.values(), default=0)

    def _postpone_check(self, excess_slack: float) -> None:
        """Set `next_check` a quarter of `excess_slack` ahead, since one token may lengthen the suffix by several."""
        interval = min(excess_slack // 4, MAX_CHECK_INTERVAL) if excess_slack > 0 else MAX_CHECK_INTERVAL
        self.next_check = self.remaining_tokens - int(interval)

    def _find_suffix(self, exclusion: ExclusionState) -> bytes | None:
        """Return bytes that complete the JSON and that `exclusion` accepts, or None if a bounded search finds none."""
        return find_suffix(self.parser, self.state, exclusion, self.vocabulary)

    def _find_suffix_after(self, token: int) -> bytes | None:
        """Return bytes that complete the JSON after the allowed `token`, or None if a bounded search finds none."""
        self.parser.consume_token(token)
        state = scan_bytes(self.state, self.vocabulary.token_bytes[token])
        suffix = find_suffix(self.parser, state, self.exclusion.advance([token]), self.vocabulary)
        self.parser.rollback(1)
        return suffix
