"""`jax.jit` with a bound on the number of cached executables.

JAX caches thousands of executables. On a CPU, one that contains an entire model takes about 400 memory maps, and
Linux aborts a process at 65,530. Each trace is therefore charged an estimate of its memory maps. When the total
exceeds `MAX_MEMORY_MAPS`, all executables are evicted, and those still in use are recompiled on their next call.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from rage.core.profile import get_profile

MAX_MEMORY_MAPS = 24_000
MAPS_PER_MODEL_FUNCTION = 400  # Estimated memory maps of an executable that contains an entire model.
MAPS_PER_SMALL_FUNCTION = 25  # Estimated memory maps of any other executable.

JITTED_FUNCTION_NAMES: set[str] = set()  # `compile_in_stages` splits a jaxpr at the calls of these functions.


class _ActiveTrace(NamedTuple):
    """A function that `bounded_jit` is tracing, and the `runs_model` flag that it was decorated with."""

    jitted_function: Any
    runs_model: bool


# Nested jitted functions are inlined, so only the outermost one produces an executable. None outside any trace.
_outermost_trace = contextvars.ContextVar[_ActiveTrace | None]("outermost_trace", default=None)

# Pairs of a traced jitted function and the running total of memory maps, including those of its executable.
_memory_map_log: list[tuple[Any, int]] = []


@contextlib.contextmanager
def use_full_precision() -> Iterator[None]:
    """Make float32 matrix products use float32, unless the user has set `jax_default_matmul_precision`.

    It is also a function decorator.
    """
    user_precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    with jax.default_matmul_precision(user_precision or get_profile().matmul_precision):
        yield


def bounded_jit[T](runs_model: bool = True, **jit_options: Any) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Return a decorator like `jax.jit` that traces at full precision and counts toward `MAX_MEMORY_MAPS`.

    Each compiled executable holds memory maps (`mmap` regions), of which Linux allows 65,530 per process. When the
    estimated total exceeds `MAX_MEMORY_MAPS`, all executables are evicted, and recompiled on their next call.

    Args:
        runs_model: Whether the function runs an entire model. If not, its executable takes few memory maps.
        **jit_options: Keyword arguments for `jax.jit`.
    """

    def decorate_function(function: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(function)
        def trace_function(*args: Any, **kwargs: Any) -> Any:
            """Trace `function` at full precision. Only an outermost trace becomes an executable and is counted."""
            outermost_trace = _outermost_trace.get()
            if outermost_trace is None:
                outermost_trace = _ActiveTrace(jitted_function, runs_model)
                _record_memory_maps(jitted_function, MAPS_PER_MODEL_FUNCTION if runs_model else MAPS_PER_SMALL_FUNCTION)
            reset_token = _outermost_trace.set(outermost_trace)
            try:
                with use_full_precision():
                    return function(*args, **kwargs)
            finally:
                _outermost_trace.reset(reset_token)

        @functools.wraps(function)
        def call_jitted(*args: Any, **kwargs: Any) -> Any:
            outermost_trace = _outermost_trace.get()
            if outermost_trace is None:
                if _count_memory_maps() > MAX_MEMORY_MAPS:
                    _evict_executables()
            elif runs_model and not outermost_trace.runs_model:
                # The enclosing trace was counted as small but inlines a model, as when a sampler runs a lookahead.
                _record_memory_maps(outermost_trace.jitted_function, MAPS_PER_MODEL_FUNCTION)
            return jitted_function(*args, **kwargs)

        jitted_function = jax.jit(trace_function, **jit_options)
        JITTED_FUNCTION_NAMES.add(function.__name__)
        vars(call_jitted).update(lower=jitted_function.lower, eval_shape=jitted_function.eval_shape)
        return call_jitted

    return decorate_function


def _count_memory_maps() -> int:
    """Return the estimated number of `mmap` regions held by the executables that `bounded_jit` has cached."""
    if not _memory_map_log:
        return 0
    _, cumulative_maps = _memory_map_log[-1]
    return cumulative_maps


def _record_memory_maps(jitted_function: Any, num_maps: int) -> None:
    """Add `num_maps`, the estimate for a new executable of `jitted_function`, to the total."""
    if get_profile().limits_memory_maps:
        _memory_map_log.append((jitted_function, _count_memory_maps() + num_maps))


def _evict_executables() -> None:
    """Clear the in-memory compilation cache of each function that `bounded_jit` has traced, and reset the log."""
    for jitted_function in {function for function, _ in _memory_map_log}:
        jitted_function.clear_cache()
    _memory_map_log.clear()
