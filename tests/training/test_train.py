"""End-to-end tests of `rage.train` and `rage.fit`."""

import json
import shutil
import signal
from collections import Counter

import jax
import numpy as np
import pytest
from helpers import make_corpus_lines, start_python

import rage
from rage.io import checkpoint
from rage.models.world_model import Whitener
from rage.training import optimize

NUM_STEPS = 40
# Trains, and kills itself just before the rename that commits the checkpoint of step 20.
KILL_DURING_SAVE_SCRIPT = f"""
import os, signal, sys, rage
original_rename = os.rename
def kill_before_commit(source, target, **kwargs):
    if os.path.basename(target) == "20":
        os.kill(os.getpid(), signal.SIGKILL)
    original_rename(source, target, **kwargs)
os.rename = kill_before_commit
rage.train(sys.argv[1], sys.argv[2], "tang", {NUM_STEPS})
"""


@pytest.fixture(scope="module")
def corpus_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "text.txt"
    path.write_text("\n".join(make_corpus_lines()), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def trained_directory(corpus_path, tmp_path_factory):
    """The output directory of an uninterrupted training run."""
    output_directory = tmp_path_factory.mktemp("runs") / "run 1"
    rage.train(corpus_path, output_directory, "tang", NUM_STEPS)
    return output_directory


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def assert_weights_equal(actual_directory, expected_directory):
    for name in ("decoder", "world"):
        actual_weights = checkpoint.restore_tree(actual_directory / name)
        expected_weights = checkpoint.restore_tree(expected_directory / name)
        jax.tree.map(np.testing.assert_array_equal, actual_weights, expected_weights)


def count_steered_characters(lm, goal):
    """Count the characters in 16 completions that the world model steers toward `goal`."""
    completions = rage.complete(lm, "sky", rage.steer(lm, goal, rule="future"), n=16, end_tokens=())
    return Counter("".join(completion.text for completion in completions))


def test_train_produces_steerable_model(trained_directory):
    lm = rage.load(trained_directory)
    metrics = json.loads((trained_directory / "rage.json").read_text())["figures"]
    assert metrics["cross_entropy"] < 0.5 * np.log(lm.model.vocab_size)
    assert metrics["next_state_cosine"] > metrics["next_state_cosine_of_copying"]
    assert metrics["effective_rank"] > 4
    # In the corpus, "v" occurs only in "river", and "f" only in "café".
    river_counts = count_steered_characters(lm, "river")
    cafe_counts = count_steered_characters(lm, "café")
    assert river_counts["v"] > 2 * cafe_counts["v"]
    assert cafe_counts["f"] > 2 * river_counts["f"]
    assert list_file_names(trained_directory) == ["decoder", "loss.png", "rage.json", "tokenizer.json", "world"]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reductions on accelerators are not deterministic")
def test_train_resumes_to_identical_weights_after_kill_interrupt_and_failed_save(
    corpus_path, trained_directory, tmp_path, monkeypatch
):
    checkpoint_directory = tmp_path / "work/steps"
    assert start_python(KILL_DURING_SAVE_SCRIPT, corpus_path, tmp_path).wait(300) == -signal.SIGKILL
    committed_name, temporary_name = list_file_names(checkpoint_directory)
    assert committed_name == "18"
    assert temporary_name.startswith("20.")
    with pytest.raises(ValueError, match="has not finished"):
        rage.load(tmp_path)

    def interrupt_at_step_25(steps, label):
        yield from range(steps.start, 25)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(optimize, "track_progress", interrupt_at_step_25)
        rage.train(corpus_path, tmp_path, "tang", NUM_STEPS)
    assert list_file_names(checkpoint_directory) == ["25"]

    (tmp_path / "loss.png").mkdir()  # Makes saving the plot fail.
    with pytest.raises(OSError):
        rage.train(corpus_path, tmp_path, "tang", NUM_STEPS)
    (tmp_path / "loss.png").rmdir()
    rage.train(corpus_path, tmp_path, "tang", NUM_STEPS)
    assert_weights_equal(tmp_path, trained_directory)


def test_train_never_overwrites_existing_directory(corpus_path, trained_directory, tmp_path):
    original_manifest = (trained_directory / "rage.json").read_bytes()
    assert rage.train(corpus_path, trained_directory, "tang", NUM_STEPS) == json.loads(original_manifest)["figures"]
    with pytest.raises(ValueError, match=r"other settings \(seed\)"):
        rage.train(corpus_path, trained_directory, "tang", NUM_STEPS, seed=1)
    (tmp_path / "notes.md").write_text("unrelated file")
    with pytest.raises(ValueError, match="not empty"):
        rage.train(corpus_path, tmp_path, "tang", NUM_STEPS)
    assert (trained_directory / "rage.json").read_bytes() == original_manifest


def test_train_stores_no_absolute_path(trained_directory):
    parent_path = bytes(trained_directory.parent)
    assert not [path for path in trained_directory.rglob("*") if path.is_file() and parent_path in path.read_bytes()]


def test_load_accepts_relative_path_of_moved_model(trained_directory, tmp_path, monkeypatch):
    shutil.copytree(trained_directory, tmp_path / "out" / "run 2")
    monkeypatch.chdir(tmp_path)
    jax.tree.map(np.testing.assert_array_equal, rage.load("out/run 2").model, rage.load(trained_directory).model)


def test_fit_separates_documents_with_start_token_and_rejects_mismatch_on_resume(tang, tmp_path, monkeypatch):
    def raise_interrupt(*args):
        raise KeyboardInterrupt

    corpus_path = tmp_path / "text.txt"
    corpus_path.write_text("白日依山\n" * 2000, encoding="utf-8")
    output_directory = tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rage.LanguageModel, "start_token", 7)
        patch.setattr("rage.training.fit._cache_hidden_states", raise_interrupt)
        rage.fit(corpus_path, tang, output_directory)
    document_ids = [*map(tang.tokenizer.backend.token_to_id, "白日依山"), 7]
    assert np.fromfile(output_directory / "work/tokens", np.int32).tolist() == document_ids * 2000
    with pytest.raises(ValueError, match="token 7 between documents"):
        rage.fit(corpus_path, tang, output_directory)
    assert (output_directory / "work/tokens").exists()


