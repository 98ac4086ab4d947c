"""Training of the two state predictors, which regress a frozen decoder's later hidden states."""

import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from rage.backend.mesh import main_process_first, to_host
from rage.io import checkpoint
from rage.io.progress import log_message
from rage.models.world_model import Whitener, initialize_predictors
from rage.text.language_model import LanguageModel
from rage.training.hidden_states import HiddenStateCache
from rage.training.objectives import Metrics, compute_effective_rank, compute_world_loss
from rage.training.optimize import optimize_params
from rage.training.output_directory import CHECKPOINT_DIRECTORY, WHITENER_DIRECTORY

LEARNING_RATE = 2e-3
MAX_WHITENING_BATCHES = 32


def fit_state_predictors(
    lm: LanguageModel,
    train_cache: HiddenStateCache,
    validation_cache: HiddenStateCache,
    num_steps: int,
    seed: int,
    output_directory: Path,
) -> tuple[Whitener, Any, np.ndarray, dict[str, float]]:
    """Fit a whitening transform, then train the predictors on whitened states, resuming from `output_directory`.

    Returns:
        The transform, the predictors' parameters, the loss curve, and the metrics.
    """
    num_batches = train_cache.num_full_context_batches
    embedding_table = to_host(lm.decoder.embedding)

    def read_batch(cache: HiddenStateCache, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the hidden states of a batch, and the embeddings of the tokens that they follow."""
        latents, token_ids = cache.read_batch(index)
        return latents.astype(np.float32), embedding_table[token_ids[:, : latents.shape[1]]].astype(np.float32)

    sample = [read_batch(train_cache, index) for index in range(min(num_batches, MAX_WHITENING_BATCHES))]
    latents, embeddings = map(np.concatenate, zip(*sample, strict=True))
    whitener = _load_or_fit_whitener(latents, embeddings, output_directory)
    effective_rank = float(jax.jit(compute_effective_rank)(latents))
    del sample, latents, embeddings

    def compute_loss(params: Any, batch: tuple[Array, Array], _dropout_key: Array | None) -> tuple[Array, Metrics]:
        return compute_world_loss(params, whitener(batch[0]), whitener.standardize_embeddings(batch[1]))

    params, loss_curve, metrics = optimize_params(
        compute_loss,
        initialize_predictors(jax.random.key(seed), embedding_table.shape[1]),
        lambda step: read_batch(train_cache, step % num_batches),
        [read_batch(validation_cache, index) for index in range(validation_cache.num_full_context_batches)],
        num_steps=num_steps,
        learning_rate=LEARNING_RATE,
        seed=seed,
        checkpoint_directory=output_directory / CHECKPOINT_DIRECTORY,
    )
    return whitener, params, loss_curve, metrics | {"effective_rank": effective_rank}


def _load_or_fit_whitener(latents: np.ndarray, embeddings: np.ndarray, output_directory: Path) -> Whitener:
    """Return the whitening transform that is stored in `output_directory`, first fitting it if there is none.

    The signs of principal components differ between devices, so a checkpoint is valid only with its own transform.
    """
    path = output_directory / WHITENER_DIRECTORY
    with main_process_first():
        is_stored = path.exists()
        if not is_stored and (output_directory / CHECKPOINT_DIRECTORY).exists():
            log_message(f"{path} is missing, so the state predictors restart at step 0")
            shutil.rmtree(output_directory / CHECKPOINT_DIRECTORY)
    if not is_stored:
        checkpoint.save_tree(path, jax.jit(Whitener.fit)(latents, embeddings).to_record())
    return Whitener.from_record(checkpoint.restore_tree(path))
