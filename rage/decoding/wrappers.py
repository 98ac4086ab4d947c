"""Wrappers: call-level options that enclose a strategy or any of its components.

Only `resolve_strategy` interprets them. It removes them from the strategy, and applies the model override and the
model edits to the model.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from rage.core.pytree import Node, find_nodes, map_nodes
from rage.core.types import Edit, Editable, Model, Positions, Strategy
from rage.sampling.samplers import as_strategy


class Wrapper(Node):
    """Base class of a call-level option. It may enclose a strategy or an energy, at any depth."""

    strategy: Any

    unsupported_message: ClassVar[str]  # The error message of a function that does not accept this wrapper.


class Using(Wrapper):
    """Model override: run `strategy` on `model` instead of the model that the caller passes.

    Completions report log-probabilities under `model`. A strategy takes at most one override.

    Args:
        model: Any `Model`, such as an edited decoder or a `SoftPrompt`.
        strategy: Any strategy or sampler.
    """

    model: Model

    def __init__(self, model: Model, strategy: Any) -> None:
        """Store the decoding `strategy`, and the `model` that it runs on in place of the one passed to the call."""
        self.assign(model=model, strategy=strategy)


class ModelEditor(Node):
    """Base class of a strategy component that steers by changing the model. Any number of them compose."""

    def edit_model(self, model: Model) -> Model:
        """Return `model` with this component's steering, such as an activation addition. It runs before decoding."""
        raise NotImplementedError

    def remove_model_edit(self) -> Any:
        """Return this steering component without its change to the model, which `edit_model` has already applied.

        The result, such as the enclosed sampler, acts only on token selection, and replaces this node in the strategy.
        """
        raise NotImplementedError


class ResolvedStrategy(NamedTuple):
    """A strategy separated from its wrappers and its model edits.

    Attributes:
        model: The model to run: `base_model` with all edits applied.
        base_model: The caller's model or its override, under which log-probabilities are reported.
        strategy: The strategy without wrappers and model edits.
        wrappers: For each accepted wrapper class, its instance or None.
    """

    model: Model
    base_model: Model
    strategy: Strategy
    wrappers: dict[type[Wrapper], Any]


def resolve_strategy(model: Model, strategy: Any, accepted: Sequence[type[Wrapper]] = ()) -> ResolvedStrategy:
    """Separate `strategy` into the model to run, the token selection strategy, and the call-level options.

    A wrapper is a node that encloses a strategy to attach an option, such as speculative decoding. The wrapper `Using`
    replaces `model`. Each `ModelEditor`, a component that steers by changing the model, is then applied from the
    innermost to the outermost.

    Args:
        model: The caller's model.
        strategy: A strategy or sampler, with wrappers in any order.
        accepted: The wrapper classes, besides `Using`, that the caller implements. Any other raises `ValueError`.
    """
    strategy, override = extract_wrapper(strategy, Using)
    wrappers = {}
    for wrapper_class in accepted:
        strategy, wrappers[wrapper_class] = extract_wrapper(strategy, wrapper_class)
    base_model = override.model if override else model

    edited_model = base_model
    for editor in find_nodes(strategy, ModelEditor):
        edited_model = editor.edit_model(edited_model)
    strategy = map_nodes(lambda editor: editor.remove_model_edit(), strategy, ModelEditor)

    if unsupported := find_nodes(strategy, Wrapper):
        raise ValueError(unsupported[0].unsupported_message)
    return ResolvedStrategy(edited_model, base_model, as_strategy(strategy), wrappers)


def extract_wrapper[W: Wrapper](strategy: Any, wrapper_class: type[W]) -> tuple[Any, W | None]:
    """Return `strategy` without its instance of `wrapper_class`, and that instance or None.

    A wrapper is a node that encloses a strategy, at any depth of the pytree, to attach a call-level option such as
    speculative decoding. Raises `ValueError` if there are several instances.
    """
    instances = find_nodes(strategy, wrapper_class)
    if len(instances) > 1:
        raise ValueError(f"expected at most one {wrapper_class.__name__} in strategy, but it has {len(instances)}")
    return strip_wrappers(strategy, wrapper_class), instances[0] if instances else None


def strip_wrappers(strategy: Any, wrapper_class: type[Wrapper] = Wrapper) -> Any:
    """Return `strategy` with each instance of `wrapper_class` replaced by the strategy that it encloses.

    A wrapper is a pytree node that attaches a call-level option, such as speculative decoding, to a decoding strategy.
    """
    return map_nodes(lambda wrapper: wrapper.strategy, strategy, wrapper_class)


def add_residual_edit(model: Model, layer: int | Sequence[int], edit: Edit, positions: Positions = "all") -> Model:
    """Return `model` with an activation intervention on its decoder, which may be nested in other models.

    `edit` transforms the residual stream after each transformer block whose index is in `layer`. `positions` is "all",
    "prompt", or "reply" (the last prompt token and the generated tokens).
    """
    editable_class: Any = Editable  # mypy rejects a protocol where a class is expected.
    if not find_nodes(model, editable_class):
        raise ValueError(
            f"model is a {type(model).__name__}; expected a built-in Decoder, because the strategy edits the "
            "residual stream"
        )
    # `editing` returns a copy of a decoder with the intervention added.
    return map_nodes(lambda decoder: decoder.editing(layer, edit, positions), model, editable_class)
