"""Each feature on each model family, with transformers as the reference.

The default run has one family for each kind of cache. `pytest -m slow` runs the entire matrix.
"""

import dataclasses
import functools
import re
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from helpers import get_token_lists, log_softmax, make_keys, read_json_output, start_python
from models.hf_helpers import (
    ATTENTION_MASK,
    INPUT_IDS,
    compute_hf_logits,
    load_hf_model,
    save_random_model,
    save_tokenizer,
    torch,
)

import rage
from rage.core.profile import get_profile, use_profile
from rage.engine.batch import Batch
from rage.layers.kv_cache import RING_HEADROOM

FAMILIES = [
    "mixtral", "qwen3_moe", "phi3", "phi4", "olmo3", "granite", "ministral3",
    "gemma4", "gemma4_moe", "gemma4_unified", "qwen3_5", "qwen3_5_moe",
]  # fmt: skip
# The prompts share prefixes. The longest one, and the longest reply, wrap around the ring of a window of 5.
PROMPT_IDS = [INPUT_IDS.ravel()[start:end].tolist() for start, end in ((0, 23), (0, 19), (5, 23), (20, 37))]
TOKEN_LIMITS = [24, 3, 7, 12]
# Shards the checkpoint in the first argument, saves it to the second, and prints its beam tokens and int8 logits.
SHARDED_SCRIPT = f"""
import json, sys, numpy as np, rage

lm = rage.load(sys.argv[1], "float32", model_shards=2)
rage.save(lm, sys.argv[2])
completions = rage.complete(lm, {PROMPT_IDS}, rage.Beam(2), max_new_tokens=24, end_tokens=())
int8_model = rage.load(sys.argv[1], "int8", model_shards=2).model
int8_logits = int8_model.forward(np.array({INPUT_IDS.tolist()}), np.ones({INPUT_IDS.shape}, bool)).logits
print(json.dumps([[completion.tokens for completion in completions], int8_logits.tolist()]))
"""


class Family(NamedTuple):
    """One checkpoint directory, loaded by rage and by transformers."""

    directory: Any
    lm: rage.LanguageModel
    hf_model: Any


def parametrize_families(*default_families, families=FAMILIES):
    """Run a test on each of `families`. All but `default_families` are marked as slow."""
    params = [pytest.param(name, marks=() if name in default_families else pytest.mark.slow) for name in families]
    return pytest.mark.parametrize("family", params, indirect=True)


@pytest.fixture(scope="module")
def load_family(tmp_path_factory):
    @functools.cache
    def load_architecture(architecture):
        directory = tmp_path_factory.mktemp(architecture)
        save_random_model(architecture, directory)
        save_tokenizer(directory)
        hf_model = load_hf_model(directory, attn_implementation="eager")
        hf_model.generation_config.update(eos_token_id=None, pad_token_id=0, do_sample=False)
        return Family(directory, rage.load(directory, "float32"), hf_model)

    return load_architecture


@pytest.fixture
def family(request, load_family):
    return load_family(request.param)


def generate_reference(hf_model, num_beams=1, token_limits=TOKEN_LIMITS):
    """Return the tokens that transformers generates for each of PROMPT_IDS alone."""
    return [
        hf_model.generate(
            torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), max_new_tokens=limit, num_beams=num_beams
        )[0, len(ids) :].tolist()
        for ids, limit in zip(PROMPT_IDS, token_limits, strict=True)
    ]


def complete_prompts(lm, strategy, **options):
    return rage.complete(lm, PROMPT_IDS, strategy, max_new_tokens=TOKEN_LIMITS, end_tokens=(), **options)


def generate_tokens(lm, strategy):
    return [completion.tokens for completion in complete_prompts(lm, strategy)]


def compute_reference_log_probs(hf_model, prompt_ids, tokens):
    """Return transformers' log-probabilities at each of `tokens`, [len(tokens), vocab_size]."""
    with torch.no_grad():
        logits = hf_model(torch.tensor([prompt_ids + tokens])).logits[0, len(prompt_ids) - 1 : -1]
    return log_softmax(logits.numpy())


def assert_log_probs_match(hf_model, completions):
    for prompt_ids, completion in zip(PROMPT_IDS, completions, strict=True):
        log_probs = compute_reference_log_probs(hf_model, prompt_ids, completion.tokens)
        expected = log_probs[np.arange(len(log_probs)), completion.tokens]
        np.testing.assert_allclose(completion.log_probs, expected, atol=2e-4)


@pytest.mark.parametrize("num_beams", [1, 3])
@parametrize_families("gemma4", "qwen3_5")
def test_tokens_match_transformers_when_admitted_in_mid_batch(family, num_beams, monkeypatch):
    admitted_batches = []
    insert_batch = Batch._insert_batch

    def record_admission(batch, admitted_batch, slots):
        admitted_batches.append(admitted_batch)
        insert_batch(batch, admitted_batch, slots)

    monkeypatch.setattr(Batch, "_insert_batch", record_admission)
    with use_profile(dataclasses.replace(get_profile(), max_batch_size=2 * num_beams, num_concurrent_batches=1)):
        tokens = generate_tokens(family.lm, rage.Greedy() if num_beams == 1 else rage.Beam(num_beams))
    assert admitted_batches
    assert tokens == generate_reference(family.hf_model, num_beams)


@parametrize_families()
def test_left_padded_array_api_matches_transformers(family):
    tokens, mask = rage.pad_left(PROMPT_IDS)
    for strategy, num_beams in ((rage.Greedy(), 1), (rage.Beam(3), 3)):
        generation = rage.generate(make_keys(4), family.lm.model, strategy, tokens, mask, 24, end_tokens=())
        assert get_token_lists(generation) == generate_reference(family.hf_model, num_beams, [24] * 4)


