"""Conversion of `steer`'s `goal` and `away` arguments to the arrays of the default rule.

The arguments nest three levels, each optional: a list has one entry per prompt; a dict with integer keys has one
entry per stage, keyed by the number of generated tokens at which the stage starts; and a dict with phrases or cost
heads as keys has a weight for each.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rage.core.pytree import find_nodes, validate_range
from rage.models.model_directory import compute_fingerprint
from rage.steering.cost_head import CostHead
from rage.steering.phrase_target import get_phrase_target
from rage.steering.targets import SteeringTarget
from rage.text.language_model import LanguageModel

PADDING_START = 2**30  # The start of a padding stage, which no sequence reaches.
MAX_WEIGHT = 100


class GoalSchedule(NamedTuple):
    """The targets of all stages. With one goal per prompt, each array has a leading axis [num_prompts]."""

    starts: np.ndarray  # [num_stages], in generated tokens.
    target: SteeringTarget  # Each field is concatenated over the stages.


@jax.core.eval_context()  # Runs eagerly even under a caller's `jit`, because NumPy needs concrete arrays.
def build_schedule(lm: LanguageModel, goal: Any, away: Any) -> GoalSchedule:
    """Convert what to steer toward (`goal`) and away from (`away`) to the arrays that steered decoding reads.

    Each is None, a phrase, a `CostHead` (an attribute fitted to example texts), or a dict of those with weights. `goal`
    may also be a dict of stages, such as `{0: "sea", 40: "war"}`, keyed by the number of generated tokens at which each
    starts. If either is a list with one entry per prompt, all arrays get a leading axis [num_prompts], and prompts with
    fewer stages are padded with stages that never start.

    Returns:
        starts: The generated-token count at which each stage starts, [num_stages].
        target: The steering vector for the residual stream, and the ids and amounts of the tokens that decoding rewards
            and penalizes. Each field has the stages' 1-D arrays end to end, [num_stages * field_size].
    """
    list_lengths = [len(argument) for argument in (goal, away) if is_goal_list(argument)]
    if len(set(list_lengths)) > 1 or 0 in list_lengths:
        raise ValueError(f"the lists in goal and away have lengths {list_lengths}; expected one for each prompt")
    num_rows = max(list_lengths, default=1)
    goals = goal if is_goal_list(goal) else [goal] * num_rows
    away_goals = away if is_goal_list(away) else [away] * num_rows
    pairs = list(zip(goals, away_goals, strict=True))

    # Prompts with the same pair are processed once. Dicts are unhashable, so they are compared by identity.
    row_keys = [tuple(entry if isinstance(entry, str) else id(entry) for entry in pair) for pair in pairs]
    unique_pairs = dict(zip(row_keys, pairs, strict=True))
    stages_by_key = {key: _build_stages(lm, *pair) for key, pair in unique_pairs.items()}
    num_stages = max(map(len, stages_by_key.values()))
    schedules_by_key = {key: _concatenate_stages(stages, num_stages) for key, stages in stages_by_key.items()}
    schedules = [schedules_by_key[key] for key in row_keys]
    if not list_lengths:
        return schedules[0]
    return jax.tree.map(lambda *rows: np.stack(rows), *schedules)


def _concatenate_stages(stages: dict[int, SteeringTarget], num_stages: int) -> GoalSchedule:
    """Concatenate the steering targets `stages` field by field, and pad to `num_stages` so that prompts can be stacked.

    A target is a tuple of fixed-size 1-D arrays: a steering vector, and the ids and amounts of the tokens to reward and
    penalize. Each field of the result is flat, [num_stages * field_size], and its starts are [num_stages].

    `stages` is keyed by the number of generated tokens at which each takes effect. The padding repeats `stages[0]`,
    which must exist, with a start that no sequence reaches.
    """
    num_padding = num_stages - len(stages)
    starts = list(stages) + [PADDING_START] * num_padding
    targets = list(stages.values()) + [stages[0]] * num_padding
    fields = [np.concatenate(arrays) for arrays in zip(*targets, strict=True)]
    return GoalSchedule(np.array(starts), SteeringTarget(*fields))


def _build_stages(lm: LanguageModel, goal: Any, away: Any) -> dict[int, SteeringTarget]:
    """Return one prompt's steering targets, keyed in ascending order by the generated-token count where each starts.

    A `SteeringTarget` is a vector [hidden_size] to add to the residual stream, and per-token rewards and penalties,
    which decoding adds to and subtracts from the scores of candidate tokens. The result always has the key 0, and a
    stage with nothing to steer by gets a target with no effect.

    Args:
        lm: The model to steer.
        goal: What to steer toward: None, a phrase, a `CostHead` (an attribute fitted to example texts), or a dict of
            those with weights. A dict such as `{0: "sea", 40: "war"}` has one such goal per starting count.
        away: What to steer away from, in the same forms but without stages. It joins each stage with negated weights.
    """
    has_stages = isinstance(goal, Mapping) and len(goal) > 0 and all(isinstance(key, int) for key in goal)
    goals_by_start = goal if has_stages else {0: goal}
    # `PADDING_START` is reserved for padding stages, which never start.
    validate_range("a goal's start", list(goals_by_start), low=0, high=PADDING_START - 1, dtype=np.int32)
    away_terms = [(target, -weight) for target, weight in _get_weighted_targets(lm, away)]
    terms_by_start = {
        start: _get_weighted_targets(lm, goals_by_start.get(start)) + away_terms
        for start in sorted({0, *goals_by_start})
    }
    if not any(terms_by_start.values()):
        raise ValueError(f"goal is {goal!r:.60} and away is {away!r:.60}; steering needs a goal in at least one")
    # A zero vector, with no rewards, no penalties and no multi-token words to complete.
    empty_target = SteeringTarget.create(np.zeros(lm.decoder.config.hidden_size), {}, {}, [])
    # `from_weighted` sums the weighted vectors, and gives each token its largest weighted reward and penalty.
    return {
        start: SteeringTarget.from_weighted(terms) if terms else empty_target for start, terms in terms_by_start.items()
    }


def _get_weighted_targets(lm: LanguageModel, goal: Any) -> list[tuple[SteeringTarget, float]]:
    """Return a (steering target, weight) pair for each phrase or cost head in `goal`.

    `goal` is None, a phrase, a `CostHead` (a property such as sentiment, fitted to example texts), or a dict from those
    to weights. A `SteeringTarget` is a vector [hidden_size] to add to the residual stream, and per-token rewards and
    penalties, which decoding adds to and subtracts from the scores of candidate tokens. It is computed for a phrase,
    and stored in a cost head.

    A negative weight steers away, and is divided by the largest positive weight, if any, so that only ratios matter.
    Positive weights are returned unchanged, and are normalized when the targets are merged.
    """
    if goal is None:
        return []
    weights_by_goal = {goal: 1} if isinstance(goal, str | CostHead) else goal
    if not isinstance(weights_by_goal, Mapping) or not all(isinstance(key, str | CostHead) for key in weights_by_goal):
        raise ValueError(f"a goal is {goal!r:.60}; expected a phrase, a cost head, or a dict of those with weights")
    weights = np.ravel(validate_range("a goal's weight", list(weights_by_goal.values()), -MAX_WEIGHT, MAX_WEIGHT))
    max_positive_weight = weights.max(initial=0) or 1
    return [
        (_get_target(lm, key), float(weight / max_positive_weight if weight < 0 else weight))
        for key, weight in zip(weights_by_goal, weights, strict=True)
    ]


def _get_target(lm: LanguageModel, goal: str | CostHead) -> SteeringTarget:
    """Return the `SteeringTarget` computed for the topic phrase `goal`, or the one stored in the `CostHead` `goal`.

    A `SteeringTarget` is a vector [hidden_size] to add to the residual stream, and per-token rewards and penalties,
    which decoding adds to and subtracts from the scores of candidate tokens. A `CostHead` is the object that
    `rage.cost_head` fits to example texts of a property such as sentiment. In the error, 'nudged' is the default value
    of `steer`'s argument `rule`.
    """
    if isinstance(goal, str):
        return get_phrase_target(lm, goal)
    if goal.target is None or goal.decoder is None:
        raise ValueError(
            f"this cost head was not fitted by rage.cost_head on {lm.name}, so it has no steering vector for the "
            "rule 'nudged'"
        )
    validate_cost_heads(lm, goal)  # Raises unless `goal.decoder` is the hash of the weights of `lm`.
    return goal.target


def validate_cost_heads(lm: LanguageModel, goal: Any) -> None:
    """Raise `ValueError` if a `CostHead` (a fitted probe) in the pytree `goal` was fitted on another decoder.

    `head.decoder` is the fingerprint of that decoder. A head without one is accepted.
    """
    for head in find_nodes(goal, CostHead):
        with jax.core.eval_context():  # The fingerprint needs concrete values, even under a caller's `jit`.
            is_compatible = head.decoder is None or head.decoder == compute_fingerprint(lm.decoder)
        if not is_compatible:
            raise ValueError(
                f"this cost head was not fitted on {lm.name}, but on the decoder with fingerprint {head.decoder}; "
                "fit one with rage.cost_head on this model"
            )


def is_goal_list(goal: Any) -> bool:
    """Return whether the steering argument `goal` is a non-string sequence, as for one entry per prompt."""
    return isinstance(goal, Sequence) and not isinstance(goal, str)
