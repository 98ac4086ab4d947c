"""Option groups and argument parsing that several commands use."""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import rage
from rage.io.files import open_text, read_json
from rage.io.prompt_files import RawPrompt, read_prompt_file

ESCAPE_SEQUENCES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


@dataclass(frozen=True)
class DeviceOptions:
    """Precision and sharding. By default, the batch is sharded over all local devices."""

    dtype: Literal["float32", "bfloat16", "float16", "int8"] | None = None
    """The dtype of the weights. The default is bfloat16 on accelerators that support it, and float32 elsewhere."""
    model_shards: int = 1
    """The number of devices to shard the weights over (tensor parallelism)."""
    distributed: bool = False
    """Run on multiple hosts: a TPU pod, or a Slurm or MPI job."""

    def initialize_distributed(self) -> None:
        """Connect to the other hosts if `distributed` is set."""
        if self.distributed:
            import jax

            if not jax.distributed.is_initialized():  # A command may load several models.
                jax.distributed.initialize()

    def load_model(self, model_name: str) -> "rage.LanguageModel":
        """Load a model by short name, Hub id or directory, with this dtype and sharding."""
        self.initialize_distributed()
        return rage.load(model_name, self.dtype, self.model_shards)


@dataclass(frozen=True)
class ConstraintOptions:
    """Constraints that each completion must satisfy."""

    include: tuple[str, ...] = ()
    """Words or phrases that the completion must contain. Separate alternatives with |, as in dog|dogs."""
    exclude: tuple[str, ...] = ()
    """Words or phrases that the completion must not contain, matched case-insensitively."""
    regex: str | None = None
    """A Python regular expression that the entire completion must match."""
    one_of: tuple[str, ...] = ()
    """The completion must equal one of these strings."""
    schema: Path | None = None
    """A file with a JSON Schema that the completion must conform to."""
    grammar: Path | None = None
    """A file with a Lark grammar that the completion must conform to."""
    after: str = ""
    """A delimiter, such as <tool_call>: the completion is free up to it, and --schema or --grammar applies after."""

    def build_constraints(self) -> list[Any]:
        """Return one constraint on the generated text for each option that is set.

        `include` and `exclude` match words or phrases at word boundaries; "dog|dogs" in `include` requires either word.
        `regex`, `one_of` and the JSON Schema file `schema` must match the entire text.
        """
        constraints: list[Any] = []
        if self.include:
            constraints.append(rage.Including([tuple(alternatives.split("|")) for alternatives in self.include]))
        if self.exclude:
            constraints.append(rage.Excluding(self.exclude))
        if self.regex is not None:
            constraints.append(rage.Regex(self.regex))
        if self.one_of:
            constraints.append(rage.OneOf(self.one_of))
        if self.schema:
            # A list has one schema per prompt, or one for all. Wrapping makes a file with a JSON array an error.
            constraints.append(rage.Json([read_json(self.schema)], unescape_argument(self.after)))
        if self.grammar:
            with open_text(self.grammar) as lines:
                constraints.append(rage.Grammar("".join(lines), unescape_argument(self.after)))
        if self.after and not (self.schema or self.grammar):
            raise ValueError("--after requires --schema or --grammar")
        return constraints


def unescape_argument(argument: str) -> str:
    r"""Decode the escape sequences \n, \r, \t and \\, each of which a shell passes as two characters."""
    return re.sub(r"\\([nrt\\])", lambda match: ESCAPE_SEQUENCES[match[1]], argument)


def apply_chat_options(prompts: list[RawPrompt], chat: bool, system_message: str | None) -> list[RawPrompt]:
    """Convert `prompts` to conversations if `chat` or `system_message` is set. Otherwise return them unchanged.

    A string becomes a user message. `system_message` is prepended to each conversation that does not start with one.
    """
    if not chat and system_message is None:
        return prompts
    from rage.text.chat import as_messages

    conversations: list[Any] = []
    for messages in map(as_messages, prompts):
        if system_message is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system_message}, *messages]
        conversations.append(messages)
    return conversations


def parse_template_kwargs(json_text: str | None) -> dict[str, Any]:
    """Parse the value of --chat-template-kwargs, a JSON object. Return {} if `json_text` is None."""
    if json_text is None:
        return {}
    with contextlib.suppress(ValueError):
        template_kwargs = json.loads(json_text)
        if isinstance(template_kwargs, dict):
            return template_kwargs
    raise ValueError(
        f'--chat-template-kwargs is {json_text!r:.60}; expected a JSON object such as {{"enable_thinking": false}}'
    )


def validate_prompts(
    lm: "rage.LanguageModel",
    prompts_by_location: dict[str, RawPrompt],
    chat: bool,
    system_message: str | None,
    chat_template_kwargs: dict[str, Any] | None = None,
) -> None:
    """Encode each prompt for `lm` before generation starts, and prefix any `ValueError` with the prompt's location.

    `prompts_by_location` is the result of `read_prompts`. `chat` and `system_message` are as in `apply_chat_options`.
    """
    from rage.text.prompt import prepare_prompt

    prompts = apply_chat_options(list(prompts_by_location.values()), chat, system_message)
    for location, prompt in zip(prompts_by_location, prompts, strict=True):
        try:
            prepare_prompt(lm, prompt, chat_template_kwargs=chat_template_kwargs)
        except ValueError as error:
            raise ValueError(f"{location}: {error}") from None


def read_prompts(path: Path) -> dict[str, RawPrompt]:
    """Return the prompts in the file `path`, keyed by their location, such as "prompts.jsonl, line 3"."""
    prompts_by_location = dict(read_prompt_file(path))
    if not prompts_by_location:
        raise ValueError(f"{path} contains no prompts; expected at least 1")
    return prompts_by_location
