"""Renders a sweep's summary as a text table, a figure or an HTML page."""

import collections
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from rage.engine.completion import RANK_STYLES, get_rank_style
from rage.evaluation.summary import GOAL_METRICS, STANDARD_METRICS, Record, SweepSetting
from rage.io.files import write_atomically

REPORT_SUFFIXES = ".png", ".pdf", ".svg", ".html"
MAX_PAGE_TEXTS_PER_SETTING = 200


class ReportData(NamedTuple):
    """A sweep's summary, and the names that label it."""

    summary: Sequence[Record]  # One row per setting.
    setting_columns: Sequence[str]  # The keys of a row that identify its setting.
    metric_names: Sequence[str]  # The user-defined metrics.
    model_name: str
    judge_name: str | None  # None if the sweep has no goals.
    reference_model_name: str  # The model under which perplexity is computed.


class ColumnFormat(NamedTuple):
    title: str
    format_spec: str
    shows_interval: bool


COLUMN_FORMATS = {
    "affinity": ColumnFormat("affinity", "z.2f", shows_interval=True),
    "bare_affinity": ColumnFormat("bare", "z.2f", shows_interval=True),
    "opens_on_goal": ColumnFormat("opens", ".0%", shows_interval=False),
    "perplexity": ColumnFormat("perplexity", ".1f", shows_interval=True),
    "worst_token": ColumnFormat("worst", ".1f", shows_interval=False),
    "distinct_2": ColumnFormat("distinct-2", ".2f", shows_interval=False),
    "repeated_stems": ColumnFormat("repeats", ".0%", shows_interval=False),
    "loops": ColumnFormat("loops", ".0%", shows_interval=False),
    "median_rank": ColumnFormat("rank", "d", shows_interval=False),
}


def format_setting(setting: Sequence[Any]) -> str:
    """Join a sweep's method name and hyperparameter values `setting`, except any None, as in "top-p, 0.9"."""
    return ", ".join(_format_setting_value(value) for value in setting if value is not None)


def format_text_report(data: ReportData) -> str:
    """Return the summary table in left-aligned columns, followed by its caption."""
    table = _build_table(data)
    column_widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, column_widths)).rstrip() for cells in table]
    return "\n".join([*lines, _format_caption(data)])


def plot_summary(data: ReportData, axes: Any, x: str | None, y: str | None) -> Any:
    """Plot the summary column `y` against `x` on `axes`, with the defaults of `Sweep.plot`. Return the axes."""
    from rage.evaluation.frontier import plot_frontier  # matplotlib is slow to import.

    has_goals = bool(data.judge_name)
    default_y = "affinity" if has_goals else next(iter(data.metric_names), "distinct_2")
    x = x or "perplexity"
    y = y or default_y
    validate_plot_columns([x, y], data.metric_names, data.setting_columns, has_goals)
    axes = plot_frontier(data.summary, axes, x=x, y=y)
    label_suffixes = {
        "affinity": f", by {data.judge_name}",
        "perplexity": f" under {data.reference_model_name}",
        "worst_token": f" under {data.reference_model_name}",  # A text's maximum token surprisal.
    }
    for axis, column in ((axes.xaxis, x), (axes.yaxis, y)):
        axis.label.set_text(axis.get_label_text() + label_suffixes.get(column, ""))
    return axes


def validate_plot_columns(
    axis_columns: Sequence[str | None], metric_names: Sequence[str], setting_columns: Sequence[str], has_goals: bool
) -> None:
    """Raise unless each of `axis_columns` is None, a metric of the sweep or one of its hyperparameters."""
    standard_metrics = [name for name in STANDARD_METRICS if has_goals or name not in GOAL_METRICS]
    valid_columns = [*standard_metrics, "median_rank", *metric_names, *setting_columns[1:]]
    for column in filter(None, axis_columns):
        if column not in valid_columns:
            raise ValueError(f"there is no column {column!r} to plot; expected x and y in {', '.join(valid_columns)}")


