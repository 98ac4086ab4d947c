"""Speculative decoding, compared with non-speculative decoding and with exact sequence probabilities."""

import collections
import dataclasses
import functools
import itertools
import json

import jax
import numpy as np
import pytest
import scipy.stats
from helpers import (
    get_token_lists,
    make_history,
    make_keys,
    make_letter_model,
    make_random_table,
    make_table_model,
    make_tiny_decoder,
)

import rage
from rage.core.pytree import find_nodes
from rage.decoding.drafts import propose_ngram
from rage.engine.draft_length import AcceptanceTracker
from rage.engine.runner import run_staged_decode_step
from rage.models.decoder import Decoder

PROMPTS = ["The river and the sea. The river and the sea. The river", "In 1850", "one, two, three, one, two,"]
SCHEMA = {
    "type": "object",
    "properties": {"the first river": {"type": "boolean"}, "the second sea": {"enum": ["North", "Black"]}},
    "required": ["the first river", "the second sea"],
    "additionalProperties": False,
}


@pytest.fixture
def query_lengths(monkeypatch):
    """Map a decoder's number of layers to the query length of each of its forward passes after prefill."""
    lengths_by_depth = {}

    def record_decode(model, tokens, parent_offsets, cache, fuse):
        (decoder,) = find_nodes(model, Decoder)
        lengths_by_depth.setdefault(decoder.config.num_layers, []).append(tokens[0].size)
        return run_staged_decode_step(model, tokens, parent_offsets, cache)

    monkeypatch.setattr("rage.engine.batch.run_staged_decode_step", record_decode)
    return lengths_by_depth


@pytest.fixture
def low_draft_cost(monkeypatch):
    """Fix the relative cost of a draft model at 0.05. With models this small, the estimate would rule it out."""
    plan_model_drafts = AcceptanceTracker.plan_model_drafts

    def plan_with_low_cost(tracker, batch_size, draft_cost, *arguments):
        return plan_model_drafts(tracker, batch_size, 0.05, *arguments)

    monkeypatch.setattr(AcceptanceTracker, "plan_model_drafts", plan_with_low_cost)


def truncate_layers(lm, num_layers):
    """Return `lm` with only its first `num_layers` blocks, as a draft model of moderate accuracy."""
    config = dataclasses.replace(lm.decoder.config, num_layers=num_layers)
    return dataclasses.replace(lm, model=lm.decoder.replace(config=config))


def test_propose_ngram_matches_brute_force_search():
    rng = np.random.default_rng(0)
    rows = [rng.integers(3, size=rng.integers(4, 20)).tolist() for _ in range(200)] + [[5, 6, 7, 8]]
    drafts = propose_ngram(make_history(rows, num_generated=2), 5)
    for row, tokens, sources in zip(rows, drafts.tokens.tolist(), drafts.sources.tolist(), strict=True):
        matches = [
            (length, end)
            for end in range(len(row))
            for length in range(1, min(end, 6) + 1)
            if row[end - length : end] == row[-length:]
        ]
        match_length, match_end = max(matches, default=(0, 0))
        assert sources[0] == match_length
        assert not match_length or tokens == (row[match_end:] * 5)[:5]


def compute_sequence_probabilities(transition_table, end_token, max_length):
    """Map each possible continuation of token 0 under a Markov chain to its nonzero probability."""
    probabilities = {}
    for length in range(1, max_length + 1):
        for tokens in itertools.product(range(len(transition_table)), repeat=length):
            is_finished = tokens[-1] == end_token or length == max_length
            probability = transition_table[(0, *tokens[:-1]), tokens].prod()
            if is_finished and end_token not in tokens[:-1] and probability > 0:
                probabilities[tokens] = probability
    return probabilities


