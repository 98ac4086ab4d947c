"""Compilation of a regular expression to a deterministic finite automaton (DFA).

The syntax tree becomes a nondeterministic automaton (NFA) by Thompson's construction, and the NFA becomes a DFA by
subset construction. `re` determines which characters each atom matches, so a pattern has its `re.fullmatch` meaning.
"""

import functools
import re
import sys
from collections.abc import Iterable

import numpy as np

from rage.constraints.automaton import Alphabet, Automaton, ConstraintSizeError, build_automaton, merge_alphabets
from rage.constraints.regex_parser import Alternation, Anchor, Atom, Group, RegexNode, Repeat, Unsupported, parse_regex

MAX_NFA_STATES = 100_000
MAX_CLOSURE_VISITS = 3_000_000  # Bounds the running time of the subset construction.
ACCEPT_STATE = 0  # Of the NFA.
START_ANCHORS = ("^", r"\A")
END_ANCHORS = ("$", r"\Z", r"\z")


def compile_regex(pattern: str) -> Automaton:
    """Return the DFA of the texts that pass `re.fullmatch(pattern, text)`."""
    nfa = _Nfa(pattern)
    try:
        start_state = nfa.add_sequence(parse_regex(pattern), ACCEPT_STATE, is_at_start=True)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"the pattern {pattern[:60]!r} is not valid: {error}") from None
    # `atom_matches` is [num_atoms, num_character_classes].
    alphabet, atom_matches = merge_alphabets([_build_atom_alphabet(atom) for atom in nfa.atom_indices])
    classes_by_atom = [np.flatnonzero(is_match).tolist() for is_match in atom_matches]

    def get_successors(nfa_states: frozenset[int]) -> Iterable[frozenset[int] | None]:
        targets_by_class: list[list[int]] = [[] for _ in range(atom_matches.shape[1])]
        for state in nfa_states - {ACCEPT_STATE}:
            atom_index, next_state = nfa.atom_transitions[state]
            for character_class in classes_by_atom[atom_index]:
                targets_by_class[character_class].append(next_state)
        return (nfa.compute_closure(frozenset(targets)) if targets else None for targets in targets_by_class)

    start_closure = nfa.compute_closure(frozenset([start_state]))
    return build_automaton(alphabet, start_closure, get_successors, lambda nfa_states: ACCEPT_STATE in nfa_states)


