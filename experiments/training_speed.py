"""Benchmark one training step of each preset in rage and in PyTorch."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
import torch
import transformers
import tyro
from benchmarks.timing import measure_best_times
from common import RESULTS_DIRECTORY, log_row
from torch.nn import functional

from rage.evaluation.results import write_csv
from rage.models.config import DecoderConfig
from rage.models.world_model import PREDICTOR_DISCOUNTS
from rage.training.objectives import WORLD_LOSS_WEIGHT
from rage.training.optimize import make_optimizer, make_train_step
from rage.training.train import PRESETS, initialize_params, make_loss_fn

CHARACTER_VOCAB_SIZE = 1599  # For a preset with a character tokenizer, whose vocabulary depends on the corpus.
LEARNING_RATE = 1e-4


def make_transformers_config(config: DecoderConfig) -> transformers.PretrainedConfig:
    """Convert `config` to a Llama config if it uses rotary embeddings, and otherwise to a GPT-2 config."""
    if config.rope_theta:
        return transformers.LlamaConfig(
            vocab_size=config.vocab_size,
            num_attention_heads=config.num_heads,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            num_hidden_layers=config.num_layers,
        )
    return transformers.GPT2Config(
        vocab_size=config.vocab_size,
        n_head=config.num_heads,
        n_embd=config.hidden_size,
        n_inner=config.intermediate_size,
        n_layer=config.num_layers,
        n_positions=config.max_positions,
        resid_pdrop=0,
        attn_pdrop=0,
        embd_pdrop=0,
    )


class TorchPredictor(torch.nn.Module):
    """The world model's gated predictor in PyTorch: offset(state) + gain(state) * linear(token embedding)."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.hidden = torch.nn.Linear(hidden_size, 2 * hidden_size)
        self.output = torch.nn.Linear(2 * hidden_size, 2 * hidden_size)
        self.shortcut = torch.nn.Linear(hidden_size, hidden_size)
        self.token = torch.nn.Linear(hidden_size, hidden_size)

    def forward(self, states: torch.Tensor, embeddings: torch.Tensor) -> torch.Tensor:
        offset, gain = self.output(functional.gelu(self.hidden(states))).chunk(2, -1)
        return 0.1 * (offset + self.shortcut(states)) + (1 + 0.1 * gain) * self.token(embeddings)


def make_torch_step(config: DecoderConfig, token_ids: torch.Tensor) -> Callable[[], None]:
    """Return a function that runs one PyTorch training step on `token_ids` [batch, sequence_length].

    The decoder is from transformers. The architecture, predictors, loss and optimizer match those of `rage.train`.
    """
    decoder = transformers.AutoModel.from_config(make_transformers_config(config)).train()
    embedding_table = decoder.get_input_embeddings()
    predictors = torch.nn.ModuleList(TorchPredictor(config.hidden_size) for _ in PREDICTOR_DISCOUNTS)
    params = [*decoder.parameters(), *predictors.parameters()]
    optimizer = torch.optim.AdamW(params, LEARNING_RATE, fused=True)
    target_positions = torch.arange(token_ids.shape[1] - 2)
    offsets = target_positions[None] - target_positions[:, None]

    def run_step() -> None:
        embeddings = embedding_table(token_ids[:, :-1])
        hidden_states = decoder(inputs_embeds=functional.dropout(embeddings, 0.1), use_cache=False).last_hidden_state
        logits = hidden_states.flatten(0, 1) @ embedding_table.weight.T
        loss = functional.cross_entropy(logits, token_ids[:, 1:].flatten())

        covariance = hidden_states.flatten(0, 1).T.cov() + 1e-3 * torch.eye(config.hidden_size)
        whitening = torch.linalg.inv(torch.linalg.cholesky(covariance)).T
        states = (hidden_states - hidden_states.mean((0, 1))) @ whitening
        standardized_embeddings = (embeddings - embeddings.mean((0, 1))) / embeddings.std((0, 1))
        for predictor, discount in zip(predictors, PREDICTOR_DISCOUNTS.values(), strict=True):
            targets = states[:, 1:].detach()
            if discount:
                targets = functional.normalize((offsets >= 0) * discount ** offsets.abs(), p=1) @ targets
            predictions = predictor(states[:, :-1], standardized_embeddings[:, 1:])
            loss = loss + WORLD_LOSS_WEIGHT * functional.mse_loss(predictions, targets) / targets.square().mean()

        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return run_step


def make_rage_step(config: DecoderConfig, token_ids: np.ndarray) -> Callable[[], None]:
    """Return a function that runs one rage training step on `token_ids` [batch, sequence_length] and waits for it."""
    optimizer = make_optimizer(num_steps=1000, learning_rate=LEARNING_RATE)
    params = initialize_params(config, seed=0)
    opt_state = optimizer.init(params)
    run_train_step = make_train_step(make_loss_fn(config), optimizer, seed=0)

    def run_step() -> None:
        nonlocal params, opt_state
        params, opt_state, _ = jax.block_until_ready(run_train_step(0, params, opt_state, token_ids))

    return run_step


def main() -> None:
    """Write the milliseconds per training step of each preset to training_speed.csv."""
    records = []
    for preset_name, preset in PRESETS.items():
        config = dataclasses.replace(preset.config, vocab_size=preset.config.vocab_size or CHARACTER_VOCAB_SIZE)
        token_ids = np.random.default_rng(0).integers(config.vocab_size, size=(preset.batch, preset.window + 1))
        step_fns = {
            "rage": make_rage_step(config, token_ids),
            "pytorch": make_torch_step(config, torch.tensor(token_ids)),
        }
        best_times = measure_best_times(step_fns, round_count=10)
        latencies = {f"{framework}_ms": 1e3 * seconds for framework, seconds in best_times.items()}
        records.append(log_row({"preset": preset_name} | latencies))
    write_csv(RESULTS_DIRECTORY / "training_speed.csv", records)


if __name__ == "__main__":
    tyro.cli(main)
