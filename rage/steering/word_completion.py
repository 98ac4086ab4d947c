"""Completion of multi-token goal words, and their interaction with constraints and bans.

The default rule rewards only the first token of such a word, and then forces its remaining tokens.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from rage.backend.cpu_kernels import take_columns
from rage.constraints.word_checks import WordChecker, Words
from rage.core.pytree import Node, Setting, per_row, setting
from rage.core.types import Candidates, Cost, History, Logits, Turn
from rage.sampling.chain import Filter
from rage.steering.targets import MAX_WORD_LENGTH, MAX_WORDS
from rage.steering.vectors import select_stage

FORCE_BIAS = 40.0  # The logit margin, in nats, that forces or suppresses a token.
UNMATCHABLE_ID = -2  # Equals neither a token id nor the words' padding of -1.

# Entry i is whether the generated text ends with the word's first i + 1 tokens.
PrefixMatches = Bool[Array, "batch num_words word_length-1"]
VocabMask = Bool[Array, "batch vocab_size"]


class WordCompletionFilter(Filter):
    """A logits processor that forces the next token of a goal word whose prefix ends the generated text.

    Once a word has been generated, its first token alone forces nothing, so that it can begin other words. A word
    that `checker` reports as blocked is not forced. If it is also excluded, its next token is suppressed.

    Attributes:
        word_token_ids: `SteeringTarget.word_token_ids`, concatenated over the stages.
        starts: The number of generated tokens at which each stage starts.
        reward_token_ids: Single-token words, concatenated over the stages. The excluded ones are suppressed.
        checker: Checks words against the active constraints and bans.
    """

    word_token_ids: Setting = setting(low=-1, dtype=np.int32, ndim=1)
    starts: Setting = setting(low=0, dtype=np.int32, ndim=1)
    reward_token_ids: Setting = setting(low=0, dtype=np.int32, ndim=1, default=None)
    checker: WordChecker = WordChecker()

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Force the next token of each partly generated multi-token word of the phrase that is steered toward.

        If the text in `history` ends with such a word's first tokens, the next one's logit is raised to `FORCE_BIAS`
        above the row's maximum, unless it is already -inf. Under decoding constraints or word bans, `checker` reports:

        - blocked: the word cannot be completed. It is not forced.
        - excluded, a subset of blocked: the word is banned, or allowed only as the start of a longer word. The logit of
          its next token is lowered by `FORCE_BIAS`, as are those of excluded single-token words that steering rewards.
        """
        batch_size, vocab_size = logits.shape
        # [batch, num_words, word_length]: the token ids of the current phrase's words, padded with -1.
        words = self._select_words(logits, history)
        next_tokens = words[..., 1:]
        # Entry [row, word, i] is whether the text ends with the word's first i + 1 tokens.
        prefix_matches = _match_word_prefixes(words, history)
        # A match of only the first token does not count for a word that the text already contains.
        is_forced = prefix_matches.at[..., 0].min(~_mask_generated_words(words, history)) & (next_tokens >= 0)
        if self.checker.constraints:
            # Only the tokens that remain to be generated are checked.
            status = self.checker.check_words(_drop_matched_prefixes(words, prefix_matches), history, vocab_size)
            is_suppressed = _build_vocab_mask(next_tokens, prefix_matches & status.excluded[..., None], vocab_size)
            logits -= FORCE_BIAS * (is_suppressed | self._mask_excluded_tokens(logits, history))
            is_forced &= ~status.blocked[..., None]

        # The scatter drops the out-of-range id `vocab_size`.
        forced_ids = jnp.where(is_forced, next_tokens, vocab_size).reshape(batch_size, -1)
        forced_logit = logits.max(-1, keepdims=True) + FORCE_BIAS
        biased_logits = logits.at[jnp.arange(batch_size)[:, None], forced_ids].max(forced_logit, mode="drop")
        return jnp.where(jnp.isneginf(logits), logits, biased_logits)

    def mask_first_tokens(self, logits: Logits, history: History) -> tuple[VocabMask, VocabMask]:
        """Return two masks [batch, vocab_size]: the first tokens of the blocked multi-token words, and of the others.

        The words are those of the phrase that each row is currently steered toward. One is blocked if the constraints
        or bans do not allow it after `history`. `logits` only gives the shape.
        """
        vocab_size = logits.shape[-1]
        # [batch, num_words, word_length]: the token ids of the current phrase's words, padded with -1.
        words = self._select_words(logits, history)
        is_blocked = self.checker.check_words(words, history, vocab_size).blocked
        starts_blocked_word = _build_vocab_mask(words[..., 0], is_blocked, vocab_size)
        starts_allowed_word = _build_vocab_mask(words[..., 0], ~is_blocked, vocab_size)
        return starts_blocked_word, starts_allowed_word

    def _select_words(self, logits: Logits, history: History) -> Words:
        """Return the multi-token words of the phrase that each row is currently steered toward, as token ids.

        The phrase can change during generation: each stage begins at a generated-token count in `starts`.
        `word_token_ids` has one flattened [MAX_WORDS, MAX_WORD_LENGTH] block per stage, and `per_row` broadcasts it to
        the batch size of `logits`. The result is [batch, MAX_WORDS, MAX_WORD_LENGTH], padded with -1. It is all -1 for
        a row whose generated-token count, `history.count`, is below the first start.
        """
        token_ids = select_stage(
            per_row(self.word_token_ids, logits, ndim=1), self.starts, history.count, fill_value=-1
        )
        return token_ids.reshape(-1, MAX_WORDS, MAX_WORD_LENGTH)

    def _mask_excluded_tokens(self, logits: Logits, history: History) -> VocabMask:
        """Return a mask [batch, vocab_size] that is True for on-topic single-token words that are forbidden as words.

        `reward_token_ids` lists the words that steering favors. One is forbidden if, after `history`, it is banned or
        allowed only as the start of a longer word. A token that begins an allowed multi-token word of the steering
        phrase is exempt. `logits` only gives the shape.
        """
        if self.reward_token_ids is None:
            return jnp.zeros(logits.shape, bool)
        vocab_size = logits.shape[-1]
        # The topic, and so the list, changes at the generated-token counts `starts`. `per_row` broadcasts the lists to
        # the batch, and each row selects by its own count, `history.count`. Before the first start it gets -1 (no
        # token).
        token_ids = select_stage(
            per_row(self.reward_token_ids, logits, ndim=1), self.starts, history.count, fill_value=-1
        )
        is_excluded = self.checker.check_words(token_ids[..., None], history, vocab_size).excluded
        _, starts_allowed_word = self.mask_first_tokens(logits, history)
        return _build_vocab_mask(token_ids, is_excluded, vocab_size) & ~starts_allowed_word


