"""Training from scratch: a tokenizer, then a decoder and its world model jointly."""

import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rage.core.pytree import validate_range
from rage.io import checkpoint
from rage.io.files import write_atomically
from rage.models.config import DecoderConfig
from rage.models.decoder import Decoder, compute_latents
from rage.models.model_directory import compute_fingerprint
from rage.models.world_model import Whitener, initialize_predictors
from rage.text.tokenizer import Tokenizer
from rage.training.corpus import read_chunks
from rage.training.dataset import TokenDataset, split_into_batches
from rage.training.objectives import Metrics, compute_effective_rank, compute_joint_loss
from rage.training.optimize import LossFn, optimize_params
from rage.training.output_directory import (
    CHECKPOINT_DIRECTORY,
    TOKEN_FILE,
    TOKENIZER_FILE,
    clean_up_on_corpus_error,
    finalize_run,
    lock_output_directory,
)
from rage.training.tokenizer_training import EOS_TOKEN_ID, train_bpe_tokenizer, train_character_tokenizer

NUM_WHITENING_BATCHES = 16  # The final whitening transform is estimated on this many training batches.


class Preset(NamedTuple):
    """The architecture and hyperparameters of a training run.

    Attributes:
        config: The decoder's architecture. Its `vocab_size` is the maximum size of the BPE vocabulary, or 0 for a
            character tokenizer.
        window: The sequence length, in input tokens.
        batch: The batch size, in sequences.
        epochs: The number of passes over the corpus, unless `train` is called with `steps`.
        learning_rate: The peak learning rate.
        block_lr_scale: The learning rate of the transformer blocks, relative to `learning_rate`.
    """

    config: DecoderConfig
    window: int
    batch: int
    epochs: int
    learning_rate: float
    block_lr_scale: float = 1.0

    def to_record(self) -> dict[str, Any]:
        """Return the training hyperparameters under their keys in the run's manifest, which a resumed run must match.

        `window` is the sequence length. "block_share" is the stored key of the transformer blocks' learning rate scale.
        """
        return {
            "config": self.config.to_record(),
            "window": self.window,
            "batch": self.batch,
            "epochs": self.epochs,
            "learning_rate": self.learning_rate,
            "block_share": self.block_lr_scale,
        }


PRESETS = {
    "mini": Preset(
        DecoderConfig(
            vocab_size=16_392,
            max_positions=128,
            hidden_size=192,
            num_layers=4,
            num_heads=3,
            num_kv_heads=3,
            head_dim=64,
            intermediate_size=512,
            norm="rms",
            mlp="swiglu",
            rope_theta=10_000.0,
            qkv_bias=False,
            output_bias=False,
            mlp_bias=False,
        ),
        window=128,
        batch=16,
        epochs=4,
        learning_rate=2.5e-3,
        block_lr_scale=0.15,
    ),
    "tang": Preset(
        DecoderConfig(
            vocab_size=0,
            max_positions=96,
            hidden_size=24,
            num_layers=3,
            num_heads=2,
            num_kv_heads=2,
            head_dim=12,
            intermediate_size=48,
        ),
        window=96,
        batch=16,
        epochs=40,
        learning_rate=1e-2,
    ),
}


def train(
    corpus: str | Path, out: str | Path, preset: str | Preset = "mini", steps: int | None = None, seed: int = 0
) -> dict[str, float]:
    """Pretrain a tokenizer, a decoder and its world model from scratch. The same call resumes an interrupted run.

    The world model is a pair of small networks that predict the decoder's later hidden states, for steering.

    Args:
        corpus: A text file with one document per line, a .jsonl file with the field "text", or a directory of such
            files.
        out: The output directory, which `rage.load` accepts once the run has finished.
        preset: The architecture and hyperparameters: a key of `PRESETS`, or a `Preset`.
        steps: The number of optimizer steps. By default, it follows from the preset's `epochs`.
        seed: The seed of the initialization, the data order and dropout.

    Returns:
        The validation metrics of the saved parameters, by name.
    """
    corpus_path = Path(corpus)
    output_directory = Path(out)
    if isinstance(preset, str):
        if preset not in PRESETS:
            raise ValueError(f"unknown preset {preset!r}; expected {' or '.join(PRESETS)}")
        preset = PRESETS[preset]
    if steps is not None:
        steps = int(validate_range("steps", steps, low=1, dtype=np.int32))
    seed = int(validate_range("seed", seed, low=0, dtype=np.uint32))
    with lock_output_directory(output_directory, corpus_path, **preset.to_record(), steps=steps, seed=seed) as manifest:
        if not manifest.get("figures"):  # "figures" holds the validation metrics of a finished run.
            _run_training(corpus_path, output_directory, manifest, preset, steps, seed)
        return manifest["figures"]


