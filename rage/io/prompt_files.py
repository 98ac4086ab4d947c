"""Parse prompt files: plain text, JSON, JSON Lines, CSV and TSV.

Each prompt is returned with its location for error messages, such as "prompts.csv, line 3".
"""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rage.io.files import JSON_SUFFIXES, TABLE_SUFFIXES, format_filename, read_text

RawPrompt = str | list[dict[str, str]]  # A string, or the messages of a conversation.
type LocatedPrompt = tuple[str, RawPrompt]  # The location of a prompt in its file, and the prompt.
type TableRow = tuple[int, list[str]]  # The line number on which a row starts, and its cells.

PROMPT_COLUMN_NAMES = ("prompt", "prompts", "prompt.text")
DELIMITERS = ",;\t"
JSON_START_PATTERN = re.compile(r'\s*(\{\s*"|\[\s*["{\[])')
JSON_SEPARATOR_PATTERN = re.compile(r"[\s,]*")


class _JsonSpan(NamedTuple):
    """A decoded JSON value, the line number on which it starts, and its character range [start, end) in the file."""

    value: Any
    line_number: int
    start: int
    end: int


def read_prompt_file(path: Path) -> Iterator[LocatedPrompt]:
    """Return the (location, prompt) pairs of a prompt file, or of standard input if `path` is "-".

    The suffix selects the format. Without one, as for a pipe, the format is detected from the start of the content.
    """
    filename = format_filename(path)
    suffix = path.suffix.lower()
    text = read_text(path)
    if suffix in JSON_SUFFIXES or (not suffix and JSON_START_PATTERN.match(text)):
        located_values = parse_json_values(filename, text)
        return ((location, _extract_prompt(value, location)) for location, value in located_values)
    if suffix in TABLE_SUFFIXES or (not suffix and _starts_with_table_header(text)):
        return _parse_table_prompts(filename, text)
    numbered_lines = enumerate(text.split("\n"), 1)
    return ((f"{filename}, line {line_number}", line) for line_number, line in numbered_lines if line.strip())


def is_conversation(value: Any) -> bool:
    """Return whether `value` is a non-empty list of chat messages."""
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    """Return whether `value` is a dict with a "role", and a string, a list of text parts or `tool_calls` as content."""
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        return False
    content = value.get("content")
    if isinstance(content, list):
        return all(isinstance(item, dict) and isinstance(item.get("text"), str) for item in content)
    return isinstance(content, str) or (content is None and bool(value.get("tool_calls")))


def parse_json_values(filename: str, text: str) -> Iterator[tuple[str, Any]]:
    """Yield the JSON values in `text`, which start on distinct lines, or the items of a non-conversation array.

    Each is a (location, value) pair, where the location gives `filename` and the line, for error messages.
    """
    previous_line_number = 0
    for span in _scan_json_values(filename, text, start=0, stop=len(text), line_number=1):
        location = f"{filename}, line {span.line_number}"
        if span.line_number == previous_line_number:
            raise ValueError(f"{location}: not valid JSON; expected one value per line")
        if isinstance(span.value, list) and not is_conversation(span.value):
            # Scan again between the brackets, to get the line number of each item.
            items = _scan_json_values(filename, text, span.start + 1, span.end - 1, span.line_number)
            for item_number, item in enumerate(items, 1):
                yield f"{filename}, line {item.line_number}, item {item_number}", item.value
        else:
            yield location, span.value
        previous_line_number = span.line_number


def _scan_json_values(filename: str, text: str, start: int, stop: int, line_number: int) -> Iterator[_JsonSpan]:
    """Yield the JSON values, separated by whitespace or commas, in `text[start:stop]`.

    `line_number` is the line that contains the offset `start`. `filename` is for error messages.
    """
    decoder = json.JSONDecoder()
    end = start
    while True:
        previous_start = start
        start = JSON_SEPARATOR_PATTERN.match(text, end).end()  # type: ignore[union-attr]
        if start >= stop:
            return
        line_number += text.count("\n", previous_start, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"{filename}, line {line_number}: not valid JSON ({error})") from None
        yield _JsonSpan(value, line_number, start, end)


