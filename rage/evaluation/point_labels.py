"""Positions the labels of plotted points so that they overlap neither the data nor each other."""

import itertools
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.path import Path
from matplotlib.text import Annotation
from matplotlib.transforms import Bbox

from rage.evaluation.plots import get_text_style

# The candidate offsets from a point to its label, in order of preference. Lengths are in typographic points.
LABEL_DISTANCES = 10, 15, 22, 31, 42, 56
LABEL_ANGLES = np.radians([45, 135, -45, -135, 20, 160, -20, -160, 70, 110, -70, -110, 0, 180, 90, -90])
MAX_DISTANCE_WITHOUT_LEADER_LINE = LABEL_DISTANCES[1] + 1
FONT_SIZE = 7
MARKER_RADIUS = 4.5


class PointLabelLayout(Artist):
    """An invisible artist that moves each label to the nearest free position, or hides it if there is none.

    Display coordinates are known only at draw time, so the layout is computed in `draw`.
    """

    zorder = 0  # `draw` must run before the labels are drawn.

    def __init__(self) -> None:
        super().__init__()
        self.labels: list[Annotation] = []
        self.set_in_layout(False)

    def add_label(self, axes: Axes, text: str, point: tuple[float, float], color: Any) -> None:
        """Annotate `point`, in data coordinates, with `text`. `draw` later sets the label's offset from the point."""
        leader_line = {"arrowstyle": "-", "color": color, "linewidth": 0.4, "shrinkA": 0, "shrinkB": 3}
        style = {"size": FONT_SIZE, "color": color, "ha": "center", "va": "center", "in_layout": False}
        label = axes.annotate(
            text, point, (0, 0), textcoords="offset points", arrowprops=leader_line, **style, **get_text_style()
        )
        self.labels.append(label)

    def draw(self, renderer: Any) -> None:
        """Move each label to the nearest position that overlaps no line, marker or earlier label, or else hide it.

        matplotlib calls this before it draws the labels. A distant label gets a leader line to its point.
        """
        axes: Any = self.axes
        line_paths: list[Path] = []
        occupied_boxes: list[Bbox] = []
        marker_radius = MARKER_RADIUS * renderer.points_to_pixels(1)
        for line in axes.lines:
            path = line.get_transform().transform_path(line.get_path())
            if line.get_linestyle() != "None":
                line_paths.append(path)
            if line.get_marker() != "None":
                occupied_boxes += [Bbox([vertex, vertex]).padded(marker_radius) for vertex in path.vertices]
        for label in self.labels:
            position = _find_free_position(label, renderer, axes, occupied_boxes, line_paths)
            label.set_visible(position is not None)
            if position is not None:
                offset, box = position
                label.xyann = float(offset[0]), float(offset[1])
                has_leader_line = np.hypot(*offset) > MAX_DISTANCE_WITHOUT_LEADER_LINE
                label.arrow_patch.set_visible(has_leader_line)  # type: ignore[union-attr]
                occupied_boxes.append(box)


def _find_free_position(
    label: Annotation, renderer: Any, axes: Any, occupied_boxes: list[Bbox], line_paths: list[Path]
) -> tuple[np.ndarray, Bbox] | None:
    """Find the first candidate position of `label` inside `axes` that avoids `occupied_boxes` and `line_paths`.

    Returns:
        The label's offset from its point, in typographic points, and its bounding box in pixels; or None.
    """
    pixels_per_point = renderer.points_to_pixels(1)
    width, height, _ = renderer.get_text_width_height_descent(label.get_text(), label.get_fontproperties(), False)
    half_size = np.array([width, max(height, FONT_SIZE * pixels_per_point)]) / 2 + pixels_per_point
    anchor = axes.transData.transform(label.xy)
    for distance, angle in itertools.product(LABEL_DISTANCES, LABEL_ANGLES):
        offset = distance * np.array([np.cos(angle), np.sin(angle)])
        center = anchor + pixels_per_point * offset
        box = Bbox([center - half_size, center + half_size])
        is_inside = axes.bbox.contains(*box.min) and axes.bbox.contains(*box.max)
        if not is_inside or box.count_overlaps(occupied_boxes):
            continue
        if not any(path.intersects_bbox(box, filled=False) for path in line_paths):
            return offset, box
    return None
