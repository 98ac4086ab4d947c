"""Voting and `RewardSearch` on GSM8K: accuracy against generated tokens, and speed (run that part alone)."""

import collections
import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats
import tyro
from benchmarks.timing import time_call
from common import RESULTS_DIRECTORY, cache_on_disk, get_model_key, log_row

import rage
from rage.evaluation.results import write_csv
from rage.evaluation.summary import Record
from rage.io.files import read_records, write_json
from rage.search.reward import Selector

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The report uses the first problems, and the few-shot prompt uses later ones.
PROBLEM_COUNT, FEW_SHOT_COUNT, CHUNK_SIZE = 50, 2, 10
NUM_CANDIDATES, NUM_BEAMS, MAX_NEW_TOKENS, TEMPERATURE = 4, 2, 96, 0.7
SPEED_CANDIDATES, SPEED_STEP_SIZE, SPEED_STEP_COUNT = 8, 16, 4
NUMBER = r"\d+(?:\.\d+)?"
EQUATION = re.compile(rf"({NUMBER}(?: *[-+*/x] *{NUMBER})+) *= *({NUMBER})")


def strip_formatting(text: str) -> str:
    """Remove dollar signs, thousands separators and GSM8K's calculator annotations."""
    return re.sub(r"\$|(?<=\d),(?=\d{3})|<<.*?>>", "", text)


def parse_answer(text: str) -> float | None:
    """Return the number after "####", or None if there is none."""
    match = re.search(rf"#### *(-?{NUMBER})", strip_formatting(text))
    return float(match[1]) if match else None


def evaluate_expression(expression: str) -> float:
    """Return the value of numbers joined by + - * / or x; NaN for a division by zero."""
    total = 0.0
    for sign, term in re.findall(r"([-+]?)([^-+]+)", expression):
        product = -1.0 if sign == "-" else 1.0
        for operator, operand in re.findall(rf"(/?) *({NUMBER})", term):
            product = product / (float(operand) or math.nan) if operator else product * float(operand)
        total += product
    return total


def check_arithmetic(prompt: str, text: str) -> float:
    """The reward, which does not see the reference answer.

    It is twice the fraction of the question's numbers that correct equations use, minus 1 for each wrong equation, plus
    1 if the final answer is the result of the last correct equation.
    """
    question_numbers = set(map(float, re.findall(NUMBER, strip_formatting(prompt.rpartition("Question:")[2]))))
    used_numbers: set[float] = set()
    error_count, last_result = 0, math.nan
    for expression, result in EQUATION.findall(strip_formatting(text)):
        if math.isclose(evaluate_expression(expression), float(result), abs_tol=0.01):
            used_numbers.update(map(float, re.findall(NUMBER, expression)))
            last_result = float(result)
        else:
            error_count += 1
    coverage = len(used_numbers & question_numbers) / max(len(question_numbers), 1)
    return 2 * coverage - error_count + (parse_answer(text) == last_result)


def compute_rewards(prompts: Sequence[str], texts: Sequence[str]) -> list[float]:
    return list(map(check_arithmetic, prompts, texts))


def load_problems(data_directory: Path) -> tuple[list[str], list[float | None]]:
    """Return the few-shot prompts and the reference answers. The examples are the shortest of the next 50 problems."""
    records = list(itertools.islice(read_records(data_directory / "gsm8k/test.jsonl", "question"), 2 * PROBLEM_COUNT))
    problems, candidates = records[:PROBLEM_COUNT], records[PROBLEM_COUNT:]
    examples = [f"Question: {record['question']}\nAnswer: {record['answer']}\n\n" for record in candidates]
    prefix = "".join(sorted((re.sub("<<.*?>>", "", example) for example in examples), key=len)[:FEW_SHOT_COUNT])
    # Without the trailing space, the model often starts with a blank line, which is a stop string.
    prompts = [f"{prefix}Question: {record['question']}\nAnswer: " for record in problems]
    return prompts, [parse_answer(record["answer"]) for record in problems]


