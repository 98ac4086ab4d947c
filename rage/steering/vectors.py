"""Activation addition and ablation, and the selection of the active stage of a goal that changes over time."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, Shaped

from rage.core.batch_ops import normalize_vectors
from rage.core.pytree import Node, Setting, is_concrete, per_row, setting


class Nudge(Node):
    """Activation addition: an intervention that adds `strength * vector` to the residual stream.

    Attributes:
        vector: The steering vector, [hidden_size] or [num_prompts, hidden_size]. With `starts`, the last axis is the
            concatenation of one vector per stage.
        strength: The multiplier, a scalar or [num_prompts].
        starts: The number of generated tokens at which each stage starts, [num_stages] or [num_prompts, num_stages].
            A stage lasts until the next larger start, and nothing is added before the smallest.
    """

    vector: Setting = setting(ndim=1)
    strength: Setting = setting(default=1.0)
    starts: Setting = setting(low=0, dtype=np.int32, ndim=1, default=None)

    def __post_init__(self) -> None:
        """Normalize `starts`, the generated-token counts at which each steering vector takes effect, to rank >= 1.

        `starts` is [num_stages] or [num_prompts, num_stages], with one stage per vector. None means that a single
        vector is added to the residual stream at every position.
        """
        super().__post_init__()
        if self.starts is None:
            return
        starts = self.starts.reshape(self.starts.shape or 1)
        # A single start of 0 is stored as None. The addition then ignores the generated-token counts, which
        # `rage.score` (teacher-forced scoring of whole texts) could only derive from the prompt lengths.
        is_constant = is_concrete(starts) and starts.shape[-1] == 1 and not starts.any()
        self.assign(starts=None if is_constant else starts)

    def __call__(self, residual: Array, counts: Int[Array, " batch"]) -> Array:
        """Return `residual` [batch, hidden_size] plus `strength` times the steering vector (activation addition).

        The vector can change during generation. `starts`, [num_stages] or [num_prompts, num_stages], has the
        generated-token count at which each vector (a stage) takes effect, and `vector` concatenates them. A row uses
        the latest start that is at most its generated-token count in `counts`, and nothing is added before the first. A
        `starts` of None is one start at 0.
        """
        vector = per_row(self.vector, residual, ndim=1)
        hidden_size = residual.shape[-1]
        num_stages = 1 if self.starts is None else self.starts.shape[-1]
        if vector.shape[-1] != num_stages * hidden_size:
            raise ValueError(
                f"Nudge.vector has {vector.shape[-1]} entries; expected {hidden_size} for each of {num_stages} starts"
            )
        if self.starts is not None:
            vector = select_stage(vector, self.starts, counts)
        return residual + per_row(self.strength, residual) * vector


class Ablation(Node):
    """Directional ablation: an intervention that subtracts `strength` times the residual's projection on `vector`.

    Attributes:
        vector: The direction, [hidden_size] or [num_prompts, hidden_size]. Its norm has no effect, unless it is 0.
        strength: The fraction of the projection to remove, a scalar or [num_prompts].
    """

    vector: Setting = setting(ndim=1)
    strength: Setting = setting(default=1.0)

    def __call__(self, residual: Array, counts: Int[Array, " batch"]) -> Array:
        """Return `residual` [batch, hidden_size] with its component along `vector` scaled by `1 - strength`."""
        unit_vector = normalize_vectors(per_row(self.vector, residual, ndim=1))
        projection = (residual * unit_vector).sum(-1, keepdims=True) * unit_vector
        return residual - per_row(self.strength, residual) * projection


def select_stage(
    stages: Shaped[Array, "batch num_stages*size"], starts: Setting, counts: Int[Array, " batch"], fill_value: int = 0
) -> Shaped[Array, "batch size"]:
    """Return each row's active slice of `stages`, a concatenation of equal-size values for stages of generation.

    `starts`, [num_stages] or [batch, num_stages], is the number of generated tokens at which each stage begins, and may
    be unsorted. `counts` is each row's number of generated tokens. The active stage has the largest start <= `counts`,
    and is the last among equal starts. A row with no active stage gets `fill_value`.
    """
    starts = per_row(starts, stages, ndim=1)
    has_started = starts <= counts[:, None]
    num_stages = starts.shape[1]
    if num_stages > 1:
        reversed_starts = jnp.where(has_started, starts, -1)[:, ::-1]
        indices = num_stages - 1 - reversed_starts.argmax(1)
        stages = stages.reshape(*starts.shape, -1)[jnp.arange(len(stages)), indices]
    return jnp.where(has_started.any(1, keepdims=True), stages, fill_value)
