"""Tensor parallelism over the "model" axis of the device mesh.

The "qkv" and "up" layers are column-parallel (sharded by output feature), and the "output" and "down" layers after
them are row-parallel (sharded by input feature), so each pair needs a single all-reduce. The embedding and the LM head
are sharded by token, or by hidden dimension if the shard count does not divide the vocabulary size. A fused weight is
laid out shard by shard: each shard holds its slice of the queries, keys and values, or of the gate and up projections.
Each expert is sharded like an MLP.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rage.backend.dtypes import get_default_dtype
from rage.backend.mesh import shard_array, to_host
from rage.layers.delta_net import DeltaNetSizes
from rage.layers.quantization import Weight, dequantize, quantize
from rage.models.config import DecoderConfig

ATTENTION_LAYERS = ("qkv", "output")
COLUMN_PARALLEL_LAYERS = ("qkv", "up", "experts_up")
ROW_PARALLEL_LAYERS = ("output", "down", "experts_down")
EXPERT_LAYERS = ("experts_up", "experts_down")  # Their weights have the expert on axis 0.
GATHERED_LAYERS = ("delta_input", "delta_output")  # Sharded by output feature, and followed by an all-gather.
VOCABULARY_TABLES = ("embedding", "head", "layer_embedding")  # They have a row for each token.


def get_model_parallel_mesh(mesh: Mesh | None) -> Mesh | None:
    """Return `mesh` if its "model" axis has several devices, and otherwise None."""
    return mesh if mesh and mesh.shape["model"] > 1 else None


def get_shard_count(config: DecoderConfig, layer_name: str) -> int:
    """Return the number of tensor-parallel shards of a column-parallel or row-parallel linear layer.

    It is 1 if the size of the "model" axis does not divide the number of KV heads or the MLP's intermediate size.
    """
    axis_size = config.mesh.shape["model"] if config.mesh else 1
    sharded_size = config.num_kv_heads if layer_name in ATTENTION_LAYERS else _get_mlp_size(config, layer_name)
    return axis_size if sharded_size % axis_size == 0 else 1


def get_projection_sizes(config: DecoderConfig, layer_name: str) -> list[int]:
    """Return the output size of each projection that is fused into the linear layer `layer_name`."""
    if layer_name == "qkv":
        kv_size = config.num_kv_heads * config.head_dim
        query_size = config.num_heads * config.head_dim * (2 if config.has_attention_gate else 1)
        return [query_size, kv_size, kv_size][: len(config.qkv_projections)]
    if layer_name == "delta_input":
        return DeltaNetSizes(*config.delta_net_sizes).projection_sizes
    num_projections = 2 if config.is_gated else 1
    return [_get_mlp_size(config, layer_name)] * num_projections


def _get_mlp_size(config: DecoderConfig, layer_name: str) -> int:
    """Return the intermediate size of the MLP or expert to which the linear layer `layer_name` belongs."""
    return config.expert_intermediate_size if layer_name in EXPERT_LAYERS else config.intermediate_size


def get_layer_name(path: tuple[Any, ...]) -> str:
    """Return the name of the module or bare parameter at the key `path` of `Decoder.params`, such as "qkv"."""
    return path[1] if path[0].startswith("block_") else path[0]


def split_fused_output(config: DecoderConfig, layer_name: str, fused_output: Array) -> list[Array]:
    """Split the output of the layer "qkv" or "up", whose last axis is laid out shard by shard, into its projections.

    Those are [queries, keys, values], [gate, up] or [up]. Each tensor-parallel shard holds a slice of every projection,
    as in q0 k0 v0 q1 k1 v1, so splitting within the shards needs no communication.
    """
    num_shards = get_shard_count(config, layer_name)
    batch_shape = fused_output.shape[:-1]
    split_indices = np.cumsum(get_projection_sizes(config, layer_name))[:-1] // num_shards
    projections = jnp.split(fused_output.reshape(*batch_shape, num_shards, -1), split_indices, -1)
    return [projection.reshape(*batch_shape, -1) for projection in projections]


def shard_weight(
    config: DecoderConfig, path: tuple[Any, ...], weight: np.ndarray, mesh: Mesh | None, dtype: Any
) -> Weight:
    """Cast a host `weight` to `dtype` and transfer it to `mesh`, sharded or replicated over the "model" axis.

    Under int8, the matrices are quantized, and the rest get the device's default dtype.
    `path` is the weight's key path in `Decoder.params`, such as ("block_0", "qkv", "bias") or ("embedding",).
    `config.mesh` is `mesh` if its "model" axis has several devices, and otherwise None. A linear layer is replicated
    unless that axis's size divides its number of KV heads (attention) or its intermediate size (MLP).
    """
    config, layer_name = config.get_weight_config(path), get_layer_name(path)
    # A linear weight is [out_features, in_features]. An embedding or LM head is [vocab_size, hidden_size].
    sharded_axis = None
    if layer_name in COLUMN_PARALLEL_LAYERS and get_shard_count(config, layer_name) > 1:
        sharded_axis = int(layer_name in EXPERT_LAYERS)
        # Reorder the fused QKV or gate/up rows so that each shard has a slice of every projection: q0 k0 v0 q1 k1 v1.
        weight = weight.take(_get_shard_major_order(config, layer_name), sharded_axis)
    elif layer_name in ROW_PARALLEL_LAYERS and get_shard_count(config, layer_name) > 1:
        sharded_axis = weight.ndim - 1 if weight.ndim > 1 else None  # The bias is replicated.
    elif layer_name in GATHERED_LAYERS:
        sharded_axis = 0
    elif layer_name in VOCABULARY_TABLES:
        is_vocab_divisible = config.mesh is None or len(weight) % config.mesh.shape["model"] == 0
        sharded_axis = 0 if is_vocab_divisible else 1
    if dtype == np.int8:
        dtype = get_default_dtype(jax.local_devices()[0])
        if path[-1] in ("weight", *EXPERT_LAYERS, *VOCABULARY_TABLES):
            quantized = quantize(weight, dtype, standardize_columns=layer_name in VOCABULARY_TABLES)
            # `shard_array` replicates the scales that have size 1 on the sharded axis.
            return jax.tree.map(
                lambda array: shard_array(array, mesh, "model", sharded_axis if array.ndim > 1 else None), quantized
            )
    return shard_array(weight.astype(dtype, copy=False), mesh, "model", sharded_axis)


def gather_weight(config: DecoderConfig, path: tuple[Any, ...], weight: Weight) -> np.ndarray:
    """Invert `shard_weight`: return the weight at key `path` on the host, with fused rows in projection-major order."""
    host_weight = to_host(dequantize(weight))
    config, layer_name = config.get_weight_config(path), get_layer_name(path)
    if layer_name in COLUMN_PARALLEL_LAYERS and get_shard_count(config, layer_name) > 1:
        return host_weight.take(
            np.argsort(_get_shard_major_order(config, layer_name)), int(layer_name in EXPERT_LAYERS)
        )
    return host_weight


def _get_shard_major_order(config: DecoderConfig, layer_name: str) -> np.ndarray:
    """Return the permutation of a fused layer's outputs from projection-major to shard-major: q0 k0 q1 k1."""
    num_shards = get_shard_count(config, layer_name)
    *split_indices, num_outputs = np.cumsum(get_projection_sizes(config, layer_name))
    projections = np.split(np.arange(num_outputs), split_indices)
    return np.hstack([projection.reshape(num_shards, -1) for projection in projections]).ravel()


