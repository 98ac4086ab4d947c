"""Reasoning blocks that a prompt leaves open. A constraint applies to the text after the closing tag."""

import re
from collections.abc import Sequence

import numpy as np

from rage.constraints.automaton import DEAD_STATE, Alphabet, Automaton, merge_alphabets
from rage.constraints.regex import compile_regex

CLOSING_TAGS = {f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning", "seed:think")}
CLOSING_TAGS |= {"[THINK]": "[/THINK]", "<|START_THINKING|>": "<|END_THINKING|>"}
OPEN_BLOCK = re.compile(f"({'|'.join(map(re.escape, CLOSING_TAGS))})\\s*\\Z")
MAX_SEPARATOR_NEWLINES = 2  # Between the closing tag and the constrained text.
PROMPT_SUFFIX_TOKENS = 32  # Enough to spell any opening tag.


def find_closing_tag(prompt_tokens: Sequence[int], token_bytes: Sequence[bytes]) -> str:
    """Return the closing tag, such as "</think>", of a reasoning block opened at the end of the prompt, or "".

    `token_bytes` has the bytes of each token id. Only white space may follow the opening tag.
    """
    suffix = b"".join(token_bytes[token] for token in prompt_tokens[-PROMPT_SUFFIX_TOKENS:] if token < len(token_bytes))
    match = OPEN_BLOCK.search(suffix.decode(errors="replace"))
    return CLOSING_TAGS[match[1]] if match else ""


def build_substring_exclusion(substrings: Sequence[str]) -> Automaton:
    """Return a DFA that accepts each text without any of `substrings`."""
    containing = compile_regex(f"(?s).*(?:{'|'.join(map(re.escape, substrings))}).*")
    return containing._replace(accepting=~containing.accepting)


def prepend_reasoning(automaton: Automaton, closing_tag: str) -> Automaton:
    """Return a DFA that accepts any text up to the first `closing_tag`, optional newlines, then `automaton`'s texts.

    One state is prepended for each character of the tag, such as `</think>`, and for each optional newline: state `i`
    has matched `i` characters. The newline states also have the transitions of `automaton`'s start state.
    """
    prefix = closing_tag + "\n" * MAX_SEPARATOR_NEWLINES
    alphabet, (class_map, _) = merge_alphabets([automaton.alphabet, Alphabet.from_characters(prefix)])
    answer_rows = automaton.transitions[:, class_map]
    answer_rows = np.where(answer_rows == DEAD_STATE, DEAD_STATE, answer_rows + len(prefix))
    prefix_rows = []
    for state, character in enumerate(prefix):
        row = answer_rows[0].copy()
        if state < len(closing_tag):  # No tag repeats its first character, so a mismatch restarts the match.
            row[:] = 0
            row[alphabet.get_classes(ord(closing_tag[0]))] = 1
        row[alphabet.get_classes(ord(character))] = state + 1
        prefix_rows.append(row)
    prefix_accepting = [False] * len(closing_tag) + [automaton.accepting[0]] * MAX_SEPARATOR_NEWLINES
    return Automaton(alphabet, np.vstack([*prefix_rows, answer_rows]), np.append(prefix_accepting, automaton.accepting))
