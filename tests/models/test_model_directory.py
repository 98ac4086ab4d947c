"""Weight fingerprints, which match a world model to its decoder."""

import json
import shutil

import numpy as np
import pytest

import rage
from rage.models.model_directory import BUNDLED_MODELS_DIRECTORY, compute_fingerprint, compute_stored_fingerprints


def test_stored_fingerprints_cover_double_rounding_through_float16():
    # Just above the midpoint of two bfloat16 values. float16 rounds it to the midpoint, which then rounds down.
    weights = [np.float32([1 + 2**-8 + 2**-14])]
    rounded_up = compute_fingerprint([np.float32([1 + 2**-7])])
    rounded_down = compute_fingerprint([np.float32([1])])
    assert compute_stored_fingerprints(weights) == (rounded_up, rounded_down)
    assert compute_fingerprint(weights) == rounded_up
    assert compute_fingerprint([weights[0].astype(np.float16)]) == rounded_down


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_load_accepts_stored_fingerprint_in_each_dtype(dtype, tmp_path):
    shutil.copytree(BUNDLED_MODELS_DIRECTORY / "tang" / "world", tmp_path / "world")
    manifest = {"format": 1, "figures": {}, "decoder": "tang", "fingerprint": "5026feb589abc5ca"}
    (tmp_path / "rage.json").write_text(json.dumps(manifest))
    assert rage.load(tmp_path, dtype).world_directory == tmp_path


@pytest.mark.hub
def test_load_finds_bundled_world_model_in_float16(gpt2):
    np.testing.assert_allclose(rage.load("gpt2", "float16").world.future.table, gpt2.world.future.table, atol=0.02)
