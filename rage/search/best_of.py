"""Best-of-N sampling: generate several samples, and keep the one with the lowest cost."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rage.core.batch_ops import take_from_groups
from rage.core.pytree import Node, static, validate_range
from rage.core.types import Append, Finish, Generation, Move, Turn
from rage.sampling.samplers import as_strategy

MAX_SAMPLES = 4096


class BestOf(Node):
    """Best-of-N sampling: each completion is the lowest-cost one of `count` samples.

    Attributes:
        count: Number of samples per completion, from 1 to 4096.
        sampler: The sampler or strategy that generates the samples.
        cost: A traceable function from a `Generation` with leading axes [num_prompts, num_samples] to costs of that
            shape. Failed and unfilled samples get an infinite cost.
    """

    count: int = static()
    sampler: Any
    cost: Callable[[Generation], Array]

    def __post_init__(self) -> None:
        """Validate `count`, the number of samples per completion, and convert it to a Python int."""
        super().__post_init__()
        self.assign(count=int(validate_range("BestOf's count", self.count, low=1, high=MAX_SAMPLES, dtype=np.int32)))

    @property
    def supports_speculation(self) -> bool:
        """Whether `sampler` supports speculative decoding."""
        return getattr(as_strategy(self.sampler), "supports_speculation", False)

    @property
    def search_width(self) -> int:
        """That of the enclosed strategy, if it is a search."""
        return getattr(self.sampler, "search_width", 0)

    def rows(self, n: int) -> int:
        """Return the batch rows that `sampler` needs for one prompt: `n` completions of `count` samples each."""
        return as_strategy(self.sampler).rows(n * self.count)

    def start(self, keys: Array, rows: Generation) -> Any:
        """Return the initial state of `sampler`, the wrapped decoding strategy, for `count` samples per completion.

        `keys` [num_prompts, n] has one PRNG key per completion, and each is split into `count`. `rows` are the empty
        sequences.
        """
        sample_keys = jax.vmap(lambda key: jax.random.split(key, self.count))(keys.reshape(-1))
        return as_strategy(self.sampler).start(sample_keys.reshape(len(keys), -1), rows)

    def step(self, state: Any, turn: Turn, append: Append) -> Move:
        """Delegate one decode step to the wrapped strategy `sampler`, which generates all samples.

        The samples are compared only after decoding, when `BestOf.result` keeps those with the lowest `self.cost`.

        Args:
            state: The wrapped strategy's state.
            turn: The step context, with the logits and the token history.
            append: A callback that takes token ids and their log-probabilities, and returns the extended sequences.

        Returns:
            The extended sequences, the next state and, if rows were reordered, each row's parent row.
        """
        return as_strategy(self.sampler).step(state, turn, append)

    def result(self, state: Any, rows: Generation, n: int) -> Generation:
        """Return `n` completions per prompt, [num_prompts, n, ...], each the lowest-`cost` one of `count` samples.

        `state` and `rows` are the final state and sequences of the wrapped strategy `sampler`. A failed sample or an
        empty beam slot (`UNFILLED`) has infinite cost.
        """
        samples = as_strategy(self.sampler).result(state, rows, n * self.count)
        is_valid = (samples.finish != Finish.FAILED) & (samples.finish != Finish.UNFILLED)
        costs = jnp.where(is_valid, self.cost(samples), jnp.inf).reshape(-1, n, self.count)
        group_offsets = self.count * jnp.arange(n)[None]
        return take_from_groups(samples, costs.argmin(-1) + group_offsets)
