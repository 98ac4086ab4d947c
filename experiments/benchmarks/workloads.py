"""The prompts of the speed benchmark."""

from typing import NamedTuple

import numpy as np

import rage

SENTENCES = (
    "The ferry left the harbour at dawn, and by noon the islands were out of sight.",
    "Most of the town's bakers now buy their flour from a single mill across the river.",
    "A cold front will reach the coast on Tuesday, bringing strong winds and some snow.",
    "The committee met three times last year, but it never agreed on a budget.",
    "Honeybees tell each other where flowers are by dancing on the comb.",
    "She had practised the sonata for months, yet her hands shook as she sat down.",
    "Sales rose by twelve percent in the spring, mainly because of the new shop in Leeds.",
    "The library stays open late during exams, although the café closes at six.",
    "Copper conducts heat well, which is why good saucepans are often made of it.",
    "After the bridge was closed, the journey to school took nearly an hour.",
    "The patient was told to rest, drink plenty of water and come back in a week.",
    "Old maps of the valley show a lake where the airport stands today.",
    "Our team shipped the update on Friday, and the first bug report came within minutes.",
    "Tomatoes need a sunny spot, regular watering and something to climb on.",
    "The court ruled that the contract was valid, even though it had never been signed.",
    "He missed the last train and spent the night reading in the waiting room.",
)
REQUESTS = (
    "Summarise this in one sentence:",
    "Give this a short title:",
    "What is the main topic of this text?",
    "Rewrite this for a child:",
    "Is the tone of this text positive or negative?",
    "Write a question that this text answers:",
    "Explain what happened here:",
    "List the places that this text mentions:",
)


class Call(NamedTuple):
    """The arguments of one generation call."""

    prompts: list[str]
    max_new_tokens: int


def sample_prompts(lm: rage.LanguageModel, seed: int, prompt_count: int, token_count: int) -> list[str]:
    """Return prompts of exactly `token_count` tokens. Each starts at a random word, so that few share a prefix."""
    rng = np.random.default_rng(seed)

    def sample_prompt() -> str:
        words = " ".join(rng.choice(SENTENCES, 2 + token_count // 10)).split()[rng.integers(12) :]
        return lm.tokenizer.decode(lm.encode(" ".join(words))[:token_count])

    return [sample_prompt() for _ in range(prompt_count)]


def build_script_workload(seed: int, call_count: int = 14) -> list[Call]:
    """Return calls that each have 1 to 7 prompts of 4 to 50 words, and request 10 to 45 tokens."""
    rng = np.random.default_rng(seed)

    def sample_prompt() -> str:
        words = " ".join(rng.permutation(SENTENCES)).split()
        return " ".join(words[: rng.integers(4, 51)])

    def sample_call() -> Call:
        prompts = [sample_prompt() for _ in range(rng.integers(1, 8))]
        return Call(prompts, int(rng.integers(10, 46)))

    return [sample_call() for _ in range(call_count)]


def build_mixed_workload(seed: int, request_count: int = 48) -> Call:
    """Return requests on 1 to 10 sentences each, geometrically distributed. The answers end within 120 tokens."""
    rng = np.random.default_rng(seed)
    sentence_counts = rng.geometric(0.38, request_count).clip(1, 10)
    prompts = [" ".join([rng.choice(REQUESTS), *rng.permutation(SENTENCES)[:count]]) for count in sentence_counts]
    return Call(prompts, 120)
