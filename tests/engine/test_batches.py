"""The engine's batching, compared with `generate` and with cache-free forward passes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine_helpers import generate_reference, make_prompts, make_tiny_lm, use_small_batches
from helpers import (
    get_token_lists,
    log_softmax,
    make_letter_model,
    make_random_table,
    make_tiny_decoder,
    read_json_output,
    start_python,
)

import rage
from rage.core.profile import PROFILES
from rage.decoding.generate import scan_decode_steps
from rage.engine import prefill
from rage.engine.prefix_tree import PrefixTree
from rage.engine.request import GenerationRequest
from rage.engine.runner import ModelRunner
from rage.models.memory import estimate_memory
from rage.steering.vectors import Nudge

COSTS = rage.TokenCosts(np.linspace(0, 1, 23))
STRATEGIES = {
    "sample": rage.Sample(rage.Temperature(3), rage.RepetitionPenalty(1.2)),
    "lookahead": rage.EnergySearch(
        COSTS, 0.5, temperature=2, rescore=rage.Real(rage.Direction(np.ones(16))), shortlist=3
    ),
    "beams": rage.Beam(3, rage.Temperature(3)),
    "many beams": rage.Beam(9, rage.Temperature(3)),
    "particles": rage.Particles(3, rage.EnergySearch(COSTS, 0.5, filters=(rage.Temperature(3),))),
}


@pytest.mark.parametrize("strategy_name", STRATEGIES)
def test_complete_matches_generate_under_admission(strategy_name):
    lm = make_tiny_lm()
    prompts = make_prompts([1, 30, 7, 7, 12, 20, 3])
    strategy = STRATEGIES[strategy_name]
    with use_small_batches(max_batch_size={1: 4, 3: 8, 9: 24}[strategy.rows(1)]):
        completions = rage.complete(lm, prompts, strategy, seed=range(7), max_new_tokens=40, end_tokens=(2, 5))
    expected = generate_reference(lm, prompts, strategy, range(7), 40, end_tokens=(2, 5))
    assert [completion.tokens for completion in completions] == get_token_lists(expected)
    log_probs = np.concatenate([completion.log_probs for completion in completions])
    np.testing.assert_allclose(log_probs, expected.log_probs[expected.mask], atol=1e-3)
    assert len({len(completion.tokens) for completion in completions}) > 2


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_complete_preserves_order_seeds_limits_and_settings_under_cache_growth(platform):
    lm = make_tiny_lm(rotary=False)
    prompts = make_prompts([3, 120, 9] * 4)
    limits = [140, 5, 1, 60] * 3
    sampler = rage.Sample(rage.Temperature(np.tile([0, 3], 6)))
    options = {"max_batch_size": 8, "num_concurrent_batches": 2} if platform == "cpu" else {}
    with use_small_batches(PROFILES[platform], steps_before_fusion=50, **options):
        completions = rage.complete(lm, prompts, sampler, seed=range(12), max_new_tokens=limits)
        deltas = list(rage.stream(lm, prompts[7], rage.Sample(rage.Temperature(3)), seed=7, max_new_tokens=60))
    expected = get_token_lists(generate_reference(lm, prompts, sampler, range(12), 140))
    assert [completion.tokens for completion in completions] == [
        tokens[:limit] for tokens, limit in zip(expected, limits, strict=True)
    ]
    assert "".join(deltas) == completions[7].text


@pytest.mark.parametrize(("positions", "shares_prompts"), [(None, True), ("all", False), ("reply", False)])
def test_packed_prefill_matches_padded_prefill(positions, shares_prompts):
    lm = make_tiny_lm()
    prompts = [*make_prompts([1, 40, 9, 3, 22]), "abc", "abc", "abcab"]
    runner = ModelRunner(shares_prompts=shares_prompts)
    for seed in range(2):  # The second batch reuses a prefix of the first.
        nudge = Nudge(np.random.default_rng(seed).normal(size=(8, 16)))
        model = lm.model.editing(0, nudge, positions) if positions else lm.model
        batch = rage.pad_left([lm.encode("ddd" + prompt) for prompt in prompts[:: 1 - 2 * seed]])
        with use_small_batches(prefill_chunk_size=16):
            actual, actual_cache, _ = runner.prefill(model, *batch, 1)
        expected, expected_cache = model.prefill(*batch, 1)
        np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-3)
        actual, expected = (model.extend(np.full(8, 7), cache)[0] for cache in (actual_cache, expected_cache))
        np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-3)


@pytest.mark.parametrize("wrapper", ["none", "soft prompt", "guidance"])
def test_shared_prefix_is_prefilled_once_across_admissions(wrapper, monkeypatch):
    lm = make_tiny_lm()
    model = {
        "none": lm.model,
        "soft prompt": rage.SoftPrompt(lm.model, lm.model.embedding[:3]),
        "guidance": rage.Guided(lm.model, [5, 6], [1, 1], 1.5),
    }[wrapper]
    lm = dataclasses.replace(lm, model=model)
    chunk_starts = []
    run_chunk = prefill._run_chunk

    def record_chunk(decoder, inputs, metadata, buffers):
        chunk_starts.append(int(metadata.start))
        return run_chunk(decoder, inputs, metadata, buffers)

    monkeypatch.setattr(prefill, "_run_chunk", record_chunk)
    prompts = ["wvu" * 10 + prompt for prompt in make_prompts([2, 9, 5, 4, 8, 3, 6])]
    with use_small_batches():
        completions = rage.complete(lm, prompts, STRATEGIES["sample"], seed=range(7), max_new_tokens=6, end_tokens=(2,))
    expected = generate_reference(lm, prompts, STRATEGIES["sample"], range(7), 6, end_tokens=(2,))
    assert [completion.tokens for completion in completions] == get_token_lists(expected)
    num_contexts = 2 if wrapper == "guidance" else 1
    assert len(chunk_starts) == 4 * num_contexts
    assert chunk_starts[:num_contexts] == [0] * num_contexts
    assert min(chunk_starts[num_contexts:]) >= 30


def test_unrelated_embedding_prompts_share_only_the_soft_prompt():
    decoder = make_tiny_lm().model
    model = rage.SoftPrompt(decoder, decoder.embedding[:3])
    runner = ModelRunner()
    for prompt in ([4, 5, 6, 7], [8, 9, 10]):
        batch = rage.pad_left([prompt], 4)
        actual, _, _ = runner.prefill(model, *batch, 1)
        np.testing.assert_allclose(actual.logits, model.prefill(*batch, 1)[0].logits, atol=1e-3)


def test_prefix_tree_has_one_node_per_distinct_prefix():
    rows = [make_tiny_lm().encode(prompt) for prompt in make_prompts([1, 40, 9, 3, 22, 5, 5, 6])]
    prefixes = {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}
    node_count = PrefixTree.from_keys(*rage.pad_left(rows), 16).num_nodes
    assert node_count == len(prefixes) < sum(map(len, rows))


def test_extend_matches_forward_pass_with_multiple_tokens_and_rewind():
    model = make_tiny_decoder(rotary=True)
    _, cache = model.prefill(*rage.pad_left([[1, 2, 3], [4]]), 8)
    steps, cache = model.extend(np.array([[5, 6, 7], [8, 9, 10]]), cache)
    expected = model.forward(*rage.pad_left([[1, 2, 3, 5, 6, 7], [4, 8, 9, 10]]))
    np.testing.assert_allclose(steps.logits, expected.logits[:, -3:], atol=1e-3)
    step, _ = model.extend(np.array([11, 12]), cache.rewound(np.array([2, 0])))
    expected = model.forward(*rage.pad_left([[1, 2, 3, 5, 11], [4, 8, 9, 10, 12]]))
    np.testing.assert_allclose(log_softmax(step.logits), log_softmax(expected.logits[:, -1]), atol=1e-3)


def test_complete_evicts_finished_rows():
    batch_sizes = []
    transition_logits = jnp.log(jnp.eye(3)[jnp.array([2, 1, 2])])  # "a" is followed by the end token, "b" by "b".

    def record_forward_pass(tokens):
        jax.debug.callback(lambda: batch_sizes.append(len(tokens)))
        return transition_logits[tokens]

    model = rage.Uncached(record_forward_pass, 3, end_tokens=(2,))
    lm = dataclasses.replace(make_letter_model(np.eye(3), "ab$"), model=model)
    completions = rage.complete(lm, ["a"] * 15 + ["b"], max_new_tokens=20)
    jax.effects_barrier()
    assert [completion.text for completion in completions] == [""] * 15 + ["b" * 20]
    assert batch_sizes == [16, 16] + [1] * 18  # The first step was dispatched before the first sync.


def test_complete_does_not_recompile_within_shape_buckets(compiled_names, monkeypatch):
    monkeypatch.setattr("rage.core.jit.MAX_MEMORY_MAPS", 10**9)
    lm = make_tiny_lm()
    rage.complete(lm, make_prompts([20, 21, 22, 23, 24]), max_new_tokens=9, stop="abc")
    rage.complete(lm, make_prompts([12] * 7), max_new_tokens=30, stop="abc")
    compiled_names.clear()
    rage.complete(lm, make_prompts([3, 50, 9, 20, 8, 15]), max_new_tokens=45, stop="cab", seed=45)
    rage.complete(lm, make_prompts([14] * 8), max_new_tokens=2, stop=["bca", "dddddd"], seed=2)
    assert compiled_names == []


def test_bounded_jit_limits_live_executables():
    script = """
