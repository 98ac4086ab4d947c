"""Tests of the command line."""

import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import make_tiny_decoder

import rage
from rage.cli import main
from rage.cli.strategy_options import FilterOptions
from rage.engine.speculative_batch import SpeculativeBatch
from rage.models.model_directory import BUNDLED_MODELS_DIRECTORY

pytestmark = pytest.mark.usefixtures("fixed_batch_size")
PROMPTS = ["Café au lait", "東京 🙂", "<script> =1+1 $x$ [red]"]
RAGE_COMMAND = [sys.executable, "-m", "rage"]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cli(capsys):
    """A function that runs the command line in this process and returns its standard output."""

    def run_command(*arguments):
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run_command


def truncate_decoder_weights(model_directory):
    """Corrupt a saved model by truncating the largest data file of its decoder."""
    os.truncate(max(model_directory.glob("decoder/**/d/*"), key=lambda path: path.stat().st_size), 1000)


@pytest.mark.parametrize(
    ("options", "make_strategy"),
    [
        ("--temperature 0", lambda lm: rage.Greedy()),
        ("--top-k 3 --draft lookup", lambda lm: rage.Speculative(rage.Sample(rage.TopK(3)))),
        ("--top-k 3 --draft tang", lambda lm: rage.Speculative(rage.Sample(rage.TopK(3)), lm)),
        ("--temperature 0 --goal 山", lambda lm: rage.steer(lm, "山", temperature=0)),
        (
            "--top-p 0.9 --temperature 2 --no-repeat-ngram 1",
            lambda lm: rage.Sample(rage.NoRepeatNgram(1), rage.Temperature(2), rage.TopP(0.9)),
        ),
        (
            "--beams 3 --length-penalty 0 --early-stopping never",
            lambda lm: rage.Beam(3, length_penalty=0, early_stopping="never"),
        ),
        (
            "--goal 山 --gamma 0.01 --search nucleus:0.9 --rule note",
            lambda lm: rage.steer(lm, "山", 0.01, rage.TopP(0.9), rule="note"),
        ),
        (
            "--goal 山 --beams 2 --ban-characters 山",
            lambda lm: rage.Beam(2, energy=rage.steer(lm, "山", filters=[rage.Ban(lm.encode("山")[1:])])),
        ),
    ],
)
def test_generate_matches_library_call(run_cli, tang, options, make_strategy):
    stdout = run_cli(
        "generate", "白日", "--model", "tang", "--dtype", "float32", "--json", "--seed", 3, *options.split()
    )
    (expected,) = rage.complete(tang, "白日", make_strategy(tang), seed=3)
    assert json.loads(stdout).items() >= expected.to_dict().items()


def test_generate_beams_with_hint_use_hinted_default_gamma(run_cli, mini):
    beam_search = rage.Beam(2, energy=rage.steer(mini, "planet", hint=True).strategy)
    options = "--model", "mini", "--dtype", "float32", "--goal", "planet", "--hint", "--beams", 2, "--json"
    record = json.loads(run_cli("generate", "It", *options))
    (expected,) = rage.complete(mini, "It", rage.Hinted(beam_search, "planet"))
    assert record.items() >= expected.to_dict().items()


def test_filter_options_build_matching_filters(tang):
    expected = {
        "repetition_penalty": rage.RepetitionPenalty(1.5),
        "frequency_penalty": rage.FrequencyPenalty(0.1),
        "presence_penalty": rage.PresencePenalty(0.2),
        "no_repeat_ngram": rage.NoRepeatNgram(3),
        "min_new_tokens": rage.MinNewTokens(4),
        "temperature": rage.Temperature(0.7),
        "top_n_sigma": rage.TopNSigma(2),
        "top_k": rage.TopK(np.int32(5)),
        "top_p": rage.TopP(0.9),
        "min_p": rage.MinP(0.05),
        "typical": rage.Typical(0.8),
        "epsilon": rage.Epsilon(0.01),
        "eta": rage.Eta(0.02),
    }
    assert {*expected, "ban_characters"} == vars(FilterOptions()).keys()
    options = FilterOptions(**{name: jax.tree.leaves(processor)[0] for name, processor in expected.items()})
    assert jax.tree.flatten(options.build_filters(tang)) == jax.tree.flatten(list(expected.values()))
    (ban,) = FilterOptions(ban_characters="山").build_filters(tang)
    assert ban.tokens == tuple(tang.encode("山")[1:])


