"""Residual-stream edits: the positions at which they apply, and the `counts` that they receive.

A position's reply offset is the number of generated tokens up to and including it. It is 0 at the last prompt
position, which predicts the first generated token, and negative before that.
"""

from typing import get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Bool, Float, Int

from rage.core.jit import bounded_jit
from rage.core.types import Edit, Positions


def validate_positions(positions: Positions) -> Positions:
    """Return `positions`, the tokens at which an intervention applies. Raise ValueError for an unknown value."""
    if positions not in get_args(Positions):
        raise ValueError(f"positions is {positions!r}; expected 'all', 'prompt' or 'reply'")
    return positions


@bounded_jit(runs_model=False, static_argnums=(1, 4))
def apply_edit(
    edit: Edit,
    positions: Positions,
    residual: Float[Array, "batch sequence_length hidden_size"],
    reply_offsets: Array,
    batch_axis: int,
) -> Float[Array, "batch sequence_length hidden_size"]:
    """Return the residual stream with `edit` applied at the tokens that `positions` selects.

    Args:
        edit: The intervention. It maps one position's activations, [batch, hidden_size], and the number of tokens
            generated so far, [batch], with which it can schedule its strength, to new activations.
        positions: "all", "prompt" or "reply". The last prompt token belongs to both the prompt and the reply.
        residual: The output of a block.
        reply_offsets: Each token's position relative to the last prompt token, [batch, sequence_length]: negative
            before it, 0 at it, and 1 at the first generated token. In a decode step, it is instead the number of tokens
            generated before that step, [batch].
        batch_axis: The axis of `residual` that the per-row hyperparameters of `edit` index: 0 in a padded batch, and 1
            in a packed one.
    """
    if reply_offsets.ndim == 1:
        reply_offsets = reply_offsets[:, None] + 1 + jnp.arange(residual.shape[1])[None]
    # `edit` receives one position of all rows at a time, so the map runs over the axis that is not `batch_axis`.
    mapped_axis = 1 - batch_axis
    counts = jnp.maximum(reply_offsets, 0)
    edited = jax.vmap(edit, mapped_axis, mapped_axis)(residual, counts).astype(residual.dtype)
    if positions == "all":
        return edited
    is_selected = reply_offsets >= 0 if positions == "reply" else reply_offsets <= 0
    return jnp.where(is_selected[..., None], edited, residual)


def compute_reply_offsets(
    mask: Bool[Array, "batch sequence_length"], reversed_offsets: Array | None
) -> Int[Array, "batch sequence_length"]:
    """Return each token's reply offset: 0 at its row's last prompt token, negative before, and positive after it.

    `mask` is False at padding. `reversed_offsets` [batch, length] lists those offsets from each row's last token
    backward. If it is None, each row consists of a prompt alone.
    """
    distances_to_end = mask.sum(1, keepdims=True) - jnp.cumsum(mask, 1)
    if reversed_offsets is None:
        return -distances_to_end
    if len(reversed_offsets) != len(mask):
        raise ValueError(
            # `rage.score` derives `reversed_offsets` from its `prompt_lengths` argument. An edited decoder is one with
            # activation interventions.
            f"prompt_lengths has {len(reversed_offsets)} rows, but the model passes {len(mask)} rows to its edited "
            "decoder; expected the same number"
        )
    # Tokens before those listed, such as a prepended soft prompt, get -1, which marks them as prompt tokens.
    return jnp.take_along_axis(reversed_offsets, distances_to_end, 1, mode="fill", fill_value=-1)


def depends_on_counts(edit: Edit, residual: jax.ShapeDtypeStruct) -> bool:
    """Return whether the output of `edit(residual, counts)` has a data dependency on `counts`.

    `edit` is a residual-stream intervention, `residual` the shape [batch, hidden_size] of its input, and `counts`
    [batch] the number of generated tokens. Dead code elimination on the jaxpr reports which inputs are used.
    """
    counts = jax.ShapeDtypeStruct(residual.shape[:1], jnp.int32)
    jaxpr = jax.make_jaxpr(lambda *arguments: edit(*arguments))(residual, counts).jaxpr
    _, used_inputs = dce_jaxpr(jaxpr, [True])
    return used_inputs[-1]
