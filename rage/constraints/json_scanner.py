"""An incremental JSON scanner, for the rules that a grammar cannot express: unique keys and bounded numbers."""

import math
import re
from decimal import Decimal
from typing import NamedTuple

MAX_INTEGER_DIGITS = 20  # Any int64 or uint64.
MAX_MANTISSA_DIGITS = 24  # The shortest representation of a float64 has up to 17, after up to 4 zeros.
MAX_EXPONENT_DIGITS = 3
EXACT_DIGITS = 15  # Distinct decimals with this many digits are distinct as float64.
NUMBER = re.compile(rb"-?(\d*)\.?(\d*)(?:[eE][+-]?(\d*))?")
QUOTE, BACKSLASH = b'"\\'


class ScanState(NamedTuple):
    """The state after a prefix that the grammar has accepted. The grammar gives each key a single spelling."""

    containers: tuple[frozenset[bytes] | None, ...] = ()  # The keys of each open object; None for an array.
    expects_key: bool = False  # From "{" or "," to the end of the key.
    string: bytes | None = None  # The content of the open string.
    is_escaped: bool = False
    number: bytes = b""  # The open number.
    has_duplicate_key: bool = False


def scan_bytes(state: ScanState, data: bytes) -> ScanState:
    """Return the scanner state after `data`, the next bytes of a syntactically valid JSON prefix."""
    containers, expects_key, string, is_escaped, number, has_duplicate_key = state
    for byte in data:
        if string is None:
            continues_number = byte in b"-0123456789" or (number != b"" and byte in b".eE+")
            number = number + bytes([byte]) if continues_number else b""
            if byte == QUOTE:
                string = b""
            elif byte in b"{[":
                containers = (*containers, frozenset() if byte in b"{" else None)
            elif byte in b"}]":
                containers = containers[:-1]
                expects_key = False
            if byte in b"{,":
                expects_key = bool(containers) and containers[-1] is not None
        elif byte == QUOTE and not is_escaped:
            if expects_key:
                keys = containers[-1] or frozenset()
                has_duplicate_key |= string in keys
                containers = (*containers[:-1], keys | {string})
            string = None
            expects_key = False
        else:
            string += bytes([byte])
            is_escaped = byte == BACKSLASH and not is_escaped
    return ScanState(containers, expects_key, string, is_escaped, number, has_duplicate_key)


def is_bounded_number(prefix: bytes) -> bool:
    """Return whether `prefix`, a possibly incomplete JSON number, has bounded length and is safe as a float64.

    A number is unsafe if it overflows, or if parsing rounds it to a decimal of at most `EXACT_DIGITS` significant
    digits, which could equal an exclusive bound of the schema.
    """
    if not (match := NUMBER.fullmatch(prefix)):
        return False
    integer, fraction, exponent = match.groups(b"")
    digit_count = len(integer) + len(fraction)
    if len(integer) > MAX_INTEGER_DIGITS or digit_count > MAX_MANTISSA_DIGITS or len(exponent) > MAX_EXPONENT_DIGITS:
        return False
    # Integers are parsed exactly, and an incomplete number is checked after its next digit.
    if not digit_count or not (exponent or (fraction and prefix[-1:].isdigit())):
        return True
    # 0.99999999999999999 satisfies an exclusive maximum of 1 as text, but not once it is parsed.
    value = float(prefix)
    if not math.isfinite(value):
        return False
    rounded = f"{value:.{EXACT_DIGITS}g}"
    # Safe if the parsed value is no such short decimal, or if parsing preserved the written value.
    return float(rounded) != value or Decimal(prefix.decode()) in (Decimal(rounded), Decimal(repr(value)))
