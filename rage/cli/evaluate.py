"""The commands `rage sweep`, `rage score` and `rage check`."""

import json
import sys
import zlib
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

import rage
from rage.cli.methods import parse_methods, parse_metrics
from rage.cli.options import (
    ConstraintOptions,
    DeviceOptions,
    apply_chat_options,
    parse_template_kwargs,
    read_prompts,
    validate_prompts,
)
from rage.core.defaults import DEFAULT_PROMPTS, DEFAULT_RULE, Rule
from rage.engine.completion import escape_control_characters
from rage.io.files import read_records

# A steered setting counts as fluent if its perplexity is at most this multiple of the unsteered perplexity.
MAX_PERPLEXITY_RATIO = 2


def run_sweep(
    model: str = "gpt2",
    method: tuple[str, ...] = (),
    metric: tuple[str, ...] = (),
    goal: tuple[str, ...] | None = None,
    gamma: tuple[float, ...] | None = None,
    search: tuple[str, ...] | None = None,
    temperature: tuple[float, ...] | None = None,
    rule: Rule | None = None,
    hint: bool = False,
    prompts: Path | None = None,
    chat: bool = False,
    system: str | None = None,
    chat_template_kwargs: str | None = None,
    seed: tuple[int, ...] = (0,),
    max_new_tokens: int | None = None,
    judge: str | None = None,
    fluency: str | None = None,
    out: Path | None = None,
    figure: Literal["png", "pdf", "svg"] = "png",
    x: str | None = None,
    y: str | None = None,
    constraints: Annotated[ConstraintOptions, tyro.conf.arg(name="")] = ConstraintOptions(),
    devices: Annotated[DeviceOptions, tyro.conf.arg(name="")] = DeviceOptions(),
) -> None:
    """Compare methods, or a grid of steering hyperparameters, in a table and a plot. Run it again to resume.

    Args:
        model: A short name, a Hub id or a directory.
        method: Methods such as greedy, top-p:0.8,0.95 or guidance:2, or a Python file that defines methods(lm).
        metric: A classifier's Hub id or directory, with :LABEL to select a label other than its last, or a Python file
            that defines metrics.
        goal: Phrases to steer toward. Without --method, the default is three built-in goals.
        gamma: Without --method: weights of the log-probability. A lower value steers more strongly.
        search: Without --method: candidate filters, each top-k:K, nucleus:MASS or all.
        temperature: Without --method: temperatures, applied to the model's distribution before steering.
        rule: Without --method: the steering rule.
        hint: Without --method: also prepend the goal to each prompt, as a topic line.
        prompts: A file of prompts: lines of text, JSON, JSON Lines, CSV or TSV; - is standard input.
        chat: Format each prompt as a user message, with the model's chat template.
        system: A system message for each conversation that has none. Implies --chat.
        chat_template_kwargs: Variables of the chat template, as a JSON object.
        seed: The random seeds.
        max_new_tokens: The maximum number of tokens per text: 32 by default, or 1,024 with --schema or --grammar.
        judge: The similarity scorer for affinity: minilm, states, or an ONNX sentence encoder's Hub id or directory.
        fluency: The reference model for perplexity. The default is --model.
        out: The output directory. The default is runs/sweep-CHECKSUM, with a checksum of these options.
        figure: The file format of the plot.
        x: The column on the plot's x-axis. The default is perplexity.
        y: The column on the plot's y-axis. The default is affinity or, without goals, the first metric.
    """
    from rage.evaluation.reports import validate_plot_columns
    from rage.evaluation.summary import METHOD_COLUMNS, STEER_COLUMNS
    from rage.text.constraints import resolve_max_new_tokens

    template_kwargs = parse_template_kwargs(chat_template_kwargs)
    prompts_by_location = read_prompts(prompts) if prompts else {}
    lm = devices.load_model(model)
    metrics = parse_metrics(metric)
    validate_prompts(lm, prompts_by_location, chat, system, template_kwargs)
    setting_columns = METHOD_COLUMNS if method else STEER_COLUMNS
    has_goals = bool(goal) or not method
    validate_plot_columns([x, y], list(metrics), setting_columns, has_goals)

    constraint_list = constraints.build_constraints()
    # The name of the default output directory is a checksum of `checksum_inputs`. Any change to its items, to the keys
    # of `sweep_kwargs` or to their order prevents an unfinished sweep from resuming.
    sweep_kwargs: dict[str, Any] = {
        "goals": goal,
        "gammas": gamma,
        "searches": search,
        "temperatures": temperature,
        "prompts": apply_chat_options([*prompts_by_location.values()] or [*DEFAULT_PROMPTS], chat, system),
        "seeds": seed,
        "max_new_tokens": resolve_max_new_tokens(max_new_tokens, constraint_list),
        "rule": rule,
        "hint": hint,
        "judge": judge,
        "constraints": constraint_list,
    }
    if template_kwargs:
        sweep_kwargs["chat_template_kwargs"] = template_kwargs
    checksum_inputs = (model, lm.revision, fluency, devices.dtype, method, metric, sweep_kwargs, DEFAULT_RULE)
    output_directory = out or Path("runs", f"sweep-{zlib.crc32(ascii(checksum_inputs).encode()):08x}")

    methods = parse_methods(lm, method) or None
    reference_lm = rage.load(fluency) if fluency else None
    sweep = rage.sweep(lm, **sweep_kwargs, methods=methods, metrics=metrics, fluency=reference_lm, out=output_directory)
    if (figure, x, y) != ("png", None, None):  # `rage.sweep` has saved these files with the default options.
        for file_name in (f"frontier.{figure}", "texts.html"):
            sweep.save(output_directory / file_name, x=x, y=y)
    file_names = sorted(path.name for path in output_directory.iterdir())
    print(f"{output_directory} has {', '.join(file_names)}", file=sys.stderr)
    print(escape_control_characters(f"{sweep}\n\n{_format_examples(sweep)}"))


