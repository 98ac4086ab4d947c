"""Fitting a world model to a frozen decoder, which runs once over a sample of the corpus."""

import math
import os
from pathlib import Path
from typing import Any, get_args

import numpy as np

from rage.backend.mesh import is_main_process
from rage.core.defaults import DEFAULT_FIT_STEPS, DEFAULT_FIT_TOKENS
from rage.core.pytree import validate_range
from rage.io.progress import log_message
from rage.models.lookahead import Horizon
from rage.models.lookahead_network import GatedPredictor, Predictor, describe_predictor, save_lookaheads
from rage.models.model_directory import LOOKAHEAD_FILE_NAME, MODEL_FORMAT_VERSION, compute_fingerprint
from rage.text.language_model import LanguageModel
from rage.text.load import get_pinned_source
from rage.training.dataset import TokenDataset, split_into_batches
from rage.training.fit_lookahead import LookaheadTrainer
from rage.training.fit_states import fit_state_predictors
from rage.training.hidden_states import BATCH_SIZE, HiddenStateCache
from rage.training.output_directory import (
    TOKEN_FILE,
    WORK_DIRECTORY,
    clean_up_on_corpus_error,
    finalize_run,
    lock_output_directory,
)
from rage.training.synthetic_corpus import sample_corpus

MAX_SEQUENCE_LENGTH = 128
MAX_VALIDATION_BATCHES = 4
MAX_LOOKAHEAD_EPOCHS = 3


def fit(
    corpus: str | Path | None,
    lm: LanguageModel,
    out: str | Path,
    tokens: int = DEFAULT_FIT_TOKENS,
    steps: int = DEFAULT_FIT_STEPS,
    seed: int = 0,
    predictor: Predictor | None = None,
) -> dict[str, float]:
    """Train a world model on the hidden states of a frozen decoder. The same call resumes an interrupted run.

    The world model has a lookahead predictor for required words and one for topics, and two predictors of later hidden
    states. The hidden states are cached in `out`, so memory does not grow with `tokens`.

    Args:
        corpus: A text file with one document per line, a .jsonl file with the field "text", or a directory of such
            files. If None, the corpus is sampled from `lm`.
        lm: The model, from `rage.load`. Its decoder is not modified.
        out: The output directory, which `rage.load` accepts once the run has finished.
        tokens: The number of corpus tokens to train on, rounded up to whole sequences of at most 128.
        steps: The number of batches of 16 sequences that each predictor trains on. A lookahead predictor takes at least
            one pass over the tokens, and at most three.
        seed: The seed of the initialization, the data order and the sampled corpus.
        predictor: A Flax module (Linen or NNX) that replaces the gated lookahead network. It maps states
            [..., hidden_size + 2] and goals [..., 256] to one vector each. Pass it to `rage.load` too.

    Returns:
        The held-out metrics. "words_gain" and "topics_gain" are the nats per token by which knowing the goal lowers the
        cross-entropy. "next_state_cosine" and "future_cosine" are each state predictor's cosine similarity to its
        target, and with the suffix "_of_copying", that of the current state. "effective_rank" is that of the hidden
        states.
    """
    if not isinstance(corpus, str | os.PathLike | None):
        raise ValueError(f"corpus is a {type(corpus).__name__}; expected a path or None, as in fit(corpus, lm, out)")
    corpus_path = None if corpus is None else Path(corpus)
    output_directory = Path(out)
    decoder = lm.decoder
    if lm.source is None:
        raise ValueError("lm.source is None; expected a model from rage.load, whose source is recorded in `out`")
    tokens = int(validate_range("tokens", tokens, low=1, dtype=np.int32))
    steps = int(validate_range("steps", steps, low=1, dtype=np.int32))
    seed = int(validate_range("seed", seed, low=0, dtype=np.uint32))
    settings = {"decoder": compute_fingerprint(decoder), "tokens": tokens, "steps": steps, "seed": seed}
    if predictor is not None:
        settings["predictor"] = describe_predictor(predictor, decoder.config.hidden_size)
    with lock_output_directory(output_directory, corpus_path, **settings) as manifest:
        # "figures" is the stored key of the metrics. `_fit_world_model` adds it to `manifest` in place, on finishing.
        if not manifest.get("figures"):
            dataset = _prepare_dataset(corpus_path, lm, output_directory, tokens, seed)
            caches = _cache_hidden_states(dataset, lm, output_directory, tokens, seed)
            _fit_world_model(lm, caches, predictor or GatedPredictor(), output_directory, manifest)
        elif not (output_directory / LOOKAHEAD_FILE_NAME).exists():
            log_message(
                f"{output_directory} has a finished run without lookahead predictors; for those, pass a new `out`"
            )
        return manifest["figures"]


