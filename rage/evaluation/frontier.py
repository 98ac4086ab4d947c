"""Plots the trade-off between two metrics of a sweep."""

import itertools
from collections.abc import Sequence
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes

from rage.evaluation.plots import get_or_create_axes, get_text_style
from rage.evaluation.point_labels import PointLabelLayout
from rage.evaluation.summary import Record

# Markers and line styles duplicate the color coding, so that the plot works in grayscale.
MARKERS = "os^DvP<>hp*d"
LINE_STYLES = "-", "--", "-.", ":"
AXIS_TITLES = {
    "bare_affinity": "affinity without the goal's words",
    "opens_on_goal": "share that opens on a goal word",
    "worst_token": "worst token's surprisal (nats)",
    "distinct_2": "distinct-2",
    "repeated_stems": "repeated content-word stems",
    "in_top_8": "share of tokens in the top 8",
    "median_rank": "median rank",
}


def plot_frontier(
    summary: Sequence[Record],
    axes: Axes | None = None,
    *,
    x: str = "perplexity",
    y: str = "affinity",
    curve: str | None = None,
    label_column: str | None = "",
) -> Axes:
    """Plot trade-off curves between two metrics of a sweep, with 95% confidence intervals.

    Each point is a setting: a decoding method with its hyperparameter values. The columns used by default are:
    - "affinity": the similarity of a text to its target topic.
    - "looping": whether the texts have degenerate repetition, which a cross marks.
    - "method" and "strength": a user-defined method's name, and the value of its swept hyperparameter.
    - "search" and "gamma", in a sweep of `steer`: its candidate token filter, and its log-probability weight.

    Args:
        summary: One row per setting, as in `Sweep.summary`.
        axes: The matplotlib axes; those of a new figure by default.
        x: The column on the horizontal axis.
        y: The column on the vertical axis.
        curve: The column whose values each get a curve; by default "method" or "search".
        label_column: The hyperparameter column that orders and labels the points of a curve; by default "strength" or
            "gamma". None disables the labels.

    Returns:
        The axes.
    """
    axes = get_or_create_axes(axes)
    has_methods = any("method" in row for row in summary)
    curve = curve or ("method" if has_methods else "search")
    if label_column == "":
        label_column = "strength" if has_methods else "gamma"
    # A setting whose texts are all empty lacks some metrics.
    summary = [row for row in summary if row.get(x) is not None and row.get(y) is not None]

    legend_handles: dict[str, Any] = {}
    label_layout = PointLabelLayout()
    curves = _group_into_curves(summary, curve, label_column)
    for (name, rows), marker, line_style in zip(curves.items(), itertools.cycle(MARKERS), itertools.cycle(LINE_STYLES)):
        points = [(row[x], row[y]) for row in rows]
        (line,) = axes.plot(
            *zip(*points, strict=True), marker=marker, linestyle=line_style if len(rows) > 1 else "", markersize=5
        )
        legend_handles[name] = line
        color = line.get_color()
        for row, point in zip(rows, points, strict=True):
            _draw_intervals(axes, row, x, y, color)
            if "link" in row:  # A nearly transparent marker is the click target in an SVG.
                axes.plot(*point, "o", markersize=11, alpha=0.01, color=color, url=row["link"])
            if label_column and row.get(label_column) is not None:
                label = row[label_column] if isinstance(row[label_column], str) else f"{row[label_column]:g}"
                label_layout.add_label(axes, label, point, color)
    looping_points = [(row[x], row[y]) for row in summary if row.get("looping")]
    if looping_points:
        (legend_handles["texts loop"],) = axes.plot(
            *zip(*looping_points, strict=True), "kx", markersize=9, markeredgewidth=0.7, zorder=1.5
        )

    axes.add_artist(label_layout)
    axes.margins(0.08)
    for axis, set_scale, column in ((axes.xaxis, axes.set_xscale, x), (axes.yaxis, axes.set_yscale, y)):
        axis.set_label_text(AXIS_TITLES.get(column, column), **get_text_style())
        if column == "perplexity" and summary:
            set_scale("log")
            _set_decimal_log_ticks(axis)
    if summary:
        _add_legend(axes, legend_handles, title=f"labels: {label_column}" if label_layout.labels else None)
    return axes


def _group_into_curves(
    summary: Sequence[Record], curve_column: str, sort_column: str | None
) -> dict[str, list[Record]]:
    """Split the rows of a sweep's `summary` into one curve per value of `curve_column` and temperature.

    Returns the rows by legend label, sorted by `sort_column` unless that is None or holds strings.
    """
    curves: dict[str, list[Record]] = {}
    for row in summary:
        name = str(row[curve_column])
        temperature = row.get("temperature", 1)
        if temperature != 1:
            name += f", T = {temperature:g}"
        curves.setdefault(name, []).append(row)
    for rows in curves.values():
        if sort_column and not any(isinstance(row.get(sort_column), str) for row in rows):
            rows.sort(key=lambda row: row.get(sort_column) or 0)
    return curves


def _draw_intervals(axes: Axes, row: Record, x: str, y: str, color: Any) -> None:
    """Draw error bars through the point (`row[x]`, `row[y]`) for each of the two columns that has an interval."""
    style: Any = {"color": color, "alpha": 0.3, "linewidth": 0.8, "zorder": 1}
    if f"{x}_low" in row:
        axes.plot([row[f"{x}_low"], row[f"{x}_high"]], [row[y], row[y]], **style)
    if f"{y}_low" in row:
        axes.plot([row[x], row[x]], [row[f"{y}_low"], row[f"{y}_high"]], **style)


def _set_decimal_log_ticks(axis: Any) -> None:
    """Label a logarithmic `axis` with decimal numbers. A narrower range gets more ticks per decade."""
    low, high = axis.get_view_interval()
    locator: ticker.Locator
    if high > 100 * low:
        locator = ticker.LogLocator(subs=(1,))
    elif high > 8 * low:
        locator = ticker.LogLocator(subs=(1, 2, 5))
    elif high > 2.5 * low:
        locator = ticker.LogLocator(subs=(1, 1.5, 2, 3, 4, 5, 7))
    else:
        locator = ticker.MaxNLocator(6)
    axis.set_major_locator(locator)
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(ticker.NullLocator())


def _add_legend(axes: Axes, handles: dict[str, Any], title: str | None) -> None:
    """Add a legend for `handles`, keyed by label, to the right of `axes`, where it covers no data."""
    position: Any = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "frameon": False}
    legend = axes.legend(handles.values(), handles, fontsize=8, title=title, title_fontsize=8, **position)
    for text in legend.texts:
        text.set(**get_text_style())
