"""The entry point of a sweep: validates the arguments and turns them into a grid, a scorer and manifest settings."""

import contextlib
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from rage.constraints.specs import Constraint
from rage.core.defaults import DEFAULT_GOALS, DEFAULT_PROMPTS, Rule
from rage.evaluation.grid import Grid
from rage.evaluation.judges import Judge, get_judge_name, resolve_judge
from rage.evaluation.plans import Plan, SteerOptions, create_plan, deduplicate_axis
from rage.evaluation.record_generator import RecordGenerator
from rage.evaluation.results import Sweep
from rage.evaluation.storage import FORMAT_VERSION, MANIFEST_FILENAME
from rage.evaluation.sweep_runner import run_sweep
from rage.evaluation.text_metrics import Metric, RecordScorer, resolve_metrics
from rage.io.files import read_manifest
from rage.models.model_directory import compute_fingerprint
from rage.sampling.chain import AnyFilter
from rage.text.chat import Messages
from rage.text.constraints import Constraints, as_constraint_list, resolve_max_new_tokens
from rage.text.language_model import LanguageModel
from rage.text.prompt import as_list, render_prompt


def sweep(
    lm: LanguageModel,
    goals: str | Sequence[str] | None = None,
    gammas: Sequence[float] | None = None,
    searches: Sequence[str | AnyFilter] | None = None,
    prompts: str | Sequence[str | Messages] = DEFAULT_PROMPTS,
    *,
    methods: Mapping[str, Any] | None = None,
    metrics: Mapping[str, str | Metric] | None = None,
    temperatures: Sequence[float] | None = None,
    seeds: Sequence[int] = (0,),
    max_new_tokens: int | None = None,
    end_tokens: Sequence[int] | None = None,
    stop: str | Sequence[str] | None = None,
    constraints: Constraints = (),
    chat_template_kwargs: Mapping[str, Any] | None = None,
    rule: Rule | None = None,
    hint: bool = False,
    baseline: bool | None = None,
    judge: str | Judge | None = None,
    fluency: LanguageModel | None = None,
    out: str | Path | None = None,
) -> Sweep:
    """Run a hyperparameter sweep: generate and score one text per method, strength, goal, prompt and seed.

    All methods use the same random numbers for the same goal, prompt and seed. Without `methods`, the sweep runs the
    default grid: rage's steering method `steer` under each combination of `searches`, `gammas` and `temperatures`.

    A strategy is a decoding algorithm object, such as `Beam(4)`. A strength is the value of a method's swept
    hyperparameter. A setting is a method with its hyperparameter values. A record is the dict of one generated text,
    and its affinity is its similarity to its goal.

    Args:
        lm: The model that generates the texts.
        goals: The topic phrases to steer toward. Optional if `methods` is passed.
        gammas: Default grid only. `steer` prefers tokens of low `cost - gamma * log p(token)`, where the cost is the
            distance from the goal, so a lower gamma steers more strongly.
        searches: Default grid only. The candidate filters of `steer`, such as "top-k:8".
        prompts: Strings or conversations.
        methods: The decoding methods by name. Each is a strategy, a function from the goal to a strategy, or a pair
            `(function, strengths)` whose function takes the strength, or the goal and the strength.
        metrics: Additional columns by name. Each is a function from a list of records to one number per record, a
            `Classifier`, or the name of one.
        temperatures: Default grid only. The sampling temperatures.
        seeds: The random seeds. Each adds one text per setting, goal and prompt.
        max_new_tokens: The maximum number of tokens per text, with the default of `complete`.
        end_tokens: The token ids that end a text; the model's end-of-sequence tokens by default.
        stop: Stop strings, which end a text.
        constraints: Constraints that each text must satisfy, such as `Regex` or `Including`.
        chat_template_kwargs: Variables of the chat template, for conversations.
        rule: Default grid only. The steering algorithm: "nudged" (activation addition, the default), or "future",
            "note" or "note-drawn", which score tokens by predicted hidden states.
        hint: Default grid only. Whether `steer` adds the goal to the prompt, as a "Topic: ..." line.
        baseline: Whether to add unsteered sampling with the same logits processors, such as top-k, that `rule` applies.
            By default it is added to the default grid only.
        judge: The similarity scorer for affinity: "minilm" (sentence embeddings), "states" (hidden states of `lm`), a
            sentence encoder's Hub id or directory, or a function of texts and goals. The default is "minilm", or
            "states" for a model from `rage train`.
        fluency: The reference model for perplexity; `lm` by default.
        out: The output directory; a temporary one by default. Repeating a call with the same `out` resumes it.

    Returns:
        The results, with one summary row per setting.
    """
    if goals is None and methods is None:
        goals = DEFAULT_GOALS
    has_goals = goals is not None
    if judge is not None and not has_goals:
        raise ValueError(f"judge is {judge!r:.60}, but goals is None; a judge needs goals")
    goal_axis = deduplicate_axis("goals", as_list(goals)) if goals is not None else [None]
    seeds = deduplicate_axis("seeds", np.ravel(seeds).tolist())
    constraints = as_constraint_list(constraints)
    max_new_tokens = resolve_max_new_tokens(max_new_tokens, constraints)
    prompts = as_list(prompts)

    stored_manifest = _read_stored_manifest(out)
    start_time = _get_start_time(stored_manifest, out)
    # Chat templates can print the date, so a resumed run renders its prompts with the first run's time.
    template_variables = _build_template_variables(prompts, chat_template_kwargs, start_time)
    prompt_axis, conversations = _render_prompts(lm, prompts, template_variables, constraints)

    steer_options = SteerOptions(gammas, searches, temperatures, rule, hint)
    texts_per_setting = len(goal_axis) * len(prompt_axis) * len(seeds)
    plan = create_plan(lm, methods, steer_options, baseline, has_goals, texts_per_setting)
    grid = Grid(plan, goal_axis, prompt_axis, seeds)
    generator = RecordGenerator(
        lm, grid, max_new_tokens, end_tokens, stop, constraints, conversations, template_variables
    )
    generator.validate_requests()

    # Before file format 3, a sweep that adds "Topic: ..." lines tokenized its texts again for perplexity. A resumed
    # directory keeps that definition, so that its rows stay comparable.
    retokenizes_texts = grid.has_topic_prompts and stored_manifest.get("format", FORMAT_VERSION) < 3
    scorer = RecordScorer(
        judge=resolve_judge(lm, judge) if has_goals else None,
        reference_lm=fluency or (lm if retokenizes_texts else None),
        metrics=resolve_metrics(metrics),
        compute_log_probs=generator.compute_unhinted_log_probs,  # Conditioned on the prompt without that line.
    )
    settings = {
        **_describe_model(lm, plan, constraints),
        "goals": goal_axis if has_goals else None,
        "prompts": prompt_axis,
        "seeds": seeds,
        **plan.axes,
        "max_new_tokens": np.asarray(max_new_tokens).tolist(),
        "end_tokens": None if end_tokens is None else np.ravel(end_tokens).tolist(),
        "stop": None if stop is None else as_list(stop),
        "constraints": list(map(repr, constraints)) or None,
        "metrics": list(scorer.metrics) or None,
        "judge": None if scorer.judge is None else get_judge_name(scorer.judge),
        # Only a label: `fluency_revision` and the recomputed surprisal identify the model.
        "fluency": stored_manifest.get("settings", {}).get("fluency") or _get_decoder_name(fluency or lm),
        "judge_source": getattr(scorer.judge, "name", None),  # The full Hub id or path; "judge" is a display name.
        "fluency_revision": None if fluency is None else fluency.revision,
    }

    if out is not None:
        return run_sweep(Path(out), settings, start_time, generator, scorer, is_temporary=False)
    with contextlib.ExitStack() as cleanup:
        directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rage-", ignore_cleanup_errors=True))
        result = run_sweep(Path(directory), settings, start_time, generator, scorer, is_temporary=True)
        weakref.finalize(result, cleanup.pop_all().close)  # The directory now lives as long as the result.
    return result


