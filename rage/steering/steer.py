"""`steer`, which builds an energy search for a loaded model from a goal and a named rule."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from rage.core.defaults import DEFAULT_RULE, Rule
from rage.core.pytree import Setting, validate_range
from rage.core.types import Cost
from rage.sampling.chain import AnyFilter
from rage.steering.costs import Paced, Tactful, Weighted
from rage.steering.default_rule import (
    MIN_GAMMA,
    TOPIC_CONFIG,
    SteeringConfig,
    build_default_search,
    build_repetition_filters,
    select_config,
)
from rage.steering.energy import EnergySearch
from rage.steering.goal_schedule import is_goal_list, validate_cost_heads
from rage.steering.goal_states import compute_future_goal, compute_state_goal, encode_phrases
from rage.steering.lookahead_cost import lookahead_cost
from rage.steering.search_sets import parse_search
from rage.steering.state_costs import Direction, Predicted, Real, StateCost
from rage.text.language_model import LanguageModel
from rage.text.topic_prompt import Hinted

Goal = str | Mapping[Any, Any] | Sequence[Any] | np.ndarray | jax.Array | StateCost


class RuleDefaults(NamedTuple):
    """The default hyperparameters of a steering rule."""

    gamma: float
    hinted_gamma: float  # The default gamma with `hint=True`.
    shortlist: int


LOOKAHEAD_COST_WEIGHT = 0.1  # Converts nats to the scale of the other rules' costs.
RULE_DEFAULTS = {
    "nudged": RuleDefaults(TOPIC_CONFIG.gamma, 0.035, TOPIC_CONFIG.shortlist),
    "lookahead": RuleDefaults(TOPIC_CONFIG.gamma, 0.035, TOPIC_CONFIG.shortlist),
    "future": RuleDefaults(0.025, 0.028, 4),
    "note": RuleDefaults(0.05, 0.05, 8),
    "note-drawn": RuleDefaults(0.05, 0.05, 8),
}


def get_rule_defaults(rule: Rule) -> RuleDefaults:
    """Return the default hyperparameters of the steering method named `rule`. Raises `ValueError` if it is unknown."""
    if rule not in RULE_DEFAULTS:
        raise ValueError(f"unknown rule {rule!r}; expected one of {', '.join(RULE_DEFAULTS)}")
    return RULE_DEFAULTS[rule]


def steer(
    lm: LanguageModel,
    goal: Goal | None = None,
    gamma: Setting = None,
    search: str | AnyFilter = "all",
    *,
    away: Goal | None = None,
    rule: Rule | None = None,
    nudge: Setting = None,
    positions: Literal["all", "reply"] = "all",
    hint: bool = False,
    real: bool = False,
    filters: Sequence[AnyFilter] = (),
    temperature: Setting = None,
    shortlist: int | None = None,
) -> Any:
    """Build a controlled-generation strategy that steers `lm` toward `goal`, such as a topic.

    Each step selects among the tokens of lowest energy:

        energy(token) = cost(token) - gamma * log p(token)

    p is the model's next-token probability, and the cost measures the distance from `goal`. A cost head is an attribute
    that `rage.cost_head` fits to example texts. A world model (`lm.world`) is a small network that predicts the
    decoder's whitened hidden states, called states below.

    Args:
        lm: The model to steer.
        goal: A phrase or a cost head; several with weights, `{"sea": 2, "war": 1}`; or a schedule keyed by the
            number of generated tokens, `{0: "sea", 40: "war"}`. A list has one goal per prompt. The rules "future"
            and "note" take phrases, vectors ([state_size] or [num_prompts, state_size]), or a cost on states: a
            function from states [batch, num_candidates, state_size] to costs [batch, num_candidates].
        gamma: The weight of -log p in the energy, a scalar or [num_prompts]. A lower value steers harder. By
            default 0.025, or 0.05 under the "note" rules. `hint` raises it slightly under the others.
        search: The candidate filter: `TopK(k)`, `TopP(mass)` or `Vocabulary()`, or a name such as "top-k:8",
            "nucleus:0.8" or "all".
        away: A phrase, a cost head, or several with weights, to steer away from.
        rule: The steering method. All except "nudged" need a world model.
            - "nudged": activation addition, with a negative cost (reward) for words similar to `goal`. The default,
              except for vectors and costs on states.
            - "lookahead": rewards the tokens that the world model predicts to lead to `goal`, a phrase.
            - "future": samples by the cost of the predicted mean future state. The cost is scaled down when the
              recent tokens are already close to `goal`.
            - "note": greedy one-step lookahead, by the cost of the predicted next state.
            - "note-drawn": the same lookahead, with sampling.
        nudge: The strength of the steering vector, a scalar or [num_prompts]. By default 0.3 for topics, and 0.45
            for cost heads or `away` alone, times min(1, 0.025 / gamma).
        positions: Where the steering vector is added. "reply" starts at the last prompt position, which predicts
            the first generated token. The other rules have no steering vector, and never change the prefill.
        hint: Whether to also prepend a line such as "Topic: sea." to the prompt.
        real: Under the "note" rules, whether to rescore the top candidates on the decoder's actual next states.
        filters: Logits processors, which are applied to the model's logits to give p.
        temperature: The T of the sampling distribution softmax(-energy / T). By default proportional to `gamma`, or 0
            (greedy) under "note".
        shortlist: The number of lowest-energy tokens to sample among, out of those that `search` keeps.

    Returns:
        An `EnergySearch`, the sampler that decodes by this energy. With `hint`, it is inside a `Hinted` wrapper, which
        prepends the topic line.
    """
    if not rule:
        rule = "future" if _is_state_space_goal(goal) else DEFAULT_RULE
    defaults = get_rule_defaults(rule)
    if real and not rule.startswith("note"):
        raise ValueError(
            f"rule is {rule!r}, which has no real state to rescore; real=True needs 'note' or 'note-drawn'"
        )
    if positions not in ("all", "reply"):
        raise ValueError(f"positions is {positions!r}; expected 'all' or 'reply'")
    if hint and not _is_text_goal(goal):
        raise ValueError(f"goal is {goal!r:.60}; hint=True needs a phrase or a list of phrases")
    if hint and gamma is None:
        gamma = defaults.hinted_gamma

    if rule == "nudged":
        # `select_config` returns the hyperparameters tuned for this kind of goal: topic, cost head, or `away` alone.
        config = _override_config(select_config(goal, away), gamma, nudge)
        sampler = build_default_search(lm, goal, away, config, parse_search(search), filters)
        sampler = sampler.replace(positions=positions)
    else:
        if away is not None or nudge is not None:
            raise ValueError(f"rule is {rule!r}, which takes neither `away` nor `nudge`; those need the rule 'nudged'")
        if goal is None or isinstance(goal, Mapping):
            raise ValueError(f"goal is {goal!r:.60}; the rule {rule!r} takes one goal for each prompt, without weights")
        gamma = defaults.gamma if gamma is None else gamma
        if rule == "lookahead":
            sampler = _build_lookahead_search(lm, goal, gamma)
        else:
            sampler = _build_state_search(lm, goal, gamma, rule, real)
        sampler = sampler.replace(search=parse_search(search), filters=(*sampler.filters, *filters))

    options = {"temperature": temperature, "shortlist": shortlist}
    overrides = {name: value for name, value in options.items() if value is not None}
    sampler = dataclasses.replace(sampler, **overrides)  # type: ignore[type-var]
    return Hinted(sampler, goal) if hint else sampler  # type: ignore[arg-type]


def _override_config(config: SteeringConfig, gamma: Setting, nudge: Setting) -> SteeringConfig:
    """Return `config` with `gamma` and `nudge` replaced, where those are not None.

    Decoding minimizes cost - `gamma` * log p, where the cost is negative for on-topic tokens. `nudge` is the strength
    of the steering vector that is added to the residual stream. If it is None, it becomes config.nudge * min(1,
    config.gamma / gamma), both from the original `config`, so that a large `gamma` weakens the steering vector as well
    as the cost.
    """
    gamma = validate_range("gamma", config.gamma if gamma is None else gamma, low=0)
    if nudge is None:
        attenuation = config.gamma / gamma.clip(min=config.gamma)
        nudge = config.nudge * attenuation
    return config._replace(gamma=gamma, nudge=nudge)


def _build_lookahead_search(lm: LanguageModel, goal: Any, gamma: Setting) -> EnergySearch:
    """Return the default rule's search without its steering vector, and with the topic predictor as its reward."""
    config = TOPIC_CONFIG
    cost = Paced(Weighted((LOOKAHEAD_COST_WEIGHT, lookahead_cost(lm, goal))), config.ease, config.memory)
    gamma = validate_range("gamma", gamma, low=0)
    return EnergySearch(
        Tactful(cost, config.gate, config.ramp),
        gamma.clip(min=MIN_GAMMA),
        filters=build_repetition_filters(lm, config),
        temperature=config.temperature_scale * gamma,
        shortlist=config.shortlist,
    )


