import collections
import dataclasses
import itertools
import re
import threading

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats
from constraints.constraint_helpers import build_model
from helpers import log_softmax, make_keys, make_letter_model, make_tiny_decoder

import rage
from rage.core.profile import get_profile, use_profile
from rage.search.reward import Selector

ALPHABET = "ab.$"
PROBS = np.array([[0.3, 0.3, 0.3, 0.1], [0.1, 0.3, 0.5, 0.1], [0.5, 0.2, 0.2, 0.1], [0.4, 0.4, 0.1, 0.1]])
TABLE_MODEL = make_letter_model(PROBS, ALPHABET, end_tokens=(3,))
DECODER_ALPHABET = "$abcdefghijklmnopqrstu."
HOT_SAMPLER = rage.Sample(rage.Temperature(4))
forward = jax.jit(lambda model, tokens, mask: model.forward(tokens, mask))


@pytest.fixture(scope="module")
def decoder():
    """A tiny transformer with one letter per token, whose logits depend on each cached token."""
    tokenizer = make_letter_model(np.eye(23), DECODER_ALPHABET).tokenizer
    return rage.LanguageModel(make_tiny_decoder(sliding_window=4, sliding_layers=(0,)), tokenizer)


def compute_table_rewards(prompts, texts):
    return [-np.inf if "bb" in text else 2.5 * text.count("a.") + text.count("b") - text.count("aa") for text in texts]


def count_vowels(prompts, texts):
    return [sum(map(text.count, "aeiou")) for text in texts]


def record_calls(reward_fn, calls):
    """Return `reward_fn`, which also appends the texts of each call to `calls`."""

    def record_and_score(prompts, texts):
        assert threading.current_thread() is threading.main_thread()
        calls.append(texts)
        return reward_fn(prompts, texts)

    return record_and_score


def enumerate_texts(max_new_tokens):
    """Return the probability of each completion of "$" under `PROBS`."""
    return {
        "".join(ALPHABET[token] for token in tokens).rstrip("$"): np.prod(PROBS[(3, *tokens[:-1]), tokens])
        for length in range(1, max_new_tokens + 1)
        for tokens in itertools.product(range(4), repeat=length)
        if 3 not in tokens[:-1] and (length == max_new_tokens or tokens[-1] == 3)
    }


def simulate_smc(num_runs, num_particles, step_size):
    """Return the results of a NumPy particle filter for 3 tokens of `PROBS`, which uses no code of rage.

    A particle is the index of its prefix, and all runs advance together.
    """
    rng = np.random.default_rng(0)
    prefixes = [ids for length in range(4) for ids in itertools.product(range(4), repeat=length) if 3 not in ids[:-1]]
    texts = ["".join(ALPHABET[token] for token in prefix).rstrip("$") for prefix in prefixes]
    rewards = np.array(compute_table_rewards([], texts))
    is_open = np.array([len(prefix) < 3 and 3 not in prefix for prefix in prefixes])
    thresholds = PROBS.cumsum(1)[[(3, *prefix)[-1] for prefix in prefixes], :3]
    children = np.zeros((len(prefixes), 4), int)
    for index, prefix in enumerate(prefixes[1:], 1):
        children[prefixes.index(prefix[:-1]), prefix[-1]] = index

    particles = np.zeros((num_runs, num_particles), int)
    baselines = np.zeros(particles.shape)
    while is_open[particles].any():
        is_active = is_open[particles]
        while is_active.any():
            tokens = (rng.random((*particles.shape, 1)) > thresholds[particles]).sum(-1)
            particles = np.where(is_active, children[particles, tokens], particles)
            is_active &= is_open[particles] & {None: True, 1: False, ".": tokens != 2}[step_size]
        weights = scipy.special.softmax(rewards[particles] - baselines, 1)
        is_degenerate = np.square(weights).sum(1) > 2 / num_particles
        for run in np.flatnonzero(is_degenerate & is_open[particles].any(1)):
            quantiles = (np.arange(num_particles) + rng.random()) / num_particles
            particles[run] = particles[run, np.searchsorted(weights[run].cumsum(), quantiles)]
            baselines[run] = rewards[particles[run]]
    selected = (rewards[particles] - baselines + rng.gumbel(size=particles.shape)).argmax(1)
    return [texts[index] for index in particles[range(num_runs), selected]]


def sample_exactly(reward_error=0):
    """Return texts from the enumerated target distribution, with `reward_error` added to the reward of each "a."."""
    prior = enumerate_texts(3)
    rewards = np.add(compute_table_rewards([], prior), [reward_error * text.count("a.") for text in prior])
    weights = list(prior.values()) * np.exp(rewards)
    return np.random.default_rng(1).choice(list(prior), 50_000, p=weights / weights.sum()).tolist()


def compute_p_value(texts, expected_texts):
    """Return the chi-squared p-value that two samples have the same distribution. Rare texts are pooled."""
    counters = collections.Counter(texts), collections.Counter(expected_texts)
    counts = np.array([[counter[text] for text in sorted({*texts, *expected_texts})] for counter in counters])
    is_rare = scipy.stats.contingency.expected_freq(counts).min(0) < 5
    return scipy.stats.chi2_contingency(np.column_stack([counts[:, ~is_rare], counts[:, is_rare].sum(1)])).pvalue


