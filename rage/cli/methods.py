"""Parsing of the --method and --metric arguments of `rage sweep`."""

import contextlib
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import rage


def parse_methods(lm: "rage.LanguageModel", method_specs: Sequence[str]) -> dict[str, Any]:
    """Return the `methods` argument of `rage.sweep` for the values of --method.

    Each of `method_specs` is NAME, NAME:STRENGTH,STRENGTH,... or a Python file that defines `methods(lm)`.
    """
    builtin_methods = _make_builtin_methods(lm)
    methods: dict[str, Any] = {}
    for spec in method_specs:
        if spec.endswith(".py"):
            new_methods = _load_definition(spec, "methods")(lm)
        else:
            new_methods = _parse_builtin_method(spec, builtin_methods)
        methods = _merge_disjoint(methods, new_methods)
    return methods


def parse_metrics(metric_specs: Sequence[str]) -> dict[str, Any]:
    """Return {column name: function from generated records to one number each} for the values of --metric.

    Each of `metric_specs` is a Python file that defines such a dict as `metrics`, or CLASSIFIER[:LABEL]. CLASSIFIER is
    a text classifier's Hub id or directory. The metric is the probability of the class LABEL, by default the last.
    """
    metrics: dict[str, Any] = {}
    for spec in metric_specs:
        if spec.endswith(".py"):
            new_metrics = _load_definition(spec, "metrics")
        else:
            has_label = ":" in spec and not Path(spec).is_dir()
            model_name, label = spec.rsplit(":", 1) if has_label else (spec, None)
            classifier = rage.Classifier(model_name, label)
            new_metrics = {classifier.label: classifier}
        metrics = _merge_disjoint(metrics, new_metrics)
    return metrics


def _parse_builtin_method(spec: str, builtin_methods: dict[str, Any]) -> dict[str, Any]:
    """Return {NAME: method} for a `spec` of the form NAME or NAME:STRENGTH,STRENGTH,..."""
    name, _, strength_list = spec.partition(":")
    if name not in builtin_methods:
        raise ValueError(f"unknown method {name!r}; expected a Python file or one of {', '.join(builtin_methods)}")
    method = builtin_methods[name]
    if not strength_list:
        return {name: method}
    if not isinstance(method, tuple):
        raise ValueError(f"the method {name} has no strength; expected --method {name}, got {spec!r}")
    make_strategy, _ = method
    return {name: (make_strategy, [_parse_strength(strength) for strength in strength_list.split(",")])}


def _make_builtin_methods(lm: "rage.LanguageModel") -> dict[str, Any]:
    """Return the methods that --method accepts by name, in the forms of the `methods` argument of `rage.sweep`."""
    top_10_sampler = rage.Sample(rage.TopK(10))

    def make_sampler_factory(filter_class: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda strength: rage.Sample(filter_class(strength))

    return {
        "greedy": rage.Greedy(),
        "temperature": (make_sampler_factory(rage.Temperature), [0.7, 1]),
        "top-k": (make_sampler_factory(rage.TopK), [10]),
        "top-p": (make_sampler_factory(rage.TopP), [0.9]),
        "min-p": (make_sampler_factory(rage.MinP), [0.1]),
        "typical": (make_sampler_factory(rage.Typical), [0.9]),
        "mirostat": (make_sampler_factory(rage.Mirostat), [3, 5]),
        "beams": (rage.Beam, [4]),
        "beam-sampling": (rage.BeamSample, [4]),
        "contrastive": (lambda alpha: rage.Contrastive(4, alpha), [0.6]),
        "dola": (lambda alpha: rage.dola(lm, alpha=alpha), [0.1]),
        "steer": (lambda goal, gamma: rage.steer(lm, goal, gamma), [0.025, 0.05]),
        "topic-prompt": lambda goal: rage.Hinted(top_10_sampler, goal),
        "guidance": (lambda goal, scale: rage.guidance(lm, goal, scale, top_10_sampler), [1.5, 2]),
        "activation": (lambda goal, strength: rage.activation_steering(lm, goal, strength, top_10_sampler), [0.5]),
    }


def _parse_strength(text: str) -> float:
    """Parse a hyperparameter value as an int if possible, which counts such as k require, and otherwise as a float."""
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            return number_type(text)
    raise ValueError(f"the strength {text!r} in --method is not a number")


def _load_definition(script_path: str, name: str) -> Any:
    """Execute the Python file `script_path` and return its global variable `name`."""
    namespace = runpy.run_path(script_path)
    if name not in namespace:
        raise ValueError(f"{script_path} does not define `{name}`")
    return namespace[name]


def _merge_disjoint(entries: dict[str, Any], new_entries: dict[str, Any]) -> dict[str, Any]:
    """Return the union of two dicts of methods or metrics. Raise `ValueError` if a name is in both."""
    duplicate_names = entries.keys() & new_entries.keys()
    if duplicate_names:
        raise ValueError(
            f"{min(duplicate_names)} is given twice; list a method once with all its strengths, as in top-p:0.8,0.95"
        )
    return entries | new_entries
