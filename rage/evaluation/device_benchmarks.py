"""The workloads of `rage check`, on random weights, in rage and in transformers.

JAX and PyTorch are imported inside the functions, because a process that has loaded one keeps the accelerator's memory.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_LLAMA_CONFIG = {"model_type": "llama", "vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
# The transformers config for each value of --shape.
MODEL_CONFIGS: dict[str, dict[str, Any]] = {
    "tiny": {**_LLAMA_CONFIG, "vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2},
    "gpt2": {"model_type": "gpt2"},
    "1B": {
        **_LLAMA_CONFIG,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "8B": {**_LLAMA_CONFIG, "intermediate_size": 14_336},
}
PROMPT_LENGTH = 16
NUM_NEW_TOKENS = 64
MAX_TIMED_CALLS = 3
TIME_BUDGET_SECONDS = 3.0  # A workload is not timed again once its calls after the first have taken this long.
BANDWIDTH_TEST_BYTES = {"cpu": 2**28}  # 2**31 on other platforms. Both exceed the caches.


class Workload(NamedTuple):
    """One call: a decoding method, and for each prompt its length and its number of new tokens."""

    method: str
    prompt_lengths: list[int]
    token_limits: list[int]

    @property
    def prompts(self) -> list[list[int]]:
        """Random token ids that exist in the vocabulary of each model size."""
        rng = np.random.default_rng(0)
        return [rng.integers(3, 500, length).tolist() for length in self.prompt_lengths]


class Measurement(NamedTuple):
    """The seconds of a workload's first call, of its fastest later one, and of reading its weights and cache alone."""

    first_seconds: float
    seconds: float
    limit_seconds: float | None = None


def build_workloads(is_accelerator: bool) -> dict[str, Workload]:
    """Return the workloads by name."""

    def build_uniform(method: str, num_prompts: int) -> Workload:
        return Workload(method, [PROMPT_LENGTH] * num_prompts, [NUM_NEW_TOKENS] * num_prompts)

    num_requests, median_length = (1000, 128) if is_accelerator else (72, 24)
    lengths = np.random.default_rng(0).lognormal(np.log(median_length), 0.6, (2, num_requests))
    return {
        "greedy, 1 row": build_uniform("greedy", 1),
        "greedy, 16 rows": build_uniform("greedy", 16),
        "top-p, 16 rows": build_uniform("top-p", 16),
        "4 beams, 4 prompts": build_uniform("beams", 4),
        "steered, 16 goals": build_uniform("steered", 16),
        f"mixed, {num_requests} requests": Workload("mixed", *lengths.astype(int).clip(4, 4 * median_length).tolist()),
    }


def measure_bandwidth() -> float:
    """Return the bytes per second at which the default device reads a matrix in a matrix-vector product."""
    import jax
    import jax.numpy as jnp

    from rage.layers.linear import project

    weight = jnp.ones((BANDWIDTH_TEST_BYTES.get(jax.default_backend(), 2**31) // 4096, 1024), jnp.float32)
    multiply = jax.jit(project)
    vector = weight[:1]
    measurement = _time_calls(lambda: jax.block_until_ready([multiply(vector, weight) for _ in range(10)]))
    return 10 * weight.nbytes / measurement.seconds


def create_rage_benchmark(shape: str, dtype: str) -> Callable[[Workload], Measurement | None]:
    """Return a function that times a workload through `complete`, on the model `shape` with random weights."""
    import jax
    import tokenizers

    import rage
    from rage.core.profile import get_profile
    from rage.models.decoder import Decoder
    from rage.models.hf_configs import read_config
    from rage.models.memory import count_bytes, estimate_memory

    bytes_per_second = measure_bandwidth()
    key = jax.random.key(0)
    _, config = read_config(MODEL_CONFIGS[shape])
    # Create the weights directly in `dtype`, without a float32 copy. 0.02 is the usual initialization scale.
    abstract_model = jax.eval_shape(lambda: Decoder.random(key, config))
    decoder = jax.tree.map(lambda leaf: 0.02 * jax.random.normal(key, leaf.shape, dtype), abstract_model)
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({f"{index},": index for index in range(config.vocab_size)}, [])
    )
    backend.decoder = tokenizers.decoders.Fuse()
    lm = rage.LanguageModel(decoder, rage.Tokenizer(backend))
    # A step looks up only a few rows of an embedding matrix that is not also the LM head.
    step_bytes = count_bytes(decoder) - (0 if config.tie_embeddings else count_bytes(decoder.embedding))
    token_bytes = estimate_memory(decoder, 1, 0).prompt_bytes

    def build_strategy(workload: Workload) -> Any:
        if workload.method != "steered":
            strategies = {"top-p": rage.Sample(rage.TopP(0.9)), "beams": rage.Beam(4)}
            return strategies.get(workload.method, rage.Greedy())
        rng, num_goals = np.random.default_rng(0), len(workload.prompt_lengths)
        nudge = rage.Nudge(rng.normal(size=(num_goals, config.hidden_size)), 0.01)
        search = rage.EnergySearch(rage.TokenCosts(rng.random((num_goals, config.vocab_size))), 0.1, rage.TopK(50))
        return rage.Using(decoder.editing(config.num_layers // 2, nudge, "reply"), search)

    def run_workload(workload: Workload) -> Measurement:
        prompts, strategy = workload.prompts, build_strategy(workload)
        limits, lengths = np.array(workload.token_limits), np.array(workload.prompt_lengths)
        num_passes = max(limits.max(), limits.sum() / get_profile().max_batch_size)
        num_cached_tokens = (limits * (lengths + limits / 2)).sum()
        limit_seconds = (num_passes * step_bytes + num_cached_tokens * token_bytes) / bytes_per_second
        measurement = _time_calls(
            lambda: rage.complete(lm, prompts, strategy, max_new_tokens=workload.token_limits, end_tokens=())
        )
        return measurement._replace(limit_seconds=float(limit_seconds))

    return run_workload


def create_transformers_benchmark(shape: str, dtype: str, compiled: bool) -> Callable[[Workload], Measurement | None]:
    """Return a function that times a workload in transformers, or returns None for one that it does not cover."""
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    # transformers compiles only on a GPU. A 16-bit `dtype` means that rage is benchmarked on an accelerator, so a CPU
    # latency would not be comparable.
    if device == "cpu" and (dtype != "float32" or compiled):
        raise ValueError("PyTorch has no GPU")
    with torch.device(device):
        config = transformers.AutoConfig.for_model(**MODEL_CONFIGS[shape], eos_token_id=None)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    method_options: dict[str, dict[str, Any]] = {
        "greedy": {},
        "top-p": {"do_sample": True, "top_k": 0, "top_p": 0.9},
        "beams": {"num_beams": 4},
    }
    if compiled:  # A static cache makes transformers compile the decode step, for about a minute per shape.
        method_options = {"greedy": {"cache_implementation": "static"}}

    def run_workload(workload: Workload) -> Measurement | None:
        if workload.method not in method_options:
            return None
        input_ids = torch.tensor(workload.prompts, device=device)
        options = {"attention_mask": torch.ones_like(input_ids), **method_options[workload.method]}
        return _time_calls(lambda: model.generate(input_ids, max_new_tokens=NUM_NEW_TOKENS, **options).cpu())

    return run_workload


def _time_calls(function: Callable[[], Any]) -> Measurement:
    """Call `function` once for warm-up, and then at least once more."""
    durations: list[float] = []
    while len(durations) <= MAX_TIMED_CALLS and sum(durations[1:]) < TIME_BUDGET_SECONDS:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return Measurement(durations[0], min(durations[1:]))