@pytest.mark.compute_bound
@pytest.mark.parametrize("step_size", [None, 1, "."])
def test_smc_matches_reference_that_converges_to_exact_target(step_size):
    """SMC has a bias of order 1 / num_particles, so a sample is compared with a reference with as many particles."""
    search = rage.RewardSearch(compute_table_rewards, 16, step_size, "smc")
    with use_profile(dataclasses.replace(get_profile(), max_batch_size=2**15)):
        texts = [completion.text for completion in rage.complete(TABLE_MODEL, "$", search, n=2048, max_new_tokens=3)]
    assert not any("bb" in text for text in texts)
    assert compute_p_value(texts, simulate_smc(20_000, 16, step_size)) > 1e-3
    assert compute_p_value(simulate_smc(2048, 256, step_size), sample_exactly()) > 1e-3
    assert compute_p_value(texts, sample_exactly(reward_error=-1)) < 1e-6


def test_smc_selection_matches_exact_enumeration_with_misleading_prefix_rewards():
    """Two binary choices. The first step's reward favors the prefix whose whole texts have the lower reward."""
    prefix_rewards = np.array([2.5, 0.0])
    final_rewards = np.array([[0.0, -4.0], [1.0, 0.5]])
    search = rage.RewardSearch(count_vowels, 512, 1, "smc")
    rng = np.random.default_rng(0)
    counts = np.zeros((2, 2))
    for _ in range(4000):
        selector = Selector(search, rng)
        first_tokens = (rng.random(512) < 0.75).astype(int)
        selector.rewards = prefix_rewards[first_tokens]
        parents = selector.select_parents(np.ones(512, bool), range(512))
        assert len(set(parents)) < 512
        first_tokens, second_tokens = first_tokens[parents], rng.integers(2, size=512)
        selector.rewards = final_rewards[first_tokens, second_tokens]
        [result] = set(selector.select_parents(np.zeros(512, bool), range(512)))
        counts[first_tokens[result], second_tokens[result]] += 1
    expected = np.array([[0.25], [0.75]]) * np.exp(final_rewards)
    np.testing.assert_allclose(counts / 4000, expected / expected.sum(), atol=0.02)


@pytest.mark.parametrize(
    ("rewards", "is_running", "sequences", "expected"),
    [
        ([1, 4, 3, 2], [1, 1, 1, 1], "abcd", [1, 2, 1, 2]),
        ([1, 4, 4, 2], [1, 1, 1, 1], "abbd", [1, 3, 1, 3]),  # A duplicate takes no beam.
        ([1, 4, 3, 2], [0, 1, 1, 0], "abcd", [3, 1, 2, 1]),  # The best finished text is kept.
        ([1, 4, 3, 2], [1, 0, 0, 1], "abcd", [1, 1, 1, 1]),
        ([np.nan, -np.inf, np.nan, np.nan], [0, 0, 0, 0], "abcd", [1, 1, 1, 1]),
    ],
)
def test_beam_selection_divides_rows_among_best_candidates(rewards, is_running, sequences, expected):
    selector = Selector(rage.RewardSearch(count_vowels, 4, num_beams=2), np.random.default_rng(0))
    selector.rewards = np.array(rewards, float)
    assert selector.select_parents(np.array(is_running, bool), sequences).tolist() == expected


def test_best_of_n_scores_whole_texts_once_and_returns_the_best(decoder):
    calls = []
    search = rage.RewardSearch(record_calls(count_vowels, calls), 4, sampler=HOT_SAMPLER)
    [completion] = rage.complete(decoder, "abc", search, max_new_tokens=14)
    [texts] = calls
    assert len(set(texts)) == 4 and set(map(len, texts)) == {14}
    assert completion.text == max(texts, key=lambda text: count_vowels([], [text]))


@pytest.mark.parametrize("step_size", [3, "g"])
def test_beam_steps_extend_the_best_text(decoder, step_size):
    calls = []
    search = rage.RewardSearch(record_calls(count_vowels, calls), 4, step_size, sampler=HOT_SAMPLER)
    [completion] = rage.complete(decoder, "abc", search, max_new_tokens=40)
    assert len(calls) >= 2
    prefix = ""
    for texts in calls:
        for text in texts:
            pattern = "[^g]*g?" if len(text) == 40 else "[^g]*g"
            assert re.fullmatch(re.escape(prefix) + (pattern if step_size == "g" else ".{1,3}"), text)
        running_texts = [text for text in texts if len(text) < 40]
        prefix = max(running_texts, key=lambda text: count_vowels([], [text]), default="")
    whole_texts = [text for texts in calls for text in texts if len(text) == 40]
    assert count_vowels([], [completion.text]) == [max(count_vowels([], whole_texts))]


