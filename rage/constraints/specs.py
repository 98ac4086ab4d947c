"""The public constraint classes. Each holds one value for all prompts, or one value per prompt."""

import copy
import json
import re
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Self

from rage.constraints.automaton import Automaton, minimize_automaton
from rage.constraints.regex import compile_regex

# Digits, the underscore, and Latin, Greek and Cyrillic letters. Any other character is a word boundary, so a word in
# another script matches anywhere.
WORD_CHARACTERS = "0-9A-Za-z_\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u02bf\u0300-\u033f\u0386\u0388-\u04ff\u1e00-\u1fbf"
WORD_CHARACTER = re.compile(f"[{WORD_CHARACTERS}]")


class Constraint:
    """Base class of the constraints on generated text.

    Attributes:
        values: The normalized value of each prompt, or a single value for all prompts.
        uses_lookahead: Whether the constraint also biases the logits toward acceptance, in addition to masking them.
    """

    uses_lookahead: ClassVar[bool] = False
    values: tuple[Hashable, ...]

    def __init__(self, value: Any) -> None:
        """Validate `value`, which is one value for all prompts or a list with one per prompt, and store a tuple."""
        values = value if self._is_per_prompt(value) else [value]
        self.values = tuple(map(self._normalize_value, values))

    def __repr__(self) -> str:
        """Return the class name and `values`.

        This is a stored format: a parameter sweep writes it to its manifest, and compares it on resuming. The class
        names and the results of `_normalize_value` must therefore stay the same byte for byte.
        """
        return f"{type(self).__name__}{self.values!r}"

    def select_prompts(self, indices: Sequence[int]) -> Self:
        """Return a copy of this constraint for the prompts at `indices`.

        `self.values` has one pattern, schema or word list per prompt, or a single one for all, which is kept as it is.
        """
        selected = copy.copy(self)
        if len(self.values) != 1:
            selected.values = tuple(self.values[index] for index in indices)
        return selected

    @staticmethod
    def build_automata(value: Any, starts_in_word: bool) -> list[Automaton]:
        """Return the automata that must all accept the text.

        Args:
            value: One prompt's normalized constraint value, such as its pattern or word list.
            starts_in_word: Whether the prompt ends in a letter, so that the text does not start at a word boundary.
        """
        raise NotImplementedError

    def _is_per_prompt(self, value: Any) -> bool:
        """Return whether the constructor's argument lists one value per prompt: by default, as a list of lists."""
        return isinstance(value, list) and bool(value) and all(isinstance(item, list) for item in value)

    def _normalize_value(self, value: Any) -> Hashable:
        """Return one prompt's constructor argument, a string or a collection of them, as a sorted, deduplicated tuple.

        Any other type raises ValueError, whose message names the constraint's class.
        """
        return _normalize_strings(value, type(self).__name__)


class Including(Constraint):
    """Lexical constraint: the text contains each word or phrase, case-sensitively and at word boundaries.

    Args:
        value: A word or a list of words, in which a tuple gives alternatives: `["dog", ("ran", "runs")]`. A list of
            lists gives one list per prompt.
    """

    uses_lookahead = True

    @staticmethod
    def build_automata(value: Any, starts_in_word: bool) -> list[Automaton]:
        """Return DFAs that must all accept the text: one per tuple of alternative words in `value`.

        Each accepts the texts that contain any of its alternatives as a whole word. `starts_in_word` means that the
        prompt ends in a letter, so a match at the very start of the text would extend the prompt's last word, and does
        not count.
        """
        # The regex is what is matched. The word's first and last characters determine which ends need a word boundary.
        word_patterns = ([(word, re.escape(word)) for word in alternatives] for alternatives in value)
        return [minimize_automaton(_build_word_search(patterns, starts_in_word)) for patterns in word_patterns]

    def _normalize_value(self, value: Any) -> Hashable:
        """Return one prompt's required words as a sorted tuple of tuples, each with the alternatives for one word.

        `value` is one requirement, or a list or set of them. A requirement is a string or a tuple of alternative
        strings.
        """
        items = value if isinstance(value, list | set) else [value]
        # Each becomes a sorted tuple of unique strings. "Including" is the name in the error for any other type.
        requirements = [_normalize_strings(item, "Including") for item in items]
        if any(not alternatives or "" in alternatives for alternatives in requirements):
            raise ValueError(f"Including has an empty word in {value!r:.60}; expected non-empty strings")
        return tuple(sorted(requirements))


class Excluding(Constraint):
    """Negative lexical constraint: the text contains none of the words or phrases at word boundaries.

    Matching ignores case, and allows any white space between the words of a phrase.

    Args:
        value: A phrase or a list of phrases. A list of lists gives one list per prompt.
    """

    @staticmethod
    def build_automata(value: Any, starts_in_word: bool) -> list[Automaton]:
        """Return a DFA of the texts that have none of `value`, a tuple of phrases, at word boundaries, ignoring case.

        The list is empty if `value` is. The start of the text always counts as a word boundary, even if the prompt ends
        in a letter, so `starts_in_word` is ignored.
        """
        if not value:
            return []
        patterns = [(phrase, r"\s+".join(f"(?i:{re.escape(word)})" for word in phrase.split())) for phrase in value]
        # Accepts the texts in which any regex matches; the complement is returned. Each phrase's first and last
        # characters determine which ends of its match need a word boundary.
        search = _build_word_search(patterns, starts_in_word=False)
        return [minimize_automaton(search._replace(accepting=~search.accepting))]

    def _normalize_value(self, value: Any) -> Hashable:
        """Return one prompt's phrase or phrases as a tuple, with white space collapsed. Blank phrases are invalid."""
        phrases = tuple(" ".join(phrase.split()) for phrase in _normalize_strings(value, "Excluding"))
        if "" in phrases:
            raise ValueError(f"Excluding has an empty phrase in {value!r:.60}; expected non-blank strings")
        return phrases


