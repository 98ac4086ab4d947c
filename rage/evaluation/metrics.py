"""Text metrics and their bootstrap confidence intervals, as pure functions."""

import re
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import snowballstemmer
from jax import Array
from numpy.typing import ArrayLike

from rage.core.pytree import Setting, validate_range
from rage.sampling.filters import top_p
from rage.text.tokenizer import FUNCTION_WORDS, NON_CONTENT_WORDS

CJK_RANGES = "\u3040-\u30ff\u3400-\u9fff"  # Kana and Han, which have no spaces. Each character counts as a word.
# Combining marks, and the scripts from Devanagari to Lao, whose vowel signs `\w` does not match.
COMBINING_RANGES = "\u0300-\u036f\u0900-\u0eff"
WORD_PATTERN = re.compile(rf"[{CJK_RANGES}]|[^\s{CJK_RANGES}]+")
GOAL_WORD_PATTERN = re.compile(rf"[{CJK_RANGES}]+|(?:[^\W{CJK_RANGES}]|[{COMBINING_RANGES}])+")
CONTENT_WORD_PATTERN = re.compile(rf"[{CJK_RANGES}]|(?:[^\W\d_{CJK_RANGES}]|[{COMBINING_RANGES}]){{3,}}")
MIN_LOOP_LENGTH = 12  # In characters.
MAX_LOOP_PERIOD = 500  # In characters.
NUM_RESAMPLES = 2000
MAX_WEIGHTS_PER_CHUNK = 2**21  # Bounds the memory of the bootstrap's resampling weights.


def perplexity(log_probs: Sequence[ArrayLike]) -> float:
    """Compute corpus perplexity: the exponential of the mean negative log-probability over all tokens.

    Args:
        log_probs: One array [num_tokens] per text. Longer texts have proportionally more weight.

    Returns:
        The perplexity.
    """
    token_log_probs = np.concatenate([np.zeros(0), *map(np.ravel, log_probs)])
    if not token_log_probs.size:
        raise ValueError("log_probs has no tokens; expected at least one to compute a perplexity")
    return float(np.exp(-token_log_probs.mean()))


def distinct_n(text: str, n: int = 2) -> float:
    """Compute distinct-n: the number of distinct word n-grams divided by the number of n-grams.

    Args:
        text: The text. Case is ignored, and each Han or kana character counts as a word.
        n: The number of words per n-gram.

    Returns:
        A value in (0, 1]. It is 1 if `text` has fewer than `n` words.
    """
    validate_range("n", n, low=1, dtype=np.int32)
    words = WORD_PATTERN.findall(text.lower())
    ngrams = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
    return len(set(ngrams)) / len(ngrams) if ngrams else 1.0


def repeated_stems(text: str) -> float:
    """Compute the fraction of content words whose stem has occurred earlier in the text, as in "fish ... fishing".

    Args:
        text: The text. Its content words have 3 or more letters and are not English function words. The stemmer is
            Snowball's for English, so in other languages mostly exact repetitions count.

    Returns:
        A value in [0, 1), which grows with the length of a text. It is 0 without content words.
    """
    words = [word for word in CONTENT_WORD_PATTERN.findall(text.lower()) if word not in NON_CONTENT_WORDS]
    stems = snowballstemmer.stemmer("english").stemWords(words)
    return 1 - len(set(stems)) / len(stems) if stems else 0.0


