"""The results of a sweep, computed from the records in its directory."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rage.evaluation import reports
from rage.evaluation.storage import FORMAT_VERSION, MANIFEST_FILENAME, RECORDS_FILENAME, read_records
from rage.evaluation.summary import Record, SweepSetting, accumulate_metrics
from rage.evaluation.sweep_axes import get_setting_columns, list_settings
from rage.io.files import read_manifest, write_atomically

FORMULA_PREFIXES = tuple("=+-@\t\r")  # A spreadsheet evaluates a cell that starts with one of these.


class Sweep:
    """The results of a hyperparameter sweep, finished or not, read from its output directory.

    Args:
        folder: The output directory, which was the `out` of `sweep`.

    Attributes:
        folder: The output directory.
        manifest: The contents of sweep.json.
        settings: The manifest's `settings`: the model, goals, prompts, methods and other arguments of `sweep`.
        metrics: The names of the user-defined metrics.
        columns: The keys that identify a setting: method and strength, or search, gamma and temperature.
        summary: One dict per setting, with its `columns` and each metric's mean. The keys `<metric>_low` and
            `<metric>_high` bound the 95% bootstrap confidence interval.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.manifest = read_manifest(self.folder / MANIFEST_FILENAME, FORMAT_VERSION)
        self.settings: dict[str, Any] = self.manifest["settings"]
        self.metrics: list[str] = self.settings.get("metrics") or []
        self.columns = get_setting_columns(self.settings)
        accumulators = accumulate_metrics(self.generations(), self.columns, self.metrics)
        # Sorting makes the bootstrap resamples and the summary independent of the generation order.
        for accumulator in accumulators.values():
            accumulator.sort_cells(self.settings["goals"] or [None], self.settings["prompts"])
        sorted_settings = sorted(accumulators, key=list_settings(self.settings).index)
        self._accumulators = {setting: accumulators[setting] for setting in sorted_settings}
        self.summary = [
            self._setting_to_record(setting) | accumulator.compute_summary()
            for setting, accumulator in self._accumulators.items()
        ]

    def generations(self) -> Iterator[Record]:
        """Read the generated texts lazily.

        Returns:
            An iterator over one dict per text, with its setting, goal, seed, `Completion` fields and metrics.
        """
        # `yield from` keeps a reference to `self`, so a temporary directory outlives the iteration.
        yield from read_records(self.folder / RECORDS_FILENAME)

    def paired(self, *setting_prefix: Any) -> list[Record]:
        """Compute paired differences between a reference setting and each of the others.

        A setting is a method name followed by its hyperparameter values. The bootstrap pairs texts that have the same
        target topic and prompt.

        Args:
            *setting_prefix: The reference setting or a unique prefix of it, as in `paired("guided", 2)`. By default,
                the first setting.

        Returns:
            One dict per other setting, with its metrics minus the reference's, and their confidence intervals.
        """
        matches = [setting for setting in self._accumulators if setting[: len(setting_prefix)] == setting_prefix]
        if not matches or (setting_prefix and len(matches) > 1):
            choices = "; ".join(map(reports.format_setting, matches or self._accumulators))
            raise ValueError(
                f"the reference setting is {setting_prefix}; it must name one setting, among these: {choices}"
            )
        reference = self._accumulators[matches[0]]
        reference_label = {"against": reports.format_setting(matches[0])}
        return [
            self._setting_to_record(setting) | reference_label | accumulator.compute_paired_differences(reference)
            for setting, accumulator in self._accumulators.items()
            if accumulator is not reference
        ]

    def plot(self, axes: Any = None, *, x: str | None = None, y: str | None = None) -> Any:
        """Plot one summary column against another, with one curve per method.

        Args:
            axes: The matplotlib axes; those of a new figure by default.
            x: The column on the horizontal axis; perplexity by default.
            y: The column on the vertical axis. By default affinity or, without goals, the first metric.

        Returns:
            The axes.
        """
        return reports.plot_summary(self._get_report_data(), axes, x, y)

    def save(self, path: str | Path, *, x: str | None = None, y: str | None = None) -> None:
        """Save a plot of one summary column against another, with a curve per method and a point per summary row.

        Args:
            path: A .png, .pdf or .svg file; or an .html file, for a page that links each point to the texts generated
                with that method and hyperparameter values.
            x: The column on the horizontal axis; perplexity by default.
            y: The column on the vertical axis. By default "affinity" (similarity to the target topic) or, without
                topics, the first user-defined metric or else distinct-2.
        """
        reports.save_report(self._get_report_data(), self.generations(), Path(path), x, y)

    def write_reports(self) -> None:
        """Write summary.csv, frontier.png, texts.html and, for several settings, paired.csv to `self.folder`."""
        judge_label = {"affinity_judge": f"by {self.settings['judge']}"} if self.settings["judge"] else {}
        write_csv(self.folder / "summary.csv", [row | judge_label for row in self.summary])
        if len(self.summary) > 1:
            write_csv(self.folder / "paired.csv", self.paired())
        self.save(self.folder / "frontier.png")
        self.save(self.folder / "texts.html")

    def __repr__(self) -> str:
        return reports.format_text_report(self._get_report_data())

    def _setting_to_record(self, setting: SweepSetting) -> Record:
        """Return `setting`, a method name followed by its hyperparameter values, as a dict keyed by column name."""
        return dict(zip(self.columns, setting, strict=True))

    def _get_report_data(self) -> reports.ReportData:
        """Return the summary with the names of the generating model, similarity scorer and perplexity model."""
        return reports.ReportData(
            summary=self.summary,
            setting_columns=self.columns,
            metric_names=self.metrics,
            model_name=self.settings["model"],
            judge_name=self.settings["judge"],
            reference_model_name=self.settings["fluency"],
        )


def write_csv(path: Path, rows: Sequence[Record]) -> None:
    """Write `rows` atomically, with one column per key of any row. A missing key gives an empty cell."""
    header = list(dict.fromkeys(key for row in rows for key in row))
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(_format_csv_cell, header))
        writer.writerows([_format_csv_cell(row.get(key)) for key in header] for row in rows)


def _format_csv_cell(value: Any) -> Any:
    """Round a float to 6 significant digits, and escape a string that a spreadsheet would evaluate as a formula."""
    if isinstance(value, str) and value.startswith(FORMULA_PREFIXES):
        return f"'{value}"
    return f"{value:.6g}" if isinstance(value, float) else value
