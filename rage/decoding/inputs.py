"""The inputs of the decode loop: a batch of prompts with its length limits, stop conditions and constraints."""

from collections.abc import Sequence

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from rage.core.batch_ops import repeat_rows, take_rows
from rage.core.checks import validate_token_ids
from rage.core.pytree import Node, per_row, static
from rage.core.types import Finish, Generation, History, Model, StopRule
from rage.sampling.categorical import compute_log_prob, compute_rank, has_valid_logits
from rage.sampling.chain import AnyFilter

MAX_NEW_TOKENS = 2**20


class DecodeInputs(Node):
    """The prompts of one batch, and the conditions under which their continuations are generated and finish.

    Attributes:
        prompt_tokens: Left-padded token ids.
        prompt_mask: False at padding positions.
        remaining_context: The number of tokens that fit in the model's context after each prompt.
        max_new_tokens: The maximum number of generated tokens, a scalar or [num_prompts].
        buffer_length: The static length of the output arrays; at least `max_new_tokens`.
        end_tokens: The end-of-sequence token ids.
        stop_rule: An additional stop condition, such as stop strings.
        constraint: A logits processor that is applied before the strategy receives the logits.
        token_bitmask: The allowed tokens [batch, ceil(vocab_size / 8)], packed as little-endian bits. It is applied
            before `constraint`. The host recomputes it at each step.
    """

    prompt_tokens: Int[Array, "num_prompts prompt_length"]
    prompt_mask: Bool[Array, "num_prompts prompt_length"]
    remaining_context: Int[Array | np.ndarray, " num_prompts"]
    max_new_tokens: ArrayLike
    buffer_length: int = static()
    end_tokens: tuple[int, ...] = static()
    stop_rule: StopRule | None = None
    constraint: AnyFilter | None = None
    token_bitmask: Array | np.ndarray | None = None

    def apply_constraints(self, logits: Float[Array, "batch vocab_size"], history: History) -> Array:
        """Return `logits` with -inf at the tokens that the constraints forbid. Without constraints, return `logits`.

        `token_bitmask` holds the tokens that a JSON schema allows, as packed bits. `constraint` is a logits processor,
        which also receives `history`, the prompt and the generated tokens.
        """
        if self.token_bitmask is not None:
            is_allowed = jnp.unpackbits(self.token_bitmask, axis=1, count=logits.shape[-1], bitorder="little")
            logits = jnp.where(is_allowed, logits, -jnp.inf)
        return logits if self.constraint is None else self.constraint(logits, history)

    def init_sequences(self, rows_per_prompt: int) -> Generation:
        """Return empty output buffers [num_prompts * rows_per_prompt, buffer_length], grouped by prompt.

        A row's initial finish reason is FAILED for an empty prompt, CONTEXT_FULL for a prompt that already has the
        model's maximum sequence length, and otherwise RUNNING.
        """
        finish = jnp.where(self.remaining_context > 0, Finish.RUNNING, Finish.CONTEXT_FULL)
        # Prompts are left-padded, so only an empty one has padding in the last column.
        finish = jnp.where(self.prompt_mask[:, -1], finish, Finish.FAILED)
        finish = jnp.repeat(finish, rows_per_prompt).astype(jnp.int32)
        int_buffer = jnp.zeros((len(finish), self.buffer_length), jnp.int32)
        float_buffer = jnp.zeros((len(finish), self.buffer_length), jnp.float32)
        return Generation(
            tokens=int_buffer,
            log_probs=float_buffer,
            ranks=int_buffer,
            sampler_log_probs=float_buffer,
            lengths=jnp.zeros_like(finish),
            finish=finish,
        )

    def build_history(self, sequences: Generation) -> History:
        """Return the token history for logits processors: each row's prompt followed by its generated `sequences`.

        Its tokens and mask are [batch, prompt_length + buffer_length], with each prompt repeated for its samples or
        beams. It also holds each row's limit on new tokens: `max_new_tokens`, or the remaining context length if that
        is less.
        """
        rows_per_prompt = len(sequences.tokens) // len(self.prompt_tokens)
        token_budgets = jnp.minimum(self.remaining_context, self.max_new_tokens)
        prompt_tokens, prompt_mask, token_budgets = repeat_rows(
            (self.prompt_tokens, self.prompt_mask, token_budgets), rows_per_prompt
        )
        tokens = jnp.hstack([prompt_tokens, sequences.tokens])
        mask = jnp.hstack([prompt_mask, sequences.mask])
        return History(tokens, mask, sequences.lengths, prompt_tokens.shape[1], self.end_tokens, token_budgets)

    def append_tokens(
        self,
        sequences: Generation,
        logits: Float[Array, "batch vocab_size"],
        tokens: Int[Array, " batch"],
        log_probs: Float[Array, " batch"],
        parents: Int[Array, " batch"] | None = None,
    ) -> Generation:
        """Append one token to each running sequence, and update its length and finish reason.

        With `sequences` and `logits` bound, this is the `Append` callback that a strategy receives.

        Args:
            sequences: The output buffers. Finished rows are returned unchanged.
            logits: The model's unprocessed logits, from which the log-probabilities and ranks are recorded.
            tokens: The selected token ids. An id outside the vocabulary marks its row as FAILED.
            log_probs: The log-probabilities of `tokens` under the strategy.
            parents: For each output row, the index of the input row that it continues. None keeps the order.
        """
        rows = ... if parents is None else parents  # A search has more outputs than inputs, so this indexes results.
        if parents is not None:
            sequences = take_rows(sequences, parents)
        chex.assert_shape([tokens, log_probs], sequences.lengths.shape)
        is_running = sequences.finish == Finish.RUNNING
        is_valid = (tokens >= 0) & (tokens < logits.shape[-1]) & has_valid_logits(logits)[rows]
        is_appended = is_running & is_valid
        write_mask = is_appended[:, None] & (jnp.arange(self.buffer_length)[None] == sequences.lengths[:, None])

        def write_values(buffer: Array, values: Array) -> Array:
            return jnp.where(write_mask, values[:, None].astype(buffer.dtype), buffer)

        sequences = sequences._replace(
            tokens=write_values(sequences.tokens, tokens),
            log_probs=write_values(sequences.log_probs, compute_log_prob(logits, tokens, rows)),
            ranks=write_values(sequences.ranks, compute_rank(logits[rows], tokens)),
            sampler_log_probs=write_values(sequences.sampler_log_probs, log_probs),
        )
        lengths = sequences.lengths + is_appended
        conditions = {  # In order of precedence.
            Finish.FAILED: ~is_valid,
            Finish.EOS: jnp.isin(tokens, jnp.array(self.end_tokens, jnp.int32)),
            Finish.STOP: self.stop_rule(sequences.tokens, lengths) if self.stop_rule else jnp.zeros_like(is_running),
            Finish.LENGTH: lengths == per_row(self.max_new_tokens, sequences.tokens)[:, 0],
            Finish.CONTEXT_FULL: lengths == per_row(self.remaining_context, sequences.tokens)[:, 0],
        }
        finish = jnp.select(list(conditions.values()), [int(reason) for reason in conditions], int(Finish.RUNNING))
        finish = jnp.where(is_running, finish, sequences.finish).astype(jnp.int32)
        return sequences._replace(lengths=lengths, finish=finish)


def resolve_end_tokens(model: Model, end_tokens: Sequence[int] | None) -> tuple[int, ...]:
    """Return the validated end-of-sequence token ids: `end_tokens`, or `model.end_tokens` if that is None."""
    token_ids = validate_token_ids(model.end_tokens if end_tokens is None else end_tokens, model.vocab_size)
    return tuple(np.ravel(token_ids).tolist())
