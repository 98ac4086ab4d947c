"""Checks that a stored sweep can be resumed: that the current code, models and methods reproduce its records.

The manifest names the model and the judge, but does not capture their behavior. So a sample of the stored records is
scored and generated again. Each `find_changed_*` function returns a description of the first difference that exceeds
the tolerances, or None.
"""

import bisect
import collections
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from rage.evaluation.grid import StrategyKey
from rage.evaluation.judges import StateJudge
from rage.evaluation.parameters import Parameter, ParameterSerializer, find_changed_parameter
from rage.evaluation.record_generator import RecordGenerator
from rage.evaluation.summary import Record
from rage.evaluation.sweep_axes import UNSTEERED
from rage.evaluation.text_metrics import RecordScorer

RECORDS_PER_GOAL = 8
RECORDS_PER_STRENGTH = 2
# Formats 1 and 2 store no method parameters, so only regenerated texts can reveal a changed method.
LEGACY_RECORDS_PER_GOAL = 32
LEGACY_CHANGED_STEP_FRACTION = 0.002
# Relative to the largest stored value. It is for judges and metrics that do not run on the decoder.
METRIC_TOLERANCE = 0.01
SURPRISAL_RELATIVE_TOLERANCE = 0.01
PARAMETER_KEYS = "method", "strength", "goal"

type MethodParameters = Mapping[tuple[Any, ...], list[Parameter]]  # By the values of `PARAMETER_KEYS`.


class Tolerances(NamedTuple):
    """The largest differences between two runs that floating-point rounding can explain.

    Attributes:
        log_prob: Absolute, for a token's log-probability under the model.
        sampler_log_prob: Absolute, for a token's log-probability under the sampler.
        changed_step_fraction: The fraction of steps that may exceed `sampler_log_prob` or select another token.
        state_affinity: Absolute, for `StateJudge`. It is wide, since a near tie can change one of the samples
            from which that judge computes its baseline.
        parameter_array: Relative to the norm of a method's array, such as a steering vector.
    """

    log_prob: float
    sampler_log_prob: float
    changed_step_fraction: float
    state_affinity: float
    parameter_array: float


FLOAT32_TOLERANCES = Tolerances(
    log_prob=0.02, sampler_log_prob=0.02, changed_step_fraction=0.03, state_affinity=0.03, parameter_array=0.01
)
LOW_PRECISION_TOLERANCES = Tolerances(
    log_prob=1.0, sampler_log_prob=0.3, changed_step_fraction=0.25, state_affinity=0.1, parameter_array=0.2
)


class ResumeCheckSample(NamedTuple):
    """The stored records that are recomputed before a sweep resumes.

    Attributes:
        to_rescore: Records for each prompt and each goal, and the longest texts.
        to_regenerate: For each method and goal, the most strongly steered records; some records of each strength;
            and texts with a partial UTF-8 character.
    """

    to_rescore: list[Record]
    to_regenerate: list[Record]

    @classmethod
    def from_records(cls, records: Iterable[Record], records_per_goal: int) -> Self:
        """Select the sample in one pass over `records`, with `records_per_goal` for each method and goal."""
        first_by_prompt: dict[tuple[str, Any], Record] = {}
        groups: dict[tuple[Any, ...], list[Record]] = collections.defaultdict(list)  # Keys start with the method.
        longest_records: list[Record] = []
        partial_character_records: list[Record] = []
        for record in records:
            # The default grid stores no "method". It is then True for steered texts and False for the baseline.
            method = record.get("method", record.get("search") != UNSTEERED)
            first_by_prompt.setdefault((record["prompt"], method), record)
            # The lowest gamma steers most strongly.
            _insert_bounded(groups[method, record["goal"]], record, _get_gamma, records_per_goal)
            if "strength" in record:
                strength_group = groups[method, "strength", record["strength"]]
                if len(strength_group) < RECORDS_PER_STRENGTH:
                    strength_group.append(record)
            _insert_bounded(longest_records, record, lambda entry: -len(entry["text"]), RECORDS_PER_GOAL)
            if method and "\ufffd" in record["text"] and len(partial_character_records) < RECORDS_PER_GOAL:
                partial_character_records.append(record)
        steered_records = [record for (method, *_), group in groups.items() if method is not False for record in group]
        return cls(
            to_rescore=_deduplicate_records(first_by_prompt.values(), longest_records, *groups.values()),
            to_regenerate=_deduplicate_records(steered_records, partial_character_records),
        )


