"""Lookahead over constraints and `Ban` filters: whether a word can be generated from the current position."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int

from rage.constraints.mask import UNREACHABLE, ConstraintFilter
from rage.core.pytree import Node, find_nodes, map_nodes, static
from rage.core.types import History
from rage.sampling.penalties import Ban

Words = Int[Array, "batch num_words word_length"]  # Token ids, right-padded with -1.


class WordStatus(NamedTuple):
    blocked: Bool[Array, "batch num_words"]  # The word cannot be generated from the current position.
    excluded: Bool[Array, "batch num_words"]  # A subset: it is banned, or allowed only with an arbitrary suffix.


class WordChecker(Node):
    """Checks words against `constraints`, which `bind_constraints` sets at each decode step."""

    separator_ids: tuple[int, ...] = static(default=())  # Single-character tokens that end a word.
    letter_ids: tuple[int, ...] = static(default=())  # Single-character tokens that extend a word.
    constraints: tuple[ConstraintFilter | Ban, ...] = ()

    def check_words(self, words: Words, history: History, vocab_size: int) -> WordStatus:
        """Return which of `words` the constraints forbid as the tokens that follow `history`."""
        blocked = excluded = jnp.zeros(words.shape[:2], bool)
        for constraint in self.constraints:
            if isinstance(constraint, Ban):
                excluded |= _match_ban(constraint, words, history, vocab_size)
            else:
                status = self._check_automaton(constraint, words)
                blocked |= status.blocked
                excluded |= status.excluded
        return WordStatus(blocked | excluded, excluded)

    def _check_automaton(self, constraint: ConstraintFilter, words: Words) -> WordStatus:
        """Run the DFA `constraint` from its current state over `words`, and return two masks [batch, num_words].

        `words` [batch, num_words, word_length] are token ids, right-padded with -1.

        - `blocked`: acceptance is unreachable after the word.
        - `excluded`: the word is allowed only inside a longer word. Neither the end of the text nor a one-character
          token that ends a word (`self.separator_ids`) may follow it, but every one-letter token (`self.letter_ids`)
          may.
        """
        states = constraint.advance_words(words)
        distances, _ = constraint.get_distances_and_costs(states)  # Minimum token counts, and unused surprisals.
        blocked = distances >= UNREACHABLE
        if not self.separator_ids or not self.letter_ids:
            return WordStatus(blocked, jnp.zeros(states.shape, bool))
        # `_check_next_tokens` gives [num_tokens, batch, num_words]: whether the DFA can still accept after each token.
        # A word that only specific letters may follow is a prefix of a required text, and is not excluded.
        can_end = (distances == 0) | _check_next_tokens(constraint, states, self.separator_ids).any(0)
        return WordStatus(blocked, ~can_end & _check_next_tokens(constraint, states, self.letter_ids).all(0))


def _check_next_tokens(
    constraint: ConstraintFilter, states: Int[Array, "batch num_words"], token_ids: tuple[int, ...]
) -> Bool[Array, "num_tokens batch num_words"]:
    """Return whether an accepting state remains reachable from each of `states` after each of `token_ids`."""

    def is_allowed(token: Array) -> Array:
        next_states = constraint.advance_states(states, jnp.full_like(states, token))
        distances, _ = constraint.get_distances_and_costs(next_states)  # Minimum token counts to acceptance.
        return distances < UNREACHABLE

    return lax.map(is_allowed, jnp.array(token_ids, jnp.int32))


def bind_constraints[T](strategy: T, task_constraint: Any) -> T:
    """Return the decoding `strategy`, a pytree, with `constraints` set on each of its `WordChecker` nodes.

    They are the `ConstraintFilter` and `Ban` logits processors in `strategy` and in `task_constraint`, the request's
    own constraint. Call it at each decode step, since the filters carry their current DFA states.
    """
    constraint_types: Any = ConstraintFilter | Ban
    constraints = tuple(find_nodes((task_constraint, strategy), constraint_types))
    if not constraints:
        return strategy
    return map_nodes(lambda checker: checker.replace(constraints=constraints), strategy, WordChecker)


def _match_ban(ban: Ban, words: Words, history: History, vocab_size: int) -> Bool[Array, "batch num_words"]:
    """Return whether each word has a banned token, or completes a banned phrase that may begin in `history`.

    `words` are token ids, right-padded with -1. `ban` lists single `tokens` and multi-token `phrases`.
    """
    is_banned = np.isin(np.arange(vocab_size), ban.tokens)
    matches = (words >= 0) & jnp.asarray(is_banned)[words]
    for length in sorted({len(phrase) for phrase in ban.phrases}):
        phrases = np.array([phrase for phrase in ban.phrases if len(phrase) == length], np.int32)
        # `history.last` is newest first, hence the reversal. One window of `length` tokens ends at each word token.
        context = jnp.broadcast_to(history.last(length - 1)[:, None, ::-1], (*words.shape[:2], length - 1))
        window_indices = np.arange(words.shape[-1])[:, None] + np.arange(length)
        windows = jnp.concatenate([context, words], -1)[..., window_indices]
        matches |= (windows[..., None, :] == phrases[None, None, None]).all(-1).any(-1)
    return matches.any(-1)
