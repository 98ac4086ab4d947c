"""Lock the output directory of a resumable run, and check that it belongs to that run."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from rage.backend.mesh import is_main_process, is_true_on_any_process, main_process_first
from rage.io.files import TEMPORARY_PREFIX, read_manifest, write_json

LOCK_FILENAME = ".lock"


@contextlib.contextmanager
def lock_run_directory(manifest_path: Path, manifest: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Lock the directory of `manifest_path`, and start a new run in it or resume the stored one.

    Args:
        manifest_path: The path of the run's JSON manifest.
        manifest: The manifest of a new run, with the keys "format" (the format version) and "settings" (the run's
            parameters, which must be unchanged to resume it).

    Yields:
        The stored manifest if there is one, or else `manifest`, after writing it.

    Raises:
        ValueError: If the directory is locked, contains a run with different settings, or contains unrelated files.
    """
    directory = manifest_path.parent
    directory.mkdir(parents=True, exist_ok=True)
    with _lock_directory(directory):
        with main_process_first():
            if manifest_path.exists():
                manifest = _read_matching_manifest(manifest_path, manifest)
            else:
                _write_initial_manifest(manifest_path, manifest)
        yield manifest


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`, or raise ValueError on all hosts if another run holds it.

    The main process locks on behalf of all hosts. The operating system releases the lock if that process is killed.
    """
    lock_path = directory / LOCK_FILENAME
    lock = filelock.FileLock(lock_path, blocking=False)
    if is_main_process():
        with contextlib.suppress(filelock.Timeout):
            lock.acquire()
    try:
        if is_true_on_any_process(is_main_process() and not lock.is_locked):
            raise ValueError(f"another run is writing to {directory}; wait for it to finish, or pass a different `out`")
        yield
    finally:
        if lock.is_locked:
            with contextlib.suppress(OSError):  # Windows cannot delete an open file; there, filelock deletes it.
                lock_path.unlink()
            lock.release()


def _read_matching_manifest(manifest_path: Path, expected_manifest: dict[str, Any]) -> dict[str, Any]:
    """Read a stored manifest. Raise ValueError if its settings differ from `expected_manifest`'s."""
    stored_manifest = read_manifest(manifest_path, expected_manifest["format"])
    stored_settings = stored_manifest.get("settings", {})
    expected_settings = json.loads(json.dumps(expected_manifest["settings"]))  # Converts tuples to lists.
    changed_names = sorted(
        name for name in stored_settings | expected_settings if stored_settings.get(name) != expected_settings.get(name)
    )
    if changed_names:
        raise ValueError(
            f"{manifest_path.parent} contains a run with other settings ({', '.join(changed_names)}); "
            "pass the same settings to resume it, or a different `out`"
        )
    return stored_manifest


def _write_initial_manifest(manifest_path: Path, manifest: dict[str, Any]) -> None:
    """Write the manifest of a new run. Raise ValueError if its directory contains unrelated files.

    The lock file and the temporary files of interrupted atomic writes are allowed.
    """
    directory = manifest_path.parent
    for path in directory.iterdir():
        if path.name not in (manifest_path.name, LOCK_FILENAME) and not path.name.startswith(TEMPORARY_PREFIX):
            raise ValueError(f"{directory} is not empty and contains no run to resume; pass a different `out`")
    write_json(manifest_path, manifest)