def generate_chunk(lm: rage.LanguageModel, method: str, prompts: list[str], seeds: list[int]) -> list[list[Any]]:
    """Return each prompt's pairs (text, generated tokens): one per sample, or the result of a search and its total."""
    sampler = rage.Sample(rage.Temperature(TEMPERATURE))
    options: dict[str, Any] = {"max_new_tokens": MAX_NEW_TOKENS, "seed": seeds, "stop": ["\n\n", "Question:"]}
    if method == "samples":
        completions = rage.complete(lm, prompts, sampler, n=NUM_CANDIDATES, **options)
        pairs = [(completion.text, len(completion.tokens)) for completion in completions]
        return list(map(list, itertools.batched(pairs, NUM_CANDIDATES)))

    token_counts = collections.Counter[str]()
    scored_texts = collections.defaultdict[str, set[str]](lambda: {""})

    def count_and_score(prompts: list[str], texts: list[str]) -> list[float]:
        """Count the tokens that each text adds to the one that it extends, and 1 for an end token or stop string."""
        for prompt, text in zip(prompts, texts, strict=True):
            # The stop string may have removed the newline that ended the previous step.
            parent = max(filter(f"{text}\n".startswith, scored_texts[prompt]), key=len)
            step = text[len(parent) :]
            token_counts[prompt] += len(lm.tokenizer.backend.encode(step).ids) + ("\n" not in step)
        for prompt, text in zip(prompts, texts, strict=True):
            scored_texts[prompt].add(text)
        return compute_rewards(prompts, texts)

    num_beams = NUM_BEAMS if method == "beam" else None
    search = rage.RewardSearch(count_and_score, NUM_CANDIDATES, "\n", method, num_beams=num_beams, sampler=sampler)
    completions = rage.complete(lm, prompts, search, **options)
    return [[(completion.text, token_counts[completion.prompt])] for completion in completions]


def generate_all(lm: rage.LanguageModel, method: str, prompts: list[str]) -> list[list[Any]]:
    """Run `generate_chunk` on all prompts, and cache each chunk."""
    results = []
    for indices in map(list, itertools.batched(range(len(prompts)), CHUNK_SIZE)):
        chunk = [prompts[index] for index in indices]
        compute = functools.partial(generate_chunk, lm, method, chunk, indices)
        results += cache_on_disk("reward_search", [get_model_key(lm), method, chunk, indices], compute)
    return results


def select_by_vote(texts: Sequence[str]) -> float | None:
    """Return the most frequent answer; the earliest in a tie."""
    votes = collections.Counter(answer for answer in map(parse_answer, texts) if answer is not None)
    return votes.most_common(1)[0][0] if votes else None


def evaluate_accuracy(data_directory: Path) -> Iterator[Record]:
    """Yield each method's accuracy, with its 95% Wilson interval. Voting and best-of-N use the same samples."""
    lm = rage.load(MODEL, "float32")
    prompts, references = load_problems(data_directory)
    outputs = {method: generate_all(lm, method, prompts) for method in ("samples", "beam", "smc")}
    write_json(RESULTS_DIRECTORY / "reward_search_samples.json", {name: rows[:10] for name, rows in outputs.items()})

    def select_by_reward(index: int, texts: Sequence[str]) -> float | None:
        return parse_answer(max(texts, key=functools.partial(check_arithmetic, prompts[index])))

    def select_by_reference(index: int, texts: Sequence[str]) -> float | None:
        return references[index] if references[index] in map(parse_answer, texts) else None

    settings = [("one sample", "samples", 1, select_by_reward)]
    settings += [("voting", "samples", NUM_CANDIDATES, lambda _, texts: select_by_vote(texts))]
    settings += [("best-of-N", "samples", count, select_by_reward) for count in (2, NUM_CANDIDATES)]
    settings += [(method, method, NUM_CANDIDATES, select_by_reward) for method in ("beam", "smc")]
    settings += [("any sample correct", "samples", NUM_CANDIDATES, select_by_reference)]
    for name, method, count, select_answer in settings:
        texts = [[text for text, _ in pairs[:count]] for pairs in outputs[method]]
        answers = list(itertools.starmap(select_answer, enumerate(texts)))
        correct_count = sum(answer == reference for answer, reference in zip(answers, references, strict=True))
        interval = scipy.stats.binomtest(correct_count, len(prompts)).proportion_ci(method="wilson")
        best_rewards = [max(compute_rewards([prompts[index]] * count, row)) for index, row in enumerate(texts)]
        yield {
            "method": name,
            "candidates": count,
            "tokens": float(np.mean([sum(tokens for _, tokens in pairs[:count]) for pairs in outputs[method]])),
            "accuracy": correct_count / len(prompts),
            "accuracy_low": interval.low,
            "accuracy_high": interval.high,
            "reward": float(np.mean(best_rewards)) if select_answer is select_by_reward else None,
        }


