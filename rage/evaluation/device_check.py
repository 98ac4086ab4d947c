"""`rage check`: compares the default device's outputs with the CPU's, and benchmarks generation on it.

The benchmarks use random weights, so no network is needed. Each runs in a subprocess, since JAX and PyTorch each
reserve all of an accelerator's memory.
"""

import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rage.evaluation import device_benchmarks
from rage.evaluation.device_benchmarks import MODEL_CONFIGS, Measurement, build_workloads
from rage.io.progress import log_message

# In the order of execution. Compilation in PyTorch can take minutes, so it runs last.
IMPLEMENTATIONS = "rage", "transformers", "transformers, compiled"
FLOAT32_TOLERANCE = 1e-3  # For the absolute difference between the device's log-probabilities and the CPU's.
RESULT_PREFIX = "result: "  # Libraries may also print to the standard output of a subprocess.
MAX_ERROR_LENGTH = 60  # In characters, so that an error message fits in a table cell.


def generate_report(shapes: tuple[str, ...], timeout_minutes: float) -> Iterator[str]:
    """Yield a Markdown report: the device's numerical error on rage's small model "mini", then a table of speeds.

    The table compares rage with the device's bandwidth limit and with transformers, for the model sizes `shapes`. A
    benchmark that fails, or has not finished `timeout_minutes` after the start, has the reason in its table cells.

    Raises:
        ValueError: If a shape is unknown, or the comparison with the CPU fails.
    """
    unknown_shapes = set(shapes) - MODEL_CONFIGS.keys()
    if unknown_shapes:
        raise ValueError(f"unknown shape {min(unknown_shapes)!r}; expected one of {', '.join(MODEL_CONFIGS)}")
    deadline = time.monotonic() + 60 * timeout_minutes

    log_message("Comparing with the CPU")
    results, failure = _run_in_subprocess(deadline, compare_with_cpu)
    if failure:
        raise ValueError(f"the check against the CPU {failure}")
    (comparison,) = results
    float32_error = comparison["float32_error"]
    yield (
        f"{comparison['device']}, jax {comparison['jax_version']}. On `mini`, log-probabilities differ from the CPU's "
        f"by at most {float32_error:.1e} in float32, and by {comparison['bfloat16_error']:.3f} on average in "
        "bfloat16.\n"
    )
    if not float32_error < FLOAT32_TOLERANCE:  # The negation also rejects NaN.
        raise ValueError(
            f"this device's float32 log-probabilities differ from the CPU's by {float32_error:.1e}; "
            f"expected less than {FLOAT32_TOLERANCE}"
        )

    dtype, platform = comparison["dtype"], comparison["platform"]
    yield (
        f"Random weights in {dtype}, through `complete`. New tokens per second, with the seconds of the first call in "
        "parentheses. The limit only reads the weights and the cache, at the bandwidth measured on this device.\n"
    )
    header = ["Shape", "Workload", "rage", "Bandwidth limit", *IMPLEMENTATIONS[1:]]
    yield _format_table_row(header) + "\n" + _format_table_row(["---"] * len(header))
    runs = {}
    for implementation, shape in itertools.product(IMPLEMENTATIONS, shapes):
        log_message(f"{implementation} {shape}")
        runs[implementation, shape] = _run_in_subprocess(
            deadline, run_benchmark, implementation, shape, dtype, platform
        )
    for shape in shapes:
        for index, (name, workload) in enumerate(build_workloads(platform != "cpu").items()):
            measurements = [_get_measurement(*runs[implementation, shape], index) for implementation in IMPLEMENTATIONS]
            yield _format_table_row([shape, name, *_format_measurements(sum(workload.token_limits), *measurements)])


