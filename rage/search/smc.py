"""Sequential Monte Carlo (SMC) over token sequences, guided by a token scorer.

Each step multiplies a particle's weight by the total weight of its candidate tokens, resamples the population if its
effective sample size is low, and samples one candidate for each particle. The weight increment does not depend on the
sampled token, so resampling can precede sampling.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from rage.core.batch_ops import flatten_group_indices, group_rows, take_from_groups
from rage.core.jit import bounded_jit
from rage.core.pytree import Node, static, validate_range
from rage.core.types import Append, Finish, Generation, Model, Move, StopRule, Turn
from rage.decoding.generate import build_decode_inputs, scan_decode_steps
from rage.decoding.wrappers import resolve_strategy
from rage.sampling.categorical import as_keys, sample, sample_from_candidates
from rage.sampling.samplers import Sample, derive_step_keys
from rage.search.scorers import as_scorer

MAX_PARTICLES = 2**20
STEP_STREAM_ID = 2**31  # Folded into a population's key, to separate the steps' random stream from the final sample's.


class Population(NamedTuple):
    """Sequential Monte Carlo output: the weighted particles of each prompt.

    Attributes:
        sequences: A `Generation` with leading axes [num_prompts, num_particles].
        log_weights: Normalized log-weights [num_prompts, num_particles]. All are -inf for a prompt that failed.
    """

    sequences: Generation
    log_weights: Float[Array, "num_prompts num_particles"]


class ParticleState(NamedTuple):
    """The state that `Particles` carries between decode steps. There is one population per completion."""

    keys: Array  # [num_populations] PRNG keys.
    log_weights: Float[Array, "num_populations num_particles"]  # Unnormalized; reset to 0 by resampling.


class Particles(Node):
    """Sequential Monte Carlo: samples whole sequences from a target distribution, by weighting and resampling.

    Each completion is sampled from a separate population of `count` particles, because samples from one population
    would often be identical. As `count` grows, the distribution of a completion x converges to the target, which
    depends on `energy`:

    - A `Sample`: p(x), conditioned on the constraints and the filters allowing x.
    - An `EnergySearch`: proportional to p(x) * exp(-total cost / gamma), over the sequences whose tokens are all on
      its shortlist.
    - Another `TokenScorer`, or a function: proportional to exp(-total energy).

    Attributes:
        count: Number of particles per completion, from 1 to 2**20. Each takes one batch row.
        energy: Any token scorer: a `TokenScorer` such as the `EnergySearch` from `rage.steer`, a `Sample`, or a
            function from a `Turn` to energies [batch, vocab_size], where lower is better.
    """

    count: int = static()
    energy: Any = Sample()

    def __post_init__(self) -> None:
        """Validate the particle `count`, and that the token scorer `energy` defines a distribution to sample from."""
        super().__post_init__()
        self.assign(
            count=int(validate_range("Particles' count", self.count, low=1, high=MAX_PARTICLES, dtype=np.int32))
        )
        as_scorer(self.energy).validate_for_sampling()

    @property
    def search_width(self) -> int:
        """The number of adjacent rows whose weights are compared, which `ConstraintFilter` reads."""
        return self.count

    def rows(self, n: int) -> int:
        """Return the number of batch rows for `n` completions of one prompt, each with `count` particles."""
        return n * self.count

    def start(self, keys: Array, rows: Generation) -> ParticleState:
        """Return the initial state: for each completion, a PRNG key and `count` particles with log-weights of 0.

        `keys` [num_prompts, n] has a key for each of a prompt's `n` completions. `rows`, the empty sequences, is
        unused.
        """
        return ParticleState(keys.reshape(-1), jnp.zeros((keys.size, self.count), jnp.float32))

    def step(self, state: ParticleState, turn: Turn, append: Append) -> Move:
        """Run one step of sequential Monte Carlo: reweight, resample, and sample one token for each particle.

        `self.energy` gives each next token a cost, by default -log p. The target distribution of a sequence is
        proportional to exp(-total cost).

        `state` holds the PRNG key and the log-weights of each population, the `self.count` particles of one completion.
        `turn` is the step context with the logits and the token history, and `append` is the callback that extends
        sequences. The result holds the sequences, the new state, and each row's parent row, by which the KV cache is
        reordered.
        """
        # `history.count` is each row's number of generated tokens, which makes the keys differ at each step.
        resampling_keys, token_keys = self._derive_keys(state.keys, turn.history.count)
        # The proposal: token ids and their negated costs, [batch, num_candidates]. `as_scorer` adapts any type of
        # `energy`.
        candidates, candidate_log_weights = as_scorer(self.energy).propose_tokens(turn)

        # The importance weight is the normalizer of the proposal, times the probability mass that the constraints
        # allow, exp(`log_mass`). It does not depend on the sampled token, so resampling can precede sampling.
        increments = jax.nn.logsumexp(candidate_log_weights, -1) + turn.log_mass
        increments = jnp.where(jnp.isneginf(turn.log_mass), -jnp.inf, increments)  # The constraints allow no token.
        log_weights = state.log_weights + jnp.where(turn.running, increments, 0).reshape(state.log_weights.shape)

        # Resample each population whose effective sample size is below half of its particle count.
        ancestors, log_weights = jax.vmap(_resample_if_degenerate)(resampling_keys, log_weights)
        parent_rows = flatten_group_indices(ancestors, self.count)
        token_ids, log_probs = sample_from_candidates(
            token_keys, candidates[parent_rows], candidate_log_weights[parent_rows]
        )
        return Move(append(token_ids, log_probs, parent_rows), state._replace(log_weights=log_weights), parent_rows)

    def result(self, state: ParticleState, rows: Generation, n: int) -> Generation:
        """Return `n` completions per prompt, [num_prompts, n, ...], each one particle sampled by weight.

        Each completion has a separate population of `self.count` particles. `rows` are the final sequences of all
        particles, and `state` holds each population's log-weights and PRNG key.
        """
        # Reshape to [num_prompts * n, count, ...], and normalize the weights of each population.
        sequences, log_weights = _finalize_population(rows, state.log_weights)
        # If no particle has a positive weight, `sample` gives -1. Particle 0 is then returned, marked `Finish.FAILED`.
        particle_indices = jnp.maximum(sample(state.keys, log_weights), 0)
        selected_sequences = take_from_groups(sequences, particle_indices[:, None])  # [num_prompts * n, 1, ...]
        return group_rows(jax.tree.map(lambda array: array[:, 0], selected_sequences), n)

    def _derive_keys(self, population_keys: Array, token_counts: Int[Array, " batch"]) -> tuple[Array, Array]:
        """Return one step's PRNG keys: [num_populations] for resampling, and [batch] for sampling tokens.

        A population is the `count` particles of one completion, and has one of `population_keys`. Its step index is the
        maximum of its particles' generated `token_counts`.
        """
        num_streams = self.count + 1

        def split_into_streams(key: Array) -> Array:
            """Split a population's `key` into one key for resampling and one per particle.

            `STEP_STREAM_ID` makes them independent of the final selection of a particle, which uses `key` itself.
            """
            return jax.random.split(jax.random.fold_in(key, STEP_STREAM_ID), num_streams)

        stream_keys = jax.vmap(split_into_streams)(population_keys)
        step_counts = token_counts.reshape(len(population_keys), self.count).max(1).repeat(num_streams)
        step_keys = derive_step_keys(stream_keys.reshape(-1), step_counts).reshape(stream_keys.shape)
        return step_keys[:, 0], step_keys[:, 1:].reshape(-1)


def particle_search(
    keys: Array,
    model: Model,
    particles: Particles,
    tokens: Array,
    mask: Array,
    steps: int,
    *,
    end_tokens: Sequence[int] | None = None,
    stop: StopRule | None = None,
) -> Population:
    """Run sequential Monte Carlo on token arrays, and return all particles with their weights.

    Args:
        keys: PRNG keys, [num_prompts].
        model: The causal language model.
        particles: The particle `count`, and `energy`, which gives each next token a cost (by default -log p). The
            target distribution of a sequence is proportional to exp(-total cost).
        tokens: Left-padded prompt token ids, [num_prompts, prompt_length].
        mask: Same shape as `tokens`; False on padding.
        steps: Maximum number of new tokens.
        end_tokens: EOS token ids. The default is `model.end_tokens`.
        stop: An additional stopping criterion.

    Returns:
        The continuations, `sequences`, with leading axes [num_prompts, particles.count], and `log_weights` of that
        shape: their log importance weights, normalized per prompt. A failed particle has -inf.
    """
    keys = as_keys(keys)
    chex.assert_rank(keys, 1)
    # `particles.energy`, which gives each next token a cost, may specify another model or activation steering. Apply
    # those to `model`. The unused results are the unsteered model and options such as speculative decoding.
    model, _, strategy, _ = resolve_strategy(model, particles)
    inputs = build_decode_inputs(keys, model, strategy, tokens, mask, steps, end_tokens, stop)
    search_state, _ = scan_decode_steps(model, inputs, strategy, keys)
    # Group the rows by prompt, and normalize their weights.
    return _finalize_population(search_state.sequences, search_state.strategy_state.log_weights)


@bounded_jit(runs_model=False)
def _finalize_population(
    flat_sequences: Generation, log_weights: Float[Array, "num_populations num_particles"]
) -> Population:
    """Group `flat_sequences` by population, and normalize `log_weights` with failed particles at weight 0.

    A population is the set of particles of one sequential Monte Carlo run. If it has a NaN weight or no positive
    weight, all its particles are marked `Finish.FAILED`, with log-weights of -inf.
    """
    sequences = group_rows(flat_sequences, log_weights.shape[1])
    # Subtracting inf, unlike assigning -inf, preserves a NaN.
    log_weights = jnp.where(sequences.finish == Finish.FAILED, log_weights - jnp.inf, log_weights)
    log_weights = jax.nn.log_softmax(log_weights)
    has_failed = jnp.isnan(log_weights)
    sequences = sequences._replace(finish=jnp.where(has_failed, Finish.FAILED, sequences.finish))
    return Population(sequences, jnp.where(has_failed, -jnp.inf, log_weights))


def _resample_if_degenerate(
    key: Array, log_weights: Float[Array, " num_particles"]
) -> tuple[Int[Array, " num_particles"], Float[Array, " num_particles"]]:
    """Apply systematic resampling to one population if its effective sample size is below half its size.

    Returns:
        The index of each particle's ancestor, and the new log-weights, which are 0 after resampling. Without
        resampling, each particle is its own ancestor and keeps its weight.
    """
    num_particles = len(log_weights)
    weights = jax.nn.softmax(log_weights)
    cumulative_weights = jnp.cumsum(weights)
    # The quantiles are evenly spaced in (0, 1]. Excluding 0 prevents the selection of a particle of weight 0.
    quantiles = (jnp.arange(num_particles) + 1 - jax.random.uniform(key)) / num_particles
    ancestors = jnp.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
    is_degenerate = jnp.square(weights).sum() > 2 / num_particles  # The effective sample size is 1 / sum(weights**2).
    return jnp.where(is_degenerate, ancestors, jnp.arange(num_particles)), jnp.where(is_degenerate, 0, log_weights)