@parametrize_families("qwen3_5")
def test_forward_ignores_padding_at_any_position(family):
    mask = np.ones((2, 26), bool)
    mask[0, :6] = mask[1, [0, 3, 4, 11, 24, 25]] = False
    tokens = np.full(mask.shape, 7)
    tokens[mask] = INPUT_IDS.ravel()
    logits = np.asarray(family.lm.model.forward(tokens, mask).logits)
    np.testing.assert_allclose(logits[mask].reshape(2, 20, -1), compute_hf_logits(family.hf_model), atol=1e-4)


@parametrize_families()
def test_steering_vector_matches_forward_hook(family):
    vector = rage.fit_steering_vector(family.lm, ["abc", "abde"], ["xyz", "wxyz"])
    steered_lm = rage.apply_steering_vector(family.lm, vector, 2.0, layers=0, positions="all")
    unsteered_tokens = generate_reference(family.hf_model)
    update = 2 * torch.tensor(np.array(vector.directions[0]))
    with family.hf_model.model.layers[0].register_forward_hook(lambda _, __, output: output + update):
        assert generate_tokens(steered_lm, rage.Greedy()) == generate_reference(family.hf_model) != unsteered_tokens


@parametrize_families()
def test_constrained_particles_match_pattern_and_transformers_log_probs(family):
    pattern = "(a[d-k]){11}"  # The end token is "c".
    for strategy in (rage.Sample(), rage.Particles(4)):
        completions = rage.complete(family.lm, PROMPT_IDS, strategy, max_new_tokens=24, constraints=rage.Regex(pattern))
        assert all(re.fullmatch(pattern, completion.text) for completion in completions)
        assert_log_probs_match(family.hf_model, completions)


@parametrize_families()
def test_guidance_matches_two_transformers_passes(family):
    guided_model = rage.Guided(family.lm.model, [4, 9, 1], [1, 1, 1], 2.0)
    completions = complete_prompts(dataclasses.replace(family.lm, model=guided_model), rage.Greedy())
    for prompt_ids, completion in zip(PROMPT_IDS, completions, strict=True):
        conditional, unconditional = (
            compute_reference_log_probs(family.hf_model, prefix + prompt_ids, completion.tokens)
            for prefix in ([4, 9, 1], [])
        )
        assert completion.tokens == (2 * conditional - unconditional).argmax(-1).tolist()


@parametrize_families()
def test_speculation_gives_same_tokens_or_is_refused(family):
    for draft in (None, rage.load(family.directory, "int8")):
        strategy = rage.Speculative(rage.Greedy(), draft, guesses=15)
        if family.lm.decoder.config.recurrent_layers:
            with pytest.raises(ValueError, match=r"speculative decoding is not supported .* recurrent"):
                generate_tokens(family.lm, strategy)
        else:
            assert generate_tokens(family.lm, strategy) == generate_reference(family.hf_model)


@parametrize_families()
def test_sharded_model_decodes_and_saves(family, tmp_path):
    tokens, int8_logits = read_json_output(start_python(SHARDED_SCRIPT, family.directory, tmp_path, num_devices=4))
    assert tokens == generate_reference(family.hf_model, 2, [24] * 4)
    int8_model = rage.load(family.directory, "int8").model
    np.testing.assert_allclose(int8_logits, int8_model.forward(INPUT_IDS, ATTENTION_MASK).logits, atol=1e-4)
    np.testing.assert_allclose(
        compute_hf_logits(load_hf_model(tmp_path)), compute_hf_logits(family.hf_model), atol=1e-4
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@parametrize_families()
def test_narrow_dtype_is_close_to_transformers(family, dtype):
    lm = rage.load(family.directory, dtype)
    _, cache = lm.model.prefill(INPUT_IDS[:, :-1], ATTENTION_MASK[:, :-1], 1)
    step, next_cache = lm.model.extend(INPUT_IDS[:, -1], cache)
    assert [array.dtype for array in jax.tree.leaves(next_cache)] == [array.dtype for array in jax.tree.leaves(cache)]
    expected = compute_hf_logits(family.hf_model)[:, -1]
    assert abs(step.logits - expected).mean() < 0.2 * expected.std()


@parametrize_families("gemma4", families=["gemma4"])
def test_cache_holds_only_window_and_no_shared_layers(family):
    tokens = np.zeros((1, 30), int)
    _, cache = jax.eval_shape(lambda: family.lm.model.prefill(tokens, tokens == 0, 34))
    prompt_layers, _ = cache.prefix.value
    assert [layer and layer.keys.shape[2:] for layer in prompt_layers] == [(5, 4), (30, 16), None, None]
    assert [layer and layer.keys.shape[2] for layer in cache.layers] == [5 + RING_HEADROOM, 34, None, None]
    with pytest.raises(ValueError, match=f"got 30 tokens per row; expected at most {RING_HEADROOM}"):
        jax.eval_shape(family.lm.model.extend, tokens, cache)
    with pytest.raises(ValueError, match="expected token ids"):
        family.lm.model.forward(np.zeros((1, 30, 24), np.float32), tokens == 0)


@parametrize_families("qwen3_5", families=["qwen3_5"])
def test_recurrent_cache_refuses_to_rewind(family):
    _, cache = jax.eval_shape(lambda: family.lm.model.prefill(INPUT_IDS, ATTENTION_MASK, 4))
    with pytest.raises(ValueError, match="recurrent"):
        cache.rewound(1)
