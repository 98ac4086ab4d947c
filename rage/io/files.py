"""Read and write text, JSON and JSON Lines files."""

import contextlib
import json
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TEMPORARY_PREFIX = ".partial-"  # The filename prefix of an atomic write that is not committed yet.
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")


@contextlib.contextmanager
def open_text(path: Path, max_line_length: int = -1) -> Iterator[Iterator[str]]:
    """Open a UTF-8 file, or standard input if `path` is "-", as an iterator over lines with their line endings.

    A line longer than `max_line_length` characters is yielded in chunks; -1 means no limit. Any other encoding
    raises ValueError.
    """

    def reject_null_characters(line: str) -> str:
        if "\0" in line:  # UTF-16 without a byte order mark decodes as UTF-8 without an error.
            raise UnicodeError
        return line

    is_stdin = str(path) == "-"
    try:
        with open(0 if is_stdin else path, encoding="utf-8-sig", closefd=not is_stdin) as file:
            yield map(reject_null_characters, iter(lambda: file.readline(max_line_length), ""))
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_text(path: Path) -> str:
    """Return the whole text of `open_text(path)`."""
    with open_text(path) as lines:
        return "".join(lines)


def format_filename(path: Path) -> str:
    """Return the name of an input file for error messages."""
    return "standard input" if str(path) == "-" else str(path)


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the 1-based line number and the text, without its line ending, of each non-blank line in `path`."""
    with open_text(path) as lines:
        for line_number, line in enumerate(lines, 1):
            if line.strip():
                yield line_number, line.rstrip("\n")


def read_json(path: Path) -> Any:
    """Parse the JSON file `path`. Raise a ValueError that names it if it is malformed."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def read_optional_json(path: Path) -> Any:
    """Parse the JSON file `path`, or return an empty dict if it does not exist."""
    return read_json(path) if path.exists() else {}


def parse_json_line(path: Path, line_number: int, line: str | bytes) -> dict[str, Any]:
    """Parse one line of a JSON Lines file as an object. `path` and `line_number` are for the error message."""
    with contextlib.suppress(ValueError):
        record = json.loads(line)
        if isinstance(record, dict):
            return record
    raise ValueError(f"{path}, line {line_number}: not a JSON object; expected one complete object per line")


def read_records(path: Path, required_field: str, *optional_fields: str) -> Iterator[dict[str, Any]]:
    """Yield the objects of a JSON Lines file.

    Raises:
        ValueError: If `required_field` is not a string, or one of `optional_fields` is neither a string nor null.
    """
    for line_number, line in read_lines(path):
        record = parse_json_line(path, line_number, line)
        present_fields = [field for field in optional_fields if record.get(field) is not None]
        for field in (required_field, *present_fields):
            if not isinstance(record.get(field), str):
                raise ValueError(f'{path}, line {line_number}: no text in the field "{field}"; expected a string')
        yield record


def read_texts(path: Path, field: str) -> Iterator[str]:
    """Return one text per non-blank line: the line itself or, in a JSON Lines file, its field named `field`."""
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        raise ValueError(f'{path} is a table; expected .txt with one text per line, or .jsonl with the field "{field}"')
    if suffix in JSON_SUFFIXES:
        return (record[field] for record in read_records(path, field))
    return (line for _, line in read_lines(path))


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` on success. A failure leaves `path` unchanged."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Atomically write `value` to `path` as indented UTF-8 JSON."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_manifest(path: Path, max_format_version: int) -> dict[str, Any]:
    """Read the JSON manifest of a stored directory, whose "format" must be from 1 to `max_format_version`."""
    manifest = read_json(path)
    format_version = manifest.get("format") if isinstance(manifest, dict) else None
    if format_version not in range(1, max_format_version + 1):
        raise ValueError(
            f"{path} has format {format_version}, and this release of rage reads up to format {max_format_version}"
        )
    return manifest
