"""Generation on token arrays: prefill, followed by one `lax.scan` over the decode step."""

from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rage.backend.cpu_kernels import skip_unless
from rage.core.checks import assert_invariant, validate_prompt_batch
from rage.core.jit import bounded_jit
from rage.core.pytree import get_row_settings, is_concrete, validate_range
from rage.core.types import Finish, Generation, Model, StopRule, Strategy
from rage.decoding.inputs import MAX_NEW_TOKENS, DecodeInputs, resolve_end_tokens
from rage.decoding.memory_estimate import create_memory_error, estimate_max_prompts
from rage.decoding.speculative import Speculative, resolve_speculation, run_speculative_decode
from rage.decoding.step import DecodeState, SearchState, prefill_decode_state, run_decode_step, select_tokens
from rage.decoding.wrappers import resolve_strategy
from rage.models.decoder_cache import track_ancestry
from rage.sampling.categorical import as_keys
from rage.sampling.samplers import AnySampler


def generate(
    keys: Array,
    model: Model,
    sampler: Strategy | AnySampler,
    tokens: Array,
    mask: Array,
    steps: int,
    *,
    end_tokens: Sequence[int] | None = None,
    stop: StopRule | None = None,
) -> Generation:
    """Generate up to `steps` tokens after each left-padded prompt. It can be called under `jax.jit` and `jax.vmap`.

    Args:
        keys: PRNG keys [num_prompts], or [num_prompts, n] for `n` samples that share each prompt's prefill.
        model: The causal language model.
        sampler: A sampler, or any other decoding strategy.
        tokens: Prompt token ids [num_prompts, prompt_length], padded on the left.
        mask: Attention mask [num_prompts, prompt_length], false at padding positions.
        steps: The maximum number of new tokens (`max_new_tokens`). It is static.
        end_tokens: The end-of-sequence token ids. Defaults to `model.end_tokens`.
        stop: An additional stop condition.

    Returns:
        The generated tokens, with their log-probabilities and ranks, each [*keys.shape, steps], and the length and
        finish reason of each sequence.
    """
    keys = as_keys(keys)
    chex.assert_rank(keys, {1, 2})
    # Apply the sampler's model override and activation interventions, and extract its speculative decoding options.
    resolved = resolve_strategy(model, sampler, accepted=[Speculative])
    model = resolved.model
    strategy = resolved.strategy
    speculative = resolve_speculation(resolved)
    inputs = build_decode_inputs(keys, model, strategy, tokens, mask, steps, end_tokens, stop, speculative)
    if speculative:
        search_state = run_speculative_decode(model, inputs, strategy, keys, speculative)
    else:
        search_state, _ = scan_decode_steps(model, inputs, strategy, keys)
    return finalize_generation(strategy, search_state, keys.shape)


def build_decode_inputs(
    keys: Array,
    model: Model,
    strategy: Strategy,
    tokens: Array,
    mask: Array,
    steps: int,
    end_tokens: Sequence[int] | None,
    stop: StopRule | None = None,
    speculative: Speculative | None = None,
) -> DecodeInputs:
    """Validate the arguments of a decode loop, and collect the prompts and stop conditions in a `DecodeInputs`.

    Array values and the memory requirement are checked only if the arrays are concrete.

    Args:
        keys: One PRNG key per completion, [num_prompts] or [num_prompts, num_samples].
        model: The causal language model.
        strategy: The decoding strategy. `strategy.rows(n)` is its number of batch rows for `n` completions of a prompt.
        tokens: Left-padded prompt token ids [num_prompts, prompt_length].
        mask: Same shape as `tokens`; False on padding.
        steps: The maximum number of new tokens.
        end_tokens: The end-of-sequence token ids, or None for `model.end_tokens`.
        stop: A function from the generated tokens and their lengths to whether each row must stop, or None.
        speculative: The options of speculative decoding, which only affect the memory estimate.
    """
    tokens, mask = validate_prompt_batch(tokens, mask, model.vocab_size)
    padding_message = "mask has a false entry after a true one; prompts must be padded on the left"
    if isinstance(mask, np.ndarray) and (mask[:, :-1] & ~mask[:, 1:]).any():
        raise ValueError(padding_message)
    assert_invariant(mask[:, :-1] <= mask[:, 1:], padding_message)

    num_prompts, prompt_length = tokens.shape
    num_samples = keys.size // len(keys)
    chex.assert_axis_dimension(keys, 0, num_prompts)
    # A hyperparameter with a batch axis must have one value, one per prompt, or one per completion.
    validate_row_settings(model, strategy, num_prompts, num_samples)
    max_new_tokens = int(validate_range("steps", steps, low=1, high=MAX_NEW_TOKENS, dtype=np.int32))
    if is_concrete(keys, tokens, model):
        max_prompts = estimate_max_prompts(model, strategy, num_samples, prompt_length, max_new_tokens, speculative)
        if num_prompts > max_prompts:
            raise create_memory_error(num_prompts * strategy.rows(num_samples), prompt_length + max_new_tokens)
    return DecodeInputs(
        prompt_tokens=tokens,
        prompt_mask=mask,
        remaining_context=model.context - mask.sum(1, dtype=np.int32),  # `context` is the maximum sequence length.
        max_new_tokens=np.int32(max_new_tokens),
        buffer_length=max_new_tokens,
        end_tokens=resolve_end_tokens(model, end_tokens),
        stop_rule=stop,
    )


