"""Search by a Python function of the decoded texts: best-of-N, step-wise beam search and sequential Monte Carlo.

This module has the options and the selection rules, which run on the host. The engine generates the steps.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import jax
import numpy as np
import scipy.special
from jax import Array

from rage.core.batch_ops import group_rows
from rage.core.pytree import Node, static, validate_range
from rage.core.types import Append, Generation, Move, Turn
from rage.decoding.wrappers import Wrapper
from rage.sampling.samplers import Sample, Sampler, as_strategy
from rage.search.best_of import MAX_SAMPLES

type RewardFn = Callable[[list[str], list[str]], Any]

DEFAULT_CANDIDATES_PER_BEAM = 4


class CandidateSampler(Node):
    """The device side of a `RewardSearch`: `count` independent rows per completion, of which the first is returned."""

    count: int = static()
    sampler: Any

    def rows(self, n: int) -> int:
        return n * self.count

    def start(self, keys: Array, rows: Generation) -> Array:
        """Return one PRNG key per row."""
        return jax.vmap(lambda key: jax.random.split(key, self.count))(keys.reshape(-1)).reshape(-1)

    def step(self, state: Array, turn: Turn, append: Append) -> Move:
        return as_strategy(self.sampler).step(state, turn, append)

    def result(self, state: Array, rows: Generation, n: int) -> Generation:
        return group_rows(jax.tree.map(lambda array: array[:: self.count], rows), n)


class RewardSearch(Wrapper):
    """Search by a reward on the decoded text, such as a verifier, a process reward model or a test suite.

    Each completion is a separate search over `num_candidates` texts. Each step extends the unfinished ones, scores
    them, and replaces the worse ones by forks of the better ones, which reuse their KV cache.

    Args:
        reward_fn: Any Python function from a list of prompts and a list of generated texts, whole or partial, to one
            reward per text. Higher is better, and -inf rejects a text.
        num_candidates: The number of texts per completion, from 1 to 4096. Each takes one batch row.
        step_size: The length of a step: a number of tokens, or a delimiter that ends it. None scores only whole texts,
            which makes "beam" best-of-N.
        method: "beam" extends the `num_beams` best texts, and returns the best finished one. "smc" resamples them, and
            returns a sample whose distribution converges to `sampler`'s times `exp(reward)` of the whole text.
        num_beams: The number of texts that "beam" keeps at each step. The default is a quarter of `num_candidates`.
        sampler: The sampler that generates the steps. The default is `Sample()`.
    """

    reward_fn: RewardFn = static()
    num_candidates: int = static()
    step_size: int | str | None = static()
    method: Literal["beam", "smc"] = static()
    num_beams: int = static()

    unsupported_message = "RewardSearch decodes text; pass it to complete or stream"

    def __init__(
        self,
        reward_fn: RewardFn,
        num_candidates: int = 8,
        step_size: int | str | None = None,
        method: Literal["beam", "smc"] = "beam",
        *,
        num_beams: int | None = None,
        sampler: Any = None,
    ) -> None:
        if not callable(reward_fn):
            raise ValueError(f"reward_fn is {reward_fn!r:.60}; expected a function of (prompts, texts)")
        if method not in ("beam", "smc"):
            raise ValueError(f'method is {method!r:.60}; expected "beam" or "smc"')
        if step_size == "":
            raise ValueError("step_size is ''; expected a non-empty delimiter, a number of tokens or None")
        if method == "smc" and num_beams is not None:
            raise ValueError(f'num_beams is {num_beams!r:.60}, but method is "smc"; expected None')
        if not isinstance(step_size, str | None):
            step_size = int(validate_range("step_size", step_size, low=1, dtype=np.int32))
        num_candidates = int(validate_range("num_candidates", num_candidates, low=1, high=MAX_SAMPLES, dtype=np.int32))
        if num_beams is None:
            num_beams = max(1, num_candidates // DEFAULT_CANDIDATES_PER_BEAM)
        self.assign(
            strategy=CandidateSampler(num_candidates, Sample() if sampler is None else sampler),
            reward_fn=reward_fn,
            num_candidates=num_candidates,
            step_size=step_size,
            method=method,
            num_beams=int(validate_range("num_beams", num_beams, low=1, high=num_candidates, dtype=np.int32)),
        )

    def validate_strategy(self, strategy: Any) -> None:
        """Raise ValueError unless `strategy`, the call's strategy without wrappers, is this search over a sampler."""
        if not isinstance(strategy, CandidateSampler):
            raise ValueError(f"RewardSearch is inside a {type(strategy).__name__}; expected it as the strategy")
        if not isinstance(as_strategy(strategy.sampler), Sampler):
            raise ValueError(f"sampler is a {type(strategy.sampler).__name__}; expected a sampler such as Sample()")

    def compute_rewards(self, prompts: list[str], texts: list[str]) -> np.ndarray:
        """Call `reward_fn`, and return its validated result as float64 [len(texts)]."""
        result = self.reward_fn(prompts, texts)
        try:
            rewards = np.asarray(result.tolist() if hasattr(result, "tolist") else list(result), np.float64)
        except (TypeError, ValueError):
            raise ValueError(f"reward_fn returned {result!r:.60}; expected one number per text") from None
        if rewards.shape != (len(texts),):
            raise ValueError(f"reward_fn returned the shape {rewards.shape} for {len(texts)} texts; expected one each")
        for text, reward in zip(texts, rewards, strict=True):
            if not reward < np.inf:
                raise ValueError(f"reward_fn returned {reward} for {text!r:.60}; expected a finite number or -inf")
        return rewards


