"""Tests of corpus reading, tokenizer training and the token dataset."""

import hashlib
import json
import os
import tracemalloc

import numpy as np
import pytest
from helpers import make_corpus_lines

from rage.training.corpus import compute_corpus_digest, read_chunks
from rage.training.dataset import TokenDataset
from rage.training.tokenizer_training import train_bpe_tokenizer


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
def test_chunking_preserves_tokens_and_digest_of_long_document(suffix, tmp_path):
    long_document = " ".join(make_corpus_lines(6000))
    documents = ["sky", long_document, "river "]
    lines = documents if suffix == ".txt" else [json.dumps({"text": document}) for document in documents]
    corpus_path = tmp_path / f"text{suffix}"
    corpus_path.write_text("\n".join(lines), "utf-8")
    assert max(len(chunk.text) for chunk in read_chunks(corpus_path)) < len(long_document) / 2

    tokenizer = train_bpe_tokenizer(make_corpus_lines(), 300)
    TokenDataset.from_corpus(corpus_path, tokenizer, separator_id=0, path=tmp_path / "tokens", sequence_length=8)
    expected_ids = []
    for document in documents:
        expected_ids += [*tokenizer.backend.encode(document, add_special_tokens=False).ids, 0]
    assert np.fromfile(tmp_path / "tokens", np.int32).tolist() == expected_ids

    expected_digest = hashlib.sha256("\0".join([*documents, ""]).encode()).hexdigest()[:16]
    assert compute_corpus_digest(corpus_path, min_characters=1) == expected_digest


def test_read_chunks_streams_long_line(tmp_path):
    (tmp_path / "text.txt").write_text("x" * 5_000_000)
    tracemalloc.start()
    num_characters = sum(len(chunk.text) for chunk in read_chunks(tmp_path / "text.txt"))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert num_characters == 5_000_000
    assert peak_bytes < num_characters / 4


def test_read_chunks_ignores_bom_crlf_blank_lines_and_non_data_files(tmp_path):
    documents = make_corpus_lines(5)
    (tmp_path / "a.txt").write_text("\ufeff" + "\r\n\r\n".join(documents[:3]), encoding="utf-8", newline="")
    json_lines = "".join(json.dumps({"text": document}) + "\r\n \r\n" for document in documents[3:])
    (tmp_path / "b.jsonl").write_text("\ufeff" + json_lines, encoding="utf-8", newline="")
    (tmp_path / "LICENSE.txt").write_text("terms")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    (tmp_path / ".ipynb_checkpoints" / "a.txt").write_text("an old copy")
    assert [chunk.text for chunk in read_chunks(tmp_path)] == documents


def test_corpus_digest_reports_skipped_files(tmp_path, capsys):
    (tmp_path / "wiki_00").write_text("words")
    with pytest.raises(ValueError, match=r"contains no \.txt or \.jsonl file"):
        compute_corpus_digest(tmp_path, min_characters=1)
    (tmp_path / "a.txt").write_text("words")
    compute_corpus_digest(tmp_path, min_characters=1)
    assert "skipping 1, such as wiki_00" in capsys.readouterr().err


def test_corpus_digest_rejects_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        compute_corpus_digest(tmp_path / "pipe", 1)


def test_dataset_epoch_visits_each_sequence_once_and_excludes_validation_set(tmp_path):
    np.arange(1000, dtype=np.int32).tofile(tmp_path / "tokens")
    dataset = TokenDataset(tmp_path / "tokens", sequence_length=10)
    epoch_length = dataset.num_train_sequences
    first_epoch = dataset.read_train_sequences(seed=0, start_index=0, count=epoch_length)
    second_epoch = dataset.read_train_sequences(seed=0, start_index=epoch_length, count=epoch_length)
    assert len(np.unique(first_epoch)) == first_epoch.size == 940
    assert max(first_epoch.max(), second_epoch.max()) < dataset.read_validation_sequences().min()
    assert (first_epoch != second_epoch).any()


def test_bpe_tokenizer_round_trips_unseen_text():
    tokenizer = train_bpe_tokenizer(make_corpus_lines(), 300)
    assert tokenizer.decode(tokenizer.encode("naïve 😀\n")) == "naïve 😀\n"
    assert len(tokenizer.encode(" river", bare=True)) == 1
