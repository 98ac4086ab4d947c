"""Shard batches and weights over the devices of all hosts, and synchronize the hosts.

With a single device the mesh is None, and no array is sharded.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from rage.core.jit import bounded_jit


def make_mesh(model_shards: int = 1) -> Mesh | None:
    """Arrange all devices in a ("data", "model") mesh whose "model" axis has size `model_shards`.

    Returns None for a single device. The axis types are Auto, because gathers raise an error under Explicit axes.
    """
    devices = jax.devices()
    if model_shards < 1 or len(devices) % model_shards:
        raise ValueError(
            f"cannot split a model into model_shards={model_shards}; "
            f"expected a positive divisor of the device count, {len(devices)}"
        )
    if len(devices) == 1:
        return None
    device_grid = np.array(_sort_devices_by_host(devices)).reshape(-1, model_shards)
    return Mesh(device_grid, ("data", "model"), axis_types=(AxisType.Auto, AxisType.Auto))


def _sort_devices_by_host(devices: list[Any]) -> list[Any]:
    """Order `devices` so that each host's devices are consecutive, and the hosts follow the physical topology.

    The shards of a model run collectives in each layer, so they should be on one host, or else on neighboring hosts
    of a slice. `jax.make_mesh` rejects GPUs on several nodes, and any axis that is not a full side of a TPU torus.
    """

    def get_topology_key(device: Any) -> tuple[Any, ...]:
        """Return a sort key by physical location: TPU slice, torus coordinates (both absent on a CPU), then id."""
        return getattr(device, "slice_index", 0), getattr(device, "coords", ()), device.id

    devices_by_host: dict[int, list[Any]] = {}
    for device in sorted(devices, key=get_topology_key):
        devices_by_host.setdefault(device.process_index, []).append(device)
    return [device for host_devices in devices_by_host.values() for device in host_devices]


def count_data_shards(mesh: Mesh | None) -> int:
    """Return the number of data-parallel replicas in `mesh`, or 1 without a mesh."""
    return mesh.shape["data"] if mesh else 1


def shard_array(array: np.ndarray, mesh: Mesh | None, mesh_axis: str = "data", axis: int | None = 0) -> jax.Array:
    """Transfer a host array, which must be equal on all hosts, to the devices with `axis` sharded over `mesh_axis`.

    The array is replicated instead if `axis` is None, or if its size is not divisible by the size of `mesh_axis`.
    """
    if mesh is None:
        return jax.device_put(array)
    is_sharded = axis is not None and array.shape[axis] % mesh.shape[mesh_axis] == 0
    spec = PartitionSpec(*(mesh_axis if is_sharded and index == axis else None for index in range(array.ndim)))
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)


def shard_batch[T](tree: T, mesh: Mesh | None) -> T:
    """Shard each host array [batch, ...] of `tree` over the "data" axis of `mesh`, if there is a mesh."""
    return jax.tree.map(lambda array: shard_array(array, mesh), tree) if mesh else tree


def replicate_arrays[T](tree: T, mesh: Mesh | None) -> T:
    """Copy the NumPy leaves of `tree` to all devices once, so that each jitted call need not transfer them."""

    def replicate_leaf(leaf: Any) -> Any:
        """Replicate a NumPy array or scalar on all devices of `mesh`. Return any other leaf unchanged."""
        if isinstance(leaf, np.ndarray | np.generic):
            return shard_array(np.asarray(leaf), mesh, axis=None)
        return leaf

    return jax.tree.map(replicate_leaf, tree)


def take_row_groups[T](tree: T, group_indices: np.ndarray, num_groups: int, mesh: Mesh | None) -> T:
    """Split axis 0 of each array in `tree` into `num_groups` equal groups of rows, and keep those in `group_indices`.

    A group is a run of adjacent rows, such as the samples of one prompt. The result is sharded over the "data" axis of
    `mesh`. Each array is gathered in a separate jitted call, so that arrays of the same shape reuse one executable.
    """
    return jax.tree.map(lambda array: _gather_row_groups(array, group_indices, num_groups, mesh), tree)


@bounded_jit(runs_model=False, static_argnums=(2, 3))
def _gather_row_groups(array: jax.Array, group_indices: jax.Array, num_groups: int, mesh: Mesh | None) -> jax.Array:
    """Gather groups of adjacent rows: [num_groups * group_size, ...] to [len(group_indices) * group_size, ...].

    The result is sharded over the "data" axis of `mesh`.
    """
    return _constrain_rows(array[_get_row_indices(group_indices, len(array) // num_groups)], mesh)


def put_row_groups[T](tree: T, updates: T, group_indices: np.ndarray, mesh: Mesh | None, donate: bool = False) -> T:
    """Overwrite the groups `group_indices` of `tree` with those of `updates`, dropping indices that are out of range.

    An array of `updates` may be shorter on its other axes, and then overwrites their start. `donate` updates the
    buffers of `tree` in place.
    """
    scatter = _scatter_row_groups_in_place if donate else _scatter_row_groups_to_copy
    return jax.tree.map(lambda array, update: scatter(array, update, group_indices, mesh), tree, updates)


def _scatter_row_groups(array: jax.Array, update: jax.Array, group_indices: jax.Array, mesh: Mesh | None) -> jax.Array:
    row_indices = _get_row_indices(group_indices, len(update) // len(group_indices))
    return _constrain_rows(array.at[row_indices, *map(slice, update.shape[1:])].set(update, mode="drop"), mesh)


_scatter_row_groups_to_copy = bounded_jit(runs_model=False, static_argnums=3)(_scatter_row_groups)
_scatter_row_groups_in_place = bounded_jit(runs_model=False, static_argnums=3, donate_argnums=0)(_scatter_row_groups)


def _get_row_indices(group_indices: jax.Array, group_size: int) -> jax.Array:
    return (group_size * group_indices[:, None] + np.arange(group_size)[None]).reshape(-1)


def _constrain_rows(array: jax.Array, mesh: Mesh | None) -> jax.Array:
    """Shard axis 0 of `array` over the "data" axis of `mesh`, if there is a mesh."""
    if mesh is None:
        return array
    spec = PartitionSpec("data", *(PartitionSpec.UNCONSTRAINED for _ in array.shape[1:]))
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))


def to_host(tree: Any) -> Any:
    """Return `tree` with NumPy arrays. If an array spans hosts, this is an all-gather that each host must call."""
    if isinstance(tree, jax.Array) and tree.is_fully_addressable:
        return np.asarray(tree)

    def gather_leaf(leaf: Any) -> Any:
        is_local = getattr(leaf, "is_fully_addressable", True)
        return leaf if is_local else multihost_utils.process_allgather(leaf, tiled=True)

    return jax.device_get(jax.tree.map(gather_leaf, tree))


def is_main_process() -> bool:
    return jax.process_index() == 0


def is_true_on_any_process(condition: bool) -> bool:
    """Return the logical OR of `condition` over all JAX processes. Each process must call this."""
    if jax.process_count() == 1:
        return condition
    return bool(multihost_utils.process_allgather(np.array(condition)).any())


@contextlib.contextmanager
def main_process_first() -> Iterator[None]:
    """Run the body on the main process, then on the other processes, and wait for all of them at the end.

    Use it for a body that creates files in a shared directory.
    """
    if not is_main_process():
        _synchronize_processes()
    try:
        yield
    finally:
        if is_main_process():
            _synchronize_processes()  # Releases the other processes.
        _synchronize_processes()


def _synchronize_processes() -> None:
    """Block until all JAX processes have reached this barrier."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("rage")
