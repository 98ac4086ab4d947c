"""Recognition of the built-in `Decoder` by modules that must not import it, because that loads Flax."""

from typing import Any

from rage.core.pytree import Node, find_nodes


class DecoderBase(Node):
    """The base class of `Decoder`, and of no other class."""


def find_decoders(tree: Any) -> list[Any]:
    """Return the instances of `Decoder` and of its subclasses in the pytree `tree`."""
    return find_nodes(tree, DecoderBase)


def is_builtin_decoder(model: Any) -> bool:
    """Return whether `model` is exactly a `Decoder`. A fast path could bypass the overridden methods of a subclass."""
    return type(model).__base__ is DecoderBase
