"""Contrastive decoding (Li et al. 2023): prefer tokens that are more probable under a model than a smaller one."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import rage


class ContrastiveDecoding(rage.Filter, rage.Stateful):
    """Contrastive decoding: a logits processor that scores plausible tokens by log p - log p_amateur.

    Its state is the amateur's latest (output, cache) pair. A sequence that exceeds the amateur's context fails.

    Attributes:
        amateur: The smaller model. It must use the same tokenizer.
        alpha: The plausibility threshold: tokens with p < `alpha` * max(p) are masked. A scalar or [num_prompts].
        temperature: The temperature of the amateur's distribution, a scalar or [num_prompts].
    """

    amateur: rage.Model
    alpha: float = rage.setting(0, 1, default=0.1)
    temperature: float = rage.setting(1e-3, default=1.0)

    def init(self, turn: rage.Turn) -> Any:
        """Prefill the small model `amateur` on the prompts, and return its (output, cache) as the initial state.

        `turn` is the context of the first decode step. Its token buffer has a column for each token to be generated.
        """
        vocab_size = turn.logits.shape[-1]
        if self.amateur.vocab_size != vocab_size:
            raise ValueError(f"amateur.vocab_size is {self.amateur.vocab_size}; expected the model's, {vocab_size}")
        history = turn.history
        prompt_length = history.start  # The padded length, where generated tokens begin.
        max_new_tokens = history.tokens.shape[1] - prompt_length
        return self.amateur.prefill(history.tokens[:, :prompt_length], history.mask[:, :prompt_length], max_new_tokens)

    def __call__(self, logits: Array, history: rage.History) -> Array:
        """Return the scores log p - log p_amateur [batch, vocab_size], where p is the softmax of `logits`.

        p_amateur is the small model's distribution, from its latest output in `self.state`. Tokens with p < `alpha` *
        max(p) get -inf. A row whose token `history` exceeds the small model's maximum length gets NaN, which marks it
        as failed.
        """
        amateur_output, _ = self.state
        amateur_log_probs = jax.nn.log_softmax(rage.temperature(amateur_output.logits, self.temperature))
        exceeds_context = history.mask.sum(1, keepdims=True) > self.amateur.context  # `context` is the maximum length.
        amateur_log_probs = jnp.where(exceeds_context, jnp.nan, amateur_log_probs)
        return rage.min_p(jax.nn.log_softmax(logits), self.alpha) - amateur_log_probs

    def update(self, turn: rage.Turn, tokens: Array, log_probs: Array) -> Any:
        """Run a decode step of the small model `amateur` on the selected `tokens` [batch].

        Returns the next value of `self.state`: a pair of the amateur's output (next-token logits and hidden state) and
        its KV cache. `turn`, the decode step's context, and `log_probs`, those of `tokens`, are unused.
        """
        _, cache = self.state
        return self.amateur.extend(tokens, cache)
