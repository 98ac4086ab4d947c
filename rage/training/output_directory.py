"""The output directory of a training run, which is locked during the run and is a loadable model after it."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from rage.backend.mesh import is_main_process, main_process_first
from rage.io import checkpoint
from rage.io.files import write_json
from rage.io.run_directory import lock_run_directory
from rage.models.model_directory import MODEL_FORMAT_VERSION, MODEL_MANIFEST_NAME
from rage.models.world_model import Whitener
from rage.training.corpus import compute_corpus_digest
from rage.training.optimize import STEP_COLUMN, TRAIN_LOSS_COLUMN, VALIDATION_LOSS_COLUMN

MIN_CORPUS_CHARACTERS = 5000

# Paths relative to the output directory. `WORK_DIRECTORY` has the intermediate files, and is deleted after the run.
TOKENIZER_FILE = Path("tokenizer.json")
WORK_DIRECTORY = Path("work")
TOKEN_FILE = WORK_DIRECTORY / "tokens"
CHECKPOINT_DIRECTORY = WORK_DIRECTORY / "steps"
WHITENER_DIRECTORY = WORK_DIRECTORY / "whitener"


def lock_output_directory(
    output_directory: Path, corpus: Path | None, **settings: Any
) -> contextlib.AbstractContextManager[dict[str, Any]]:
    """Return a context manager that locks `output_directory` and yields the run's manifest (JSON metadata).

    An existing run resumes only if it has the same `corpus` contents and hyperparameters `settings`. If it has
    finished, the manifest has its metrics under the key "figures". `corpus` is None if the training text is sampled
    from the model.
    """
    corpus_digest = None
    if corpus is not None:
        if output_directory.resolve().is_relative_to(corpus.resolve()):
            raise ValueError(f"out={output_directory} is inside the corpus {corpus}; expected a directory outside it")
        # Hashing reads the entire corpus, so it also rejects one with fewer than `MIN_CORPUS_CHARACTERS` characters.
        corpus_digest = compute_corpus_digest(corpus, MIN_CORPUS_CHARACTERS)
    manifest = {"format": MODEL_FORMAT_VERSION, "settings": {"corpus": corpus_digest, **settings}}
    return lock_run_directory(output_directory / MODEL_MANIFEST_NAME, manifest)


@contextlib.contextmanager
def clean_up_on_corpus_error(output_directory: Path) -> Iterator[None]:
    """Delete the run's files if the body raises `ValueError` before there is a checkpoint.

    The same `output_directory` then accepts a corrected corpus, although its digest differs.
    """
    try:
        yield
    except ValueError:
        if not (output_directory / CHECKPOINT_DIRECTORY).exists():
            shutil.rmtree(output_directory / WORK_DIRECTORY, ignore_errors=True)
            (output_directory / TOKENIZER_FILE).unlink(missing_ok=True)
            (output_directory / MODEL_MANIFEST_NAME).unlink(missing_ok=True)
        raise


def finalize_run(
    output_directory: Path, manifest: dict[str, Any], whitener: Whitener, predictor_params: Any, loss_curve: np.ndarray
) -> None:
    """Save the world model, a plot of `loss_curve` and the final `manifest`, then delete the intermediate files.

    The world model is `whitener`, the whitening transform for hidden states, and `predictor_params`, the networks that
    predict later states. `manifest` marks the run as finished, so it is written after them.
    """
    # "frame" is the stored key of the whitening transform.
    checkpoint.save_tree(output_directory / "world", {"frame": whitener.to_record(), "predictors": predictor_params})
    figure = _plot_loss_curve(loss_curve)
    with main_process_first():
        if is_main_process():
            figure.savefig(output_directory / "loss.png", dpi=110)
            write_json(output_directory / MODEL_MANIFEST_NAME, manifest)
            shutil.rmtree(output_directory / WORK_DIRECTORY)


def _plot_loss_curve(loss_curve: np.ndarray) -> Figure:
    """Plot the training and validation losses in `loss_curve` [num_checkpoints, 3] against the step."""
    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.subplots()
    steps = loss_curve[:, STEP_COLUMN]
    axes.plot(steps, loss_curve[:, TRAIN_LOSS_COLUMN], "--", label="training")
    axes.plot(steps, loss_curve[:, VALIDATION_LOSS_COLUMN], "o-", markersize=3, label="validation")
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    return figure
