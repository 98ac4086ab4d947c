"""Token costs: a lookup table, and combinators that sum, damp or gate other costs.

A cost maps a decode step's context and candidate token ids [batch, num_candidates] to a float for each candidate.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from rage.backend.cpu_kernels import take_columns
from rage.core.pytree import Node, Setting, per_row, setting
from rage.core.types import Candidates, Cost, Turn
from rage.sampling.top_k import best, make_index_grid

BASELINE_TOP_K = 8  # The most probable tokens, whose expected cost estimates that of an unsteered step.
PROGRESS_WINDOW = 32  # The number of recent tokens whose rewards count as progress.
PROGRESS_DECAY = 0.9  # The factor by which a reward's weight in the progress decays per step.


class TokenCosts(Node):
    """A lookup table with a fixed cost for each token.

    Attributes:
        costs: [vocab_size], or [num_prompts, vocab_size].
    """

    costs: Setting = setting(ndim=1)

    def __call__(self, turn: Turn, tokens: Candidates) -> Float[Array, "batch num_candidates"]:
        """Look up each candidate id in `tokens` in the table `costs`. The step context `turn` only gives vocab_size."""
        chex.assert_axis_dimension(self.costs, -1, turn.logits.shape[-1])
        return take_columns(per_row(self.costs, tokens, ndim=1), tokens)


class Weighted(Node):
    """A weighted sum of costs: `Weighted((1.0, topic), (0.5, guardrail))`.

    Args:
        *terms: (weight, cost) pairs. A weight is a scalar or [num_prompts].
    """

    terms: tuple["_WeightedTerm", ...]

    def __init__(self, *terms: tuple[Setting, Cost]) -> None:
        """Store the (weight, cost function) pairs `terms`, whose weighted sum is the cost of a token."""
        self.assign(terms=tuple(_WeightedTerm(weight, cost) for weight, cost in terms))

    def __call__(self, turn: Turn, tokens: Candidates) -> Float[Array, "batch num_candidates"]:
        """Return the sum of weight * cost over `terms`, for the candidate ids `tokens` at the decode step `turn`."""
        weighted_costs = (per_row(term.weight, tokens) * term.cost(turn, tokens) for term in self.terms)
        return sum(weighted_costs, jnp.zeros(tokens.shape, jnp.float32))


class _WeightedTerm(Node):
    weight: Setting = setting()
    cost: Cost


class Paced(Node):
    """A damped cost with a repeat window, which keeps steering from degenerating into loops or keyword lists.

    The result is -reward(token) / (1 + ease * progress), where:

    - reward(token) = max(baseline - cost(token), 0), or 0 if the token is among the last `memory` generated.
    - baseline is the probability-weighted mean cost of the 8 most probable tokens.
    - progress is the sum of the squared rewards of the last 32 generated tokens, decayed by 0.9 per step. A text
      that is already on topic is therefore steered less.

    Attributes:
        cost: The cost to convert to a reward.
        ease: The damping coefficient, a scalar or [num_prompts].
        memory: The repeat window in tokens, a scalar or [num_prompts]. By default it is unlimited.
    """

    cost: Cost
    ease: Setting = setting(low=0, default=30.0)
    memory: Setting = setting(low=0, dtype=np.int32, default=2**30)

    def __call__(self, turn: Turn, tokens: Candidates) -> Float[Array, "batch num_candidates"]:
        """Return the cost -reward / (1 + ease * progress) of the candidate ids `tokens` at the decode step `turn`.

        `turn` holds the next-token logits and the token history, and `self.cost` is low for on-topic tokens.

        - reward is max(baseline - `self.cost`, 0), or 0 for a repeat of one of the last `memory` generated tokens.
        - baseline is the probability-weighted mean of `self.cost` over the model's 8 most probable next tokens.
        - progress is the sum of the squared rewards of the last 32 generated tokens, decayed by 0.9 per step. The
          coefficient `ease` thus weakens the steering of a text that is already on topic.
        """
        baseline, progress = self._compute_baseline_and_progress(turn)
        is_repeat = self._mask_repeats(turn, tokens)
        rewards = jnp.where(is_repeat, 0, jax.nn.relu(baseline - self.cost(turn, tokens)))
        return -rewards / (1 + per_row(self.ease, tokens) * progress)

    def _compute_baseline_and_progress(self, turn: Turn) -> tuple[Float[Array, "batch 1"], Float[Array, "batch 1"]]:
        """Return the expected cost of an unsteered step, and a measure of how far the recent text is on topic.

        `self.cost` scores token ids at the decode step `turn`, and is low for on-topic tokens.

        Returns:
            baseline: The probability-weighted mean cost of the most probable next tokens.
            progress: The exponentially decayed sum of max(baseline - cost, 0) ** 2 over the recently generated
                tokens, which are scored as if they were candidates of this step.
        """
        top_logits, top_tokens = best(turn.logits, min(BASELINE_TOP_K, turn.logits.shape[-1]))  # `best` is top-k.
        recent_tokens = turn.history.last(PROGRESS_WINDOW).clip(0)  # Newest first; the padding -1 becomes 0.
        costs = self.cost(turn, jnp.hstack([top_tokens, recent_tokens]))
        top_costs, recent_costs = jnp.split(costs, [top_tokens.shape[1]], 1)
        baseline = (jax.nn.softmax(top_logits) * top_costs).sum(-1, keepdims=True)

        steps_ago = jnp.arange(PROGRESS_WINDOW)[None]
        is_generated = steps_ago < per_row(turn.history.count, top_tokens)
        decay_weights = jnp.where(is_generated, PROGRESS_DECAY**steps_ago, 0)
        recent_rewards = jax.nn.relu(baseline - recent_costs)
        return baseline, (decay_weights * jnp.square(recent_rewards)).sum(-1, keepdims=True)

    def _mask_repeats(self, turn: Turn, tokens: Candidates) -> Bool[Array, "batch num_candidates"]:
        """Return whether each candidate id in `tokens` occurs among its row's last `memory` generated tokens.

        In the token buffer `turn.history`, each row's `count` generated tokens begin at column `start`.
        """
        history = turn.history
        window_start = history.start + per_row(history.count, tokens) - per_row(self.memory, tokens)
        in_window = history.generated & (make_index_grid(history.tokens) >= window_start)
        token_counts = history.occurrences(turn.logits.shape[-1], in_window)
        return take_columns(token_counts > 0, tokens)


class Tactful(Node):
    """A min-p gated cost with warm-up, which keeps steering from forcing ungrammatical tokens.

    Attributes:
        cost: The cost to gate.
        gate: `cost` applies only to tokens with p >= `gate` * max(p); the others cost 0. A scalar or [num_prompts].
        ramp: The weight of `cost` rises linearly from 0 to 1 over the first `ramp` generated tokens. A scalar or
            [num_prompts].
    """

    cost: Cost
    gate: Setting = setting(low=0, high=1)
    ramp: Setting = setting(low=0)

    def __call__(self, turn: Turn, tokens: Candidates) -> Float[Array, "batch num_candidates"]:
        """Return `self.cost` of the candidate ids `tokens`, with a min-p gate and a linear warm-up.

        `self.cost` scores tokens for steering: a negative cost is a reward, and 0 is neutral. A token with p < `gate` *
        max(p) under the next-token logits `turn.logits` gets 0, so that steering cannot force an implausible token. The
        weight of the cost rises from 0 to 1 over the first `ramp` generated tokens.
        """
        # `per_row` broadcasts a scalar or per-prompt value to [batch, 1].
        min_logit = turn.logits.max(-1, keepdims=True) + jnp.log(per_row(self.gate, tokens))
        num_generated = per_row(turn.history.count, tokens) + 1e-6  # The epsilon avoids 0 / 0 when `ramp` is 0.
        warmup_weight = jnp.minimum(num_generated / per_row(self.ramp, tokens), 1)
        is_plausible = take_columns(turn.logits, tokens) >= min_logit
        return jnp.where(is_plausible, warmup_weight * self.cost(turn, tokens), 0)