def _get_gamma(record: Record) -> float:
    """Return the gamma of `record`, or 0 if it has none."""
    return record.get("gamma") or 0


def _deduplicate_records(*groups: Iterable[Record]) -> list[Record]:
    """Concatenate `groups`, keeping the first occurrence of each record object."""
    return list({id(record): record for record in itertools.chain(*groups)}.values())


def _insert_bounded(
    sorted_records: list[Record], record: Record, key: Callable[[Record], float], max_count: int
) -> None:
    """Insert `record` into `sorted_records` in place, and keep the `max_count` records with the smallest `key`."""
    bisect.insort(sorted_records, record, key=key)
    del sorted_records[max_count:]


def get_sample_size(manifest: Mapping[str, Any]) -> int:
    """Return the number of records to regenerate per method and goal, for the sweep with this `manifest`."""
    return LEGACY_RECORDS_PER_GOAL if _lacks_parameters(manifest) else RECORDS_PER_GOAL


def get_tolerances(manifest: Mapping[str, Any], is_float32: bool) -> Tolerances:
    """Return the tolerances between the stored run and the current one, which `is_float32` describes."""
    was_float32 = manifest.get("float32", manifest["device"] == "cpu")  # Older manifests: float32 only on a CPU.
    if not (is_float32 and was_float32):
        return LOW_PRECISION_TOLERANCES
    if _lacks_parameters(manifest):
        return FLOAT32_TOLERANCES._replace(changed_step_fraction=LEGACY_CHANGED_STEP_FRACTION)
    return FLOAT32_TOLERANCES


def _lacks_parameters(manifest: Mapping[str, Any]) -> bool:
    """Return whether a sweep's `manifest` names user-defined methods but omits their parameters, as old files do."""
    return "methods" in manifest["settings"] and "parameters" not in manifest


def serialize_methods(strategies: Mapping[StrategyKey, Any]) -> MethodParameters:
    """Flatten each of `strategies`, keyed by (goal, (method, strength)), into its parameters."""
    serializer = ParameterSerializer()
    return {
        (*setting, goal): serializer.serialize_strategy(strategy) for (goal, setting), strategy in strategies.items()
    }


def build_parameter_entries(parameters: MethodParameters) -> list[Record]:
    """Convert `parameters` to the manifest's list: the `PARAMETER_KEYS`, and "values" by path."""
    return [
        dict(zip(PARAMETER_KEYS, key, strict=True)) | {"values": {path: value for path, _, value in values}}
        for key, values in parameters.items()
    ]


def find_changed_method(
    manifest: Mapping[str, Any], parameters: MethodParameters, tolerances: Tolerances
) -> str | None:
    """Describe the first method whose `parameters` differ from those in `manifest`, or return None."""
    for entry in manifest.get("parameters", []):
        current_parameters = parameters[tuple(entry[key] for key in PARAMETER_KEYS)]
        change = find_changed_parameter(entry["values"], current_parameters, tolerances.parameter_array)
        if change:
            return f"in the method {entry['method']!r}, {change}"
    return None


def find_changed_record(
    sample: ResumeCheckSample, generator: RecordGenerator, scorer: RecordScorer, tolerances: Tolerances
) -> str | None:
    """Score and generate `sample` again. Describe the first difference beyond `tolerances`, or return None."""
    if not sample.to_rescore:  # Empty only if no texts are stored.
        return None
    rescored_records = scorer.score_records(sample.to_rescore)
    return (
        _find_changed_metric(sample.to_rescore, rescored_records, scorer, tolerances)
        or _find_changed_log_probs(sample.to_rescore, generator, tolerances)
        or _find_changed_surprisal(sample.to_rescore, rescored_records, tolerances)
        or _find_changed_generation(generator.regenerate_records(sample.to_regenerate), tolerances)
    )