class SkipBlockedWords(Node):
    """Wraps `cost` so that it does not reward the start of a goal word that the constraints block."""

    cost: Cost
    word_filter: WordCompletionFilter

    def __call__(self, turn: Turn, tokens: Candidates) -> Float[Array, "batch num_candidates"]:
        """Return `self.cost` of the candidate ids `tokens`, with no reward for starting a blocked word.

        `self.cost` is negative (a reward) for on-topic tokens, and 0 is neutral. The result is 0 for a token that
        begins a blocked multi-token word of the phrase that is steered toward, unless it also begins an allowed one. A
        word is blocked if `checker.constraints`, the active automata (such as a regex) and banned token sequences,
        forbid it after `turn.history`.
        """
        costs = self.cost(turn, tokens)
        if not self.word_filter.checker.constraints:
            return costs
        starts_blocked_word, starts_allowed_word = self.word_filter.mask_first_tokens(turn.logits, turn.history)
        is_skipped = take_columns(starts_blocked_word & ~starts_allowed_word, tokens)
        return jnp.where(is_skipped, 0, costs)


def _build_vocab_mask(token_ids: Array, is_selected: Array, vocab_size: int) -> VocabMask:
    """Return a mask that is True at each row's `token_ids` [batch, ...] where `is_selected`. Ids of -1 are ignored."""
    batch_size = len(token_ids)
    indices = jnp.where(is_selected & (token_ids >= 0), token_ids, vocab_size).reshape(batch_size, -1)
    mask = jnp.zeros((batch_size, vocab_size), bool)
    return mask.at[jnp.arange(batch_size)[:, None], indices].set(True, mode="drop")


def _drop_matched_prefixes(words: Words, prefix_matches: PrefixMatches) -> Words:
    """Return the token ids of each of `words` that remain after its longest generated prefix, right-padded with -1.

    `words` is [batch, num_words, word_length]. `prefix_matches[..., i]` is whether the text ends with a word's first
    i + 1 tokens.
    """
    prefix_lengths = (prefix_matches * jnp.arange(1, MAX_WORD_LENGTH)[None, None]).max(-1, keepdims=True)
    indices = prefix_lengths + jnp.arange(MAX_WORD_LENGTH)[None, None]
    return jnp.take_along_axis(words, indices, -1, mode="fill", fill_value=-1)


def _match_word_prefixes(words: Words, history: History) -> PrefixMatches:
    """Return a mask whose entry [row, word, i] is whether the generated text ends with the word's first i + 1 tokens.

    `words` has token ids [batch, num_words, MAX_WORD_LENGTH], padded with -1. Prompt tokens in `history` never match.
    """
    is_generated = jnp.arange(MAX_WORD_LENGTH)[None] < history.count[:, None]
    newest_first = jnp.where(is_generated, history.last(MAX_WORD_LENGTH), UNMATCHABLE_ID)
    matches = []
    for length in range(1, MAX_WORD_LENGTH):
        suffix = newest_first[:, None, length - 1 :: -1]
        matches.append((words[..., :length] == suffix).all(-1))
    return jnp.stack(matches, -1)


def _mask_generated_words(words: Words, history: History) -> Bool[Array, "batch num_words"]:
    """Return whether each of `words` occurs in the generated text, approximated by matching its first two tokens.

    `words` has token ids [batch, num_words, word_length]. Prompt tokens in `history` never match.
    """
    generated_ids = jnp.where(history.generated, history.tokens, UNMATCHABLE_ID)[:, None]
    matches_first = generated_ids[..., :-1] == words[..., :1]
    matches_second = generated_ids[..., 1:] == words[..., 1:2]
    return (matches_first & matches_second).any(-1)
