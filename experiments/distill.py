"""Distill classifier-free guidance into gpt2's topic predictor, on random one-word goals of any rarity."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from common import RUNS_DIRECTORY

import rage
from rage.io.files import read_texts
from rage.models.decoder import compute_latents
from rage.models.lookahead import WINDOW_LENGTH, build_predictor_inputs
from rage.models.lookahead_network import (
    GatedPredictor,
    Statistics,
    initialize_lookahead,
    project_goal_tokens,
    project_tokens,
    save_lookaheads,
)
from rage.training.fit_lookahead import compute_components, sample_candidates
from rage.training.hindsight_goals import TokenProperties
from rage.training.optimize import optimize_params

DISTILLED_DIRECTORY = RUNS_DIRECTORY / "distilled"
TEXT_COUNT, TEXT_LENGTH, GOAL_COUNT = 256, 8, 4096
BATCH_SIZE, CANDIDATE_COUNT, STEP_COUNT = 64, 2048, 400
GUIDANCE_SCALE = 2.5  # The tuned scale of frontier.py.


def load_distilled_model(lm: rage.LanguageModel) -> rage.LanguageModel:
    """Return gpt2, `lm`, with the predictor that `main` has trained."""
    return dataclasses.replace(lm, world_directory=DISTILLED_DIRECTORY)


def compute_last_latents(lm: rage.LanguageModel, token_ids: np.ndarray) -> np.ndarray:
    """Return the hidden states after the last `TEXT_LENGTH` tokens of each row."""
    batches = np.split(token_ids, len(token_ids) // 32)
    return np.concatenate([compute_latents(lm.model, batch, batch >= 0)[:, -TEXT_LENGTH:] for batch in batches])


def main(corpus: Path, /) -> None:
    """Write runs/distilled. The texts are the beginnings of paragraphs in the .jsonl file `corpus`."""
    lm, rng = rage.load("gpt2"), np.random.default_rng(0)
    properties, head = TokenProperties.from_model(lm), np.asarray(lm.decoder.head)
    paragraphs = [paragraph[:200] for text in read_texts(corpus, "text") for paragraph in text.split("\n")]
    indices = rng.choice(len(paragraphs), TEXT_COUNT, replace=False)
    texts = np.array([[lm.start_token, *lm.encode(paragraphs[index])[:TEXT_LENGTH]] for index in indices], np.int32)
    goal_ids = rng.choice(np.flatnonzero(properties.starts_word[:25_000]), GOAL_COUNT, replace=False).astype(np.int32)
    prefix = np.tile(np.int32(lm.encode("Topic: a.\n")), (GOAL_COUNT, 1))
    prefix[:, 2] = goal_ids
    repeat_count = GOAL_COUNT // TEXT_COUNT
    latents = np.tile(compute_last_latents(lm, texts), (repeat_count, 1, 1))
    conditional_latents = compute_last_latents(lm, np.hstack([prefix, np.tile(texts[:, 1:], (repeat_count, 1))]))
    teacher_latents = latents + GUIDANCE_SCALE * (conditional_latents - latents)
    statistics = Statistics(latents.mean((0, 1)), latents.std((0, 1)), head[goal_ids].mean(0), head.std(0))

    def get_batch(step: int, rows: Any = None) -> Any:
        rng = np.random.default_rng(step)
        rows = rng.integers(BATCH_SIZE, GOAL_COUNT, BATCH_SIZE) if rows is None else rows
        required_ids = np.append(np.arange(256), goal_ids[rows])
        token_ids, log_weights = sample_candidates(rng, properties.surprisals, required_ids, CANDIDATE_COUNT)
        return latents[rows], teacher_latents[rows], head[goal_ids[rows]], head[token_ids], log_weights

    def compute_loss(params: Any, batch: Any, _dropout_key: Any) -> tuple[jax.Array, dict[str, Any]]:
        """Return the KL divergence from the teacher."""
        student, teacher, goal_rows, candidate_rows, log_weights = batch
        states, goals = build_predictor_inputs(
            (student - statistics.latent_mean) / statistics.latent_scale,
            project_goal_tokens(params, statistics, goal_rows)[:, None],
            jnp.ones((*student.shape[:2], 1)),
            jnp.full(student.shape[:2], WINDOW_LENGTH),
        )
        scores = params.network(states, goals) @ project_tokens(params, statistics, candidate_rows).T
        log_probs = jax.nn.log_softmax(student @ candidate_rows.T + log_weights + scores)
        return optax.kl_divergence(log_probs, jax.nn.softmax(teacher @ candidate_rows.T + log_weights)).mean(), {}

    components = jnp.asarray(compute_components(head[::7] / statistics.head_scale))
    params, _, _ = optimize_params(
        compute_loss,
        initialize_lookahead(GatedPredictor(), jax.random.key(0), components),
        get_batch,
        [get_batch(0, np.arange(BATCH_SIZE))],  # These goals are held out.
        num_steps=STEP_COUNT,
        learning_rate=2e-3,
        seed=0,
        checkpoint_directory=DISTILLED_DIRECTORY / "steps",
    )
    save_lookaheads(DISTILLED_DIRECTORY, statistics, {"topics": params})
    shutil.rmtree(DISTILLED_DIRECTORY / "steps")


if __name__ == "__main__":
    tyro.cli(main)