def compare_with_cpu() -> Iterator[dict[str, Any]]:
    """Compare log-probabilities on the default device with float32 ones on the CPU, for rage's small model "mini".

    Yields:
        One record: the device's name, platform and default dtype, the JAX version, the maximum absolute error in
        float32, and the probability-weighted mean absolute error in bfloat16.
    """
    import jax

    from rage.backend.buckets import pad_left
    from rage.backend.mesh import to_host
    from rage.decoding.replay import replay
    from rage.text.load import get_default_dtype, load

    lm = load("mini", "float32")
    texts = "The Moon orbits the Earth once a month.", "In the last years of the war, the"
    token_ids, attention_mask = pad_left([lm.encode(text) for text in texts])
    prompt_length = token_ids.shape[1] - 4  # The last 4 tokens run as decode steps.

    def compute_log_probs(device: Any, dtype: str) -> np.ndarray:
        """Return the log-probabilities [batch, steps, vocab_size] of `lm` on `device`, with its weights in `dtype`.

        `replay` prefills the first `prompt_length` tokens and teacher-forces the rest, so the KV cache is covered too.
        It calls the lambda on each decode step's context, `turn`, and stacks the results.
        """
        model = jax.device_put(jax.tree.map(lambda weight: weight.astype(dtype), to_host(lm.model)), device)
        with jax.default_device(device):
            logits = replay(
                model,
                lambda turn: turn.logits,
                token_ids[:, :prompt_length],
                attention_mask[:, :prompt_length],
                token_ids[:, prompt_length:],
            )
            return np.asarray(jax.nn.log_softmax(logits))

    device = jax.local_devices()[0]
    reference_log_probs = compute_log_probs(jax.devices("cpu")[0], "float32")
    float32_errors = np.abs(compute_log_probs(device, "float32") - reference_log_probs)
    bfloat16_errors = np.abs(compute_log_probs(device, "bfloat16") - reference_log_probs)
    yield {
        "device": device.device_kind,
        "platform": device.platform,
        "jax_version": jax.__version__,
        "dtype": get_default_dtype(device),
        "float32_error": float(float32_errors.max()),
        "bfloat16_error": float((np.exp(reference_log_probs) * bfloat16_errors).sum(-1).mean()),
    }


def run_benchmark(implementation: str, shape: str, dtype: str, platform: str) -> Iterator[Measurement | None]:
    """Yield the measurement of each workload for one of `IMPLEMENTATIONS`, or None for one that it does not cover."""
    if dtype == "float32" and shape == "8B":
        raise ValueError("skipped: 8B weights take 32 GB in float32")
    if implementation == "rage":
        run_workload = device_benchmarks.create_rage_benchmark(shape, dtype)
    else:
        run_workload = device_benchmarks.create_transformers_benchmark(shape, dtype, implementation != "transformers")
    return map(run_workload, build_workloads(platform != "cpu").values())


def _run_in_subprocess(deadline: float, function: Callable[..., Any], *arguments: str) -> tuple[list[Any], str]:
    """Call `function`, which must be defined in this module, in a new process until `time.monotonic()` is `deadline`.

    Returns:
        The items that it yielded, passed through JSON; and the reason if it did not finish, or else an empty string.
    """
    command = [sys.executable, "-m", __name__, function.__name__, *arguments]
    try:
        process = subprocess.run(command, capture_output=True, timeout=max(deadline - time.monotonic(), 0))
        output, failure = process.stdout, f"failed with code {process.returncode}" if process.returncode else ""
    except subprocess.TimeoutExpired as error:
        output, failure = error.stdout or b"", "timed out"
    lines = output.decode().splitlines()
    results = [json.loads(line.removeprefix(RESULT_PREFIX)) for line in lines if line.startswith(RESULT_PREFIX)]
    return (results[:-1], results[-1]) if results and isinstance(results[-1], str) else (results, failure)


def _get_measurement(results: list[Any], failure: str, index: int) -> Measurement | str:
    """Return the measurement of workload `index`, or the text for its cell if there is none."""
    if index >= len(results):
        return failure
    return Measurement(*results[index]) if results[index] else ""


def _format_measurements(token_count: int, baseline: Measurement | str, *peers: Measurement | str) -> list[str]:
    """Return the cells for rage's measurement `baseline`, for its bandwidth limit, and for `peers`."""

    def format_speed(measurement: Measurement | str) -> str:
        if isinstance(measurement, str):
            return measurement
        cell = f"{token_count / measurement.seconds:,.0f} ({measurement.first_seconds:.1f})"
        if isinstance(baseline, str) or measurement is baseline:
            return cell
        return f"{cell}; rage is {measurement.seconds / baseline.seconds:.1f}x"

    limit = ""
    if not isinstance(baseline, str) and baseline.limit_seconds:
        limit = f"{token_count / baseline.limit_seconds:,.0f}; rage is {baseline.limit_seconds / baseline.seconds:.0%}"
    return [format_speed(baseline), limit, *map(format_speed, peers)]


def _format_table_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _run_worker(function_name: str, *arguments: str) -> None:
    """Print each item that this module's function `function_name` yields, and any error, for `_run_in_subprocess`."""
    try:
        for result in globals()[function_name](*arguments):
            print(RESULT_PREFIX + json.dumps(result), flush=True)
    except Exception as error:  # Any failure is reported in a table cell, which cannot contain "|" or a newline.
        message = " ".join(str(error).replace("|", " ").split())
        print(RESULT_PREFIX + json.dumps(f"failed: {message[:MAX_ERROR_LENGTH]}"))


if __name__ == "__main__":
    _run_worker(*sys.argv[1:])
