"""Reads and writes the records in a sweep directory. docs/formats.md specifies the files."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from rage.evaluation.summary import Record
from rage.io.files import parse_json_line

FORMAT_VERSION = 4
MANIFEST_FILENAME = "sweep.json"
RECORDS_FILENAME = "generations.jsonl"
ADDED_KEYS_BY_FORMAT = {2: ("labels", "bare_affinity", "opens_on_goal", "worst_token"), 4: ("repeated_stems",)}


def read_records(path: Path) -> Iterator[Record]:
    """Yield the records of a JSON Lines file, if it exists. Skip a last line that a killed process left partial."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            if line.strip() and line.endswith(b"\n"):
                yield parse_json_line(path, line_number, line)


def truncate_partial_record(path: Path) -> None:
    """Remove a last line without a newline, which a killed process can leave."""
    if path.exists():
        with path.open("r+b") as file:
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))


def append_records(path: Path, records: Sequence[Record], format_version: int) -> None:
    """Append `records` as JSON lines, without the keys that the directory's `format_version` lacks.

    A summary column would otherwise average over only some of the texts.
    """
    omitted_keys = {key for version, keys in ADDED_KEYS_BY_FORMAT.items() if version > format_version for key in keys}
    stored_records = ({key: value for key, value in record.items() if key not in omitted_keys} for record in records)
    with path.open("a", encoding="utf-8", newline="\n") as file:
        file.write("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in stored_records))
