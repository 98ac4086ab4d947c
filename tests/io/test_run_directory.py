import subprocess

import pytest
from helpers import make_corpus_lines, start_python

import rage
from rage.io.run_directory import lock_run_directory

MANIFEST = {"format": 1, "settings": {}}
HOLD_LOCK_SCRIPT = f"""
import pathlib, sys
from rage.io.run_directory import lock_run_directory
with lock_run_directory(pathlib.Path(sys.argv[1], "run.json"), {MANIFEST}):
    print("locked", flush=True)
    input()
"""


def test_lock_run_directory_rejects_second_run_until_first_is_killed(tang, tmp_path):
    corpus_path = tmp_path / "text.txt"
    corpus_path.write_text("\n".join(make_corpus_lines()), encoding="utf-8")
    output_directory = tmp_path / "out"
    with start_python(HOLD_LOCK_SCRIPT, output_directory, stdin=subprocess.PIPE) as lock_holder:
        assert lock_holder.stdout.readline() == "locked\n"
        for start_second_run in (
            lambda: rage.train(corpus_path, output_directory, "tang", 1),
            lambda: rage.fit(corpus_path, tang, output_directory),
            lambda: rage.sweep(tang, "山", [0.1], ["all"], "白日", out=output_directory),
        ):
            with pytest.raises(ValueError, match="another run is writing to"):
                start_second_run()
        lock_holder.kill()
    with lock_run_directory(output_directory / "run.json", MANIFEST | {"note": "new"}) as manifest:
        assert manifest == MANIFEST
    assert [path.name for path in output_directory.iterdir()] == ["run.json"]
