"""Token log-probabilities of texts of any length."""

import itertools
import operator
from collections.abc import Sequence

import numpy as np

from rage.core.batch_ops import take_row_settings
from rage.decoding.sliding_window import sliding_log_probs
from rage.text.chat import ChatText, Messages
from rage.text.language_model import LanguageModel
from rage.text.prompt import as_list, broadcast_to_texts, render_prompt


def text_log_probs(
    lm: LanguageModel,
    texts: Sequence[str],
    prompts: Sequence[str | Messages] | None = None,
    window: int | None = None,
    *,
    as_written: bool = False,
) -> list[np.ndarray]:
    """Compute the log-probability of each token of each text, conditioned on its prompt, by teacher forcing.

    Many tools strip the space between a prompt and its continuation. So if no text starts with white space, and a
    prompt does not end with it, the pair is scored both with and without a space, and the likelier variant is kept.

    Args:
        lm: The model that scores the texts.
        texts: The continuations, without their prompts.
        prompts: One prompt or conversation for all texts, or one per text. By default, the start token alone.
        window: The length of the sliding window in tokens, as in `sliding_log_probs`.
        as_written: Whether to concatenate prompt and text without ever inserting a space.

    Returns:
        One array [num_text_tokens] per text.
    """
    texts = as_list(texts)
    rendered_prompts = [
        render_prompt(lm, prompt) for prompt in broadcast_to_texts(texts, "" if prompts is None else prompts, "prompts")
    ]
    # `starts_with_space` is a mask over the vocabulary. If it is all false, the language does not use spaces.
    may_be_stripped = (
        not as_written and lm.tokenizer.starts_with_space.any() and not any(text[:1].isspace() for text in texts)
    )
    pairs = list(zip(rendered_prompts, texts, strict=True))
    ambiguous_indices = [index for index, pair in enumerate(pairs) if may_be_stripped and _lacks_separator(*pair)]
    spaced_pairs = [(rendered_prompts[index], f" {texts[index]}") for index in ambiguous_indices]

    # The batch holds all pairs as written, followed by the variants with a space.
    encodings = [_encode_pair(lm, prompt, text) for prompt, text in pairs + spaced_pairs]
    sequences = [token_ids for token_ids, _ in encodings]
    text_starts = [text_start for _, text_start in encodings]
    prompt_lengths = [min(text_start, len(token_ids)) for token_ids, text_start in encodings]
    model = lm.model
    if pairs:  # Gather the model's per-row hyperparameters, so that a variant with a space gets those of its pair.
        model = take_row_settings(model, np.array([*range(len(pairs)), *ambiguous_indices]), len(pairs))
    log_probs = sliding_log_probs(model, sequences, window, start_token=lm.start_token, prompt_lengths=prompt_lengths)

    selected_rows = list(range(len(pairs)))
    for spaced_row, index in enumerate(ambiguous_indices, len(pairs)):
        selected_rows[index] = max(index, spaced_row, key=lambda row: log_probs[row].sum())
    # The first token of a sequence has no log-probability, so the entries are shifted by one.
    return [log_probs[row][max(text_starts[row] - 1, 0) :] for row in selected_rows]


def _lacks_separator(prompt: str, text: str) -> bool:
    """Return whether a non-empty completion `text` follows a plain `prompt` that ends in a non-space character.

    The tool that generated `text` may then have stripped its leading space. The caller has already checked that `text`
    does not start with white space. `ChatText`, the output of a chat template, needs no space.
    """
    return bool(prompt[-1:].strip() and text) and not isinstance(prompt, ChatText)


def _encode_pair(lm: LanguageModel, prompt: str, text: str) -> tuple[list[int], int]:
    """Return the token ids of `prompt + text`, and the index of the text's first token.

    A token that spans the boundary belongs to the text, and so does a trailing space of `prompt` that merges with the
    next token (token healing). If no prompt token remains, the BOS token is prepended. With an empty prompt and no BOS
    token, the text's first token serves as the context and is not scored.
    """
    start_ids = [] if lm.start_token is None else [lm.start_token]
    if not prompt:
        return start_ids + lm.tokenizer.encode(text, bare=True), 1  # `bare`: no special tokens.
    token_ids = lm.encode(prompt + text)
    prompt_ids = lm.encode(prompt[:-1] if text and lm.needs_healing(prompt) else prompt)
    common_prefix_length = sum(itertools.takewhile(bool, map(operator.eq, prompt_ids, token_ids)))
    if common_prefix_length:
        return token_ids, common_prefix_length
    if not start_ids:
        raise ValueError(
            f"the text {text[:40]!r} merges with all of its prompt {prompt[:40]!r}, and {lm.name} has no start token "
            "to condition on; expected a longer prompt"
        )
    return start_ids + token_ids, 1
