"""The protocols and data types that connect models, strategies and the decode loop.

Axis names: `batch` counts sequences (rows), and the rows of one prompt are adjacent. `num_candidates` counts the
candidate tokens of one row.
"""

import enum
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from rage.core.pytree import Node, per_row, static

Logits = Float[Array, "*batch vocab_size"]
Candidates = Int[Array, "batch num_candidates"]  # Candidate token ids.
Cache = Any  # A pytree with the batch on axis 0 of each leaf that is not inside a `Shared`.
Positions = Literal["all", "prompt", "reply"]  # The last prompt position belongs to both "prompt" and "reply".


class Step(NamedTuple):
    """Model output at one position, or at each position of a sequence.

    Attributes:
        logits: Unnormalized log-probabilities of the next token [*batch, vocab_size].
        latent: The hidden state at that position [*batch, hidden_size].
    """

    logits: Logits
    latent: Float[Array, "*batch hidden_size"]


class Shared(NamedTuple):
    """Shared prefix cache: a subtree of a cache that a prompt's beams and samples all read without a copy.

    Attributes:
        value: A pytree of arrays [num_prompts, ...]. It is left unchanged when rows are repeated or reordered.
    """

    value: Any


class Model(Protocol):
    """A causal language model. An implementation must be a pytree, such as a `Node`."""

    @property
    def vocab_size(self) -> int:
        """The size of the last axis of the logits."""

    @property
    def context(self) -> int:
        """The maximum sequence length, including the prompt (`max_position_embeddings`)."""

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The ids of the end-of-sequence tokens (`eos_token_id`)."""

    def forward(self, tokens: Int[Array, "batch sequence_length"], mask: Bool[Array, "batch sequence_length"]) -> Step:
        """Run a forward pass over all positions, without a cache.

        Args:
            tokens: Token ids [batch, sequence_length].
            mask: False at padding [batch, sequence_length].

        Returns:
            The next-token logits and the hidden state at each position, with arrays [batch, sequence_length, ...].
        """

    def prefill(
        self, tokens: Int[Array, "batch prompt_length"], mask: Bool[Array, "batch prompt_length"], steps: int
    ) -> tuple[Step, Cache]:
        """Run the prompts through the model and create the cache.

        Args:
            tokens: Left-padded token ids [batch, prompt_length].
            mask: False at padding [batch, prompt_length].
            steps: The number of additional tokens that the cache must have capacity for.

        Returns:
            The output after the last prompt token, with arrays [batch, ...], and the cache: a pytree with the batch
            on axis 0 of each leaf that is not inside a `Shared`, the prefix cache with one row per prompt.
        """

    def extend(self, tokens: Int[Array, " batch"], cache: Cache) -> tuple[Step, Cache]:
        """Run one decode step.

        Args:
            tokens: The next token id of each row [batch].
            cache: The cache from `prefill` or from the previous step.

        Returns:
            The next-token logits and the hidden state after `tokens`, with arrays [batch, ...], and the updated cache.
        """


@runtime_checkable
class Rewindable(Protocol):
    """A cache that can be cropped, as speculative decoding requires.

    The `extend` method of its model must also accept tokens [batch, query_length], and return the output after each.
    """

    def rewound(self, counts: Int[Array, " batch"] | int) -> Any:
        """Return this cache without each row's last `counts` generated tokens."""


class Edit(Protocol):
    """An activation intervention: a function that modifies the residual stream."""

    def __call__(self, residual: Float[Array, "batch hidden_size"], counts: Int[Array, " batch"], /) -> Array:
        """Modify the residual stream at one position.

        Args:
            residual: The output of a transformer block [batch, hidden_size].
            counts: The number of generated tokens up to this position [batch]. It is 0 within the prompt.

        Returns:
            The new residual stream [batch, hidden_size].
        """


@runtime_checkable
class Editable(Protocol):
    """A model that supports activation interventions."""

    def editing(self, layer: int | Iterable[int], edit: Edit, positions: Positions = "all") -> Any:
        """Return a copy of this model with an intervention on the residual stream, like a forward hook.

        The output of each transformer block whose index is in `layer` is passed through `edit`. `positions` selects all
        tokens, the prompt, or the reply: the last prompt token and the generated tokens.
        """


@runtime_checkable
class ReplyAware(Protocol):
    """A model whose `forward` can depend on where the prompt ends. `score` finds it anywhere in a model's pytree."""

    def needs_prompt_lengths(self, batch_size: int) -> bool:
        """Return whether `forward` treats prompt and reply tokens differently, in a batch of `batch_size` rows."""

    def with_reply_offsets(self, reversed_offsets: Int[Array, "batch sequence_length"]) -> Any:
        """Return a copy of this model whose `forward` knows where each prompt ends.

        `reversed_offsets` holds each token's position relative to the last prompt token: 0 there, 1 at the first
        generated token, and negative earlier. Column 0 is each row's last token, so the offsets stay aligned when a
        wrapper prepends tokens.
        """


