"""Copy a finished run into checkpoints/, with its weights in float16: python experiments/bundle_model.py RUN NAME"""

import shutil
from pathlib import Path

import jax
import numpy as np
import tyro

import rage
from rage.io import checkpoint
from rage.io.files import read_json, write_json
from rage.models.model_directory import (
    BUNDLED_MODELS_DIRECTORY,
    LOOKAHEAD_FILE_NAME,
    MODEL_MANIFEST_NAME,
    compute_fingerprint,
)


def add_lookahead(run_directory: Path, destination: Path) -> None:
    """Add only the lookahead predictors of a `rage fit` run, since cost heads depend on the bundled whitening."""
    shutil.copy(run_directory / LOOKAHEAD_FILE_NAME, destination)
    run = read_json(run_directory / MODEL_MANIFEST_NAME)
    gains = {name: value for name, value in run["figures"].items() if name.endswith("_gain")}
    entry = {"settings": run["settings"], "figures": gains, "gain_curves": run["gain_curves"]}
    manifest_path = destination / MODEL_MANIFEST_NAME
    write_json(manifest_path, read_json(manifest_path) | {"format": run["format"], "lookahead": entry})


def main(run_directory: Path, name: str, /) -> None:
    """Copy `run_directory` to checkpoints/`name`, or only its lookahead predictors if that model is bundled already."""
    destination = BUNDLED_MODELS_DIRECTORY / name
    if destination.exists():
        return add_lookahead(run_directory, destination)
    shutil.copytree(run_directory, destination, ignore=shutil.ignore_patterns("decoder", "world"))
    for checkpoint_path in filter(Path.is_dir, run_directory.iterdir()):
        weights = jax.tree.map(lambda weight: weight.astype(np.float16), checkpoint.restore_tree(checkpoint_path))
        checkpoint.save_tree(destination / checkpoint_path.name, weights)
    manifest_path = destination / MODEL_MANIFEST_NAME
    fingerprint = compute_fingerprint(rage.load(destination).model)
    write_json(manifest_path, read_json(manifest_path) | {"fingerprint": fingerprint})


if __name__ == "__main__":
    tyro.cli(main)
