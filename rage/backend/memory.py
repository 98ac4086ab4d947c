"""Measure the free memory of a device."""

import contextlib
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils


class CgroupLayout(NamedTuple):
    """The location of the memory statistics in one version of Linux control groups.

    Attributes:
        directory: The directory of the memory controller.
        limit_filename: The file that contains the limit in bytes.
        usage_filename: The file that contains the usage in bytes.
        reclaimable_key: The entry of `memory.stat` for page cache that the kernel can reclaim.
    """

    directory: Path
    limit_filename: str
    usage_filename: str
    reclaimable_key: str


CGROUP_LAYOUTS = (
    CgroupLayout(Path("/sys/fs/cgroup"), "memory.max", "memory.current", "inactive_file"),
    CgroupLayout(
        Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
    ),
)


def get_free_bytes() -> int:
    """Return the free memory of one device in bytes. CPU devices divide the host's free memory equally.

    With several processes, all of them get the minimum, so that they select the same batch sizes.
    """
    memory_stats = jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" in memory_stats:
        free_bytes = memory_stats["bytes_limit"] - memory_stats["bytes_in_use"]
    else:
        free_bytes = _get_free_host_bytes() // jax.local_device_count()
    if jax.process_count() > 1:
        free_mebibytes = np.int32(free_bytes >> 20)  # A byte count would overflow int32.
        return int(multihost_utils.process_allgather(free_mebibytes).min()) << 20
    return max(free_bytes, 0)


def _get_free_host_bytes() -> int:
    """Return the bytes that this process can allocate, within the limits of its container and of `ulimit`."""
    free_bytes = psutil.virtual_memory().available
    if sys.platform == "linux":
        for layout in CGROUP_LAYOUTS:
            # Reading fails if the system uses the other cgroup version, or if the limit is "max".
            with contextlib.suppress(OSError, ValueError, KeyError):
                free_bytes = min(free_bytes, _read_free_cgroup_bytes(layout))
        process = psutil.Process()
        usage = process.memory_info()
        for resource, used_bytes in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            soft_limit, _ = process.rlimit(resource)
            if soft_limit != psutil.RLIM_INFINITY:
                free_bytes = min(free_bytes, soft_limit - used_bytes)
    return free_bytes


def _read_free_cgroup_bytes(layout: CgroupLayout) -> int:
    """Return a control group's memory limit minus its usage, counting reclaimable page cache as free."""
    statistics = dict(line.split() for line in (layout.directory / "memory.stat").read_text().splitlines())
    limit_bytes = int((layout.directory / layout.limit_filename).read_text())
    used_bytes = int((layout.directory / layout.usage_filename).read_text())
    return limit_bytes - used_bytes + int(statistics[layout.reclaimable_key])
