"""Sweeps of user-defined methods and metrics."""

import csv
import dataclasses
import html.parser
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

import rage
from rage.cli import main
from rage.evaluation.metrics import remove_goal_words

pytestmark = pytest.mark.usefixtures("fixed_batch_size")
OPTIONS = {"prompts": ["It was", "Last week the"], "max_new_tokens": 5}


def judge_by_length(texts, goals):
    return np.array([len(text) for text in texts], float)


def count_vowels(records):
    return [sum(map(record["text"].count, "aeiou")) for record in records]


def test_sweep_matches_complete_and_scores_under_unmodified_model(mini):
    sampler = rage.Sample(rage.TopK(10))
    methods = {
        "beams": rage.Beam(2),
        "nucleus": (lambda p: rage.Sample(rage.TopP(p)), [0.3, 0.9]),
        "hinted": lambda goal: rage.Hinted(sampler, goal),
        "guided": (lambda goal, scale: rage.guidance(mini, goal, scale, sampler), [1.5, 3]),
        "nudged": (lambda goal, strength: rage.activation_steering(mini, goal, strength, sampler), [0.5, 2]),
    }

    def build_strategy(name, goal, strength):
        if name == "beams":
            return methods[name]
        if name == "hinted":
            return methods[name](goal)
        factory, _ = methods[name]
        return factory(strength) if name == "nucleus" else factory(goal, strength)

    result = rage.sweep(mini, ["planet", "army"], **OPTIONS, methods=methods, judge=judge_by_length)
    settings = [(row["method"], row["strength"]) for row in result.summary]
    assert settings[:3] == [("beams", None), ("nucleus", 0.3), ("nucleus", 0.9)]
    records = list(result.generations())
    assert len(records) == 8 * 4
    for record in records:
        if record["prompt"] != "It was":
            continue
        strategy = build_strategy(record["method"], record["goal"], record["strength"])
        seed = zlib.crc32(f"{record['goal']}\0It was".encode(), 0)
        assert rage.complete(mini, "It was", strategy, max_new_tokens=5, seed=seed)[0].tokens == record["tokens"]
        if record["method"] != "hinted":
            expected = rage.score(mini.model, *rage.pad_left([mini.encode("It was") + record["tokens"]]))
            np.testing.assert_allclose(record["log_probs"], expected.log_probs[0, -5:], atol=1e-3)
            assert record["ranks"] == expected.ranks[0, -5:].tolist()
        (log_probs,) = rage.text_log_probs(mini, record["text"], "It was", as_written=True)
        assert record["surprisal"] == pytest.approx(-log_probs.sum(), abs=1e-3)
        assert record["worst_token"] == pytest.approx(-log_probs.min(), abs=1e-3)
        assert record["bare_affinity"] == len(remove_goal_words(record["text"], record["goal"]))


def test_sweep_compiles_once_for_all_goals_and_strengths(tang, traces):
    methods = {"steer": (lambda goal, gamma: rage.steer(tang, goal, gamma, rule="note"), np.linspace(0, 1, 4))}
    result = rage.sweep(tang, ["山", "水 月"], prompts="白", methods=methods, judge=judge_by_length, max_new_tokens=3)
    assert len(traces) == 1
    assert len(result.summary) == 4