def _build_state_search(lm: LanguageModel, goal: Any, gamma: Setting, rule: Rule, real: bool) -> EnergySearch:
    """Return the search of the rule "future", "note" or "note-drawn", whose cost is on predicted hidden states."""
    validate_cost_heads(lm, goal)  # Rejects a `CostHead` that was fitted on another decoder.
    state_cost = goal if callable(goal) else Direction(_encode_goal(lm, goal, rule))
    cost: Cost
    if rule == "future":
        cost = Paced(Predicted(lm.world.future, state_cost))
    else:
        cost = Predicted(lm.world.next_state, state_cost)
    return EnergySearch(
        cost,
        gamma,
        temperature=0.0 if rule == "note" else None,  # 0 is greedy, and None samples at the temperature `gamma`.
        rescore=Real(state_cost, lm.world.frame) if real else None,
        shortlist=RULE_DEFAULTS[rule].shortlist,
    )


def _encode_goal(lm: LanguageModel, goal: Any, rule: Rule) -> Any:
    """Return `goal` as a target for predicted hidden states, [state_size] or [num_prompts, state_size].

    `goal` is a phrase, a list with one phrase per prompt (whose vectors are stacked), or an array, which is only
    validated. A phrase's embedding matches the predictor that the steering method `rule` uses:

    - "future" uses `lm.world.future`, a small network that predicts the discounted mean of the future hidden states.
      The phrase is the mean of its tokens' rows in that network's embedding table.
    - "note" and "note-drawn" predict the next hidden state. The phrase is the mean of the decoder's whitened hidden
      states over its tokens.
    """
    if _is_text_goal(goal):
        encode = compute_future_goal if rule == "future" else compute_state_goal
        return encode_phrases(goal, lambda phrase: encode(lm, phrase))
    state_size = lm.world.future.table.shape[1]  # The predictor's token table, [vocab_size, state_size].
    if np.ndim(goal) not in (1, 2) or np.shape(goal)[-1] != state_size:
        raise ValueError(f"goal has shape {np.shape(goal)}; expected ({state_size},) or (num_prompts, {state_size})")
    return goal


def _is_state_space_goal(goal: Any) -> bool:
    """Return whether `goal` is defined only in the space of hidden states, so that steering needs their predictor.

    That holds for a target hidden state: an array, a list of numbers, or a list with one such vector per prompt. It
    also holds for a cost function on hidden states, unless it has a `target`: the precomputed steering vector and
    per-token rewards of `rage.cost_head`, which need no predictor.
    """
    if is_goal_list(goal):  # Any sequence except a string.
        return len(goal) > 0 and all(
            is_goal_list(entry) or isinstance(entry, np.ndarray | jax.Array | numbers.Real) for entry in goal
        )
    if isinstance(goal, np.ndarray | jax.Array):
        return True
    return callable(goal) and getattr(goal, "target", None) is None


def _is_text_goal(goal: Any) -> bool:
    """Return whether `goal` is a string or a sequence of strings."""
    return isinstance(goal, Sequence) and all(isinstance(phrase, str) for phrase in goal)
