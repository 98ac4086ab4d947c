"""The decode step that all strategies share.

A step has two phases:

1. `select_tokens`: the strategy selects one token for each row. A search may also reorder rows, by returning the
   index of each row's parent.
2. `run_decode_step`: the cache is reordered in the same way, and the model runs on the selected tokens.

`generate` and the search functions run both phases in one `lax.scan`. The engine calls them from the host.
Throughout, `batch` is the total number of rows, and the rows of one prompt are contiguous.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from rage.constraints.mask import ConstraintFilter
from rage.constraints.word_checks import bind_constraints
from rage.core.batch_ops import repeat_rows, take_rows
from rage.core.jit import bounded_jit
from rage.core.pytree import find_nodes, map_nodes
from rage.core.stateful import Stateful, bind_states
from rage.core.types import Cache, Finish, Generation, Model, Step, Strategy, Turn
from rage.decoding.inputs import DecodeInputs
from rage.models.decoder_cache import reorder_cache, repeat_cache
from rage.sampling.categorical import as_keys
from rage.sampling.top_k import take_per_row

type DecodeFn = Callable[[Array, Cache], tuple[Step, Cache]]  # `Model.extend`, or the engine's compiled form of it.


class SearchState(NamedTuple):
    """The state of the decode loop that is independent of the model.

    Attributes:
        sequences: The generated tokens [batch, buffer_length], with each row's length and finish reason.
        strategy_state: The strategy's state, such as PRNG keys or beam scores.
        component_states: The state of each `Stateful` filter, cost or constraint, in the order of `find_nodes`.
    """

    sequences: Generation
    strategy_state: Any
    component_states: list[Any]


class DecodeState(NamedTuple):
    """The state of the decode loop after a forward pass and before token selection.

    Attributes:
        search_state: The generated sequences and the strategy's state.
        model_output: The model's next-token logits [batch, vocab_size] and hidden states [batch, hidden_size].
        cache: The model's cache, which holds the prompt and all generated tokens.
    """

    search_state: SearchState
    model_output: Step
    cache: Cache


class StepOutput(NamedTuple):
    """The result of token selection. The model has not yet run on `tokens`.

    Attributes:
        search_state: The updated state, whose sequences include `tokens`.
        tokens: The last token of each row, which is the input of the next forward pass.
        parent_offsets: For each row, the index of the row that it continues minus its own, so that a prompt's rows can
            move to another slot. None if the strategy does not reorder rows.
        info: The strategy's diagnostics for this step, as a pytree of arrays [batch, ...], or None.
    """

    search_state: SearchState
    tokens: Int[Array, " batch"]
    parent_offsets: Int[Array, " batch"] | None
    info: Any


def repeat_prefill(
    model: Model, num_prompts: int, rows_per_prompt: int, step: Step, cache: Cache
) -> tuple[Step, Cache]:
    """Validate the result of `model.prefill`, `step` and `cache`, and repeat it for each of a prompt's rows."""
    chex.assert_shape(step.logits, (num_prompts, model.vocab_size))
    for path, array in jax.tree.leaves_with_path(cache):
        if not jnp.shape(array) or len(array) != num_prompts:
            raise ValueError(
                f"the model's cache{jax.tree_util.keystr(path)} has the shape {jnp.shape(array)}; expected "
                f"num_prompts={num_prompts} entries on axis 0 of each cache array, including positions and indices"
            )
    return repeat_rows((step, cache), rows_per_prompt)


def prefill_decode_state(
    model: Model, inputs: DecodeInputs, strategy: Strategy, keys: Array, cache_capacity: int
) -> DecodeState:
    """Prefill the prompts, and build the initial loop state. `keys` is [num_prompts, num_samples]."""
    step, cache = model.prefill(inputs.prompt_tokens, inputs.prompt_mask, cache_capacity)
    step, cache = repeat_prefill(model, len(keys), strategy.rows(keys.shape[1]), step, cache)
    return DecodeState(init_search_state(model, inputs, strategy, keys, step, cache), step, cache)


@bounded_jit(runs_model=False)
def init_search_state(
    model: Model, inputs: DecodeInputs, strategy: Strategy, keys: Array, step: Step, cache: Cache
) -> SearchState:
    """Create empty output sequences, and the initial states of the decoding `strategy` and its components.

    A `Stateful` component has per-row state, such as a DFA state. It is a logits processor, or a cost function that
    penalizes tokens. `inputs` holds the prompts and `constraint`, the logits processor that masks forbidden tokens.
    `keys` has one PRNG key per completion, [num_prompts, num_samples]. `step` (logits and hidden states) and `cache`
    are the result of prefill, already repeated for each of a prompt's samples or beams.
    """
    sequences = inputs.init_sequences(strategy.rows(keys.shape[1]))
    # The constraint cannot be applied before its state has been initialized.
    # `turn` is the context of the first decode step: logits, hidden state and token history.
    turn = _build_turn(model, inputs.replace(constraint=None), sequences, step, cache)
    component_states = [component.init(turn) for component in find_nodes((inputs, strategy), Stateful)]
    # `start` returns the strategy's state, such as beam scores. `as_keys` converts raw uint32 keys to typed keys.
    return SearchState(sequences, strategy.start(as_keys(keys), sequences), component_states)


