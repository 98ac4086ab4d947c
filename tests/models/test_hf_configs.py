"""Parsing of config.json, compared with transformers."""

import numpy as np
import pytest
from models.hf_helpers import (
    LLAMA_CONFIG,
    LONGROPE,
    YARN_ROPE,
    assert_logits_close,
    compute_hf_logits,
    load_decoder,
    load_hf_model,
    save_random_model,
    update_json,
)

from rage.models.hf_configs import MODEL_FAMILIES, read_config

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("pythia", {"rope_parameters": None, "rope_theta": 5.0, "partial_rotary_factor": 1.0, "rotary_pct": 0.5}),
        ("pythia", {"rms_norm_eps": 0.5, "num_key_value_heads": 1}),
        ("olmo3", {"rope_parameters": None, "rope_theta": 50.0, "rope_scaling": YARN_ROPE}),
        ("phi4", {"rope_parameters": None, "rope_scaling": LONGROPE | {"rope_type": "su"}}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("llama3", {"original_max_position_embeddings": 8}),
        ("llama", {"rope_parameters": None, "rope_type": "linear", "factor": 4.0}),
        (
            "gemma3",
            {
                "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 5.0}},
                "rope_scaling": {"rope_type": "linear", "factor": 2.0},
            },
        ),
    ],
)
def test_config_key_precedence_matches_transformers(architecture, changes, tmp_path):
    save_random_model(architecture, tmp_path)
    update_json(tmp_path / "config.json", **changes)
    assert_logits_close(load_decoder(tmp_path), compute_hf_logits(load_hf_model(tmp_path)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ({"num_hidden_layers": 1}, "has the tensor layers.1.*does not use"),
        ({"intermediate_size": 21}, "mlp.* has shape"),
        ({"model_type": "mamba"}, "mamba"),
        ({"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1.0]}}, "short_factor has 1 entries; expected 2"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "selects 9 experts; expected 1 to 8"),
        ({"rope_scaling": {"type": "dynamic"}}, "dynamic"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"is_causal": False}, "is_causal = False; expected True"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"attention_chunk_size": 4}, "attention_chunk_size"),
        ({"kv_sharing_modes": ["store", "reuse"]}, "kv_sharing_modes"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "layer_types .*chunked_attention"),
        ({"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 50.0}}}, "rope_parameters by layer type"),
    ],
)
def test_unsupported_or_mismatched_config_is_rejected(changes, message, tmp_path):
    save_random_model("llama", tmp_path)
    update_json(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        load_decoder(tmp_path)


@pytest.mark.parametrize("model_type", MODEL_FAMILIES)
def test_read_config_uses_transformers_defaults(model_type):
    default_config = transformers.AutoConfig.for_model(model_type).to_dict()
    assert read_config({"model_type": model_type}) == read_config(default_config)


def test_read_config_uses_qwen3_default_head_dim():
    _, config = read_config(LLAMA_CONFIG | {"model_type": "qwen3"})
    assert config.head_dim == transformers.Qwen3Config(**LLAMA_CONFIG).head_dim


def test_read_config_accepts_llama_key_names_for_gpt2():
    sizes = {"hidden_size": 24, "num_attention_heads": 3, "num_hidden_layers": 2, "max_position_embeddings": 40}
    assert read_config(sizes | {"model_type": "gpt2"}) == read_config(transformers.GPT2Config(**sizes).to_dict())


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("qwen2", {"sliding_window": 4, "max_window_layers": 2, "layer_types": None}),
        ("qwen3", {"sliding_window": 4, "max_window_layers": 0, "layer_types": ["full_attention"] * 2}),
        ("qwen2", {"sliding_window": None, "max_window_layers": 0, "layer_types": None}),
        ("qwen2", {"sliding_window": 64, "max_window_layers": 0, "layer_types": None}),
    ],
)
def test_inactive_sliding_window_matches_transformers(architecture, changes, tmp_path):
    save_random_model(architecture, tmp_path)
    update_json(tmp_path / "config.json", use_sliding_window=True, **changes)
    assert_logits_close(load_decoder(tmp_path), compute_hf_logits(load_hf_model(tmp_path)))


@pytest.mark.parametrize(
    "rope_config", [{"rope_theta": 1e6}, {"rope_parameters": {"rope_theta": 1e6, "rope_type": "default"}}]
)
def test_read_config_accepts_top_level_or_nested_rope_theta(rope_config):
    _, config = read_config(LLAMA_CONFIG | {"model_type": "llama"} | rope_config)
    np.testing.assert_allclose(config.compute_inverse_frequencies(), [[1, 0.001]])


def test_longrope_limits_context_to_original_length(tmp_path):
    save_random_model("phi4", tmp_path)
    assert load_decoder(tmp_path).context == 56