import jax, rage, rage.core.jit as jit
jit.MAX_MEMORY_MAPS = 4 * jit.MAPS_PER_MODEL_FUNCTION
model = rage.Uncached(lambda tokens: jax.nn.one_hot(tokens, 3), 3)
executable_counts = []
for max_new_tokens in range(1, 13):
    rage.generate(jax.random.split(jax.random.key(0), 1), model, rage.Greedy(), [[0]], [[True]], max_new_tokens)
    executable_counts.append(len(jax.devices()[0].client.live_executables()))
print(executable_counts)"""
    executable_counts = read_json_output(start_python(script))
    assert max(executable_counts[6:]) <= max(executable_counts[:6]) > executable_counts[0]


def test_memory_estimate_limits_batch_size_and_rejects_before_compiling(mini, monkeypatch, compiled_names):
    def set_free_bytes(byte_count):
        monkeypatch.setattr("rage.decoding.memory_estimate.get_free_bytes", lambda: byte_count)

    def count_concurrent_prompts():
        request = GenerationRequest.create(mini, ["It was"] * 100, None, 32)
        return sum(len(scheduler.start_batch()) for scheduler in request.plan.create_schedulers())

    set_free_bytes(2**33)
    unconstrained_count = count_concurrent_prompts()
    set_free_bytes(estimate_memory(mini.model, 16, 32).scratch_bytes + 10**7)
    logits_bytes_per_row = 8 * 4 * mini.model.vocab_size
    assert 1 < count_concurrent_prompts() <= 10**7 // logits_bytes_per_row < unconstrained_count
    with pytest.raises(ValueError, match=r"4096 rows of 35 tokens would not fit in the 0.0 GB"):
        rage.complete(mini, "It was", rage.Beam(4096))
    with pytest.raises(ValueError, match="4096 rows of 48 tokens would not fit"):
        rage.beam_search(mini.model, rage.Beam(4096), *rage.pad_left([[1]]), 32)
    with pytest.raises(ValueError, match="would not fit"):
        rage.complete(mini, "It was", rage.EnergySearch(COSTS, 1, rescore=COSTS, shortlist=4000))
    assert not any("block" in name or scan_decode_steps.__name__ in name for name in compiled_names)
    rage.beam_search(make_tiny_decoder(), rage.Beam(7), *rage.pad_left([[1]]), 3)  # A call that fits does compile.
    assert any(scan_decode_steps.__name__ in name for name in compiled_names)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the limit applies to host memory")
def test_get_free_bytes_respects_address_space_limit():
    script = """
import resource, psutil
from rage.backend.memory import get_free_bytes
get_free_bytes()
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31, -1))
print(get_free_bytes())"""
    assert 0 < read_json_output(start_python(script)) <= 2**31


def test_complete_rejects_cache_with_scalar_leaf():
    class ScalarIndexModel(rage.Uncached):
        def prefill(self, tokens, mask, steps):
            step, cache = super().prefill(tokens, mask, steps)
            return step, {"text": cache, "index": jnp.int32(0)}

    lm = make_letter_model(make_random_table(0, 3), "abc")
    with pytest.raises(ValueError, match=r"cache\['index'\] has the shape \(\)"):
        rage.complete(dataclasses.replace(lm, model=ScalarIndexModel(lm.model.function, 3)), "a")
