"""Deterministic finite automata (DFAs) over Unicode characters, and operations on them."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse.csgraph

# The state after a rejected input. As an index, it selects a sentinel that is appended to a per-state array.
DEAD_STATE = -1
MAX_STATES = 20_000
MIN_EDGE_COST = 1e-6  # A sparse graph would treat an edge of cost 0 as absent.

# A stop string's unmatched character classes, and whether the text before that stop string is accepted.
type PartialMatch = tuple[tuple[int, ...], bool]
type StopState = tuple[int, frozenset[PartialMatch]]


class ConstraintSizeError(ValueError):
    """Compiling the constraints would exceed `limit`, such as "20,000 states"."""

    def __init__(self, limit: str) -> None:
        """Build the message from `limit`, which describes the exceeded size limit and its unit."""
        super().__init__(f"the constraints need more than {limit}; use fewer words, or a simpler pattern")


class Alphabet(NamedTuple):
    """A partition of the code points into character classes, stored as sorted ranges."""

    range_starts: np.ndarray  # [num_ranges]: the first code point of each range, which ends where the next starts.
    range_classes: np.ndarray  # [num_ranges]

    @classmethod
    def from_characters(cls, characters: str) -> "Alphabet":
        """Return a partition of the code points in which each of `characters` is alone in its class."""
        boundaries = {ord(character) + offset for character in characters for offset in (0, 1)}
        range_starts = sorted(boundaries | {0})
        return cls(np.array(range_starts), np.arange(len(range_starts)))

    def get_classes(self, code_points: Any) -> np.ndarray:
        """Return the character class of a code point, or of each in an array, by binary search over the ranges."""
        return self.range_classes[np.searchsorted(self.range_starts, code_points, "right") - 1]


class Automaton(NamedTuple):
    """A DFA over the character classes of `alphabet`. The start state is 0."""

    alphabet: Alphabet
    transitions: np.ndarray  # [num_states, num_classes]: the next state, or DEAD_STATE.
    accepting: np.ndarray  # [num_states], boolean.


def merge_alphabets(alphabets: Sequence[Alphabet]) -> tuple[Alphabet, np.ndarray]:
    """Return the coarsest common refinement of `alphabets`, which partition the code points into character classes.

    The second result, [num_alphabets, num_classes], maps each merged class to its class in each input alphabet.
    """
    range_starts = np.unique(np.concatenate([[0], *(alphabet.range_starts for alphabet in alphabets)]))
    input_classes = [alphabet.get_classes(range_starts) for alphabet in alphabets]
    signatures = np.reshape(input_classes, (len(alphabets), len(range_starts))).T
    range_classes, unique_signatures = index_unique_rows(signatures)
    return Alphabet(range_starts, range_classes), unique_signatures.T


def index_unique_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `(indices, unique_rows)`, with `unique_rows[indices] == rows`, in order of first occurrence."""
    index_by_row: dict[bytes, int] = {}
    indices = np.array(
        [index_by_row.setdefault(row.tobytes(), len(index_by_row)) for row in np.ascontiguousarray(rows)]
    )
    return indices, rows[find_first_occurrences(indices)]


def find_first_occurrences(labels: np.ndarray) -> np.ndarray:
    """Return the first index of each distinct value in `labels`, ordered by value."""
    return np.unique(labels, return_index=True)[1]


def build_automaton(
    alphabet: Alphabet,
    start_state: Hashable,
    get_successors: Callable[[Any], Iterable[Any]],
    is_accepting: Callable[[Any], bool],
) -> Automaton:
    """Return the DFA of the states reachable from `start_state`, numbered in breadth-first order.

    A state is any hashable value. `get_successors(state)` yields the next state for each class of `alphabet`, or None
    where the input is rejected.
    """
    state_indices: dict[Any, int] = {None: DEAD_STATE, start_state: 0}
    states = [start_state]
    transitions = []
    for state in states:  # The list grows during the loop.
        successors = list(get_successors(state))
        for successor in dict.fromkeys(successors):
            if successor not in state_indices:
                state_indices[successor] = len(states)
                states.append(successor)
        transitions.append([state_indices[successor] for successor in successors])
        if len(states) > MAX_STATES:
            raise ConstraintSizeError(f"{MAX_STATES:,} states")
    return Automaton(alphabet, np.array(transitions, np.int32), np.array(list(map(is_accepting, states))))


def intersect_automata(automata: Sequence[Automaton]) -> Automaton:
    """Return the product automaton, which accepts the texts that all of `automata` accept."""
    alphabet, class_maps = merge_alphabets([automaton.alphabet for automaton in automata])
    tables = [
        automaton.transitions[:, class_map].tolist() for automaton, class_map in zip(automata, class_maps, strict=True)
    ]

    def get_successors(states: tuple[int, ...]) -> Iterable[tuple[int, ...] | None]:
        """Yield the next state of every DFA for each character class, or None if any DFA rejects the class."""
        rows = (table[state] for table, state in zip(tables, states, strict=True))
        return (None if DEAD_STATE in next_states else next_states for next_states in zip(*rows, strict=True))

    def is_accepting(states: tuple[int, ...]) -> bool:
        return all(automaton.accepting[state] for automaton, state in zip(automata, states, strict=True))

    return build_automaton(alphabet, (0,) * len(automata), get_successors, is_accepting)


