"""Filters that depend on the token history or on listed token ids: penalties, biases and bans.

Padding is never counted as history.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int

from rage.core.checks import validate_token_ids
from rage.core.pytree import Setting, per_row, setting, static
from rage.core.types import History, Logits
from rage.sampling.chain import Filter
from rage.sampling.filters import mask_logits

Phrase = tuple[int, ...]  # A non-empty sequence of token ids.

MAX_ECHO_MATCH_LENGTH = 8
UNMATCHABLE_TOKEN_ID = -2  # Differs from all token ids, and from the -1 with which `History.last` pads.


class RepetitionPenalty(Filter):
    """Multiplicative repetition penalty on the tokens that occur in the prompt or in the generated text.

    A positive logit is divided by `penalty` and a negative logit is multiplied by it, once per distinct token.

    Attributes:
        penalty: Factor in [1e-6, 1e6], a scalar or one per row. 1 has no effect, and higher values reduce repetition.
    """

    penalty: Setting = setting(low=1e-6, high=1e6)

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Scale the logit of each token in the prompt or the generated text, once per distinct token.

        A positive logit is divided by `penalty` and a negative one is multiplied, so a `penalty` above 1 lowers both.
        """
        penalty = per_row(self.penalty, logits)

        def apply_penalty(token_logits: Array) -> Array:
            return jnp.where(token_logits < 0, token_logits * penalty, token_logits / penalty)

        return _update_history_logits(logits, history, history.mask, apply_penalty)  # `mask` is False on padding.


class FrequencyPenalty(Filter):
    """Frequency penalty: subtracts `penalty` times a token's count in the generated text. The prompt is ignored.

    Attributes:
        penalty: A scalar or one per row. 0 has no effect, and negative values increase repetition.
    """

    penalty: Setting = setting()

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Subtract from each logit `penalty` times the token's count in the generated text, ignoring the prompt."""
        token_counts = history.occurrences(logits.shape[-1], history.generated)
        return logits - per_row(self.penalty, logits) * token_counts


