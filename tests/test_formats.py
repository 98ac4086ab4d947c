"""Backward compatibility of stored files. The fixtures are never regenerated: each release must load them unchanged."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rage
from rage.models.lookahead_network import GatedPredictor
from rage.models.model_directory import BUNDLED_MODELS_DIRECTORY

FIXTURES = Path(__file__).parent / "fixtures"


def test_trained_model_format_1_loads():
    lm = rage.load(FIXTURES / "trained_v1", "float32")
    (completion,) = rage.complete(lm, "ri", rage.Greedy(), max_new_tokens=3)
    assert completion.text == "ver"
    assert completion.log_probs == pytest.approx([-0.0355, -0.0293, -0.1266], abs=1e-3)
    np.testing.assert_allclose(lm.world.future.table[2, :3], [0.0297, 0.0991, 0.0765], atol=1e-3)
    np.testing.assert_allclose(lm.world.next_state.table[2, :3], [0.3485, 0.5016, 0.1870], atol=1e-3)
    assert rage.complete(lm, "sky ", rage.steer(lm, "東京", 0, rule="future"), max_new_tokens=2)[0].text == "京東"


def test_world_model_fitted_on_mini1_loads_mini1_weights(tmp_path):
    shutil.copytree(BUNDLED_MODELS_DIRECTORY / "mini1/world", tmp_path / "world")
    manifest = {"format": 1, "figures": {}, "decoder": "mini", "fingerprint": "780d6a5a2c63cf76"}
    (tmp_path / "rage.json").write_text(json.dumps(manifest))
    lm = rage.load(tmp_path)
    assert (lm.revision, lm.world_directory) == ("780d6a5a2c63cf76", tmp_path)


def test_model_directory_format_2_loads():
    lm = rage.load(FIXTURES / "fitted_v2", "float32", predictor=GatedPredictor(width=8, query_size=4))
    for horizon, expected in {
        "words": [0.0006254, 1.253e-05, -0.0002213],
        "topics": [0.0001639, 0.0009585, -0.001017],
    }.items():
        lookahead = lm.get_lookahead(horizon)
        queries = lookahead.compute_queries(np.ones((1, 24)), np.array([[[5, -1]]]), np.ones((1, 1)), np.ones(1))
        np.testing.assert_allclose(lookahead.score_vocabulary(queries)[0, 2:5], expected, rtol=0.02)


def test_config_record_matches_format_1():
    expected = json.loads((FIXTURES / "trained_v1/rage.json").read_bytes())["config"]
    record = rage.load(FIXTURES / "trained_v1").decoder.config.to_record()
    assert json.loads(json.dumps(record)) == expected


def test_sweep_format_1_loads(tmp_path):
    sweep = rage.Sweep(shutil.copytree(FIXTURES / "sweep_v1", tmp_path / "sweep"))
    assert sweep.settings["prompts"] == ["白日", "春"]
    assert len(list(sweep.generations())) == 6
    assert [row["perplexity"] for row in sweep.summary] == pytest.approx([21.6025, 1953.88, 30.1097], rel=1e-4)
    sweep.write_reports()
    assert (sweep.folder / "summary.csv").read_bytes() == (FIXTURES / "sweep_v1/summary.csv").read_bytes()


def test_sweep_format_2_loads(tmp_path):
    sweep = rage.Sweep(shutil.copytree(FIXTURES / "sweep_v2", tmp_path / "sweep"))
    assert [(row["method"], row["strength"]) for row in sweep.summary][1:3] == [("top-p", 0.9), ("steer", 0.025)]
    assert len(list(sweep.generations())) == 8
    sweep.write_reports()
    assert (sweep.folder / "summary.csv").read_bytes() == (FIXTURES / "sweep_v2/summary.csv").read_bytes()


def test_sweep_format_3_loads_and_resumes(mini, tmp_path):
    def run_sweep(length_penalty):
        methods = {
            "beams": rage.Beam(2, length_penalty=length_penalty),
            "hinted": rage.Hinted(rage.Greedy(), "planet"),
            "top-p": (lambda p: rage.Sample(rage.TopK(10), rage.TopP(p)), [0.5, 0.9]),
        }
        return rage.sweep(mini, prompts=["It was", "Last week"], methods=methods, max_new_tokens=4, out=directory)

    directory = shutil.copytree(FIXTURES / "sweep_v3", tmp_path / "sweep")
    expected_summary = (directory / "summary.csv").read_text()
    rage.Sweep(directory).write_reports()
    assert (directory / "summary.csv").read_text() == expected_summary
    expected_texts = [record["text"] for record in rage.Sweep(directory).generations()]
    lines = (directory / "generations.jsonl").read_bytes().splitlines(keepends=True)
    (directory / "generations.jsonl").write_bytes(b"".join(lines[:-1]))
    with pytest.raises(ValueError, match="length_penalty is 2"):
        run_sweep(2)
    assert [record["text"] for record in run_sweep(1).generations()] == expected_texts
    assert not any("repeated_stems" in row for row in rage.Sweep(directory).summary)


def test_sweep_format_4_loads():
    sweep = rage.Sweep(FIXTURES / "sweep_v4")
    (row,) = sweep.summary
    expected = np.mean([rage.repeated_stems(record["text"]) for record in sweep.generations()])
    assert row["repeated_stems"] == pytest.approx(expected) != 0


@pytest.mark.parametrize("suffix", ["safetensors", "gguf"])
def test_steering_vector_format_1_loads(suffix):
    vector = rage.SteeringVector.load(FIXTURES / f"steering_vector_v1.{suffix}")
    assert vector.model_type == "llama"
    assert {layer: values.tolist() for layer, values in vector.directions.items()} == {0: [1, -2], 10: [0.5, 3]}


def test_cost_head_format_1_loads(tang):
    head = rage.CostHead.load(FIXTURES / "cost_head_v1.safetensors")
    assert head.target.reward_token_ids[:3].tolist() == [840, 914, 882]
    np.testing.assert_allclose(head.weights[:2], [-0.01317, 0.25679], atol=1e-4)
    np.testing.assert_allclose(rage.steer(tang, head).edit.vector[:3], [0.26181, -0.37817, -0.31975], atol=1e-4)
