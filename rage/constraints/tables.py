"""From an automaton over characters to one over bytes, and then to a table over tokens.

A token takes each state to another. Most tokens do so alike, so the table has a column for each class of tokens.
"""

import sys
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np

from rage.constraints.automaton import (
    DEAD,
    Alphabet,
    Automaton,
    ConstraintSizeError,
    compute_distances,
    index_unique_rows,
)

LeadingSpaceMode = Literal["as written", "space if any", "space"]  # Whether a first space comes before the text.

MAX_ENTRIES = 2**25
FRAGMENT = 0.02  # How much rarer than its id suggests a token is that starts inside a word.


class TokenByteTable(NamedTuple):
    """The tokens that may write text, longest first."""

    vocab_size: int
    tokens: np.ndarray
    columns: list[np.ndarray]  # For each place, the byte there of each token that is long enough.
    chances: np.ndarray  # A rough guess at each token's frequency: BPE numbers them from common to rare.

    @classmethod
    def from_token_bytes(cls, spellings: Sequence[bytes], silent: Collection[int], vocab_size: int) -> "TokenByteTable":
        usable = (token for token, own in enumerate(spellings[:vocab_size]) if own and token not in silent)
        tokens = np.array(sorted(usable, key=lambda token: -len(spellings[token])), int)
        spelt = [spellings[token] for token in tokens]
        sizes, data = np.array(list(map(len, spelt))), np.frombuffer(b"".join(spelt), np.uint8)
        starts = sizes.cumsum() - sizes
        chances = np.where([own[:1].isalpha() for own in spelt], FRAGMENT, 1) / (tokens + 100)
        columns = [data[starts[sizes > place] + place] for place in range(sizes[0])]
        return cls(vocab_size, tokens, columns, chances / chances.sum())


class TokenTable(NamedTuple):
    """It starts in state 0."""

    classes: np.ndarray  # [vocab]
    table: np.ndarray  # [states, classes]: the next state, or DEAD.
    needs: np.ndarray  # For each state, the fewest tokens to acceptance,
    costs: np.ndarray  # and their least surprisal by the lexicon's chances, if that is to guide the text.
    forced: np.ndarray  # For each state with only one byte to go on by, the token that gets furthest; else -1.

    @classmethod
    def from_automaton(
        cls, automaton: Automaton, lexicon: TokenByteTable, opening: LeadingSpaceMode, guides: bool
    ) -> "TokenTable":
        by_byte, accepting = _opened(*_over_bytes(automaton), opening)
        classes, table = _over_tokens(by_byte, lexicon)
        chances = np.bincount(classes[lexicon.tokens], lexicon.chances, table.shape[1])
        needs = compute_distances(table, accepting)
        costs = compute_distances(table, accepting, chances) if guides else np.zeros_like(needs)
        no_choice, forced = (_ways_on(by_byte, accepting) == 1) & ~accepting, np.full(len(table), -1)
        commonest = np.unique(classes, return_index=True)[1]
        forced[no_choice] = commonest[np.append(needs, np.inf)[table[no_choice]].argmin(1)]
        return cls(classes, table, needs, costs, forced)


def _over_bytes(automaton: Automaton) -> tuple[np.ndarray, np.ndarray]:
    """[states, 256], and which states accept. States that treat wide characters alike share those inside them."""
    decoder, states = _utf_8_decoder(automaton.alphabet), len(automaton.table)
    inner, wide = len(decoder) - 1, np.unique(decoder[1:][decoder[1:] >= 0])
    groups, _ = index_unique_rows(automaton.table[:, wide])
    if (states + inner * (groups.max() + 1)) * 256 > MAX_ENTRIES:
        raise ConstraintSizeError(f"{MAX_ENTRIES // 256:,} states over bytes")
    # What each entry of the decoder stands for, from each state: negative ones index from the end.
    insides = states + inner * groups[:, None] + np.arange(inner)[::-1]
    meanings = np.column_stack([automaton.table, insides, np.full(states, DEAD)]).astype(np.int32)
    members = meanings[np.unique(groups, return_index=True)[1]]
    table = np.vstack([meanings[:, decoder[0]], members[:, decoder[1:]].reshape(-1, 256)])
    return table, np.pad(automaton.accepting, (0, len(table) - states))


