"""A recursive-descent parser for the syntax of Python's `re`.

`re.compile` validates the pattern first, so the parser only has to recover its structure. Character sets are not
interpreted: they stay source text, for `re` to evaluate.
"""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

type RegexNode = Atom | Anchor | Group | Alternation | Repeat | Unsupported

# The first alternative that matches gives the token type, which is `match.lastgroup`.
TOKEN = re.compile(
    r"""
      (?P<ignored>        \(\?\# (?:\\.|[^\\)])* \) | \(\? [aimsux]+ \) )
    | (?P<backreference>  \(\?P= [^)]* \) | \\ (?![0-7]{3}) [1-9][0-9]? )
    | (?P<lookaround>     \(\? <? [=!] )
    | (?P<conditional>    \(\?\( [^)]* \) )
    | (?P<atomic_group>   \(\?> )
    | (?P<flag_group>     \(\? (?P<added_flags>[aimsux]*) -? (?P<removed_flags>[imsx]*) : )
    | (?P<capture_group>  \( (?:\?P< [^>]* >)? )
    | (?P<quantifier>     (?P<bounds> [*+?] | \{ (?!\}) [0-9]* ,? [0-9]* \} ) (?P<modifier>[?+]?) )
    | (?P<anchor>         [$^] | \\[AZzbB] )
    | (?P<character_set>  \. | \\[dDsSwW] | \[ \^? \]? (?:\\.|[^\\\]])* \] )
    | (?P<escape>         \\ (?: x.{2} | u.{4} | U.{8} | N\{[^}]*\} | [0-7]{1,3} | [afnrtv] ) )
    | (?P<literal>        \\? . )
    """,
    re.VERBOSE | re.DOTALL,
)
VERBOSE_PADDING = re.compile(r"(?:[ \t\n\r\v\f]|#(?:\\.|[^\\\n])*)*", re.DOTALL)  # What `(?x)` ignores.
FLAG_BITS = {"a": re.ASCII, "i": re.IGNORECASE, "s": re.DOTALL, "x": re.VERBOSE}  # `m` has no effect here.
QUANTIFIER_BOUNDS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
UNSUPPORTED_TOKENS = {
    "backreference": "a backreference",
    "lookaround": "a lookahead or lookbehind",
    "conditional": "a conditional group",
    "atomic_group": "an atomic group",
}
GROUP_TOKENS = frozenset({"lookaround", "conditional", "atomic_group", "flag_group", "capture_group"})


class Atom(NamedTuple):
    """A pattern that matches exactly one character."""

    source: str
    flags: int  # The `re` flags that are in effect for `source`.
    literal: str | None = None  # The character, if `source` names one and is not a set.


@dataclass(frozen=True)
class Anchor:
    """A zero-width assertion on the position, such as `^`, `$` or `\\b`."""

    source: str


@dataclass(frozen=True, eq=False)
class Group:
    """A capturing group, or a group with scoped flags. The flags are already applied to its atoms."""

    body: list[RegexNode]


@dataclass(frozen=True, eq=False)
class Alternation:
    branches: list[list[RegexNode]]


@dataclass(frozen=True, eq=False)
class Repeat:
    body: list[RegexNode]
    min_count: int
    max_count: int | None  # None means unbounded.


@dataclass(frozen=True, eq=False)
class Unsupported:
    """A construct that is not compiled to an automaton. `description` names it in the error message."""

    description: str


def parse_regex(pattern: str) -> list[RegexNode]:
    """Return the top-level sequence of syntax nodes of `pattern`. Raise `re.error` if it is invalid."""
    global_flags = re.compile(pattern).flags & sum(FLAG_BITS.values())
    return _Parser(pattern).parse_alternation(global_flags)