class History(Node):
    """The token buffer of each sequence: the left-padded prompt, the generated tokens, then unused columns.

    Attributes:
        tokens: Token ids [batch, buffer_length].
        mask: True at prompt tokens and generated tokens, false at padding and unused columns [batch, buffer_length].
        count: The number of tokens that each row has generated [batch].
        start: The column of the first generated token, which is the padded prompt length.
        end_tokens: The ids of the end-of-sequence tokens.
        limit: The maximum number of generated tokens of each row [batch], or None if it is unknown.
    """

    tokens: Int[Array, "batch buffer_length"]
    mask: Bool[Array, "batch buffer_length"]
    count: Int[Array, " batch"]
    start: int = static()
    end_tokens: tuple[int, ...] = static(default=())
    limit: Int[Array, " batch"] | None = None

    @property
    def generated(self) -> Bool[Array, "batch buffer_length"]:
        """True at the generated tokens: the valid columns from `start`, the padded prompt length, onward."""
        return self.mask.at[:, : self.start].set(False)

    def occurrences(self, vocab_size: int, where: Array | bool = True) -> Int[Array, "batch vocab_size"]:
        """Count how often each token id occurs in each sequence.

        Args:
            vocab_size: The size of the vocabulary.
            where: A mask [batch, buffer_length] of the columns to count, such as `generated`. All by default.

        Returns:
            Token counts [batch, vocab_size].
        """
        batch_size = len(self.tokens)
        row_indices = jnp.arange(batch_size)[:, None]
        counts = jnp.zeros((batch_size, vocab_size), jnp.int32)
        return counts.at[row_indices, self.tokens].add((self.mask & where).astype(jnp.int32))

    def last(self, n: int) -> Int[Array, "batch n"]:
        """Return the most recent tokens of each sequence, including prompt tokens.

        Args:
            n: The number of tokens.

        Returns:
            Token ids [batch, n], newest first, padded with -1 where a sequence has fewer than `n` tokens.
        """
        columns = self.start + per_row(self.count, self.tokens) - 1 - jnp.arange(n)[None]
        masked_tokens = jnp.where(self.mask, self.tokens, -1)
        recent_tokens = jnp.take_along_axis(masked_tokens, columns.clip(0), 1, mode="clip")
        return jnp.where(columns >= 0, recent_tokens, -1)


class Turn(NamedTuple):
    """Step context: all inputs from which a strategy selects the next token.

    Attributes:
        logits: Next-token logits [batch, vocab_size], with -inf for the tokens that a constraint forbids.
        latent: The hidden state at the last position [batch, hidden_size].
        history: The prompt and the generated tokens.
        lookahead: Runs one decode step for each candidate token [batch, num_candidates], and returns the resulting
            hidden states [batch, num_candidates, hidden_size]. It does not modify the cache.
        running: True for unfinished rows [batch]. Tokens selected for the other rows are discarded.
        log_mass: The log of the model's probability mass on the tokens that the constraints allow [batch].
        read: The model's `forward` method, which computes the hidden states of an entire sequence.
    """

    logits: Float[Array, "batch vocab_size"]
    latent: Float[Array, "batch hidden_size"]
    history: History
    lookahead: Callable[[Candidates], Float[Array, "batch num_candidates hidden_size"]]
    running: Bool[Array, " batch"] | bool = True
    log_mass: Float[Array, " batch"] | float = 0.0
    read: Any = None


class Cost(Protocol):
    """A cost function over candidate tokens. Steering prefers the tokens with a lower cost."""

    def __call__(self, turn: Turn, tokens: Candidates, /) -> Float[Array, "batch num_candidates"]:
        """Compute the steering cost of each candidate token. Decoding prefers tokens with a lower cost.

        Args:
            turn: The context of the current decode step: logits, hidden state and token history.
            tokens: Candidate token ids [batch, num_candidates].

        Returns:
            Costs [batch, num_candidates].
        """


class StopRule(Protocol):
    """A stopping criterion that is evaluated inside the decode loop."""

    def __call__(
        self, tokens: Int[Array, "batch max_new_tokens"], lengths: Int[Array, " batch"], /
    ) -> Bool[Array, " batch"]:
        """Decide which sequences must stop.

        Args:
            tokens: Generated token ids [batch, max_new_tokens].
            lengths: The number of valid columns in each row of `tokens` [batch].

        Returns:
            True for each row that must stop [batch].
        """


class Finish(enum.IntEnum):
    """The finish reason of a sequence.

    Attributes:
        RUNNING: The sequence has not finished.
        EOS: It generated an end-of-sequence token, which is included as its last token.
        STOP: A stopping criterion of the caller, such as a stop string, matched.
        LENGTH: It reached `max_new_tokens`.
        CONTEXT_FULL: It reached the model's maximum sequence length.
        FAILED: No token was allowed, the logits contained NaN, or the prompt was empty.
        UNFILLED: The row is a beam slot for which no sequence remained.
    """

    RUNNING = 0
    EOS = 1
    STOP = 2
    LENGTH = 3
    CONTEXT_FULL = 4
    FAILED = 5
    UNFILLED = 6