class PresencePenalty(Filter):
    """Presence penalty: subtracts `penalty` once from each token in the generated text. The prompt is ignored.

    Attributes:
        penalty: A scalar or one per row. 0 has no effect, and negative values increase repetition.
    """

    penalty: Setting = setting()

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Subtract `penalty` once from the logit of each token in the generated text, ignoring the prompt."""
        is_present = history.occurrences(logits.shape[-1], history.generated) > 0
        return logits - per_row(self.penalty, logits) * is_present


class NoRepeatNgram(Filter):
    """N-gram blocking: masks each token that would repeat an n-gram of the prompt and the generated text.

    Attributes:
        n: N-gram length (transformers' `no_repeat_ngram_size`), a scalar or one per row. 0 masks nothing.
    """

    n: Setting = setting(low=0, dtype=np.int32)

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Mask each token that would repeat an n-gram of length `self.n` in `history`. A length of 0 masks nothing.

        Such a token occurs at a position whose preceding n - 1 tokens equal the last n - 1 tokens of the row. The
        length is traced and may differ between rows, so a loop compares one offset at a time.
        """
        ngram_size = per_row(self.n, logits)
        buffer_length = history.tokens.shape[1]
        reversed_tokens = history.last(buffer_length)  # Newest first.
        positions = jnp.arange(buffer_length)[None]

        def match_at_offset(offset: Array, is_match: Array) -> Array:
            """Clear `is_match` where the token `offset` positions earlier is not the row's `offset`-th last token.

            `is_match` is [batch, buffer_length]. Padding and positions that `roll` wraps around never match. A row
            whose `ngram_size` is at most `offset` is unchanged.
            """
            is_same_token = jnp.roll(history.tokens, offset, 1) == reversed_tokens[:, offset - 1, None]
            is_valid = jnp.roll(history.mask, offset, 1) & (positions >= offset)
            return is_match & ((offset >= ngram_size) | (is_same_token & is_valid))

        end_offset = jnp.minimum(ngram_size.max(), buffer_length + 1)
        completes_ngram = lax.fori_loop(1, end_offset, match_at_offset, history.mask & (ngram_size > 0))

        def mask_all(token_logits: Array) -> Array:
            """Set all of `token_logits` to -inf, except NaN."""
            return mask_logits(token_logits, jnp.zeros_like(completes_ngram))

        return _update_history_logits(logits, history, completes_ngram, mask_all)


class EchoPenalty(Filter):
    """DRY-style repetition penalty on tokens that would extend a repeated sequence of the generated text.

    A token's match length is the length of the longest suffix of the text that also precedes an earlier occurrence
    of that token, up to 8. Its logit decreases by `penalty` times that length. Only occurrences within the generated
    text count.

    Attributes:
        penalty: Penalty per matched token, a scalar or one per row. 0 has no effect.
    """

    penalty: Setting = setting()

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Subtract `penalty` times each token's match length, to discourage extending a repeated sequence.

        The match length is that of the longest suffix of the text, up to `MAX_ECHO_MATCH_LENGTH` tokens, that also
        precedes an earlier occurrence of the token. Only occurrences within the generated text count.
        """
        # `history.generated` is True where `history.tokens` [batch, buffer_length] is neither prompt nor padding.
        generated_tokens = jnp.where(history.generated, history.tokens, UNMATCHABLE_TOKEN_ID)
        reversed_suffix = history.last(MAX_ECHO_MATCH_LENGTH)  # The last tokens of each row, newest first.
        # For each position, whether the token `offset` positions earlier equals the row's `offset`-th last token.
        matches_by_offset = [
            jnp.roll(generated_tokens, offset, 1) == reversed_suffix[:, offset - 1, None]
            for offset in range(1, MAX_ECHO_MATCH_LENGTH + 1)
        ]
        # For each position, the number of tokens directly before it that match the suffix.
        match_lengths = sum(itertools.accumulate(matches_by_offset, jnp.logical_and)) * history.generated
        row_indices = jnp.arange(len(logits))[:, None]
        max_match_lengths = jnp.zeros_like(logits).at[row_indices, history.tokens].max(1.0 * match_lengths)
        return logits - per_row(self.penalty, logits) * max_match_lengths


class Bias(Filter):
    """Logit bias on tokens and token sequences, like transformers' `sequence_bias`: `Bias({7: 2.0, (8, 9): -1.0})`.

    Args:
        amounts: Maps a token id, or a tuple of ids, to a finite bias, which is a scalar or has one value per row.
            The bias of a tuple is added to its last token, in the rows whose text ends with its other tokens.
    """

    phrases: tuple[Phrase, ...] = static()
    amounts: Setting = setting(ndim=1)  # [num_phrases] or [batch, num_phrases]

    def __init__(self, amounts: Mapping[int | Phrase, Setting]) -> None:
        """Split `amounts`, a map from a token id or a tuple of ids to its bias, into `phrases` and a bias array.

        Each bias is a scalar or has one value per row, so the array is [num_phrases] or [batch, num_phrases]. NumPy is
        used unless a bias is a JAX array, which may be traced.
        """
        array_module = jnp if any(isinstance(amount, Array) for amount in amounts.values()) else np
        phrase_amounts = array_module.broadcast_arrays(*map(array_module.asarray, amounts.values()))
        stacked_amounts = array_module.stack(phrase_amounts, -1) if amounts else np.zeros(0)
        self.assign(phrases=_validate_phrases(amounts), amounts=stacked_amounts)

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Add each of `amounts` to the last token of its phrase, in the rows that end with the preceding tokens.

        `self.phrases` are tuples of token ids. A phrase of one token matches all rows. `self.amounts` is
        [num_phrases] or [num_prompts, num_phrases].
        """
        last_token_ids, prefix_matches = _match_phrase_prefixes(self.phrases, history, logits.shape[-1])
        amounts = per_row(self.amounts, logits, ndim=1)  # Broadcast to [batch, num_phrases].
        return logits.at[..., last_token_ids].add(jnp.where(prefix_matches, amounts, 0))


class Ban(Filter):
    """Ban on tokens and token sequences, like transformers' `bad_words_ids`: `Ban([7, [8, 9]])`.

    Args:
        banned: Token ids and sequences of ids. A single id is always masked. The last token of a sequence is masked
            in the rows whose text ends with its other tokens.
    """

    tokens: tuple[int, ...] = static()
    phrases: tuple[Phrase, ...] = static()  # The banned sequences of two or more tokens.

    def __init__(self, banned: Iterable[int | Sequence[int]]) -> None:
        """Split `banned` into single token ids, `tokens`, and sequences of two or more ids, `phrases`."""
        phrases = _validate_phrases(banned)
        self.assign(
            tokens=tuple(phrase[0] for phrase in phrases if len(phrase) == 1),
            phrases=tuple(phrase for phrase in phrases if len(phrase) > 1),
        )

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Mask the ids `self.tokens`, and each token that would complete one of the id sequences `self.phrases`."""
        if self.phrases:
            last_token_ids, prefix_matches = _match_phrase_prefixes(self.phrases, history, logits.shape[-1])
            # Phrases may share a last token, so -inf is added: duplicate indices in `set` would conflict.
            logits = logits.at[..., last_token_ids].add(jnp.where(prefix_matches, -jnp.inf, 0))
        return mask_logits(logits, _make_keep_mask(self.tokens, logits.shape))


class MinNewTokens(Filter):
    """Minimum length, like transformers' `min_new_tokens`: masks the EOS tokens until a row has `n` generated tokens.

    Attributes:
        n: Minimum number of generated tokens before an EOS token, a scalar or one per row.
    """

    n: Setting = setting(low=0, dtype=np.int32)

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Mask the EOS tokens in the rows that have generated fewer than `self.n` tokens."""
        has_min_length = per_row(history.count, logits) >= per_row(self.n, logits)
        return mask_logits(logits, has_min_length | _make_keep_mask(history.end_tokens, logits.shape))


def _update_history_logits(
    logits: Logits,
    history: History,
    position_mask: Bool[Array, "batch buffer_length"],
    update_fn: Callable[[Array], Array],
) -> Logits:
    """Apply the elementwise `update_fn` to the logits of the tokens that `history` has where `position_mask` is True.

    A token that occurs at several positions is updated once. `update_fn` maps arrays [batch, buffer_length].
    """
    updated_logits = update_fn(jnp.take_along_axis(logits, history.tokens, -1))
    token_ids = jnp.where(position_mask, history.tokens, logits.shape[-1])  # The scatter drops out-of-range ids.
    row_indices = jnp.arange(len(logits))[:, None]
    return logits.at[row_indices, token_ids].set(updated_logits, mode="drop")


def _validate_phrases(entries: Iterable[Any]) -> tuple[Phrase, ...]:
    """Convert `entries`, each a token id or a sequence of ids, to non-empty tuples of Python ints."""
    phrases = [tuple(entry) if np.ndim(entry) else (entry,) for entry in entries]
    for phrase in phrases:
        if not phrase:
            raise ValueError("a token sequence of Ban or Bias is empty; expected at least one token id")
        if isinstance(phrase[0], str):
            # `bare=True` encodes without special tokens such as BOS.
            raise ValueError(
                f"Ban or Bias received the string {phrase[0]!r:.60}; expected token ids, as from "
                "lm.tokenizer.containing(characters) or lm.tokenizer.encode(phrase, bare=True)"
            )
    token_ids = iter(validate_token_ids([token_id for phrase in phrases for token_id in phrase]).tolist())
    return tuple(tuple(itertools.islice(token_ids, len(phrase))) for phrase in phrases)


def _match_phrase_prefixes(
    phrases: tuple[Phrase, ...], history: History, vocab_size: int
) -> tuple[Int[np.ndarray, " num_phrases"], Bool[Array, "batch num_phrases"]]:
    """Return the last token id of each phrase, and whether each row of `history` ends with the phrase's other ids."""
    max_length = max(map(len, phrases), default=1)
    reversed_phrases = np.full((len(phrases), max_length), -1)  # The padding of -1 matches any token.
    for index, phrase in enumerate(phrases):
        reversed_phrases[index, : len(phrase)] = validate_token_ids(phrase[::-1], vocab_size)
    reversed_prefixes = reversed_phrases[None, :, 1:]
    reversed_suffixes = history.last(max_length - 1)[:, None]  # Each row's last tokens, newest first.
    prefix_matches = ((reversed_prefixes < 0) | (reversed_prefixes == reversed_suffixes)).all(-1)
    return reversed_phrases[:, 0], prefix_matches


def _make_keep_mask(banned_token_ids: tuple[int, ...], logits_shape: tuple[int, ...]) -> Array:
    """Return a boolean array of `logits_shape` that is False at `banned_token_ids` along the last axis."""
    vocab_size = logits_shape[-1]
    keep_mask = np.ones(vocab_size, bool)
    keep_mask[validate_token_ids(banned_token_ids, vocab_size)] = False
    return jnp.broadcast_to(keep_mask, logits_shape)
