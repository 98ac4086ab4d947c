"""Classifier-free guidance, as a `Model` that wraps another."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rage.core.jit import bounded_jit
from rage.core.pytree import Node, Setting, per_row, setting, static
from rage.core.types import Cache, Model, Step
from rage.models.decoder_base import is_builtin_decoder

type ModelOutput = tuple[Step, Cache]


class Guided(Node):
    """Classifier-free guidance: a model with logits unconditional + scale * (conditional - unconditional).

    The two terms are the log-probabilities of `model` with and without `prefix` before the text. The cache is the
    pair (conditional cache, unconditional cache), and the hidden state is the conditional one.

    Attributes:
        model: The model to guide.
        prefix: The token ids of the condition, [prefix_length] or [num_prompts, prefix_length].
        prefix_mask: The padding mask of `prefix`, with the same shape.
        scale: The guidance scale, a scalar or [num_prompts]. 0 is unconditional, and 1 is conditional.
        start_token: If a text begins with this token, it is dropped after the prefix, where it would start a new
            document. Begin `prefix` with it if the model needs one.
    """

    model: Model
    prefix: Setting = setting(low=0, dtype=np.int32, ndim=1)
    prefix_mask: Setting = setting(low=0, high=1, dtype=np.int32, ndim=1)
    scale: Setting = setting(low=0)
    start_token: int | None = static(default=None)

    supports_multi_token = True

    @property
    def vocab_size(self) -> int:
        return self.model.vocab_size

    @property
    def context(self) -> int:
        """The model's maximum sequence length, less the conditioning prompt `prefix` that guidance prepends."""
        return self.model.context - self.prefix.shape[-1]

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The wrapped model's end-of-sequence token ids."""
        return self.model.end_tokens

    def forward(self, tokens: Array, mask: Array) -> Step:
        """Return the guided logits and the hidden state at each position of `tokens` [batch, sequence_length].

        Classifier-free guidance combines two passes: with and without the conditioning `prefix` before `tokens`.
        """
        prefixed_tokens, prefixed_mask, text_indices = self._prepend_prefix(tokens, mask)
        prefixed_step = self.model.forward(prefixed_tokens, prefixed_mask)
        conditional = jax.tree.map(lambda array: jnp.take_along_axis(array, text_indices[..., None], 1), prefixed_step)
        return self._apply_guidance(conditional, self.model.forward(tokens, mask))

    def prefill(self, tokens: Array, mask: Array, steps: int) -> ModelOutput:
        """Prefill the prompts `tokens` with and without `prefix`. Return the guided output and both caches."""
        prefixed_tokens, prefixed_mask, _ = self._prepend_prefix(tokens, mask)
        conditional = self.model.prefill(prefixed_tokens, prefixed_mask, steps)
        return self._combine_outputs(conditional, self.model.prefill(tokens, mask, steps))

    def extend(self, tokens: Array, cache: Cache) -> ModelOutput:
        """Run a decode step on `tokens` with each cache of the pair `cache`. Return the guided output and the pair."""
        if is_builtin_decoder(self.model):  # It reads its weights once for both.
            return self._combine_outputs(*self.model.extend_caches(tokens, list(cache)))  # type: ignore[attr-defined]
        return self._combine_outputs(*(self.model.extend(tokens, branch_cache) for branch_cache in cache))

    def _combine_outputs(self, conditional: ModelOutput, unconditional: ModelOutput) -> ModelOutput:
        conditional_step, conditional_cache = conditional
        unconditional_step, unconditional_cache = unconditional
        return self._apply_guidance(conditional_step, unconditional_step), (conditional_cache, unconditional_cache)

    @bounded_jit(runs_model=False)
    def _prepend_prefix(self, tokens: Array, mask: Array) -> tuple[Array, Array, Array]:
        """Concatenate the conditioning `prefix` and `tokens` [batch, sequence_length], and move all padding left.

        `self.prefix` has the token ids that classifier-free guidance conditions on, such as a topic prompt. `mask` is
        False at the padding of `tokens`. A leading `start_token` (BOS) in `tokens` becomes padding: after the prefix it
        would start a new document.

        Returns:
            The token ids and their mask, both [batch, prefix_length + sequence_length], and the index in them of
            each original position, [batch, sequence_length].
        """
        sequence_length = tokens.shape[1]
        if self.start_token is not None:
            is_after_first_token = jnp.cumsum(mask, 1) > 1
            mask = jnp.logical_and(mask, (tokens != self.start_token) | is_after_first_token)
        # `per_row` broadcasts to [batch, prefix_length]. `prefix_mask` is stored as int32, and `> 0` makes it boolean.
        mask = jnp.hstack([per_row(self.prefix_mask, tokens, ndim=1) > 0, mask])
        tokens = jnp.hstack([per_row(self.prefix, tokens, ndim=1), tokens])
        order = jnp.argsort(mask, stable=True)
        new_indices = jnp.cumsum(mask, 1) + (~mask).sum(1, keepdims=True) - 1
        text_indices = new_indices[:, -sequence_length:]
        return jnp.take_along_axis(tokens, order, 1), jnp.take_along_axis(mask, order, 1), text_indices

    @bounded_jit(runs_model=False)
    def _apply_guidance(self, conditional: Step, unconditional: Step) -> Step:
        """Return the logits u + scale * (c - u) of classifier-free guidance, and the conditional hidden state.

        c and u are the log-probabilities of the model outputs `conditional` and `unconditional`. A token that is masked
        in either stays masked.
        """
        if unconditional.logits.ndim == 3:  # Map over axis 1 of [batch, sequence_length, vocab_size].
            return jax.vmap(self._apply_guidance, 1, 1)(conditional, unconditional)
        conditional_log_probs = jax.nn.log_softmax(conditional.logits)
        unconditional_log_probs = jax.nn.log_softmax(unconditional.logits)
        is_masked = jnp.isneginf(conditional_log_probs + unconditional_log_probs)
        scale = per_row(self.scale, unconditional_log_probs)
        logits = unconditional_log_probs + scale * (conditional_log_probs - unconditional_log_probs)
        return Step(jnp.where(is_masked, -jnp.inf, logits), conditional.latent)  # `latent` is the hidden state.
