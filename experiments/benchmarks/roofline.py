"""Lower bounds on the time of a workload, from this machine's measured bandwidth and arithmetic rate."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import torch

import rage
from benchmarks.timing import measure_best_times

FLOAT32_BYTES = 4


class Pass(NamedTuple):
    """The bytes that one forward pass must read, and the multiply-adds that it must compute."""

    byte_count: float
    multiply_add_count: float


class ModelCosts(NamedTuple):
    """The sizes that determine a model's cost. `weight_bytes` is per weight, in the checkpoint's own dtype."""

    block_weights: int
    head_weights: int
    weight_bytes: int
    cached_values_per_token: int
    attention_ops_per_key: int

    @classmethod
    def from_model(cls, lm: rage.LanguageModel) -> "ModelCosts":
        """Count the weights that one token uses, which in a mixture of experts are those of its own experts."""
        config, hf_config = lm.decoder.config, lm.hf_configs["config.json"]
        block_weights = sum(
            weight.size * config.num_experts_per_token // config.num_experts if weight.ndim == 3 else weight.size
            for path, weight in jax.tree.leaves_with_path(lm.decoder.params)
            if path[0].key.startswith("block_") and path[1].key != "delta_kernel"
        )
        is_bfloat16 = hf_config.get("dtype", hf_config.get("torch_dtype")) == "bfloat16"
        cached_values = sum(2 * heads * head_dim for heads, head_dim in filter(None, config.list_kv_shapes()))
        return cls(
            block_weights=block_weights,
            head_weights=config.vocab_size * config.hidden_size,
            weight_bytes=1 if lm.dtype == "int8" else 2 if is_bfloat16 else FLOAT32_BYTES,
            cached_values_per_token=cached_values,
            attention_ops_per_key=cached_values * config.num_heads // config.num_kv_heads,
        )


def count_prefill(lm: rage.LanguageModel, prompts: Sequence[Sequence[int]], logit_rows: int) -> Pass:
    """Return the cost of running each distinct prefix of `prompts` once, and the LM head on `logit_rows` tokens."""
    costs = ModelCosts.from_model(lm)
    prefix_lengths = list(map(len, {tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))}))
    block_ops = len(prefix_lengths) * costs.block_weights + sum(prefix_lengths) * costs.attention_ops_per_key
    weights = costs.block_weights + (costs.head_weights if logit_rows else 0)
    return Pass(costs.weight_bytes * weights, block_ops + logit_rows * costs.head_weights)


def count_generation(
    lm: rage.LanguageModel,
    prompts: Sequence[Sequence[int]],
    token_counts: Sequence[int],
    rows_per_prompt: int = 1,
    logits_per_row: int = 1,
) -> list[Pass]:
    """Return the passes that generate `token_counts` tokens after `prompts` in one batch, with no padding anywhere."""
    costs = ModelCosts.from_model(lm)
    weight_bytes = costs.weight_bytes * (costs.block_weights + costs.head_weights)
    row_ops = costs.block_weights + logits_per_row * costs.head_weights
    passes = [count_prefill(lm, prompts, len(prompts) * logits_per_row)]
    for step in range(1, max(token_counts)):
        lengths = [len(prompt) for prompt, count in zip(prompts, token_counts, strict=True) if count > step]
        cached_tokens = sum(lengths) + len(lengths) * rows_per_prompt * step
        cache_bytes = FLOAT32_BYTES * costs.cached_values_per_token * cached_tokens
        ops = rows_per_prompt * sum(row_ops + costs.attention_ops_per_key * (length + step) for length in lengths)
        passes.append(Pass(weight_bytes + cache_bytes, ops))
    return passes


@functools.cache
def measure_peak_rates() -> tuple[float, float]:
    """Return the best memory bandwidth (bytes a second) and arithmetic rate (FLOPs a second) of XLA or PyTorch."""
    matmul = jax.jit(rage.project)
    jax_weight, torch_weight = jnp.ones((160_000, 768)), torch.ones(160_000, 768)
    jax_square, torch_square = jnp.ones((2048, 2048)), torch.ones(2048, 2048)
    jax_vector = jax_weight[:1]
    matvec_functions = {"xla": lambda: matmul(jax_vector, jax_weight), "torch": lambda: torch_weight @ torch_weight[0]}
    matmul_functions = {"xla": lambda: matmul(jax_square, jax_square), "torch": lambda: torch_square @ torch_square}
    matvec_seconds = min(measure_best_times(matvec_functions, 25).values())
    matmul_seconds = min(measure_best_times(matmul_functions, 6).values())
    return jax_weight.nbytes / matvec_seconds, 2 * 2048**3 / matmul_seconds


def estimate_seconds(passes: Sequence[Pass]) -> float:
    """Return the time of `passes`, of which each is limited by bandwidth or by arithmetic."""
    bytes_per_second, flops_per_second = measure_peak_rates()
    return sum(max(byte_count / bytes_per_second, 2 * op_count / flops_per_second) for byte_count, op_count in passes)
