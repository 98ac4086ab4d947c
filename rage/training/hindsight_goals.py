"""Hindsight goals: words from later in a text, which the tokens before them did in fact lead to."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from rage.constraints.tables import TokenByteTable
from rage.models.lookahead import MAX_GOAL_WORD_LENGTH, WINDOW_LENGTH, Horizon
from rage.text.language_model import LanguageModel
from rage.text.tokenizer import NON_CONTENT_WORDS

MAX_WORD_BUDGET = 12  # The most words within which a required word is expected.
MAX_TOPIC_WORDS = 4
TOPIC_SPAN = 48  # The tokens after a window from which its topic is taken.
EMPTY_GOAL_RATE = 0.125  # The fraction of empty goals, which train the network's output for no goal.
FIRST_UNSPACED_CHARACTER = "\u0e00"  # Scripts from U+0E00 (Thai) are treated as having no word spaces.
MAX_SALIENCE = 10.0  # In nats. Rarer words are no likelier to be selected, since most of them are names.


class TokenProperties(NamedTuple):
    """Arrays [vocab_size] that describe each token.

    Attributes:
        surprisals: The negative log of the unigram probability that constraints assume; inf for a special token.
        starts_word: Whether the token is the beginning of a content word.
        continues_word: Whether it extends the word before it.
    """

    surprisals: np.ndarray
    starts_word: np.ndarray
    continues_word: np.ndarray

    @classmethod
    def from_model(cls, lm: LanguageModel) -> "TokenProperties":
        """Describe the vocabulary of `lm`. If no token joins a space to a word, each token counts as a word."""
        tokenizer, vocab_size = lm.tokenizer, lm.model.vocab_size
        table = TokenByteTable.from_token_bytes(tokenizer.spellings, tokenizer.special_tokens, vocab_size)
        surprisals = np.full(vocab_size, np.inf, np.float32)
        surprisals[table.token_ids] = -np.log(table.unigram_probs)
        starts_word, continues_word = np.zeros((2, vocab_size), bool)
        for token_id in table.token_ids.tolist():
            text = tokenizer.spellings[token_id].decode(errors="replace")
            if text.removeprefix(" ").isalpha():
                is_continuation = tokenizer.merges_spaces and " " < text[0] < FIRST_UNSPACED_CHARACTER
                continues_word[token_id] = is_continuation
                starts_word[token_id] = not is_continuation and text.strip().lower() not in NON_CONTENT_WORDS
        return cls(surprisals, starts_word, continues_word)


class Goals(NamedTuple):
    """The goal at each position of a batch, as a selection among each sequence's `words`.

    Attributes:
        words: Token ids, padded with -1.
        is_pending: Whether a word belongs to the goal at a position.
        budgets: The number of words, with the next one, within which the goal occurs. It is constant for topics.
    """

    words: Int[np.ndarray, "batch num_words word_length"]
    is_pending: Bool[np.ndarray, "batch length num_words"]
    budgets: Float[np.ndarray, "batch length"]


def sample_goals(
    rng: np.random.Generator,
    targets: Int[np.ndarray, "batch extended_length"],
    length: int,
    horizon: Horizon,
    properties: TokenProperties,
) -> Goals:
    """Select goals for the first `length` positions. `targets` has the next token at each position, and goes beyond."""
    if horizon == "topics":
        return _sample_topics(rng, targets, length, properties)
    return _sample_next_words(rng, targets[:, : length + 2 * MAX_WORD_BUDGET], length, properties)


def _sample_next_words(
    rng: np.random.Generator, targets: np.ndarray, length: int, properties: TokenProperties
) -> Goals:
    """Give each position a random budget, and one of that many coming words, but for the next, as its goal.

    Several words at once would share the evidence of each token, and train far more slowly.
    """
    budgets = np.floor(2 * ((MAX_WORD_BUDGET + 1) / 2) ** rng.random((len(targets), length)))
    is_boundary = ~properties.continues_word[targets]
    word_indices = is_boundary.cumsum(1)
    distances = word_indices[:, None] - word_indices[:, :length, None]
    is_eligible = is_boundary[:, None] & (distances > 0) & (distances < budgets[..., None])
    columns, is_selected = _select_columns(rng, targets, np.arange(length), is_eligible, 1, properties)
    is_pending = np.eye(length, dtype=bool) & is_selected
    return Goals(_read_words(targets, columns[..., 0], properties), is_pending, budgets.astype(np.float32))


def _sample_topics(rng: np.random.Generator, targets: np.ndarray, length: int, properties: TokenProperties) -> Goals:
    """Split the positions into windows, and give each a few content words of the text after it as its goal."""
    window_starts = np.arange(0, length, WINDOW_LENGTH)
    offsets = np.arange(targets.shape[1]) - np.minimum(window_starts + WINDOW_LENGTH, length)[:, None]
    is_eligible = (offsets >= 0) & (offsets < TOPIC_SPAN) & properties.starts_word[targets][:, None]
    columns, is_selected = _select_columns(rng, targets, window_starts, is_eligible, MAX_TOPIC_WORDS, properties)
    is_in_window = np.arange(length)[:, None] // WINDOW_LENGTH == np.arange(len(window_starts)).repeat(MAX_TOPIC_WORDS)
    return Goals(
        _read_words(targets, columns.reshape(len(targets), -1), properties),
        is_in_window & is_selected.reshape(len(targets), 1, -1),
        np.full((len(targets), length), WINDOW_LENGTH, np.float32),
    )


def _select_columns(
    rng: np.random.Generator,
    targets: np.ndarray,
    positions: Int[np.ndarray, " num_goals"],
    is_eligible: Bool[np.ndarray, "batch num_goals extended_length"],
    max_count: int,
    properties: TokenProperties,
) -> tuple[Int[np.ndarray, "batch num_goals max_count"], Bool[np.ndarray, "batch num_goals max_count"]]:
    """Sample up to `max_count` eligible columns of `targets` for each goal, rare tokens first.

    A column is from the document of its goal's position. Returns the columns, and which of them are selected.
    """
    surprisals = properties.surprisals[targets]
    document_indices = np.isinf(surprisals).cumsum(1)
    is_eligible = is_eligible & (document_indices[:, None] == document_indices[:, positions, None])
    # The negated log of an exponential variable is Gumbel noise.
    priorities = surprisals.clip(max=MAX_SALIENCE)[:, None] - np.log(
        rng.standard_exponential(is_eligible.shape, np.float32) + 1e-20
    )
    columns = np.argpartition(np.where(is_eligible, -priorities, np.inf), range(max_count))[..., :max_count]
    counts_shape = (*is_eligible.shape[:2], 1)
    counts = rng.integers(1, max_count + 1, counts_shape) * (rng.random(counts_shape) >= EMPTY_GOAL_RATE)
    return columns, np.take_along_axis(is_eligible, columns, -1) & (np.arange(max_count) < counts)


def _read_words(
    targets: np.ndarray, columns: Int[np.ndarray, "batch num_words"], properties: TokenProperties
) -> np.ndarray:
    """Return the tokens of the words that start at `columns` of `targets`, [batch, num_words, word_length]."""
    token_columns = (columns[..., None] + np.arange(MAX_GOAL_WORD_LENGTH)).clip(max=targets.shape[1] - 1)
    token_ids = targets[np.arange(len(targets))[:, None, None], token_columns]
    is_in_word = properties.continues_word[token_ids] | (np.arange(MAX_GOAL_WORD_LENGTH) == 0)
    return np.where(is_in_word.cumprod(-1), token_ids, -1)