@pytest.mark.parametrize("draft_type", ["accurate", "inaccurate", "ngram"])
@pytest.mark.compute_bound
def test_speculative_samples_follow_exact_distribution(draft_type):
    num_samples = 20_000
    table = make_random_table(0, 4)
    draft_model = {
        "accurate": make_table_model(0.9 * table + 0.1 / 4),
        "inaccurate": make_table_model((1 / table) / (1 / table).sum(1, keepdims=True)),
        "ngram": None,
    }[draft_type]
    sampler = rage.Speculative(rage.Sample(rage.TopK(3)), draft_model, guesses=2)
    batch = rage.pad_left([[0, 1, 2, 0, 2, 1, 0]], 7)
    generation = rage.generate(make_keys(1, num_samples), make_table_model(table, end_tokens=(3,)), sampler, *batch, 4)
    sample_counts = collections.Counter(map(tuple, get_token_lists(generation)))

    top_k_table = np.where(table > table.min(1, keepdims=True), table, 0)
    top_k_table /= top_k_table.sum(1, keepdims=True)
    probabilities = compute_sequence_probabilities(top_k_table, end_token=3, max_length=4)
    observed = np.array([sample_counts[tokens] for tokens in probabilities])
    expected = num_samples * np.array(list(probabilities.values()))
    assert observed.sum() == num_samples
    # The chi-square test requires expected counts of at least 5, so smaller bins are merged into the largest.
    bins = np.where(expected < 5, expected.argmax(), np.arange(len(expected)))
    used_bins = np.unique(bins)
    result = scipy.stats.chisquare(np.bincount(bins, observed)[used_bins], np.bincount(bins, expected)[used_bins])
    assert result.pvalue > 0.001


@pytest.mark.parametrize(
    ("sampler", "draft_model"),
    [
        (rage.Greedy(), None),
        (rage.Sample(rage.Mirostat(2.0)), make_tiny_decoder(rotary=True, vocab_size=25)),
        (rage.Contrastive(3, 0.4), make_tiny_decoder(hidden_size=8, num_layers=1)),
    ],
)
def test_speculative_generate_matches_non_speculative(sampler, draft_model):
    model = make_tiny_decoder(end_tokens=(7,))
    batch = rage.pad_left([[1, 2, 3, 1, 2], [4], [5] * 55], 55)
    expected = rage.generate(make_keys(3, 2), model, sampler, *batch, 14)
    actual = rage.generate(make_keys(3, 2), model, rage.Speculative(sampler, draft_model), *batch, 14)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), actual, expected)


def select_greedy_from_forward_pass(keys, turn):
    """Select the most probable token from logits that `turn.read` recomputes on the full sequence."""
    last_positions = turn.history.start + turn.history.count - 1
    logits = turn.read(turn.history.tokens, turn.history.mask).logits[np.arange(len(keys)), last_positions]
    return rage.Greedy()(keys, turn._replace(logits=logits))


# Each value maps the model to keyword arguments of `complete`.
OPTION_FACTORIES = {
    "greedy": lambda lm: {"strategy": rage.Greedy(), "stop": " is a"},
    "samples": lambda lm: {"strategy": rage.Sample(rage.Temperature([0.3, 0.5, 0.4]), rage.Mirostat(3.0)), "n": 2},
    "steered": lambda lm: {"strategy": rage.steer(lm, {0: "war", 9: "music"})},
    "lookahead": lambda lm: {"strategy": rage.steer(lm, "war", rule="note", real=True, shortlist=2)},
    "forward_pass": lambda lm: {"strategy": select_greedy_from_forward_pass},
    "guided": lambda lm: {"strategy": rage.guidance(lm, "war", [1.2, 1.5, 2.0], rage.Greedy())},
    "regex": lambda lm: {"strategy": rage.Sample(), "constraints": rage.Regex(r" [a-z]{2,5} is the capital of \w{3}")},
    "json": lambda lm: {"strategy": rage.steer(lm, "sea"), "constraints": rage.Json(SCHEMA)},
}


