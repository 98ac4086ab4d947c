"""`rage.save`, checked by loading its output in transformers, and `LanguageModel.with_params`."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import make_tiny_decoder, read_json_output, start_python
from models.hf_helpers import (
    ARCHITECTURES,
    compute_hf_logits,
    load_hf_model,
    save_random_model,
    save_tokenizer,
    torch,
    transformers,
)

import rage

# Loads the checkpoint in the first argument over two devices, and saves it to the second.
SHARDED_SAVE_SCRIPT = """
import json, sys, jax, rage

lm = rage.load(sys.argv[1], model_shards=2)
updated = lm.with_params(jax.device_get(lm.decoder.params))
rage.save(updated, sys.argv[2])
print(json.dumps(len(updated.decoder.params["block_0"]["qkv"]["weight"].addressable_data(0))))
"""


def create_source(architecture, directory, dtype="float32"):
    """Save a random model and a tokenizer to `directory`, and return the model's logits."""
    logits = save_random_model(architecture, directory, dtype)
    save_tokenizer(directory)
    return logits


def load_strictly(directory, **options):
    """Load `directory` in transformers, and assert that no tensor is missing or unused."""
    hf_model, loading_info = load_hf_model(directory, output_loading_info=True, attn_implementation="eager", **options)
    assert not any(loading_info.values()), loading_info
    return hf_model


def assert_same_tensors(directory, expected_directory):
    tensors, expected = (
        safetensors.numpy.load_file(path / "model.safetensors") for path in (directory, expected_directory)
    )
    assert tensors.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(tensors[name], expected[name], strict=True, err_msg=name)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_saved_model_has_same_logits_in_transformers(architecture, tmp_path):
    expected = create_source(architecture, tmp_path / "source")
    rage.save(rage.load(tmp_path / "source", "float32"), tmp_path / "saved")
    np.testing.assert_allclose(compute_hf_logits(load_strictly(tmp_path / "saved")), expected, atol=1e-6)


@pytest.mark.parametrize(("name", "text"), [("mini", "The Moon's 2 poles,  at noon"), ("tang", "白日依山尽")])
def test_trained_model_with_new_weights_matches_transformers(name, text, request, tmp_path):
    lm = request.getfixturevalue(name)
    lm = lm.with_params(jax.tree.map(lambda weight: 0.9 * np.asarray(weight, np.float32), lm.decoder.params))
    rage.save(lm, tmp_path, max_shard_size=100_000)
    assert (tmp_path / "model.safetensors.index.json").exists()
    tokens = np.array([lm.encode(text)])
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == tokens[0].tolist()
    expected = load_strictly(tmp_path)(torch.tensor(tokens)).logits.detach()
    np.testing.assert_allclose(lm.model.forward(tokens, tokens >= 0).logits, expected, atol=1e-4)
    reloaded = rage.load(tmp_path, "float32")
    assert (reloaded.encode(text), reloaded.encode("")) == (lm.encode(text), lm.encode(""))
    assert reloaded.decoder.config == lm.decoder.config


def test_save_keeps_chat_template_end_tokens_and_generation_config(tmp_path):
    create_source("llama", tmp_path / "source")
    (tmp_path / "source/chat_template.jinja").write_text("A{{ messages[0].content }}B")
    (tmp_path / "source/generation_config.json").write_text('{"eos_token_id": [3, 4], "max_new_tokens": 7}')
    rage.save(rage.load(tmp_path / "source"), tmp_path / "saved")
    assert len({path.stat().st_mode for path in (tmp_path / "saved").iterdir()}) == 1
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert hf_tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "AhiB"
    generation_config = load_strictly(tmp_path / "saved").generation_config
    assert (generation_config.eos_token_id, generation_config.max_new_tokens) == ([3, 4], 7)


def test_save_writes_text_model_of_multimodal_checkpoint(tmp_path):
    expected = create_source("gemma3", tmp_path / "source")
    config_path = tmp_path / "source/config.json"
    config = {"model_type": "gemma3", "text_config": json.loads(config_path.read_text()), "vision_config": {}}
    config_path.write_text(json.dumps(config | {"architectures": ["Gemma3ForConditionalGeneration"]}))
    rage.save(rage.load(tmp_path / "source", "float32"), tmp_path / "saved")
    hf_model = load_strictly(tmp_path / "saved")
    assert hf_model.config.architectures == [type(hf_model).__name__] == ["Gemma3ForCausalLM"]
    np.testing.assert_allclose(compute_hf_logits(hf_model), expected, atol=1e-6)