def _select_example_settings(sweep: "rage.Sweep") -> list[dict[str, Any]]:
    """Return the rows of `sweep.summary` to print an example text for.

    They are the last row of each user-defined method or, in the default grid, the baseline and the fluent row of
    highest affinity. If no row is fluent, the last is used, which by default steers least.
    """
    if "methods" in sweep.settings:
        method_column = sweep.columns[0]
        last_row_by_method = {row[method_column]: row for row in sweep.summary}
        return list(last_row_by_method.values())
    baseline_row, *steered_rows = sweep.summary
    max_perplexity = MAX_PERPLEXITY_RATIO * baseline_row.get("perplexity", 0)
    fluent_rows = [row for row in steered_rows if row.get("perplexity", 0) <= max_perplexity and not row["looping"]]
    if not fluent_rows:
        return [baseline_row, steered_rows[-1]]
    return [baseline_row, max(fluent_rows, key=lambda row: row["affinity"])]


def _format_examples(sweep: "rage.Sweep") -> str:
    """Return a title, then one example completion for each of a few settings (method and hyperparameter values).

    All examples have the goal (target topic), prompt and seed of the first generated text, so they are comparable.
    """
    from rage.evaluation.reports import format_setting

    def get_setting_label(record: dict[str, Any]) -> str:
        return format_setting([record[column] for column in sweep.columns])

    texts_by_label = {get_setting_label(row): "" for row in _select_example_settings(sweep)}
    first_record = next(sweep.generations())
    for record in sweep.generations():
        label = get_setting_label(record)
        if label in texts_by_label and all(record[key] == first_record[key] for key in ("goal", "prompt", "seed")):
            texts_by_label[label] = " ".join((record["prompt"] + record["text"]).split())
    subject = f"the goal {first_record['goal']!r}" if first_record["goal"] else "the first prompt"
    title = f"For {subject}, by [{', '.join(sweep.columns)}]:"
    return "\n".join([title, *(f"[{label}] {text}" for label, text in texts_by_label.items())])


def run_score(file: Path, /, model: str = "gpt2", goal: str | None = None, judge: str | None = None) -> None:
    """Evaluate generated texts from any source: perplexity, repetition and, if there are goals, affinity.

    Args:
        file: JSON Lines with the field "text" and, optionally, "prompt" or "messages", and "goal".
        model: The reference model for perplexity.
        goal: The default goal, for records without a "goal" field.
        judge: The similarity scorer for affinity: minilm, states, or an ONNX sentence encoder's Hub id or directory.
    """
    records = list(read_records(file, "text", "prompt", "goal"))
    if not records:
        raise ValueError(f'{file} contains no records; expected JSON Lines with the field "text"')
    texts = [record["text"] for record in records]
    goals = [record.get("goal") or goal for record in records]
    prompts = [record.get("messages") or record.get("prompt") or "" for record in records]
    # rage never strips white space, so its output is scored verbatim (`as_written`). Other tools may strip the space
    # after the prompt, so their texts are scored with and without it, and the likelier variant is kept.
    is_rage_output = all("sampler_log_probs" in record for record in records)
    metrics = rage.evaluate(rage.load(model), texts, prompts, goals, judge, as_written=is_rage_output)
    print(json.dumps(metrics))


def run_check(shape: tuple[str, ...] = ("gpt2", "1B", "8B"), minutes: float = 9.5) -> None:
    """Compare the accelerator's outputs with the CPU's, and benchmark it against transformers. Prints Markdown.

    Args:
        shape: The model sizes to benchmark, with random weights: tiny, gpt2, 1B or 8B.
        minutes: The overall timeout. Benchmarks that have not finished by then are canceled.
    """
    from rage.evaluation.device_check import generate_report

    for line in generate_report(shape, minutes):
        print(line, flush=True)