@pytest.mark.parametrize("case", OPTION_FACTORIES)
def test_speculative_complete_matches_non_speculative(mini, query_lengths, low_draft_cost, case):
    options = OPTION_FACTORIES[case](mini)
    sampler = options.pop("strategy")
    complete_prompts = functools.partial(rage.complete, mini, PROMPTS, max_new_tokens=40, **options)
    expected_completions = complete_prompts(sampler)
    actual_completions = complete_prompts(rage.Speculative(sampler, truncate_layers(mini, 3)))
    for actual, expected in zip(actual_completions, expected_completions, strict=True):
        assert (actual.tokens, actual.finish_reason) == (expected.tokens, expected.finish_reason)
        np.testing.assert_allclose(actual.log_probs, expected.log_probs, atol=1e-3)
        if case == "json":
            assert json.loads(actual.text).keys() == SCHEMA["properties"].keys()
    assert query_lengths[3]  # The draft model ran.


def test_sweep_accepts_speculative_method(tang):
    methods = {"baseline": rage.Sample(), "speculative": rage.Speculative(rage.Sample(), tang)}
    records = list(rage.sweep(tang, prompts=["白日", "春"], methods=methods, max_new_tokens=8).generations())
    tokens = {name: [record["tokens"] for record in records if record["method"] == name] for name in methods}
    assert tokens["speculative"] == tokens["baseline"]
    assert len(tokens["baseline"]) == 2


def test_speculative_stream_uses_few_passes_on_repeated_text(mini, query_lengths):
    sampler = rage.Greedy(rage.Bias({mini.encode(" the")[-1]: 100.0}))
    deltas = list(rage.stream(mini, "In the the", rage.Speculative(sampler), max_new_tokens=60))
    assert "".join(deltas) == " the" * 60
    assert 1 < len(deltas) == len(query_lengths[4]) + 1 < 12


def test_draft_length_adapts_to_acceptance_rate(mini, query_lengths, low_draft_cost):
    complete_prompt = functools.partial(rage.complete, mini, "In 1850", max_new_tokens=100)
    (expected,) = complete_prompt(rage.Sample())
    query_lengths.clear()
    assert complete_prompt(rage.Speculative(rage.Sample(), mini))[0].tokens == expected.tokens
    assert sum(length > 2 for length in query_lengths[4]) < 20

    query_lengths.clear()
    decoder = truncate_layers(mini, 1).decoder
    inaccurate_draft = decoder.replace(params=jax.tree.map(lambda weight: weight[::-1], decoder.params))
    assert complete_prompt(rage.Speculative(rage.Sample(rage.Temperature(0.9)), inaccurate_draft))
    assert query_lengths[4][-60:].count(1) > 45


@pytest.mark.parametrize("constraint_type", ["one_of", "json"])
def test_speculative_complete_drafts_forced_tokens(mini, tang, query_lengths, constraint_type):
    if constraint_type == "one_of":
        lm = tang
        prompt = "春"
        text = "白日依山黄河入海流欲千里目更上一"
        constraint = rage.OneOf([text])
    else:
        lm = mini
        prompt = "Note:\n"
        text = "The city is the capital of the country, and one of the largest"
        constraint = rage.Json({"const": text})
    (completion,) = rage.complete(lm, prompt, rage.Speculative(rage.Greedy()), constraints=constraint, end_tokens=[0])
    assert (completion.text if constraint_type == "one_of" else json.loads(completion.text)) == text
    assert len(query_lengths[lm.decoder.config.num_layers]) <= 3 < len(completion.tokens) / 4


def test_speculative_rejects_unsupported_draft_strategy_and_cache(mini, tang):
    with pytest.raises(ValueError, match="another tokenizer"):
        rage.complete(mini, "a", rage.Speculative(draft=tang))
    for search in (rage.Speculative(rage.Beam(2)), rage.Particles(2, rage.Speculative(rage.Sample()))):
        with pytest.raises(ValueError, match="takes a sampler"):
            rage.complete(mini, "a", search)

    class NonRewindableModel(rage.Uncached):
        def prefill(self, *arguments):
            step, cache = super().prefill(*arguments)
            return step, tuple(cache)

    lm = make_letter_model(make_random_table(0, 2), "ab")
    lm = dataclasses.replace(lm, model=NonRewindableModel(lm.model.function, 2))
    with pytest.raises(ValueError, match="rewound"):
        rage.complete(lm, "a", rage.Speculative())
