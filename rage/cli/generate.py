"""The command `rage generate`."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import rich
import tyro

import rage
from rage.cli.options import (
    ConstraintOptions,
    DeviceOptions,
    apply_chat_options,
    parse_template_kwargs,
    read_prompts,
    unescape_argument,
    validate_prompts,
)
from rage.cli.strategy_options import (
    BeamOptions,
    FilterOptions,
    SteeringOptions,
    build_strategy,
    validate_candidate_count,
)
from rage.cli.vectors import VectorOptions
from rage.engine.completion import escape_control_characters
from rage.io.progress import track_progress


def run_generate(
    prompt: tyro.conf.Positional[tuple[str, ...]] = (),
    prompts: Path | None = None,
    model: str = "gpt2",
    max_new_tokens: int | None = None,
    seed: int = 0,
    samples: int = 1,
    stop: tuple[str, ...] = (),
    chat: bool = False,
    system: str | None = None,
    chat_template_kwargs: str | None = None,
    draft: str | None = None,
    json: bool = False,
    explain: bool = False,
    filters: Annotated[FilterOptions, tyro.conf.arg(name="")] = FilterOptions(),
    steering: Annotated[SteeringOptions, tyro.conf.arg(name="")] = SteeringOptions(),
    vectors: Annotated[VectorOptions, tyro.conf.arg(name="")] = VectorOptions(),
    beams: Annotated[BeamOptions, tyro.conf.arg(name="")] = BeamOptions(),
    constraints: Annotated[ConstraintOptions, tyro.conf.arg(name="")] = ConstraintOptions(),
    devices: Annotated[DeviceOptions, tyro.conf.arg(name="")] = DeviceOptions(),
) -> None:
    """Generate completions of prompts by sampling, beam search or steering.

    Args:
        prompt: The prompts to complete.
        prompts: A file of prompts: lines of text, JSON, JSON Lines, CSV or TSV; - is standard input.
        model: A short name, a Hub id or a directory.
        max_new_tokens: The maximum number of tokens to generate: 32 by default, or 1,024 with --schema or --grammar.
        seed: The random seed.
        samples: The number of completions per prompt.
        stop: Stop strings, which end a completion. \\n, \\r, \\t and \\\\ are escape sequences.
        chat: Format each prompt as a user message, with the model's chat template.
        system: A system message for each conversation that has none. Implies --chat.
        chat_template_kwargs: Variables of the chat template, as JSON, such as '{"enable_thinking": false}'.
        draft: Use speculative decoding, which gives the same text: "lookup" for n-gram drafts, or a draft model.
        json: Print JSON Lines, one completion per line.
        explain: Color each token by its rank and, when steering without beams, list the candidates' energies.
    """
    # A prompt's location, such as "prompts.jsonl, line 3", is for error messages.
    prompts_by_location = read_prompts(prompts) if prompts else {}
    all_prompts = apply_chat_options([*prompt, *prompts_by_location.values()], chat, system)
    if not all_prompts:
        raise ValueError('no prompt; expected a positional prompt or --prompts FILE ("" is the empty prompt)')
    steering_kwargs = steering.read_kwargs()
    vector_kwargs = vectors.read_kwargs()
    beam_kwargs = beams.get_kwargs()
    # Reject options such as --top-k 1, which leave steering or beam search only one token to select from.
    validate_candidate_count(filters, steering_kwargs, beam_kwargs)
    if draft and beam_kwargs:
        raise ValueError(f"--draft {draft} supports sampling and steering, but not --beams {beams.beams}")
    template_kwargs = parse_template_kwargs(chat_template_kwargs)

    lm = devices.load_model(model)
    if vector_kwargs:
        lm = rage.apply_steering_vector(lm, **vector_kwargs)
    validate_prompts(lm, prompts_by_location, chat, system, template_kwargs)
    strategy = build_strategy(lm, filters, steering_kwargs, beam_kwargs)
    if draft:
        draft_model = None if draft == "lookup" else devices.load_model(draft)
        strategy = rage.Speculative(strategy, draft_model)

    from rage.engine.api import generate_deltas
    from rage.engine.request import GenerationRequest

    request = GenerationRequest.create(
        lm,
        all_prompts,
        strategy,
        max_new_tokens,
        seed=seed,
        n=samples,
        stop=[unescape_argument(stop_string) for stop_string in stop],
        chat_template_kwargs=template_kwargs,
        constraints=constraints.build_constraints(),
    )
    is_terminal = sys.stdout.isatty()
    stream_tokens = is_terminal and not json and not explain
    # A candidate token's energy is its distance from the goal minus its weighted log-probability; lower is better.
    report_candidates = explain and bool(steering_kwargs) and not beam_kwargs
    deltas: Iterable[Any] = generate_deltas(request, stream_tokens, report_candidates)
    if prompts_by_location and not is_terminal:
        deltas = track_progress(deltas, "Generating", len(all_prompts) * samples)

    # A delta is a chunk of new text. Its `completion` is None unless it is the last chunk of its sequence.
    is_first_delta = True  # Whether the next delta starts a completion.
    for text, source_prompt, completion in deltas:
        if json:
            _print_json_record(completion, steering.goal)
        elif explain:
            rich.print(completion)
        else:
            echo_prompt = is_first_delta and not source_prompt.messages
            _print_text_delta(source_prompt.text + text if echo_prompt else text, completion)
        sys.stdout.flush()  # An interrupt must not lose a finished line.
        is_first_delta = completion is not None
        if completion is not None:
            _warn_if_incomplete(completion, lm, has_schema=bool(constraints.schema or constraints.grammar))


def _print_json_record(completion: "rage.Completion", goal: str | None) -> None:
    """Print `completion` as one line of JSON, with `goal`, the phrase steered toward, as an extra field if set."""
    record = completion.to_dict()
    if goal:
        record["goal"] = goal
    sys.stdout.write(json.dumps(record, ensure_ascii=False) + "\n")


def _print_text_delta(text: str, completion: "rage.Completion | None") -> None:
    """Print streamed `text`. `completion` is None until the last delta of a sequence, which ends the line.

    An unfilled beam, for which beam search produced no sequence, prints nothing.
    """
    if completion is None:
        sys.stdout.write(escape_control_characters(text))
    elif completion.finish_reason != "unfilled":
        sys.stdout.write(escape_control_characters(text) + "\n")


def _warn_if_incomplete(completion: "rage.Completion", lm: "rage.LanguageModel", has_schema: bool) -> None:
    """Print a warning if `completion` is an unfilled beam, is truncated JSON, or reached the context length of `lm`.

    A beam is unfilled if beam search found fewer sequences than requested. `has_schema` is whether the output is
    constrained to a JSON Schema or a grammar.
    """
    match completion.finish_reason:
        case "unfilled":
            print("rage: the filters left beam search fewer sequences than --samples", file=sys.stderr)
        case "length" if has_schema:
            print("rage: the text was truncated at the token limit; increase --max-new-tokens", file=sys.stderr)
        case "context_full":
            print(f"rage: stopped at the end of the context of {lm.model.context} tokens", file=sys.stderr)
