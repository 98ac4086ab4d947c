"""DoLa (Chuang et al. 2024): contrast the final layer's distribution with that of an earlier layer."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import entr

import rage


def dola(lm: rage.LanguageModel, layers: Iterable[int] | None = None, alpha: Any = 0.1, sampler: Any = None) -> Any:
    """Decoding by contrasting layers (DoLa): score tokens by log p_final - log p_premature.

    At each step, the premature layer is the one of `layers` with the largest Jensen-Shannon divergence from the
    final distribution.

    Args:
        lm: The model to decode with.
        layers: The indices of the candidate premature blocks. By default, every second block of the upper half.
        alpha: The plausibility threshold: tokens with p < `alpha` * max(p) are masked. A scalar or [num_prompts].
        sampler: Selects a token from the contrasted scores; `Greedy()` by default.

    Returns:
        A strategy for `complete` or `generate`.
    """
    if layers is None:
        num_layers = lm.decoder.config.num_layers
        layers = range(max(num_layers // 2 - 1, 0), max(num_layers - 1, 1), 2)
    decoder = lm.decoder.reading(list(layers))
    return rage.Using(decoder, _LayerContrastSampler(lm.decoder.head, alpha, sampler or rage.Greedy()))


class _LayerContrastSampler(rage.Sampler):
    """The sampler of `dola`, for a decoder whose hidden state is [batch, num_layers, hidden_size]."""

    lm_head: Array  # [vocab_size, hidden_size]
    alpha: float = rage.setting(0, 1)
    sampler: Any

    def __call__(self, keys: Array, turn: rage.Turn) -> tuple[Array, Array]:
        """Sample by log p_final - log p_early, for the early layer with the largest Jensen-Shannon divergence."""
        early_logits = rage.project(turn.latent.astype(self.lm_head.dtype), self.lm_head, jnp.float32)
        early_probs = jax.nn.softmax(early_logits)  # [batch, num_layers, vocab_size]
        final_probs = jax.nn.softmax(turn.logits)[:, None]
        # The divergence without the final layer's entropy term, which is equal for all early layers.
        divergences = (entr((early_probs + final_probs) / 2) - entr(early_probs) / 2).sum(-1)
        premature_logits = early_logits[jnp.arange(len(early_logits)), jnp.argmax(divergences, -1)]
        scores = rage.min_p(jax.nn.log_softmax(turn.logits), self.alpha) - jax.nn.log_softmax(premature_logits)
        return self.sampler(keys, turn._replace(logits=scores))
