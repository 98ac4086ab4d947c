"""Conversion of a `Decoder` to a transformers checkpoint: the inverse of `hf_weights`, on the same layout tables."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import huggingface_hub
import numpy as np
from flax.traverse_util import flatten_dict

from rage.models.config import DecoderConfig
from rage.models.decoder import Decoder
from rage.models.hf_configs import extract_text_config, read_config
from rage.models.hf_layouts import TensorLayout
from rage.models.hf_validation import HFConfig
from rage.models.hf_weights import ParamPath
from rage.models.sharding import EXPERT_LAYERS, gather_weight, get_projection_sizes

# These keys describe the source's files, or its other modalities, and do not apply to the saved checkpoint.
STALE_CONFIG_KEYS = (
    "auto_map", "_name_or_path", "torch_dtype", "transformers_version", "text_config", "vision_config", "audio_config",
)  # fmt: skip


def build_hf_config(config: DecoderConfig, source_config: HFConfig | None) -> tuple[TensorLayout, HFConfig]:
    """Return the tensor layout and the contents of a config.json that the loader parses as `config`.

    The candidates are `source_config`, the config.json from which the decoder was loaded, then Llama and GPT-2 with
    the sizes of `config`. Raise ValueError if none has its architecture.
    """
    candidates = [_build_llama_config(config), _build_gpt2_config(config)]
    if source_config:
        candidates.insert(0, _prepare_source_config(source_config))
    # The loader may have dropped padding rows from the embedding, and an adapter may have resized or untied it.
    overrides = {"vocab_size": config.vocab_size, "tie_word_embeddings": config.tie_embeddings}
    if config.layer_input_size:
        overrides["vocab_size_per_layer_input"] = config.vocab_size
    for candidate in candidates:
        hf_config = candidate | overrides
        with contextlib.suppress(ValueError):
            layout, parsed_config = read_config(hf_config)
            if parsed_config == replace(config, end_tokens=(), mesh=None):
                return layout, hf_config
    raise ValueError(
        "the decoder's architecture matches no transformers config; expected a model from rage.load, with new weights "
        "from lm.with_params, or a Llama or GPT-2 architecture"
    )


def iterate_shards(
    decoder: Decoder, layout: TensorLayout, dtype: Any, max_shard_size: int | str
) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Yield the name of each safetensors file and its tensors, which are copied to the host one file at a time.

    A `dtype` of None keeps that of each weight. With several JAX processes, each must exhaust the iterator.
    """
    weights = flatten_dict(decoder.params)
    split = huggingface_hub.split_state_dict_into_shards_factory(
        weights,
        get_storage_size=lambda weight: weight.size * np.dtype(dtype or weight.dtype).itemsize,
        filename_pattern=huggingface_hub.constants.SAFETENSORS_WEIGHTS_FILE_PATTERN,
        max_shard_size=max_shard_size,
    )
    shard_paths: dict[str, Any] = split.filename_to_tensors
    for file_name, paths in shard_paths.items():
        tensors: dict[str, np.ndarray] = {}
        for path in paths:
            weight = gather_weight(decoder.config, path, weights[path])
            tensors |= _split_weight(weight.astype(dtype or weight.dtype, copy=False), path, layout, decoder.config)
        yield file_name, tensors


def _split_weight(
    weight: np.ndarray, path: ParamPath, layout: TensorLayout, config: DecoderConfig
) -> dict[str, np.ndarray]:
    """Return the checkpoint tensors, by stored name, that the loader fuses into the parameter `weight` at `path`."""
    if layout.is_qkv_interleaved and "qkv" in path:
        weight = weight.reshape(3, config.num_heads, -1).swapaxes(0, 1).reshape(weight.shape)
    if layout.is_transposed and path[-1] == "weight":
        weight = weight.T
    names = layout.get_tensor_names(path, config)
    arrays = [weight]
    if len(names) > 1 and path[-1] in EXPERT_LAYERS:
        arrays = np.split(weight.reshape(-1, weight.shape[-1]), len(names))
    elif len(names) > 1:
        arrays = np.split(weight, np.cumsum(get_projection_sizes(config.get_weight_config(path), path[-2])[:-1]))
    return {layout.restore_name(name): np.ascontiguousarray(array) for name, array in zip(names, arrays, strict=True)}


def _prepare_source_config(hf_config: HFConfig) -> HFConfig:
    """Return `hf_config` without `STALE_CONFIG_KEYS`. A multimodal config becomes that of its text model."""
    if hf_config.get("text_config"):
        class_names = hf_config.get("architectures") or ()
        hf_config = extract_text_config(hf_config)
        # Mistral 3 has no causal LM class, and uses that of its text model.
        text_name = hf_config["model_type"].capitalize()
        hf_config["architectures"] = [
            name.replace("ForConditionalGeneration", "ForCausalLM").replace("Mistral3", text_name)
            for name in class_names
        ]
    return {key: value for key, value in hf_config.items() if key not in STALE_CONFIG_KEYS}


def _build_llama_config(config: DecoderConfig) -> HFConfig:
    """Return a Llama config with the sizes of `config`."""
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "max_position_embeddings": config.max_positions,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "intermediate_size": config.intermediate_size,
        "rms_norm_eps": config.norm_epsilon,
        "rope_theta": config.rope_theta,
        "attention_bias": config.qkv_bias,
        "mlp_bias": config.mlp_bias,
        "bos_token_id": None,
    }


def _build_gpt2_config(config: DecoderConfig) -> HFConfig:
    """Return a GPT-2 config with the sizes of `config`."""
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_positions": config.max_positions,
        "n_embd": config.hidden_size,
        "n_layer": config.num_layers,
        "n_head": config.num_heads,
        "n_inner": config.intermediate_size,
        "layer_norm_epsilon": config.norm_epsilon,
        "bos_token_id": None,
    }
