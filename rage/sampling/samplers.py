"""Samplers: decoding strategies that select the next token of each row independently of the other rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rage.core.batch_ops import group_rows
from rage.core.pytree import Node
from rage.core.types import Append, Generation, Move, Strategy, Turn
from rage.sampling.categorical import compute_log_prob, greedy, sample
from rage.sampling.chain import AnyFilter, Chain, Filter

AnySampler = Callable[[Array, Turn], tuple[Array, Array]]


class Sampler(Node):
    """Base class of a sampler, which selects the next token of each row independently of the other rows.

    A subclass implements `__call__`. This class implements the `Strategy` protocol on top of it, with each row's PRNG
    key as the state. A plain function of `(keys, turn)` is accepted wherever a sampler is.

    Attributes:
        supports_speculation: Whether draft tokens can be verified row by row. True, since no row continues another.
        reports_candidates: Whether `Move.info` is a `Shortlist`, which `complete(explain=True)` reports.
    """

    supports_speculation = True
    reports_candidates = False

    def __call__(self, keys: Array, turn: Turn) -> tuple[Array, Array]:
        """Select the next tokens.

        Args:
            keys: PRNG keys of shape [batch], which differ at each step.
            turn: The step context, with the logits [batch, vocab_size] and the token history.

        Returns:
            The token ids [batch], with -1 where no token is allowed, and their log-probabilities [batch] under the
            distribution from which they were sampled.
        """
        raise NotImplementedError

    @property
    def num_lookahead_candidates(self) -> int:
        """The factor by which a decode step multiplies the batch size, for the memory estimate.

        A sampler that runs the model on k possible next tokens per row before selecting one (a lookahead) returns k.
        The default of 1 means no extra rows.
        """
        return 1

    def rows(self, n: int) -> int:
        """Return the number of batch rows for `n` completions of one prompt: one row each."""
        return n

    def start(self, keys: Array, rows: Generation) -> Array:
        """Return the initial state that is carried between decode steps: a PRNG key per batch row, [num_prompts * n].

        `keys` [num_prompts, n] has a key for each of a prompt's `n` completions. `rows` is unused; it holds the output
        buffers (token ids, log-probabilities and lengths), which are still empty.
        """
        return keys.reshape(-1)

    def step(self, state: Array, turn: Turn, append: Append) -> Move:
        """Run one decode step: select a token for each row with `__call__`, and pass it to the callback `append`.

        `state` holds one PRNG key per row. It does not change, because each step folds in the row's generated-token
        count. `turn` is the step context, with the logits and the token history. The result holds the extended
        sequences and `state`.
        """
        step_keys = derive_step_keys(state, turn.history.count)
        selection = self(step_keys, turn)
        if not isinstance(selection, tuple | list) or len(selection) != 2:
            raise ValueError(f"the sampler returned {selection!r:.60}; expected the pair (tokens, log_probs)")
        return Move(append(*selection), state)

    def result(self, state: Array, rows: Generation, n: int) -> Generation:
        """Reshape the final sequences `rows` to [num_prompts, n, ...], for `n` completions per prompt."""
        return group_rows(rows, n)


class Sample(Sampler):
    """Ancestral sampling: samples each token from the softmax of the filtered logits.

    For example, `Sample(Temperature(0.8), TopP(0.9))` is nucleus sampling. `Sample()` samples from the model's
    unmodified distribution.

    Args:
        *filters: Logits processors, applied in argument order.
    """

    filters: tuple[AnyFilter, ...]

    def __init__(self, *filters: AnyFilter) -> None:
        """Store the logits processors `filters`, which apply in order before a token is selected."""
        self.assign(filters=filters)

    def __call__(self, keys: Array, turn: Turn) -> tuple[Array, Array]:
        """Apply the logits processors `filters` to the step context `turn`, and sample with one of `keys` per row.

        Returns the token ids [batch] and their log-probabilities under the filtered distribution.
        """
        logits = Chain(*self.filters)(turn.logits, turn.history)
        token_ids = sample(keys, logits)
        return token_ids, compute_log_prob(logits, token_ids)


class Greedy(Sampler):
    """Greedy decoding: selects the argmax of the filtered logits. Ties go to the lower token id.

    The selection is deterministic, so each token's `sampler_log_probs` entry is 0.

    Args:
        *filters: Logits processors, applied in argument order.
    """

    filters: tuple[AnyFilter, ...]

    def __init__(self, *filters: AnyFilter) -> None:
        """Store the logits processors `filters`, which apply in order before a token is selected."""
        self.assign(filters=filters)

    def __call__(self, keys: Array, turn: Turn) -> tuple[Array, Array]:
        """Return the argmax [batch] of the filtered logits of the step context `turn`, with log-probabilities of 0.

        The PRNG `keys` are unused.
        """
        token_ids = greedy(Chain(*self.filters)(turn.logits, turn.history))
        return token_ids, jnp.zeros(token_ids.shape, jnp.float32)


class _FunctionSampler(Sampler):
    """Adapts a plain function of `(keys, turn)` to `Sampler`."""

    function: AnySampler

    def __call__(self, keys: Array, turn: Turn) -> tuple[Array, Array]:
        """Select the next tokens with the user's `function`.

        `keys` [batch] has a PRNG key per row, and `turn` the decode step's logits, hidden state and token history.
        Returns the token ids [batch] and their log-probabilities [batch] under the distribution that `function` sampled
        from.
        """
        return self.function(keys, turn)


def as_strategy(strategy: Any) -> Strategy:
    """Return `strategy` if it implements the decoding protocol `Strategy`, or wrap a sampler function in one.

    A sampler function maps PRNG keys and the step context to token ids and their log-probabilities. Any other value
    raises `ValueError`.
    """
    if isinstance(strategy, type):
        raise ValueError(f"{strategy.__name__} is a class; expected an instance, as in {strategy.__name__}(...)")
    if isinstance(strategy, Filter):
        raise ValueError(f"{type(strategy).__name__} is a filter, not a sampler; wrap it in rage.Sample or rage.Greedy")
    if isinstance(strategy, Strategy):
        return strategy
    if not callable(strategy):
        raise ValueError(f"strategy is {strategy!r:.60}; expected a strategy such as rage.Sample() or rage.Beam(4)")
    return _FunctionSampler(strategy)


def derive_step_keys(keys: Array, counts: Array) -> Array:
    """Return the PRNG keys [batch] of one step, which depend only on each row's key and generated-token count."""
    return jax.vmap(jax.random.fold_in)(keys, counts)
