"""Sweeps of the default grid."""

import csv
import itertools
import shutil
import zlib

import numpy as np
import pytest
from helpers import make_letter_model
from matplotlib.figure import Figure

import rage
from rage.models.model_directory import BUNDLED_MODELS_DIRECTORY

pytestmark = pytest.mark.usefixtures("fixed_batch_size")
GRID_OPTIONS = {
    "goals": ["山 水", "月"],
    "gammas": [0, 0.05],
    "searches": ["top-k:4", "all"],
    "prompts": ["白日", "春"],
    "max_new_tokens": 6,
}


def count_distinct_characters(texts, goals):
    """A judge that needs no model."""
    return np.array([len(set(text)) for text in texts], float)


def set_max_batch_size(monkeypatch, max_batch_size):
    monkeypatch.setattr("rage.evaluation.record_generator.RecordGenerator.max_batch_size", max_batch_size)


def test_sweep_compiles_once_per_search_type_for_full_batches(tang, traces):
    searches = ["top-k:8", "nucleus:0.5", rage.TopP(0.9), "all"]
    options = {"baseline": False, "max_new_tokens": 3, "temperatures": [0.5, 1], "seeds": [0, 1]}
    result = rage.sweep(
        tang,
        ["山", "水 月"],
        np.linspace(0, 1, 8),
        searches,
        ["白", "白日" * 4],
        judge=count_distinct_characters,
        **options,
    )
    coordinates = [
        tuple(record[key] for key in ("goal", "gamma", "search", "prompt", "temperature", "seed"))
        for record in result.generations()
    ]
    assert len(traces) == 3
    assert len(coordinates) == len(set(coordinates)) == 2 * 8 * 4 * 2 * 2 * 2


def test_sweep_compiles_once_for_all_searches_of_small_grid(tang, traces):
    searches = {"top-k:3": rage.TopK(3), "nucleus:0.5": rage.TopP(0.5), "all": rage.Vocabulary()}
    options = {"rule": "note", "baseline": False, "judge": count_distinct_characters, "max_new_tokens": 5}
    records = list(rage.sweep(tang, "山", 0, list(searches), "白日", **options).generations())
    assert len(traces) == 1
    samplers = [rage.steer(tang, "山", 0, search, rule="note") for search in searches.values()]
    completions = [rage.complete(tang, "白日", sampler, max_new_tokens=5)[0] for sampler in samplers]
    assert [record["tokens"] for record in records] == [completion.tokens for completion in completions]
    assert len({completion.text for completion in completions}) == 3


def test_sweep_record_is_reproducible_with_documented_seed(tang):
    options = {"seeds": 7, "baseline": False, "judge": count_distinct_characters}
    record, _ = rage.sweep(tang, "山", 0.05, ["top-k:3", "all"], "白日", **options).generations()
    seed = zlib.crc32("山\0白日".encode(), 7)
    (expected,) = rage.complete(tang, "白日", rage.steer(tang, "山", 0.05, "top-k:3"), seed=seed)
    assert record["tokens"] == expected.tokens


