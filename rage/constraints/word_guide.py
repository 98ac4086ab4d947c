"""The potentials of `Including`: estimates of the log-probability that its DFA accepts within the token budget."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from rage.core.pytree import Node, Setting, per_row, setting
from rage.core.types import History
from rage.models.lookahead import Lookahead

MAX_RATE_RATIO = 20.0  # Bounds the influence of a row that is in the middle of a required word.
MIN_RATE_RATIO = 1e-4


class WordGuide(Node):
    """The words that a constraint requires, and the predictor that biases the logits toward them.

    The defaults, except `decay`, were tuned on the tuning cases of experiments/required_words.py.

    Attributes:
        word_token_ids: The result of `pack_goal_words`, for all prompts or for each.
        lookahead: The model's predictor for the horizon "words", if it has one.
        strength: The factor of the predictor's scores.
        log_budget_offset: The constant term of `compute_sampling_log_budgets`.
        remaining_exponent: Its factor of the log of the fraction of the tokens that remain.
        missing_exponent: Its negated factor of the log of `missing_fractions`.
        word_budget: The predictor's horizon, in words.
        decay: Under a search, the factor by which the predictor's earlier scores lose weight at each step.
    """

    word_token_ids: Setting = setting(low=-1, dtype=np.int32, ndim=1)
    lookahead: Lookahead | None = None
    strength: Setting = setting(default=0.8)
    log_budget_offset: Setting = setting(default=2.0)
    remaining_exponent: Setting = setting(default=7.5)
    missing_exponent: Setting = setting(default=3.0)
    word_budget: Setting = setting(default=3.0)
    decay: Setting = setting(default=0.5)

    def compute_sampling_log_budgets(self, history: History, missing_fractions: Float[Array, "batch 1"]) -> Array:
        """Return the log of the number of trials, [batch, 1], that a sampler assumes for each pending word.

        `missing_fractions` is the fraction of the required tokens that each row has not generated yet.

        The fewer trials, the higher the bonus of a word. It starts low, since a word that is related to the text needs
        none. It then rises until the word is generated, well before the mask would force it, and drops
        after each word, so that required words are not adjacent.
        """
        budgets = compute_budgets(history).clip(min=1)
        remaining_fractions = budgets / jnp.asarray(history.limit)[:, None]
        return (
            jnp.log(budgets)
            + per_row(self.log_budget_offset, budgets)
            + per_row(self.remaining_exponent, budgets) * jnp.log(remaining_fractions)
            - per_row(self.missing_exponent, budgets) * jnp.log(missing_fractions)
        )


def compute_budgets(history: History) -> Int[Array, "batch 1"]:
    """Return the number of tokens that each row may generate after the current one."""
    return (jnp.asarray(history.limit) - history.count - 1)[:, None]


def compute_potentials(distances: Array, costs: Array, log_budgets: Float[Array, "batch 1"]) -> Array:
    """Estimate the log-probability of acceptance from DFA states, if each missing token has `log_budgets` trials.

    `distances` is the number of missing tokens of each state, and `costs` their surprisal under a unigram model.
    """
    return jnp.where(costs > 0, jnp.minimum(distances * log_budgets - costs, 0), 0)


def measure_rate_ratios(
    log_probs: Float[Array, "batch vocab_size"],
    cost_reductions: Float[Array, "batch vocab_size"],
    distances: Int[Array, "batch 1"],
    group_size: int,
) -> Float[Array, "batch 2"]:
    """Compare the model's probability of the tokens that advance the DFA with the unigram model's.

    `cost_reductions` is the unigram surprisal that each token removes, or 0 if it leaves as many missing tokens,
    `distances`. Returns the sum of the rows' ratios and their number, over each group of `group_size` adjacent rows, so
    that rows that compete share one estimate.
    """
    ratio_sums = jnp.where(cost_reductions > 0, jnp.exp(log_probs + cost_reductions), 0).sum(-1, keepdims=True)
    ratios = jnp.nan_to_num(ratio_sums / jnp.maximum(distances, 1)).clip(max=MAX_RATE_RATIO)
    terms = jnp.hstack([ratios, ratios > 0])
    return terms.reshape(-1, group_size, 2).sum(1).repeat(group_size, 0)


def compute_search_log_budgets(history: History, rate_totals: Float[Array, "batch 2"]) -> Float[Array, "batch 1"]:
    """Return the log of the remaining tokens, times the mean ratio in `rate_totals`, from `measure_rate_ratios`."""
    ratio_sums, counts = jnp.split(rate_totals, 2, 1)
    mean_ratios = jnp.where(counts > 0, ratio_sums / jnp.maximum(counts, 1), 1).clip(min=MIN_RATE_RATIO)
    return jnp.log(compute_budgets(history).clip(min=1) * mean_ratios)