def minimize_automaton(automaton: Automaton) -> Automaton:
    """Return the minimal equivalent DFA, by Moore's partition refinement.

    It takes one iteration per character of the longest suffix that is needed to distinguish two states.
    """
    alphabet, transitions, accepting = automaton
    # Edges into states that cannot reach acceptance are removed. DEAD_STATE, -1, indexes the appended entries.
    can_accept = np.isfinite(np.append(compute_distances(transitions, accepting), np.inf))
    transitions = np.where(can_accept[transitions], transitions, DEAD_STATE)
    blocks = accepting.astype(int)  # [num_states]: the block of the partition that contains each state.
    while True:
        successor_blocks = np.append(blocks, DEAD_STATE)[transitions]
        # Two states stay in one block only if their successors are in the same block for every character class.
        refined_blocks, signatures = index_unique_rows(np.column_stack([blocks, successor_blocks]))
        if np.array_equal(refined_blocks, blocks):
            return Automaton(alphabet, signatures[:, 1:], accepting[find_first_occurrences(blocks)])
        blocks = refined_blocks


def add_stop_strings(stop_strings: Sequence[str], automaton: Automaton) -> Automaton:
    """Return a DFA that accepts a text if `automaton` accepts the prefix before its first stop string.

    Each new state is a state of `automaton` and the set of partial matches of stop strings that end there. A partial
    match is a pair: the stop string's unmatched character classes, and whether the text before it is accepted.
    """
    stop_alphabet = Alphabet.from_characters("".join(stop_strings))
    alphabet, (class_map, _) = merge_alphabets([automaton.alphabet, stop_alphabet])
    num_classes = len(class_map)
    encoded_stops = [tuple(alphabet.get_classes(list(map(ord, stop))).tolist()) for stop in stop_strings]
    # Two absorbing states are appended: `stopped_state`, which follows an accepted stop, and DEAD_STATE.
    stopped_state = len(automaton.transitions)
    transitions = automaton.transitions[:, class_map].tolist()
    transitions += [[stopped_state] * num_classes, [DEAD_STATE] * num_classes]
    accepting = [*automaton.accepting.tolist(), True, False]
    accepted_stop: PartialMatch = ((), True)
    rejected_stop: PartialMatch = ((), False)

    def get_successor(stop_state: StopState, character_class: int) -> StopState | None:
        """Return the DFA state and partial stop string matches after one character, or None if it is rejected.

        A partial match is `(unmatched character classes, whether the text before the stop string is accepted)`.
        """
        state, partial_matches = stop_state
        new_matches = ((stop, accepting[state]) for stop in encoded_stops)
        next_matches = {
            (unmatched[1:], is_accepted)
            for unmatched, is_accepted in itertools.chain(partial_matches, new_matches)
            if unmatched[0] == character_class
        }
        if rejected_stop in next_matches:
            return None
        next_state = stopped_state if accepted_stop in next_matches else transitions[state][character_class]
        # A character that `automaton` rejects is still allowed inside a stop string that follows accepted text.
        if next_state == DEAD_STATE and not any(is_accepted for _, is_accepted in next_matches):
            return None
        return next_state, frozenset(next_matches - {accepted_stop})

    def get_successors(stop_state: StopState) -> Iterable[StopState | None]:
        return (get_successor(stop_state, character_class) for character_class in range(num_classes))

    return build_automaton(alphabet, (0, frozenset()), get_successors, lambda stop_state: accepting[stop_state[0]])


def compute_distances(
    transitions: np.ndarray, accepting: np.ndarray, class_probs: np.ndarray | None = None
) -> np.ndarray:
    """Return [num_states]: the shortest distance from each state to an accepting state, or inf if there is no path.

    `transitions` is [num_states, num_classes]. An edge has length 1 or, given `class_probs` [num_classes], the negative
    log of the total probability of the classes that take it.
    """
    num_states = len(transitions)
    if not accepting.any():
        return np.full(num_states, np.inf)
    sources, classes = np.nonzero(transitions != DEAD_STATE)
    weights = np.ones(len(sources)) if class_probs is None else class_probs[classes]
    # The constructor sums the weights of parallel edges.
    reverse_graph = scipy.sparse.csr_array((weights, (transitions[sources, classes], sources)), (num_states,) * 2)
    if class_probs is None:
        reverse_graph.data = np.ones_like(reverse_graph.data)
    else:
        reverse_graph.data = np.maximum(-np.log(reverse_graph.data), MIN_EDGE_COST)
    return scipy.sparse.csgraph.dijkstra(reverse_graph, indices=np.flatnonzero(accepting), min_only=True)
