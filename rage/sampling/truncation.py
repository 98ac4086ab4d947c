"""Temperature scaling and truncation as `Filter` pytrees, which wrap the functions of `rage.sampling.filters`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rage.core.pytree import Setting, setting, static, validate_range
from rage.core.types import History, Logits
from rage.sampling import filters
from rage.sampling.chain import Filter
from rage.sampling.top_k import best


class Temperature(Filter):
    """Temperature scaling: divides the logits by `t`. The function form is `rage.temperature`.

    Attributes:
        t: Non-negative temperature, a scalar or one per row. Below 1e-6, all but the greedy token are masked.
    """

    t: Setting = setting(low=0)

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Divide `logits` by the temperature `self.t`, a scalar or one value per row.

        Below a temperature of 1e-6, all tokens but the argmax are masked. `history`, the previous tokens, is unused.
        """
        return filters.temperature(logits, self.t)

    def reweigh(self, log_probs: Logits, history: History) -> Logits:
        """Apply the temperature for beam search or sequential Monte Carlo: return log_softmax(`log_probs` / t).

        Without renormalization, all cumulative scores would be scaled equally and keep their ranking. A fully masked
        row stays -inf instead of becoming NaN.
        """
        scaled_logits = self(log_probs, history)
        return jnp.where(jnp.isneginf(scaled_logits), scaled_logits, jax.nn.log_softmax(scaled_logits))

    def temperatures(self) -> list[Array]:
        """Return the temperature `t`, from which a sampler detects greedy rows, as a one-element list."""
        return [self.t]

    def drop_zero_temperature(self) -> Filter:
        """Return this filter with each near-zero temperature in `t` replaced by 1.

        Such a temperature masks all tokens but one. A steering sampler needs the others, to rescore before its argmax.
        """
        return Temperature(jnp.where(self.t < filters.MIN_TEMPERATURE, 1, self.t))


class TopK(Filter):
    """Top-k truncation: keeps exactly the `k` most probable tokens. The function form is `rage.top_k`.

    Ties go to the lower token id.

    Args:
        k: Number of tokens to keep; 0 keeps all. A Python int is static: each value compiles separately, but it is
            faster, and an `EnergySearch` with this filter as its `search` does not score the other tokens. An array
            is traced, and may have one value per row.
    """

    static_k: int | None = static()  # `k` if it is a Python int. Otherwise None, and `traced_k` holds it.
    traced_k: Setting = setting(low=0, dtype=np.int32, default=None)

    def __init__(self, k: Setting) -> None:
        """Store a Python int `k` as the compile-time constant `static_k`, and any other as the array `traced_k`."""
        validated_k = validate_range("TopK's k", k, low=0, dtype=np.int32)
        if isinstance(k, int):
            self.assign(static_k=k, traced_k=None)
        else:
            self.assign(static_k=None, traced_k=validated_k)

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Keep each row's k highest logits, where k is `static_k` for a Python int and otherwise `traced_k`."""
        return filters.top_k(logits, self.traced_k if self.static_k is None else self.static_k)

    def candidates(self, filtered: Logits, at_least: int) -> Array | None:
        """Return the ids of the max(k, `at_least`) highest of the `filtered` logits, in ascending order.

        They include all tokens that this filter keeps, so a caller can skip the others. The result is None if k is
        traced or 0, since their number then has no static bound.
        """
        if not self.static_k:
            return None
        num_candidates = min(max(self.static_k, at_least), filtered.shape[-1])
        _, token_ids = best(filtered, num_candidates)  # Top-k values and indices.
        return jnp.sort(token_ids)


class TopP(Filter):
    """Nucleus truncation: keeps the smallest set of most probable tokens whose total probability is at least `p`.

    Ties go to the lower token id. The function form is `rage.top_p`.

    Attributes:
        p: Probability mass in [0, 1], a scalar or one per row. 0 keeps only the greedy token, and 1 keeps all.
    """

    p: Setting = setting(low=0, high=1)

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Keep the smallest set of most probable tokens whose total probability is at least `p`."""
        return filters.top_p(logits, self.p)


class MinP(Filter):
    """Min-p truncation: keeps the tokens whose probability is at least `p` times the highest probability.

    The function form is `rage.min_p`.

    Attributes:
        p: Ratio in [0, 1], a scalar or one per row. 0 keeps all tokens.
    """

    p: Setting = setting(low=0, high=1)

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Keep the tokens whose probability is at least `p` times the highest probability."""
        return filters.min_p(logits, self.p)


class Typical(Filter):
    """Locally typical truncation: keeps the tokens whose surprisal, -log p, is closest to the entropy.

    The most probable token may be masked. The function form is `rage.typical`.

    Attributes:
        mass: Minimum total probability of the kept tokens (transformers' `typical_p`), in [0, 1], a scalar or one
            per row. 1 keeps all tokens.
    """

    mass: Setting = setting(low=0, high=1)

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Keep the tokens whose surprisal is closest to the entropy, until their probabilities sum to `mass`."""
        return filters.typical(logits, self.mass)


class Epsilon(Filter):
    """Epsilon truncation: keeps the tokens whose probability is at least `floor`, and always the most probable.

    The function form is `rage.epsilon`.

    Attributes:
        floor: Probability threshold (transformers' `epsilon_cutoff`), in [0, 1], a scalar or one per row.
    """

    floor: Setting = setting(low=0, high=1)

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Keep the tokens whose probability is at least `floor`, and always the most probable."""
        return filters.epsilon(logits, self.floor)


class Eta(Filter):
    """Eta truncation: `Epsilon` with the entropy-dependent threshold min(floor, sqrt(floor) * exp(-entropy)).

    The function form is `rage.eta`.

    Attributes:
        floor: Upper bound of the threshold (transformers' `eta_cutoff`), in [0, 1], a scalar or one per row.
    """

    floor: Setting = setting(low=0, high=1)

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Keep the most probable token, and those of probability >= min(floor, sqrt(floor) * exp(-entropy))."""
        return filters.eta(logits, self.floor)


class TopNSigma(Filter):
    """Top-n-sigma truncation: keeps the tokens whose logit is within `n` standard deviations of the highest logit.

    Masked tokens are excluded from the standard deviation. The function form is `rage.top_n_sigma`.

    Attributes:
        n: Non-negative number of standard deviations, a scalar or one per row.
    """

    n: Setting = setting(low=0)

    def __call__(self, logits: Logits, history: History) -> Logits:
        """Keep the tokens whose logit is within `n` standard deviations of the highest logit."""
        return filters.top_n_sigma(logits, self.n)
