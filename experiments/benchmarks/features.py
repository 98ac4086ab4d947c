"""Each feature's calls in rage and in its peers. For a method that transformers lacks, it does less work."""

import functools
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import tokenizers
import torch
import transformers
from common import RUNS_DIRECTORY

import rage
from benchmarks import peers
from benchmarks.references import run_contrastive_search
from benchmarks.roofline import Pass, count_generation, count_prefill
from benchmarks.workloads import Call, build_mixed_workload, build_script_workload, sample_prompts
from rage.text.load import HUB_IDS
from rage.text.topic_prompt import format_topic_prompt

GOAL = "harbor"
SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 40}
CHAT_MODEL, AMATEUR_MODEL = "smollm2-instruct", "distilgpt2"
RANDOM_MODELS: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {
        "vocab_size": 248_320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24,
        "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16, "tie_word_embeddings": True,
    },
    "qwen3_moe": {
        "vocab_size": 32_000, "hidden_size": 1024, "num_hidden_layers": 6, "num_attention_heads": 16,
        "num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "tie_word_embeddings": True,
    },
}  # fmt: skip

load_model = functools.lru_cache(maxsize=2)(rage.load)


class Size(NamedTuple):
    """The shape of a workload. A prompt's beams or particles count as rows."""

    row_count: int
    prompt_length: int
    max_new_tokens: int = 0

    def __str__(self) -> str:
        lengths = f"({self.prompt_length} + {self.max_new_tokens})" if self.max_new_tokens else self.prompt_length
        return f"{self.row_count} x {lengths}"


SMALL, LARGE, WIDE = Size(1, 11, 20), Size(16, 14, 22), Size(64, 14, 22)
FEW_TEXTS, MANY_TEXTS = Size(2, 23), Size(48, 29)


class Comparison(NamedTuple):
    """Calls that do the same work.

    Attributes:
        calls: By result column: rage's "function", "text" and "command", and those of the peers.
        count_passes: Returns the forward passes that the work needs. It runs after `calls`.
    """

    calls: dict[str, Callable[[], Any]]
    count_passes: Callable[[], list[Pass]]


