"""Prompt preparation: validation, topic prompts, chat templates and tokenization."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rage.core.checks import validate_token_ids
from rage.io.prompt_files import is_conversation
from rage.text.chat import ChatText, Messages, as_messages, get_message_text, surround_content
from rage.text.language_model import LanguageModel

type AnyPrompt = str | Messages | Sequence[int]


class Prompt(NamedTuple):
    """A tokenized prompt.

    Attributes:
        text: The caller's text, without a topic line. For a conversation, the text of its last message.
        messages: The conversation to which the chat template was applied, or None for a plain text.
        tokens: The token ids to prefill.
        is_healed: Whether a trailing space is omitted from `tokens`, so that the first new token must start with one.
        strips_leading_space: Whether a leading space of the first new token is omitted from the output text.
    """

    text: str
    messages: Messages | None
    tokens: list[int]
    is_healed: bool
    strips_leading_space: bool


def prepare_prompt(
    lm: LanguageModel,
    prompt: Any,
    chat: bool = False,
    hint: str = "",
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Prompt:
    """Validate, render and tokenize one prompt.

    `prompt` is a text, a conversation or token ids. With `chat`, a text is a user message. `hint`, a "Topic: ..." line,
    is prepended to the text or to the last user message.
    """
    if _is_token_ids(prompt):
        if chat or hint:
            raise ValueError("a prompt of token ids takes neither chat=True nor a topic prompt; pass a string")
        token_ids = validate_token_ids(prompt, lm.model.vocab_size).tolist()
        lm.validate_prompt_length(token_ids)
        text = lm.tokenizer.decode([token for token in token_ids if token < lm.tokenizer.vocab_size])
        return Prompt(text, None, token_ids, is_healed=False, strips_leading_space=False)
    _validate_prompt(prompt)
    # A `ChatText` is already rendered by the chat template, so the hint requires rendering its messages again.
    if hint and isinstance(prompt, ChatText):
        if not prompt.messages:  # `chat_text + "start of a reply"` drops the messages, which no longer match the text.
            raise ValueError("cannot add a topic prompt to a chat text with an appended reply; pass the messages")
        prepared = prepare_prompt(lm, prompt.messages, hint=hint, chat_template_kwargs=prompt.template_variables)
        # The caller passed a text, so the result reports that text and no conversation.
        return prepared._replace(text=prompt, messages=None)

    if isinstance(prompt, str) and not chat:
        messages = None
        text = prompt
        rendered_text = hint + prompt if hint else prompt  # Concatenation would turn a `ChatText` into a `str`.
    else:
        messages = as_messages(prompt)
        text = get_message_text(messages[-1])
        rendered_text = lm.tokenizer.chat(_insert_hint(messages, hint), **(chat_template_kwargs or {}))
    # Token healing removes a trailing space, which the first new token then supplies. After an empty prompt, a
    # SentencePiece model generates a prefix space. Neither space belongs in the output text.
    is_healed = lm.needs_healing(rendered_text)
    generates_prefix_space = not rendered_text and lm.tokenizer.adds_prefix_space
    return Prompt(text, messages, lm.encode_prompt(rendered_text), is_healed, is_healed or generates_prefix_space)


def _insert_hint(messages: Messages, hint: str) -> Messages:
    """Prepend the topic line `hint` to the last user message, or to the first message if none has the user role."""
    if not hint:
        return messages
    index = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    return [*messages[:index], surround_content(messages[index], prefix=hint), *messages[index + 1 :]]


def render_prompt(
    lm: LanguageModel, prompt: str | Messages, chat_template_kwargs: Mapping[str, Any] | None = None
) -> str:
    """Return a text `prompt` unchanged, or a conversation rendered by the chat template."""
    _validate_prompt(prompt)
    return prompt if isinstance(prompt, str) else lm.tokenizer.chat(prompt, **(chat_template_kwargs or {}))


def _validate_prompt(prompt: Any) -> None:
    if not isinstance(prompt, str) and not is_conversation(prompt):
        raise ValueError(f'a prompt is a string, or a list of messages with "role" and "content"; got {prompt!r:.60}')


def _is_token_ids(value: Any) -> bool:
    """Return whether `value` is a non-empty list, tuple or 1-D array of integers."""
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, int | np.integer) for item in value)
    return getattr(value, "ndim", 0) == 1 and value.size > 0 and np.asarray(value).dtype.kind in "iu"


def as_prompt_list(prompts: Any) -> list[Any]:
    """Wrap a single prompt in a list, or convert a sequence of prompts to a list."""
    return [prompts] if _is_token_ids(prompts) else as_list(prompts)


def as_list(texts: str | Sequence[Any]) -> list[Any]:
    """Wrap a single text or conversation in a list, or convert a sequence of them to a list."""
    return [texts] if isinstance(texts, str) or is_conversation(texts) else list(texts)


def broadcast_to_texts(texts: Sequence[str], argument: Any, name: str) -> list[Any]:
    """Return one value of `argument` per text.

    Args:
        texts: The texts.
        argument: None, a string or a conversation, which is repeated; or a sequence with one value per text.
        name: The plural name of `argument`, for the error message.
    """
    is_scalar = argument is None or isinstance(argument, str) or is_conversation(argument)
    values = [argument] * len(texts) if is_scalar else list(argument)
    if len(values) != len(texts):
        raise ValueError(f"got {len(values)} {name} for {len(texts)} texts; expected a single value or one per text")
    return values