def initialize_params(config: DecoderConfig, seed: int) -> dict[str, Any]:
    """Return random parameters for the decoder, and for the small networks that predict its later hidden states."""
    decoder_key, predictor_key = jax.random.split(jax.random.key(seed))
    decoder = jax.jit(Decoder.random, static_argnums=1)(decoder_key, config)
    return {"decoder": decoder.params, "predictors": initialize_predictors(predictor_key, config.hidden_size)}


def make_loss_fn(config: DecoderConfig) -> LossFn:
    """Return the pretraining loss for a decoder of `config`: cross-entropy plus the hidden-state prediction error.

    It maps ({"decoder": ..., "predictors": ...}, token_ids, dropout_key) to (loss, metrics).
    """

    def compute_loss(params: Any, token_ids: Array, dropout_key: Array | None) -> tuple[Array, Metrics]:
        """Return the next-token cross-entropy plus the hidden-state predictors' weighted error, and their metrics."""
        return compute_joint_loss(Decoder(params["decoder"], config), params["predictors"], token_ids, dropout_key)

    return compute_loss


def _run_training(
    corpus: Path, output_directory: Path, manifest: dict[str, Any], preset: Preset, num_steps: int | None, seed: int
) -> None:
    """Train a tokenizer, then a decoder jointly with its world model, and save them in the locked `output_directory`.

    The world model predicts the decoder's later whitened hidden states. `num_steps` defaults to `preset.epochs` passes
    over `corpus`. The config, the weights' fingerprint and the validation metrics ("figures") are added to `manifest`.
    """
    with clean_up_on_corpus_error(output_directory):
        tokenizer = _load_or_train_tokenizer(corpus, output_directory, preset.config.vocab_size)
        # `window` is the number of input tokens. The extra token is the target of the last input position.
        dataset = TokenDataset.from_corpus(
            corpus, tokenizer, EOS_TOKEN_ID, output_directory / TOKEN_FILE, sequence_length=preset.window + 1
        )
    config = dataclasses.replace(preset.config, vocab_size=tokenizer.vocab_size, end_tokens=(EOS_TOKEN_ID,))
    batch_size = preset.batch
    if num_steps is None:
        num_steps = math.ceil(preset.epochs * dataset.num_train_sequences / batch_size)
    params, loss_curve, metrics = optimize_params(
        make_loss_fn(config),
        initialize_params(config, seed),
        lambda step: dataset.read_train_sequences(seed, step * batch_size, batch_size),
        split_into_batches(dataset.read_validation_sequences(), batch_size),
        num_steps=num_steps,
        learning_rate=preset.learning_rate,
        block_lr_scale=preset.block_lr_scale,
        seed=seed,
        checkpoint_directory=output_directory / CHECKPOINT_DIRECTORY,
    )

    # Training whitens each batch separately. The saved world model needs fixed statistics, from a larger sample.
    decoder = Decoder(jax.device_put(params["decoder"]), config)
    sample_ids = dataset.read_train_sequences(seed, 0, NUM_WHITENING_BATCHES * batch_size)[:, :-1]
    hidden_states = jnp.concatenate(
        [compute_latents(decoder, batch, batch >= 0) for batch in split_into_batches(sample_ids, batch_size)]
    )
    whitener = Whitener.fit(hidden_states, decoder.embedding[sample_ids], is_smooth=True)

    checkpoint.save_tree(output_directory / "decoder", decoder.params)
    manifest["config"] = config.to_record()
    manifest["fingerprint"] = compute_fingerprint(decoder)
    manifest["figures"] = metrics | {"effective_rank": float(compute_effective_rank(hidden_states))}
    finalize_run(output_directory, manifest, whitener, params["predictors"], loss_curve)


def _load_or_train_tokenizer(corpus: Path, output_directory: Path, max_vocab_size: int) -> Tokenizer:
    """Load the tokenizer in `output_directory`, first training it on `corpus` if there is none.

    A `max_vocab_size` of 0 selects a character tokenizer, and any other value selects BPE.
    """
    tokenizer_path = output_directory / TOKENIZER_FILE
    if not tokenizer_path.exists():
        texts = (chunk.text for chunk in read_chunks(corpus))
        tokenizer = train_bpe_tokenizer(texts, max_vocab_size) if max_vocab_size else train_character_tokenizer(texts)
        with write_atomically(tokenizer_path) as temporary_path:
            tokenizer.backend.save(str(temporary_path), pretty=False)
    return Tokenizer.read(output_directory)