@bounded_jit(runs_model=False)
def select_tokens(model: Model, inputs: DecodeInputs, strategy: Strategy, decode_state: DecodeState) -> StepOutput:
    """Select and append each row's next token, by one step of `strategy` on the logits in `decode_state`.

    `inputs` supplies the prompts, constraints and stop conditions. Each `Stateful` component, a logits processor or
    cost with per-row state, then advances by the selected token. `decode_state.cache` may be None unless the
    strategy looks ahead.
    """
    (sequences, strategy_state, component_states), step, cache = decode_state
    history = inputs.build_history(sequences)
    search_width = getattr(strategy, "search_width", 0)
    bound_inputs, bound_strategy = map_nodes(
        lambda constraint: constraint.update_estimates(step, history, search_width),
        bind_states((inputs, strategy), component_states),
        ConstraintFilter,
    )
    component_states = [component.state for component in find_nodes((bound_inputs, bound_strategy), Stateful)]
    append = functools.partial(inputs.append_tokens, sequences, step.logits.astype(jnp.float32))
    # Give the constraints to the components that score entire words, so that they skip forbidden words.
    constrained_strategy = bind_constraints(bound_strategy, bound_inputs.constraint)
    # `_build_turn` returns the context of this decode step: constrained logits, hidden state and token history.
    # `move.rows` holds the extended sequences, and `move.parents` the row that each continues, if reordered.
    move = constrained_strategy.step(strategy_state, _build_turn(model, bound_inputs, sequences, step, cache), append)
    last_positions = jnp.maximum(move.rows.lengths - 1, 0)
    tokens = take_per_row(move.rows.tokens, last_positions)

    parent_offsets = None if move.parents is None else move.parents - jnp.arange(len(tokens))

    if component_states:
        if move.parents is not None and parent_offsets is not None:
            # A search reordered the rows: align the inputs of `update` with `tokens`.
            component_states, sequences, step = take_rows((component_states, sequences, step), move.parents)
            cache = reorder_cache(cache, parent_offsets)
            bound_inputs, bound_strategy = bind_states((inputs, strategy), component_states)
        turn = _build_turn(model, bound_inputs, sequences, step, cache)
        log_probs = take_per_row(move.rows.sampler_log_probs, last_positions)
        components = find_nodes((bound_inputs, bound_strategy), Stateful)
        component_states = [component.update(turn, tokens, log_probs) for component in components]
    return StepOutput(SearchState(move.rows, move.state, component_states), tokens, parent_offsets, move.info)


def run_decode_step(model: Model, tokens: Array, parent_offsets: Array | None, cache: Cache) -> tuple[Step, Cache]:
    """Reorder `cache` by `parent_offsets`, if there are any, and run `model` on the selected `tokens`."""
    if parent_offsets is not None:
        cache = reorder_cache(cache, parent_offsets)
    return model.extend(tokens, cache)


def _build_turn(model: Model, inputs: DecodeInputs, sequences: Generation, step: Step, cache: Cache) -> Turn:
    """Build the context of one decode step from the model's output `step` and its `cache` after `sequences`."""

    def compute_lookahead_states(candidates: Int[Array, "batch num_candidates"]) -> Array:
        """Return the hidden state after each candidate token: [batch, num_candidates, hidden_size].

        It runs one decode step on a copy of each row's cache per candidate, and discards the updated caches.
        """
        next_step, _ = model.extend(candidates.reshape(-1), repeat_cache(cache, candidates.shape[1]))
        return jax.tree.map(lambda latent: latent.reshape(*candidates.shape, *latent.shape[1:]), next_step.latent)

    def run_forward(*arguments: Array) -> Step:
        """Run the model without a cache on `arguments`: tokens and their mask, each [batch, sequence_length]."""
        return model.forward(*arguments)

    raw_logits = step.logits.astype(jnp.float32)
    history = inputs.build_history(sequences)
    logits = inputs.apply_constraints(raw_logits, history)
    # The log of the probability mass that the constraints allow.
    log_mass = 0.0 if logits is raw_logits else jax.nn.logsumexp(logits, -1) - jax.nn.logsumexp(raw_logits, -1)
    is_running = sequences.finish == Finish.RUNNING
    return Turn(logits, step.latent, history, compute_lookahead_states, is_running, log_mass, run_forward)
