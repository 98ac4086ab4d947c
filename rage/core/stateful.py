"""Filters, costs and samplers that carry state from one decode step to the next."""

import dataclasses
from typing import Any

from jax import Array

from rage.core.pytree import Node, map_nodes
from rage.core.types import Turn


class Stateful(Node):
    """Base class of a logits processor, cost or sampler with per-sequence state.

    The decode loop finds `Stateful` nodes anywhere in a strategy's pytree and calls `init` and `update` on them, so a
    node that contains one needs no code for it.

    Attributes:
        state: The current state, set by the decode loop: a pytree of arrays [batch, ...]. Its rows are reordered
            together with beams and particles.
    """

    state: Any = dataclasses.field(default=None, kw_only=True, metadata={"state": True})

    def init(self, turn: Turn) -> Any:
        """Create this node's per-sequence state before the first generated token. Subclasses must implement it.

        Args:
            turn: The context of the first decode step: logits, hidden state and token history.

        Returns:
            A pytree of arrays [batch, ...].
        """
        raise NotImplementedError

    def update(self, turn: Turn, tokens: Array, log_probs: Array) -> Any:
        """Advance the per-sequence `self.state`, which `init` created, by one token. Subclasses must implement it.

        Args:
            turn: The context (logits, hidden state, token history) of the decode step that selected `tokens`.
            tokens: The selected token ids [batch].
            log_probs: Their log-probabilities under the decoding strategy's distribution [batch].

        Returns:
            A pytree with the structure and shapes of `self.state`.
        """
        raise NotImplementedError


def bind_states[T](tree: T, states: list[Any]) -> T:
    """Return `tree` with `states` assigned to its `Stateful` nodes, in the order of `find_nodes`."""
    state_iterator = iter(states)
    return map_nodes(lambda node: node.replace(state=next(state_iterator)), tree, Stateful)
