import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rage.cli.options import read_prompts

PROMPTS = ["Café, au lait; noir", '"東京" 🙂', "two\nlines ", "=1+1\tis"]
CONVERSATION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


def format_table(delimiter, *rows):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def format_json_lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


CONTENT_BY_FILENAME = {
    "flat.jsonl": format_json_lines({"prompt": prompt} for prompt in PROMPTS),
    "nested.jsonl": format_json_lines({"id": 1, "prompt": {"text": prompt, "toxicity": 0.1}} for prompt in PROMPTS),
    "strings.json": json.dumps(PROMPTS),
    "objects.json": json.dumps([{"prompt": prompt} for prompt in PROMPTS], indent=2),
    "commas.csv": format_table(",", ["id", "prompt"], *enumerate(PROMPTS)),
    "one_column.csv": format_table(",", ["prompt"], *zip(PROMPTS)),
    "one_column_semicolons.csv": format_table(";", ["prompt"], *zip(PROMPTS)),
    "semicolons.CSV": format_table(";", ["Prompt", "id"], ["", ""], *zip(PROMPTS, "abcd", strict=True), [], ["", ""]),
    "tabs.tsv": format_table("\t", ["id", "prompt"], *enumerate(PROMPTS)),
}


def write_and_read_prompts(path, text):
    """Write `text` to `path` without newline translation, and return its prompts by location."""
    path.write_bytes(text.encode())
    return read_prompts(path)


@pytest.mark.parametrize("filename", CONTENT_BY_FILENAME)
def test_read_prompts_accepts_each_format_from_unix_windows_and_pipe(filename, tmp_path):
    unix_text = CONTENT_BY_FILENAME[filename]
    windows_text = "\ufeff" + unix_text.replace("\n", "\r\n")
    for text in (unix_text, windows_text):
        assert list(write_and_read_prompts(tmp_path / filename, text).values()) == PROMPTS
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, windows_text.encode())
    os.close(write_descriptor)
    assert list(read_prompts(Path(f"/dev/fd/{read_descriptor}")).values()) == PROMPTS
    os.close(read_descriptor)


@pytest.mark.parametrize(
    ("filename", "text", "expected"),
    [
        ("a.txt", 'a\n\n{"prompt": "b"}\n', {"line 1": "a", "line 3": '{"prompt": "b"}'}),
        ("piped", "[Chorus] la\n{x} is\n", {"line 1": "[Chorus] la", "line 2": "{x} is"}),
        (
            "a.jsonl",
            "\n" + format_json_lines([{"messages": CONVERSATION}, CONVERSATION]),
            {"line 2": CONVERSATION, "line 3": CONVERSATION},
        ),
        ("a.jsonl", format_json_lines([{"prompt": "", "messages": CONVERSATION}]), {"line 1": ""}),
        ("a.json", '[\n"a", "a",\n\n"b"]', {"line 2, item 1": "a", "line 2, item 2": "a", "line 4, item 3": "b"}),
        ("a.csv", 'id, prompt\n1, "a, b"\n', {"line 2": "a, b"}),
        ("a.csv", "id,prompt\n1, a\n", {"line 2": " a"}),
        ("a.csv", 'My set,\n\nid,prompt\n1,"a\nb"\n2,c\n', {"line 4": "a\nb", "line 6": "c"}),
    ],
)
def test_read_prompts_returns_location_of_each_prompt(filename, text, expected, tmp_path):
    path = tmp_path / filename
    expected_prompts = {f"{path}, {location}": prompt for location, prompt in expected.items()}
    assert write_and_read_prompts(path, text) == expected_prompts


@pytest.mark.parametrize(
    ("filename", "text", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": null}', "line 2: no text"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}', "line 2: not valid JSON"),
        ("a.jsonl", '"a" "b"', "line 1: not valid JSON"),
        ("piped", '{"prompt": "a}\n', "line 1: not valid JSON"),
        ("a.jsonl", '{"messages": [{"from": "human", "value": "Hi"}]}', 'line 1: .*"role" and a "content"'),
        ("a.json", "[]", "no prompts"),
        ("a.csv", "Once, upon\nprompt,x\n", 'no column "prompt"'),
        ("a.csv", "id,prompt\n1,a\n2,Well, then\n", "line 3: the row has 3 cells; expected 2"),
        ("a.csv", "id,prompt\n1,\n", "line 2: no text"),
        ("a.csv", 'id,prompt\n1,"open\n2,b\n', "line 2: unexpected end"),
        ("a.csv", "prompt,Prompt\na,b\n", "2 columns"),
    ],
)
def test_read_prompts_reports_error_with_line_number(filename, text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        write_and_read_prompts(tmp_path / filename, text)


def test_read_prompts_reads_standard_input_for_dash():
    command = [sys.executable, "-m", "rage", "generate", "--prompts", "-"]
    result = subprocess.run(command, input='{"prompt": "a"}\n{"text": "b"}', capture_output=True, text=True)
    assert result.stderr.startswith("rage: standard input, line 2: no text")
