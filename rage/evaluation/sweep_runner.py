"""The run loop of a sweep: lock the directory, check that it can be resumed, and generate the missing records."""

import importlib.metadata
from datetime import datetime
from pathlib import Path
from typing import Any

import jax

from rage.backend.mesh import is_main_process, main_process_first
from rage.evaluation import resume, storage
from rage.evaluation.record_generator import RecordGenerator
from rage.evaluation.results import Sweep
from rage.evaluation.text_metrics import RecordScorer
from rage.io.progress import track_progress
from rage.io.run_directory import lock_run_directory


def run_sweep(
    directory: Path,
    settings: dict[str, Any],
    start_time: datetime,
    generator: RecordGenerator,
    scorer: RecordScorer,
    is_temporary: bool,
) -> Sweep:
    """Generate, score and append the records of `generator.grid` that `directory` does not hold yet.

    Raise ValueError if a sample of the stored records can no longer be reproduced.

    Args:
        directory: The output directory, which the user passed to `sweep` as `out`. It is left unchanged if it cannot be
            resumed.
        settings: The sweep's arguments, stored in its manifest. Those of an earlier run must be equal.
        start_time: The time to store in a new manifest.
        generator: Generates the records.
        scorer: Adds the metrics to the records.
        is_temporary: If true, each host has a separate directory and no reports are written. Otherwise all hosts
            see the same directory, and only the main process writes to it.

    Returns:
        The results, summarized from all records in `directory`.
    """
    grid = generator.grid
    records_path = directory / storage.RECORDS_FILENAME
    is_writer = is_temporary or is_main_process()
    is_float32 = all(lm.dtype == "float32" for lm in (generator.lm, scorer.reference_lm) if lm is not None)
    # For the default grid, `settings` already holds all hyperparameters.
    parameters = resume.serialize_methods(grid.strategies if "methods" in settings else {})
    new_manifest = _create_manifest(settings, start_time, is_float32, parameters)

    with lock_run_directory(directory / storage.MANIFEST_FILENAME, new_manifest) as manifest:
        with main_process_first():
            missing_mask = grid.compute_missing_mask(storage.read_records(records_path))
            # JSON loses the type `ChatText`, which `get_prompt` restores.
            stored_records = (
                record | {"prompt": generator.get_prompt(record)} for record in storage.read_records(records_path)
            )
            sample = resume.ResumeCheckSample.from_records(stored_records, resume.get_sample_size(manifest))
        tolerances = resume.get_tolerances(manifest, is_float32)
        change = resume.find_changed_method(manifest, parameters, tolerances)
        change = change or resume.find_changed_record(sample, generator, scorer, tolerances)
        if change:
            raise ValueError(f"cannot resume {directory}: {change}; pass a different `out`")

        if is_writer:
            storage.truncate_partial_record(records_path)
        batches = grid.iterate_batches(missing_mask, generator.max_batch_size)
        for rows in track_progress(batches, "Sweeping", int(missing_mask.sum()), len):
            records = scorer.score_records(generator.generate_records(rows))
            if is_writer:
                storage.append_records(records_path, records, manifest["format"])
        with main_process_first():
            result = Sweep(directory)
        if is_writer and not is_temporary:
            result.write_reports()
    return result


def _create_manifest(
    settings: dict[str, Any], start_time: datetime, is_float32: bool, parameters: resume.MethodParameters
) -> dict[str, Any]:
    """Return the contents of sweep.json for a new directory. `is_float32` is true if all models compute in float32."""
    return {
        "format": storage.FORMAT_VERSION,
        "settings": settings,
        "start_time": start_time.isoformat(),
        "versions": {package: importlib.metadata.version(package) for package in ("rage", "jax", "flax")},
        "device": jax.devices()[0].device_kind,
        "float32": is_float32,
        "parameters": resume.build_parameter_entries(parameters),
    }
