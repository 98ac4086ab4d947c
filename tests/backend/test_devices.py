"""Results on several devices and hosts must match those on a single device."""

import json
import re
import socket

import jax
import numpy as np
import pytest
from helpers import make_corpus_lines, read_json_output, start_python

from rage.cli import main
from rage.evaluation.device_benchmarks import build_workloads

# Arguments: the output directory, the number of model shards and, for two processes, the coordinator and the rank.
WORKLOAD_SCRIPT = """
import dataclasses, json, pathlib, sys, jax, numpy as np

output_directory = pathlib.Path(sys.argv[1])
model_shards = int(sys.argv[2])
if len(sys.argv) > 3:
    address, rank = sys.argv[3:]
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)

import rage
from rage.backend.mesh import to_host
from rage.core.profile import PROFILES
from rage.engine import draft_length

draft_length.VERIFY_OVERHEAD = -0.99  # Forces speculation, although the draft model is as large as the target model.
lm = rage.load("tang", model_shards=model_shards)
prompts = ["白日", "", "春风吹", "山", "明月"]
guided = rage.Using(rage.Guided(lm.model, [5, 6], [1, 1], 1.5), rage.Greedy())
strategies = [
    rage.Sample(rage.Temperature([1, 0, 2, 1, 1]), rage.TopP(0.9)),
    rage.Beam(2),
    rage.Speculative(guided, lm, guesses=1),
]
tokens = [
    [completion.tokens for completion in rage.complete(lm, prompts, strategy, max_new_tokens=8, stop="，")]
    for strategy in strategies
]
# The hidden-state judge is slow to compile, so it runs only with sharded weights and on several hosts.
judge = "states" if model_shards > 1 or jax.process_count() > 1 else lambda texts, _: np.array([*map(len, texts)])
options = {"max_new_tokens": 8, "baseline": False, "judge": judge, "out": output_directory / "sweep"}
sweep = rage.sweep(lm, "山", [0, 0.03], ["all"], prompts, **options)
PROFILES["cpu"] = dataclasses.replace(PROFILES["cpu"], max_batch_size=1)  # Most prompts join a running batch.
tokens.append([completion.tokens for completion in rage.complete(lm, prompts * 2, max_new_tokens=[2, 5] * 5)])
metrics = {}
if model_shards == 1:
    metrics = rage.train(output_directory.parent / "text.txt", output_directory / "model", "tang", 3)
# A host value beside a sharded array stays as it is.
logits, flag = to_host((lm.model.forward(*rage.pad_left([lm.encode("白日")])).logits, True))
assert flag is True
print(json.dumps({
    "tokens": [tokens, [row["tokens"] for row in sweep.generations()]],
    "logits": logits[0, -1].tolist(),
    "shard_fraction": lm.model.embedding.addressable_data(0).size / lm.model.embedding.size,
    "loss": metrics.get("cross_entropy"),
}))
"""

