"""Draft tokens for speculative decoding: from n-gram lookup, from a constraint, or from a draft model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from rage.constraints.mask import ConstraintFilter
from rage.core.batch_ops import repeat_rows, rewind_cache, take_position
from rage.core.jit import bounded_jit
from rage.core.pytree import Node, find_nodes
from rage.core.stateful import bind_states
from rage.core.types import Cache, Generation, History, Step, Strategy
from rage.decoding.inputs import DecodeInputs
from rage.decoding.step import DecodeFn, DecodeState, SearchState, select_tokens

# The values of `Drafts.sources`. A value from 1 to `MAX_NGRAM_LENGTH` is the length of an n-gram match.
SOURCE_NONE = 0
MAX_NGRAM_LENGTH = 6
SOURCE_CONSTRAINT = 7
SOURCE_DRAFT_MODEL = 8

# After a round, the draft model's cache lacks at most its last draft token and the token that follows it.
MAX_PENDING_TOKENS = 2

_PADDING_ID = -2  # Matches neither a token nor the -1 with which `History.last` pads.


class Drafts(NamedTuple):
    """Proposed continuations of each row's last token.

    Attributes:
        tokens: The draft token ids.
        sources: The origin of each draft token, as an n-gram match length or a `SOURCE_*` constant. The engine
            estimates an acceptance rate for each source.
    """

    tokens: Int[Array, "batch num_draft_tokens"]
    sources: Int[Array, "batch num_draft_tokens"]

    def merge_forced_tokens(self, forced_tokens: Int[Array, "batch num_draft_tokens"]) -> "Drafts":
        """Overwrite the leading draft tokens with the tokens that a constraint forces.

        `forced_tokens` is -1 from the first position at which the constraint allows several tokens. `sources` labels
        each draft token's origin, from which its acceptance rate is estimated. If a forced token replaces a different
        draft token, the row's unforced drafts follow a wrong prefix, so they get `SOURCE_NONE` (acceptance rate 0).
        """
        is_forced = forced_tokens >= 0
        is_consistent = ((forced_tokens == self.tokens) | ~is_forced).all(1, keepdims=True)
        return Drafts(
            tokens=jnp.where(is_forced, forced_tokens, self.tokens),
            sources=jnp.where(is_forced, SOURCE_CONSTRAINT, jnp.where(is_consistent, self.sources, SOURCE_NONE)),
        )


@bounded_jit(runs_model=False, static_argnames="num_draft_tokens")
def propose_without_model(
    inputs: DecodeInputs,
    strategy: Strategy,
    search_state: SearchState,
    num_draft_tokens: int,
    forced_tokens: Int[Array, "batch num_draft_tokens"] | None = None,
) -> Drafts:
    """Propose draft tokens by n-gram lookup, and overwrite them wherever a constraint forces the next tokens.

    The lookup covers the prompts in `inputs` and the generated tokens in `search_state`. The DFA constraints in
    `inputs` and `strategy` force tokens from their current states. `forced_tokens` holds the tokens that a JSON schema
    forces, which the host computes, and -1 elsewhere.
    """
    drafts = propose_ngram(inputs.build_history(search_state.sequences), num_draft_tokens)
    # Give each constraint its rows' current DFA states.
    bound_components = bind_states((inputs, strategy), search_state.component_states)
    for constraint in find_nodes(bound_components, ConstraintFilter):
        drafts = drafts.merge_forced_tokens(constraint.get_forced_tokens(num_draft_tokens))
    return drafts if forced_tokens is None else drafts.merge_forced_tokens(forced_tokens)


def propose_ngram(history: History, num_draft_tokens: int) -> Drafts:
    """Prompt lookup decoding: propose the tokens that followed an earlier occurrence of each row's suffix.

    `history` holds the prompt and the generated tokens. The longest match of up to `MAX_NGRAM_LENGTH` tokens is used,
    and the most recent one among equals.

    Returns `tokens` and `sources`, both [batch, num_draft_tokens]. A `sources` entry is the length of the match that
    predicts the token, which indicates its acceptance rate. A row without a match gets arbitrary tokens, with the
    source `SOURCE_NONE`.
    """
    tokens = jnp.where(history.mask, history.tokens, _PADDING_ID)
    sequence_length = tokens.shape[1]
    positions = jnp.arange(sequence_length)[None]
    # `start` is the padded prompt length, and `count` the number of generated tokens.
    last_positions = (history.start + history.count - 1)[:, None]

    # The n-gram that ends at each position, last token first: [batch, sequence_length, MAX_NGRAM_LENGTH].
    shifted_tokens = [
        jnp.where(positions < shift, _PADDING_ID, jnp.roll(tokens, shift, 1)) for shift in range(MAX_NGRAM_LENGTH)
    ]
    ngrams = jnp.stack(shifted_tokens, -1)
    # Each row's last tokens, also newest first. They are padded with -1, which never matches `_PADDING_ID`.
    suffixes = history.last(MAX_NGRAM_LENGTH)[:, None]
    match_lengths = jnp.where(positions < last_positions, (ngrams == suffixes).cumprod(-1).sum(-1), 0)
    # Maximize the match length, and break ties by position.
    match_ends = (match_lengths * sequence_length + positions).argmax(1, keepdims=True)
    best_lengths = match_lengths.max(1, keepdims=True)

    # A copied span that reaches the end of the sequence repeats from its start.
    draft_offsets = jnp.arange(num_draft_tokens)[None]
    periods = jnp.maximum(last_positions - match_ends, 1)
    draft_tokens = jnp.take_along_axis(history.tokens, match_ends + 1 + draft_offsets % periods, 1, mode="clip")
    # Each accepted draft token extends the match by one.
    sources = jnp.where(best_lengths > 0, jnp.minimum(best_lengths + draft_offsets, MAX_NGRAM_LENGTH), SOURCE_NONE)
    return Drafts(draft_tokens, sources)


class DraftModelState(NamedTuple):
    """The state of a draft model between rounds of speculative decoding.

    Attributes:
        cache: The draft model's cache.
        cache_lengths: The number of tokens after the prompt that `cache` holds for each row.
        target_step: An output of the target model, used as a template. The draft logits are resized to its vocabulary,
            and its hidden states replace the draft model's, whose size may differ.
    """

    cache: Cache
    cache_lengths: Int[Array, " batch"]
    target_step: Step

    @classmethod
    def from_prefill(cls, cache: Cache, target_step: Step) -> "DraftModelState":
        """Create the state for a draft `cache` that holds only the prompts.

        `cache_lengths` counts only generated tokens, so it starts at 0. `target_step`, the target model's prefill
        output, supplies the vocabulary size and placeholder hidden states for drafting.
        """
        return cls(cache, jnp.zeros(len(target_step.logits), jnp.int32), target_step)

    def extend_cache(
        self, decode_fn: DecodeFn, sequences: Generation, query_length: int, num_excluded: int = 0
    ) -> tuple[Step, "DraftModelState"]:
        """Run the draft model on the generated tokens that its cache lacks, in one forward pass.

        Args:
            decode_fn: The draft model's decode step, which maps (tokens, cache) to (output, cache).
            sequences: The generated tokens, of which the cache holds each row's first `self.cache_lengths`.
            query_length: The maximum number of tokens to process for each row.
            num_excluded: The number of tokens at the end of each sequence to leave unprocessed.

        Returns:
            The draft model's output after each row's last processed token, and the updated state.
        """
        tokens, token_counts = _gather_pending_tokens(sequences, self.cache_lengths, query_length, num_excluded)
        steps, cache = decode_fn(tokens, self.cache)
        last_step = take_position(steps, token_counts - 1)
        # Rows with fewer than `query_length` pending tokens were padded; crop those entries.
        cache = rewind_cache(cache, query_length - token_counts)
        return last_step, DraftModelState(cache, self.cache_lengths + token_counts, self.target_step)

    def propose_drafts(
        self,
        decode_fn: DecodeFn,
        inputs: DecodeInputs,
        strategy: Strategy,
        search_state: SearchState,
        num_draft_tokens: int,
    ) -> tuple[Drafts, "DraftModelState"]:
        """Decode `num_draft_tokens` tokens with `strategy` on the logits of the draft model's `decode_fn`.

        Decoding continues the sequences in `search_state`. The draft cache may lack at most their last
        `MAX_PENDING_TOKENS` tokens. The strategy uses the same PRNG keys as it will during verification, so sampled
        tokens also tend to be accepted.

        Returns the drafts and the updated state, whose cache holds each draft token except the last.
        """
        step, (cache, cache_lengths, target_step) = self.extend_cache(
            decode_fn, search_state.sequences, MAX_PENDING_TOKENS
        )
        draft_tokens: list[Array] = []
        for _ in range(num_draft_tokens):
            if draft_tokens:
                step, cache = decode_fn(draft_tokens[-1], cache)
            # `target_step`, a stored target model output, supplies the vocabulary size and placeholder hidden states.
            # The stub model returns it for any lookahead, so that drafting never runs the target model.
            decode_state = DecodeState(search_state, _resize_draft_logits(step.logits, target_step), cache=None)
            step_output = select_tokens(_ConstantModel(target_step), inputs, strategy, decode_state)
            search_state = step_output.search_state
            draft_tokens.append(step_output.tokens)
        next_state = DraftModelState(cache, cache_lengths + num_draft_tokens - 1, target_step)
        return _stack_model_drafts(draft_tokens), next_state

    def discard_rejected(self, sequences: Generation) -> "DraftModelState":
        """Crop the rejected draft tokens from the draft model's cache, after a round of speculative decoding.

        `sequences` must be the verified output of the latest round. Each row's last token is also cropped, since it may
        differ from its draft. `cache_lengths` and `sequences.lengths` both exclude the prompt.
        """
        num_rejected = _count_rejected_tokens(self.cache_lengths, sequences.lengths)
        cache = rewind_cache(self.cache, num_rejected)
        # `target_step` is a target model output that only serves as a shape template, so it is never updated.
        return DraftModelState(cache, self.cache_lengths - num_rejected, self.target_step)


class _ConstantModel(Node):
    """A stub model that returns `step` for any input, so that a strategy with lookahead can draft at no model cost."""

    step: Step

    def extend(self, tokens: Array, cache: Cache) -> tuple[Step, Cache]:
        """Stub of a decode step: return the fixed model output `self.step` [batch, ...], and no cache.

        Each output row is repeated to match `tokens` [batch * num_candidates], the candidate next tokens of all rows.
        """
        return repeat_rows(self.step, len(tokens) // len(self.step.logits)), None

    def forward(self, tokens: Array, mask: Array) -> Step:
        """Stub of a forward pass: return the fixed output `self.step` at each position of `tokens` [batch, length].

        The stub replaces the target model while drafting, so that a sampler's lookahead runs no model. The result holds
        logits [batch, length, vocab_size] and hidden states. It is constant, so `mask` is unused.
        """
        # `extend` repeats the rows of `self.step` to match the batch size, and ignores its cache argument.
        step, _ = self.extend(tokens, None)
        return jax.tree.map(lambda array: array[:, None].repeat(tokens.shape[1], 1), step)


@bounded_jit(runs_model=False, static_argnums=(2, 3))
def _gather_pending_tokens(
    sequences: Generation, cache_lengths: Int[Array, " batch"], query_length: int, num_excluded: int
) -> tuple[Int[Array, "batch query_length"], Int[Array, " batch"]]:
    """Return the next `query_length` generated tokens that a draft model's cache lacks, and how many are valid.

    The cache holds each row's first `cache_lengths` tokens of `sequences`. The last `num_excluded` tokens of each
    sequence do not count as valid.
    """
    positions = cache_lengths[:, None] + jnp.arange(query_length)[None]
    tokens = jnp.take_along_axis(sequences.tokens, positions, 1, mode="clip")
    return tokens, (sequences.lengths - num_excluded - cache_lengths).clip(0, query_length)


@bounded_jit(runs_model=False)
def _count_rejected_tokens(cache_lengths: Int[Array, " batch"], sequence_lengths: Int[Array, " batch"]) -> Array:
    """Count the entries to crop from a draft model's cache after verification: [batch].

    Entries are cropped from the position of each sequence's last token onward, since that token may differ from its
    draft. `cache_lengths` (cached tokens) and `sequence_lengths` (verified tokens) both exclude the prompt.
    """
    return jax.nn.relu(cache_lengths - jax.nn.relu(sequence_lengths - 1))


@bounded_jit(runs_model=False)
def _resize_draft_logits(draft_logits: Float[Array, "batch draft_vocab_size"], target_step: Step) -> Step:
    """Return `draft_logits`, truncated or padded with -inf to the target model's vocabulary, as a model output.

    Models that share a tokenizer may pad their vocabularies to different sizes. `target_step`, any output of the target
    model, supplies that size and the hidden states (`latent`), which are only placeholders.
    """
    vocab_size = target_step.logits.shape[-1]
    padding = max(vocab_size - draft_logits.shape[-1], 0)
    logits = jnp.pad(draft_logits[:, :vocab_size], ((0, 0), (0, padding)), constant_values=-jnp.inf)
    return Step(logits, target_step.latent)


@bounded_jit(runs_model=False)
def _stack_model_drafts(draft_tokens: list[Array]) -> Drafts:
    """Stack the draft model's tokens, one array [batch] per position, and label them `SOURCE_DRAFT_MODEL`."""
    tokens = jnp.stack(draft_tokens, 1)
    return Drafts(tokens, jnp.full_like(tokens, SOURCE_DRAFT_MODEL))
