"""`rage vector`, its files of pairs, and `rage generate --vector`."""

import json
from pathlib import Path

import numpy as np
import pytest

import rage
from rage.cli import main
from rage.io.pair_files import ExamplePair, read_pair_file

PAIRS = [ExamplePair("山水", "风", "白日"), ExamplePair("明月", "花落", None)]
RECORDS = [json.dumps(pair._asdict(), ensure_ascii=False) for pair in PAIRS]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pairs.jsonl", "\ufeff" + "\r\n\r\n".join(RECORDS)),
        ("pairs.json", f"[\n{RECORDS[0]},\n{RECORDS[1]}\n]\n"),
        ("pairs.csv", '\ufeffPrompt; Positive; Negative\r\n白日; "山水"; 风\r\n\r\n; 明月; 花落\r\n'),
        ("pairs.tsv", "chosen\trejected\tprompt\n山水\t风\t白日\n明月\t花落\t\n"),
    ],
)
def test_read_pair_file_parses_each_format(name, text):
    Path(name).write_bytes(text.encode())
    assert read_pair_file(Path(name)) == PAIRS


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ("--strength -3 --layers 0 1", {"strength": -3, "layers": [0, 1]}),
        ("--ablate --layers all --positions all", {"mode": "ablate", "layers": "all", "positions": "all"}),
    ],
)
def test_commands_match_library(tang, capsys, options, arguments):
    Path("pairs.jsonl").write_text("\n".join(RECORDS), encoding="utf-8")
    main(["vector", "pairs.jsonl", "--model", "tang", "--method", "pca", "--read", "reply", "--out", "vector.gguf"])
    main(f"generate 白日 --model tang --max-new-tokens 4 --json --vector vector.gguf {options}".split())
    vector = rage.fit_steering_vector(tang, ["山水", "明月"], ["风", "花落"], "pca", prompts=["白日", ""], read="reply")
    (expected,) = rage.complete(rage.apply_steering_vector(tang, vector, **arguments), "白日", max_new_tokens=4)
    np.testing.assert_allclose(json.loads(capsys.readouterr().out)["log_probs"], expected.log_probs, atol=1e-4)


@pytest.mark.parametrize(
    ("text", "command", "message"),
    [
        ("", "vector pairs --out v", "pairs contains no pairs"),
        (f'{RECORDS[0]}\n{{"positive": "a"}}', "vector pairs --out v", 'line 2: expected the fields "positive"'),
        ("positive,negative\na,\n", "vector pairs --out v", "line 2: \"negative\" is ''"),
        ("positive,negative\na,b,c\n", "vector pairs --out v", "line 2: the row has 3 cells"),
        (RECORDS[0], "vector pairs --out pairs", "pairs already exists"),
        (RECORDS[0], "vector pairs --out v --chat", "no chat template"),
        (RECORDS[0], "generate 山 --vector pairs", "cannot read the steering vector pairs"),
        ("", "generate 山 --strength 0", "--strength requires --vector"),
    ],
)
def test_invalid_input_exits_with_cause_and_writes_nothing(text, command, message):
    Path("pairs").write_text(text, encoding="utf-8")
    with pytest.raises(SystemExit, match=message):
        main([*command.split(), "--model", "tang"])
    assert [(path.name, path.read_text("utf-8")) for path in Path().iterdir()] == [("pairs", text)]