@pytest.mark.parametrize(("options", "expected"), [("", []), ("--draft lookup", [False]), ("--draft tang", [True])])
def test_generate_draft_option_selects_speculation(run_cli, monkeypatch, options, expected):
    has_draft_model = []  # One entry per speculative batch.
    original_init = SpeculativeBatch.__init__

    def record_batch(batch, request, *arguments):
        has_draft_model.append(request.speculative.draft is not None)
        original_init(batch, request, *arguments)

    monkeypatch.setattr(SpeculativeBatch, "__init__", record_batch)
    run_cli("generate", "白日", "--model", "tang", "--top-k", 3, *options.split())
    assert has_draft_model == expected


def test_generate_dtype_option_accepts_float16(run_cli, monkeypatch):
    loaded_dtypes = []
    original_load = rage.load

    def record_load(*args):
        lm = original_load(*args)
        loaded_dtypes.append(lm.dtype)
        return lm

    monkeypatch.setattr(rage, "load", record_load)
    stdout = run_cli("generate", "白日", "--model", "tang", "--dtype", "float16", "--max-new-tokens", 2)
    assert stdout.startswith("白日")
    assert loaded_dtypes == ["float16"]


def test_generate_ignores_bom_crlf_and_blank_lines_in_prompt_files(run_cli, tmp_path):
    json_lines = [json.dumps({"prompt": prompt}) for prompt in PROMPTS]
    (tmp_path / "a.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(PROMPTS) + "\r\n \r\n").encode())
    (tmp_path / "a.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(json_lines)).encode())
    options = "--model", "mini", "--max-new-tokens", 3
    expected = run_cli("generate", *PROMPTS, *options)
    assert run_cli("generate", "--prompts", "a.txt", *options) == expected
    assert run_cli("generate", "--prompts", "a.jsonl", *options) == expected
    assert all(prompt in expected for prompt in PROMPTS)


def test_score_perplexity_matches_generated_log_probs(run_cli, tmp_path):
    options = "--model", "tang", "--json", "--goal", "山", "--rule", "future", "--min-new-tokens", 32
    json_lines = run_cli("generate", "白日", "", *options)
    (tmp_path / "out.jsonl").write_bytes(("\ufeff" + json_lines.replace("\n", "\r\n\r\n")).encode())
    metrics = json.loads(run_cli("score", "out.jsonl", "--model", "tang"))
    log_probs = np.concatenate([json.loads(line)["log_probs"] for line in json_lines.splitlines()])
    assert metrics["perplexity"] == pytest.approx(np.exp(-log_probs.mean()), rel=1e-2)
    assert metrics.keys() >= {"affinity", "distinct_2", "loops"}


@pytest.mark.parametrize(
    ("options", "expected_name"),
    [
        ("--model tang --goal 山 --gamma 0.1 0.2", "sweep-ed3ccc00"),
        (
            '--model mini --method greedy top-p:0.8 --include a|b --exclude c --regex x --chat-template-kwargs {"a":1}',
            "sweep-49a2f516",
        ),
    ],
)
def test_sweep_default_directory_name_is_stable(monkeypatch, options, expected_name):
    """A sweep resumes across releases only if the same command selects the same directory."""

    def exit_with_directory_name(lm, out, **kwargs):
        sys.exit(out.name)

    monkeypatch.setattr(rage, "sweep", exit_with_directory_name)
    with pytest.raises(SystemExit, match=expected_name):
        main(["sweep", *options.split()])


@pytest.mark.compute_bound
def test_sweep_of_mini_runs_offline(tmp_path):
    process = subprocess.run(
        [*RAGE_COMMAND, "sweep", "--model", "mini"],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")},
        capture_output=True,
        text=True,
        check=True,
    )
    (output_directory,) = (tmp_path / "runs").iterdir()
    assert "the decoder's real states" in process.stdout
    assert {path.name for path in output_directory.iterdir()} == {
        "sweep.json",
        "generations.jsonl",
        "summary.csv",
        "frontier.png",
        "paired.csv",
        "texts.html",
    }


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("generate", "no prompt"),
        ("generate --prompts latin.txt", "latin.txt is not UTF-8"),
        ("generate --prompts wide.txt", "wide.txt is not UTF-8"),
        ("generate --prompts absent.txt", "absent.txt"),
        ("generate --prompts array.json", "array.json, line 1, item 2: no text"),
        ("generate --prompts table.csv", 'has no column "prompt"'),
        ("train table.csv --out new", "is a table"),
        ("sweep --model tang --goal 山 --goal=月 --out new", "--goal occurs 2 times"),
        ("generate 山 --model tang --goal 山 --search nucleus:0", "leave 1 candidate token"),
        ("generate 山 --model tang --beams 3 --temperature 0", "leave 1 candidate token"),
        ("generate --prompts fields.jsonl", 'line 1: no text in the field "prompt"'),
        ("score fields.jsonl", 'line 3: no text in the field "text"'),
        ("train fields.jsonl --out new", 'line 3: no text in the field "text"'),
        ("train latin.txt --out new", "not UTF-8"),
        ("train short.txt --preset tang --out new", "too small"),
        ("fit latin.txt --model tang --out new", "not UTF-8"),
        ("generate a --model mini --ban-characters 🙂", "encodes it as several"),
        ("generate 山 --model truncated", "missing or damaged"),
        ("generate 山 --model incomplete", "missing or damaged"),
        ("generate 山 --model newer", "format 3"),
        ("generate 山 --model no/such/model", "unknown model"),
        ("generate 山Q --model tang", "'Q' is not in this model's vocabulary"),
        ("generate 山 --model tang --goal ,", "goal is empty"),
        ("generate 山 --model tang --goal 山 --gamma -1", "gamma must be"),
        ("generate 山 --model tang --goal 山 --gamma nan", "not nan"),
        ("generate 山 --model tang --goal 山 --search best", "unknown search set"),
        ("generate 山 --model tang --top-p 1.5", "from 0 to 1"),
        ("generate 山 --model tang --gamma 0.1", "--gamma requires --goal"),
        ("generate 山 --model tang --hint", "--hint requires --goal"),
        ("generate 山 --model tang --length-penalty 0", "--length-penalty requires --beams"),
        ("generate 山 --model tang --goal 山 --top-k 1", "leave 1 candidate token"),
        ("generate 山 --model tang --beams 2 --samples 3", "cannot give 3"),
        ("generate 山 --model tang --chat", "no chat template"),
        ("generate 山 --model tang --model-shards 7", "cannot split"),
        (f"generate {'山' * 96} --model tang", "context of 96"),
        ("generate 山 --model tang --max-new-tokens 99999999999", "from 1 to 1048576"),
        ("generate 山 --model tang --beams 99999999", "from 1 to 4096"),
        ("sweep --model tang --goal 山 --gamma -1 --out new", "gamma must be"),
        ("sweep --model tang --goal 山 --out new", "vocabulary"),
    ],
)
def test_invalid_input_prints_one_line_and_creates_no_output(command, expected_message, tmp_path):
    (tmp_path / "latin.txt").write_bytes("café".encode("latin-1"))
    (tmp_path / "wide.txt").write_bytes("cafe".encode("utf-16-le"))
    (tmp_path / "array.json").write_text('["a", 2]')
    (tmp_path / "table.csv").write_text("text\na\n")
    (tmp_path / "short.txt").write_text("a few words")
    (tmp_path / "fields.jsonl").write_text('{"text": "a"}\n\n{"txet": "b"}\n')
    arguments = command.split()
    for model_name in {"truncated", "incomplete", "newer"} & set(arguments):
        model_directory = shutil.copytree(BUNDLED_MODELS_DIRECTORY / "tang", tmp_path / model_name)
        if model_name == "truncated":
            truncate_decoder_weights(model_directory)
        elif model_name == "incomplete":
            shutil.rmtree(model_directory / "decoder")
        else:
            (model_directory / "rage.json").write_text('{"format": 3}')
    with pytest.raises(SystemExit, match=expected_message) as exit_info:
        main(arguments)
    assert exit_info.value.code.startswith("rage: ")
    assert "\n" not in exit_info.value.code
    assert not (tmp_path / "new").exists()


def test_generate_prints_utf8_in_any_locale():
    command = [*RAGE_COMMAND, "generate", "白日", "--model", "tang", "--json", "--max-new-tokens", "1"]
    stdout = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert '"prompt": "白日"' in stdout.decode("utf-8")


def test_truncated_checkpoint_prints_one_line_despite_concurrent_reads(tmp_path):
    model_directory = shutil.copytree(BUNDLED_MODELS_DIRECTORY / "mini", tmp_path / "truncated")
    truncate_decoder_weights(model_directory)
    command = [*RAGE_COMMAND, "generate", "a", "--model", model_directory]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr == f"rage: the checkpoint {model_directory / 'decoder'} is missing or damaged\n"


def test_uncached_model_offline_prints_one_line(tmp_path):
    offline_env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    process = subprocess.run([*RAGE_COMMAND, "generate", "a"], env=offline_env, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr == "rage: cannot reach the Hugging Face Hub, and openai-community/gpt2 is not in its cache\n"


def test_steer_without_world_model_suggests_fit_command(tang):
    with pytest.raises(ValueError, match="`rage fit --model 'my model' --out DIR`"):
        rage.steer(rage.LanguageModel(make_tiny_decoder(), tang.tokenizer, "my model"), "山", rule="future")
