"""Loading of transformers checkpoints, compared with transformers."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import get_token_lists, make_keys, make_tiny_decoder
from models.hf_helpers import (
    ARCHITECTURE_MARKS,
    ATTENTION_MASK,
    INPUT_IDS,
    MULTIMODAL_ARCHITECTURES,
    assert_generation_matches,
    assert_logits_close,
    load_decoder,
    load_hf_model,
    save_random_model,
    save_random_multimodal_model,
    save_tokenizer,
)
from safetensors.numpy import load_file, save_file

import rage
from rage.io.hub import download_files

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def save_shard_index(directory, weight_map):
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("architecture", "dtype", "max_shard_size"),
    [
        *(pytest.param(name, "float32", "1GB", marks=marks) for name, marks in ARCHITECTURE_MARKS.items()),
        ("gpt2", "bfloat16", "4KB"),
        ("gemma3", "bfloat16", "4KB"),
    ],
)
def test_logits_match_transformers_with_and_without_cache(architecture, dtype, max_shard_size, tmp_path):
    expected = save_random_model(architecture, tmp_path, dtype, max_shard_size=max_shard_size)
    decoder = load_decoder(tmp_path)
    assert_logits_close(decoder, expected)
    _, cache = decoder.prefill(INPUT_IDS[:, :-1], ATTENTION_MASK[:, :-1], 1)
    step, _ = decoder.extend(INPUT_IDS[:, -1], cache)
    np.testing.assert_allclose(step.logits, expected[:, -1], atol=1e-4)


@pytest.mark.parametrize(
    "architecture",
    [
        "yarn",
        "mistral",
        "gemma2",
        "gemma3",
        "pythia",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("olmo2", "smollm3")),
    ],
)
def test_greedy_and_beam_tokens_match_transformers(architecture, tmp_path):
    save_random_model(architecture, tmp_path)
    save_tokenizer(tmp_path)
    assert_generation_matches(rage.load(tmp_path, "float32"), load_hf_model(tmp_path, attn_implementation="eager"))


def test_single_weight_file_takes_precedence_over_shard_index(tmp_path):
    expected = save_random_model("llama", tmp_path)
    save_shard_index(tmp_path, {"model.norm.weight": "model-00001-of-00002.safetensors"})
    assert_logits_close(load_decoder(tmp_path), expected)


@pytest.mark.parametrize("file_name", ["../outside.safetensors", "{root}/outside.safetensors", "link.safetensors"])
def test_shard_index_rejects_file_outside_model_directory(file_name, tmp_path):
    directory = tmp_path / "model"
    save_random_model("llama", directory)
    outside_path = (directory / "model.safetensors").rename(tmp_path / "outside.safetensors")
    (directory / "link.safetensors").symlink_to(outside_path)
    save_shard_index(directory, {"model.norm.weight": file_name.format(root=tmp_path)})
    with pytest.raises(ValueError, match="expected a file inside the model directory"):
        load_decoder(directory)


def test_loader_ignores_unindexed_shard_and_names_truncated_or_missing_shard(tmp_path):
    expected = save_random_model("llama", tmp_path, max_shard_size="8KB")
    save_file({"model.norm.weight": np.zeros(24, np.float32)}, tmp_path / "model-00009-of-00009.safetensors")
    assert_logits_close(load_decoder(tmp_path), expected)

    shard_path = sorted(tmp_path.glob("model-*"))[1]
    shard_path.write_bytes(shard_path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=shard_path.name):
        load_decoder(tmp_path)

    shard_path.unlink()
    with pytest.raises(ValueError, match=shard_path.name):
        load_decoder(tmp_path)


@pytest.mark.parametrize(("dtype", "stored_dtype"), [("float8_e4m3fn", "F8_E4M3"), ("int8", "I8")])
def test_unsupported_tensor_dtype_is_rejected(dtype, stored_dtype, tmp_path):
    from safetensors import torch as safetensors_torch

    save_random_model("llama", tmp_path)
    tensors = safetensors_torch.load((tmp_path / "model.safetensors").read_bytes())
    tensors["model.norm.weight"] = tensors["model.norm.weight"].to(getattr(torch, dtype))
    safetensors_torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"model.norm.weight .* has dtype {stored_dtype}; expected"):
        load_decoder(tmp_path)


def test_gemma3_loads_without_vision_tower(tmp_path):
    expected = save_random_model("gemma3", tmp_path)
    text_config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text_config}))
    weights_path = tmp_path / "model.safetensors"
    text_tensors = {f"language_model.{name}": tensor for name, tensor in load_file(weights_path).items()}
    vision_tensors = {"vision_tower.patches.weight": np.ones(1), "multi_modal_projector.weight": np.ones(1)}
    save_file(text_tensors | vision_tensors, weights_path)
    assert_logits_close(load_decoder(tmp_path), expected)


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe"])
def test_stacked_expert_tensors_load(architecture, tmp_path):
    expected = save_random_model(architecture, tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_logits_close(load_decoder(tmp_path), expected)


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=ARCHITECTURE_MARKS.get(name, ())) for name in MULTIMODAL_ARCHITECTURES]
)
def test_multimodal_checkpoint_loads_text_model(model_type, tmp_path):
    expected = save_random_multimodal_model(model_type, tmp_path)
    (tmp_path / "generation_config.json").unlink()
    decoder = load_decoder(tmp_path)
    assert_logits_close(decoder, expected)
    assert decoder.end_tokens == (2,)


def test_gpt2_loads_without_base_model_prefix_and_with_mask_buffers(tmp_path):
    expected = save_random_model("gpt2", tmp_path)
    weights_path = tmp_path / "model.safetensors"
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in load_file(weights_path).items()}
    buffers = {"h.0.attn.bias": np.ones((1, 1, 4, 4)), "h.0.attn.masked_bias": np.ones(1)}
    save_file(tensors | buffers, weights_path)
    assert_logits_close(load_decoder(tmp_path), expected)


@pytest.mark.parametrize("is_embedding_stored", [True, False])
def test_tied_weights_load_from_lm_head(is_embedding_stored, tmp_path):
    expected = save_random_model("llama", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    if not is_embedding_stored:
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    assert_logits_close(load_decoder(tmp_path), expected)


def test_loader_truncates_padded_vocabulary_and_rejects_larger_tokenizer(tmp_path):
    save_random_model("qwen2", tmp_path)
    decoder = load_decoder(tmp_path, vocab_size=5)
    near_uniform_sampler = rage.Sample(rage.Temperature(99))
    generation = rage.generate(make_keys(1, 20), decoder, near_uniform_sampler, [[1]], [[True]], 9, end_tokens=())
    assert {token_id for token_ids in get_token_lists(generation) for token_id in token_ids} == set(range(5))
    with pytest.raises(ValueError, match="tokenizer has 32"):
        load_decoder(tmp_path, vocab_size=32)


def test_end_tokens_prefer_generation_config_over_model_config(tmp_path):
    save_random_model("llama", tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    assert load_decoder(tmp_path).end_tokens == (2, 7)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": null}')
    assert load_decoder(tmp_path).end_tokens == (2,)


def test_rope_distinguishes_large_adjacent_positions_in_bfloat16():
    decoder = make_tiny_decoder(rotary=True, max_positions=512)
    decoder = decoder.replace(params=jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), decoder.params))
    _, cache = decoder.prefill(np.array([[1], [1]]), np.ones((2, 1), bool), 1)
    # bfloat16 rounds 257 to 256.
    step, cache = decoder.extend(jnp.array([2, 2]), cache.replace(positions=jnp.array([256, 257])))
    assert step.logits.dtype == jnp.float32
    cached_keys = cache.layers[0].keys
    assert (cached_keys[0] != cached_keys[1]).any()


@pytest.mark.hub
@pytest.mark.parametrize("tokenizer_class", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_tokenizer_from_vocab_and_merges_matches_transformers(tokenizer_class, tmp_path):
    for file_name in ("vocab.json", "merges.txt"):
        shutil.copy(download_files("openai-community/gpt2", [file_name]) / file_name, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    text = "I'M 1987 cafe\u0301s,\n\n  中🙂<|endoftext|>x"
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
    assert rage.Tokenizer.read(tmp_path).encode(text) == expected


@pytest.mark.hub
def test_pythia_matches_transformers_and_steers_without_world_model():
    lm = rage.load("pythia-160m", "float32")
    hf_model = load_hf_model(lm.source, dtype=torch.float32)
    prompt = "The capital of France is a city that"
    input_ids = np.array([lm.encode(prompt)])
    with torch.no_grad():
        hf_logits = hf_model(torch.tensor(input_ids)).logits[..., : lm.model.vocab_size]
    log_probs = jax.nn.log_softmax(lm.model.forward(input_ids, input_ids >= 0).logits)
    np.testing.assert_allclose(log_probs, hf_logits.log_softmax(-1).numpy(), atol=2e-2)

    (completion,) = rage.complete(lm, prompt, rage.Greedy(), max_new_tokens=16)
    hf_output_ids = hf_model.generate(torch.tensor(input_ids), max_new_tokens=16, do_sample=False)
    assert completion.tokens == hf_output_ids[0, -16:].tolist()

    goal = "planet orbit telescope"
    texts = [completion.text for completion in rage.complete(lm, "Last week", rage.steer(lm, goal), n=8)]
    assert rage.EmbeddingJudge()(texts, [goal] * 8).mean() > 0.3