def _prepare_dataset(
    corpus: Path | None, lm: LanguageModel, output_directory: Path, num_tokens: int, seed: int
) -> TokenDataset:
    """Tokenize `corpus` into a file in `output_directory`, and return a reader of its fixed-length token sequences.

    An existing token file is reused. If `corpus` is None, `num_tokens` tokens are first sampled from `lm`.

    Raises:
        ValueError: If `output_directory` has a token file with a different separator.
    """
    sequence_length = min(MAX_SEQUENCE_LENGTH, lm.decoder.context)  # `context` is the decoder's maximum.
    # The start (BOS) token separates documents. Without one, token 0 is used, since it is in every vocabulary.
    separator_id = lm.start_token or 0
    if corpus is None:
        corpus = sample_corpus(lm, num_tokens, sequence_length, seed, output_directory / WORK_DIRECTORY / "samples")
    # An invalid corpus deletes the run's manifest and intermediate files, unless there is a checkpoint.
    with clean_up_on_corpus_error(output_directory):
        dataset = TokenDataset.from_corpus(
            corpus, lm.tokenizer, separator_id, output_directory / TOKEN_FILE, sequence_length
        )
    if dataset.separator_id != separator_id:
        raise ValueError(
            f"cannot resume {output_directory}: its token file has token {dataset.separator_id} between documents; "
            f"expected token {separator_id} for {lm.name}; pass a different `out`"
        )
    return dataset


def _cache_hidden_states(
    dataset: TokenDataset, lm: LanguageModel, output_directory: Path, num_tokens: int, seed: int
) -> tuple[HiddenStateCache, HiddenStateCache]:
    """Compute the hidden states of `num_tokens` training tokens of `dataset`, and those of held-out tokens."""

    def fill_cache(split: str, offsets: np.ndarray) -> HiddenStateCache:
        directory = output_directory / WORK_DIRECTORY / split
        cache = HiddenStateCache(
            dataset.path, np.stack(split_into_batches(offsets, BATCH_SIZE)), dataset.sequence_length, directory
        )
        cache.fill(lm, f"Computing hidden states ({split})")
        return cache

    num_sequences = min(dataset.num_train_sequences, math.ceil(num_tokens / dataset.sequence_length))
    return (
        fill_cache("train", dataset.get_train_offsets(seed, 0, num_sequences)),
        fill_cache("validation", dataset.get_validation_offsets()[: MAX_VALIDATION_BATCHES * BATCH_SIZE]),
    )


def _fit_world_model(
    lm: LanguageModel,
    caches: tuple[HiddenStateCache, HiddenStateCache],
    predictor: Predictor,
    output_directory: Path,
    manifest: dict[str, Any],
) -> None:
    """Train all predictors on the training and validation `caches`, save them, and complete the run's `manifest`."""
    num_steps, seed = manifest["settings"]["steps"], manifest["settings"]["seed"]
    log_message("Training the state predictors")
    whitener, state_params, loss_curve, metrics = fit_state_predictors(lm, *caches, num_steps, seed, output_directory)
    trainer = LookaheadTrainer.create(lm, *caches)
    epoch_batches = len(trainer.train_cache)
    num_batches = min(max(num_steps, epoch_batches), MAX_LOOKAHEAD_EPOCHS * epoch_batches)
    params, gain_curves = {}, {}
    for horizon in get_args(Horizon):
        log_message(f"Training the lookahead predictor for {horizon}; its validation loss is the negated gain")
        checkpoint_directory = output_directory / WORK_DIRECTORY / f"{horizon}-steps"
        params[horizon], gain_curves[horizon] = trainer.fit_horizon(
            horizon, predictor, num_batches, seed, checkpoint_directory
        )
        metrics[f"{horizon}_gain"] = max(gain for _, gain in gain_curves[horizon])
    if is_main_process():
        save_lookaheads(output_directory, trainer.statistics, params)
    manifest |= {
        "format": MODEL_FORMAT_VERSION,  # The run may have started in an earlier format.
        "decoder": get_pinned_source(lm),
        "fingerprint": compute_fingerprint(lm.decoder),
        "figures": metrics,
        "gain_curves": gain_curves,
    }
    finalize_run(output_directory, manifest, whitener, state_params, loss_curve)
