"""Timing of competing implementations."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import jax


def time_call(function: Callable[[], Any]) -> float:
    """Return the seconds that `function()` takes, including any JAX computation that it dispatches."""
    time.sleep(0.02)  # The previous function's threads keep spinning briefly.
    start_time = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start_time


def measure_best_times(
    functions: Mapping[str, Callable[[], Any]], round_count: int, time_budget: float = 4.0
) -> dict[str, float]:
    """Return each function's minimum time in seconds. The functions alternate, so all see the same machine noise.

    Args:
        functions: The functions to time, by name.
        round_count: The maximum number of rounds.
        time_budget: A function is skipped once its calls after the first have taken this many seconds.
    """
    durations: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(round_count):
        for name, function in functions.items():
            if sum(durations[name][1:]) < time_budget:
                durations[name].append(time_call(function))
    return {name: min(samples) for name, samples in durations.items()}
