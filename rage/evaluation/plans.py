"""Plans a sweep: names its methods, and builds the strategy for each goal and setting.

A method is a named factory `(goal, *hyperparameters) -> strategy`. A user-defined method has one hyperparameter, its
strength. The default grid has one method per search set, with the hyperparameters gamma and temperature.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rage.core.defaults import DEFAULT_GAMMAS, DEFAULT_RULE, DEFAULT_SEARCHES, Rule
from rage.core.profile import get_profile
from rage.core.pytree import Node, validate_range
from rage.core.types import Strategy
from rage.evaluation.summary import SweepSetting
from rage.evaluation.sweep_axes import UNSTEERED
from rage.sampling.chain import AnyFilter, Chain
from rage.sampling.samplers import Sample
from rage.sampling.truncation import Temperature, TopK, TopP
from rage.steering.default_rule import TOPIC_CONFIG, build_repetition_filters
from rage.steering.search_sets import format_search, parse_search
from rage.steering.steer import get_rule_defaults, steer
from rage.text.language_model import LanguageModel
from rage.text.prompt import as_list

type StrategyFactory = Callable[..., Any]  # (goal, *hyperparameters) -> strategy


class SteerOptions(NamedTuple):
    """The arguments of `sweep` that configure the default grid. None selects the default."""

    gammas: Sequence[float] | None
    searches: Sequence[str | AnyFilter] | None
    temperatures: Sequence[float] | None
    rule: Rule | None
    hint: bool


class Plan(NamedTuple):
    """The methods of a sweep.

    Attributes:
        axes: The method names and hyperparameter values as the manifest stores them; see `list_settings`.
        factories: The strategy factory of each method, by name.
    """

    axes: dict[str, Any]
    factories: dict[str, StrategyFactory]

    def build_strategy(self, goal: str | None, setting: SweepSetting) -> Any:
        """Build the strategy for `goal` and `setting`, a method's name followed by its hyperparameter values."""
        name, *hyperparameters = setting
        return self.factories[name](goal, *hyperparameters)


def create_plan(
    lm: LanguageModel,
    methods: Mapping[str, Any] | None,
    steer_options: SteerOptions,
    baseline: bool | None,
    has_goals: bool,
    texts_per_setting: int,
) -> Plan:
    """Return the plan for the arguments of `sweep`: the user's `methods` or, if that is None, the default grid."""
    if methods is None:
        return Plan(*_define_steer_methods(lm, steer_options, baseline is not False, texts_per_setting))
    for name, value in steer_options._asdict().items():
        is_set = bool(value) if name == "hint" else value is not None
        if is_set:
            raise ValueError(f"{name} is {value!r:.60}, but it applies only to the default grid; set it in a method")
    return Plan(*_define_user_methods(lm, methods, bool(baseline), has_goals))


def deduplicate_axis(name: str, values: Iterable[Any]) -> list[Any]:
    """Return the distinct `values` in their original order. Raise if the parameter `name` has no values."""
    distinct_values = list(dict.fromkeys(values))
    if not distinct_values:
        raise ValueError(f"{name} is empty; a sweep needs at least one value")
    return distinct_values


def _define_steer_methods(
    lm: LanguageModel, options: SteerOptions, has_baseline: bool, texts_per_setting: int
) -> tuple[dict[str, Any], dict[str, StrategyFactory]]:
    """Return the axes of the default grid, and a strategy factory per search set.

    `texts_per_setting` only determines whether each search set is compiled separately.
    """
    rule = options.rule or DEFAULT_RULE
    gammas = _parse_float_axis("gammas", options.gammas, DEFAULT_GAMMAS)
    temperatures = _parse_float_axis("temperatures", options.temperatures, default=(1.0,))
    validate_range("the temperature", temperatures, low=0)
    searches = as_list(DEFAULT_SEARCHES if options.searches is None else options.searches)
    baseline_names = [UNSTEERED] if has_baseline else []
    names = deduplicate_axis("searches", [*baseline_names, *map(format_search, searches)])

    # A program specialized to one filter is faster, which amortizes its compilation only over a full batch.
    fills_batch = len(gammas) * len(temperatures) * texts_per_setting >= get_profile().max_batch_size
    compiles_separately = fills_batch or len(searches) == 1

    def build_strategy(name: str, goal: str, gamma: float | None, temperature: float) -> Any:
        if name == UNSTEERED:
            return _create_baseline_sampler(lm, rule, Temperature(temperature))
        search = parse_search(name) if compiles_separately else _convert_to_traced_search(parse_search(name))
        return steer(lm, goal, gamma, search, rule=rule, hint=options.hint, filters=[Temperature(temperature)])

    axes = {"gammas": gammas, "searches": names, "temperatures": temperatures, "rule": rule, "hint": options.hint}
    return axes, {name: functools.partial(build_strategy, name) for name in names}


