import numpy as np
import pytest
from helpers import safe_log
from matplotlib.figure import Figure
from matplotlib.text import Text

import rage
from rage.evaluation.plots import _find_chinese_fonts


@pytest.mark.parametrize(
    ("filter_options", "expected_title", "expected_bar_counts"),
    [
        ({"k": 3, "p": 0.7}, "T = 1; top-k keeps 3; top-p keeps 2", {"kept": 2, "top-k only": 1, "cut": 1}),
        ({"p": 0.7}, "T = 1; top-p keeps 2", {"kept": 2, "cut": 2}),
        ({}, "T = 1", {"kept": 4}),
    ],
)
def test_plot_distribution_groups_tokens_by_filter(filter_options, expected_title, expected_bar_counts):
    axes = Figure().subplots()
    assert rage.plot_distribution(safe_log([0.15, 0.5, 0.05, 0.3]), str, axes, **filter_options) is axes
    assert axes.get_title() == expected_title
    assert {container.get_label(): len(container) for container in axes.containers} == expected_bar_counts
    np.testing.assert_allclose([bar.get_height() for bar in axes.patches], [0.5, 0.3, 0.15, 0.05], atol=1e-6)


@pytest.mark.filterwarnings("error:Glyph")
def test_plot_distribution_renders_chinese_labels():
    if not _find_chinese_fonts():
        pytest.skip("no Chinese font is installed")
    axes = rage.plot_distribution([1.0, 0], "东 ".__getitem__, Figure().subplots())
    axes.figure.draw_without_rendering()
    assert [label.get_text() for label in axes.get_xticklabels()] == ["东", "␣"]


@pytest.mark.parametrize("seed", range(3))
def test_plot_frontier_labels_and_legend_do_not_overlap_data(seed):
    curves = np.random.default_rng(seed).uniform(1, 2, (3, 5, 2))
    summary = [
        {
            "method": f"method {method_index}",
            "strength": point_index / 100,
            "a": x,
            "b": y,
            "b_low": y - 0.1,
            "b_high": y + 0.1,
            "looping": False,
        }
        for method_index, points in enumerate(curves)
        for point_index, (x, y) in enumerate(points)
    ]
    axes = rage.plot_frontier(summary, Figure(figsize=(7, 4.4), layout="constrained").subplots(), x="a", y="b")
    axes.figure.draw_without_rendering()
    label_boxes = [Text.get_window_extent(label) for label in axes.texts if label.get_visible()]
    line_paths = [axes.transData.transform_path(line.get_path()) for line in axes.lines]
    assert len(label_boxes) == 15
    for box in [*label_boxes, axes.get_legend().get_window_extent()]:
        assert box.count_overlaps([other_box for other_box in label_boxes if other_box is not box]) == 0
        assert not any(path.intersects_bbox(box, filled=False) for path in line_paths)