def save_report(data: ReportData, records: Iterable[Record], path: Path, x: str | None, y: str | None) -> None:
    """Save a sweep's plot of the summary column `y` against `x`, in the format of the suffix of `path`.

    An HTML page also lists a sample of `records`, the generated texts, and links each plotted point to its texts.
    """
    import matplotlib
    from matplotlib.figure import Figure

    suffix = path.suffix.lower()
    if suffix not in REPORT_SUFFIXES:
        raise ValueError(f"path is {path}; it must end in one of {', '.join(REPORT_SUFFIXES)}")
    is_page = suffix == ".html"
    if is_page:
        data = data._replace(summary=[row | {"link": f"#texts-{index}"} for index, row in enumerate(data.summary)])
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    plot_summary(data, figure.subplots(), x, y)
    image = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # TrueType, since publishers reject Type 3 fonts.
        figure.savefig(image, format="svg" if is_page else suffix[1:], dpi=200)
    contents = _render_page(data, records, image.getvalue().decode()).encode() if is_page else image.getvalue()
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(contents)


def _build_table(data: ReportData) -> list[list[str]]:
    """Return a sweep's summary as table cells: the header, then a row per setting (method and hyperparameters).

    Metrics that no row has are omitted.
    """
    formats = COLUMN_FORMATS | {name: ColumnFormat(name, "z.3g", shows_interval=True) for name in data.metric_names}
    metric_columns = [column for column in formats if any(column in row for row in data.summary)]
    header = [column.replace("temperature", "T") for column in data.setting_columns]
    header += [formats[column].title for column in metric_columns]
    table = [header]
    for row in data.summary:
        setting_cells = [_format_setting_value(row[column]) for column in data.setting_columns]
        table.append(setting_cells + [_format_metric_cell(row, column, formats[column]) for column in metric_columns])
    return table


def _format_metric_cell(row: Record, column: str, column_format: ColumnFormat) -> str:
    """Format `row[column]` as "mean [low, high]", "mean" or "". "loops" gets an asterisk in a looping row."""
    mean, low, high = (
        format(row[key], column_format.format_spec) if key in row else ""
        for key in (column, f"{column}_low", f"{column}_high")
    )
    if low and column_format.shows_interval:
        return f"{mean} [{low}, {high}]"
    return f"{mean} *" if column == "loops" and row["looping"] else mean


def _format_setting_value(value: Any) -> str:
    """Format a method name or a hyperparameter value for a table cell."""
    if value is None:
        return ""
    return f"{value:g}" if isinstance(value, float) else str(value)


def _format_caption(data: ReportData) -> str:
    """Return the lines under a sweep's summary table, which name the scoring models and explain the notation."""
    lines = [f"Affinity by {data.judge_name}; bare, without the goal's words."] if data.judge_name else []
    lines.append(f"Perplexity, and the worst token's surprisal, under {data.reference_model_name}.")
    lines.append("In brackets, 95% intervals; * marks settings whose texts loop.")
    return "\n".join(lines)


def _render_page(data: ReportData, records: Iterable[Record], svg: str) -> str:
    """Return an HTML page with the figure `svg`, the summary table, and a sample of `records` for each setting."""
    text_counts = {tuple(row[column] for column in data.setting_columns): row["texts"] for row in data.summary}
    samples = _subsample_records(records, data.setting_columns, text_counts)
    template_source = Path(__file__).with_name("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(template_source)
    return template.render(
        model=data.model_name,
        figure=svg[svg.index("<svg") :].replace(' target="_blank"', ""),  # The links point into the same page.
        caption=_format_caption(data),
        table=_build_table(data),
        settings=[(format_setting(setting), count, samples[setting]) for setting, count in text_counts.items()],
        styles=RANK_STYLES,
        get_style_index=lambda rank: RANK_STYLES.index(get_rank_style(rank)),
    )


def _subsample_records(
    records: Iterable[Record], setting_columns: Sequence[str], text_counts: dict[SweepSetting, int]
) -> dict[SweepSetting, list[Record]]:
    """Select up to `MAX_PAGE_TEXTS_PER_SETTING` evenly spaced records per setting, out of its `text_counts`."""
    samples = collections.defaultdict(list)
    num_seen = collections.Counter[SweepSetting]()
    for record in records:
        setting = tuple(record[column] for column in setting_columns)
        # True whenever num_seen * MAX_PAGE_TEXTS_PER_SETTING / text_count reaches the next integer.
        if num_seen[setting] * MAX_PAGE_TEXTS_PER_SETTING % text_counts[setting] < MAX_PAGE_TEXTS_PER_SETTING:
            samples[setting].append(record)
        num_seen[setting] += 1
    return samples
