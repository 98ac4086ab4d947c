"""Mesh construction on fake GPU and TPU clusters."""

import itertools
from dataclasses import dataclass

import jax
import numpy as np
import pytest

from rage.backend.mesh import make_mesh

DEVICES_PER_HOST = 4


@dataclass(frozen=True)
class FakeGpu:
    id: int
    process_index: int
    slice_index: int
    platform = "gpu"
    device_kind = "NVIDIA H100"


@dataclass(frozen=True)
class FakeTpu:
    id: int
    process_index: int
    coords: tuple[int, int, int]
    device_kind: str
    platform = "tpu"
    core_on_chip = 0
    slice_index = 0


def make_tpu_slice(device_kind, *topology):
    """Return the chips of a 3D `topology`. Each host has 2x2 chips and, as on a real pod, an arbitrary index."""
    chip_coords = list(itertools.product(*map(range, topology)))
    host_coords = sorted({(x // 2, y // 2, z) for x, y, z in chip_coords})
    permutation = np.random.default_rng(0).permutation(len(host_coords)).tolist()
    process_indices = dict(zip(host_coords, permutation, strict=True))
    return [
        FakeTpu(device_id, process_indices[x // 2, y // 2, z], (x, y, z), device_kind)
        for device_id, (x, y, z) in enumerate(chip_coords)
    ]


CLUSTERS = {
    "two GPU nodes": [FakeGpu(index, index // DEVICES_PER_HOST, index // DEVICES_PER_HOST) for index in range(8)],
    "v6e 4x4": make_tpu_slice("TPU v6 lite", 4, 4, 1),
    "v4 4x4x4": make_tpu_slice("TPU v4", 4, 4, 4),
}


@pytest.mark.parametrize("model_shards", [1, 2, 4, 8])
@pytest.mark.parametrize("cluster_name", CLUSTERS)
def test_make_mesh_minimizes_hosts_per_replica(cluster_name, model_shards, monkeypatch):
    devices = CLUSTERS[cluster_name]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    mesh = make_mesh(model_shards)
    assert dict(mesh.shape) == {"data": len(devices) // model_shards, "model": model_shards}
    assert set(mesh.devices.flat) == set(devices)
    for replica_devices in mesh.devices:
        process_indices = {device.process_index for device in replica_devices}
        assert len(process_indices) == max(1, model_shards // DEVICES_PER_HOST)
        if replica_devices[0].platform == "tpu":  # The replica's chips must fill their bounding box.
            bounding_box_shape = np.ptp([device.coords for device in replica_devices], axis=0) + 1
            assert np.prod(bounding_box_shape) == model_shards
