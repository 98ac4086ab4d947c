"""The default rule's representation of a goal: a steering vector, and sparse token rewards and penalties.

All arrays have fixed sizes, so that a new goal needs no compilation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from rage.backend.cpu_kernels import take_columns
from rage.core.pytree import Node, Setting, per_row, setting
from rage.core.types import Candidates, Turn
from rage.steering.vectors import select_stage

MAX_SCORED_TOKENS = 1024  # The length of the reward list, and of the penalty list.
MAX_WORDS = 8  # The number of multi-token goal words that `WordCompletionFilter` can complete.
MAX_WORD_LENGTH = 8  # In tokens.


class SteeringTarget(NamedTuple):
    """One goal of the default rule. The token lists are padded with token id 0 and score 0."""

    vector: np.ndarray  # [hidden_size], with a norm of about `WordSpace.residual_scale`.
    reward_token_ids: np.ndarray  # [MAX_SCORED_TOKENS]
    rewards: np.ndarray  # [MAX_SCORED_TOKENS], from 0 to 1.
    penalty_token_ids: np.ndarray  # [MAX_SCORED_TOKENS]
    penalties: np.ndarray  # [MAX_SCORED_TOKENS], non-negative.
    word_token_ids: np.ndarray  # [MAX_WORDS * MAX_WORD_LENGTH], the multi-token goal words, padded with -1.

    @classmethod
    def create(
        cls, vector: np.ndarray, rewards: dict[int, float], penalties: dict[int, float], words: Sequence[Sequence[int]]
    ) -> "SteeringTarget":
        """Pack a steering `vector` [hidden_size] and its token data into fixed-size arrays, which avoid recompilation.

        `rewards` and `penalties` map token ids to non-negative amounts by which decoding favors and disfavors them.
        Each becomes two arrays [MAX_SCORED_TOKENS], ids and amounts, truncated to the largest or padded with 0.

        `words` has the token ids of the goal phrase's multi-token words, which decoding completes once begun. Each has
        at most `MAX_WORD_LENGTH` tokens, and those past `MAX_WORDS` are dropped. They are padded with -1 and flattened,
        so that all fields are 1-D and can be concatenated across targets.
        """
        word_token_ids = np.full((MAX_WORDS, MAX_WORD_LENGTH), -1, np.int32)
        for index, token_ids in enumerate(words[:MAX_WORDS]):
            word_token_ids[index, : len(token_ids)] = token_ids
        return cls(vector.astype(np.float32), *_pack_scores(rewards), *_pack_scores(penalties), word_token_ids.ravel())

    @classmethod
    def from_weighted(cls, terms: Sequence[tuple["SteeringTarget", float]]) -> "SteeringTarget":
        """Merge (target, weight) pairs into one target: a steering vector with token rewards and penalties.

        Rewards and penalties are non-negative amounts by which decoding favors and disfavors a token id.

        - The vectors are summed by weight. The positive weights are first scaled to unit L2 norm, so that a sum of
          orthogonal vectors keeps their norm.
        - Each token gets the maximum of its weighted scores, with the largest positive weight scaled to 1.
        - The multi-token words to complete (`word_token_ids`) of the targets with positive weights are concatenated.
        - A negative weight steers away. It is not rescaled, it swaps the target's rewards and penalties, and the
          target's multi-token words are dropped, because their first tokens are too ambiguous to penalize.
        """
        positive_weights = np.array([weight for _, weight in terms if weight > 0])
        vectors = []
        rewards: dict[int, float] = {}
        penalties: dict[int, float] = {}
        words: list[list[int]] = []
        for target, weight in terms:
            if weight > 0:
                vectors.append(target.vector * (weight / np.linalg.norm(positive_weights)))
                scale = weight / positive_weights.max()
                # `_merge_max_scores` updates its first argument in place. Padding has score 0, and so no effect.
                _merge_max_scores(rewards, target.reward_token_ids, scale * target.rewards)
                _merge_max_scores(penalties, target.penalty_token_ids, scale * target.penalties)
                # The first token of each multi-token word gets the full reward. Unused rows are filled with -1.
                padded_words = target.word_token_ids.reshape(MAX_WORDS, -1)
                target_words = padded_words[padded_words[:, 0] >= 0]
                _merge_max_scores(rewards, target_words[:, 0], np.full(len(target_words), scale))
                words += target_words.tolist()
            else:
                vectors.append(target.vector * weight)
                _merge_max_scores(penalties, target.reward_token_ids, -weight * target.rewards)
                _merge_max_scores(rewards, target.penalty_token_ids, -weight * target.penalties)
        return cls.create(np.asarray(sum(vectors)), rewards, penalties, words)


def _merge_max_scores(scores_by_id: dict[int, float], token_ids: np.ndarray, scores: np.ndarray) -> None:
    """Update `scores_by_id` in place: each of `token_ids` gets the maximum of its current and its new score."""
    for token_id, score in zip(token_ids.tolist(), scores.tolist(), strict=True):
        scores_by_id[token_id] = max(scores_by_id.get(token_id, 0), score)


def _pack_scores(scores_by_id: dict[int, float]) -> tuple[np.ndarray, np.ndarray]:
    """Return the token ids and their scores in descending order, truncated or zero-padded to [MAX_SCORED_TOKENS]."""
    token_ids = sorted(scores_by_id, key=lambda token_id: -scores_by_id[token_id])[:MAX_SCORED_TOKENS]
    scores = [scores_by_id[token_id] for token_id in token_ids]
    padding = (0, MAX_SCORED_TOKENS - len(token_ids))
    return np.pad(np.array(token_ids, np.int32), padding), np.pad(np.array(scores, np.float32), padding)


class SparseTokenCosts(Node):
    """A cost of `costs[i]` for the token `token_ids[i]`, and 0 for all other tokens.

    `token_ids` and `costs` are concatenated over the stages that begin at `starts`, as in `Nudge`.
    """

    token_ids: Setting = setting(low=0, dtype=np.int32, ndim=1)
    costs: Setting = setting(ndim=1)
    starts: Setting = setting(low=0, dtype=np.int32, ndim=1)

    def __call__(self, turn: Turn, tokens: Candidates) -> Float[Array, "batch num_candidates"]:
        """Return the cost of each candidate id in `tokens`: `costs[i]` for `token_ids[i]`, and 0 if it is not listed.

        Decoding prefers tokens of low cost. The list can change during generation: `token_ids` and `costs` are each
        [num_stages * list_length], one list per stage, padded with id 0 and cost 0. `starts` [num_stages] has the
        generated-token count at which each stage begins. A row uses the latest stage that `turn.history.count` has
        reached.
        """
        # `per_row` broadcasts a shared or per-prompt vector to [batch, size].
        token_ids = select_stage(per_row(self.token_ids, tokens, ndim=1), self.starts, turn.history.count)
        costs = select_stage(per_row(self.costs, tokens, ndim=1), self.starts, turn.history.count)
        row_indices = jnp.arange(len(token_ids))[:, None]
        vocab_costs = jnp.zeros_like(turn.logits).at[row_indices, token_ids].add(costs)
        return take_columns(vocab_costs, tokens)
