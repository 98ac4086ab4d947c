"""A sweep's row depends on its method alone, and a stored sweep resumes only with the same methods."""

import dataclasses
import json
import os
import shutil
from datetime import datetime
from pathlib import Path

import pytest

import rage
from rage.cli import main
from rage.evaluation.resume import FLOAT32_TOLERANCES, LOW_PRECISION_TOLERANCES, get_tolerances
from rage.evaluation.storage import MANIFEST_FILENAME, RECORDS_FILENAME
from rage.models.model_directory import BUNDLED_MODELS_DIRECTORY

pytestmark = pytest.mark.usefixtures("fixed_batch_size")
OPTIONS = {"prompts": ["It was", "Last week the"], "max_new_tokens": 5}
HINTED = rage.Hinted(rage.Greedy(), "planet")
CONVERSATION = [{"role": "user", "content": "Why?"}]
TEMPLATE = '{{ strftime_now("%d %b %Y") }} {{ persona }}\nQ: {{ messages[0].content }}\nA:'


@pytest.fixture(autouse=True)
def skip_reports(monkeypatch):
    monkeypatch.setattr(rage.Sweep, "write_reports", lambda _: None)


@pytest.fixture(scope="module")
def chat_model(mini):
    return dataclasses.replace(mini, tokenizer=rage.Tokenizer(mini.tokenizer.backend, {"chat_template": TEMPLATE}))


def complete_chat(lm, method, variables, **options):
    """Greedy completion of `CONVERSATION`, with the topic prompt inserted manually if `method` is "hinted"."""
    message = "Topic: planet.\n\nWhy?" if method == "hinted" else "Why?"
    return rage.complete(lm, lm.tokenizer.chat(message, **variables), rage.Greedy(), **options)[0]


def drop_last_record(directory):
    path = directory / RECORDS_FILENAME
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))


def convert_to_format_2(directory, **changed_settings):
    manifest = rage.Sweep(directory).manifest
    manifest = {key: manifest[key] for key in ("settings", "versions", "device")} | {"format": 2}
    manifest["settings"] |= changed_settings
    (directory / MANIFEST_FILENAME).write_text(json.dumps(manifest))


def set_current_time(monkeypatch, time):
    class FixedClock(datetime):
        now = staticmethod(lambda: time)

    monkeypatch.setattr("rage.evaluation.sweep.datetime", FixedClock)


def test_sweep_rejects_changed_method_with_identical_texts(mini, tmp_path):
    rage.sweep(mini, **OPTIONS, methods={"greedy": rage.Greedy(rage.TopP(0.9))}, out=tmp_path)
    with pytest.raises(ValueError, match=r"method 'greedy', TopP\.p is 0\.8, but the stored value is 0\.9"):
        rage.sweep(mini, **OPTIONS, methods={"greedy": rage.Greedy(rage.TopP(0.8))}, out=tmp_path)


def test_sweep_format_2_rejects_method_that_changes_one_token(mini, tmp_path):
    options = {"prompts": [f"In {year} the" for year in range(1900, 1912)], "max_new_tokens": 5, "out": tmp_path}
    records = list(rage.sweep(mini, **options, methods={"greedy": rage.Greedy()}).generations())
    convert_to_format_2(tmp_path)
    rage.sweep(mini, **options, methods={"greedy": rage.Greedy()})
    records[-1]["sampler_log_probs"][-1] -= 1
    (tmp_path / RECORDS_FILENAME).write_text("".join(json.dumps(record) + "\n" for record in records))
    with pytest.raises(ValueError, match="method greedy"):
        rage.sweep(mini, **options, methods={"greedy": rage.Greedy()})


def test_sweep_rows_are_independent_of_hinted_method(mini):
    # A stop string makes the text shorter than its tokens, so scoring the text would give another perplexity.
    options = OPTIONS | {"stop": "e"}
    methods = {"greedy": rage.Greedy()}
    greedy_result = rage.sweep(mini, **options, methods=methods)
    mixed_result = rage.sweep(mini, **options, methods=methods | {"hinted": HINTED})
    assert mixed_result.summary[0] == greedy_result.summary[0]
    for record in mixed_result.generations():
        scores = rage.score(mini.model, *rage.pad_left([mini.encode(record["prompt"]) + record["tokens"]]))
        expected = -float(scores.log_probs[0, -len(record["tokens"]) :].sum())
        assert record["surprisal"] == pytest.approx(expected, abs=1e-3)


def test_sweep_format_2_with_hints_keeps_its_perplexity_definition(mini, tmp_path):
    options = OPTIONS | {"stop": "e", "methods": {"hinted": HINTED, "greedy": rage.Greedy()}, "out": tmp_path}
    expected = [row["perplexity"] for row in rage.sweep(mini, **options, fluency=mini).summary]
    convert_to_format_2(tmp_path, fluency_revision=None)
    drop_last_record(tmp_path)
    assert [row["perplexity"] for row in rage.sweep(mini, **options).summary] == pytest.approx(expected, rel=1e-4)


