"""Run a pure function as a sequence of separately compiled stages.

A decoder calls one jitted block for each layer. `jax.jit` would inline and compile each of those calls.
`compile_in_stages` traces the function and splits its jaxpr at each call of a `bounded_jit` function, so that all
layers share one executable, which compiles in a tenth of the time. The function needs no code for this, and neither
does a model that wraps a decoder.
"""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.extend import core

from rage.core.jit import JITTED_FUNCTION_NAMES, bounded_jit, use_full_precision
from rage.core.profile import get_profile

MAX_CACHED_PLANS = 512
MIN_MODEL_EQUATIONS = 1000  # A stage with this many equations counts as an entire model in `bounded_jit`.
# On a CPU, these options save a third of the compile time, and the executables are as fast. XLA_FLAGS overrides them.
CPU_COMPILER_OPTIONS = {
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}

_compile_executor = ThreadPoolExecutor(1)
# Its jaxpr is a new object whenever `jit` would trace again: under another JAX setting, or after `jax.clear_caches`.
_trace_probe = jax.jit(lambda: None)


class _Stage(NamedTuple):
    """A jitted function, and the indices of its arguments and results in the list of values of a `_Plan`."""

    function: Any
    input_indices: list[int]
    output_indices: list[int]


def compile_in_stages[T](function: Callable[..., T], donated_argument: int | None = None) -> Callable[..., T]:
    """Return `function`, whose arguments are pytrees of arrays, compiled stage by stage. Call it outside `jit`.

    Args:
        function: A pure function.
        donated_argument: The index of an argument whose buffers each stage may reuse after their last use.

    Returns:
        A function with the additional keyword `fuse`. Calls with `fuse=True` are counted for each shape, and a shape
        with many of them gets a single executable, which compiles in the background.
    """

    @functools.lru_cache(MAX_CACHED_PLANS)
    def create_plan(structure: Any, types: tuple[Any, ...], trace_token: Any) -> _Plan:
        arguments = jax.tree.unflatten(structure, types)
        with use_full_precision():
            jaxpr, output_shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        is_donated = [
            index == donated_argument for index, argument in enumerate(arguments) for _ in jax.tree.leaves(argument)
        ]
        return _Plan(jaxpr, is_donated, jax.tree.structure(output_shapes))

    def run_stages(*arguments: Any, fuse: bool = False) -> T:
        arrays, structure = jax.tree.flatten(arguments)
        return create_plan(structure, _get_types(arrays), _trace_probe.trace().jaxpr).run(arrays, fuse)

    return run_stages


def _get_types(arrays: list[Any]) -> tuple[Any, ...]:
    """Return the type of each array. One device skips the sharding lookup of `jax.typeof`, which is slow."""
    if jax.device_count() > 1:
        return tuple(map(jax.typeof, arrays))
    return tuple(getattr(array, "aval", None) or jax.typeof(array) for array in arrays)


class _Plan:
    """The stages of one jaxpr, which read and write a list of values: its arguments, constants and intermediates."""

    def __init__(self, jaxpr: core.Jaxpr, is_donated: list[bool], output_structure: Any) -> None:
        self._jaxpr = jaxpr
        self._is_donated = is_donated
        self._output_structure = output_structure
        self._call_count = 0
        self._fused_compilation: Future[Any] | None = None
        self._initial_values: list[Any] = []
        self._value_indices: dict[core.Var, int] = {}
        self._get_indices(jaxpr.invars)  # The arguments come first.
        for index, constant in zip(self._get_indices(jaxpr.constvars), jaxpr.consts, strict=True):
            self._initial_values[index] = constant
        self._stages = [
            _Stage(function, self._get_indices(inputs), self._get_indices(outputs))
            for function, inputs, outputs in _split_jaxpr(jaxpr, set(itertools.compress(jaxpr.invars, is_donated)))
        ]
        self._output_indices = self._get_indices(jaxpr.outvars)

    def run(self, arguments: list[Any], fuse: bool) -> Any:
        """Return the result of the function for the flat `arguments`."""
        if fuse and self._update_fusion(arguments, get_profile().steps_before_fusion):
            return jax.tree.unflatten(self._output_structure, self._fused_function(*arguments))
        values = arguments + self._initial_values[len(arguments) :]
        for function, input_indices, output_indices in self._stages:
            outputs = function(*[values[index] for index in input_indices])
            for index, output in zip(output_indices, outputs, strict=True):
                values[index] = output
        return jax.tree.unflatten(self._output_structure, [values[index] for index in self._output_indices])

    def _update_fusion(self, arguments: list[Any], calls_before_fusion: int) -> bool:
        """Count a call, start the fused compilation halfway to `calls_before_fusion`, and return whether to use it.

        The switch happens at a fixed call and not when the compilation ends, because the two forms may round
        differently: a script must repeat its results, and all hosts must run the same executable.
        """
        self._call_count += 1
        if len(self._stages) == 1 or self._call_count <= calls_before_fusion // 2:
            return False
        if self._fused_compilation is None:
            self._fused_compilation = _compile_executor.submit(self._fused_function.lower(*arguments).compile)
        if self._call_count <= calls_before_fusion:
            return False
        self._fused_compilation.result()
        return True

    @functools.cached_property
    def _fused_function(self) -> Any:
        jaxpr = self._jaxpr
        return _jit_jaxpr(jaxpr, _select_donations(jaxpr.invars, self._is_donated, jaxpr.outvars), "fused_stages")

    def _get_indices(self, atoms: Sequence[Any]) -> list[int]:
        """Return the index of each variable or literal in the list of values, and append those that are new."""
        indices = []
        for atom in atoms:
            index = len(self._initial_values)
            if isinstance(atom, core.Literal):
                self._initial_values.append(atom.val)
            elif (index := self._value_indices.setdefault(atom, index)) == len(self._initial_values):
                self._initial_values.append(None)
            indices.append(index)
        return indices