def loops(text: str) -> bool:
    """Return whether `text` has degenerate repetition: a substring immediately followed by a full copy of itself.

    Args:
        text: The text to check.

    Returns:
        True if a substring of up to `MAX_LOOP_PERIOD` (500) characters repeats for at least `MIN_LOOP_LENGTH` (12)
            characters after its first occurrence.
    """
    code_points = np.array([ord(character) for character in text])
    for period in range(1, min(MAX_LOOP_PERIOD, len(code_points) // 2) + 1):
        matches = code_points[period:] == code_points[:-period]
        required_run = b"\1" * max(period, MIN_LOOP_LENGTH)  # A substring search finds a run of True quickly.
        if required_run in matches.tobytes():
            return True
    return False


def nucleus_size(logits: Array, p: Setting) -> Array:
    """Count the tokens that top-p (nucleus) filtering keeps.

    Args:
        logits: [..., vocab_size].
        p: The probability mass to keep.

    Returns:
        The counts, with the shape of `logits` without its last axis.
    """
    return jnp.isfinite(top_p(logits, p)).sum(-1)


def remove_goal_words(text: str, goal: str) -> str:
    """Remove each word of `text` that starts with a word of `goal`, the steering target phrase, ignoring case.

    Scoring the remainder shows whether a text is on topic beyond quoting the phrase. A word of one or two letters must
    match exactly. Function words such as "the" are kept, unless `goal` has no other words.
    """
    return _compile_goal_pattern(goal).sub("", text)


def opens_on_goal(text: str, goal: str) -> bool:
    """Return whether the first word of `text` starts with a content word of `goal`, the steering target phrase.

    This detects steering that merely inserts the phrase. Case is ignored, and a word of one or two letters must match
    exactly. Content words are all but function words such as "the", which count only if `goal` has no others.
    """
    return bool(_compile_goal_pattern(goal).match(re.sub(r"^\W+", "", text)))


def _compile_goal_pattern(goal: str) -> re.Pattern[str]:
    """Compile a case-insensitive pattern that finds the content words of `goal`, the steering target phrase.

    If `goal` has only function words, such as "the", the pattern finds those.
    """
    words = GOAL_WORD_PATTERN.findall(goal)
    content_words = [word for word in words if word.lower() not in FUNCTION_WORDS] or words
    pattern = "|".join(map(_build_word_pattern, content_words))
    return re.compile(pattern or "(?!)", re.IGNORECASE)  # "(?!)" matches nothing.


def _build_word_pattern(word: str) -> str:
    """Return a regex that finds `word`, which has only word characters and combining marks and so needs no escaping.

    - CJK: any occurrence, since such text has no word boundaries.
    - 3 or more letters: any word that starts with `word`, which covers inflections.
    - Shorter: only the whole word, since a prefix would match unrelated words.
    """
    if re.match(f"[{CJK_RANGES}]", word):
        return word
    return rf"\b{word}\w*" if len(word) > 2 else rf"\b{word}\b"


def compute_bootstrap_means(totals: ArrayLike, counts: ArrayLike = 1) -> np.ndarray:
    """Compute sum(totals) / sum(counts) over a table, and over each resample of a two-way cluster bootstrap.

    Rows (goals, the target topics) and columns (prompts) are resampled independently. The seed is fixed, so all tables
    of one shape get the same resamples, and differences between them are paired. Texts that differ only in their
    sampling seed are not independent replicates, so the caller sums them within a cell.

    Args:
        totals: [num_goals, num_prompts], the sum of a metric in each cell.
        counts: The number of terms in each sum, broadcast to `totals`.

    Returns:
        The point estimate, followed by at least `NUM_RESAMPLES` resampled means. The resampled means are NaN if only
        one cell has data.
    """
    totals, counts = np.broadcast_arrays(np.asarray(totals, float), np.asarray(counts, float))
    rng = np.random.default_rng(0)
    chunk_size = min(NUM_RESAMPLES, 1 + MAX_WEIGHTS_PER_CHUNK // sum(totals.shape))
    has_multiple_cells = np.count_nonzero(counts) > 1
    means = [np.array([totals.sum() / counts.sum()])]
    for _ in range(0, NUM_RESAMPLES, chunk_size):
        goal_weights, prompt_weights = (
            rng.multinomial(size, np.ones(size) / size, chunk_size) for size in totals.shape
        )
        resampled_totals = ((goal_weights @ totals) * prompt_weights).sum(1)
        resampled_counts = ((goal_weights @ counts) * prompt_weights).sum(1)
        means.append(resampled_totals / np.where((resampled_counts > 0) & has_multiple_cells, resampled_counts, np.nan))
    return np.concatenate(means)


def compute_interval(estimates: np.ndarray) -> tuple[float, float, float]:
    """Return the point estimate `estimates[0]` and the 95% percentile interval of the bootstrap resamples after it.

    NaN resamples are ignored. The bounds are NaN if all resamples are.
    """
    resamples = estimates[1:][~np.isnan(estimates[1:])]
    low, high = np.percentile(resamples, [2.5, 97.5]) if resamples.size else (np.nan, np.nan)
    return float(estimates[0]), float(low), float(high)
