"""A repetition penalty on content words that also covers their inflections."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from rage.core.pytree import Setting, per_row, setting
from rage.core.types import History, Logits
from rage.sampling.chain import Filter
from rage.text.tokenizer import NON_CONTENT_WORDS, Tokenizer

NO_STEM = 0
STEM_LENGTH = 5  # In characters. Truncation is a stemmer for any language whose inflections are suffixes.
STEM_PATTERN = re.compile(r" ([^\W\d_]{3,}?)(?:e|e?s|ed|ers?|ings?)?")
MEMORY_LENGTH = 48  # In tokens.


class StemPenalty(Filter):
    """Lowers the logit of each word whose stem is among the last `MEMORY_LENGTH` generated tokens.

    Attributes:
        stem_ids: The result of `index_stems`.
        penalty: The amount, a scalar or [num_prompts].
    """

    stem_ids: Int[Array, " vocab_size"]
    penalty: Setting = setting(low=0)

    def __call__(self, logits: Logits, history: History) -> Logits:
        is_generated = jnp.arange(MEMORY_LENGTH)[None] < history.count[:, None]
        recent_stems = jnp.where(is_generated, self.stem_ids[history.last(MEMORY_LENGTH)], NO_STEM)
        row_indices = jnp.arange(len(logits))[:, None]
        is_recent = jnp.zeros((len(logits), len(self.stem_ids) + 1), bool)
        is_recent = is_recent.at[row_indices, recent_stems].set(recent_stems != NO_STEM)
        return logits - per_row(self.penalty, logits) * is_recent[:, self.stem_ids]


@functools.lru_cache(maxsize=4)
def index_stems(tokenizer: Tokenizer, vocab_size: int) -> Int[Array, " vocab_size"]:
    """Return an id for the stem of each token that starts a content word, and `NO_STEM` for the others."""
    ids_by_stem: dict[str, int] = {}
    stem_ids = np.full(vocab_size, NO_STEM, np.int32)
    for token_id, token_bytes in enumerate(tokenizer.spellings[:vocab_size]):
        text = token_bytes.decode(errors="replace").lower()
        if (match := STEM_PATTERN.fullmatch(text)) and text[1:] not in NON_CONTENT_WORDS:
            stem_ids[token_id] = ids_by_stem.setdefault(match[1][:STEM_LENGTH], len(ids_by_stem) + 1)
    with jax.core.eval_context():  # The cached array must not be a tracer of a caller's `jit`.
        return jax.device_put(stem_ids)