def _parse_float_axis(name: str, values: Sequence[float] | None, default: Sequence[float]) -> list[float]:
    """Return the distinct values of the parameter `name` as a list of floats. A scalar counts as one value."""
    return deduplicate_axis(name, np.ravel(default if values is None else values).astype(float).tolist())


def _convert_to_traced_search(search: AnyFilter) -> Chain:
    """Express the candidate filter `search` (top-k, top-p or none) as top-k then top-p, with traced k and p.

    All filters then have one pytree structure, and compile once. k = 0 and p = 1 disable their stage. `TopK` traces a
    NumPy integer, whereas a Python int would be static.
    """
    k = search.static_k if isinstance(search, TopK) else 0
    p = search.p if isinstance(search, TopP) else 1
    return Chain(TopK(np.int32(k or 0)), TopP(p))


def _create_baseline_sampler(lm: LanguageModel, rule: Rule, *filters: AnyFilter) -> Sample:
    """Return unsteered sampling with the penalties, temperature and top-k of `rule`, after `filters`.

    Their effect on perplexity is then not attributed to steering.
    """
    if rule in ("nudged", "lookahead"):
        filters = *filters, *build_repetition_filters(lm, TOPIC_CONFIG), Temperature(TOPIC_CONFIG.temperature_scale)
    return Sample(*filters, TopK(get_rule_defaults(rule).shortlist))


def _define_user_methods(
    lm: LanguageModel, methods: Mapping[str, Any], has_baseline: bool, has_goals: bool
) -> tuple[dict[str, Any], dict[str, StrategyFactory]]:
    """Return the axes {"methods": {name: strengths or None}}, and a factory `(goal, strength)` per method."""
    if has_baseline and isinstance(methods, Mapping):
        methods = {UNSTEERED: _create_baseline_sampler(lm, DEFAULT_RULE), **methods}
    if not isinstance(methods, Mapping) or not methods or not all(isinstance(name, str) for name in methods):
        raise ValueError(f'methods is {methods!r:.60}; methods need names, as in {{"beams": rage.Beam(4)}}')
    strengths_by_name: dict[str, list[Any] | None] = {}
    factories: dict[str, StrategyFactory] = {}
    for name, entry in methods.items():
        is_pair = isinstance(entry, tuple) and len(entry) == 2
        method, strengths = entry if is_pair else (entry, None)
        strengths_by_name[name] = None if strengths is None else _parse_strengths(name, strengths)
        factories[name] = functools.partial(_build_user_strategy, name, method, has_goals)
    return {"methods": strengths_by_name}, factories


def _parse_strengths(method_name: str, strengths: Any) -> list[Any]:
    """Return the distinct `strengths` as Python scalars, which JSON can store. A scalar counts as one value."""
    if np.isscalar(strengths):
        strengths = [strengths]
    return deduplicate_axis(f"strengths of {method_name!r}", (np.asarray(strength).item() for strength in strengths))


def _build_user_strategy(name: str, method: Any, has_goals: bool, goal: str | None, strength: Any) -> Any:
    """Return the strategy of the user's `method`, called `name`, for one goal and strength.

    A strategy or a sampler function is returned as is. A factory gets `strength` unless that is None, preceded by
    `goal` if its first parameter has that name or if a required argument would otherwise be missing.
    """
    strength_arguments = [] if strength is None else [strength]
    is_strategy = not callable(method) or (isinstance(method, Node | Strategy) and not isinstance(method, type))
    parameters = [] if is_strategy else list(inspect.signature(method).parameters.values())
    num_required = sum(
        parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL for parameter in parameters
    )
    has_goal_parameter = bool(parameters) and parameters[0].name == "goal"
    # A sampler function takes PRNG keys and the context of the decode step.
    is_sampler_function = num_required == 2 and not has_goal_parameter
    if strength is None and (is_strategy or is_sampler_function):
        return method
    if is_strategy or num_required > len(strength_arguments) + 1:
        raise ValueError(
            f"methods[{name!r}] must be a function of the goal, or a pair of a function and its strengths; "
            f"got {method!r:.60} with strength {strength!r}"
        )
    if num_required <= len(strength_arguments) and not has_goal_parameter:
        return method(*strength_arguments)
    if not has_goals:
        raise ValueError(f"methods[{name!r}] takes a goal, but goals is None; expected at least one goal")
    return method(goal, *strength_arguments)
