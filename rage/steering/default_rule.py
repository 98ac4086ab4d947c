"""The default steering rule, "nudged": activation addition under an energy search with a gated, damped reward.

The steering vector makes the decoder itself predict grammatical text on the topic, so the energy only has to choose
among tokens that are already plausible.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rage.core.pytree import Setting, validate_range
from rage.core.types import Cost
from rage.sampling.chain import AnyFilter
from rage.sampling.penalties import EchoPenalty
from rage.steering.cost_head import CostHead
from rage.steering.costs import Paced, Tactful, Weighted
from rage.steering.energy import EnergySearch
from rage.steering.goal_schedule import build_schedule, is_goal_list
from rage.steering.stem_penalty import StemPenalty, index_stems
from rage.steering.targets import SparseTokenCosts
from rage.steering.vectors import Nudge
from rage.steering.word_completion import SkipBlockedWords, WordCompletionFilter
from rage.steering.word_space import get_word_space
from rage.text.language_model import LanguageModel

MIN_GAMMA = 1e-6  # Most tokens have equal costs, and at gamma 0 the lowest token id would win the tie.


class SteeringConfig(NamedTuple):
    """Hyperparameters, tuned on the tuning cases of experiments/frontier.py and experiments/sentiment.py."""

    gamma: Setting = 0.025  # `EnergySearch.gamma`
    shortlist: int = 4  # `EnergySearch.shortlist`
    temperature_scale: float = 0.25  # The sampling temperature divided by gamma.
    nudge: Setting = 0.3  # The steering strength, in units of `WordSpace.residual_scale`.
    reward: float = 0.175  # The largest token reward.
    penalty: float = 0.3  # The largest token penalty.
    gate: float = 5e-3  # `Tactful.gate`
    ramp: float = 4.0  # `Tactful.ramp`
    ease: float = 23.0  # `Paced.ease`
    memory: int = 40  # `Paced.memory`
    echo_penalty: float = 0.7  # The strength of `EchoPenalty`.
    stem_penalty: float = 1.8  # The strength of `StemPenalty`.


TOPIC_CONFIG = SteeringConfig()
AWAY_CONFIG = SteeringConfig(shortlist=10, temperature_scale=0.6, nudge=0.45, reward=0.21, ease=16.0, stem_penalty=0)
ATTRIBUTE_CONFIG = AWAY_CONFIG._replace(temperature_scale=1.0, reward=0.2, penalty=0.25, gate=4e-3, ramp=1.0, ease=30.0)


def build_repetition_filters(lm: LanguageModel, config: SteeringConfig) -> tuple[AnyFilter, ...]:
    """Return the penalties of `config` on repeated n-grams and, unless it is 0, on repeated word stems."""
    if not config.stem_penalty:
        return (EchoPenalty(config.echo_penalty),)
    stem_ids = index_stems(lm.tokenizer, lm.model.vocab_size)
    return EchoPenalty(config.echo_penalty), StemPenalty(stem_ids, config.stem_penalty)


def select_config(goal: Any, away: Any) -> SteeringConfig:
    """Return the tuned steering hyperparameters for what to steer toward (`goal`) and away from (`away`).

    There is one set for attributes such as sentiment, used if either argument contains a `CostHead` (a target fitted to
    example texts); one for `away` without `goal`; and one for topic phrases.
    """
    if _contains_cost_head([goal, away]):
        return ATTRIBUTE_CONFIG
    return AWAY_CONFIG if goal is None else TOPIC_CONFIG


def _contains_cost_head(goal: Any) -> bool:
    """Return whether the steering target `goal` is or contains a `CostHead` (a probe fitted to example texts)."""
    if isinstance(goal, Mapping):
        return _contains_cost_head([*goal, *goal.values()])
    if is_goal_list(goal):
        return any(map(_contains_cost_head, goal))
    return isinstance(goal, CostHead)


def build_default_search(
    lm: LanguageModel, goal: Any, away: Any, config: SteeringConfig, search: AnyFilter, filters: Sequence[AnyFilter]
) -> EnergySearch:
    """Build the default steering sampler: activation addition plus weighted decoding with token rewards and penalties.

    Its components, with their hyperparameters in `config`, are:

    - `Nudge` adds the steering vector, times `nudge`, to the residual stream.
    - `Paced` withholds the reward from repeats of the last `memory` tokens, and damps it by the coefficient `ease` once
      the text is on topic.
    - `SkipBlockedWords` withholds it from words that constraints forbid.
    - `Tactful` withholds it from tokens with p < `gate` * max(p), and phases it in over the first `ramp` tokens.
    - `WordCompletionFilter` completes multi-token goal words.
    - `EchoPenalty` and `StemPenalty` penalize repeated n-grams and word stems.
    - `EnergySearch` samples among the `shortlist` tokens of lowest energy: penalty - reward - gamma * log p.

    Args:
        lm: The model to steer.
        goal: What to steer toward: None, a phrase, a `CostHead` (an attribute fitted to example texts), a dict of those
            with weights, a dict of such goals by starting step, or a list with one goal per prompt.
        away: What to steer away from, in the same forms but without starting steps.
        config: The hyperparameters. `gamma` and `nudge` may be traced or have one entry per prompt.
        search: A filter such as top-k, which restricts the tokens before they are ranked by energy.
        filters: Additional logits processors, which are applied last.
    """
    # `target` has each goal's steering vector, and the ids and scores of the tokens similar to `goal` (rewards) and to
    # `away` (penalties). Each field is concatenated over the starting steps.
    starts, target = build_schedule(lm, goal, away)  # `starts`: the step at which each target takes effect.
    gamma = validate_range("gamma", config.gamma, low=0)
    word_space = get_word_space(lm)  # The model's single-token words, their embeddings and activations.
    # `checker` keeps the filter from forcing a word that a decoding constraint or ban forbids.
    word_filter = WordCompletionFilter(target.word_token_ids, starts, checker=word_space.word_checker)

    reward_cost = SparseTokenCosts(target.reward_token_ids, -config.reward * target.rewards, starts)
    damped_cost = SkipBlockedWords(Paced(reward_cost, config.ease, config.memory), word_filter)
    terms: list[tuple[Setting, Cost]] = [(1, Tactful(damped_cost, config.gate, config.ramp))]
    if target.penalties.any():
        terms.append((1, SparseTokenCosts(target.penalty_token_ids, config.penalty * target.penalties, starts)))

    # Given `reward_token_ids`, the filter also suppresses the rewarded words that constraints forbid.
    suppressing_filter = word_filter.replace(reward_token_ids=target.reward_token_ids)
    return EnergySearch(
        cost=Weighted(*terms),
        gamma=gamma.clip(min=MIN_GAMMA),
        search=search,
        filters=(suppressing_filter, *build_repetition_filters(lm, config), *filters),
        # Energies scale with gamma, so this samples from p ** (1 / temperature_scale) at equal costs, for any gamma.
        temperature=config.temperature_scale * gamma,
        shortlist=config.shortlist,
        edit=Nudge(target.vector, config.nudge, starts),
        layer=word_space.layer,
    )