class Selector:
    """The selection state of one completion's candidates.

    Attributes:
        rewards: The latest reward of each candidate; NaN if it has failed, since no token could continue it.
        baselines: Each candidate's reward when it was last resampled. Its log-weight is the reward minus this.
    """

    def __init__(self, search: RewardSearch, rng: np.random.Generator) -> None:
        self.search = search
        self.rng = rng
        self.rewards = np.zeros(search.num_candidates)
        self.baselines = np.zeros(search.num_candidates)

    def select_parents(self, is_running: np.ndarray, sequences: Sequence[Hashable]) -> np.ndarray:
        """Return the index of the candidate that each row continues. When the search ends, all are its result.

        `is_running` and `sequences`, which identify duplicates, describe the candidates that `rewards` scores.
        """
        if self.search.method == "beam":
            parents = _select_beams(self.rewards, is_running, sequences, self.search.num_beams)
        else:
            parents = self._resample_particles(is_running)
        self.rewards = self.rewards[parents]
        return parents

    def _resample_particles(self, is_running: np.ndarray) -> np.ndarray:
        """Resample systematically if the effective sample size is below half, and sample the result at the end."""
        count = len(self.rewards)
        parents = np.arange(count)
        log_weights = np.nan_to_num(self.rewards - self.baselines, nan=-np.inf, neginf=-np.inf)
        if np.isneginf(log_weights).all():  # No text is preferred, but one that has not failed must be returned.
            return parents if is_running.any() else np.full(count, np.isnan(self.rewards).argmin())
        weights = scipy.special.softmax(log_weights)
        if is_running.any() and np.square(weights).sum() > 2 / count:
            cumulative_weights = np.cumsum(weights)
            quantiles = (parents + 1 - self.rng.random()) / count  # In (0, 1], so that a weight of 0 is never selected.
            parents = np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
            self.baselines = self.rewards[parents]
            weights = np.full(count, 1 / count)
        return parents if is_running[parents].any() else np.full(count, self.rng.choice(parents, p=weights))


def _select_beams(
    rewards: np.ndarray, is_running: np.ndarray, sequences: Sequence[Hashable], num_beams: int
) -> np.ndarray:
    """Divide the rows among the running ones of the `num_beams` best distinct candidates.

    The best finished candidate keeps one row, and gets all rows once no beam is running.
    """
    first_indices: dict[Hashable, int] = {}
    for index in np.argsort(-rewards, kind="stable").tolist():  # NaN sorts last.
        first_indices.setdefault(sequences[index], index)
    ranking = list(first_indices.values())
    beams = [index for index in ranking[:num_beams] if is_running[index]]
    best_finished = [index for index in ranking if not is_running[index]][:1]
    if not beams:
        return np.full(len(rewards), best_finished[0])
    return np.array([*best_finished, *np.resize(beams, len(rewards) - len(best_finished))])