class _Nfa:
    """The NFA of `pattern`, built from right to left.

    Each `add_*` method takes `next_state`, which follows the new fragment, and returns the fragment's entry state.
    """

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.atom_indices: dict[Atom, int] = {}  # An atom is a subpattern that matches one character.
        self.atom_transitions: dict[int, tuple[int, int]] = {}  # State -> (atom index, next state).
        self.epsilon_transitions: dict[int, list[int]] = {ACCEPT_STATE: []}
        self.closure_cache: dict[frozenset[int], frozenset[int]] = {}
        self.visit_count = 0  # The states visited by all closure computations, which is limited.

    def add_sequence(self, nodes: list[RegexNode], next_state: int, is_at_start: bool = False) -> int:
        """Add the concatenation of `nodes` before `next_state`, and return its entry state.

        `is_at_start` means that nothing precedes `nodes` in the pattern, so the first may be a start anchor.
        """
        for index, node in reversed(list(enumerate(nodes))):
            is_first = is_at_start and index == 0
            match node:
                case Atom():
                    next_state = self._add_atom(node, next_state)
                case Group(body):
                    next_state = self.add_sequence(body, next_state, is_first)
                case Alternation(branches):
                    entry_states = [self.add_sequence(branch, next_state, is_first) for branch in branches]
                    next_state = self._add_split(entry_states)
                case Repeat():
                    next_state = self._add_repeat(node, next_state)
                case Anchor(source):
                    anchors_start = source in START_ANCHORS and is_first
                    anchors_end = source in END_ANCHORS and next_state == ACCEPT_STATE
                    if not (anchors_start or anchors_end):  # These two always hold in a full match.
                        raise self._create_error(r"\b, \B, or ^ or $ away from the pattern's ends")
                case Unsupported(description):
                    raise self._create_error(description)
        return next_state

    def compute_closure(self, states: frozenset[int]) -> frozenset[int]:
        """Return the states in the epsilon closure of `states` that read a character or accept.

        Other states do not affect the DFA, and omitting them merges equivalent subsets. Raise ConstraintSizeError once
        all calls together have visited more than `MAX_CLOSURE_VISITS` states, which bounds the compile time.
        """
        if states not in self.closure_cache:
            visited = set(states)
            stack = list(states)
            while stack:
                new_states = set(self.epsilon_transitions.get(stack.pop(), ())) - visited
                stack += new_states
                visited |= new_states
            self.closure_cache[states] = frozenset(
                state for state in visited if state in self.atom_transitions or state == ACCEPT_STATE
            )
            self.visit_count += len(visited)
        self.visit_count += len(states)
        if self.visit_count > MAX_CLOSURE_VISITS:
            raise ConstraintSizeError(f"{MAX_CLOSURE_VISITS:,} steps to compile")
        return self.closure_cache[states]

    def _add_repeat(self, repeat: Repeat, next_state: int) -> int:
        """Add `repeat` before `next_state`, unrolled into its required copies, then optional copies or a loop."""
        exit_state = self._add_split([next_state])
        entry_state = exit_state
        if repeat.max_count is None:
            self.epsilon_transitions[exit_state].append(self.add_sequence(repeat.body, exit_state))
        else:
            for _ in range(repeat.max_count - repeat.min_count):
                entry_state = self._add_split([self.add_sequence(repeat.body, entry_state), exit_state])
        for _ in range(repeat.min_count):
            # The extra state makes copies of an empty body count toward `MAX_NFA_STATES`.
            entry_state = self._add_split([self.add_sequence(repeat.body, entry_state)])
        return entry_state

    def _add_atom(self, atom: Atom, next_state: int) -> int:
        """Add and return a state that moves to `next_state` on a character that `atom` matches."""
        state = self._allocate_state()
        atom_index = self.atom_indices.setdefault(atom, len(self.atom_indices))
        self.atom_transitions[state] = (atom_index, next_state)
        return state

    def _add_split(self, target_states: list[int]) -> int:
        """Add and return a state with an epsilon transition to each of `target_states`."""
        state = self._allocate_state()
        self.epsilon_transitions[state] = target_states
        return state

    def _allocate_state(self) -> int:
        """Return the next unused state index. The caller must add it to one of the two transition dicts."""
        state = len(self.atom_transitions) + len(self.epsilon_transitions)
        if state > MAX_NFA_STATES:
            raise ConstraintSizeError(f"{MAX_NFA_STATES:,} NFA states after their repeats are unrolled")
        return state

    def _create_error(self, construct: str) -> ValueError:
        return ValueError(f"the pattern {self.pattern[:60]!r} contains {construct}, which Regex does not support")


@functools.lru_cache(maxsize=1024)
def _build_atom_alphabet(atom: Atom) -> Alphabet:
    """Partition the code points into class 1, those that the one-character pattern `atom` matches, and class 0.

    Unless `atom` is a case-sensitive literal, `re` scans a string of all code points in order, so that match spans are
    code point ranges. The cache avoids repeating that scan.
    """
    if atom.literal is not None and not atom.flags & re.IGNORECASE:
        boundaries = [ord(atom.literal), ord(atom.literal) + 1]
    else:
        runs = re.finditer(f"(?:{atom.source})+", _build_code_point_string(), atom.flags)
        boundaries = [boundary for run in runs for boundary in run.span()]
    return Alphabet(np.array([0, *boundaries]), np.arange(len(boundaries) + 1) % 2)


@functools.cache
def _build_code_point_string() -> str:
    """Return the string that has code point `i` at index `i`, for all of Unicode."""
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
