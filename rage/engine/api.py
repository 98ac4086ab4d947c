"""The text generation API: `complete` and `stream`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rage.core.pytree import validate_range
from rage.core.types import Finish, Generation, Shortlist
from rage.engine.completion import Candidate, Completion
from rage.engine.engine import RequestOutput, run_request
from rage.engine.request import GenerationRequest
from rage.engine.rescoring import DeferredScorer
from rage.io.progress import show_progress_if_slow
from rage.text.constraints import Constraints
from rage.text.detokenizer import Detokenizer, IncrementalDetokenizer
from rage.text.language_model import LanguageModel
from rage.text.prompt import AnyPrompt, Prompt, as_prompt_list
from rage.text.tokenizer import Tokenizer


def complete(
    lm: LanguageModel,
    prompts: AnyPrompt | Sequence[AnyPrompt],
    strategy: Any = None,
    *,
    max_new_tokens: int | Sequence[int] | None = None,
    seed: Any = 0,
    n: int = 1,
    stop: str | Sequence[str] | None = None,
    end_tokens: Sequence[int] | None = None,
    chat: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    constraints: Constraints = (),
    explain: bool = False,
    top_log_probs: int = 0,
) -> list[Completion]:
    """Generate `n` completions for each prompt.

    Prompts are batched within the free memory, and a waiting one starts when another finishes. A long call shows a
    progress bar in a terminal or a notebook.

    Args:
        lm: The model and its tokenizer, as returned by `rage.load`.
        prompts: A prompt, or a sequence of them. A prompt is a string, a list of chat messages or a list of token ids.
        strategy: The decoding strategy. Defaults to `Sample()`, ancestral sampling. Each of its hyperparameters is a
            scalar, or has one value per prompt or one per completion.
        max_new_tokens: The maximum number of generated tokens per completion: one integer, or one per prompt. The
            default is 32, or 1,024 under `Json` or `Grammar`.
        seed: An integer, from which each completion derives a separate random stream. With one seed per prompt or
            per completion, a completion does not depend on the index of its prompt in `prompts`.
        n: The number of completions per prompt: independent samples, or the `n` best beams of a beam search.
        stop: Stop strings. A completion ends at the first occurrence of any, which is removed from its text.
        end_tokens: The end-of-sequence token ids. Defaults to those of the model.
        chat: Whether to format each string prompt as a user message, with the model's chat template.
        chat_template_kwargs: Variables of the chat template, such as `tools` and `enable_thinking`.
        constraints: Constraints that each completion must satisfy, such as `Including`, `Regex` or `Json`.
        explain: Whether to record the candidate tokens of each step in `Completion.candidates`. It requires an
            energy search, a strategy that ranks tokens by a steering cost plus a weighted negative log-probability.
        top_log_probs: The number of most probable tokens to report at each step, in `Completion.top_log_probs`.

    Returns:
        `len(prompts) * n` completions in the order of `prompts`. Those of one prompt are contiguous.

    Raises:
        ValueError: If an argument is invalid, a single prompt does not fit in memory, or no valid token can continue
            a sequence. If generation has started, it has the attribute `completions`, as below.
        KeyboardInterrupt: With the attribute `completions`: the result so far, with None for each unfinished one.
    """
    top_k = int(validate_range("top_log_probs", top_log_probs, low=0, high=lm.model.vocab_size, dtype=np.int32))
    prompts = as_prompt_list(prompts)
    if not prompts:
        return []
    request = GenerationRequest.create(
        lm,
        prompts,
        strategy,
        max_new_tokens,
        seed=seed,
        n=n,
        stop=stop,
        end_tokens=end_tokens,
        chat=chat,
        chat_template_kwargs=chat_template_kwargs,
        constraints=constraints,
    )
    completions: list[Any] = [None] * (len(prompts) * request.num_samples)
    try:
        with show_progress_if_slow("Generating", len(completions)) as advance_progress:
            for finished, _ in _generate_outputs(request, explain=explain, top_k=top_k):
                for index, completion in finished.items():
                    completions[index] = completion
                advance_progress(len(finished))
    except (KeyboardInterrupt, ValueError) as error:
        error.completions = completions  # type: ignore[union-attr]
        if finished_count := len(completions) - completions.count(None):
            error.add_note(f"{finished_count} of {len(completions)} completions are in sys.last_exc.completions")
        raise
    return completions


def stream(
    lm: LanguageModel,
    prompt: AnyPrompt,
    strategy: Any = None,
    *,
    max_new_tokens: int | None = None,
    seed: int = 0,
    stop: str | Sequence[str] | None = None,
    end_tokens: Sequence[int] | None = None,
    chat: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    constraints: Constraints = (),
) -> Iterator[str]:
    """Stream the completion of one prompt as text deltas, while it is generated.

    Incomplete UTF-8 characters and possible prefixes of a stop string are buffered until they are resolved. A search,
    such as `Beam`, can replace earlier tokens until it finishes, so it yields its text in a single delta.

    Args:
        lm: The model and its tokenizer, as returned by `rage.load`.
        prompt: A string, a list of chat messages or a list of token ids.
        strategy: The decoding strategy. Defaults to `Sample()`, ancestral sampling.
        max_new_tokens: The maximum number of generated tokens, with the default of `complete`.
        seed: The random seed.
        stop: Stop strings. The completion ends at the first occurrence of any, which is not yielded.
        end_tokens: The end-of-sequence token ids. Defaults to those of the model.
        chat: Whether to format a string prompt as a user message, with the model's chat template.
        chat_template_kwargs: Variables of the chat template, such as `tools` and `enable_thinking`.
        constraints: Constraints that the completion must satisfy, such as `Including`, `Regex` or `Json`.

    Returns:
        An iterator over non-empty strings, whose concatenation is the text that `complete` returns for the same
        arguments. The arguments are validated before iteration starts.
    """
    request = GenerationRequest.create(
        lm,
        [prompt],
        strategy,
        max_new_tokens,
        seed=seed,
        stop=stop,
        end_tokens=end_tokens,
        chat=chat,
        chat_template_kwargs=chat_template_kwargs,
        constraints=constraints,
    )
    return (delta.text for delta in generate_deltas(request, streaming=True) if delta.text)


class TextDelta(NamedTuple):
    """New text of the earliest completion that has not been fully yielded.

    Attributes:
        text: The text since that completion's previous delta; it may be empty.
        prompt: The completion's prompt.
        completion: The finished completion in its last delta, and None in the earlier ones.
    """

    text: str
    prompt: Prompt
    completion: Completion | None


def generate_completions(request: GenerationRequest) -> Iterator[Completion]:
    """Yield the completions in order, each as soon as it and all earlier ones have finished."""
    return (delta.completion for delta in generate_deltas(request) if delta.completion)


def generate_deltas(request: GenerationRequest, streaming: bool = False, explain: bool = False) -> Iterator[TextDelta]:
    """Run `request`, and yield the text of its completions in order.

    After a keyboard interrupt, it yields the remaining finished completions before it raises.

    Args:
        request: The validated prompts and options.
        streaming: Whether to yield a delta after each step, instead of one for each completion.
        explain: Whether to record the candidate tokens of each step. It requires an energy search, a strategy that
            ranks tokens by a steering cost plus a weighted negative log-probability.
    """
    finished: dict[int, Completion] = {}  # By index, until all earlier completions have been yielded.
    next_index = 0
    detokenizer = None  # Of completion `next_index`, once it has started streaming.
    try:
        for newly_finished, running in _generate_outputs(request, streaming, explain):
            finished |= newly_finished
            while completion := finished.pop(next_index, None):
                streamed_length = detokenizer.character_count if detokenizer else 0
                yield TextDelta(
                    completion.text[streamed_length:], request.get_completion_prompt(next_index), completion
                )
                next_index += 1
                detokenizer = None
            if sequence := running.get(next_index):
                prompt = request.get_completion_prompt(next_index)
                detokenizer = detokenizer or IncrementalDetokenizer(_create_detokenizer(request, prompt))
                new_tokens = sequence.tokens[detokenizer.token_count : sequence.lengths].tolist()
                yield TextDelta(detokenizer.add_tokens(new_tokens), prompt, None)
    except KeyboardInterrupt:
        if not detokenizer:  # Otherwise they would continue the text of an unfinished completion.
            for index, completion in sorted(finished.items()):
                yield TextDelta(completion.text, request.get_completion_prompt(index), completion)
        raise


def _generate_outputs(
    request: GenerationRequest, streaming: bool = False, explain: bool = False, top_k: int = 0
) -> Iterator[tuple[dict[int, Completion], dict[int, Generation]]]:
    """Run `request`. At each host sync, yield the newly finished completions and the streamed sequences, by index."""
    if explain and not getattr(request.strategy, "reports_candidates", False):
        raise ValueError(
            f"explain is True, but {type(request.strategy).__name__} reports no candidates; expected an energy search"
        )
    scorer = DeferredScorer(request.base_model, len(request.prompts) * request.num_samples, top_k)
    for outputs in run_request(request, streaming, explain):
        finished, running = {}, {}
        for output in outputs:
            if output.generation.finish == Finish.RUNNING:
                running[output.completion_index] = output.generation
            else:
                finished[output.completion_index] = _build_completion(request, output, scorer)
        yield finished, running


def _create_detokenizer(request: GenerationRequest, prompt: Prompt) -> Detokenizer:
    """Return a detokenizer for the continuations of `prompt`, which truncates at the request's stop strings.

    If `prompt.strips_leading_space` is true, a leading space of the first generated token is omitted from the text.
    """
    return Detokenizer(request.lm.tokenizer, request.stop_strings, prompt.strips_leading_space)


def _build_completion(request: GenerationRequest, output: RequestOutput, scorer: DeferredScorer) -> Completion:
    """Detokenize the finished sequence in `output` into a `Completion`, or raise `ValueError` if it failed."""
    sequence = output.generation
    length = sequence.lengths
    prompt = request.get_completion_prompt(output.completion_index)
    finish = Finish(int(sequence.finish))
    if finish is Finish.FAILED:
        raise ValueError(f"cannot continue {prompt.text!r}: no token was allowed, or a logit or cost was NaN")

    tokens = sequence.tokens[:length].tolist()
    detokenizer = _create_detokenizer(request, prompt)
    # `pieces` are the text deltas of the tokens. An end-of-sequence token adds no text.
    pieces = (
        [*detokenizer.get_text_deltas(tokens[:-1]), ""] if finish is Finish.EOS else detokenizer.get_text_deltas(tokens)
    )
    scores: dict[str, Any] = {
        "log_probs": sequence.log_probs[:length].tolist(),
        "ranks": sequence.ranks[:length].tolist(),
    }
    # Under steering, decoding has recorded the scores of the edited model.
    deferred_names = [*scores] if request.base_model is not request.model else []
    if scorer.top_k:
        deferred_names.append("top_log_probs")
    scores |= scorer.submit(output.completion_index, prompt.tokens, tokens, deferred_names)
    candidates = [_build_candidates(request.lm.tokenizer, shortlist) for shortlist in output.step_infos[:length]]
    return Completion(
        prompt=prompt.text,
        text="".join(pieces),
        tokens=tokens,
        sampler_log_probs=sequence.sampler_log_probs[:length].tolist(),
        finish_reason=finish.name.lower(),
        pieces=pieces,
        labels=detokenizer.get_display_tokens(tokens),
        candidates=candidates or None,
        messages=prompt.messages,
        **scores,
    )


def _build_candidates(tokenizer: Tokenizer, shortlist: Shortlist) -> list[Candidate]:
    """Convert one row's top-k tokens at one step, `shortlist`, to `Candidate` records, lowest energy first.

    Decoding minimizes the energy `cost + fluency`, where `cost` is the token's steering penalty and `fluency` its
    weighted negative log-probability. Forbidden tokens, whose energy is infinite, are omitted. `tokenizer.label`
    returns a token's display string.
    """
    tokens, energies, fluency_terms = (array.tolist() for array in shortlist)
    return [
        Candidate(token, tokenizer.label(token), cost=energy - fluency, fluency=fluency)
        for energy, token, fluency in sorted(zip(energies, tokens, fluency_terms, strict=True))
        if np.isfinite(energy)
    ]
