"""The command `rage vector`, and the options that apply a steering vector."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

import rage
from rage.cli.options import DeviceOptions, apply_chat_options, parse_template_kwargs
from rage.cli.strategy_options import get_specified_options
from rage.io.pair_files import ExamplePair, read_pair_file


@dataclass(frozen=True)
class VectorOptions:
    """Steering by a stored vector."""

    vector: Path | None = None
    """A steering vector from `rage vector`, or a GGUF control vector."""
    strength: float | None = None
    """The multiplier of the vector; 1 by default. A negative value steers away."""
    layers: tuple[int | Literal["all"], ...] | None = None
    """The indices of the blocks to steer, or all. The default is the middle one of the vector's layers."""
    positions: Literal["reply", "prompt", "all"] | None = None
    """The tokens to steer. The default, reply, starts at the last prompt token."""
    ablate: bool = False
    """Remove the vector's direction from the residual stream instead of adding it."""

    def read_kwargs(self) -> dict[str, Any]:
        """Return the keyword arguments of `rage.apply_steering_vector`, or {} without --vector."""
        kwargs = get_specified_options(self, "vector")
        if self.vector is None:
            return {}
        if "all" in (self.layers or ()):
            kwargs["layers"] = "all"
        if kwargs.pop("ablate", False):
            kwargs["mode"] = "ablate"
        return kwargs | {"vector": rage.SteeringVector.load(self.vector)}


def run_vector(
    pairs: Path,
    /,
    *,
    out: Path,
    model: str = "gpt2",
    method: Literal["mean", "pca", "logistic"] = "mean",
    read: Literal["last", "reply"] = "last",
    layers: tuple[int, ...] | None = None,
    chat: bool = False,
    system: str | None = None,
    chat_template_kwargs: str | None = None,
    devices: Annotated[DeviceOptions, tyro.conf.arg(name="")] = DeviceOptions(),
) -> None:
    """Fit a steering vector to pairs of examples, for `rage generate --vector`.

    Args:
        pairs: A JSON, JSON Lines, CSV or TSV file with the fields "positive" and "negative" (or "chosen" and
            "rejected"), and optionally "prompt"; - is standard input.
        out: The new file: .safetensors, or .gguf for llama.cpp and repeng.
        model: A short name, a Hub id or a directory.
        method: The difference of means, or its projection on the first principal component or on a logistic probe.
        read: Read each example's last token, or the mean over its reply.
        layers: The indices of the blocks to read. The default is all.
        chat: Format each prompt, or each example that has none, as a user message.
        system: A system message for each conversation that has none. Implies --chat.
        chat_template_kwargs: Variables of the chat template, as a JSON object.
    """
    if out.exists():
        raise ValueError(f"{out} already exists; remove it, or pass another --out")
    template_kwargs = parse_template_kwargs(chat_template_kwargs)
    positive, negative, prompts = zip(
        *(_format_pair(pair, chat, system) for pair in read_pair_file(pairs)), strict=True
    )
    vector = rage.fit_steering_vector(
        devices.load_model(model),
        positive,
        negative,
        method,
        prompts=prompts,
        read=read,
        layers=layers,
        chat_template_kwargs=template_kwargs,
    )
    vector.save(out)
    print(f"Wrote {out}: {len(vector.directions)} layers, from {len(positive)} pairs", file=sys.stderr)


def _format_pair(pair: ExamplePair, chat: bool, system_message: str | None) -> ExamplePair:
    """Apply --chat and --system to the pair's prompt or, if it has none, to its examples."""
    if pair.prompt is None:
        positive, negative = apply_chat_options([pair.positive, pair.negative], chat, system_message)
        return ExamplePair(positive, negative, None)
    continues_conversation = not isinstance(pair.positive, str)
    (prompt,) = apply_chat_options([pair.prompt], chat or continues_conversation, system_message)
    return pair._replace(prompt=prompt)