def compare_decoding(
    size: Size,
    seed: int,
    build_strategy: Callable[[rage.LanguageModel], Any] = lambda lm: rage.Greedy(),
    *,
    model: str = "gpt2",
    dtype: str = "float32",
    rows_per_prompt: int = 1,
    logits_per_row: int = 1,
    transformers_options: dict[str, Any] | None = None,
    ctranslate2_options: dict[str, Any] | None = None,
    command_options: str | None = None,
    constraints: Any = (),
    times_function: bool = True,
) -> Comparison:
    """Compare the generation of exactly `size.max_new_tokens` tokens a row.

    CTranslate2 and the command run only if they have options. Under `constraints`, which need the end token, the
    strategy must set the minimum length.
    """
    lm, length = load_model(model, dtype), size.max_new_tokens
    prompts = sample_prompts(lm, seed, max(1, size.row_count // rows_per_prompt), size.prompt_length)
    prompt_ids = list(map(lm.encode, prompts))
    strategy = build_strategy(lm)
    options = {"constraints": constraints} if constraints else {"end_tokens": ()}
    transformers_options = transformers_options or {}
    torch_model = peers.load_torch_model(model)

    def run_text_api() -> None:
        completions = rage.complete(lm, prompts, strategy, max_new_tokens=length, seed=seed, **options)
        assert all(len(completion.tokens) == length for completion in completions)

    calls = {
        "text": run_text_api,
        "transformers": partial(
            peers.generate_with_transformers, torch_model, prompt_ids, length, **transformers_options
        ),
    }
    if times_function and not constraints:
        keys = jax.random.split(jax.random.key(seed), len(prompts))
        batch = rage.pad_left(prompt_ids, size.prompt_length)
        calls["function"] = partial(rage.generate, keys, lm.model, strategy, *batch, length, end_tokens=())
    if ctranslate2_options is not None:
        arguments = peers.load_ctranslate2_generator(model, dtype), model, prompt_ids, length
        calls["ctranslate2"] = partial(
            peers.generate_with_ctranslate2, *arguments, min_length=length, **ctranslate2_options
        )
    if command_options:
        flags = f"--model {model} {command_options} --max-new-tokens {length} --min-new-tokens {length}".split()
        peer_options = transformers_options | {"max_new_tokens": length, "min_new_tokens": length}
        calls["command"] = partial(_run_python, "-m", "rage", "generate", *prompts, *flags)
        calls["transformers_script"] = partial(
            _run_python, "-c", peers.GENERATION_SCRIPT, HUB_IDS[model], json.dumps([prompts, peer_options])
        )
    token_counts = [length] * len(prompts)
    return Comparison(calls, partial(count_generation, lm, prompt_ids, token_counts, rows_per_prompt, logits_per_row))


def compare_guidance(size: Size, seed: int) -> Comparison:
    comparison = compare_decoding(size, seed, lambda lm: rage.guidance(lm, GOAL, 1.5, rage.Greedy()), rows_per_prompt=2)
    torch_model, prompt_ids, length = comparison.calls["transformers"].args
    topic_ids = peers.load_tokenizer("gpt2").encode(format_topic_prompt(GOAL))
    arguments = torch_model, [topic_ids + token_ids for token_ids in prompt_ids], length
    comparison.calls["transformers"] = partial(
        peers.generate_with_transformers, *arguments, guidance_scale=1.5, negative_prompt_ids=torch.tensor(prompt_ids)
    )
    return comparison


def compare_contrastive_search(size: Size, seed: int) -> Comparison:
    """The peer is the cached PyTorch reference, which takes one prompt at a time."""
    comparison = compare_decoding(size, seed, lambda lm: rage.Contrastive(4, 0.6), rows_per_prompt=4)
    torch_model, prompt_ids, length = comparison.calls["transformers"].args
    comparison.calls["transformers"] = lambda: [
        run_contrastive_search(torch_model, token_ids, length, 4, 0.6) for token_ids in prompt_ids
    ]
    return comparison


def compare_contrastive_decoding(size: Size, seed: int) -> Comparison:
    """transformers decodes greedily with the model, and then with the amateur."""
    amateur = load_model(AMATEUR_MODEL, "float32")
    calls, count_passes = compare_decoding(
        size, seed, lambda lm: rage.Greedy(rage.ContrastiveDecoding(amateur.model)), times_function=False
    )
    torch_model, prompt_ids, length = calls["transformers"].args
    torch_models = torch_model, peers.load_torch_model(AMATEUR_MODEL)
    calls["transformers"] = lambda: [
        peers.generate_with_transformers(model, prompt_ids, length) for model in torch_models
    ]
    return Comparison(calls, lambda: count_passes() + count_generation(amateur, prompt_ids, [length] * len(prompt_ids)))


def compare_constraint(size: Size, seed: int, constraint: Any) -> Comparison:
    strategy = rage.Greedy(rage.MinNewTokens(size.max_new_tokens))
    return compare_decoding(size, seed, lambda lm: strategy, constraints=constraint)


def compare_prompt_lookup(size: Size, seed: int) -> Comparison:
    """Compare greedy speculation on a request whose answer copies from the prompt. The floor is plain decoding's."""
    lm = load_model(CHAT_MODEL, "float32")
    (passage,) = sample_prompts(lm, seed, 1, size.prompt_length)
    prompt_ids = [lm.encode(lm.tokenizer.chat(f"Correct the spelling:\n\n{passage.replace(' the ', ' teh ', 2)}"))]
    strategy, length = rage.Speculative(rage.Greedy()), size.max_new_tokens
    keys = jax.random.split(jax.random.key(seed), 1)
    arguments = peers.load_torch_model(CHAT_MODEL), prompt_ids, length
    calls = {
        "function": partial(rage.generate, keys, lm.model, strategy, *rage.pad_left(prompt_ids), length, end_tokens=()),
        "text": partial(rage.complete, lm, prompt_ids, strategy, max_new_tokens=length, end_tokens=()),
        "transformers": partial(peers.generate_with_transformers, *arguments, prompt_lookup_num_tokens=10),
    }
    return Comparison(calls, partial(count_generation, lm, prompt_ids, [length]))


def compare_sweep(size: Size, seed: int) -> Comparison:
    """Compare a sweep of four gammas and two search sets, without a judge, with greedy decoding of as many rows."""
    lm, length = load_model("gpt2", "float32"), size.max_new_tokens
    gammas, searches = (0.02, 0.05, 0.1, 0.3), ("top-k:8", "all")
    prompts = sample_prompts(lm, seed, size.row_count // 8, size.prompt_length)
    prompt_ids = list(map(lm.encode, prompts)) * 8
    options = {"max_new_tokens": length, "end_tokens": (), "baseline": False}
    calls = {
        "text": lambda: rage.sweep(
            lm, GOAL, gammas, searches, prompts, judge=lambda texts, goals: np.zeros(len(texts)), **options
        ),
        "transformers": partial(peers.generate_with_transformers, peers.load_torch_model("gpt2"), prompt_ids, length),
    }
    return Comparison(calls, partial(count_generation, lm, prompt_ids, [length] * len(prompt_ids)))


def compare_scoring(size: Size, seed: int) -> Comparison:
    lm = load_model("gpt2", "float32")
    texts = sample_prompts(lm, seed, size.row_count, size.prompt_length)
    token_ids = list(map(lm.encode, texts))
    calls = {
        "function": partial(rage.score, lm.model, *rage.pad_left(token_ids, size.prompt_length)),
        "text": partial(rage.text_log_probs, lm, texts),
        "transformers": partial(peers.score_with_transformers, peers.load_torch_model("gpt2"), token_ids),
    }
    return Comparison(calls, lambda: [count_prefill(lm, token_ids, size.row_count * (size.prompt_length - 1))])


def compare_fitting(size: Size, seed: int, fit: Callable[..., Any]) -> Comparison:
    """Compare `fit` on two classes of unrelated texts with one forward pass over those texts."""
    lm = load_model("gpt2", "float32")
    texts = sample_prompts(lm, seed, size.row_count, size.prompt_length)
    token_ids = list(map(lm.encode, texts))
    calls = {
        "text": partial(fit, lm, texts[::2], texts[1::2]),
        "transformers": partial(peers.compute_hidden_states, peers.load_torch_model("gpt2"), token_ids),
    }
    return Comparison(calls, lambda: [count_prefill(lm, token_ids, 0)])


def compare_world_model_fit(size: Size, seed: int) -> Comparison:
    """Compare `fit` with the fewest steps, one pass for each lookahead predictor, with one forward pass."""
    lm = load_model("gpt2", "float32")
    texts = sample_prompts(lm, seed, size.row_count, size.prompt_length)
    token_ids = list(map(lm.encode, texts))

    def run_fit() -> None:
        with tempfile.TemporaryDirectory() as directory:
            corpus_path = Path(directory, "corpus.txt")
            corpus_path.write_text("\n".join(texts), encoding="utf-8")
            rage.fit(corpus_path, lm, Path(directory, "out"), steps=1)

    run_peer = partial(peers.compute_hidden_states, peers.load_torch_model("gpt2"), token_ids)
    return Comparison({"text": run_fit, "transformers": run_peer}, lambda: [count_prefill(lm, token_ids, 0)])


def compare_family(size: Size, seed: int, model_type: str) -> Comparison:
    """Compare greedy decoding on a model with random weights, which is saved in bfloat16 on first use."""
    directory = RUNS_DIRECTORY / "random_models" / model_type
    if not directory.exists():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **RANDOM_MODELS[model_type])
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
        vocabulary = {f"t{token_id}": token_id for token_id in range(config.vocab_size)}
        tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])).save(str(directory / "tokenizer.json"))
    lm, torch_model = load_model(str(directory), "float32"), peers.load_torch_model(str(directory))
    prompt_ids, length = np.random.default_rng(seed).integers(1000, 30_000, size[:2]).tolist(), size.max_new_tokens
    calls = {
        "text": partial(rage.complete, lm, prompt_ids, rage.Greedy(), max_new_tokens=length, end_tokens=()),
        "transformers": partial(peers.generate_with_transformers, torch_model, prompt_ids, length),
    }
    return Comparison(calls, partial(count_generation, lm, prompt_ids, [length] * size.row_count))


