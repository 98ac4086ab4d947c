import dataclasses
import gc
import itertools
import os
import tempfile

import jax
import pytest

import rage
from rage.core.profile import PROFILES, get_profile, use_profile

jax.config.update("jax_numpy_rank_promotion", "raise")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", tempfile.mkdtemp())
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")  # Even one operation loads 15 times faster.
# The tests spend most of their time compiling small functions, which these settings shorten.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1",
)
os.environ["MPLBACKEND"] = "Agg"
gc.set_threshold(50_000, 20, 20)  # JAX's caches and PyTorch's modules make a full collection slow.

_trace_ids = itertools.count(1)


def disable_optimizations(is_disabled):
    """Switch LLVM's optimizer off or on, for later compilations in this process and in its subprocesses."""
    jax.config.update("jax_disable_most_optimizations", is_disabled)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_disabled)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Optimize only for tests that run longer than they compile."""
    disable_optimizations(item.get_closest_marker("compute_bound") is None)


@pytest.fixture(scope="module")
def fixed_batch_size():
    """Keep finished rows in their batch, as each smaller batch size would be compiled. tests/engine covers eviction."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(
            PROFILES, jax.default_backend(), dataclasses.replace(get_profile(), compute_bound_batch_size=2**20)
        )
        yield


@pytest.fixture(scope="session")
def gpt2():
    """The pretrained model "gpt2", in float32."""
    return rage.load("gpt2", "float32")


@pytest.fixture(scope="session")
def mini():
    """The bundled model "mini", in float32."""
    return rage.load("mini", "float32")


@pytest.fixture(scope="session")
def tang():
    """The bundled model "tang", which generates Chinese poetry, in float32."""
    return rage.load("tang", "float32")


@pytest.fixture
def traces(monkeypatch):
    """A list that gains one element each time a strategy's step is traced."""
    from rage.decoding.inputs import DecodeInputs
    from rage.engine import batch

    trace_log = []
    original_append = DecodeInputs.append_tokens
    original_reads_cache = batch._reads_cache

    def log_and_append(*args):
        trace_log.append(1)
        return original_append(*args)

    def inspect_without_logging(*args):  # This inspection compiles nothing.
        trace_count = len(trace_log)
        reads_cache = original_reads_cache(*args)
        del trace_log[trace_count:]
        return reads_cache

    monkeypatch.setattr(DecodeInputs, "append_tokens", log_and_append)
    monkeypatch.setattr(batch, "_reads_cache", inspect_without_logging)
    # The profile is part of the key of JAX's trace cache, so a new one makes earlier traces miss without deleting them.
    profile = get_profile()
    with use_profile(dataclasses.replace(profile, steps_before_fusion=profile.steps_before_fusion + next(_trace_ids))):
        yield trace_log


@pytest.fixture
def compiled_names():
    """A list that receives the name of each function that XLA compiles."""
    names = []

    def record_event(event, duration, **metadata):
        if event.endswith("backend_compile_duration"):
            names.append(metadata.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_event)