def _ways_on(by_byte: np.ndarray, accepting: np.ndarray) -> np.ndarray:
    """How many bytes may follow each state. One that starts a wide character may prove dead three bytes later."""
    ways = (by_byte != DEAD).sum(1)
    for _ in range(3):
        ways = np.append((ways > 0) | accepting, False)[by_byte].sum(1)
    return ways


def _utf_8_decoder(alphabet: Alphabet) -> np.ndarray:
    """[nodes, 256], from node 0: a character's class; DEAD; or -1 - n, if node n reads the character's next byte."""
    sizes = np.diff(np.append(alphabet.starts, sys.maxunicode + 1))
    classes = np.pad(alphabet.classes.astype(np.int32).repeat(sizes), (0, 2**21 - sizes.sum()), constant_values=DEAD)
    classes[0xD800:0xE000] = DEAD
    first, nodes = np.full(256, DEAD), {np.full(64, DEAD, np.int32).tobytes(): DEAD}
    first[:128] = classes[:128]
    for more, lead, least, end in ((1, 0xC0, 0x80, 0x800), (2, 0xE0, 0x800, 0x10000), (3, 0xF0, 0x10000, 0x140000)):
        entries = classes[:end].copy()
        entries[:least] = DEAD  # A shorter form exists.
        for _ in range(more):
            blocks = entries.reshape(-1, 64)
            entries = np.array([nodes.setdefault(block.tobytes(), -1 - len(nodes)) for block in blocks], np.int32)
        first[lead : lead + len(entries)] = entries
    later = np.frombuffer(b"".join(nodes), np.int32).reshape(-1, 64)[1:]
    return np.vstack([first, np.pad(later, ((0, 0), (128, 64)), constant_values=DEAD)])


def _opened(table: np.ndarray, accepting: np.ndarray, opening: LeadingSpaceMode) -> tuple[np.ndarray, np.ndarray]:
    """With a new first state, which skips the space."""
    if opening == "as written":
        return table, accepting
    table = np.where(table == DEAD, DEAD, table + 1)
    first = np.full_like(table[0], DEAD) if opening == "space" else table[0].copy()
    first[ord(" ")] = 1
    return np.vstack([first, table]), np.append(accepting[0] and opening != "space", accepting)


def _over_tokens(by_byte: np.ndarray, lexicon: TokenByteTable) -> tuple[np.ndarray, np.ndarray]:
    """Each token's class, and [states, classes]. All tokens are read a byte at a time, a class at a time."""
    byte_classes, moves = index_unique_rows(np.vstack([by_byte, np.full_like(by_byte[:1], DEAD)]).T)
    # An effect says where each state leads. The first leads nowhere, and the second is that of no bytes.
    effects = [np.full(len(by_byte), DEAD, moves.dtype), np.arange(len(by_byte), dtype=moves.dtype)]
    numbers, known = {effect.tobytes(): n for n, effect in enumerate(effects)}, dict[int, int]()
    reached = np.ones(len(lexicon.tokens), int)
    for column in lexicon.columns:
        pairs, places = np.unique(reached[: len(column)] * 256 + byte_classes[column], return_inverse=True)
        for pair in pairs.tolist():
            if pair not in known:
                effect = moves[pair % 256].take(effects[pair // 256])
                known[pair] = numbers.setdefault(effect.tobytes(), len(effects))
                if known[pair] == len(effects):
                    effects.append(effect)
                if len(effects) * len(effect) > MAX_ENTRIES:
                    raise ConstraintSizeError(f"{MAX_ENTRIES:,} entries in their table of states and tokens")
        reached[: len(column)] = np.array([known[pair] for pair in pairs.tolist()])[places]
    every = np.zeros(lexicon.vocab_size, int)
    every[lexicon.tokens] = reached
    used, classes = np.unique(every, return_inverse=True)
    return classes, np.stack([effects[number] for number in used], 1)