def replicate_over_model_axis(config: DecoderConfig, array: Array) -> Array:
    """Constrain `array` to be replicated over "model". Axis 0 is sharded over "data" if its size is divisible."""
    if config.mesh is None:
        return array
    batch_axis_name = "data" if len(array) % config.mesh.shape["data"] == 0 else None
    return jax.lax.with_sharding_constraint(array, NamedSharding(config.mesh, PartitionSpec(batch_axis_name)))


def gather_logits(config: DecoderConfig, logits: Array) -> Array:
    """All-gather `logits` [..., vocab_size] over the "model" axis.

    They are first constrained to be sharded by token. Otherwise XLA may all-gather the LM head instead.
    """
    if config.mesh and logits.shape[-1] % config.mesh.shape["model"] == 0:
        batch_specs = [PartitionSpec.UNCONSTRAINED] * (logits.ndim - 1)
        vocab_sharding = NamedSharding(config.mesh, PartitionSpec(*batch_specs, "model"))
        logits = jax.lax.with_sharding_constraint(logits, vocab_sharding)
    return replicate_over_model_axis(config, logits)


def shard_kv_heads(config: DecoderConfig, cache: Any) -> Any:
    """Constrain a pytree of arrays [batch, num_kv_heads, ...] so that each head is on the device that computes it."""
    if config.mesh is None or get_shard_count(config, "qkv") == 1:
        return cache
    head_sharding = NamedSharding(config.mesh, PartitionSpec(PartitionSpec.UNCONSTRAINED, "model"))
    return jax.lax.with_sharding_constraint(cache, head_sharding)
