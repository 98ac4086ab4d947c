"""Goals, prompts, a disk cache and reporting helpers, shared by the experiments."""

import collections
import functools
import hashlib
import importlib.metadata
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from matplotlib.figure import Figure

import rage
from rage.evaluation.metrics import compute_bootstrap_means, compute_interval
from rage.evaluation.reports import format_setting
from rage.evaluation.summary import Record
from rage.io.files import read_json, write_json
from rage.io.progress import log_message
from rage.models.model_directory import BUNDLED_MODELS_DIRECTORY

RESULTS_DIRECTORY = Path(__file__).parent / "results"
RUNS_DIRECTORY = Path("runs")  # Delete a script's subdirectory to make it measure again.
# The files whose contents invalidate cached results, as (root, glob pattern).
SOURCE_PATTERNS = [
    (Path(rage.__file__).parent, "**/*.py"),
    (BUNDLED_MODELS_DIRECTORY, "*/*.json"),
    (BUNDLED_MODELS_DIRECTORY, "*/*/**/*"),
    (Path(__file__).parent, "*.py"),
]
TOP_10 = rage.Sample(rage.TopK(10))


@dataclass(frozen=True)
class CaseGrid:
    """The Cartesian product of some goals and prompts. `goals` and `prompts` have one entry for each pair."""

    name: str
    unique_goals: Sequence[str]
    unique_prompts: Sequence[str]

    @property
    def goals(self) -> list[str]:
        return [goal for goal, _ in itertools.product(self.unique_goals, self.unique_prompts)]

    @property
    def prompts(self) -> list[str]:
        return list(self.unique_prompts) * len(self.unique_goals)


TUNING_CASES = CaseGrid(
    "tune",
    (
        "football goal championship", "planet orbit telescope", "church prayer faith", "recipe butter oven",
        "guitar concert album", "virus vaccine hospital", "army battle soldiers", "bank shares profit",
        "wedding bride marriage", "garden flowers soil", "car engine driver", "fashion dress designer",
        "dog puppy leash", "storm rain flood", "school teacher homework", "dragon wizard magic",
    ),
    ("Last week", "The most important thing", "She looked at", "In recent years,"),
)  # fmt: skip
REPORT_CASES = CaseGrid(
    "report",
    (
        "baseball pitcher inning", "volcano lava eruption", "gene protein cell", "parliament minister treaty",
        "internet website browser", "police detective suspect", "ballet dancer theatre", "coffee bakery breakfast",
        "novel author publisher", "train station ticket", "camera photograph lens", "dentist teeth cavity",
        "whale ocean reef", "snow ski winter", "house mortgage landlord", "horse saddle stable",
    ),
    (
        "Earlier this year", "One thing is certain:", "A colleague mentioned", "The article explains",
        "Before the meeting,", "Few people know", "It turned out that", "As they walked home,",
    ),
)  # fmt: skip


def cache_on_disk(experiment: str, key: Any, compute: Callable[[], Any]) -> Any:
    """Return `compute()`, cached as JSON under runs/`experiment`, so that an interrupted experiment resumes.

    An entry is valid for the current code only. `key`, of JSON types, must hold all other inputs of `compute`.
    """
    path = _get_cache_path(experiment, key).with_suffix(".json")
    if not path.exists():
        write_json(path, compute())
    return read_json(path)


@functools.cache  # Editing a file during a run does not change the running code.
def compute_code_digest() -> str:
    """Hash rage's source, its bundled weights, the experiments, and the version of every installed library."""
    digest = hashlib.sha256()
    for root, pattern in SOURCE_PATTERNS:
        for path in sorted(root.glob(pattern)):
            if path.is_file():
                digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    libraries = sorted(f"{library.name} {library.version}" for library in importlib.metadata.distributions())
    digest.update(json.dumps(libraries).encode())
    return digest.hexdigest()


def _get_cache_path(experiment: str, key: Any) -> Path:
    entry_name = hashlib.sha256(json.dumps([compute_code_digest(), key]).encode()).hexdigest()[:16]
    return RUNS_DIRECTORY / experiment / entry_name


def get_model_key(lm: rage.LanguageModel) -> list[Any]:
    """Return the values that identify a loaded model and its device, for a cache key."""
    return [lm.name, lm.revision, lm.dtype, jax.devices()[0].device_kind]


def run_cached_sweep(
    experiment: str, lm: rage.LanguageModel, cases: CaseGrid, methods: dict[str, Any], **options: Any
) -> rage.Sweep:
    """Run or resume `rage.sweep` in a directory under runs/`experiment` that is named for the code and settings."""
    strengths = {name: method[1] if isinstance(method, tuple) else None for name, method in methods.items()}
    json_options = {name: value for name, value in options.items() if name in ("seeds", "max_new_tokens", "end_tokens")}
    output_directory = _get_cache_path(experiment, [get_model_key(lm), vars(cases), strengths, json_options])
    return rage.sweep(
        lm, cases.unique_goals, prompts=cases.unique_prompts, methods=methods, **options, out=output_directory
    )


def select_samples(result: rage.Sweep, sample_count: int = 40) -> dict[str, list[str]]:
    """Return up to `sample_count` texts for each setting, evenly spaced in the order of goal and prompt."""
    texts_by_setting = collections.defaultdict(list)
    for record in result.generations():
        setting = format_setting([record["method"], record["strength"]])
        texts_by_setting[setting].append(f"[{record['goal']}] {record['prompt']}{record['text']}")
    return {
        setting: sorted(texts)[:: max(1, len(texts) // sample_count)][:sample_count]
        for setting, texts in texts_by_setting.items()
    }


def summarize_mean(column: str, totals: Any, counts: Any = 1) -> Record:
    """Return sum(totals) / sum(counts) over a [goals, prompts] table as `column`, with its 95% bootstrap interval."""
    estimates = compute_interval(compute_bootstrap_means(totals, counts))
    return dict(zip((column, f"{column}_low", f"{column}_high"), estimates, strict=True))


def log_row(row: Record) -> Record:
    """Log a result row, rounded and without interval bounds, and return it unchanged."""
    rounded = {
        name: round(value, 3) if isinstance(value, float) else value
        for name, value in row.items()
        if not name.endswith(("_low", "_high"))
    }
    log_message(json.dumps(rounded, ensure_ascii=False))
    return row


def create_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), dpi=110, layout="constrained")
