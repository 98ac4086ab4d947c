"""Streaming the documents of a corpus in chunks of bounded length, so that it is never loaded into memory."""

import hashlib
import itertools
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rage.io.files import JSON_SUFFIXES, TABLE_SUFFIXES, open_text, read_texts
from rage.io.progress import log_message

CORPUS_SUFFIXES = ".txt", ".jsonl"
# In characters. A tokenizer allocates about 100 bytes per character of its input.
MAX_CHUNK_LENGTH = 100_000
# A chunk ends before a space, where pre-tokenizers also split, or at `MAX_CHUNK_LENGTH` in text without spaces.
CHUNK_PATTERN = re.compile(rf".{{1,{MAX_CHUNK_LENGTH}}}(?:\Z|(?<=\S)(?= ))|.{{1,{MAX_CHUNK_LENGTH}}}", re.DOTALL)


class TextChunk(NamedTuple):
    """A document, or a substring of a document that is longer than `MAX_CHUNK_LENGTH`."""

    text: str
    ends_document: bool


def read_chunks(corpus: Path) -> Iterator[TextChunk]:
    """Yield the documents of the file or directory `corpus`, in chunks.

    A document is a non-blank line of a text file, or the "text" field of a JSON record.
    """
    paths, _ = _list_corpus_files(corpus)
    for path in paths:
        if path.suffix.lower() in JSON_SUFFIXES + TABLE_SUFFIXES:
            for document in read_texts(path, "text"):
                yield from _split_document(document)
        else:
            yield from _read_line_chunks(path)


def compute_corpus_digest(corpus: Path, min_characters: int) -> str:
    """Return 16 hex digits of the SHA-256 of the documents in `corpus`, each terminated by a NUL byte.

    This reads the entire corpus, so it also reports a malformed file before training starts.

    Raises:
        ValueError: If `corpus` has no supported file, or fewer than `min_characters` characters.
    """
    paths, skipped_paths = _list_corpus_files(corpus)
    if not paths:
        raise ValueError(f"the corpus {corpus} contains no {' or '.join(CORPUS_SUFFIXES)} file")
    if skipped_paths:
        log_message(
            f"Reading only {' and '.join(CORPUS_SUFFIXES)} files; "
            f"skipping {len(skipped_paths)}, such as {skipped_paths[0].name}"
        )
    hasher = hashlib.sha256()
    num_characters = 0
    for chunk in read_chunks(corpus):
        hasher.update(chunk.text.encode())
        if chunk.ends_document:
            hasher.update(b"\0")
        num_characters += len(chunk.text)
    if num_characters < min_characters:
        raise ValueError(
            f"the corpus {corpus} is too small: it has {num_characters} characters; expected at least {min_characters}"
        )
    return hasher.hexdigest()[:16]


def _split_document(document: str) -> list[TextChunk]:
    """Split `document` into one or more chunks of at most `MAX_CHUNK_LENGTH` characters.

    Chunks end before a space where possible, so that tokenizing them separately gives the same tokens. An empty
    document gives one empty chunk.
    """
    *leading_texts, last_text = CHUNK_PATTERN.findall(document) or [""]
    leading_chunks = [TextChunk(text, ends_document=False) for text in leading_texts]
    return [*leading_chunks, TextChunk(last_text, ends_document=True)]


def _read_line_chunks(path: Path) -> Iterator[TextChunk]:
    """Yield each non-blank line of the text file `path` as a document, reading a long line incrementally."""
    buffer = ""  # The text of the current line that has been read but not yielded.
    is_blank = True  # Whether the current line has had only whitespace so far.
    with open_text(path, MAX_CHUNK_LENGTH) as fragments:
        for fragment in itertools.chain(fragments, ["\n"]):  # The extra newline flushes an unterminated last line.
            buffer += fragment.removesuffix("\n")
            is_blank = is_blank and fragment.isspace()
            if fragment.endswith("\n"):
                if not is_blank:
                    yield from _split_document(buffer)
                buffer = ""
                is_blank = True
            elif not is_blank:
                *complete_chunks, last_chunk = _split_document(buffer)
                buffer = last_chunk.text
                yield from complete_chunks


def _list_corpus_files(corpus: Path) -> tuple[list[Path], list[Path]]:
    """Return the files to read, and the data files that are skipped because their suffix is not supported.

    A directory is searched recursively, in sorted order. A single file is read regardless of its suffix.
    """
    if stat.S_ISREG(corpus.stat().st_mode):
        return [corpus], []
    if not corpus.is_dir():  # A pipe is rejected too, since training reads the corpus more than once.
        raise ValueError(f"the corpus {corpus} is not a regular file or a directory")
    data_paths = sorted(
        path for path in corpus.rglob("*") if path.is_file() and _is_data_file(path.relative_to(corpus))
    )
    supported_paths = [path for path in data_paths if path.suffix.lower() in CORPUS_SUFFIXES]
    skipped_paths = [path for path in data_paths if path.suffix.lower() not in CORPUS_SUFFIXES]
    return supported_paths, skipped_paths


def _is_data_file(relative_path: Path) -> bool:
    """Return False for a license, a README, a hidden file or a file in a hidden directory."""
    is_hidden = any(component.startswith(".") for component in relative_path.parts)
    is_documentation = relative_path.name.upper().startswith(("LICENSE", "LICENCE", "README"))
    return not is_hidden and not is_documentation
