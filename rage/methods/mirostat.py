"""Mirostat 2 (Basu et al. 2021): truncation with feedback control of a text's mean surprisal."""

import jax
import jax.numpy as jnp
from jax import Array

import rage


class Mirostat(rage.Filter, rage.Stateful):
    """Mirostat 2: a logits processor that masks the tokens whose surprisal exceeds an adaptive threshold.

    The state is that threshold in bits, [batch, 1]. Its error is measured under the unfiltered model, so a text's
    perplexity tends to 2 ** `target`.

    Attributes:
        target: The target surprisal in bits (tau), a scalar or [num_prompts].
        rate: The learning rate of the threshold (eta), a scalar or [num_prompts].
    """

    target: float = rage.setting(0, 100)
    rate: float = rage.setting(0, 10, default=0.1)

    def init(self, turn: rage.Turn) -> Array:
        """Return the initial surprisal threshold [batch, 1] in bits: twice the target surprisal, as in the paper.

        `turn`, the context of the first decode step, only supplies the batch size.
        """
        return 2 * rage.per_row(self.target, turn.logits)  # `per_row` broadcasts a hyperparameter to the batch.

    def __call__(self, logits: Array, history: rage.History) -> Array:
        """Mask the `logits` [batch, vocab_size] whose surprisal -log2 p exceeds the threshold `self.state` [batch, 1].

        The most probable token is always kept. `history` is unused.
        """
        surprisals = _compute_surprisals(logits)
        threshold = jnp.maximum(self.state, surprisals.min(-1, keepdims=True))
        return jnp.where(surprisals > threshold, -jnp.inf, logits)

    def update(self, turn: rage.Turn, tokens: Array, log_probs: Array) -> Array:
        """Return the next surprisal threshold: the current one, `self.state`, minus `rate` * (surprisal - `target`).

        The surprisal is that of the selected `tokens` [batch] under the untruncated logits of the decode step `turn`.
        """
        surprisals = jnp.take_along_axis(_compute_surprisals(turn.logits), tokens[:, None], -1)
        error = surprisals - rage.per_row(self.target, self.state)
        return self.state - rage.per_row(self.rate, error) * error


def _compute_surprisals(logits: Array) -> Array:
    """Return -log2 p of each token, in bits."""
    return -jax.nn.log_softmax(logits) / jnp.log(2)
