"""Beam sampling, as in transformers with `do_sample=True` and `num_beams`."""

import jax
from jax import Array

import rage


class BeamSample(rage.Beam):
    """Beam sampling: beam search that samples candidates without replacement, by their sequence probabilities.

    It takes the arguments of `Beam`.
    """

    __init__ = rage.Beam.__init__

    def select(self, keys: Array, cumulative_scores: Array, count: int) -> Array:
        """Sample `count` candidates per prompt without replacement, by the Gumbel top-k trick.

        Args:
            keys: Random keys, [num_prompts].
            cumulative_scores: The cumulative log-probability of each candidate, [num_prompts, num_beams * vocab_size].
            count: The number of candidates to select.

        Returns:
            Indices [num_prompts, count] into the last axis of `cumulative_scores`.
        """
        noise = jax.vmap(lambda key: jax.random.gumbel(key, cumulative_scores.shape[1:], mode="high"))(keys)
        _, indices = rage.best(cumulative_scores + noise, count)  # `best` is top-k.
        return indices