def _extract_prompt(value: Any, location: str) -> RawPrompt:
    """Return the prompt in a JSON value: the value itself, or its field "prompt", "prompt.text" or "messages".

    Raises:
        ValueError: If that is neither a string nor a conversation. The message starts with `location`.
    """
    if isinstance(value, dict):
        value = value.get("messages") if value.get("prompt") is None else value["prompt"]
    if isinstance(value, dict):
        value = value.get("text")
    if isinstance(value, str) or is_conversation(value):
        return value
    if isinstance(value, list):
        raise ValueError(f'{location}: expected each message of a conversation to have a "role" and a "content" string')
    raise ValueError(f'{location}: no text in the field "prompt" or "prompt.text", and no "messages"')


def _parse_table_prompts(filename: str, text: str) -> Iterator[LocatedPrompt]:
    """Return the prompts of the CSV or TSV table in `text`.

    The delimiter is the first of `DELIMITERS` that gives a header with a prompt column and rows of the header's
    length. If none does, the first error is raised.
    """
    errors = []
    for delimiter in DELIMITERS:
        try:
            prompts = _read_prompt_column(filename, parse_table_rows(filename, text, delimiter))
        except ValueError as error:
            errors.append(error)
            continue
        if prompts is not None:
            return iter(prompts)
    if errors:
        raise errors[0]
    raise ValueError(f'{filename} has no column "prompt"; expected that name in the header row')


def parse_table_rows(filename: str, text: str, delimiter: str) -> Iterator[TableRow]:
    """Yield the starting line number and the cells of each non-blank row of the table in `text`."""
    # If the header has a space after the delimiter, such spaces are formatting. Otherwise they belong to the prompt.
    skip_initial_space = f"{delimiter} " in get_first_line(text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=skip_initial_space, strict=True)
    line_number = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{filename}, line {line_number}: {error}; enclose the cell in quotes, and double any quote inside it"
        ) from None


def validate_row_length(location: str, cells: list[str], header: list[str]) -> None:
    """Raise ValueError, starting with `location`, unless the row `cells` is as long as `header`."""
    if len(cells) != len(header):
        raise ValueError(f"{location}: the row has {len(cells)} cells; expected {len(header)}, as in the header")


def _read_prompt_column(filename: str, rows: Iterator[TableRow]) -> list[LocatedPrompt] | None:
    """Return the cells of the prompt column of a table with their locations, or None if it has no such column."""
    header_line_number, header = _read_header(rows)
    column_indices = _find_prompt_columns(header)
    if not column_indices:
        return None
    if len(column_indices) > 1:
        raise ValueError(
            f"{filename}, line {header_line_number}: {len(column_indices)} columns are named as prompts; expected 1"
        )
    prompts: list[LocatedPrompt] = []
    for line_number, cells in rows:
        location = f"{filename}, line {line_number}"
        validate_row_length(location, cells, header)
        prompt = cells[column_indices[0]]
        if not prompt.strip():
            raise ValueError(f'{location}: no text in the column "prompt"')
        prompts.append((location, prompt))
    return prompts


def _read_header(rows: Iterator[TableRow]) -> TableRow:
    """Consume `rows` up to the header and return it, skipping title rows, which have a single non-empty cell.

    The result has no cells if the table has no header.
    """
    for line_number, cells in rows:
        if _find_prompt_columns(cells) or sum(map(bool, cells)) > 1:
            return line_number, cells
    return 1, []


def _find_prompt_columns(header: list[str]) -> list[int]:
    """Return the indices of the `header` cells in `PROMPT_COLUMN_NAMES`, ignoring case and surrounding spaces."""
    return [index for index, cell in enumerate(header) if cell.strip().lower() in PROMPT_COLUMN_NAMES]


def _starts_with_table_header(text: str) -> bool:
    """Return whether the first line of `text`, split at any delimiter or quote, names a prompt column."""
    cells = re.split(f'["{DELIMITERS}]', get_first_line(text))
    return bool(_find_prompt_columns(cells))


def get_first_line(text: str) -> str:
    """Return the first non-blank line of `text`, without leading whitespace."""
    return text.lstrip().partition("\n")[0]