@pytest.mark.parametrize(("step_size", "method"), [(3, "smc"), ("g", "beam"), ("g", "smc")])
def test_forked_caches_match_forward_pass_and_do_not_depend_on_the_batch(decoder, step_size, method):
    prompts = ["abc", "d", "efghij", "kl", "mno"]
    limits = [40, 9, 25, 40, 17]
    search = rage.RewardSearch(count_vowels, 4, step_size, method, sampler=HOT_SAMPLER)
    with use_profile(dataclasses.replace(get_profile(), max_batch_size=8, steps_per_sync=4)):  # Prompts must wait.
        completions = rage.complete(decoder, prompts, search, max_new_tokens=limits, seed=range(5))
    for index, completion in enumerate(completions):
        tokens, mask = rage.pad_left([decoder.encode(prompts[index]) + completion.tokens], 48)
        log_probs = log_softmax(forward(decoder.model, tokens, mask).logits[0, -limits[index] - 1 : -1])
        np.testing.assert_allclose(completion.log_probs, log_probs[range(limits[index]), completion.tokens], atol=1e-4)
    [alone] = rage.complete(decoder, prompts[3], search, max_new_tokens=40, seed=3)
    assert alone.tokens == completions[3].tokens


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        (rage.Regex("([a-z]{1,4},){5}"), "([a-z]{1,4},){5}"),
        (rage.Grammar('start: (/[a-z]{1,4}/ ",")~5'), "([a-z]{1,4},){5}"),
    ],
)
def test_paused_and_forked_rows_keep_their_constraint_state(constraint, pattern):
    calls = []
    search = rage.RewardSearch(record_calls(count_vowels, calls), 4, ",")
    [completion] = rage.complete(build_model(), "a", search, constraints=constraint, max_new_tokens=32)
    assert re.fullmatch(pattern, completion.text) and completion.finish_reason == "eos"
    assert [{text.count(",") for text in texts} for texts in calls] == [{1}, {2}, {3}, {4}, {5}, {5}]


class UnrewindableModel(rage.Node):
    """A bigram model whose cache is a plain array."""

    vocab_size, context, end_tokens = 4, 64, ()

    def prefill(self, tokens, mask, steps):
        return self.extend(tokens[:, -1], None)

    def extend(self, tokens, cache):
        logits = jax.numpy.log(PROBS)[tokens]
        return rage.Step(logits, logits), tokens


def test_only_delimiter_steps_need_a_rewindable_cache():
    lm = rage.LanguageModel(UnrewindableModel(), TABLE_MODEL.tokenizer)
    search = rage.RewardSearch(count_vowels, 64, 1, num_beams=1)
    assert rage.complete(lm, "$", search, max_new_tokens=6)[0].text == "aaaaaa"
    with pytest.raises(ValueError, match="cache cannot be rewound"):
        rage.complete(lm, "$", rage.RewardSearch(count_vowels, 64, "."), max_new_tokens=6)


def test_search_returns_a_text_if_all_rewards_are_negative_infinity():
    for method in ("beam", "smc"):
        search = rage.RewardSearch(lambda prompts, texts: [-np.inf] * len(texts), 4, 1, method)
        [completion] = rage.complete(TABLE_MODEL, "$", search, max_new_tokens=3)
        assert completion.text in enumerate_texts(3)


@pytest.mark.parametrize(
    ("create_search", "message"),
    [
        (lambda: rage.RewardSearch("length"), "reward_fn is 'length'"),
        (lambda: rage.RewardSearch(count_vowels, 0), "num_candidates must be"),
        (lambda: rage.RewardSearch(count_vowels, step_size=""), "step_size is ''"),
        (lambda: rage.RewardSearch(count_vowels, step_size=0), "step_size must be"),
        (lambda: rage.RewardSearch(count_vowels, method="mcts"), "method is 'mcts'"),
        (lambda: rage.RewardSearch(count_vowels, 4, num_beams=5), "num_beams must be an integer from 1 to 4"),
        (lambda: rage.RewardSearch(count_vowels, method="smc", num_beams=2), "num_beams is 2"),
        (lambda: rage.RewardSearch(count_vowels, sampler=rage.Beam(2)), "sampler is a Beam"),
        (lambda: rage.BestOf(2, rage.RewardSearch(count_vowels), len), "inside a BestOf"),
        (lambda: rage.RewardSearch(lambda prompts, texts: 1.0, 4), "returned 1.0; expected one number per text"),
        (lambda: rage.RewardSearch(lambda prompts, texts: [1.0], 4), r"shape \(1,\) for 4 texts"),
        (lambda: rage.RewardSearch(lambda prompts, texts: [np.nan] * 4, 4), "returned nan for"),
    ],
)
def test_complete_rejects_invalid_search(create_search, message):
    with pytest.raises(ValueError, match=message):
        rage.complete(TABLE_MODEL, "$", create_search(), max_new_tokens=3)


def test_generate_rejects_reward_search():
    with pytest.raises(ValueError, match="pass it to complete"):
        rage.generate(make_keys(1), TABLE_MODEL.model, rage.RewardSearch(count_vowels), [[0]], [[True]], 3)