def _find_changed_metric(
    stored_records: Sequence[Record], rescored_records: Sequence[Record], scorer: RecordScorer, tolerances: Tolerances
) -> str | None:
    """Describe the first affinity or user-defined metric that differs from its stored value, or return None."""
    judge_columns = [] if scorer.judge is None else ["affinity"]
    for column in [*judge_columns, *scorer.metrics]:
        stored_values = np.array([record[column] for record in stored_records], float)
        current_values = np.array([record[column] for record in rescored_records], float)
        if column == "affinity" and isinstance(scorer.judge, StateJudge):
            tolerance = tolerances.state_affinity
        else:
            tolerance = METRIC_TOLERANCE * np.abs(stored_values).max(initial=0, where=np.isfinite(stored_values))
        changed_mask = ~np.isclose(current_values, stored_values, rtol=0, atol=tolerance, equal_nan=True)
        if changed_mask.any():
            index = changed_mask.argmax()
            source = "judge" if column == "affinity" else f"metric {column}"
            return (
                f"the {source} returns {current_values[index]:.3g} for a text whose stored value is "
                f"{stored_values[index]:.3g}, beyond the tolerance {tolerance:.3g}"
            )
    return None


def _find_changed_log_probs(
    stored_records: Sequence[Record], generator: RecordGenerator, tolerances: Tolerances
) -> str | None:
    """Describe the first stored text whose teacher-forced log-probabilities have changed, or return None."""
    prompts = [generator.encode_record_prompt(record) for record in stored_records]
    for record, log_probs in zip(stored_records, generator.score_tokens(stored_records, prompts), strict=True):
        if not np.allclose(log_probs, record["log_probs"], rtol=0, atol=tolerances.log_prob):
            return (
                f"recomputed log_probs for prompt {record['prompt'][:40]!r} differ from the stored values by more "
                f"than the tolerance {tolerances.log_prob:g}"
            )
    return None


def _find_changed_surprisal(
    stored_records: Sequence[Record], rescored_records: Sequence[Record], tolerances: Tolerances
) -> str | None:
    """Describe the first text whose surprisal under the reference model differs between the lists, or return None."""
    for stored, rescored in zip(stored_records, rescored_records, strict=True):
        tolerance = tolerances.log_prob * np.sqrt(rescored["scored_tokens"])  # For a sum of independent errors.
        if not np.isclose(rescored["surprisal"], stored["surprisal"], SURPRISAL_RELATIVE_TOLERANCE, tolerance):
            return (
                f"recomputed surprisal for prompt {stored['prompt'][:40]!r} is {rescored['surprisal']:.4g}, but the "
                f"stored value is {stored['surprisal']:.4g}"
            )
    return None


def _find_changed_generation(record_pairs: Iterable[tuple[Record, Record]], tolerances: Tolerances) -> str | None:
    """Describe the first method or goal whose (stored, regenerated) texts differ in too many steps, or return None.

    Rounding can flip a near tie, so some steps may differ. A pair is compared up to its first different token.
    """
    changed_steps_by_group: dict[str, list[bool]] = collections.defaultdict(list)
    for stored, regenerated in record_pairs:
        if stored["tokens"] == regenerated["tokens"] and stored["text"] != regenerated["text"]:
            return f"the stored tokens of {stored['text'][:40]!r} detokenize to {regenerated['text'][:40]!r}"
        group = f"method {stored['method']}" if "method" in stored else f"goal {stored['goal'][:40]!r}"
        stored_steps = zip(stored["tokens"], stored["sampler_log_probs"], strict=True)
        new_steps = zip(regenerated["tokens"], regenerated["sampler_log_probs"], strict=True)
        for (stored_token, stored_log_prob), (new_token, new_log_prob) in zip(stored_steps, new_steps, strict=False):
            token_changed = stored_token != new_token
            log_prob_changed = abs(stored_log_prob - new_log_prob) > tolerances.sampler_log_prob
            changed_steps_by_group[group].append(token_changed or log_prob_changed)
            if token_changed:
                break
    for group, changed_steps in changed_steps_by_group.items():
        changed_fraction = np.mean(changed_steps)
        if changed_fraction > tolerances.changed_step_fraction:
            return (
                f"regenerated texts for {group} differ from the stored ones in {changed_fraction:.1%} of steps, more "
                f"than the tolerance {tolerances.changed_step_fraction:.1%}"
            )
    return None