def test_sweep_without_goals_resumes_only_with_same_methods_and_metrics(mini, tmp_path):
    def run_sweep(scale=1.0, metric=count_vowels):
        methods = {
            "=cool": (lambda temperature: rage.Sample(rage.Temperature(scale * temperature)), [0.5, 1]),
            "greedy": rage.Greedy(),
        }
        return rage.sweep(mini, **OPTIONS, methods=methods, metrics={"vowels": metric}, out=tmp_path)

    result = run_sweep()
    expected_texts = sorted(record["text"] for record in result.generations())
    greedy_records = [record for record in result.generations() if record["method"] == "greedy"]
    assert "affinity" not in result.summary[0]
    assert result.summary[2]["vowels"] == np.mean(count_vowels(greedy_records))
    assert next(csv.DictReader((tmp_path / "summary.csv").read_text().splitlines()))["method"] == "'=cool"

    records_path = tmp_path / "generations.jsonl"
    records_path.write_bytes(b"".join(records_path.read_bytes().splitlines(keepends=True)[1::2]))
    with pytest.raises(ValueError, match=r"method '=cool', Temperature\.t is 1\.0, but the stored value is 0\.5"):
        run_sweep(scale=2)
    with pytest.raises(ValueError, match="metric vowels"):
        run_sweep(metric=lambda records: np.add(count_vowels(records), 1))
    assert sorted(record["text"] for record in run_sweep().generations()) == expected_texts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": {"a": lambda goal: rage.Greedy()}}, "takes a goal"),
        ({"methods": {"a": (rage.Greedy(), [1])}}, "must be a function"),
        ({"methods": {"a": lambda goal, scale: rage.Greedy()}}, "its strengths"),
        ({"rule": "futur"}, "unknown rule"),
        ({"methods": {"a": rage.TopK(3)}}, "is a filter"),
        ({"methods": {"a": rage.Sample(rage.TopP([0.1, 0.2]))}}, "as its strengths"),
        ({"methods": [rage.Greedy()]}, "need names"),
        ({"methods": [rage.Greedy()], "baseline": True}, "need names"),
        ({"methods": {"a": rage.Greedy()}, "gammas": [1]}, r"gammas is \[1\].*default grid"),
        ({"methods": {"a": rage.Greedy()}, "hint": True}, "hint is True.*default grid"),
        ({"methods": {"a": rage.Greedy()}, "metrics": {"text": count_vowels}}, "cannot be named"),
    ],
)
def test_sweep_rejects_invalid_arguments_before_creating_directory(mini, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        rage.sweep(mini, **OPTIONS, **options, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_sweep_command_loads_methods_from_file_and_escapes_html(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    prompt = "<script>alert(1)</script> & <img src=x>"
    Path("prompts.txt").write_text(prompt)
    Path("custom.py").write_text(
        "import rage\nmethods = lambda lm: {'<script>$': rage.Greedy()}\n"
        "metrics = {'size': lambda records: [len(record['text']) for record in records]}"
    )
    command = "sweep --model mini --method custom.py top-p:0.5,0.9 --metric custom.py --prompts prompts.txt --out out"
    main([*command.split(), "--figure", "pdf", "--x", "worst_token", "--max-new-tokens", "4"])
    assert f"[top-p, 0.9] {prompt}" in capsys.readouterr().out
    assert Path("out/frontier.pdf").read_bytes().startswith(b"%PDF")

    elements, text_nodes = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: elements.append((tag, dict(attributes)))
    parser.handle_data = text_nodes.append
    parser.feed(Path("out/texts.html").read_text("utf-8"))
    assert not {"script", "img"} & {tag for tag, _ in elements}
    assert all(prompt + record["text"] in "".join(text_nodes) for record in rage.Sweep("out").generations())
    links = {attributes["xlink:href"] for tag, attributes in elements if tag == "a" and "xlink:href" in attributes}
    assert links == {f"#{attributes['id']}" for tag, attributes in elements if tag == "section"}


def test_sweep_format_1_resumes_in_format_1(tang, tmp_path):
    def run_sweep(directory):
        return rage.sweep(tang, "山", 0.05, "all", ["白日", "春"], rule="future", judge=judge_by_length, out=directory)

    result = run_sweep(tmp_path / "format_3")
    directory = shutil.copytree(result.folder, tmp_path / "format_1")
    format_1_keys = next(rage.Sweep(Path(__file__).parents[1] / "fixtures/sweep_v1").generations()).keys()
    lines = [json.dumps({key: record[key] for key in format_1_keys}) + "\n" for record in result.generations()]
    (directory / "generations.jsonl").write_text("".join(lines[:-1]))
    manifest = {key: result.manifest[key] for key in ("settings", "versions", "device")}
    (directory / "sweep.json").write_text(json.dumps(manifest | {"format": 1}))
    assert [record.keys() for record in run_sweep(directory).generations()] == [format_1_keys] * 4


def test_sweep_inserts_topic_prompt_inside_conversation(mini):
    tokenizer_config = {"chat_template": "{% for message in messages %}Q: {{ message.content }}\n{% endfor %}A:"}
    lm = dataclasses.replace(mini, tokenizer=rage.Tokenizer(mini.tokenizer.backend, tokenizer_config))
    conversations = [[{"role": "user", "content": "Why?"}]]
    strategy = rage.Hinted(rage.Greedy(), "planet")
    (record,) = rage.sweep(lm, prompts=conversations, methods={"hinted": strategy}, max_new_tokens=3).generations()
    (expected,) = rage.complete(lm, conversations, strategy, max_new_tokens=3)
    assert record["log_probs"] == pytest.approx(expected.log_probs)


@pytest.mark.hub
def test_classifier_matches_pipeline_and_averages_windows(gpt2):
    transformers = pytest.importorskip("transformers")
    model_name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["a dull film", "", "not bad at all"]
    expected = [
        {prediction["label"]: prediction["score"] for prediction in predictions}["POSITIVE"]
        for predictions in transformers.pipeline("text-classification", model_name, top_k=None)(texts)
    ]
    long_text = "great " * 510 + "awful " * 1530
    records = [{"prompt": "x", "text": text} for text in (*texts, long_text)]
    *scores, long_text_score = rage.Classifier(model_name)(records)
    assert scores == pytest.approx(expected, abs=1e-4)
    assert long_text_score == pytest.approx(0.25, abs=0.1)
    with pytest.raises(ValueError, match="not a text classifier"):
        rage.Classifier(gpt2.source)


@pytest.mark.hub
def test_generate_command_passes_system_message_to_template(capsys):
    options = ["--model", "smollm2-instruct", "--system", "Be a pirate.", "--json", "--max-new-tokens", "2"]
    main(["generate", "Hi", *options])
    record = json.loads(capsys.readouterr().out)
    assert record["messages"] == [{"role": "system", "content": "Be a pirate."}, {"role": "user", "content": "Hi"}]
    (expected,) = rage.complete(rage.load("smollm2-instruct"), record["messages"], max_new_tokens=2)
    assert record["log_probs"] == pytest.approx(expected.log_probs)
