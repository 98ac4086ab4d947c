import csv
import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest

EXPERIMENTS_DIRECTORY = Path(__file__).parent.parent / "experiments"


@pytest.fixture
def common(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXPERIMENTS_DIRECTORY)
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("common")


@pytest.fixture
def topic_benchmark(common):
    return importlib.import_module("topic_benchmark")


def test_cache_on_disk_reuses_result_of_same_key(common):
    results = [
        common.cache_on_disk("a", {"gamma": gamma}, lambda index=index: index)
        for index, gamma in enumerate([0.1, 0.2, 0.1])
    ]
    assert results == [0, 1, 0]


@pytest.mark.parametrize("edited_file", ["steering/costs.py", "tang/rage.json", "tang/world/_METADATA", "frontier.py"])
def test_cache_on_disk_is_invalidated_by_source_change(common, monkeypatch, tmp_path, edited_file):
    ((root, pattern),) = (
        (root, pattern) for root, pattern in common.SOURCE_PATTERNS if root / edited_file in root.glob(pattern)
    )
    copied_path = tmp_path / "code" / edited_file
    copied_path.parent.mkdir(parents=True)
    shutil.copy(root / edited_file, copied_path)
    monkeypatch.setattr(common, "SOURCE_PATTERNS", [(tmp_path / "code", pattern)])
    monkeypatch.setattr(common, "compute_code_digest", common.compute_code_digest.__wrapped__)
    assert [common.cache_on_disk("a", [], lambda value=value: value) for value in (1, 2)] == [1, 1]
    copied_path.write_bytes(copied_path.read_bytes() + b"\n")
    assert common.cache_on_disk("a", [], lambda: 3) == 3


def test_select_best_setting_ignores_unsteered_and_infeasible_rows(topic_benchmark):
    values = [
        (None, 9, 30, 0.95),
        ("repetitive", 8, 30, 0.5),
        ("disfluent", 7, 50, 0.95),
        ("feasible", 1, 30, 0.95),
        ("best", 2, 40, 0.9),
    ]
    rows = [dict(zip(("setting", "success", "perplexity", "dist_3"), row, strict=True)) for row in values]
    assert topic_benchmark.select_best_setting(rows, 40) == "best"
    with pytest.raises(SystemExit, match="no steered setting"):
        topic_benchmark.select_best_setting(rows[:3], 40)


def test_success_interval_does_not_narrow_with_repeated_texts(topic_benchmark):
    texts = {"sky": "Rain, rain and snow.", "sea": "Rain on land."}
    records = [{"topic": topic, "text": text, "perplexity": 5} for topic, text in texts.items()] * 200
    row = topic_benchmark.summarize_benchmark(records, {"sky": ["rain", "Snow"], "sea": ["wave"]})
    # A resample of two topics picks either one twice with probability 1/4.
    assert [row[name] for name in ("sky", "sea", "success", "success_low", "success_high")] == [2, 0, 1, 0, 2]
    assert row["dist_3"] == pytest.approx((2 / 800 + 1 / 600) / 2)


def test_published_intervals_match_per_topic_means(topic_benchmark):
    with (EXPERIMENTS_DIRECTORY / "results/topic_benchmark.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["texts"] == "420"]
    assert len(rows) == 2
    for row in rows:
        means = np.array(list(row.values())[7:14], float)
        assert topic_benchmark.summarize_success(60 * means, [60] * 7) == pytest.approx(
            {name: float(row[name]) for name in ("success", "success_low", "success_high")}, abs=1e-4
        )