def validate_row_settings(model: Model, strategy: Strategy, num_prompts: int, num_samples: int) -> None:
    """Check that each per-row hyperparameter has one value, one per prompt, or one per completion.

    A per-row hyperparameter (setting) is a traced field of `model` or `strategy` with a batch axis. One value per
    completion is valid only if a prompt's `num_samples` completions are independent samples, because beam search
    reorders a prompt's rows but not their hyperparameters.
    """
    is_independent = has_independent_samples(strategy, num_samples)
    valid_lengths = {1, num_prompts, num_prompts * num_samples} if is_independent else {1, num_prompts}
    for setting in get_row_settings((model, strategy)):
        if len(setting) not in valid_lengths:
            expected = " or ".join(map(str, sorted(valid_lengths)))
            message = f"a per-row setting has {len(setting)} entries for {num_prompts} prompts; expected {expected}"
            if not is_independent or strategy.rows(num_samples) != num_samples:
                message += f", since under {type(strategy).__name__} it may differ by prompt only"
            raise ValueError(message)


def has_independent_samples(strategy: Strategy, num_samples: int) -> bool:
    """Return whether the `num_samples` completions of a prompt can be generated separately, unlike beams.

    `strategy.rows(count)` is the number of batch rows that `count` completions occupy. It is proportional to `count`
    for independent samples, whereas a beam search occupies its beam width for any `count`.
    """
    return strategy.rows(num_samples) == num_samples * strategy.rows(1)


@bounded_jit(runs_model=False, static_argnums=2)
def finalize_generation(strategy: Strategy, search_state: SearchState, batch_shape: tuple[int, ...]) -> Generation:
    """Extract the completions from the decode loop's `search_state`, as arrays [*batch_shape, ...].

    `strategy.result` selects them from each prompt's rows, for example the best beams. `batch_shape` is (num_prompts,
    num_samples), or (num_prompts,) for one completion per prompt.
    """
    num_samples = batch_shape[1] if len(batch_shape) > 1 else 1
    generation = strategy.result(search_state.strategy_state, search_state.sequences, num_samples)
    return jax.tree.map(lambda array: array.reshape(*batch_shape, *array.shape[2:]), generation)


@bounded_jit()
def scan_decode_steps(model: Model, inputs: DecodeInputs, strategy: Strategy, keys: Array) -> tuple[SearchState, Any]:
    """Prefill the prompts and scan over `inputs.buffer_length` decode steps. A CPU skips them once all rows finish.

    `keys` has one PRNG key per completion, [num_prompts] or [num_prompts, num_samples]. Returns the final sequences and
    strategy state, and the strategy's `info` (diagnostics) from each step as a pytree of arrays [buffer_length, batch,
    ...], which is meaningless for a finished row.
    """
    initial_state = prefill_decode_state(model, inputs, strategy, keys.reshape(len(keys), -1), inputs.buffer_length)
    output_shapes = jax.eval_shape(select_tokens, model, inputs, strategy, initial_state)
    if output_shapes.parent_offsets is not None:
        initial_state = initial_state._replace(cache=track_ancestry(initial_state.cache))

    def has_running_rows(search_state: SearchState) -> Array:
        return (search_state.sequences.finish == Finish.RUNNING).any()

    def run_step(state: DecodeState) -> tuple[DecodeState, Any]:
        search_state, tokens, parent_offsets, info = select_tokens(model, inputs, strategy, state)
        step, cache = skip_unless(
            has_running_rows(search_state),
            lambda step, cache: run_decode_step(model, tokens, parent_offsets, cache),
            lambda step, cache: (step, cache),
            state.model_output,
            state.cache,
        )
        return DecodeState(search_state, step, cache), info

    def skip_step(state: DecodeState) -> tuple[DecodeState, Any]:
        return state, jax.tree.map(jnp.zeros_like, output_shapes.info)

    def run_or_skip_step(state: DecodeState, _: None) -> tuple[DecodeState, Any]:
        return skip_unless(has_running_rows(state.search_state), run_step, skip_step, state)

    final_state, step_infos = lax.scan(run_or_skip_step, initial_state, length=inputs.buffer_length)
    return final_state.search_state, step_infos