class Regex(Constraint):
    """Regular expression constraint: the text passes Python's `re.fullmatch`.

    Args:
        value: A pattern string, or a list with one pattern per prompt.
    """

    @staticmethod
    def build_automata(value: Any, starts_in_word: bool) -> list[Automaton]:
        """Return the DFA of the texts that fully match the pattern `value`. `starts_in_word` is unused."""
        return [compile_regex(value)]

    def _is_per_prompt(self, value: Any) -> bool:
        """Return whether `value`, the constructor's argument, is a non-empty list, which has one pattern per prompt.

        Anything else is treated as a single pattern for all prompts, so an empty list fails validation later.
        """
        return isinstance(value, list) and bool(value)

    def _normalize_value(self, value: Any) -> Hashable:
        if not isinstance(value, str):
            raise ValueError(f"Regex takes a pattern as a string, not {value!r:.60}")
        return value


class OneOf(Constraint):
    """Choice constraint: the text is exactly one of the strings.

    Args:
        value: A list of strings. A list of lists gives one list per prompt.
    """

    @staticmethod
    def build_automata(value: Any, starts_in_word: bool) -> list[Automaton]:
        """Return the DFA that accepts exactly the strings in `value`. `starts_in_word` is unused."""
        if not value:
            raise ValueError("OneOf has no strings; expected at least one")
        return [compile_regex("|".join(map(re.escape, value)))]


class GrammarConstraint(Constraint):
    """Base class of the constraints that llguidance enforces on the host.

    Attributes:
        after: The delimiter that ends the free text before the constrained text, or "" if there is no free text.
    """

    def __init__(self, value: Any, after: str = "") -> None:
        super().__init__(value)
        if not isinstance(after, str):
            raise ValueError(f"after is {after!r:.60}; expected a string, the delimiter that ends the free text")
        self.after = after

    def __repr__(self) -> str:
        """Return the stored format of `Constraint`, followed by `after` if it is set."""
        return super().__repr__() + (f" after {self.after!r}" if self.after else "")

    def _is_per_prompt(self, value: Any) -> bool:
        return isinstance(value, list) and bool(value)


class Grammar(GrammarConstraint):
    """Context-free grammar constraint: the text derives from `start`, unless `max_new_tokens` is reached first.

    Args:
        value: A grammar in llguidance's dialect of Lark. A list gives one grammar per prompt.
        after: A delimiter, such as "<tool_call>". If given, the text is free up to it, and the grammar applies after.
    """

    def _normalize_value(self, value: Any) -> Hashable:
        """Return the grammar without a byte order mark, and with LF line endings."""
        if not isinstance(value, str):
            raise ValueError(f"Grammar takes a Lark grammar as a string, not {value!r:.60}")
        return value.removeprefix("\ufeff").replace("\r\n", "\n")


class Json(GrammarConstraint):
    """Structured output: the text is JSON that is valid under a schema, unless `max_new_tokens` is reached first.

    Args:
        value: A JSON Schema as a dict or a string, or a pydantic model class. A list gives one schema per prompt.
        after: A delimiter, such as "<tool_call>". If given, the text is free up to it, and the schema applies after.
    """

    def _normalize_value(self, value: Any) -> Hashable:
        """Return one prompt's schema, given as a dict, JSON text or a pydantic model class, as hashable JSON text."""
        if isinstance(value, type) and hasattr(value, "model_json_schema"):
            value = value.model_json_schema()
        try:
            schema = json.loads(value if isinstance(value, str) else json.dumps(value))
        except (TypeError, ValueError) as error:
            raise ValueError(f"the schema is not valid JSON: {error}") from None
        if not isinstance(schema, dict):
            raise ValueError(f"a schema is a JSON object, not {value!r:.60}")
        return json.dumps(schema)


def _normalize_strings(value: Any, constraint_name: str) -> tuple[str, ...]:
    """Return a string or a collection of strings as a sorted tuple without duplicates."""
    strings = list(value) if isinstance(value, list | tuple | set) else [value]
    if not all(isinstance(string, str) for string in strings):
        raise ValueError(f"{constraint_name} takes strings, not {value!r:.60}")
    return tuple(sorted(set(strings)))


def _build_word_search(word_patterns: Sequence[tuple[str, str]], starts_in_word: bool) -> Automaton:
    """Return the DFA of the texts that contain a match of any `(word, regex)` pair's regex at word boundaries.

    A boundary is required only at an end of `word` that is a word character. The start of the text is a boundary unless
    `starts_in_word`, which means that the prompt ends in a word character. Words with equal boundaries share a branch.
    """
    left_boundary = f"(?:.*[^{WORD_CHARACTERS}])" if starts_in_word else f"(?:.*[^{WORD_CHARACTERS}])?"
    right_boundary = f"(?:[^{WORD_CHARACTERS}].*)?"
    patterns_by_context: dict[tuple[str, str], list[str]] = {}
    for word, pattern in word_patterns:
        prefix = left_boundary if WORD_CHARACTER.match(word) else ".*"
        suffix = right_boundary if WORD_CHARACTER.match(word[-1]) else ".*"
        patterns_by_context.setdefault((prefix, suffix), []).append(pattern)
    branches = [
        f"{prefix}(?:{'|'.join(patterns)}){suffix}" for (prefix, suffix), patterns in patterns_by_context.items()
    ]
    return compile_regex("(?s)" + "|".join(branches))
