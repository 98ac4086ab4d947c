"""The logits processor interface, `Filter`, and the sequential composition of filters."""

from collections.abc import Callable

import chex
from jax import Array
from jaxtyping import Int

from rage.core.pytree import Node
from rage.core.types import History, Logits, Strategy

AnyFilter = Callable[[Logits, History], Logits]


class Filter(Node):
    """Logits processor: transforms the next-token logits, given the tokens so far.

    A subclass is a pytree dataclass that implements `__call__`. The other methods have defaults that suit most
    filters. A plain function of `(logits, history)` is accepted wherever a filter is.
    """

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Apply the filter.

        Args:
            logits: Shape [batch, vocab_size].
            history: The prompt and the generated tokens of each row.

        Returns:
            Logits of the same shape, with -inf on masked tokens. They need not be normalized.
        """
        raise NotImplementedError

    def reweigh(self, log_probs: Logits, history: History) -> Logits:
        """Apply the filter for beam search or sequential Monte Carlo, which accumulate unnormalized scores.

        Args:
            log_probs: Next-token log-probabilities of shape [batch, vocab_size].
            history: The prompt and the generated tokens of each row.

        Returns:
            Log-weights of the same shape. By default they are the result of `__call__`.
        """
        return self(log_probs, history)

    def temperatures(self) -> list[Array]:
        """Return the temperatures by which this filter divides the logits. A value of 0 requests greedy selection."""
        return []

    def drop_zero_temperature(self) -> "Filter":
        """Return this filter with temperatures of 0 replaced by 1, for a sampler that takes its own argmax.

        A temperature of 0 masks all tokens but one, which would leave steering no candidates to compare. By default a
        filter has no temperature, and is returned unchanged.
        """
        return self

    def candidates(self, filtered: Logits, at_least: int) -> Int[Array, "batch num_candidates"] | None:
        """List the unmasked tokens if their number has a static bound, so that a caller can skip all others.

        Args:
            filtered: This filter's output, of shape [batch, vocab_size].
            at_least: Minimum number of ids to return for each row.

        Returns:
            Token ids in ascending order that include all unmasked tokens, or None if there is no such bound.
        """
        return None


class Chain(Filter):
    """Applies `filters` sequentially, in argument order, like transformers' `LogitsProcessorList`."""

    filters: tuple[Filter, ...]

    def __init__(self, *filters: AnyFilter) -> None:
        """Store the logits processors `filters`, wrapping each plain function as a `Filter`."""
        self.assign(filters=tuple(map(as_filter, filters)))

    def __call__(self, logits: Logits, history: History) -> Logits:
        for logits_filter in self.filters:
            logits = logits_filter(logits, history)
        return logits

    def reweigh(self, log_probs: Logits, history: History) -> Logits:
        """Apply the logits processors `filters` in order, for beam search or sequential Monte Carlo.

        A filter's `reweigh` is its `__call__`, except that `Temperature` also renormalizes. Masking does not, so the
        result, [batch, vocab_size] like `log_probs`, holds unnormalized log-weights. `history` has the tokens so far.
        """
        for logits_filter in self.filters:
            log_probs = logits_filter.reweigh(log_probs, history)
        return log_probs

    def temperatures(self) -> list[Array]:
        """Return the temperatures by which the filters divide the logits, in order."""
        return [temperature for logits_filter in self.filters for temperature in logits_filter.temperatures()]

    def drop_zero_temperature(self) -> "Chain":
        """Return this chain of logits processors with temperatures of 0 replaced by 1.

        A temperature of 0 masks all tokens but one. A steering sampler needs the others, to rescore before its argmax.
        """
        return Chain(*(logits_filter.drop_zero_temperature() for logits_filter in self.filters))


class _FunctionFilter(Filter):
    """Adapts a plain function of `(logits, history)` to `Filter`, and checks the shape of its result."""

    function: AnyFilter

    def __call__(self, logits: Logits, history: History) -> Logits:
        filtered_logits = self.function(logits, history)
        chex.assert_equal_shape([filtered_logits, logits])
        return filtered_logits


def as_filter(function: AnyFilter) -> Filter:
    """Return `function` if it is a `Filter`, and otherwise wrap it in one. Raise `ValueError` if it is not callable."""
    if not callable(function):
        raise ValueError(
            f"{function!r:.60} is not a filter; expected one callable per argument, as in rage.Sample(rage.TopK(10))"
        )
    if isinstance(function, type):
        raise ValueError(f"{function.__name__} is a class; expected a filter instance, as in rage.TopK(10)")
    if isinstance(function, Strategy):
        raise ValueError(f"{type(function).__name__} is a strategy, not a filter; pass it to rage.complete by itself")
    return function if isinstance(function, Filter) else _FunctionFilter(function)