def _read_stored_manifest(output_directory: str | Path | None) -> dict[str, Any]:
    """Return the manifest of an earlier run in `output_directory`, or {} if there is none."""
    if output_directory is None:
        return {}
    path = Path(output_directory, MANIFEST_FILENAME)
    return read_manifest(path, FORMAT_VERSION) if path.exists() else {}


def _get_start_time(stored_manifest: Mapping[str, Any], output_directory: str | Path | None) -> datetime:
    """Return the local time of the sweep's first run, identical on all hosts."""
    if "start_time" in stored_manifest:
        start_time = datetime.fromisoformat(stored_manifest["start_time"])
    elif stored_manifest and output_directory is not None:
        # File formats 1 and 2 store no time. They write the manifest only once, so its mtime is the start time.
        start_time = datetime.fromtimestamp(Path(output_directory, MANIFEST_FILENAME).stat().st_mtime)
    else:
        start_time = datetime.now()
    if jax.process_count() > 1:
        time_fields = np.array(start_time.timetuple()[:6])  # From the year to the second.
        start_time = datetime(*multihost_utils.broadcast_one_to_all(time_fields).tolist())
    return start_time.replace(microsecond=0)


def _build_template_variables(
    prompts: Sequence[str | Messages], chat_template_kwargs: Mapping[str, Any] | None, start_time: datetime
) -> dict[str, Any]:
    """Return `chat_template_kwargs` with the template's clock fixed at `start_time`, so that prompts are stable."""
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise ValueError(f"chat_template_kwargs is {chat_template_kwargs!r:.60}; expected a dict of template variables")
    if chat_template_kwargs and all(isinstance(prompt, str) for prompt in prompts):
        raise ValueError(
            f"chat_template_kwargs is {chat_template_kwargs!r:.60}, but all prompts are strings; expected conversations"
        )
    return {"strftime_now": start_time.strftime, **(chat_template_kwargs or {})}


