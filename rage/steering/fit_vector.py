"""Fitting of a `SteeringVector` to contrasting examples."""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from rage.backend.buckets import bucket_length_coarsely, round_up_to_power_of_two
from rage.core.pytree import get_row_settings
from rage.io.progress import track_progress
from rage.io.prompt_files import is_conversation
from rage.models.decoder import Decoder
from rage.steering.activations import DEFAULT_BATCH_SIZE, extract_activations
from rage.steering.directions import AXIS_ESTIMATORS, fit_direction
from rage.steering.steering_vector import SteeringVector, validate_layers
from rage.steering.vector_files import UNKNOWN_MODEL_TYPE
from rage.text.chat import Messages, as_messages
from rage.text.language_model import LanguageModel
from rage.text.prompt import as_list, broadcast_to_texts, render_prompt

type Texts = str | Sequence[str | Messages]

MAX_BATCH_TOKENS = 8192  # Bounds the memory of a batch, which holds each token's output of every requested block.
MIN_BATCHES_FOR_PROGRESS = 8


class Example(NamedTuple):
    """A tokenized example, whose last `reply_length` tokens are its reply."""

    token_ids: list[int]
    reply_length: int


def fit_steering_vector(
    lm: LanguageModel,
    positive: Texts,
    negative: Texts,
    method: Literal["mean", "pca", "logistic"] = "mean",
    *,
    prompts: Texts | None = None,
    read: Literal["last", "reply"] = "last",
    layers: int | Iterable[int] | None = None,
    chat: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> SteeringVector:
    """Fit a steering vector that points from negative to positive examples, for all layers in one pass.

    Args:
        lm: The model whose residual stream is read.
        positive: Strings or conversations that show the behavior. A final assistant message gets no end-of-turn token.
        negative: Strings or conversations that do not.
        method: "mean" is the difference of the class means, as in contrastive activation addition. "pca" projects that
            difference on the first principal component of the pairs (`positive[i]`, `negative[i]`), and "logistic" on
            the weights of a logistic regression.
        prompts: A string or conversation, or one for each pair, that precedes the positive and the negative example.
        read: "last" reads each example's last token. "reply" averages over its reply: the final assistant message, the
            text after its prompt, or else all tokens but the first.
        layers: The indices of the blocks whose outputs are read. The default is all blocks.
        chat: Whether to format each string prompt, or each string example that has no prompt, as a user message.
        chat_template_kwargs: Variables of the chat template, for conversations.

    Returns:
        A vector with a direction for each of `layers`.
    """
    if method != "mean" and method not in AXIS_ESTIMATORS:
        raise ValueError(f"method is {method!r}; expected 'mean', 'pca' or 'logistic'")
    if read not in ("last", "reply"):
        raise ValueError(f"read is {read!r}; expected 'last' or 'reply'")
    if get_row_settings(lm.decoder):
        raise ValueError("lm is steered with a vector or strength for each row; expected at most one for all rows")
    layers = sorted(set(validate_layers(range(lm.decoder.config.num_layers) if layers is None else layers)))
    positive_examples, negative_examples = (
        _tokenize_examples(lm, name, texts, prompts, read == "reply", chat, chat_template_kwargs)
        for name, texts in (("positive", positive), ("negative", negative))
    )
    if sorted(positive_examples) == sorted(negative_examples):
        raise ValueError("positive and negative have the same examples; expected texts that differ")
    if method == "pca" and len(positive_examples) != len(negative_examples):
        raise ValueError(
            f"positive has {len(positive_examples)} examples and negative has {len(negative_examples)}; "
            "method='pca' expects pairs"
        )

    residuals = _extract_residuals(lm.decoder, positive_examples + negative_examples, layers, read == "reply")
    if not np.isfinite(residuals).all():
        raise ValueError(f"the activations of {lm.name} in {lm.dtype} are not finite; load it with a wider dtype")
    positive_residuals, negative_residuals = np.split(residuals, [len(positive_examples)])
    directions = {
        layer: fit_direction(positive_residuals[:, index], negative_residuals[:, index], method)
        for index, layer in enumerate(layers)
    }
    return SteeringVector(directions, lm.hf_configs.get("config.json", {}).get("model_type", UNKNOWN_MODEL_TYPE))


def _tokenize_examples(
    lm: LanguageModel,
    name: str,
    texts: Any,
    prompts: Texts | None,
    needs_reply: bool,
    chat: bool,
    chat_template_kwargs: Mapping[str, Any] | None,
) -> list[Example]:
    """Tokenize each of `texts` after its prompt. An error names the example as an element of the argument `name`."""
    is_collection = isinstance(texts, Iterable) and not isinstance(texts, Mapping)
    if not is_collection or not (text_list := as_list(texts)):
        raise ValueError(f"{name} is {texts!r:.60}; expected a non-empty list of strings or conversations")
    examples = []
    for index, (text, prompt) in enumerate(
        zip(text_list, broadcast_to_texts(text_list, prompts, "prompts"), strict=True)
    ):
        if chat and text:
            text, prompt = (text, as_messages(prompt)) if prompt else (as_messages(text), prompt)
        try:
            example = _tokenize_example(lm, text, "" if prompt is None else prompt, chat_template_kwargs)
            if needs_reply and not example.reply_length:
                raise ValueError("read='reply' expects a final assistant message or a text after a prompt")
        except ValueError as error:
            raise ValueError(f"{name}[{index}]: {error}") from None
        examples.append(example)
    return examples


def _tokenize_example(
    lm: LanguageModel, text: Any, prompt: Any, chat_template_kwargs: Mapping[str, Any] | None
) -> Example:
    """Tokenize the string or conversation `text` after `prompt`. A token that spans both belongs to the reply."""
    if isinstance(text, str):
        if not text:
            raise ValueError("the example is empty; expected at least 1 character")
        prefix = render_prompt(lm, prompt, chat_template_kwargs)
        full_text = prefix + text if prefix else text  # Keeps the type of a text that a chat template has rendered.
    elif is_conversation(text) and (prompt == "" or is_conversation(prompt)):
        messages = [*prompt, *text]
        full_text = render_prompt(lm, messages, chat_template_kwargs)
        has_reply = len(messages) > 1 and messages[-1]["role"] == "assistant"
        prefix = render_prompt(lm, messages[:-1], chat_template_kwargs) if has_reply else full_text
    else:
        raise ValueError(f"got {text!r:.60}; expected a string, or a conversation whose prompt, if any, is one too")

    token_ids = lm.encode(full_text)
    if len(token_ids) > lm.model.context:
        raise ValueError(f"the example has {len(token_ids)} tokens; expected at most the context of {lm.model.context}")
    if max(token_ids) >= lm.model.vocab_size:
        raise ValueError(f"{lm.name} has no embedding for {lm.tokenizer.label(max(token_ids))}")
    # The first position is an attention sink, whose activations are far larger than all others, so it is never read.
    if len(token_ids) == 1:
        if lm.start_token is None:
            raise ValueError(f"the example has 1 token, and {lm.name} has no start token; expected at least 2 tokens")
        return Example([lm.start_token, *token_ids], reply_length=1)
    prefix_ids = lm.encode(prefix) if prefix else []
    prefix_length = sum(itertools.takewhile(bool, map(operator.eq, prefix_ids, token_ids)))
    return Example(token_ids, len(token_ids) - max(prefix_length, 1))


def _extract_residuals(decoder: Decoder, examples: list[Example], layers: list[int], reads_reply: bool) -> np.ndarray:
    """Return each example's residual at its last token or averaged over its reply, [num_examples, num_layers, size]."""
    max_length = bucket_length_coarsely(max(len(example.token_ids) for example in examples))
    max_batch_size = round_up_to_power_of_two(MAX_BATCH_TOKENS // max_length + 1, minimum=2) // 2  # Rounded down.
    batch_size = min(max_batch_size, DEFAULT_BATCH_SIZE, round_up_to_power_of_two(len(examples)))
    # Sorting groups equal prefixes, which a batch computes once.
    batches: Any = list(itertools.batched(sorted(range(len(examples)), key=examples.__getitem__), batch_size))
    if len(batches) >= MIN_BATCHES_FOR_PROGRESS:
        batches = track_progress(batches, "Reading activations")

    residuals = np.empty((len(examples), len(layers), decoder.config.hidden_size), np.float32)
    for indices in batches:
        token_lists, reply_lengths = zip(*(examples[index] for index in indices), strict=True)
        activations = extract_activations(
            decoder, token_lists, layers, reply_lengths if reads_reply else None, batch_size=batch_size
        )
        residuals[list(indices)] = activations.residuals
    return residuals