def search_in_transformers(model: Any, tokenizer: Any, prompt: str, search: rage.RewardSearch, fork_cache: bool) -> str:
    """Run the same search with one `generate` call per step, which prefills each text again unless `fork_cache`."""
    import torch

    selector = Selector(search, np.random.default_rng(0))
    tokens = tokenizer(prompt.rstrip(), return_tensors="pt").input_ids
    prompt_length = tokens.shape[1]
    cache = None
    with torch.inference_mode():
        if fork_cache:
            cache = model.model(tokens[:, :-1], use_cache=True).past_key_values
            cache.batch_repeat_interleave(search.num_candidates)
        tokens = tokens.repeat(search.num_candidates, 1)
        for step in range(1, SPEED_STEP_COUNT + 1):
            options = {"do_sample": True, "top_k": 0, "temperature": TEMPERATURE, "max_new_tokens": search.step_size}
            tokens = model.generate(tokens, attention_mask=torch.ones_like(tokens), cache=cache, **options)
            texts = tokenizer.batch_decode(tokens[:, prompt_length:])
            selector.rewards = search.compute_rewards([prompt] * len(texts), texts)
            parents = torch.from_numpy(selector.select_parents(np.full(len(texts), step < SPEED_STEP_COUNT), texts))
            tokens = tokens[parents]
            if fork_cache:
                cache.reorder_cache(parents)
    return texts[parents[0]]


def time_search(data_directory: Path) -> Iterator[Record]:
    """Yield the seconds of a first and a second step-wise beam search of one problem, with no end token."""
    import torch
    import transformers

    prompt = load_problems(data_directory)[0][0]
    lm = rage.load(MODEL, "float32")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    model.generation_config.eos_token_id = None
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sampler = rage.Sample(rage.Temperature(TEMPERATURE))
    search = rage.RewardSearch(compute_rewards, SPEED_CANDIDATES, SPEED_STEP_SIZE, sampler=sampler)
    max_new_tokens = SPEED_STEP_SIZE * SPEED_STEP_COUNT
    run_peer = functools.partial(search_in_transformers, model, tokenizer, prompt, search)
    functions = {
        "rage": lambda: rage.complete(lm, prompt, search, max_new_tokens=max_new_tokens, end_tokens=()),
        "transformers, forked cache": functools.partial(run_peer, fork_cache=True),
        "transformers, prefill at each step": functools.partial(run_peer, fork_cache=False),
    }
    for name, function in functions.items():
        timings = {"first_s": time_call(function), "second_s": time_call(function)}
        yield {"implementation": name, "prompt_tokens": len(lm.encode(prompt)), **timings}


def main(data_directory: Path, /, parts: Sequence[str] = ("accuracy", "speed")) -> None:
    """Write results/reward_search_PART.csv. `data_directory` holds gsm8k/test.jsonl."""
    row_iterators = {"accuracy": evaluate_accuracy(data_directory), "speed": time_search(data_directory)}
    for part in parts:
        write_csv(RESULTS_DIRECTORY / f"reward_search_{part}.csv", list(map(log_row, row_iterators[part])))


if __name__ == "__main__":
    tyro.cli(main)
