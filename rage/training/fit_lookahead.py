"""Training of a lookahead predictor, by the next-token cross-entropy of the decoder's logits plus its scores."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float, Int

from rage.backend.mesh import to_host
from rage.models.config import DecoderConfig
from rage.models.decoder_stages import scale_logits
from rage.models.lookahead import Horizon, average_token_vectors, build_predictor_inputs
from rage.models.lookahead_network import (
    LookaheadParams,
    Predictor,
    Statistics,
    initialize_lookahead,
    project_goal_tokens,
    project_tokens,
)
from rage.text.language_model import LanguageModel
from rage.training.hidden_states import HiddenStateCache
from rage.training.hindsight_goals import Goals, TokenProperties, sample_goals
from rage.training.optimize import STEP_COLUMN, VALIDATION_LOSS_COLUMN, optimize_params

LEARNING_RATE = 1e-3
STEPS_PER_BATCH = 2  # A step takes a part of a cached batch, since fewer targets need fewer candidates.
NUM_TRAIN_CANDIDATES = 1280  # Exceeds the number of targets and goal words in a step.
NUM_VALIDATION_CANDIDATES = 4096
NUM_STATISTICS_BATCHES = 8
MAX_STATISTICS_TOKENS = 8192  # The rows of the LM head from which its statistics are estimated.
MIN_VARIANCE = 0.1
MIN_SCALE = 1e-6


class Candidates(NamedTuple):
    """The tokens of a sampled softmax.

    Attributes:
        token_ids: In ascending order.
        log_weights: The negative log of each token's inclusion probability, which makes the normalizer unbiased.
    """

    token_ids: Int[np.ndarray, " num_candidates"]
    log_weights: Float[np.ndarray, " num_candidates"]


class Batch(NamedTuple):
    """The inputs of one step, in which a token is referred to by its index among the candidates.

    Attributes:
        latents: The decoder's hidden states, [batch, length, hidden_size].
        targets: The index of each position's next token, [batch, length].
        goals: The goal at each position.
        word_rows: For each of `goals.words`, the mean of its rows in the LM head, [batch, num_words, hidden_size].
        candidate_rows: The LM head's row for each candidate, [num_candidates, hidden_size].
        log_weights: The negative log of each candidate's inclusion probability, [num_candidates].
    """

    latents: Any
    targets: Any
    goals: Goals
    word_rows: Any
    candidate_rows: Any
    log_weights: Any


def sample_candidates(rng: np.random.Generator, surprisals: np.ndarray, required_ids: Any, count: int) -> Candidates:
    """Select `count` tokens by priority sampling: all of `required_ids`, and others by the root of their frequency."""
    if count >= len(surprisals):
        return Candidates(np.arange(len(surprisals)), np.zeros(len(surprisals), np.float32))
    weights = np.exp(-0.5 * np.nan_to_num(surprisals, posinf=surprisals.min()))
    weights[required_ids] = np.inf
    priorities = weights / (1 - rng.random(len(weights)))
    order = np.argpartition(-priorities, count)
    token_ids = np.sort(order[:count])
    inclusion_probs = np.minimum(weights[token_ids] / priorities[order[count]], 1)
    return Candidates(token_ids, -np.log(inclusion_probs).astype(np.float32))


def compute_components(rows: Float[np.ndarray, "num_rows size"]) -> Float[np.ndarray, "size size"]:
    """Return the principal components of standardized `rows` as columns, largest first, scaled to unit variance."""
    variances, vectors = np.linalg.eigh(np.cov(rows, rowvar=False))
    return (vectors / np.sqrt(variances.clip(min=MIN_VARIANCE)))[:, ::-1].astype(np.float32)


def compute_goal_loss(
    params: LookaheadParams, statistics: Statistics, config: DecoderConfig, batch: Batch, uses_goal: bool
) -> Float[Array, ""]:
    """Return the mean cross-entropy of the decoder's logits plus the scores for the goals, or else for empty goals."""
    latents = batch.latents.astype(jnp.float32)
    word_vectors = jax.vmap(project_goal_tokens, (None, None, 0))(params, statistics, batch.word_rows)
    standard_scores = (latents - statistics.latent_mean[None, None]) / statistics.latent_scale[None, None]
    is_pending = jnp.asarray(batch.goals.is_pending, jnp.float32)
    states, goals = build_predictor_inputs(standard_scores, word_vectors, is_pending, jnp.asarray(batch.goals.budgets))
    scores = params.network(states, uses_goal * goals) @ project_tokens(params, statistics, batch.candidate_rows).T

    logits = scale_logits(config, latents @ batch.candidate_rows.T) + batch.log_weights[None, None] + scores
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean()