def compare_workload(workload: list[Call], chat: bool) -> Comparison:
    """Compare greedy calls whose texts end on their own. transformers gets batches of 24 prompts of similar length."""
    lm, torch_model = load_model(CHAT_MODEL, "float32"), peers.load_torch_model(CHAT_MODEL)
    generator = peers.load_ctranslate2_generator(CHAT_MODEL, "float32")
    prompt_ids = [
        sorted((lm.encode(lm.tokenizer.chat(prompt) if chat else prompt) for prompt in call.prompts), key=len)
        for call in workload
    ]
    inputs = list(zip(prompt_ids, [call.max_new_tokens for call in workload], strict=True))
    passes: list[Pass] = []

    def run_rage() -> None:
        passes.clear()
        for token_ids, length in inputs:
            completions = rage.complete(lm, token_ids, rage.Greedy(), max_new_tokens=length)
            passes.extend(count_generation(lm, token_ids, [len(completion.tokens) for completion in completions]))

    def run_transformers() -> None:
        for token_ids, length in inputs:
            for batch in itertools.batched(token_ids, 24, strict=False):
                peers.generate_with_transformers(torch_model, batch, length, eos_token_id=list(lm.model.end_tokens))

    def run_ctranslate2() -> None:
        for token_ids, length in inputs:
            peers.generate_with_ctranslate2(generator, CHAT_MODEL, token_ids, length)

    calls = {"text": run_rage, "transformers": run_transformers, "ctranslate2": run_ctranslate2}
    return Comparison(calls, lambda: passes)


