import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from rage.io import checkpoint


def test_save_step_keeps_only_latest_step(tmp_path):
    for step in (0, 9, 10):
        checkpoint.save_step(tmp_path, step, [np.full(2, step)])
    assert [path.name for path in tmp_path.iterdir()] == ["10"]
    assert checkpoint.restore_step(tmp_path, [0])[0].tolist() == [10, 10]


def test_save_step_does_not_overwrite_existing_step(tmp_path):
    checkpoint.save_step(tmp_path, 1, [5])
    checkpoint.save_step(tmp_path, 1, [6])
    assert checkpoint.restore_step(tmp_path, [0]) == [5]


def test_restore_step_returns_initial_state_without_checkpoint(tmp_path):
    assert checkpoint.restore_step(tmp_path / "missing", [7]) == [7]


def test_restore_step_resumes_flat_layout_and_ignores_uncommitted_step(tmp_path):
    """In the flat layout, a step directory is the checkpoint itself, with no item subdirectory or commit marker."""
    checkpoint.save_tree(tmp_path / "18", {"0": np.arange(3)})
    shutil.copytree(tmp_path / "18", tmp_path / "20.orbax-checkpoint-tmp")
    weights, step = checkpoint.restore_step(tmp_path, [0, -1])
    assert (weights.tolist(), step) == ([0, 1, 2], -1)

    checkpoint.save_step(tmp_path, 19, [weights + 1, 19])
    assert [path.name for path in tmp_path.iterdir()] == ["19"]
    weights, step = checkpoint.restore_step(tmp_path, [0, -1])
    assert (weights.tolist(), step) == ([1, 2, 3], 19)


@pytest.mark.parametrize("is_flat_layout", [False, True])
def test_save_step_keeps_previous_step_when_commit_fails(tmp_path, monkeypatch, is_flat_layout):
    if is_flat_layout:
        checkpoint.save_tree(tmp_path / "1", {"0": 5})
    else:
        checkpoint.save_step(tmp_path, 1, [5])
    original_rename = os.rename

    def fail_to_commit(source, target, **kwargs):
        if Path(target).name == "2":
            raise OSError("No space left on device")
        original_rename(source, target, **kwargs)

    monkeypatch.setattr(os, "rename", fail_to_commit)
    with pytest.raises(OSError, match=r"cannot write .*2: No space left on device;"):
        checkpoint.save_step(tmp_path, 2, [6])
    assert checkpoint.restore_step(tmp_path, [0]) == [5]


def test_restore_step_reports_damaged_checkpoint(tmp_path):
    checkpoint.save_step(tmp_path, 1, [5])
    for path in tmp_path.rglob("manifest.ocdbt"):
        path.write_bytes(b"")
    with pytest.raises(ValueError, match="missing or damaged"):
        checkpoint.restore_step(tmp_path, [0])
