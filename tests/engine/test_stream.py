"""`stream`, and incremental output on the command line."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_forced_sampler, make_letter_model, make_llama_2_backend, make_random_table

import rage
from rage.cli import main

VOCABULARY = ["s", "xE", "N", "Dy", "$"]


def test_stream_buffers_incomplete_utf8_and_replaces_truncated_character():
    tokenizer = rage.Tokenizer(make_llama_2_backend())
    vocab_size = tokenizer.vocab_size
    sampler = make_forced_sampler([3 + byte for byte in "a中b".encode()])  # The byte tokens start at id 3.
    lm = rage.LanguageModel(rage.Uncached(lambda tokens: jnp.zeros((*tokens.shape, vocab_size)), vocab_size), tokenizer)
    assert list(rage.stream(lm, "Q", sampler, max_new_tokens=5)) == ["a", "中", "b"]
    assert list(rage.stream(lm, "Q", sampler, max_new_tokens=3)) == ["a", "\ufffd"]
    assert rage.complete(lm, "Q", sampler, max_new_tokens=3)[0].text == "a\ufffd"


@pytest.mark.parametrize(
    ("tokens", "expected_deltas"), [([1, 2, 3], ["x"]), ([1, 2, 4], ["x", "EN"]), ([1, 0, 4], ["x", "Es"])]
)
def test_stream_buffers_stop_string_prefix_until_resolved(tokens, expected_deltas):
    lm = make_letter_model(np.full((5, 5), 0.2), VOCABULARY, end_tokens=(4,))
    assert list(rage.stream(lm, "s", make_forced_sampler(tokens), stop="END")) == expected_deltas


@pytest.mark.parametrize(
    "strategy",
    [rage.Sample(), rage.Beam(1), rage.Beam(3), rage.BestOf(3, rage.Sample(), lambda generation: generation.lengths)],
)
def test_stream_deltas_concatenate_to_complete_text(strategy):
    lm = make_letter_model(make_random_table(3, 5), "abcd$", end_tokens=(4,))
    for seed in range(8):
        options = {"seed": seed, "stop": ["abc", "dd"], "max_new_tokens": 12}
        assert "".join(rage.stream(lm, "a", strategy, **options)) == rage.complete(lm, "a", strategy, **options)[0].text


def test_stream_yields_before_next_forward_pass_and_validates_eagerly():
    calls = []

    def record_forward_pass(tokens):
        jax.debug.callback(lambda: calls.append(1))
        return jnp.zeros((*tokens.shape, 3))

    lm = rage.LanguageModel(rage.Uncached(record_forward_pass, 3), make_letter_model(np.eye(3), "abc").tokenizer)
    for delta_count, _ in enumerate(rage.stream(lm, "a", max_new_tokens=4), 1):
        jax.effects_barrier()
        assert len(calls) == delta_count
    assert delta_count == 4
    with pytest.raises(ValueError, match="max_new_tokens"):
        rage.stream(lm, "a", max_new_tokens=0)


def test_generate_command_streams_same_text_to_terminal(capsys, monkeypatch):
    arguments = ["generate", "白日", "春", "--model", "tang", "--max-new-tokens", "6"]
    main(arguments)
    piped_output = capsys.readouterr().out
    writes = []
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(sys.stdout, "write", writes.append)
    main(arguments)
    assert "".join(writes) == piped_output
    assert writes[:3] == [piped_output[:3], piped_output[3], piped_output[4]]


def test_generate_command_keeps_output_without_progress_bar_on_sigint(tang, tmp_path):
    prompts = ["白日依山尽"[: 1 + index % 5] for index in range(50_000)]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts), encoding="utf-8")
    command = [sys.executable, "-m", "rage", "generate", "--model", "tang", "--dtype", "float32", "--json"]
    pty_reader, pty_writer = os.openpty()
    options = {"stdout": subprocess.PIPE, "stderr": pty_writer, "env": os.environ | {"TERM": "xterm"}}
    # A shell that runs the tests in the background makes them ignore SIGINT.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    stderr_chunks = []

    def read_terminal():  # A terminal that nobody reads would block the command.
        with contextlib.suppress(OSError):
            while chunk := os.read(pty_reader, 2**16):
                stderr_chunks.append(chunk)

    reader_thread = threading.Thread(target=read_terminal, daemon=True)
    with subprocess.Popen([*command, "--prompts", tmp_path / "prompts.txt"], **options) as process:
        os.close(pty_writer)
        reader_thread.start()
        first_line = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        records = [json.loads(line) for line in (first_line, *process.stdout)]
    assert process.returncode == 130
    reader_thread.join()
    assert b"Generating" in b"".join(stderr_chunks)
    assert 0 < len(records) < len(prompts)
    assert records[0]["prompt"] == prompts[0]
    assert records[0]["text"] == rage.complete(tang, prompts[0])[0].text


@pytest.mark.parametrize("stop", [None, "ab"])
def test_stream_detokenizes_each_token_a_bounded_number_of_times(stop):
    lm = make_letter_model(np.eye(2), "ab")
    lookups = []

    class RecordingList(list):
        def __getitem__(self, index):
            lookups.append(index)
            return super().__getitem__(index)

    vars(lm.tokenizer)["spellings"] = RecordingList(lm.tokenizer.spellings)
    assert "".join(rage.stream(lm, "a", rage.Greedy(), max_new_tokens=200, stop=stop)) == "a" * 200
    assert 200 <= len(lookups) <= 4 * 200