class _Parser:
    """Reads a valid pattern from left to right. Each method takes the `re` flags in effect at `position`."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.position = 0

    def parse_alternation(self, flags: int) -> list[RegexNode]:
        """Parse branches separated by `|`, up to `)` or the end of the pattern, under the `re` `flags`."""
        branches = [self._parse_sequence(flags)]
        while self.pattern.startswith("|", self.position):
            self.position += 1
            branches.append(self._parse_sequence(flags))
        return branches[0] if len(branches) == 1 else _simplify_alternation(branches)

    def _parse_sequence(self, flags: int) -> list[RegexNode]:
        """Parse one branch to syntax nodes under the `re` `flags`, up to `|`, `)` or the end of the pattern."""
        terms: list[list[RegexNode]] = []  # A quantifier applies to the last term, which may have several nodes.
        is_verbose = bool(flags & re.VERBOSE)
        while token := self._read_token(is_verbose):
            token_type = token.lastgroup
            if token_type == "quantifier":
                terms[-1] = [_create_repeat(token, terms[-1])]
            elif token_type in GROUP_TOKENS:
                body = self.parse_alternation(_apply_scoped_flags(token, flags))
                self.position += 1  # The closing parenthesis.
                terms.append(_create_group(token, body))
            elif token_type != "ignored":
                terms.append([_create_leaf(token_type, token[0], flags)])
        return [node for term in terms for node in term]

    def _read_token(self, is_verbose: bool) -> re.Match[str] | None:
        """Consume and return the next lexical token of the regex, or return None at `|`, `)` or the pattern's end.

        With `is_verbose`, the `re.VERBOSE` flag, preceding white space and comments are skipped.
        """
        if is_verbose and (padding := VERBOSE_PADDING.match(self.pattern, self.position)):
            self.position = padding.end()
        token = TOKEN.match(self.pattern, self.position)
        if token is None or token[0] in ("|", ")"):
            return None
        self.position = token.end()
        return token


def _apply_scoped_flags(group_token: re.Match[str], flags: int) -> int:
    """Return the `re` flags inside the group that `group_token` opens, such as `(?i-s:`, given those outside it."""
    for letter in group_token["added_flags"] or "":
        flags |= int(FLAG_BITS.get(letter, 0))
        if letter == "u":
            flags &= ~int(re.ASCII)
    for letter in group_token["removed_flags"] or "":
        flags &= ~int(FLAG_BITS.get(letter, 0))
    return flags


def _create_group(group_token: re.Match[str], body: list[RegexNode]) -> list[RegexNode]:
    """Return the syntax nodes of the group that `group_token` opens.

    Only a plain `(?:...)` is inlined, so that characters under different scoped flags are not merged into one set.
    """
    if group_token.lastgroup in UNSUPPORTED_TOKENS:
        return [Unsupported(UNSUPPORTED_TOKENS[group_token.lastgroup])]
    return body if group_token[0] == "(?:" else [Group(body)]


def _create_repeat(quantifier: re.Match[str], body: list[RegexNode]) -> RegexNode:
    """Apply a quantifier token to `body`. Lazy and greedy quantifiers accept the same texts under `re.fullmatch`."""
    if quantifier["modifier"] == "+":
        return Unsupported("a possessive quantifier")
    if quantifier["bounds"] in QUANTIFIER_BOUNDS:
        return Repeat(body, *QUANTIFIER_BOUNDS[quantifier["bounds"]])
    bounds = quantifier["bounds"].strip("{}").split(",")
    return Repeat(body, min_count=int(bounds[0] or 0), max_count=int(bounds[-1]) if bounds[-1] else None)


@functools.lru_cache(maxsize=1024)
def _create_leaf(token_type: str, source: str, flags: int) -> RegexNode:
    """Return the syntax node of the regex token `source`, which is neither a group nor a quantifier."""
    if token_type in UNSUPPORTED_TOKENS:
        return Unsupported(UNSUPPORTED_TOKENS[token_type])
    if token_type == "anchor":
        return Anchor(source)
    if token_type == "character_set":
        return Atom(source, flags)
    character = source.encode().decode("unicode_escape") if token_type == "escape" else source[-1]
    return Atom(re.escape(character), flags, character)


def _simplify_alternation(branches: list[list[RegexNode]]) -> list[RegexNode]:
    """Return regex syntax nodes that match any of `branches`, with two optimizations that keep the automaton small.

    A prefix common to all branches is factored out, and branches that are each one `Atom`, a subpattern that matches
    one character, are merged into one.
    """
    prefix = []
    for first_node, *other_nodes in zip(*branches, strict=False):
        if any(node != first_node for node in other_nodes):
            break
        prefix.append(first_node)
    suffixes = [branch[len(prefix) :] for branch in branches]
    atoms = [suffix[0] for suffix in suffixes if len(suffix) == 1 and isinstance(suffix[0], Atom)]
    # `re` turns such an alternation into a character set, which it scans quickly, unless an atom is negated.
    if len(atoms) == len(suffixes) and not any(atom.source.startswith((".", "[^")) for atom in atoms):
        return [*prefix, Atom("|".join(atom.source for atom in atoms), atoms[0].flags)]
    return [*prefix, Alternation(suffixes)]