def test_save_follows_umask_in_world_writable_directory(tang, tmp_path):
    tmp_path.chmod(0o777)
    rage.save(tang, tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode


def test_tokenizer_reads_string_path_and_template_with_bom(tang, tmp_path):
    tang.tokenizer.backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfA\r\n{{ messages[0].content }}")
    assert rage.Tokenizer.read(str(tmp_path)).chat("hi") == "A\nhi"


def test_save_converts_to_dtype(tmp_path):
    create_source("gpt2", tmp_path / "source", "bfloat16")
    rage.save(rage.load(tmp_path / "source", "float32"), tmp_path / "saved", dtype="bfloat16")
    assert_same_tensors(tmp_path / "saved", tmp_path / "source")
    assert load_strictly(tmp_path / "saved").dtype == torch.bfloat16


def test_save_keeps_mixed_dtypes_exactly(tmp_path):
    expected = create_source("qwen2", tmp_path / "source", "bfloat16")
    lm = rage.load(tmp_path / "source", "float32")
    params = jax.tree.map(
        lambda weight: np.asarray(weight).astype("bfloat16" if weight.ndim > 1 else "float32"), lm.decoder.params
    )
    rage.save(lm.with_params(params), tmp_path / "saved")
    np.testing.assert_allclose(compute_hf_logits(load_strictly(tmp_path / "saved")), expected, atol=1e-6)


def test_save_restores_order_of_sharded_weights(tmp_path):
    create_source("qwen2", tmp_path / "source")
    process = start_python(SHARDED_SAVE_SCRIPT, tmp_path / "source", tmp_path / "saved", num_devices=2)
    assert read_json_output(process) == 20  # Half of the 40 query, key and value features.
    assert_same_tensors(tmp_path / "saved", tmp_path / "source")


def test_save_rejects_invalid_arguments_and_writes_nothing(tang, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    edited = dataclasses.replace(tang, model=tang.decoder.editing(0, rage.Nudge(np.ones(24))))
    unknown = rage.LanguageModel(make_tiny_decoder(rotary=True, qk_norm=True), tang.tokenizer)
    for lm, directory, options, message in [
        (tang, tmp_path, {}, "not an empty directory"),
        (tang, tmp_path / "notes.txt", {}, "not an empty directory"),
        (tang, tmp_path / "new", {"dtype": "int32"}, "dtype must be"),
        (edited, tmp_path / "new", {}, "edits"),
        (unknown, tmp_path / "new", {}, "matches no transformers config"),
    ]:
        with pytest.raises(ValueError, match=message):
            rage.save(lm, directory, **options)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes.txt", "mine")]


def test_failed_save_leaves_directory_empty(tang, tmp_path, monkeypatch):
    def fail_to_write(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("rage.text.save.write_json", fail_to_write)
    with pytest.raises(OSError, match="No space"):
        rage.save(tang, tmp_path)
    assert not list(tmp_path.iterdir())


def test_with_params_changes_output_without_compiling(tang, caplog):
    def generate_tokens(lm):
        return rage.complete(lm, "白日", rage.Greedy(), max_new_tokens=4, end_tokens=())[0].tokens

    initial_tokens = generate_tokens(tang)
    params = jax.tree.map(lambda weight: -np.asarray(weight), tang.decoder.params)
    with jax.log_compiles():
        assert generate_tokens(tang.with_params(params)) != initial_tokens
        assert "Compiling" not in caplog.text
        jax.jit(lambda value: value + 1)(1)
        assert "Compiling" in caplog.text


def test_with_params_rejects_other_shapes(tang):
    with pytest.raises(ValueError, match=r"params\['embedding'\] has shape \(3, 24\)"):
        tang.with_params(tang.decoder.params | {"embedding": np.zeros((3, 24))})
    with pytest.raises(ValueError, match=r"params\['extra'\]"):
        tang.with_params(tang.decoder.params | {"extra": np.zeros(3)})
