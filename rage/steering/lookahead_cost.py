"""The token cost of a world model's lookahead predictor."""

from collections.abc import Sequence
from typing import get_args

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from rage.core.pytree import Node, Setting, setting, static
from rage.core.types import Candidates, Turn
from rage.models.lookahead import (
    WINDOW_LENGTH,
    Horizon,
    Lookahead,
    pack_goal_words,
    unpack_goal_words,
    weigh_pending_words,
)
from rage.steering.goal_states import encode_phrases, tokenize_goal
from rage.steering.phrase_target import split_terms
from rage.text.language_model import LanguageModel
from rage.text.tokenizer import FUNCTION_WORDS

WORD_BUDGET = 4.0  # Under the horizon "words", the number of words within which the next word is expected.
WORD_BONUS = 6.0  # The score of a pending word's own first token, which the predictor does not rate.


class LookaheadCost(Node):
    """The negated score of a lookahead predictor, in nats.

    Attributes:
        lookahead: The predictor.
        word_token_ids: The result of `pack_goal_words`, for all prompts or for each.
        horizon: Under "words", a word leaves the goal once its first token has been generated.
    """

    lookahead: Lookahead
    word_token_ids: Setting = setting(low=-1, dtype=np.int32, ndim=1)
    horizon: Horizon = static(default="topics")

    def __call__(self, turn: Turn, tokens: Candidates) -> Float[Array, "batch num_candidates"]:
        words = unpack_goal_words(self.word_token_ids, tokens)
        is_pending = words[..., 0] >= 0
        if self.horizon == "topics":
            return -self._score_tokens(turn, tokens, words, 1.0 * is_pending, WINDOW_LENGTH)
        history = turn.history
        is_pending &= ~(history.generated[:, None] & (history.tokens[:, None] == words[..., :1])).any(-1)
        scores = self._score_tokens(
            turn, tokens, words, weigh_pending_words(turn.logits, words, is_pending), WORD_BUDGET
        )
        starts_word = (is_pending[:, None] & (tokens[..., None] == words[:, None, :, 0])).any(-1)
        return -jnp.where(starts_word, WORD_BONUS, scores)

    def _score_tokens(self, turn: Turn, tokens: Candidates, words: Array, weights: Array, budget: float) -> Array:
        queries = self.lookahead.compute_queries(turn.latent, words, weights, jnp.full(len(tokens), float(budget)))
        return self.lookahead.score_tokens(queries, tokens)


def lookahead_cost(lm: LanguageModel, goal: str | Sequence[str], horizon: Horizon = "topics") -> LookaheadCost:
    """Build the cost -Pred(z, a) . goal: how much, in nats, token a lowers the probability of reaching `goal`.

    With it, `EnergySearch` at a `gamma` of 1 samples from the predictor's estimate of p(a | text, goal), and a lower
    `gamma` steers harder.

    Args:
        lm: A model with a world model from `rage.fit`, or one of those that rage ships one for.
        goal: A phrase, whose first 8 content words count, or a list with one phrase per prompt.
        horizon: "topics" for a text that goes on to be about the words, or "words" for one that contains them soon.

    Returns:
        A cost for `EnergySearch`, which `Weighted` can combine with others.
    """
    if horizon not in get_args(Horizon):
        raise ValueError(f"horizon is {horizon!r}; expected 'words' or 'topics'")
    if not isinstance(goal, Sequence) or not all(isinstance(phrase, str) for phrase in goal):
        raise ValueError(f"goal is {goal!r:.60}; a lookahead predictor takes a phrase or a list of phrases")

    def encode_words(phrase: str) -> np.ndarray:
        terms = split_terms(phrase)
        content_terms = [term for term in terms if term.lower() not in FUNCTION_WORDS] or terms
        words = [tokenize_goal(lm, term) for term in content_terms]
        # As in training, each token is a word if the vocabulary does not mark the start of one.
        return pack_goal_words(words if lm.tokenizer.merges_spaces else [[token] for word in words for token in word])

    return LookaheadCost(lm.get_lookahead(horizon), encode_phrases(goal, encode_words), horizon)
