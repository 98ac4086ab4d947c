"""`generate` on token arrays, compared with cache-free forward passes and with NumPy references."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import get_token_lists, log_softmax, make_keys, make_random_table, make_table_model, make_tiny_decoder
from scipy.stats import entropy

import rage
from rage import Finish

CHAIN_TABLE = np.eye(8)[[1, 4, 3, 4, 7, 6, 2, 5]]  # Deterministic transitions: 1 -> 4 -> 7 -> 5 -> 6 -> 2.


def generate_from_lists(model, sampler, prompts, max_new_tokens, **options):
    """Call `rage.generate` on unpadded lists of token ids, with one key per prompt."""
    return rage.generate(make_keys(len(prompts)), model, sampler, *rage.pad_left(prompts), max_new_tokens, **options)


@pytest.mark.parametrize("rotary", [False, True])
def test_generate_log_probs_and_ranks_match_cache_free_pass(rotary):
    model = make_tiny_decoder(rotary)
    prompts = [[5, 6], [1, 2, 3, 4, 5]]
    generation = rage.generate(make_keys(2, 3), model, rage.Sample(rage.Temperature(2)), *rage.pad_left(prompts), 6)
    for row, new_tokens in enumerate(get_token_lists(generation)):
        tokens = np.array([prompts[row // 3] + new_tokens])
        distributions = log_softmax(model.forward(tokens, tokens >= 0).logits[0, -7:-1])
        expected_log_probs = distributions[range(6), new_tokens]
        expected_ranks = 1 + (distributions > expected_log_probs[:, None]).sum(1)
        np.testing.assert_allclose(generation.log_probs.reshape(6, 6)[row], expected_log_probs, atol=1e-4)
        assert generation.ranks.reshape(6, 6)[row].tolist() == expected_ranks.tolist()
        scores = rage.score(model, *rage.pad_left(tokens.tolist()))
        np.testing.assert_allclose(scores.log_probs[0, -6:], expected_log_probs, atol=1e-4)


@pytest.mark.parametrize(("rotary", "max_new_tokens"), [(False, 256), (True, 601)])
def test_generate_log_probs_match_score_across_cache_segments(rotary, max_new_tokens):
    model = make_tiny_decoder(rotary, max_positions=700)
    batch = rage.pad_left([[5, 6]])
    samples = rage.generate(make_keys(1, 2), model, rage.Sample(rage.Temperature(3)), *batch, max_new_tokens)
    beams = rage.beam_search(model, rage.Beam(2), *batch, max_new_tokens).sequences
    for generation in (samples, beams):
        scores = rage.score(model, *rage.pad_left([[5, 6, *tokens] for tokens in get_token_lists(generation)]))
        np.testing.assert_allclose(generation.log_probs[0], scores.log_probs[:, -max_new_tokens:], atol=1e-3)


def test_generate_returns_model_and_sampler_log_probs():
    model = make_table_model([[0.5, 0.3, 0.15, 0.05]] * 4)
    generation = rage.generate(make_keys(1, 20), model, rage.Sample(rage.TopK(2)), [[0]], [[True]], 1)
    is_token_zero = np.asarray(generation.tokens) == 0
    actual = [generation.log_probs[is_token_zero][0], generation.sampler_log_probs[is_token_zero][0]]
    np.testing.assert_allclose(actual, [-0.693, -0.470], atol=1e-3)  # log(0.5) and log(0.5 / 0.8).


def test_generate_sample_depends_only_on_key_and_step():
    model = make_table_model(make_random_table(0, 9))
    keys = make_keys(3)
    single = get_token_lists(rage.generate(keys[1:2], model, rage.Sample(), [[4]], [[True]], 12))
    batched = get_token_lists(rage.generate(keys, model, rage.Sample(), *rage.pad_left([[1, 2, 3], [4], [4]]), 20))
    assert single[0] == batched[1][:12] != batched[2][:12]


@pytest.mark.parametrize("rotary", [False, True])
@pytest.mark.parametrize("pad_id", [0, 9])
def test_decoder_logits_are_invariant_to_left_padding(rotary, pad_id):
    model = make_tiny_decoder(rotary)

    @jax.jit
    def compute_logits(tokens, mask):
        """Return the logits after the prompt, and after each of the tokens 0 to 3."""
        step, cache = model.prefill(tokens, mask, 4)
        logits = [step.logits]
        for token in range(4):
            step, cache = model.extend(jnp.array([token]), cache)
            logits.append(step.logits)
        return jnp.stack(logits)

    padded = compute_logits(np.array([[pad_id, pad_id, pad_id, 5, 6]]), np.array([[0, 0, 0, 1, 1]], bool))
    assert np.isfinite(padded).all()
    np.testing.assert_allclose(padded, compute_logits(np.array([[5, 6]]), np.ones((1, 2), bool)), atol=1e-4)


def test_generate_stops_at_any_end_token_outside_prompt():
    model = make_table_model(CHAIN_TABLE, end_tokens=(2, 7))
    generation = generate_from_lists(model, rage.Greedy(), [[7, 1], [5]], 5)
    assert get_token_lists(generation) == [[4, 7], [6, 2]]
    assert generation.finish.tolist() == [Finish.EOS] * 2
    assert not generation.tokens[:, 2:].any()


def test_generate_stops_at_end_token_zero_after_min_new_tokens():
    model = make_table_model([[0.6, 0.1, 0.3]] * 3, end_tokens=(0, 2))
    generation = generate_from_lists(model, rage.Greedy(rage.MinNewTokens([0, 2])), [[1], [1]], 5)
    assert get_token_lists(generation) == [[0], [1, 1, 0]]


def test_score_includes_end_token_equal_to_pad_id():
    scores = rage.score(make_tiny_decoder(), [[5, 6, 0, 0, 0]], [[1, 1, 1, 0, 0]])
    assert scores.mask.tolist() == (scores.log_probs < 0).tolist() == [[False, True, True, False, False]]


def test_generate_fails_only_rows_without_valid_token():
    model = make_table_model([[1, 0, 0], [0, 1, 0], [0.5, np.nan, 0.5]], end_tokens=(0,))
    generation = generate_from_lists(model, rage.Sample(rage.MinNewTokens(1), rage.TopK(1)), [[0], [1], [2], []], 3)
    assert generation.finish.tolist() == [Finish.FAILED, Finish.LENGTH, Finish.FAILED, Finish.FAILED]
    assert get_token_lists(generation) == [[], [1, 1, 1], [], []]


def test_generate_applies_context_limit_per_row_excluding_padding():
    model = make_tiny_decoder(max_positions=8)
    prompts = [[1] * 6, [1] * 2, [1] * 9]
    assert generate_from_lists(model, rage.Greedy(), prompts, 2).finish.tolist()[:2] == [Finish.LENGTH] * 2
    generation = generate_from_lists(model, rage.Greedy(), prompts, 5)
    assert generation.lengths.tolist() == [2, 5, 0]
    assert generation.finish.tolist() == [Finish.CONTEXT_FULL, Finish.LENGTH, Finish.CONTEXT_FULL]
    with pytest.raises(ValueError, match="context of 8"):
        rage.score(model, *rage.pad_left(prompts))


@pytest.mark.parametrize("token", [3, -1, 0.5])
def test_array_functions_reject_invalid_token_ids(token):
    model = make_table_model(make_random_table(0, 3))
    with pytest.raises(ValueError, match="token id"):
        rage.generate(make_keys(1), model, rage.Greedy(), [[token]], [[True]], 1)
    with pytest.raises(ValueError, match="token id"):
        rage.beam_search(model, rage.Beam(2), [[0]], [[True]], 1, end_tokens=[token])
    with pytest.raises(ValueError, match="token id"):
        rage.score(model, [[0, token]], [[True, True]])


def test_generate_rejects_right_padding():
    with pytest.raises(ValueError, match="on the left"):
        rage.generate(make_keys(1), make_tiny_decoder(), rage.Greedy(), [[1, 0]], [[True, False]], 1)


def test_generate_does_not_retrace_for_new_hyperparameters(traces):
    for seed, (temperature, top_k, top_p, penalty) in enumerate([(0, 2, 1, 1), (1, 0, 0.5, 1.5), (1.0, 7, 0.9, 2)]):
        sampler = rage.Sample(
            rage.RepetitionPenalty(penalty), rage.Temperature(temperature), rage.TopK(np.int32(top_k)), rage.TopP(top_p)
        )
        rage.generate(make_keys(1, seed=seed), make_tiny_decoder(), sampler, *rage.pad_left([[1] * (1 + 5 * seed)]), 3)
    assert len(traces) == 1


def test_generate_runs_under_jit_and_vmap():
    model = make_tiny_decoder()
    batch = rage.pad_left([[1, 2], [3]])

    def sample_tokens(temperature, tokens, mask):
        sampler = rage.Sample(rage.Temperature(temperature), rage.TopP(0.9))
        return rage.generate(make_keys(2), model, sampler, tokens, mask, 5).tokens

    vectorized = jax.jit(jax.vmap(sample_tokens, (0, None, None)))(jnp.array([0.0, 3.0]), *batch)
    assert vectorized.tolist() == [sample_tokens(0, *batch).tolist(), sample_tokens(3, *batch).tolist()]


@pytest.mark.parametrize("use_beam_search", [False, True])
def test_generate_skips_forward_pass_when_all_finished(use_beam_search):
    calls = []

    def record_forward_pass(tokens):
        jax.debug.callback(lambda: calls.append(1))
        return jnp.log(CHAIN_TABLE)[tokens]

    model = rage.Uncached(record_forward_pass, 8, end_tokens=(7,))
    if use_beam_search:
        output = rage.beam_search(model, rage.Beam(2), [[1]], [[True]], 50)
    else:
        output = generate_from_lists(model, rage.Greedy(), [[1]], 50)
    jax.block_until_ready(output)
    jax.effects_barrier()
    assert len(calls) == 2


VOCAB_SIZE = 6
TRANSITION_TABLE = make_random_table(5, VOCAB_SIZE) / 2 + 1 / 24
TRANSITION_TABLE /= TRANSITION_TABLE.sum(1, keepdims=True)
PROMPT = [1, 2, 1]
BANNED_TOKEN = 5
TOKEN_COSTS = np.linspace(1, 0, VOCAB_SIZE)


def mask_logits(logits, keep_mask):
    return np.where(keep_mask, logits, -np.inf)


def softmax(logits):
    return np.exp(log_softmax(logits))


def keep_probability_mass(logits, order, mass):
    """Keep the shortest prefix of the token ids `order` whose total probability reaches `mass`."""
    probs = softmax(logits)[order]
    kept_ids = order[np.cumsum(probs) - probs < mass]
    return mask_logits(logits, np.isin(range(len(logits)), kept_ids))


def compute_entropy(logits):
    return entropy(softmax(logits))


def count_tokens(tokens):
    """Return the number of occurrences in `tokens` of each token id: [VOCAB_SIZE]."""
    return np.bincount(np.array(tokens, int), minlength=VOCAB_SIZE)


def find_successors(tokens):
    """Return the tokens that follow the earlier occurrences of the last token."""
    return [second for first, second in itertools.pairwise(tokens) if first == tokens[-1]]


class FilterCase(NamedTuple):
    """A filter, the hyperparameter values that disable and enable it, and a NumPy reference of the enabled filter."""

    create_filter: Callable
    disabled_value: float
    enabled_value: float
    apply_reference: Callable  # Maps logits `x` [VOCAB_SIZE] and the generated tokens to the filtered logits.


FILTER_CASES = {
    "Temperature": FilterCase(rage.Temperature, 1, 0.5, lambda x, _: log_softmax(x / 0.5)),
    "TopK": FilterCase(rage.TopK, 0, 2, lambda x, _: mask_logits(x, x >= np.sort(x)[-2])),
    "TopP": FilterCase(rage.TopP, 1, 0.6, lambda x, _: keep_probability_mass(x, np.argsort(-x), 0.6)),
    "MinP": FilterCase(rage.MinP, 0, 0.5, lambda x, _: mask_logits(x, softmax(x) >= 0.5 * softmax(x).max())),
    "Typical": FilterCase(
        rage.Typical,
        1,
        0.5,
        lambda x, _: keep_probability_mass(x, np.argsort(abs(log_softmax(x) + compute_entropy(x))), 0.5),
    ),
    "Epsilon": FilterCase(rage.Epsilon, 0, 0.15, lambda x, _: mask_logits(x, softmax(x) >= 0.15)),
    "Eta": FilterCase(
        rage.Eta, 0, 0.5, lambda x, _: mask_logits(x, softmax(x) >= 0.5**0.5 / np.exp(compute_entropy(x)))
    ),
    "TopNSigma": FilterCase(
        rage.TopNSigma, 99, 1.2, lambda x, _: mask_logits(x, x >= x.max() - 1.2 * x[np.isfinite(x)].std())
    ),
    "RepetitionPenalty": FilterCase(
        rage.RepetitionPenalty, 1, 1.5, lambda x, generated: np.where(count_tokens(PROMPT + generated), 1.5 * x, x)
    ),
    "FrequencyPenalty": FilterCase(
        rage.FrequencyPenalty, 0, 0.3, lambda x, generated: x - 0.3 * count_tokens(generated)
    ),
    "PresencePenalty": FilterCase(
        rage.PresencePenalty, 0, 0.3, lambda x, generated: x - 0.3 * (count_tokens(generated) > 0)
    ),
    "NoRepeatNgram": FilterCase(
        rage.NoRepeatNgram,
        0,
        2,
        lambda x, generated: mask_logits(x, count_tokens(find_successors(PROMPT + generated)) == 0),
    ),
    "Bias": FilterCase(lambda biases: rage.Bias({3: biases}), 0, -1, lambda x, _: x - count_tokens([3])),
    "MinNewTokens": FilterCase(
        rage.MinNewTokens, 0, 2, lambda x, generated: mask_logits(x, np.arange(len(x)) > 0) if len(generated) < 2 else x
    ),
}
FILTER_NAMES = [*FILTER_CASES, "Ban"]  # `Ban` cannot be disabled, so it applies to all prompts.


@functools.cache
def decode_with_filters(strategy_name):
    """Decode one batch in which prompt `i` has the filter `FILTER_NAMES[i]` enabled."""
    model = make_table_model(TRANSITION_TABLE, end_tokens=(0,))
    batch = rage.pad_left([PROMPT] * len(FILTER_NAMES))
    filters = [
        case.create_filter(np.where(np.array(FILTER_NAMES) == name, case.enabled_value, case.disabled_value))
        for name, case in FILTER_CASES.items()
    ]
    filters.insert(1, rage.Ban([BANNED_TOKEN]))
    if strategy_name == "beam":  # 32 beams make the search exhaustive for sequences of 3 tokens.
        return rage.beam_search(model, rage.Beam(32, *filters, early_stopping="never"), *batch, 3)
    if strategy_name == "energy":
        sampler = rage.EnergySearch(rage.TokenCosts(TOKEN_COSTS), 0.5, filters=tuple(filters))
    else:
        sampler = rage.Sample(*filters)
    return rage.generate(make_keys(len(FILTER_NAMES), 60), model, sampler, *batch, 5)


def get_filter_output(filter_name, strategy_name):
    """Return the output of `decode_with_filters` for the prompt that has `filter_name` enabled."""
    prompt_index = FILTER_NAMES.index(filter_name)
    return jax.tree.map(lambda array: np.asarray(array)[prompt_index], decode_with_filters(strategy_name))


def compute_reference_scores(filter_name, strategy_name, tokens):
    """Return each token's term in a beam's score, or its log-probability under the sampler, computed in NumPy."""
    scores = []
    for position, token in enumerate(tokens):
        generated = list(tokens[:position])
        logits = np.log(TRANSITION_TABLE[(PROMPT + generated)[-1]])
        if filter_name == "Temperature":  # The only filter that precedes the ban.
            logits = FILTER_CASES[filter_name].apply_reference(logits, generated)
        logits = mask_logits(logits, np.arange(VOCAB_SIZE) != BANNED_TOKEN)
        if filter_name not in ("Temperature", "Ban"):
            logits = FILTER_CASES[filter_name].apply_reference(logits, generated)
        by_strategy = {"beam": logits, "sample": log_softmax(logits), "energy": log_softmax(logits - TOKEN_COSTS / 0.5)}
        scores.append(by_strategy[strategy_name][token])
    return np.array(scores)


@pytest.mark.parametrize("filter_name", FILTER_NAMES)
@pytest.mark.parametrize("strategy_name", ["sample", "energy"])
def test_generate_sampler_log_probs_match_reference_filter(filter_name, strategy_name):
    generation = get_filter_output(filter_name, strategy_name)
    for tokens, log_probs in zip(get_token_lists(generation), generation.sampler_log_probs, strict=True):
        assert len(tokens) == 5 or tokens[-1] == 0
        expected = compute_reference_scores(filter_name, strategy_name, tokens)
        np.testing.assert_allclose(log_probs[: len(tokens)], expected, atol=1e-4)


@pytest.mark.parametrize("filter_name", FILTER_NAMES)
def test_beam_search_with_filter_matches_exhaustive_search(filter_name):
    beams = get_filter_output(filter_name, "beam")
    sequences = {
        tokens[: tokens.index(0) + 1] if 0 in tokens else tokens
        for tokens in itertools.product(range(VOCAB_SIZE), repeat=3)
    }
    expected_scores = {tokens: compute_reference_scores(filter_name, "beam", tokens).mean() for tokens in sequences}
    np.testing.assert_allclose(beams.scores, sorted(expected_scores.values(), reverse=True)[:32], atol=1e-4)
    for tokens, score in zip(get_token_lists(beams.sequences), beams.scores, strict=True):
        assert np.isinf(score) or expected_scores[tuple(tokens)] == pytest.approx(score, abs=1e-4)