def test_fit_beats_copy_baseline_and_requires_same_decoder(corpus_path, trained_directory, tmp_path, monkeypatch):
    embedding_ranks = set()
    standardize_embeddings = Whitener.standardize_embeddings

    def record_rank(whitener, embeddings):
        embedding_ranks.add(embeddings.ndim)
        return standardize_embeddings(whitener, embeddings)

    monkeypatch.setattr(Whitener, "standardize_embeddings", record_rank)
    base_directory = shutil.copytree(trained_directory, tmp_path / "base")
    world_directory = tmp_path / "world"
    metrics = rage.fit(corpus_path, rage.load(base_directory), world_directory, tokens=4000, steps=100)
    assert embedding_ranks == {3}  # Only batches are standardized: a copy of the rank-2 table can take gigabytes.
    assert metrics["future_cosine"] > metrics["future_cosine_of_copying"]
    assert not np.allclose(rage.load(world_directory).world.future.table, rage.load(base_directory).world.future.table)

    negated_weights = jax.tree.map(np.negative, checkpoint.restore_tree(base_directory / "decoder"))
    checkpoint.save_tree(base_directory / "decoder", negated_weights)
    with pytest.raises(ValueError, match="fitted for another decoder"):
        rage.load(world_directory)


def test_fit_rejects_out_of_vocabulary_characters(corpus_path, tang, tmp_path):
    with pytest.raises(ValueError, match="not in this model's vocabulary"):
        rage.fit(corpus_path, tang, tmp_path)


def test_fit_leaves_output_directory_empty_after_corpus_error(tang, tmp_path):
    corpus_path = tmp_path / "text.txt"
    corpus_path.write_text("白日依山\n" * 2000 + "Q", encoding="utf-8")
    output_directory = tmp_path / "out"
    with pytest.raises(ValueError, match="'Q' is not in this model's vocabulary"):
        rage.fit(corpus_path, tang, output_directory)
    assert not any(output_directory.iterdir())


def test_fit_names_swapped_arguments(tang, tmp_path):
    with pytest.raises(ValueError, match="corpus is a LanguageModel; expected a path"):
        rage.fit(tang, "text.txt", tmp_path)