class Generation(NamedTuple):
    """Generated sequences, without their prompts. Columns at or beyond `lengths` contain zeros.

    Attributes:
        tokens: Token ids [*batch, max_new_tokens].
        log_probs: The log-probability of each token under the model, before any filter [*batch, max_new_tokens].
        ranks: The rank of each token in that distribution, where 1 is the most probable [*batch, max_new_tokens].
        sampler_log_probs: The log-probability of each token under the distribution that it was sampled from
            [*batch, max_new_tokens].
        lengths: The number of generated tokens [*batch].
        finish: The `Finish` value of each sequence [*batch].
    """

    tokens: Int[Array, "*batch max_new_tokens"]
    log_probs: Float[Array, "*batch max_new_tokens"]
    ranks: Int[Array, "*batch max_new_tokens"]
    sampler_log_probs: Float[Array, "*batch max_new_tokens"]
    lengths: Int[Array, "*batch"]
    finish: Int[Array, "*batch"]

    @property
    def mask(self) -> Bool[Array, "*batch max_new_tokens"]:
        """True at the columns that contain generated tokens."""
        return jnp.indices(self.tokens.shape)[-1] < self.lengths[..., None]


class Append(Protocol):
    """The callback with which a strategy appends one token to each sequence."""

    def __call__(self, tokens: Array, log_probs: Array, parents: Array | None = None) -> Generation:
        """Append `tokens`, and set the finish reason of each sequence that ends with its new token.

        Args:
            tokens: One token id per output row. The id -1 marks its row as `Finish.FAILED`.
            log_probs: The log-probability of each token under the strategy, with the shape of `tokens`.
            parents: For each token, the index of the row that it extends. By default, token `i` extends row `i`.

        Returns:
            The extended sequences, one per token.
        """


class Move(NamedTuple):
    """Strategy output for one decode step.

    Attributes:
        rows: The extended sequences, as returned by `append`.
        state: The strategy's state for the next step.
        parents: For each row, the index of the row that it continues [batch], which must belong to the same prompt.
            The decode loop reorders the cache accordingly. None if rows are not reordered.
        info: A pytree of arrays [batch, ...] to report to the caller. The decode loop does not read it.
    """

    rows: Generation
    state: Any
    parents: Int[Array, " batch"] | None = None
    info: Any = None


@runtime_checkable
class Strategy(Protocol):
    """A decoding algorithm, such as sampling or beam search. An implementation must be a pytree.

    The decode loop calls `start`, then `step` until all rows have finished, then `result`.

    The rows of a prompt are adjacent, and so are its entries on axis 0 of each array in the state. The engine relies
    on this layout to evict a finished prompt from the batch.
    """

    def rows(self, n: int) -> int:
        """Return the number of batch rows that one prompt occupies.

        Args:
            n: The number of completions per prompt.

        Returns:
            The row count, such as `n` for sampling or the beam width for beam search. If it equals `n * rows(1)`, the
            completions are treated as independent, and may be decoded in separate batches.
        """

    def start(self, keys: Array, rows: Generation) -> Any:
        """Create the state that this decoding strategy carries between steps, such as PRNG keys or beam scores.

        Args:
            keys: One PRNG key per completion [num_prompts, completions_per_prompt].
            rows: The sequences before any token is generated, with arrays [batch, ...].

        Returns:
            A pytree of arrays.
        """

    def step(self, state: Any, turn: Turn, append: Append) -> Move:
        """Select the next token of each unfinished sequence.

        Args:
            state: The strategy's own state, such as PRNG keys or beam scores, from `start` or from the previous step.
            turn: The context of the current decode step: logits, hidden state and token history.
            append: The callback that appends the selected tokens.

        Returns:
            The extended sequences, the next state and, if rows were reordered, the parent index of each row.
        """

    def result(self, state: Any, rows: Generation, n: int) -> Generation:
        """Select the completions to return.

        Args:
            state: The strategy's own state, such as beam scores, after the last `step`.
            rows: The final sequences, with arrays [batch, ...].
            n: The number of completions per prompt.

        Returns:
            The completions, with arrays [num_prompts, n, ...].
        """


class Shortlist(NamedTuple):
    """The top-k candidate tokens by lowest energy, sorted by token id.

    Attributes:
        tokens: Token ids [batch, num_candidates].
        energies: The energy `cost + gamma * -log p` of each token [batch, num_candidates].
        fluency: The term `gamma * -log p` of each energy [batch, num_candidates].
    """

    tokens: Candidates
    energies: Float[Array, "batch num_candidates"]
    fluency: Float[Array, "batch num_candidates"]
