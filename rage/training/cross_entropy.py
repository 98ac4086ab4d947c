"""Chunked cross-entropy for a large vocabulary, which never materializes the logits of an entire batch."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from rage.backend.cpu_kernels import apply_cpu_barrier

HiddenStates = Float[Array, "batch sequence_length hidden_size"]
LMHead = Float[Array, "vocab_size hidden_size"]

MAX_POSITIONS_PER_CHUNK = 16


def compute_cross_entropy(
    hidden_states: HiddenStates, lm_head: LMHead, target_ids: Int[Array, "batch sequence_length"]
) -> Float[Array, ""]:
    """Return the mean over all positions of `-log_softmax(hidden_states @ lm_head.T)[target_ids]`."""
    mean_logsumexp = _compute_mean_logsumexp(hidden_states, lm_head)
    target_logits = (hidden_states * lm_head[target_ids]).sum(-1)
    return mean_logsumexp - target_logits.mean()


@jax.custom_vjp
def _compute_mean_logsumexp(hidden_states: HiddenStates, lm_head: LMHead) -> Float[Array, ""]:
    """Return the mean over all positions of `logsumexp(hidden_states @ lm_head.T)`.

    The custom VJP computes the gradients chunk by chunk in the forward pass, so the batch's logits are never stored.
    """
    return _compute_mean_logsumexp_and_grads(hidden_states, lm_head)[0]


def _compute_mean_logsumexp_and_grads(
    hidden_states: HiddenStates, lm_head: LMHead
) -> tuple[Float[Array, ""], tuple[HiddenStates, LMHead]]:
    """Return the mean of `logsumexp(hidden_states @ lm_head.T)`, and its gradients with respect to both arguments.

    This is the forward rule of the custom VJP. It scans over chunks of positions, and computes both gradients while
    the chunk's softmax is still in the processor's cache.
    """
    batch_size, sequence_length, hidden_size = hidden_states.shape
    chunk_length = math.gcd(sequence_length, MAX_POSITIONS_PER_CHUNK)
    lm_head_transposed = apply_cpu_barrier(lm_head.T)

    def process_chunk(
        lm_head_grad: Float[Array, "hidden_size vocab_size"], chunk: Float[Array, "num_tokens hidden_size"]
    ) -> tuple[Array, tuple[Array, Array]]:
        """Scan step: add this chunk's gradient of the summed logsumexp to the carry `lm_head_grad`.

        `chunk` holds hidden states. The outputs are each token's logsumexp and its gradient, softmax @ `lm_head`. The
        softmax's normalizers divide the smaller operands instead of the [num_tokens, vocab_size] array. The barriers
        make XLA's CPU backend materialize each matmul operand, instead of fusing its computation into the product.
        """
        logits = chunk @ lm_head_transposed
        max_logits = logits.max(-1, keepdims=True)
        exp_logits = apply_cpu_barrier(jnp.exp(logits - max_logits))
        normalizers = exp_logits.sum(-1, keepdims=True)
        lm_head_grad += apply_cpu_barrier((chunk / normalizers).T) @ exp_logits
        logsumexps = max_logits + jnp.log(normalizers)
        chunk_grad = exp_logits @ lm_head / normalizers
        return lm_head_grad, (logsumexps, chunk_grad)

    # A chunk has `chunk_length` positions of each sequence: [num_chunks, batch_size * chunk_length, hidden_size].
    chunks = hidden_states.reshape(batch_size, -1, chunk_length, hidden_size).swapaxes(0, 1)
    chunks = chunks.reshape(-1, batch_size * chunk_length, hidden_size)
    lm_head_grad, chunk_outputs = lax.scan(process_chunk, jnp.zeros_like(lm_head_transposed), chunks)
    logsumexps, chunk_grads = chunk_outputs
    chunk_grads = chunk_grads.reshape(-1, batch_size, chunk_length, hidden_size)
    hidden_states_grad = chunk_grads.swapaxes(0, 1).reshape(hidden_states.shape)
    num_tokens = logsumexps.size
    return logsumexps.mean(), (hidden_states_grad / num_tokens, lm_head_grad.T / num_tokens)


def _scale_grads(grads: tuple[Array, Array], cotangent: Float[Array, ""]) -> tuple[Array, ...]:
    """The backward rule of a custom VJP: multiply `grads`, which the forward rule saved, by the scalar `cotangent`."""
    return tuple(cotangent * grad for grad in grads)


_compute_mean_logsumexp.defvjp(_compute_mean_logsumexp_and_grads, _scale_grads)
