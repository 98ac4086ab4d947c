"""Properties of the StableHLO that rage lowers to for TPU and CUDA. These tests need no accelerator."""

import re

import jax
import numpy as np
import pytest
from helpers import make_keys, make_tiny_decoder

import rage
from rage.core.profile import PROFILES, use_profile
from rage.decoding.step import run_decode_step
from rage.engine.runner import ModelRunner, run_staged_decode_step
from rage.models.decoder_cache import repeat_cache, track_ancestry
from rage.training.cross_entropy import compute_cross_entropy


def lower_to_stablehlo(platform, function, *args):
    """Return the StableHLO text of `function(*args)` for `platform`."""
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def get_matmul_precisions(function):
    """Return the set of precisions, "HIGHEST" or "DEFAULT", of the matrix products in `function()` on a TPU."""
    matmul_lines = [line for line in lower_to_stablehlo("tpu", function).splitlines() if "dot_general" in line]
    return {"HIGHEST" if "HIGHEST" in line else "DEFAULT" for line in matmul_lines}


@pytest.mark.parametrize(("platform", "expects_barriers"), [("cpu", True), ("tpu", False), ("cuda", False)])
def test_optimization_barriers_are_lowered_only_for_cpu(platform, expects_barriers):
    model = make_tiny_decoder(rotary=True)

    def compute_loss_and_generate(keys, tokens, mask):
        loss = compute_cross_entropy(model.forward(tokens, mask).latent, model.head, tokens)
        return loss, rage.generate(keys, model, rage.Sample(rage.TopK(3)), tokens, mask, 4)

    stablehlo = lower_to_stablehlo(platform, compute_loss_and_generate, make_keys(2), *rage.pad_left([[1, 2], [3]]))
    assert ("optimization_barrier" in stablehlo) == expects_barriers


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("profile_name", ["cpu", "gpu"])  # A program may be exported from a machine with only a CPU.
def test_sampling_step_has_no_conditional_or_open_loop(platform, profile_name):
    if profile_name == "cpu" and jax.__version_info__ < (0, 12):
        pytest.skip("this JAX lowers platform_dependent to a case with a constant index")
    model = make_tiny_decoder(rotary=True)
    samplers = rage.Greedy(), rage.Sample(rage.Temperature(0.7), rage.TopK(3)), rage.Sample(rage.TopP(0.9))

    def generate_tokens(keys, tokens, mask):
        return [rage.generate(keys, model, sampler, tokens, mask, 4).tokens for sampler in samplers]

    with use_profile(PROFILES[profile_name]):
        stablehlo = lower_to_stablehlo(platform, generate_tokens, make_keys(2), *rage.pad_left([[1, 2], [3]]))
    assert not re.search(r"stablehlo\.(case|if)\b|optimization_barrier|callback", stablehlo)
    # Each loop compares a counter with a constant: one scan per sampler, and the threshold search.
    conditions = re.findall(r"cond \{\n(.*?)\n\s*\} do", stablehlo, re.DOTALL)
    assert len(conditions) == stablehlo.count("stablehlo.while") >= len(samplers) + 1
    for condition in conditions:
        assert re.findall(r"stablehlo\.(\w+)", condition) == ["constant", "compare", "return"]


@pytest.mark.parametrize(("batch_size", "num_beams"), [(1, None), (4, None), (4, 4)])
def test_compiled_step_copies_no_cache(batch_size, num_beams):
    model = make_tiny_decoder(rotary=True, max_positions=400)
    runner = ModelRunner(shares_prompts=bool(num_beams))
    batch = rage.pad_left([[1, 2]] * (batch_size // (num_beams or 1)))
    _, cache, _ = runner.prefill(model, *batch, 8, lambda _: 333)
    cache = track_ancestry(repeat_cache(cache, num_beams or 1))
    tokens = np.zeros(batch_size, np.int32)
    arguments = model, tokens, -np.arange(batch_size, dtype=np.int32) if num_beams else None, cache
    hlo = jax.jit(run_decode_step, donate_argnums=3).lower(*arguments).compile().as_text()
    cache_type = re.escape("f32" + str(list(cache.layers[0].keys.shape)).replace(" ", ""))
    assert re.search(cache_type, hlo)
    assert not re.search(rf"= {cache_type}\S* (copy|gather)\(", hlo)
    # The engine's stages also update the same buffers.
    addresses = [array.unsafe_buffer_pointer() for array in jax.tree.leaves(cache.layers)]
    _, cache = run_staged_decode_step(*arguments)
    assert [array.unsafe_buffer_pointer() for array in jax.tree.leaves(cache.layers)] == addresses


@pytest.mark.parametrize(("default_backend", "dtype"), [("cpu", "float32"), ("tpu", "bfloat16")])
def test_entry_points_export_for_tpu_and_cuda(default_backend, dtype):
    lm = rage.load("tang", dtype)
    steered_sampler = rage.steer(lm, "山")
    nucleus_sampler = rage.Sample(rage.NoRepeatNgram(2), rage.TopP(0.9))

    def call_entry_points(keys, tokens, mask):
        outputs = [
            rage.generate(keys, lm.model, nucleus_sampler, tokens, mask, 300),
            rage.beam_search(lm.model, rage.Beam(2, energy=steered_sampler), tokens, mask, 4),
            rage.particle_search(keys, lm.model, rage.Particles(2, steered_sampler), tokens, mask, 4),
            rage.generate(keys, lm.model, rage.Speculative(nucleus_sampler), tokens, mask, 4),
            rage.score(lm.model, tokens, mask),
        ]
        return jax.tree.leaves(outputs)

    export_function = jax.export.export(jax.jit(call_entry_points), platforms=["tpu", "cuda"])
    with use_profile(PROFILES[default_backend]):
        exported = export_function(make_keys(1), *rage.pad_left([[1, 2]]))
    stablehlo = exported.mlir_module()
    assert "stablehlo.while" in stablehlo
    assert "callback" not in stablehlo  # A host callback would stall each decode step.
    assert any("bf16" in line for line in stablehlo.splitlines() if "dot_general" in line) == (dtype == "bfloat16")
    assert {str(output.dtype) for output in exported.out_avals} == {"int32", "float32", "bool"}


def test_cpu_products_keep_default_precision(tang):
    # On a CPU, "highest" gives the same result with a slower kernel.
    with use_profile(PROFILES["cpu"]):
        assert get_matmul_precisions(lambda: tang.model.forward(*rage.pad_left([[1, 2]]))) == {"DEFAULT"}


def test_accelerator_products_request_full_precision_unless_overridden(tang):
    prompts = rage.pad_left([[1, 2]])
    hidden_states = np.ones((2, 24), np.float32)
    cost_head = rage.cost_head(tang, ["山"], ["日"])
    functions = [
        lambda: tang.model.forward(*prompts),
        lambda: rage.generate(make_keys(1), tang.model, rage.steer(tang, "山", rule="note", real=True), *prompts, 2),
        lambda: jax.grad(lambda model: rage.score(model, *prompts).log_probs.sum())(tang.model),
        lambda: rage.project(hidden_states, tang.decoder.head),
        lambda: cost_head(tang.world.frame(hidden_states)),
        lambda: tang.world.future(hidden_states[0], 1),
        lambda: rage.CostHead.fit(hidden_states, -hidden_states),
    ]
    with use_profile(PROFILES["tpu"]):
        assert [get_matmul_precisions(function) for function in functions] == [{"HIGHEST"}] * len(functions)
        with jax.default_matmul_precision("bfloat16"):
            assert get_matmul_precisions(functions[0]) == {"DEFAULT"}