def test_sweep_intervals_are_independent_of_record_order(mini, tmp_path):
    prompts = [f"In {year} the" for year in range(1900, 1912)]
    result = rage.sweep(mini, prompts=prompts, methods={"greedy": rage.Greedy()}, max_new_tokens=5, out=tmp_path)
    path = tmp_path / RECORDS_FILENAME
    path.write_bytes(b"".join(reversed(path.read_bytes().splitlines(keepends=True))))
    assert rage.Sweep(tmp_path).summary == result.summary


@pytest.mark.parametrize("format_version", [2, 3])
def test_sweep_resumes_dated_template_on_later_date(chat_model, tmp_path, monkeypatch, format_version):
    options = {"prompts": [CONVERSATION], "methods": {"hinted": HINTED}, "seeds": [0, 1], "max_new_tokens": 3}
    start_time = datetime(2001, 2, 3, 12)
    set_current_time(monkeypatch, start_time)
    expected = list(rage.sweep(chat_model, **options, fluency=chat_model, out=tmp_path).generations())
    if format_version == 2:
        convert_to_format_2(tmp_path)
        os.utime(tmp_path / MANIFEST_FILENAME, (start_time.timestamp(),) * 2)
    drop_last_record(tmp_path)
    set_current_time(monkeypatch, datetime(2019, 11, 25))
    resumed = list(rage.sweep(chat_model, **options, fluency=chat_model, out=tmp_path).generations())
    assert resumed[-1]["prompt"].startswith("03 Feb 2001")
    assert resumed[-1]["log_probs"] == pytest.approx(expected[-1]["log_probs"], abs=1e-4)
    completion = complete_chat(chat_model, "hinted", {"strftime_now": start_time.strftime}, max_new_tokens=3)
    assert resumed[-1]["log_probs"] == pytest.approx(completion.log_probs, abs=1e-4)


def test_sweep_chat_prompts_match_complete(chat_model):
    variables = {"persona": "You are a pirate.", "strftime_now": lambda _: "Monday"}
    options = {"max_new_tokens": 4, "constraints": rage.Including(["ship"])}
    methods = {"greedy": rage.Greedy(), "hinted": HINTED}
    result = rage.sweep(chat_model, prompts=[CONVERSATION], methods=methods, chat_template_kwargs=variables, **options)
    for record in result.generations():
        expected = complete_chat(chat_model, record["method"], variables, **options)
        assert record["prompt"] == "Monday You are a pirate.\nQ: Why?\nA:"
        assert record["tokens"] == expected.tokens
        assert record["log_probs"] == pytest.approx(expected.log_probs, abs=1e-4)


@pytest.mark.parametrize(("variables", "message"), [("a=1", "expected a dict"), ({"a": 1}, "expected conversations")])
def test_sweep_rejects_invalid_chat_template_kwargs(mini, variables, message):
    with pytest.raises(ValueError, match=message):
        rage.sweep(mini, **OPTIONS, chat_template_kwargs=variables)


def test_sweep_command_passes_template_kwargs_and_keeps_default_directory(chat_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rage, "load", lambda *_: dataclasses.replace(chat_model, revision="fixed"))
    Path("prompts.txt").write_text("Why?")
    command = "sweep --model mini --method greedy --chat --prompts prompts.txt --max-new-tokens 3"
    main(command.split())
    (default_directory,) = Path("runs").iterdir()
    assert default_directory.name == "sweep-02595bca"
    main([*command.split(), "--chat-template-kwargs", '{"persona": "Pirate"}'])
    (directory,) = set(Path("runs").iterdir()) - {default_directory}
    assert " Pirate\n" in next(rage.Sweep(directory).generations())["prompt"]


def test_sweep_names_fluency_model_by_decoder(mini, tmp_path):
    shutil.copytree(BUNDLED_MODELS_DIRECTORY / "mini1/world", tmp_path / "world/world")
    manifest = {"format": 1, "figures": {}, "decoder": "mini1", "fingerprint": "780d6a5a2c63cf76"}
    (tmp_path / "world/rage.json").write_text(json.dumps(manifest))
    lm = rage.load(tmp_path / "world")
    options = OPTIONS | {"methods": {"greedy": rage.Greedy()}}
    assert "under mini1." in str(rage.sweep(lm, **options, out=tmp_path / "out"))
    convert_to_format_2(tmp_path / "out", fluency="world")
    drop_last_record(tmp_path / "out")
    assert rage.sweep(lm, **options, out=tmp_path / "out").summary[0]["texts"] == 2


@pytest.mark.parametrize(
    ("manifest", "is_float32", "expected"),
    [
        ({"device": "TPU v4", "float32": True}, True, FLOAT32_TOLERANCES),
        ({"device": "TPU v4"}, True, LOW_PRECISION_TOLERANCES),
        ({"device": "cpu"}, True, FLOAT32_TOLERANCES),
        ({"device": "cpu", "float32": False}, True, LOW_PRECISION_TOLERANCES),
        ({"device": "cpu", "float32": True}, False, LOW_PRECISION_TOLERANCES),
    ],
)
def test_get_tolerances_is_strict_only_if_both_runs_use_float32(manifest, is_float32, expected):
    assert get_tolerances(manifest | {"settings": {}}, is_float32) == expected
