"""Chat templates, rendered in a Jinja sandbox with the variables, filters and functions that transformers provides."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox

Messages = Sequence[Mapping[str, Any]]

END_MARKER = "\ue000end-of-message\ue000"  # Private-use characters, which case filters leave unchanged.
REASONING_KEYS = "reasoning_content", "thinking", "reasoning"


class ChatText(str):
    """The output of a chat template. It includes its special tokens, so no BOS token or token healing applies."""

    messages: Messages | None = None  # The conversation, or None if text has been appended.
    template_variables: Mapping[str, Any] | None = None  # The variables with which `messages` were rendered.

    def __add__(self, reply_prefix: str) -> "ChatText":
        """Append the start of a reply. The result stays a `ChatText`, so tokenization adds no second BOS token."""
        return ChatText(str(self) + reply_prefix)


def as_messages(prompt: str | Messages) -> Messages:
    """Convert a string to a conversation of one user message. A conversation is returned unchanged."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def get_message_text(message: Mapping[str, Any]) -> str:
    """Return a message's `content`: the string itself, or the joined text of a list of content parts."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def surround_content(message: Mapping[str, Any], prefix: str = "", suffix: str = "") -> dict[str, Any]:
    """Return a copy of `message` whose text starts with `prefix` and ends with `suffix`."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return {**message, "content": prefix + content + suffix}
    parts = [dict(part) for part in content]
    parts[0]["text"] = prefix + parts[0]["text"]
    parts[-1]["text"] += suffix
    return {**message, "content": parts}


def render_chat_template(template: Any, messages: Messages, variables: Mapping[str, Any]) -> ChatText:
    """Render a conversation as transformers' `apply_chat_template` does.

    A final assistant message is continued, unless it calls a tool or `variables` set `add_generation_prompt` to True
    or `continue_final_message` to False. Otherwise the text ends with the header of a new assistant message.

    Args:
        template: Jinja source, or a list of `{"name", "template"}` entries as in tokenizer_config.json.
        messages: The conversation.
        variables: Template variables, such as `bos_token`, `tools` and `enable_thinking`.
    """
    source = _select_template(template, variables.get("tools"))
    context = {"tools": None, "documents": None, **variables}
    is_prefill = bool(messages) and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
    continues_by_default = is_prefill and not variables.get("add_generation_prompt")
    if context.pop("continue_final_message", continues_by_default):
        text = ChatText(_render_unterminated(source, messages, context | {"add_generation_prompt": False}))
    else:
        text = ChatText(_render_source(source, messages, {"add_generation_prompt": True} | context))
    text.messages = messages
    text.template_variables = variables
    return text


def _select_template(template: Any, tools: Any) -> str:
    """Return the Jinja source of `template`, which is a string or a list of `{"name", "template"}` entries.

    From a list, "tool_use" is selected if it exists and `tools` is not None, and otherwise "default".
    """
    if not all(isinstance(tool, Mapping) for tool in tools or ()):
        raise ValueError(f"tools is {tools!r:.60}; expected a list of dicts, each the JSON Schema of a function")
    if isinstance(template, list):
        sources = {entry["name"]: entry["template"] for entry in template}
        uses_tool_template = tools is not None and "tool_use" in sources
        template = sources.get("tool_use" if uses_tool_template else "default")
    if not isinstance(template, str):
        raise ValueError("this model has no chat template; pass a plain text prompt, or use an instruction model")
    return template


def _render_unterminated(source: str, messages: Messages, variables: dict[str, Any]) -> str:
    """Render the Jinja template `source` without the end-of-turn tokens, so that the final message can be continued.

    The output is cut at a marker that is appended to that message. A space after the marker detects a template that
    strips trailing whitespace, in which case the text is stripped too.
    """
    marked_message = surround_content(messages[-1], suffix=f"{END_MARKER} ")
    rendered = _render_source(source, [*messages[:-1], marked_message], variables)
    text, marker, remainder = rendered.rpartition(END_MARKER)
    if not marker:
        raise ValueError("cannot continue the final message: the model's chat template does not render its content")
    template_strips_content = not remainder.startswith(" ")
    return text.rstrip() if template_strips_content else text


def _render_source(source: str, messages: Messages, variables: dict[str, Any]) -> str:
    """Render the Jinja template `source` on `messages`. Any error in the template is raised as a `ValueError`."""
    try:
        return _compile_template(source).render(variables | {"messages": list(map(_alias_reasoning, messages))})
    except Exception as error:  # A template evaluates Python expressions, so it can raise any exception.
        raise ValueError(f"the model's chat template failed: {type(error).__name__}: {error}") from None


def _alias_reasoning(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Copy a message's chain of thought from any of `REASONING_KEYS` to the two keys that chat templates read."""
    reasoning = next((message[key] for key in REASONING_KEYS if message.get(key) is not None), None)
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


class _GenerationBlock(jinja2.ext.Extension):
    """Supports the {% generation %} tag, which marks assistant text for training masks and does not change output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        """Consume the tag, and return the statements up to {% endgeneration %} as a plain scope."""
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@functools.lru_cache(maxsize=8)
def _compile_template(source: str) -> jinja2.Template:
    """Compile a chat template in a sandbox that has the options, filters and functions that transformers provides."""

    def raise_template_error(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def format_current_time(time_format: str) -> str:
        return datetime.now().strftime(time_format)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's version escapes HTML.
    sandbox.globals |= {"raise_exception": raise_template_error, "strftime_now": format_current_time}
    return sandbox.from_string(source)
