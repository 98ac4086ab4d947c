"""The lookahead predictor at inference: how much each next token raises the probability of reaching a goal."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from rage.core.pytree import Node, Setting, per_row, static
from rage.layers.linear import project

Horizon = Literal["words", "topics"]  # Words that must occur within a few tokens, or words further ahead.

WINDOW_LENGTH = 32  # In training, this many tokens share a topic, which is taken from the text after them.
MAX_GOAL_WORDS = 8
MAX_GOAL_WORD_LENGTH = 4  # In tokens. A longer word or phrase is represented by its beginning.
MAX_STANDARD_SCORE = 8.0  # Some coordinates of a hidden state have outliers.
GATHER_COST_RATIO = 16  # Gathering a row of a table costs as much as reading this many in sequence.


def pack_goal_words(words: Sequence[Sequence[int]]) -> Int[np.ndarray, " size"]:
    """Return the token ids of `words` as a flattened [MAX_GOAL_WORDS, MAX_GOAL_WORD_LENGTH] array, padded with -1."""
    packed = np.full((MAX_GOAL_WORDS, MAX_GOAL_WORD_LENGTH), -1, np.int32)
    for row, token_ids in zip(packed, words, strict=False):
        row[: len(token_ids)] = token_ids[:MAX_GOAL_WORD_LENGTH]
    return packed.ravel()


def unpack_goal_words(packed: Setting, like: Array) -> Int[Array, "batch num_words word_length"]:
    """Return the words of `pack_goal_words`, for all prompts or for each, with an entry for each row of `like`."""
    return per_row(packed, like, ndim=1).reshape(-1, MAX_GOAL_WORDS, MAX_GOAL_WORD_LENGTH)


def weigh_pending_words(
    logits: Float[Array, "batch vocab_size"], words: Int[Array, "batch num_words word_length"], is_pending: Array
) -> Float[Array, "batch num_words"]:
    """Return weights that favor the pending word that the model finds likeliest, since a query leads to one word."""
    word_logits = jnp.take_along_axis(logits, words[..., 0], -1, mode="clip")
    return jnp.nan_to_num(jax.nn.softmax(word_logits, where=is_pending))


def average_token_vectors(
    vectors: Float[Any, "*words word_length size"], token_ids: Int[Any, "*words word_length"]
) -> Float[Any, "*words size"]:
    """Return each word's mean of `vectors` over its tokens, without the padding id -1. NumPy arrays work too."""
    is_token = (token_ids >= 0).astype(vectors.dtype)
    weights = is_token / is_token.sum(-1, keepdims=True).clip(1)
    return (weights[..., None, :] @ vectors)[..., 0, :]


def build_predictor_inputs(
    standard_scores: Float[Array, "batch length hidden_size"],
    word_vectors: Float[Array, "batch num_words goal_size"],
    weights: Float[Array, "batch length num_words"],
    budgets: Float[Array, "batch length"],
) -> tuple[Float[Array, "batch length hidden_size+2"], Float[Array, "batch length goal_size"]]:
    """Return the state and the goal that a predictor network reads at each position.

    The state is the standardized hidden state, then the logs of the total of the words' `weights` and of `budgets`,
    the number of words within which the goal occurs. The goal is the weighted sum of `word_vectors`, over the root of
    that total.
    """
    counts = jnp.maximum(weights.sum(-1, keepdims=True), 1)
    goals = jnp.einsum("btw,bwg->btg", weights / jnp.sqrt(counts), word_vectors)
    log_budgets = jnp.log(budgets.clip(1, WINDOW_LENGTH) / WINDOW_LENGTH)[..., None]
    clipped_scores = standard_scores.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
    return jnp.concatenate([clipped_scores, jnp.log(counts), log_budgets], -1), goals


class Lookahead(Node):
    """A predictor for one horizon. The score of token a is `query . token_table[a]`, in nats.

    Up to a constant for each row, the score estimates log P(goal | text, a) - log P(goal | text). Adding it to the
    decoder's logits therefore conditions them on the goal.

    Attributes:
        network: Maps the state and the goal of `build_predictor_inputs` to a query [..., query_size].
        latent_mean: The mean hidden state.
        latent_scale: The standard deviation of each coordinate of the hidden state.
        token_table: A learned projection of the decoder's LM head.
        goal_table: Another such projection, which encodes the words of a goal.
        fingerprint: A hash of the learned weights.
    """

    network: Callable[[Array, Array], Array]
    latent_mean: Float[Array, " hidden_size"]
    latent_scale: Float[Array, " hidden_size"]
    token_table: Float[Array, "vocab_size query_size"]
    goal_table: Float[Array, "vocab_size goal_size"]
    fingerprint: str = static(default="")

    def compute_queries(
        self,
        latents: Float[Array, "batch hidden_size"],
        words: Int[Array, "batch num_words word_length"],
        weights: Float[Array, "batch num_words"],
        budgets: Float[Array, " batch"],
    ) -> Float[Array, "batch query_size"]:
        """Return each row's query for its `words` under `weights`, or 0 if those are all 0.

        The network's output for an empty goal is subtracted, since it only adapts the decoder to the training corpus.
        """
        standard_scores = (latents - self.latent_mean[None]) / self.latent_scale[None]
        word_vectors = average_token_vectors(self.goal_table[words].astype(jnp.float32), words)
        states, goals = build_predictor_inputs(
            standard_scores[:, None], word_vectors, weights[:, None], budgets[:, None]
        )
        return (self.network(states, goals) - self.network(states, jnp.zeros_like(goals)))[:, 0]

    def score_vocabulary(self, queries: Float[Array, "batch query_size"]) -> Float[Array, "batch vocab_size"]:
        """Return the score of every token."""
        return project(queries, self.token_table)

    def score_tokens(self, queries: Float[Array, "batch query_size"], tokens: Int[Array, "batch k"]) -> Array:
        """Return the scores of `tokens`, [batch, k]."""
        if GATHER_COST_RATIO * tokens.shape[1] > len(self.token_table):
            return jnp.take_along_axis(self.score_vocabulary(queries), tokens, -1, mode="clip")
        return (self.token_table[tokens] * queries[:, None]).sum(-1)
