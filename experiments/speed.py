"""Times each feature beside transformers and CTranslate2 on the CPU, and prints the table of docs/speed.md."""

import csv
import math
import re
import time
from pathlib import Path

import tyro
from benchmarks.features import COLD_FEATURE, FEATURES, Comparison
from benchmarks.roofline import estimate_seconds, measure_peak_rates
from benchmarks.timing import time_call
from common import RESULTS_DIRECTORY, log_row

import rage
from rage.evaluation.results import write_csv
from rage.evaluation.summary import Record

BASELINES = {"function": "transformers", "text": "transformers", "command": "transformers_script"}
COLUMNS = (*BASELINES, "transformers", "transformers_script", "ctranslate2", "floor")
MAX_REPEATED_SECONDS = 12  # A round of calls that takes longer is not repeated.
TARGET_SPEEDUP, TARGET_FLOOR_RATIO = 2, 1.25


def time_comparison(comparison: Comparison, needs_warm_up: bool) -> Record:
    """Return the seconds of each of `COLUMNS`. Calls in this process get the better of two alternating rounds."""
    for name in comparison.calls:
        if name in BASELINES and needs_warm_up:
            time_call(comparison.calls[name])
    seconds = {name: time_call(call) for name, call in comparison.calls.items()}
    repeated_names = [name for name in seconds if name not in ("command", "transformers_script")]
    if sum(seconds[name] for name in repeated_names) < MAX_REPEATED_SECONDS and needs_warm_up:
        seconds |= {name: min(seconds[name], time_call(comparison.calls[name])) for name in repeated_names}
    seconds["floor"] = estimate_seconds(comparison.count_passes())
    return {name: round(seconds[name], 4) if name in seconds else "" for name in COLUMNS}


def format_table_row(row: Record) -> str:
    """Return a Markdown row. A speedup under the target gets its floor ratio, and is bold unless that is near 1."""
    seconds = {name: float(row[name]) for name in COLUMNS if row[name]}
    speedups, floor_ratios = dict.fromkeys([*BASELINES, "ctranslate2"], ""), dict.fromkeys(BASELINES, "")
    for name in BASELINES.keys() & seconds.keys():
        speedup, floor_ratio = seconds[BASELINES[name]] / seconds[name], seconds[name] / seconds["floor"]
        speedups[name] = f"{speedup:.2f}"
        if speedup < TARGET_SPEEDUP:
            floor_ratios[name] = f"{floor_ratio:.2f}"
            speedups[name] = f"**{speedup:.2f}**" if floor_ratio > TARGET_FLOOR_RATIO else speedups[name]
    if "ctranslate2" in seconds:
        speedups["ctranslate2"] = f"{seconds['ctranslate2'] / seconds['text']:.2f}"
    cells = row["feature"], row["size"], f"{seconds['text']:.2f}", *speedups.values(), *floor_ratios.values()
    return f"| {' | '.join(cells)} |"


def main(
    seed: int = 7,
    only: str = "",
    output_path: Path = RESULTS_DIRECTORY / "speed.csv",
    time_limit: float = math.inf,
) -> None:
    """Time the rows that `output_path` lacks, and print all of its rows. Run nothing else meanwhile.

    Args:
        seed: The seed of the prompts. rage was tuned on seed 0.
        only: A regular expression that selects rows by "feature size".
        output_path: The CSV file of seconds. Delete it to measure again.
        time_limit: No row is started after this many seconds.
    """
    deadline = time.monotonic() + time_limit
    rows = list(csv.DictReader(output_path.read_text().splitlines())) if output_path.exists() else []
    finished = {(row["feature"], row["size"]) for row in rows}
    for feature, (build_comparison, sizes) in FEATURES.items():
        if feature != COLD_FEATURE:  # That one is first, so nothing is compiled or cached before it.
            rage.cache_compilations()
        for size in sizes:
            is_selected = re.search(only, f"{feature} {size}") and time.monotonic() < deadline
            if is_selected and (feature, str(size)) not in finished:
                seconds = time_comparison(build_comparison(size, seed), needs_warm_up=feature != COLD_FEATURE)
                row = {"feature": feature, "size": str(size)} | seconds
                bytes_per_second, flops = measure_peak_rates()
                rows.append(log_row(row | {"gb_per_s": round(bytes_per_second / 1e9, 1), "gflops": round(flops / 1e9)}))
                write_csv(output_path, rows)
    print(*map(format_table_row, rows), sep="\n")


if __name__ == "__main__":
    tyro.cli(main)