# Prints, for each batch size, the collectives in a sharded decode step and its maximum error in the logits.
COUNT_COLLECTIVES_SCRIPT = """
import dataclasses, json, re, jax, numpy as np, rage
from flax.traverse_util import path_aware_map
from rage.backend.mesh import make_mesh
from rage.decoding.inputs import DecodeInputs
from rage.decoding.step import prefill_decode_state, run_decode_step, select_tokens
from rage.models.config import DecoderConfig
from rage.models.decoder import Decoder
from rage.models.sharding import shard_weight

COLLECTIVE_PATTERN = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?\\("

config = DecoderConfig(64, 32, 32, 3, 8, 4, 4, 48, norm="rms", mlp="swiglu", rope_theta=100.0)
reference_model = jax.tree.map(lambda weight: 9 * np.array(weight), Decoder.random(jax.random.key(0), config))
mesh = make_mesh(4)
config = dataclasses.replace(config, mesh=mesh)
sharded_params = path_aware_map(
    lambda path, weight: shard_weight(config, path, weight, mesh, "float32"), reference_model.params
)
sharded_model = Decoder(sharded_params, config)
strategy = rage.Sample(rage.TopP(0.9))
results = []
for batch_size in (1, 3):
    tokens, mask = rage.pad_left([[1, 2, 3]] * batch_size)
    inputs = DecodeInputs(tokens, mask, np.full(batch_size, 9), np.int32(8), 8, ())
    keys = jax.random.split(jax.random.key(0), (batch_size, 1))

    def prefill_state(model):
        return prefill_decode_state(model, inputs, strategy, keys, 8)

    @jax.jit
    def decode_token(model, state):
        return run_decode_step(model, select_tokens(model, inputs, strategy, state).tokens, None, state.cache)

    sharded_state = prefill_state(sharded_model)
    hlo_text = decode_token.lower(sharded_model, sharded_state).compile().as_text()
    expected_logits = np.asarray(decode_token(reference_model, prefill_state(reference_model))[0].logits)
    actual_logits = np.asarray(decode_token(sharded_model, sharded_state)[0].logits)
    results.append([len(re.findall(COLLECTIVE_PATTERN, hlo_text)), float(abs(actual_logits - expected_logits).max())])
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    """A directory that contains the training corpus `text.txt`."""
    directory = tmp_path_factory.mktemp("devices")
    (directory / "text.txt").write_text("\n".join(make_corpus_lines()), encoding="utf-8")
    return directory


@pytest.fixture(scope="module")
def single_device_results(work_directory):
    return read_json_output(start_python(WORKLOAD_SCRIPT, work_directory / "single", 1))


def assert_results_match(actual, expected, compare_loss=True):
    """Compare two outputs of `WORKLOAD_SCRIPT`: tokens exactly, logits and the training loss within a tolerance."""
    assert actual["tokens"] == expected["tokens"]
    np.testing.assert_allclose(actual["logits"], expected["logits"], atol=1e-4)
    if compare_loss:
        assert abs(actual["loss"] - expected["loss"]) < 1e-3


# Two model shards leave two data shards, and the two processes train with data parallelism.
@pytest.mark.parametrize("model_shards", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_four_devices_match_single_device(work_directory, single_device_results, model_shards):
    process = start_python(WORKLOAD_SCRIPT, work_directory / f"four-{model_shards}", model_shards, num_devices=4)
    results = read_json_output(process)
    # Training does not shard the model.
    assert_results_match(results, single_device_results, compare_loss=model_shards == 1)
    assert results["shard_fraction"] == 1 / model_shards


def test_two_processes_match_single_device(work_directory, single_device_results):
    with socket.socket() as free_port_socket:
        free_port_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free_port_socket.getsockname()[1]}"
    processes = [start_python(WORKLOAD_SCRIPT, work_directory / "hosts", 1, address, rank) for rank in (0, 1)]
    try:
        for process in processes:
            assert_results_match(read_json_output(process), single_device_results)
    finally:
        for process in processes:
            process.kill()
    assert "figures" in json.loads((work_directory / "hosts/model/rage.json").read_text())
    assert not list(work_directory.glob("hosts/*/.*"))  # No lock file or temporary file remains.


def test_sharded_decode_step_uses_two_collectives_per_layer():
    num_layers = 3
    num_vocabulary_tables = 2  # The embedding and the LM head need one collective each.
    for num_collectives, max_error in read_json_output(start_python(COUNT_COLLECTIVES_SCRIPT, num_devices=4)):
        assert 0 < num_collectives <= 2 * num_layers + num_vocabulary_tables
        assert max_error < 1e-4


def test_check_command_runs_with_tiny_shape(capsys):
    main(["check", "--shape", "tiny"])
    stdout = capsys.readouterr().out
    assert 0 < float(re.search(r"by (\S+) on average in bfloat16", stdout)[1]) < 0.2
    workloads = re.findall(r"\| tiny \| ([^|]+) \| [\d,]+ \([\d.]+\) \| [\d,]+; rage is \d+% \|", stdout)
    assert workloads == list(build_workloads(jax.default_backend() != "cpu"))