def _split_jaxpr(jaxpr: core.Jaxpr, donated_variables: set[core.Var]) -> Iterator[tuple[Any, list[Any], list[Any]]]:
    """Yield the jitted function, inputs and outputs of each stage: a `bounded_jit` call, or the equations between."""

    def list_variables(atoms: Any) -> list[core.Var]:
        return [atom for atom in atoms if not isinstance(atom, core.Literal)]

    def is_stage_call(equation: core.JaxprEqn) -> bool:
        return equation.primitive.name == "jit" and equation.params["name"] in JITTED_FUNCTION_NAMES

    remaining_uses = collections.Counter(list_variables(jaxpr.outvars))
    remaining_uses.update(variable for equation in jaxpr.eqns for variable in list_variables(equation.invars))
    for call, group in itertools.groupby(jaxpr.eqns, lambda equation: is_stage_call(equation) and id(equation)):
        equations = list(group)
        used_variables = [variable for equation in equations for variable in list_variables(equation.invars)]
        remaining_uses.subtract(used_variables)
        outputs = [variable for equation in equations for variable in equation.outvars]
        if call:
            inputs, stage_jaxpr, name = equations[0].invars, equations[0].params["jaxpr"], equations[0].params["name"]
        else:
            local_variables = set(outputs)
            inputs = [variable for variable in dict.fromkeys(used_variables) if variable not in local_variables]
            outputs = [variable for variable in outputs if remaining_uses[variable]]
            stage_jaxpr, name = jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=equations), "stage"
        is_dead = [
            not isinstance(atom, core.Literal)
            and atom in donated_variables
            and not remaining_uses[atom]
            and inputs.count(atom) == 1
            for atom in inputs
        ]
        yield _jit_jaxpr(stage_jaxpr, _select_donations(inputs, is_dead, outputs), name), inputs, outputs


def _select_donations(inputs: Sequence[Any], is_dead: Sequence[bool], outputs: Sequence[Any]) -> tuple[int, ...]:
    """Return the indices of the `inputs` that are never read again, and whose buffer one of `outputs` can reuse."""
    free_outputs = collections.Counter((atom.aval.shape, atom.aval.dtype) for atom in outputs)
    indices = []
    for index, atom in itertools.compress(enumerate(inputs), is_dead):
        if free_outputs[atom.aval.shape, atom.aval.dtype] > 0:
            free_outputs[atom.aval.shape, atom.aval.dtype] -= 1
            indices.append(index)
    return tuple(indices)


@functools.lru_cache(4 * MAX_CACHED_PLANS)
def _jit_jaxpr(jaxpr: core.Jaxpr, donated_indices: tuple[int, ...], name: str) -> Any:
    """Return `jaxpr` as a jitted function. JAX traces equal calls to one jaxpr object, so those share the result."""

    def evaluate_jaxpr(*arguments: Any) -> Any:
        return core.jaxpr_as_fun(jaxpr)(*arguments)

    evaluate_jaxpr.__name__ = name
    options = CPU_COMPILER_OPTIONS if get_profile().uses_cpu_kernels else {}
    options = {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}
    runs_model = _count_equations(jaxpr) >= MIN_MODEL_EQUATIONS
    return bounded_jit(runs_model, donate_argnums=donated_indices, compiler_options=options)(evaluate_jaxpr)


def _count_equations(jaxpr: core.Jaxpr) -> int:
    return len(jaxpr.eqns) + sum(map(_count_equations, core.subjaxprs(jaxpr)))
