"""Speculative decoding: several tokens per forward pass of the target model.

A round has three phases:

1. Draft: propose tokens for each row (see `drafts.py`).
2. Forward pass: run the target model once on each row's last token followed by its draft tokens.
3. Verify: at each position, the sampler selects a token with the same PRNG key as in non-speculative decoding. A row
   advances to the next position as long as the selected token equals the draft token.

Up to floating-point rounding, the drafts therefore affect only the latency and never the output.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int

from rage.core.batch_ops import repeat_rows, rewind_cache, select_rows, take_position
from rage.core.jit import bounded_jit
from rage.core.pytree import get_row_settings, static, validate_range
from rage.core.types import Cache, Finish, Model, Strategy
from rage.decoding.drafts import DraftModelState, Drafts, propose_without_model
from rage.decoding.inputs import DecodeInputs
from rage.decoding.multi_token import find_single_token_model
from rage.decoding.step import DecodeFn, DecodeState, SearchState, StepOutput, prefill_decode_state, select_tokens
from rage.decoding.wrappers import ResolvedStrategy, Wrapper
from rage.sampling.samplers import Sample

MAX_DRAFT_TOKENS = 15
DEFAULT_DRAFT_TOKENS = 3  # For `generate`, whose shapes are static. The engine adapts the draft length.


@runtime_checkable
class _ModelWithTokenizer(Protocol):
    """The attributes of a `LanguageModel`, which this package cannot import."""

    model: Model
    tokenizer: Any


class Speculative(Wrapper):
    """Speculative decoding: generate the same tokens as `sampler`, in fewer forward passes of the target model.

    Draft tokens come from n-gram lookup in the sequence, from the constraints, and optionally from a draft model.

    Args:
        sampler: The sampler whose output is reproduced. Defaults to `Sample()`.
        draft: A smaller model with the same tokenizer, as a `LanguageModel` or a `Model`.
        guesses: The maximum number of draft tokens per forward pass (`num_speculative_tokens`), from 1 to 15. By
            default, `complete` and `stream` adapt it to the acceptance rate, and `generate` uses 3.
    """

    draft: Model | None
    guesses: int | None = static()
    tokenizer: Any = static()  # The draft model's tokenizer, if known, to compare with the target model's.

    unsupported_message = "Speculative takes a sampler; beam search and particle search reorder rows at each step"

    def __init__(self, sampler: Any = None, draft: Any = None, guesses: int | None = None) -> None:
        """Validate the draft length `guesses`, and split a `LanguageModel` `draft` into its model and tokenizer."""
        tokenizer = None
        if isinstance(draft, _ModelWithTokenizer):
            tokenizer = draft.tokenizer
            draft = draft.model
        if isinstance(draft, str):
            raise ValueError(f"draft is {draft!r}; expected a model from rage.load, or None for n-gram lookup only")
        if guesses is not None:
            guesses = int(validate_range("guesses", guesses, low=1, high=MAX_DRAFT_TOKENS, dtype=np.int32))
        # `assign` sets the fields of this frozen dataclass.
        self.assign(strategy=sampler or Sample(), draft=draft, guesses=guesses, tokenizer=tokenizer)


def resolve_speculation(resolved: ResolvedStrategy) -> Speculative | None:
    """Validate and return the `Speculative` options that were requested for `resolved.strategy`.

    `resolved` holds the model, the decoding strategy and, in `wrappers`, the option objects (keyed by class) that the
    user wrapped around that strategy, as in `Speculative(Sample(), draft)`.

    Returns:
        The `Speculative` with its `strategy` field cleared, since the caller runs `resolved.strategy`. None if
            speculation was not requested or, with a warning, if the model may not accept several tokens per decode
            step.

    Raises:
        ValueError: If the strategy reorders rows, as beam search does, or the draft model has per-row hyperparameters.
    """
    speculative = resolved.wrappers[Speculative]
    if speculative is None:
        return None
    if not getattr(resolved.strategy, "supports_speculation", False):
        raise ValueError(Speculative.unsupported_message)
    for setting in get_row_settings(speculative.draft):
        if len(setting) > 1:
            raise ValueError(f"draft has a per-row setting with {len(setting)} entries; expected a single value")
    # This finds a submodel that wraps another model and does not declare `supports_multi_token`.
    single_token_model = find_single_token_model(resolved.model)
    if single_token_model is None:
        return speculative.replace(strategy=None)
    warnings.warn(
        f"speculative decoding is disabled, because {type(single_token_model).__name__} wraps another model; set "
        "supports_multi_token = True on that class if its extend accepts tokens [batch, query_length]",
        stacklevel=3,
    )
    return None


class VerifyState(NamedTuple):
    """The state of the loop that verifies draft tokens, one position at a time.

    Attributes:
        step_output: Each row's latest valid token selection.
        is_active: Whether each row is running and has accepted all of its draft tokens so far.
        position: The index, in the verification pass, of the logits from which the next token is selected.
    """

    step_output: StepOutput
    is_active: Bool[Array, " batch"]
    position: Int[Array, ""]

    @classmethod
    def from_step_output(cls, step_output: StepOutput) -> "VerifyState":
        """Return the state for verifying each row's first draft token.

        `step_output` holds the sequences generated so far, which the drafts continue. A row is active while it is
        unfinished and has accepted all of its draft tokens, so all unfinished rows start active.
        """
        is_running = step_output.search_state.sequences.finish == Finish.RUNNING
        # The fields are `step_output`, `is_active` and `position`, an index into the verification pass's logits.
        return cls(step_output, is_running, np.int32(0))  # type: ignore[arg-type]

    @bounded_jit(runs_model=False)
    def advance_position(self, selection: StepOutput, input_tokens: Int[Array, "batch query_length"]) -> "VerifyState":
        """Commit `selection` for the active rows, and deactivate those that finished or rejected their draft token.

        Args:
            selection: The tokens that the sampler selected from the target model's logits at `self.position`, with the
                extended sequences. An inactive row keeps its earlier `self.step_output` instead.
            input_tokens: The input of the verification pass: each row's last token, then its draft tokens.
        """
        next_position = self.position + 1
        matches_draft = selection.tokens == take_position(input_tokens, next_position)
        # No draft token follows the last position, so all rows become inactive there.
        is_accepted = matches_draft & (next_position < input_tokens.shape[1])
        is_active = self.is_active & is_accepted & (selection.search_state.sequences.finish == Finish.RUNNING)
        return VerifyState(select_rows(self.is_active, selection, self.step_output), is_active, next_position)


@bounded_jit(runs_model=False, static_argnames="query_length")
def build_verification_input(
    step_output: StepOutput, drafts: Drafts, query_length: int
) -> Int[Array, "batch query_length"]:
    """Return the target model's input for verifying `drafts`: each row's last token followed by its draft tokens.

    The last token, `step_output.tokens`, is not in the cache yet. The result is truncated or zero-padded to
    `query_length`.
    """
    tokens = jnp.hstack([step_output.tokens[:, None], drafts.tokens[:, : query_length - 1]])
    return jnp.pad(tokens, ((0, 0), (0, query_length - tokens.shape[1])))


class LoopState(NamedTuple):
    """The state of a batch between two rounds, or between two decode steps of the engine.

    Attributes:
        step_output: Each row's latest token selection.
        cache: The target model's cache, which does not yet hold `step_output.tokens`.
        draft_state: The draft model's state, or None without a draft model.
    """

    step_output: StepOutput
    cache: Cache
    draft_state: DraftModelState | None = None


def verify_drafts(
    state: LoopState,
    drafts: Drafts,
    query_length: int,
    decode_fn: DecodeFn,
    select_fn: Callable[[DecodeState, VerifyState], StepOutput],
    while_loop: Callable[..., VerifyState] = lax.while_loop,
) -> LoopState:
    """Run the target model once on `drafts`, advance each row until it rejects one, and crop the rest from the caches.

    Args:
        state: The state before the round, whose `draft_state` has proposed `drafts` if it exists.
        drafts: The proposed tokens.
        query_length: The number of tokens per row in the forward pass: its last token, then its drafts.
        decode_fn: The target model's decode step.
        select_fn: Selects the next tokens, given the state of the verification so far.
        while_loop: `lax.while_loop`, or its equivalent on the host.
    """
    input_tokens = build_verification_input(state.step_output, drafts, query_length)
    steps, cache = decode_fn(input_tokens, state.cache)

    def verify_position(verify_state: VerifyState) -> VerifyState:
        step = take_position(steps, verify_state.position)
        # A strategy that looks ahead must not attend to the draft tokens after this position.
        lookahead_cache = rewind_cache(cache, query_length - 1 - verify_state.position)
        selection = select_fn(DecodeState(verify_state.step_output.search_state, step, lookahead_cache), verify_state)
        return verify_state.advance_position(selection, input_tokens)

    initial_verify_state = VerifyState.from_step_output(state.step_output)
    step_output = while_loop(lambda carry: carry.is_active.any(), verify_position, initial_verify_state).step_output
    sequences = step_output.search_state.sequences
    num_generated = sequences.lengths - state.step_output.search_state.sequences.lengths
    draft_state = state.draft_state.discard_rejected(sequences) if state.draft_state else None
    return LoopState(step_output, rewind_cache(cache, query_length - num_generated), draft_state)


@bounded_jit()
def run_speculative_decode(
    model: Model, inputs: DecodeInputs, strategy: Strategy, keys: Array, speculative: Speculative
) -> SearchState:
    """Prefill the prompts and run speculative rounds, each with the same draft length, until all rows finish.

    A round proposes `speculative.guesses` draft tokens per row (`DEFAULT_DRAFT_TOKENS` if None), and verifies them with
    one forward pass of `model`. They come from the model `speculative.draft` or, without one, from n-gram lookup in the
    sequence and from tokens that a constraint forces.

    `inputs` holds the prompts, the stop conditions and `buffer_length`, the output size in tokens. `strategy` selects
    each token. `keys` has one PRNG key per completion, [num_prompts] or [num_prompts, num_samples]. Returns the final
    `SearchState`: the sequences and the strategy's state.
    """
    draft_model = speculative.draft
    num_draft_tokens = speculative.guesses or DEFAULT_DRAFT_TOKENS
    query_length = num_draft_tokens + 1

    def has_running_rows(round_state: LoopState) -> Array:
        return (round_state.step_output.search_state.sequences.finish == Finish.RUNNING).any()

    def run_round(round_state: LoopState) -> LoopState:
        """Propose draft tokens, verify them with one forward pass, and rewind the caches past the rejected ones."""
        step_output, cache, draft_state = round_state
        if draft_model and draft_state:
            drafts, draft_state = draft_state.propose_drafts(
                draft_model.extend, inputs, strategy, step_output.search_state, num_draft_tokens
            )
        else:
            drafts = propose_without_model(inputs, strategy, step_output.search_state, num_draft_tokens)
        return verify_drafts(LoopState(step_output, cache, draft_state), drafts, query_length, model.extend, select_fn)

    def select_fn(decode_state: DecodeState, _: VerifyState) -> StepOutput:
        return select_tokens(model, inputs, strategy, decode_state)

    keys = keys.reshape(len(keys), -1)
    # After a full buffer, allow for one verification pass (`num_draft_tokens + 1`) and one lookahead token.
    cache_capacity = inputs.buffer_length + num_draft_tokens + 2
    decode_state = prefill_decode_state(model, inputs, strategy, keys, cache_capacity)
    # Raises for a cache that is not rewindable, before any multi-token pass.
    rewind_cache(decode_state.cache, num_tokens=0)
    draft_state = None
    if draft_model:
        _, draft_cache = draft_model.prefill(inputs.prompt_tokens, inputs.prompt_mask, cache_capacity)
        draft_cache = repeat_rows(draft_cache, strategy.rows(keys.shape[1]))
        draft_state = DraftModelState.from_prefill(draft_cache, decode_state.model_output)
    initial_state = LoopState(select_tokens(model, inputs, strategy, decode_state), decode_state.cache, draft_state)
    return lax.while_loop(has_running_rows, run_round, initial_state).step_output.search_state
