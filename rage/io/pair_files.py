"""Parse files of contrasting example pairs: JSON, JSON Lines, CSV and TSV."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rage.io.files import JSON_SUFFIXES, format_filename, read_text
from rage.io.prompt_files import (
    DELIMITERS,
    JSON_START_PATTERN,
    RawPrompt,
    get_first_line,
    is_conversation,
    parse_json_values,
    parse_table_rows,
    validate_row_length,
)

# The field names of a positive and a negative example: rage's own, and those of preference data sets.
PAIR_FIELD_NAMES = (("positive", "negative"), ("chosen", "rejected"))


class ExamplePair(NamedTuple):
    """A positive and a negative example, and the prompt that precedes both, or None."""

    positive: RawPrompt
    negative: RawPrompt
    prompt: RawPrompt | None


def read_pair_file(path: Path) -> list[ExamplePair]:
    """Return the pairs in a file, or in standard input if `path` is "-". An error names the line of an invalid pair."""
    filename = format_filename(path)
    text = read_text(path)
    is_json = path.suffix.lower() in JSON_SUFFIXES or JSON_START_PATTERN.match(text)
    records = parse_json_values(filename, text) if is_json else _parse_table_records(filename, text)
    pairs = [_extract_pair(record, location) for location, record in records]
    if not pairs:
        raise ValueError(f'{filename} contains no pairs; expected records with the fields "positive" and "negative"')
    return pairs


def _parse_table_records(filename: str, text: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the location and the cells, by lowercase column name, of each row after a table's header."""
    rows = parse_table_rows(filename, text, max(DELIMITERS, key=get_first_line(text).count))
    _, header = next(rows, (1, []))
    column_names = [cell.strip().lower() for cell in header]
    for line_number, cells in rows:
        location = f"{filename}, line {line_number}"
        validate_row_length(location, cells, header)
        yield location, dict(zip(column_names, cells, strict=True))


def _extract_pair(record: Any, location: str) -> ExamplePair:
    """Return the pair in a JSON object or table row. `location` starts each error message."""
    fields = record if isinstance(record, dict) else {}
    pair_names = next((names for names in PAIR_FIELD_NAMES if fields.keys() >= set(names)), None)
    if pair_names is None:
        raise ValueError(f'{location}: expected the fields "positive" and "negative", or "chosen" and "rejected"')
    prompt = fields.get("prompt") or None
    for name in pair_names if prompt is None else (*pair_names, "prompt"):
        value = fields[name]
        if not (isinstance(value, str) and value) and not is_conversation(value):
            raise ValueError(f'{location}: "{name}" is {value!r:.60}; expected a non-empty string or a conversation')
    return ExamplePair(fields[pair_names[0]], fields[pair_names[1]], prompt)
