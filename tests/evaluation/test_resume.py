"""A stored sweep resumes only if its records are reproducible. Each modification here simulates another release."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rage
from rage.steering import goal_states

pytestmark = pytest.mark.usefixtures("fixed_batch_size")
GRID_OPTIONS = {
    "goals": ["山 水", "月"],
    "gammas": [0, 0.05],
    "searches": "all",
    "rule": "future",
    "prompts": ["白日", "春"],
    "max_new_tokens": 6,
}


def create_judge(score_text):
    """Return a judge that ignores the goals. Its name does not depend on `score_text`."""
    return lambda texts, _: np.array([score_text(text) for text in texts], float)


def count_distinct_characters(text):
    return len(set(text))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def simulate_killed_run(directory, transform_record=lambda record: record, device=None):
    """Transform the stored records and truncate the last. A `device` marks the run as one in low precision there."""
    lines = [json.dumps(transform_record(record)) + "\n" for record in rage.Sweep(directory).generations()]
    (directory / "generations.jsonl").write_text("".join(lines)[:-30])
    if device:
        manifest = json.loads((directory / "sweep.json").read_bytes())
        (directory / "sweep.json").write_text(json.dumps(manifest | {"device": device, "float32": False}))


def assert_resume_rejected(directory, message, run_sweep):
    """Assert that `run_sweep(directory)` raises a one-line error that matches `message`, and changes no file."""
    original_files = read_files(directory)
    with pytest.raises(ValueError, match=f"cannot resume.*{message}") as error_info:
        run_sweep(directory)
    assert "\n" not in str(error_info.value)
    assert read_files(directory) == original_files


@pytest.fixture(scope="module")
def run_sweep(tang):
    def run_grid(output_directory, score_text=count_distinct_characters):
        return rage.sweep(tang, **GRID_OPTIONS, judge=create_judge(score_text), fluency=tang, out=output_directory)

    return run_grid


@pytest.fixture(scope="module")
def finished_directory(run_sweep, tmp_path_factory):
    return run_sweep(tmp_path_factory.mktemp("finished")).folder


@pytest.fixture
def directory(finished_directory, tmp_path):
    return shutil.copytree(finished_directory, tmp_path / "sweep")


@pytest.mark.parametrize("is_finished", [False, True])
def test_resume_rejects_changed_judge_with_same_name(directory, run_sweep, is_finished):
    if not is_finished:
        simulate_killed_run(directory)
    assert_resume_rejected(
        directory, "the judge returns", lambda out: run_sweep(out, lambda text: count_distinct_characters(text) + 0.5)
    )


def test_resume_rejects_format_1_state_judge_and_keeps_its_metrics(tang, tmp_path):
    def run_format_1_grid(out):
        return rage.sweep(tang, "山", [0, 0.05], "all", ["白日", "春"], max_new_tokens=4, rule="future", out=out)

    directory = shutil.copytree(Path(__file__).parents[1] / "fixtures/sweep_v1", tmp_path / "sweep")
    assert_resume_rejected(directory, r"the judge returns .* stored value is 0\.639", run_format_1_grid)
    assert rage.Sweep(directory).summary[0]["affinity"] == pytest.approx((0.63916 + 0.77961) / 2, abs=1e-4)


@pytest.mark.parametrize("device", [None, "TPU v4"])
def test_resume_rejects_changed_encoding_of_single_prompt(directory, run_sweep, monkeypatch, device):
    simulate_killed_run(directory, device=device)
    encode_prompt = rage.LanguageModel.encode_prompt
    monkeypatch.setattr(
        rage.LanguageModel, "encode_prompt", lambda lm, prompt: encode_prompt(lm, prompt.replace("春", "春，"))
    )
    assert_resume_rejected(directory, "log_probs for prompt '春'", run_sweep)


@pytest.mark.parametrize("device", [None, "TPU v4"])
def test_resume_rejects_extra_token_in_single_goal(directory, run_sweep, monkeypatch, device):
    simulate_killed_run(directory, device=device)
    tokenize_goal = goal_states.tokenize_goal
    monkeypatch.setattr(goal_states, "tokenize_goal", lambda lm, goal: tokenize_goal(lm, goal.replace("月", "，月")))
    assert_resume_rejected(directory, "goal '月'", run_sweep)


def test_resume_rejects_changed_surprisal(directory, run_sweep):
    def increase_surprisal(record):
        return record | {"surprisal": record["surprisal"] + 2} if record["prompt"] == "春" else record

    simulate_killed_run(directory, increase_surprisal)
    assert_resume_rejected(directory, "surprisal for prompt '春'", run_sweep)


def test_resume_rejects_changed_detokenization(tang, tmp_path):
    def run_grid(out):
        return rage.sweep(tang, **GRID_OPTIONS, judge=create_judge(len), out=out)

    run_grid(tmp_path)
    simulate_killed_run(tmp_path, lambda record: record | {"text": record["text"].replace("，", "\ufffd")})
    assert_resume_rejected(tmp_path, "detokenize to", run_grid)


@pytest.mark.parametrize(("device", "error"), [(None, 1e-3), ("TPU v4", 0.2)])
def test_resume_accepts_rounding_error(finished_directory, directory, run_sweep, device, error):
    def add_rounding_error(record):
        record |= {key: np.add(record[key], error).tolist() for key in ("log_probs", "sampler_log_probs", "surprisal")}
        return record | {"affinity": record["affinity"] * 1.001}

    simulate_killed_run(directory, add_rounding_error, device)
    expected = [record["tokens"] for record in rage.Sweep(finished_directory).generations()]
    assert [record["tokens"] for record in run_sweep(directory).generations()] == expected


def test_resume_accepts_different_token_at_near_tie(tang, directory, run_sweep):
    def replace_last_token(record):
        if (record["goal"], record["prompt"], record["gamma"]) != ("月", "白日", 0.05):
            return record
        text = record["text"][:-1] + "酒"
        (log_probs,) = rage.text_log_probs(tang, [text], ["白日"])
        return record | {
            "text": text,
            "tokens": tang.tokenizer.encode(text, bare=True),
            "log_probs": log_probs.tolist(),
            "surprisal": -log_probs.sum(),
            "affinity": count_distinct_characters(text),
        }

    simulate_killed_run(directory, replace_last_token, "TPU v4")
    assert sum(record["text"].endswith("酒") for record in run_sweep(directory).generations()) == 1
