"""The settings that a sweep's manifest describes. Both the planner and the reader of results enumerate them here.

A setting is a method's name followed by its hyperparameters: (method, strength) for user-defined methods, and
(search, gamma, temperature) for the default grid, where each search set is a method.
"""

import itertools
from collections.abc import Mapping
from typing import Any

from rage.evaluation.summary import METHOD_COLUMNS, STEER_COLUMNS, SweepSetting

UNSTEERED = "unsteered"  # The name of the baseline method.


def get_setting_columns(axes: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the record keys that identify a setting of the sweep with these `axes`."""
    return METHOD_COLUMNS if "methods" in axes else STEER_COLUMNS


def list_settings(axes: Mapping[str, Any]) -> list[SweepSetting]:
    """Return each setting in the order of `axes`. A hyperparameter that does not apply is None.

    `axes` is {"methods": {name: strengths or None}}, or has the lists "searches", "gammas" and "temperatures".
    """
    if "methods" in axes:
        hyperparameter_axes = {name: [strengths or [None]] for name, strengths in axes["methods"].items()}
    else:
        hyperparameter_axes = {
            name: [[None] if name == UNSTEERED else axes["gammas"], axes["temperatures"]] for name in axes["searches"]
        }
    return [
        (name, *hyperparameters)
        for name, method_axes in hyperparameter_axes.items()
        for hyperparameters in itertools.product(*method_axes)
    ]
