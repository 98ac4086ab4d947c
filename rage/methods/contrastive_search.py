"""Contrastive search (Su et al. 2022): select a probable token whose hidden state differs from the earlier ones."""

import numbers

import jax
import jax.numpy as jnp
from jax import Array

import rage


class Contrastive(rage.Sampler, rage.Stateful):
    """Contrastive search: among the top `k` tokens, select the maximum of (1 - alpha) * p - alpha * similarity.

    A token's similarity is the largest cosine between its hidden state and that of any earlier position. The state
    holds those earlier hidden states at unit norm, [batch, buffer_length, hidden_size].

    Attributes:
        k: The number of candidates. Each takes one row of a decode step.
        alpha: The weight of the degeneration penalty, from 0 to 1. A scalar or [num_prompts].
    """

    k: int = rage.static()
    alpha: float = rage.setting(0, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.k, numbers.Integral) or self.k < 1:
            raise ValueError(f"Contrastive.k is {self.k!r}; expected an integer of at least 1")

    @property
    def num_lookahead_candidates(self) -> int:
        """The number of candidates per row that a step runs through the decoder."""
        return self.k

    def init(self, turn: rage.Turn) -> Array:
        """Return the initial state: the prompts' unit-norm hidden states, [batch, buffer_length, hidden_size].

        `turn` is the context of the first decode step, and `turn.read` is the model's forward pass. The zero padding
        reserves a position for each token to be generated.
        """
        history = turn.history
        prompt_length = history.start
        output = turn.read(history.tokens[:, :prompt_length], history.mask[:, :prompt_length])
        max_new_tokens = history.tokens.shape[1] - prompt_length
        # `latent` is the hidden state at each position.
        return jnp.pad(_normalize_vectors(output.latent), ((0, 0), (0, max_new_tokens), (0, 0)))

    def __call__(self, keys: Array, turn: rage.Turn) -> tuple[Array, Array]:
        """Select, among each row's `k` most probable tokens, the maximum of (1 - alpha) * p - alpha * similarity.

        `turn` is the context of the decode step, and p the softmax of its logits. A token's similarity is the largest
        cosine between its hidden state, from one lookahead decode step, and those of all earlier positions.

        Returns the token ids [batch] (-1 if none is valid) and log-probabilities of 0. The selection is deterministic,
        so the random `keys` are unused.
        """
        batch_size, vocab_size = turn.logits.shape
        top_logits, top_tokens = rage.best(turn.logits, min(self.k, vocab_size))  # `best` is top-k.
        probs = jnp.exp(top_logits - jax.nn.logsumexp(turn.logits, -1, keepdims=True))
        candidate_states = _normalize_vectors(turn.lookahead(top_tokens))
        cosines = jnp.einsum("bth,bkh->bkt", self._store_hidden_state(turn), candidate_states)
        similarities = cosines.max(-1, where=turn.history.mask[:, None], initial=-1)
        alpha = rage.per_row(self.alpha, top_logits)
        scores = jnp.where(probs == 0, -jnp.inf, (1 - alpha) * probs - alpha * similarities)
        indices = rage.greedy(scores)  # The argmax, or -1 if no score is valid.
        tokens = jnp.where(indices < 0, -1, top_tokens[jnp.arange(batch_size), indices])
        return tokens, jnp.zeros(batch_size)

    def update(self, turn: rage.Turn, tokens: Array, log_probs: Array) -> Array:
        """Return the next `self.state`: a copy of it with the hidden state of each row's last token written in.

        The state holds unit-norm hidden states by position, [batch, buffer_length, hidden_size]. `turn`, the decode
        step's context, has the hidden state that predicted `tokens`. The selected `tokens` and their `log_probs` are
        unused: their hidden states are stored at the next step.
        """
        return self._store_hidden_state(turn)

    def _store_hidden_state(self, turn: rage.Turn) -> Array:
        """Return `self.state` with the current hidden state `turn.latent`, normalized, at each row's last token.

        `self.state` is the buffer [batch, buffer_length, hidden_size] of the earlier positions' hidden states.
        `history.start` is the padded prompt length, and `history.count` the number of generated tokens.
        """
        last_indices = turn.history.start + turn.history.count - 1
        return self.state.at[jnp.arange(len(last_indices)), last_indices].set(_normalize_vectors(turn.latent))


def _normalize_vectors(vectors: Array) -> Array:
    """Scale `vectors` to unit L2 norm along the last axis. Zero vectors stay zero."""
    return vectors / jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-10)
