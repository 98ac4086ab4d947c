"""Search for a short suffix that completes a JSON prefix."""

import string
from collections.abc import Iterator
from typing import Any

from rage.constraints.exclusion import ExclusionState
from rage.constraints.json_scanner import ScanState, scan_bytes
from rage.constraints.vocabulary import GrammarVocabulary

MAX_SEARCH_STEPS = 1024
# Candidate bytes in order of preference: those that close a value come first.
VALUE_BYTES = b'}],:0"ntf123456789[{- alsrue'
NUMBER_BYTES = b"}],1.234567890-+e"
PRINTABLE_BYTES = (string.digits + string.ascii_letters + string.punctuation + " ").encode()
STRING_BYTES = bytes(dict.fromkeys(b"@Z:.-/" + PRINTABLE_BYTES + bytes(range(128, 245)))).translate(None, b'"\\')


def find_suffix(
    parser: Any, state: ScanState, exclusion: ExclusionState, vocabulary: GrammarVocabulary
) -> bytes | None:
    """Return bytes that complete the JSON document, or None if a bounded depth-first search finds none.

    `parser` is the llguidance matcher, which is restored afterward. `state` and `exclusion` are at the same position,
    and prune duplicate keys and excluded text. The parser gets one token per byte, so rollback counts are byte counts.
    """
    path: list[bytes] = []
    stack = [(state, exclusion, _iterate_candidates(parser, state, vocabulary))]
    is_complete = False
    for _ in range(MAX_SEARCH_STEPS):
        state, exclusion, candidates = stack[-1]
        is_complete = parser.is_accepting() and exclusion.is_accepting
        if is_complete or parser.is_error():
            break
        data = next(candidates, None)
        if data is None:
            if not path:
                break
            stack.pop()
            parser.rollback(len(path.pop()))
            continue
        tokens = vocabulary.encode_bytes(data) or []
        state = scan_bytes(state, data)
        exclusion = exclusion.advance(tokens)
        if not (state.has_duplicate_key or exclusion.is_dead):
            parser.consume_tokens(tokens)
            path.append(data)
            stack.append((state, exclusion, _iterate_candidates(parser, state, vocabulary)))
    suffix = b"".join(path)
    parser.rollback(len(suffix))
    return suffix if is_complete else None


def _iterate_candidates(parser: Any, state: ScanState, vocabulary: GrammarVocabulary) -> Iterator[bytes]:
    """Yield the continuations that the llguidance matcher `parser` allows: its forced bytes, or else single bytes."""
    forced_bytes = parser.compute_ff_bytes()
    if forced_bytes and vocabulary.encode_bytes(forced_bytes):
        yield forced_bytes
        return
    for byte in _order_bytes(state):
        data = bytes([byte])
        token = vocabulary.token_ids.get(data)
        if token is not None and parser.validate_tokens([token]):
            yield data


def _order_bytes(state: ScanState) -> Iterator[int]:
    """Yield the bytes to try in a search for a short completion of a JSON prefix, those that end a value first."""
    if state.string is None:
        yield from NUMBER_BYTES if state.number else VALUE_BYTES
    else:
        yield ord('"')
        # Least used bytes first, so that a depth-first search does not repeat one forever under a pattern like `a+b`.
        yield from STRING_BYTES.translate(None, state.string)
        yield from sorted(set(state.string).intersection(STRING_BYTES), key=state.string.count)
        yield ord("\\")