def _render_prompts(
    lm: LanguageModel,
    prompts: Sequence[str | Messages],
    template_variables: dict[str, Any],
    constraints: Sequence[Constraint],
) -> tuple[list[str], dict[str, Messages]]:
    """Apply the chat template to the conversations in `prompts`.

    Duplicates are dropped, which would misalign `constraints` that have one value per prompt, so that is an error.

    Returns:
        The distinct rendered prompts, and the conversations by rendered prompt.
    """
    rendered_prompts = [render_prompt(lm, prompt, template_variables) for prompt in prompts]
    distinct_prompts = deduplicate_axis("prompts", rendered_prompts)
    has_per_prompt_constraints = any(len(constraint.values) > 1 for constraint in constraints)
    if has_per_prompt_constraints and len(distinct_prompts) < len(prompts):
        raise ValueError(
            f"prompts has {len(distinct_prompts)} distinct values in {len(prompts)} entries; "
            "with per-prompt constraints, a sweep's prompts must all differ"
        )
    conversations = {
        text: prompt for text, prompt in zip(rendered_prompts, prompts, strict=True) if not isinstance(prompt, str)
    }
    return distinct_prompts, conversations


def _describe_model(lm: LanguageModel, plan: Plan, constraints: Sequence[Constraint]) -> dict[str, Any]:
    """Return the manifest entries that identify `lm` and those of its predictors that the sweep uses."""
    source = lm.source or lm.name
    rule = plan.axes.get("rule", "nudged")  # A sweep of user-defined methods has no rule.
    world = word_guide = None
    if rule != "nudged":
        is_lookahead = rule == "lookahead"
        world = lm.get_lookahead("topics").fingerprint if is_lookahead else compute_fingerprint(lm.world.future.gates)
    if any(constraint.uses_lookahead for constraint in constraints):
        lookahead = lm.find_lookahead("words")
        word_guide = lookahead.fingerprint if lookahead else "unigram"
    return {
        # A model directory may move, so only its name is stored; the revision identifies it.
        "model": Path(source).name if Path(source).is_absolute() else source,
        "revision": lm.revision,
        "world": world,
        "word_guide": word_guide,
        "dtype": lm.dtype,
    }


def _get_decoder_name(lm: LanguageModel) -> str:
    """Return the name of the decoder of `lm`, without directory or "@revision". `lm.name` may name a world model."""
    source = Path(lm.source or lm.name)
    return source.name if source.is_absolute() else Path(str(source).partition("@")[0]).name
