"""Save and restore pytrees with orbax. Arrays are restored as NumPy arrays, whichever devices they were saved from."""

import contextlib
import errno
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from rage.backend.mesh import to_host

STATE_ITEM_NAME = "state"  # The subdirectory of a training step in which `CheckpointManager` stores the pytree.
COMMIT_MARKER_NAME = "commit_success.txt"
WRITE_ERROR_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


def save_tree(path: Path, tree: Any) -> None:
    """Atomically write a nested dict of arrays to the directory `path`, replacing any existing checkpoint."""
    arrays = _convert_to_numpy(tree)
    with _translate_write_errors(path), ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        checkpointer.save(path.resolve(), arrays, force=True)
    # The marker contains the absolute path, which a published model must not reveal, and orbax has no option to omit
    # it. On a file system, the atomic rename to `path` already marks the checkpoint as complete.
    (path / COMMIT_MARKER_NAME).unlink(missing_ok=True)


def restore_tree(path: Path) -> Any:
    """Read the nested dict of arrays in `path`, a directory written by `save_tree` or one step of `save_step`."""
    tree_path = path / STATE_ITEM_NAME if (path / STATE_ITEM_NAME).is_dir() else path
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer, _suppress_closed_event_loop_errors():
        try:
            return checkpointer.restore(tree_path.resolve())
        except Exception as error:  # orbax and tensorstore raise many exception types, with very long messages.
            raise ValueError(f"the checkpoint {path} is missing or damaged") from error


def save_step(directory: Path, step: int, state: Any) -> None:
    """Save the pytree `state` as `directory/step`, unless that exists. Earlier steps are deleted after the commit.

    The leaves are stored under their indices in `jax.tree.leaves(state)`.
    """
    arrays = _convert_to_numpy({str(index): leaf for index, leaf in enumerate(jax.tree.leaves(state))})
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, cleanup_tmp_directories=True, enable_async_checkpointing=False
    )
    with (
        _translate_write_errors(directory / str(step)),
        ocp.CheckpointManager(directory.resolve(), options=options) as manager,
    ):
        if step not in manager.all_steps():
            items = {STATE_ITEM_NAME: ocp.args.PyTreeSave(arrays)}
            manager.save(step, args=ocp.args.Composite(**items), force=True)


def restore_step(directory: Path, initial_state: Any) -> Any:
    """Return the latest state that `save_step` committed to `directory`, or `initial_state` if there is none.

    The result has the structure of `initial_state`. If the checkpoint has fewer leaves, the trailing leaves keep
    their initial values.
    """
    steps = ocp.utils.checkpoint_steps(directory.resolve())
    if not steps:
        return initial_state
    stored_leaves = restore_tree(directory / str(max(steps)))
    initial_leaves, treedef = jax.tree.flatten(initial_state)
    leaves = [stored_leaves.get(str(index), leaf) for index, leaf in enumerate(initial_leaves)]
    return jax.tree.unflatten(treedef, leaves)


def _convert_to_numpy(tree: Any) -> Any:
    """Convert all leaves, including Python scalars, to NumPy arrays, so that no sharding is stored with them."""
    return jax.tree.map(np.asarray, to_host(tree))


@contextlib.contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    """Convert a failure to write the checkpoint `path` to a one-line OSError, and suppress orbax's tracebacks."""
    try:
        with _suppress_closed_event_loop_errors(), _suppress_absl_logs():
            yield
    except (OSError, ValueError) as error:
        # tensorstore embeds the operating system's error string in a very long message.
        descriptions = map(os.strerror, WRITE_ERROR_CODES)
        cause = next((description for description in descriptions if description in str(error)), error)
        raise OSError(f"cannot write {path}: {cause}; fix this and rerun the command to resume") from error


@contextlib.contextmanager
def _suppress_absl_logs() -> Iterator[None]:
    """Silence the absl logger, to which each orbax thread logs a traceback of the error that it then raises."""
    logger = logging.getLogger("absl")
    original_level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(original_level)


@contextlib.contextmanager
def _suppress_closed_event_loop_errors() -> Iterator[None]:
    """Ignore unraisable "Event loop is closed" exceptions.

    When one read or write fails, orbax closes the event loop of the pending ones, and each would print a traceback.
    Those operations can outlive the failure, so `sys.unraisablehook` is restored only on success.
    """
    original_hook = sys.unraisablehook

    def report_other_errors(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            original_hook(unraisable)

    sys.unraisablehook = report_other_errors
    yield
    sys.unraisablehook = original_hook
