"""`SteeringVector`, a residual-stream direction for each layer, and its application to a model."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from rage.core.pytree import MAX_SETTING, Node, Setting, is_concrete, static, validate_range
from rage.core.types import Edit, Positions
from rage.decoding.wrappers import add_residual_edit
from rage.steering.vector_files import UNKNOWN_MODEL_TYPE, read_vector_file, write_vector_file
from rage.steering.vectors import Ablation, Nudge
from rage.text.language_model import LanguageModel

type Layers = int | Iterable[int] | Literal["all"] | None

EDITS_BY_MODE: dict[str, Callable[[Setting, Setting], Edit]] = {"add": Nudge, "ablate": Ablation}


class SteeringVector(Node):
    """A steering (control) vector: a direction in the residual stream for each of some layers. It is a pytree.

    Attributes:
        directions: A float32 array [hidden_size] for the output of each block, by the block's index from 0.
        model_type: The `model_type` of the model that it was fitted on. It is informative, and is not checked.
    """

    directions: dict[int, Any]
    model_type: str = static(default=UNKNOWN_MODEL_TYPE)

    def __post_init__(self) -> None:
        """Convert the directions to float32, and check that they are finite vectors of one size."""
        if not isinstance(self.directions, Mapping) or not self.directions:
            raise ValueError(f"directions is {self.directions!r:.60}; expected a non-empty dict of vectors by layer")
        layers = validate_layers(list(self.directions))
        directions = {
            layer: validate_range(f"directions[{layer}]", direction, low=-MAX_SETTING)
            for layer, direction in zip(layers, self.directions.values(), strict=True)
        }
        shapes = sorted({direction.shape for direction in directions.values()})
        if len(shapes) > 1 or len(shapes[0]) != 1:
            raise ValueError(f"directions has the shapes {shapes}; expected [hidden_size] for every layer")
        self.assign(directions=dict(sorted(directions.items())))

    def __repr__(self) -> str:
        return f"SteeringVector(layers={list(self.directions)}, hidden_size={self.hidden_size})"

    @property
    def hidden_size(self) -> int:
        """The size of each direction."""
        return len(next(iter(self.directions.values())))

    def save(self, path: str | Path) -> None:
        """Write the vector to a file, atomically.

        Args:
            path: A name that ends in ".gguf" gets a control vector for llama.cpp and repeng, and any other safetensors.
        """
        directions = {layer: np.ascontiguousarray(direction) for layer, direction in self.directions.items()}
        write_vector_file(Path(path), directions, self.model_type)

    @classmethod
    def load(cls, path: str | Path) -> "SteeringVector":
        """Read a vector from a file.

        Args:
            path: A file from `save`, or a GGUF control vector from llama.cpp or repeng.

        Returns:
            The vector.
        """
        try:
            return cls(*read_vector_file(Path(path)))
        except ValueError as error:
            raise ValueError(f"cannot read the steering vector {path}: {error}") from None


def apply_steering_vector(
    lm: LanguageModel,
    vector: SteeringVector | Sequence[SteeringVector],
    strength: Setting = 1.0,
    layers: Layers = None,
    positions: Positions = "reply",
    mode: Literal["add", "ablate"] = "add",
) -> LanguageModel:
    """Return a model whose residual stream is steered by a vector, as by a forward hook. `lm` is unchanged.

    Args:
        lm: The model to steer. If it is already steered, this edit follows its others.
        vector: A steering vector, or a list with one for each prompt or completion.
        strength: A scalar, or one value for each prompt or completion. A new value or vector does not recompile.
        layers: The index of the block whose output is edited, several indices, or "all" of the vector's layers. The
            default is the middle one of the vector's layers.
        positions: "reply", "prompt" or "all". The last prompt token, which predicts the first generated token, belongs
            to both the prompt and the reply.
        mode: "add" adds `strength` times the direction. "ablate" subtracts `strength` times the residual's projection
            on the direction, so that a strength of 1 removes that component.

    Returns:
        A `LanguageModel` that shares the weights of `lm`. Its log-probabilities are those of the steered model.
    """
    if mode not in EDITS_BY_MODE:
        raise ValueError(f"mode is {mode!r}; expected 'add' or 'ablate'")
    strength = validate_range("strength", strength, low=-MAX_SETTING)
    if strength.ndim > 1 or not strength.size:
        raise ValueError(f"strength has shape {strength.shape}; expected a scalar or one value for each prompt")
    vectors = [vector] if isinstance(vector, SteeringVector) else vector
    if not (isinstance(vectors, Sequence) and vectors and all(isinstance(item, SteeringVector) for item in vectors)):
        raise ValueError(f"vector is {vector!r:.60}; expected a rage.SteeringVector or a non-empty list of them")
    config = lm.decoder.config
    selected_layers = layers if layers is None or isinstance(layers, str) else validate_layers(layers)
    row_directions = [_select_directions(row_vector, selected_layers, config.hidden_size) for row_vector in vectors]

    model = lm.model
    stack: Any = np.stack if is_concrete(row_directions) else jnp.stack
    zeros = np.zeros(config.hidden_size, np.float32)  # Leaves a row unchanged at a layer that only other rows edit.
    for layer in sorted(set().union(*row_directions)):
        stacked = stack([directions.get(layer, zeros) for directions in row_directions])
        edit = EDITS_BY_MODE[mode](stacked[0] if len(stacked) == 1 else stacked, strength)
        model = add_residual_edit(model, layer, edit, positions)
    return dataclasses.replace(lm, model=model, source=None)  # `source` would load the unsteered model.


def validate_layers(layers: int | Iterable[int]) -> list[int]:
    """Return `layers`, one block index or several, as a non-empty list."""
    values = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else layers
    indices = np.ravel(validate_range("layers", values, low=0, dtype=np.int32)).tolist()
    if not indices:
        raise ValueError("layers is empty; expected at least one block index")
    return indices


def _select_directions(vector: SteeringVector, layers: list[int] | str | None, hidden_size: int) -> dict[int, Any]:
    """Return the directions of `vector` for `layers`, which may also be "all", or None for its middle layer."""
    if vector.hidden_size != hidden_size:
        raise ValueError(f"the steering vector has size {vector.hidden_size}; expected the model's {hidden_size}")
    available_layers = list(vector.directions)
    if layers is None:
        layers = [available_layers[len(available_layers) // 2]]
    if layers == "all":
        layers = available_layers
    if isinstance(layers, str) or not set(layers) <= set(available_layers):
        raise ValueError(f"layers is {layers!r}; expected 'all' or some of the vector's layers, {available_layers}")
    return {layer: vector.directions[layer] for layer in layers}