def test_sweep_removes_temporary_directory_on_error_and_with_result(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    lm = make_letter_model(np.eye(2), "ab")
    options = {"prompts": "a", "methods": {"greedy": rage.Greedy()}, "max_new_tokens": np.int64(2)}
    with pytest.raises(ZeroDivisionError):
        rage.sweep(lm, **options, metrics={"failing": lambda records: 1 / 0})
    assert not list(tmp_path.iterdir())
    result = rage.sweep(lm, **options)
    assert [record["text"] for record in result.generations()] == ["aa"]
    del result
    assert not list(tmp_path.iterdir())


def test_evaluate_accepts_arrays_of_strings():
    lm = make_letter_model(np.full((2, 2), 0.5), "ab")
    assert rage.evaluate(lm, np.array(["ab", "b"]), np.array(["a", "b"]))["perplexity"] == pytest.approx(2)


def test_sweep_writes_reports_if_all_texts_are_empty(tang, tmp_path):
    finished_poem = "白日长春远，江山独未归。不怜江上远，不是一人归。"
    result = rage.sweep(tang, "山", 1, "all", finished_poem, temperatures=0, fluency=tang, out=tmp_path)
    assert [record["text"] for record in result.generations()] == ["", ""]
    assert "[" not in str(result)
    assert (tmp_path / "frontier.png").exists()


@pytest.mark.parametrize("rule", ["future", "note"])
def test_sweep_applies_per_row_hyperparameters(tang, rule):
    options = {"prompts": ["白日"], "rule": rule, "baseline": False, "max_new_tokens": 6}
    options["judge"] = count_distinct_characters
    result = rage.sweep(tang, ["山", "月"], [0, 0.03], ["nucleus:0.3", "nucleus:0.9"], **options)
    for record in result.generations():
        (expected,) = rage.sweep(tang, record["goal"], [record["gamma"]], [record["search"]], **options).generations()
        assert record["tokens"] == expected["tokens"]
        if rule == "note":
            search = rage.TopP(float(record["search"].removeprefix("nucleus:")))
            sampler = rage.steer(tang, record["goal"], record["gamma"], search, rule=rule)
            assert record["tokens"] == rage.complete(tang, "白日", sampler, max_new_tokens=6)[0].tokens


def test_sweep_with_hint_at_temperature_0_matches_steer_and_scores_without_hint(mini):
    options = {"hint": True, "temperatures": 0, "baseline": False, "max_new_tokens": 6}
    (record,) = rage.sweep(
        mini, "planet", 0.03, "all", "It was", judge=count_distinct_characters, **options
    ).generations()
    sampler = rage.steer(mini, "planet", 0.03, hint=True, temperature=0)
    assert record["text"] == rage.complete(mini, "It was", sampler, max_new_tokens=6)[0].text
    (log_probs,) = rage.text_log_probs(mini, record["text"], "It was")
    assert record["surprisal"] == pytest.approx(-log_probs.sum(), rel=1e-4)


def test_sweep_summary_matches_records(tang, tmp_path):
    result = rage.sweep(tang, **GRID_OPTIONS, judge=count_distinct_characters, out=tmp_path)
    with (tmp_path / "summary.csv").open() as file:
        csv_rows = list(csv.DictReader(file))
    assert len(csv_rows) == 5
    for row, csv_row in zip(result.summary, csv_rows, strict=True):
        setting = row["search"], row["gamma"]
        records = [record for record in result.generations() if (record["search"], record["gamma"]) == setting]
        log_probs = np.concatenate([record["log_probs"] for record in records])
        ranks = np.concatenate([record["ranks"] for record in records])
        assert row["affinity"] == pytest.approx(np.mean([len(set(record["text"])) for record in records]))
        assert float(csv_row["perplexity"]) == pytest.approx(np.exp(-log_probs.mean()), rel=1e-4)
        assert row["in_top_8"] == pytest.approx(np.mean(ranks <= 8))
        assert row["perplexity_low"] <= row["perplexity"] <= row["perplexity_high"]
    assert (tmp_path / "frontier.png").read_bytes().startswith(b"\x89PNG")


def test_sweep_resumes_after_interrupt_only_with_same_settings(tang, tmp_path, monkeypatch):
    set_max_batch_size(monkeypatch, 8)
    call_counter = itertools.count()

    def interrupt_third_call(texts, goals):
        if next(call_counter) == 2:
            raise KeyboardInterrupt
        return count_distinct_characters(texts, goals)

    options = GRID_OPTIONS | {"judge": interrupt_third_call}
    directory = tmp_path / "interrupted"
    records_path = directory / "generations.jsonl"
    with pytest.raises(KeyboardInterrupt):
        rage.sweep(tang, **options, out=directory)
    assert len(records_path.read_bytes().splitlines()) == 12
    records_path.write_bytes(records_path.read_bytes()[:-30])
    assert len(list(rage.Sweep(directory).generations())) == 11
    rage.sweep(tang, **options, out=directory)
    rage.sweep(tang, **options, out=directory)
    assert next(call_counter) == 7, "expected one judge call per resume check, and none for finished batches"
    expected = [record["tokens"] for record in rage.sweep(tang, **options, out=tmp_path / "reference").generations()]
    with pytest.raises(ValueError, match=r"other settings \(gammas\)"):
        rage.sweep(tang, **options | {"gammas": [1]}, out=directory)
    assert [record["tokens"] for record in rage.Sweep(directory).generations()] == expected


def test_sweep_resumes_with_moved_model_and_different_batch_size(tmp_path, monkeypatch):
    class UnnamedJudge:
        __call__ = staticmethod(count_distinct_characters)

    judges = [UnnamedJudge(), UnnamedJudge()]  # Their reprs hold different addresses, as in two processes.

    def run_sweep(machine_name):
        lm = rage.load(shutil.copytree(BUNDLED_MODELS_DIRECTORY / "tang", tmp_path / machine_name / "model"))
        result = rage.sweep(lm, **GRID_OPTIONS, judge=judges.pop(), out=tmp_path / "out")
        assert [row["gamma"] for row in result.summary] == [None, 0, 0.05, 0, 0.05]
        keys = "search", "gamma", "goal", "prompt", "text"
        return sorted(str([record[key] for key in keys]) for record in result.generations())

    expected = run_sweep("first")
    records_path = tmp_path / "out/generations.jsonl"
    records_path.write_bytes(b"\n".join(records_path.read_bytes().splitlines(keepends=True)[::-3]))
    set_max_batch_size(monkeypatch, 3)
    assert run_sweep("second") == expected


def test_reports_escape_formulas_and_mathtext(tang, tmp_path):
    def judge(texts, goals):
        return count_distinct_characters(texts, goals)

    name = r"=1+1 $\nosuchsymbol$"
    judge.__name__ = name
    result = rage.sweep(tang, **GRID_OPTIONS, judge=judge, out=tmp_path)
    assert ",=" not in (tmp_path / "summary.csv").read_text()
    figure = Figure()
    axes = rage.plot_frontier([row | {"search": name, "looping": True} for row in result.summary], figure.subplots())
    rage.plot_distribution([1.0, 0], lambda _: name, figure.add_subplot())
    figure.draw_without_rendering()
    assert [text.get_text() for text in axes.get_legend().get_texts()] == [name, "texts loop"]
