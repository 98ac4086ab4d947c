import functools
import json

import numpy as np
import pytest

import rage
from rage.evaluation.parameters import ParameterSerializer, find_changed_parameter

VECTOR = np.random.default_rng(0).normal(size=300).astype(np.float32)


def serialize_to_json(strategy):
    parameters = ParameterSerializer().serialize_strategy(strategy)
    return json.dumps({path: value for path, _, value in parameters}, allow_nan=False)


def compare_strategies(stored, current):
    parameters = ParameterSerializer().serialize_strategy(current)
    return find_changed_parameter(json.loads(serialize_to_json(stored)), parameters, 0.01)


def scale_logits(logits, history, scale=1, offset=0):
    return logits * scale + offset


def create_scaling_filter(scale):
    return lambda logits, history: logits * scale


class ScalingFilter:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, logits, history):
        return logits * self.scale


@pytest.mark.parametrize(
    ("create_strategy", "values"),
    [
        (lambda lm, num_beams: rage.Beam(num_beams), (4, 5)),
        (lambda lm, cls: cls(4), (rage.Beam, rage.BeamSample)),
        (lambda lm, cls: rage.Sample(cls(0.5)), (rage.TopP, rage.MinP)),
        (lambda lm, p: rage.Sample(rage.TopP(p)), (0.9, 0.901)),
        (lambda lm, count: rage.Sample(*[rage.Temperature(0.9)] * count), (1, 2)),
        (lambda lm, token: rage.Sample(rage.Ban([token])), (5, 6)),
        (lambda lm, goal: rage.Hinted(rage.Greedy(), goal), ("sea", "war")),
        (lambda lm, alpha: rage.dola(lm, alpha=alpha), (0.1, 0.11)),
        (lambda lm, goal: rage.steer(lm, goal), ("sea", "war")),
        (lambda lm, goal: rage.steer(lm, goal, rule="future"), ("sea", "war")),
        (lambda lm, goal: rage.guidance(lm, goal, 2, rage.Greedy()), ("sea", "war")),
        (lambda lm, strength: rage.activation_steering(lm, "sea", strength, rage.Greedy()), (0.5, 0.52)),
        (lambda lm, layer: rage.Using(lm.decoder.editing(layer, rage.Nudge(VECTOR)), rage.Greedy()), (0, 1)),
        (lambda lm, scale: rage.Sample(create_scaling_filter(scale)), (2, 3)),
        (lambda lm, scale: rage.Sample(functools.partial(scale_logits, scale=scale)), (2, float("inf"))),
        (lambda lm, name: rage.Sample(functools.partial(scale_logits, **{name: 2})), ("scale", "offset")),
        (lambda lm, scale: rage.Sample(ScalingFilter(scale)), (2, 3)),
    ],
)
def test_find_changed_parameter_accepts_only_equal_strategies(mini, create_strategy, values):
    stored = create_strategy(mini, values[0])
    assert compare_strategies(stored, create_strategy(mini, values[0])) is None
    assert compare_strategies(stored, create_strategy(mini, values[1]))


def test_find_changed_parameter_detects_other_weights(mini, tang):
    assert compare_strategies(rage.Using(mini.model, rage.Greedy()), rage.Using(tang.model, rage.Greedy()))


def test_find_changed_parameter_tolerates_rounding_but_not_permutation():
    noise = np.random.default_rng(1).normal(scale=1e-3, size=VECTOR.shape)
    assert compare_strategies(rage.Nudge(VECTOR), rage.Nudge(VECTOR + noise)) is None
    assert "Nudge.vector" in compare_strategies(rage.Nudge(VECTOR), rage.Nudge(VECTOR[::-1]))


def test_find_changed_parameter_ignores_internal_names_and_appended_fields():
    class Original(rage.Filter):
        __module__ = "rage.original"
        strength: float = rage.setting()

    class Renamed(rage.Filter):
        __module__ = "rage.renamed"
        scale: float = rage.setting()
        appended: int = rage.static(default=0)

    assert compare_strategies(rage.Sample(Original(2)), rage.Sample(Renamed(2))) is None
    assert compare_strategies(rage.Sample(Original(2)), rage.Sample(Renamed(3)))


def test_serialize_strategy_stores_only_public_names(mini):
    strategies = [rage.steer(mini, "sea"), rage.steer(mini, "sea", rule="note", real=True), rage.dola(mini)]
    values = json.loads(serialize_to_json(strategies)).values()
    names = {value for value in values if isinstance(value, str) and value.isidentifier()}
    checkpoint_keys = {"params", "token", "hidden", "shortcut", "output", "kernel", "bias"}
    assert names - {*rage.__all__, *checkpoint_keys, mini.revision} <= {"array", "partial", "apply", "all"}
