"""The performance choices of each platform. None of them changes a result by more than rounding."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax

# From this version, XLA runs a multiply-reduce over several rows on a CPU with a matrix product's kernel.
HAS_BATCHED_REDUCTION = jax.__version_info__ >= (0, 12)


@dataclasses.dataclass(frozen=True)
class Profile:
    """The kernels, batch limits and synchronization policy for one platform. The defaults are an accelerator's.

    Attributes:
        uses_cpu_kernels: Whether to use the workarounds in `backend/cpu_kernels.py`.
        uses_cudnn_attention: Whether a decode step may use cuDNN's attention, which reads only the filled cache.
        matmul_precision: The precision of float32 matrix products. By default, TPUs round their operands to bfloat16,
            and recent GPUs to TF32.
        threshold_bits_per_pass: The bits of the top-p threshold that one pass over the vocabulary determines.
        max_batch_size: The maximum number of rows per device. Larger batches have no higher throughput.
        compute_bound_batch_size: The number of rows at which a step's arithmetic takes as long as reading the weights.
        max_narrow_batch_size: Up to this number of rows, float32 weights that are exact in bfloat16 are read from a
            bfloat16 copy.
        num_concurrent_batches: The number of batches that share a single device, each in its own thread.
        prefill_chunk_size: The number of tokens per pass of a packed prefill.
        steps_per_sync: The number of decode steps between two transfers to the host.
        runs_ahead_in_streams: Whether a stream, like other calls, dispatches the next step before it waits for a token.
        steps_before_fusion: The number of decode steps of one shape that run layer by layer, before a single executable
            replaces them.
        limits_memory_maps: Whether executables occupy memory maps of the process, which Linux limits.
    """

    uses_cpu_kernels: bool = False
    uses_cudnn_attention: bool = False
    matmul_precision: str | None = "highest"
    threshold_bits_per_pass: int = 4
    max_batch_size: int = 1024
    compute_bound_batch_size: int = 256
    max_narrow_batch_size: int = 0
    num_concurrent_batches: int = 1
    prefill_chunk_size: int = 1024
    steps_per_sync: int = 10
    runs_ahead_in_streams: bool = True
    steps_before_fusion: int = 512
    limits_memory_maps: bool = False

    def estimate_step_latency(self, token_count: float) -> float:
        """Estimate the latency of a forward pass over `token_count` tokens, relative to reading the weights once."""
        return 1 + token_count / self.compute_bound_batch_size


PROFILES = {
    "tpu": Profile(),
    "gpu": Profile(uses_cudnn_attention=True),
    "cpu": Profile(
        uses_cpu_kernels=True,
        matmul_precision=None,  # A CPU never rounds the operands, and its one-row kernel for "highest" is slower.
        threshold_bits_per_pass=1,
        max_batch_size=64,
        compute_bound_batch_size=16,
        max_narrow_batch_size=16 if HAS_BATCHED_REDUCTION else 1,
        num_concurrent_batches=2,  # One batch leaves cores idle between its operations.
        prefill_chunk_size=256,
        steps_per_sync=1,
        runs_ahead_in_streams=False,
        limits_memory_maps=True,
    ),
}

_profile_override = jax.make_user_context(None)  # Its value is part of the key of JAX's trace cache.


def get_profile_override() -> Profile | None:
    """Return the argument of this thread's innermost `use_profile`, for passing it to another thread."""
    return _profile_override.value


def get_profile() -> Profile:
    """Return the profile that `use_profile` has set in this thread, or else that of JAX's default backend."""
    return get_profile_override() or PROFILES.get(jax.default_backend(), PROFILES["tpu"])


@contextlib.contextmanager
def use_profile(profile: Profile | None) -> Iterator[None]:
    """Use `profile` in this thread, for example to lower a program for another platform. None restores the default."""
    with _profile_override(profile):
        yield