@dataclass(frozen=True, eq=False)
class LookaheadTrainer:
    """The decoder statistics and cached hidden states on which the predictor of each horizon is trained.

    Attributes:
        config: The decoder's architecture.
        head: Its LM head, on the host.
        properties: The description of its tokens.
        statistics: The standardization of its hidden states and of `head`.
        components: The principal components of `head`, which initialize the projections.
        train_cache: The hidden states to train on.
        validation_cache: The held-out hidden states.
    """

    config: DecoderConfig
    head: np.ndarray
    properties: TokenProperties
    statistics: Statistics
    components: np.ndarray
    train_cache: HiddenStateCache
    validation_cache: HiddenStateCache

    @classmethod
    def create(
        cls, lm: LanguageModel, train_cache: HiddenStateCache, validation_cache: HiddenStateCache
    ) -> "LookaheadTrainer":
        """Estimate the statistics, from the first training batches and from evenly spaced rows of the LM head."""
        head = to_host(lm.decoder.head)
        rows = head[:: 1 + len(head) // MAX_STATISTICS_TOKENS].astype(np.float32)
        batch_indices = range(min(len(train_cache), NUM_STATISTICS_BATCHES))
        batches = zip(*map(train_cache.read_batch, batch_indices), strict=True)
        latents, token_ids = map(np.concatenate, batches)
        properties = TokenProperties.from_model(lm)
        # Goals are centered, or else the network could use their mean to adapt the decoder to the corpus.
        goals = sample_goals(np.random.default_rng(0), token_ids[:, 1:], latents.shape[1], "topics", properties)
        words = goals.words[goals.is_pending.any(1)]
        word_rows = average_token_vectors(head[words].astype(np.float32), words)
        latents = latents.astype(np.float32)
        statistics = Statistics(
            latents.mean((0, 1)),
            latents.std((0, 1)) + MIN_SCALE,
            word_rows.sum(0) / max(len(words), 1),
            rows.std(0) + MIN_SCALE,
        )
        components = compute_components(rows / statistics.head_scale)
        return cls(lm.decoder.config, head, properties, statistics, components, train_cache, validation_cache)

    def fit_horizon(
        self, horizon: Horizon, predictor: Predictor, num_batches: int, seed: int, checkpoint_directory: Path
    ) -> tuple[LookaheadParams, list[tuple[int, float]]]:
        """Train `predictor` for `horizon` on `num_batches` cached batches, resuming from `checkpoint_directory`.

        Returns:
            The parameters of highest held-out gain, and each checkpoint's number of training tokens and held-out gain.
            The gain is the reduction of the cross-entropy that knowing the goal brings, in nats per token.
        """

        batch_order = np.random.default_rng(seed).permutation(len(self.train_cache)).tolist()

        def get_train_batch(step: int) -> Batch:
            batch_count, part_index = divmod(step, STEPS_PER_BATCH)
            latents, token_ids = self.train_cache.read_batch(batch_order[batch_count % len(batch_order)])
            part_size = math.ceil(len(latents) / STEPS_PER_BATCH)
            rows = (part_index * part_size + np.arange(part_size)) % len(latents)  # All parts have one shape.
            return self.build_batch(np.random.default_rng([seed, step]), latents[rows], token_ids[rows], horizon)

        validation_batches = [
            self.build_batch(
                np.random.default_rng(index), *self.validation_cache.read_batch(index), horizon, is_validation=True
            )
            for index in range(len(self.validation_cache))
        ]
        params, loss_curve, _ = optimize_params(
            self.compute_loss,
            initialize_lookahead(predictor, jax.random.key(seed), jnp.asarray(self.components)),
            get_train_batch,
            validation_batches,
            num_steps=STEPS_PER_BATCH * num_batches,
            learning_rate=LEARNING_RATE,
            seed=seed,
            checkpoint_directory=checkpoint_directory,
        )
        tokens_per_step = get_train_batch(0).targets.size
        return params, [
            (int(row[STEP_COLUMN]) * tokens_per_step, -float(row[VALIDATION_LOSS_COLUMN])) for row in loss_curve
        ]

    def build_batch(
        self, rng: np.random.Generator, latents: Any, token_ids: Any, horizon: Horizon, is_validation: bool = False
    ) -> Batch:
        """Sample goals and candidates for the hidden states `latents` and their `token_ids`, from `read_batch`."""
        length = latents.shape[1]
        goals = sample_goals(rng, token_ids[:, 1:], length, horizon, self.properties)
        targets = token_ids[:, 1 : length + 1]
        # A topic's own words get the highest scores. A word's neighbors are mostly targets already.
        required_ids = np.append(targets, goals.words[..., 0]) if horizon == "topics" else targets
        num_candidates = NUM_VALIDATION_CANDIDATES if is_validation else NUM_TRAIN_CANDIDATES
        candidates = sample_candidates(rng, self.properties.surprisals, required_ids, num_candidates)
        return Batch(
            latents=latents,
            targets=np.searchsorted(candidates.token_ids, targets),
            goals=goals,
            word_rows=average_token_vectors(self.head[goals.words].astype(np.float32, copy=False), goals.words),
            candidate_rows=self.head[candidates.token_ids].astype(np.float32, copy=False),
            log_weights=candidates.log_weights,
        )

    def compute_loss(self, params: LookaheadParams, batch: Batch, dropout_key: Array | None) -> tuple[Array, Any]:
        """Return the cross-entropy in training. In validation, subtract that for empty goals: the negated gain."""
        loss = compute_goal_loss(params, self.statistics, self.config, batch, uses_goal=True)
        if dropout_key is None:
            loss -= compute_goal_loss(params, self.statistics, self.config, batch, uses_goal=False)
        return loss, {}