def _run_python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def _build_six_filters(lm: rage.LanguageModel) -> rage.Sample:
    penalties = rage.RepetitionPenalty(1.2), rage.NoRepeatNgram(3)
    return rage.Sample(*penalties, rage.Temperature(0.8), rage.TopK(50), rage.TopP(0.9), rage.MinP(0.02))


def _build_vector_strategy(lm: rage.LanguageModel) -> Any:
    vector = rage.SteeringVector({5: np.random.default_rng(0).normal(size=lm.decoder.config.hidden_size)})
    return rage.Using(rage.apply_steering_vector(lm, vector).model, rage.Greedy())


def _define_decoding(build_strategy: Callable[..., Any], **options: Any) -> tuple[Callable[..., Comparison], Any]:
    return partial(compare_decoding, build_strategy=build_strategy, **options), (SMALL, LARGE)


COLD_FEATURE = "A script's first calls"
# For each feature, a function of a size and a seed, and its sizes. † marks a method that transformers lacks.
FEATURES: dict[str, tuple[Callable[..., Comparison], tuple[Any, ...]]] = {
    COLD_FEATURE: (lambda _, seed: compare_workload(build_script_workload(seed), chat=False), ("14 calls",)),
    "Chat prompts of mixed lengths": (
        lambda _, seed: compare_workload([build_mixed_workload(seed)], chat=True),
        ("48 prompts",),
    ),
    "Speculation by prompt lookup": (compare_prompt_lookup, (Size(1, 50, 40),)),
    "Greedy, SmolLM2": (partial(compare_decoding, model=CHAT_MODEL, times_function=False), (SMALL, LARGE, WIDE)),
    "Greedy": _define_decoding(lambda lm: rage.Greedy(), ctranslate2_options={}, command_options="--temperature 0"),
    "Greedy, many rows": (partial(compare_decoding, ctranslate2_options={}, times_function=False), (WIDE,)),
    "Six filters": _define_decoding(
        _build_six_filters,
        transformers_options={
            "do_sample": True, "repetition_penalty": 1.2, "no_repeat_ngram_size": 3, "temperature": 0.8, "top_k": 50,
            "top_p": 0.9, "min_p": 0.02,
        },
    ),
    "4 beams": _define_decoding(
        lambda lm: rage.Beam(4),
        rows_per_prompt=4,
        transformers_options={"num_beams": 4},
        ctranslate2_options={"beam_size": 4},
        command_options="--beams 4",
    ),
    "Beam sampling": _define_decoding(
        lambda lm: rage.BeamSample(4),
        rows_per_prompt=4,
        transformers_options={"do_sample": True, "top_k": 0, "num_beams": 4},
        times_function=False,
    ),
    "Default steering †": _define_decoding(lambda lm: rage.steer(lm, GOAL), command_options=f"--goal {GOAL}"),
    "4 steered particles †": _define_decoding(
        lambda lm: rage.Particles(4, rage.steer(lm, GOAL)),
        rows_per_prompt=4,
        transformers_options={"do_sample": True, "top_k": 5, "num_return_sequences": 4},
    ),
    "Steering vector †": _define_decoding(_build_vector_strategy),
    "Guidance": (compare_guidance, (SMALL, LARGE)),
    "Mirostat †": _define_decoding(
        lambda lm: rage.Sample(rage.Mirostat(3.0)), transformers_options={"do_sample": True, "top_k": 0},
        times_function=False,
    ),
    "DoLa †": _define_decoding(rage.dola, logits_per_row=4),
    "Soft prompt †": _define_decoding(
        lambda lm: rage.Using(rage.SoftPrompt(lm.decoder, lm.decoder.embedding[:8]), rage.Greedy()),
        times_function=False,
    ),
    "Contrastive search": (compare_contrastive_search, (SMALL, LARGE)),
    "Contrastive decoding †": (compare_contrastive_decoding, (SMALL, LARGE)),
    "`Regex` †": (partial(compare_constraint, constraint=rage.Regex(r"( [A-Z][a-z]+){12,}")), (SMALL, LARGE)),
    "`Including` †": (partial(compare_constraint, constraint=rage.Including(["dog", "ball"])), (SMALL, LARGE)),
    "`Json` †": (partial(compare_constraint, constraint=rage.Json(SCHEMA)), (SMALL, LARGE)),
    "`sweep` †": (compare_sweep, (LARGE,)),
    "Scoring": (compare_scoring, (FEW_TEXTS, MANY_TEXTS)),
    "`cost_head` †": (partial(compare_fitting, fit=rage.cost_head), (FEW_TEXTS, MANY_TEXTS)),
    "`fit_steering_vector` †": (partial(compare_fitting, fit=rage.fit_steering_vector), (FEW_TEXTS, MANY_TEXTS)),
    "`fit` †": (compare_world_model_fit, (Size(17, 127), Size(67, 127))),
    "int8 weights †": _define_decoding(
        lambda lm: rage.Greedy(), dtype="int8", ctranslate2_options={}, times_function=False
    ),
    "Qwen3-MoE": (partial(compare_family, model_type="qwen3_moe"), (Size(1, 8, 16), Size(1, 256, 1))),
    "Qwen3.5": (partial(compare_family, model_type="qwen3_5_text"), (Size(1, 8, 12), Size(1, 256, 1))),
}  # fmt: skip
