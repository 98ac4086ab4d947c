"""Steering rules and baselines, end to end."""

import jax
import numpy as np
import pytest
from helpers import log_softmax, make_keys, make_letter_model, make_tiny_decoder, make_turn

import rage

pytestmark = pytest.mark.usefixtures("fixed_batch_size")
GOAL = "football goal championship"
PROMPTS = ["Last week", "It was", "In the end,", "The first"]
TOP_10 = rage.Sample(rage.TopK(10))
STRATEGY_FACTORIES = {
    "energy": lambda lm: rage.steer(lm, GOAL),
    "beam": lambda lm: rage.Beam(3, energy=rage.steer(lm, GOAL)),
    "particles": lambda lm: rage.Particles(4, rage.steer(lm, GOAL)),
    "word_bonus": lambda lm: rage.EnergySearch(rage.word_bonus(lm, GOAL), 0.07),
    "cost_head": lambda lm: rage.steer(
        lm, rage.cost_head(lm, [GOAL], ["rain in the town"]), 0.03, rule="note-drawn", real=True
    ),
    "best_of": lambda lm: rage.best_of(lm, GOAL, 16, TOP_10),
    "activation_steering": lambda lm: rage.activation_steering(lm, GOAL, 1.0, TOP_10),
    "topic_prompt": lambda lm: rage.Hinted(TOP_10, GOAL),
    "guidance": lambda lm: rage.guidance(lm, GOAL, 2, TOP_10),
}


def generate_texts(lm, strategy, prompts=PROMPTS, **options):
    return [completion.text for completion in rage.complete(lm, prompts, strategy, **options)]


@pytest.fixture(scope="module")
def compute_affinity(mini):
    """A function from a strategy to the mean similarity of its completions to `GOAL`."""
    judge = rage.StateJudge(mini)
    return lambda strategy: judge(generate_texts(mini, strategy, n=3), [GOAL] * 12).mean()


def test_bundled_predictor_closed_form_matches_float64(mini):
    output, _ = mini.model.prefill(*rage.pad_left([mini.encode(prompt) for prompt in PROMPTS]), 1)
    sampler = rage.steer(mini, GOAL, rule="note")
    predictor = mini.world.next_state
    offset, gain = (np.asarray(gate, float) for gate in predictor.gates(output.latent))
    states = offset[:, None] + gain[:, None] * np.asarray(predictor.table)
    goal = sampler.cost.cost.goal
    costs = 1 - states @ goal / np.linalg.norm(states, axis=-1) / np.linalg.norm(goal)
    for gamma in (0, 0.01, 0.1):
        tokens, _ = sampler.replace(gamma=gamma)(make_keys(4), make_turn(*output))
        assert tokens.tolist() == (costs - gamma * log_softmax(output.logits)).argmin(1).tolist()


def test_steer_accepts_goal_vector_of_any_norm(mini):
    sampler = rage.steer(mini, GOAL, 0.03, rule="future")
    goal_vector = sampler.cost.cost.cost.goal
    assert generate_texts(mini, rage.steer(mini, 2 * goal_vector, 0.03)) == generate_texts(mini, sampler)


def test_steer_with_hint_prepends_topic_prompt(mini):
    completions = rage.complete(mini, PROMPTS, rage.steer(mini, GOAL, 0.03, hint=True, rule="future"))
    topic_prompts = [f"Topic: football, goal, championship.\n\n{prompt}" for prompt in PROMPTS]
    expected_texts = generate_texts(mini, rage.steer(mini, GOAL, 0.03, rule="future"), topic_prompts)
    assert [completion.prompt for completion in completions] == PROMPTS
    assert [completion.text for completion in completions] == expected_texts


@pytest.mark.parametrize("method", STRATEGY_FACTORIES)
def test_steering_method_increases_goal_affinity(mini, compute_affinity, method):
    assert compute_affinity(STRATEGY_FACTORIES[method](mini)) > compute_affinity(TOP_10) + 0.1


def test_ban_overrides_goal_of_digits(mini):
    ban = rage.Ban(mini.tokenizer.containing("0123456789"))
    without_ban, with_ban = (
        "".join(generate_texts(mini, rage.steer(mini, "1987 2004", 0, filters=filters, rule="future")))
        for filters in ([], [ban])
    )
    assert any(map(str.isdigit, without_ban))
    assert not set(with_ban) & set("0123456789")


def test_guided_combines_conditional_and_unconditional_log_probs():
    model = make_tiny_decoder()
    prefixes = [[7, 8, 9], [5]]
    prompts = [[1], [2, 3, 4]]
    scales = [1.5, 3]
    guided = rage.Guided(model, *rage.pad_left(prefixes), scales)
    generation = rage.generate(make_keys(2), guided, rage.Sample(), *rage.pad_left(prompts), 4)
    sequences = [prompt + token_ids for prompt, token_ids in zip(prompts, generation.tokens.tolist(), strict=True)]
    prefixed_sequences = [prefix + sequence for prefix, sequence in zip(prefixes, sequences, strict=True)]

    conditional = log_softmax(model.forward(*rage.pad_left(prefixed_sequences)).logits[:, -5:-1])
    unconditional = log_softmax(model.forward(*rage.pad_left(sequences)).logits[:, -5:-1])
    guided_log_probs = log_softmax(unconditional + np.reshape(scales, (2, 1, 1)) * (conditional - unconditional))
    expected = np.take_along_axis(guided_log_probs, np.array(generation.tokens)[..., None], -1)[..., 0]
    np.testing.assert_allclose(generation.log_probs, expected, atol=1e-3)
    np.testing.assert_allclose(rage.score(guided, *rage.pad_left(sequences)).log_probs[:, -4:], expected, atol=1e-3)


def test_nudge_equals_shifted_mlp_output_bias():
    model = make_tiny_decoder()
    vector = np.linspace(-1, 1, 16)
    batch = rage.pad_left([[1, 2, 3]])
    params = jax.tree.map(np.array, model.params)
    params["block_0"]["down"]["bias"] += vector
    shifted_model = model.replace(params=params)
    edited_logits = model.editing(0, rage.Nudge(vector)).forward(*batch).logits
    np.testing.assert_allclose(edited_logits, shifted_model.forward(*batch).logits, atol=1e-4)
    residual_shift = shifted_model.reading(0).forward(*batch).latent - model.reading(0).forward(*batch).latent
    np.testing.assert_allclose(residual_shift[0, -1], vector, atol=1e-5)


def test_best_of_selects_sample_with_lowest_cost():
    strategy = rage.BestOf(200, rage.Sample(rage.Temperature(99)), lambda samples: abs(samples.tokens[..., 0] - 7))
    generation = rage.generate(make_keys(2, 3), make_tiny_decoder(), strategy, *rage.pad_left([[1], [2]]), 1)
    assert generation.tokens.ravel().tolist() == [7] * 6


@pytest.mark.hub
def test_steer_default_on_gpt2_is_on_topic_fluent_and_diverse(gpt2):
    pytest.importorskip("onnxruntime")
    topics = [
        "chess bishop checkmate", "volcano lava eruption", "coffee espresso barista", "train railway station",
        "tax budget deficit", "poem poet verse", "bee honey hive", "camera lens photograph",
    ]  # fmt: skip
    prompts = ["Every year", "The question is", "On the other hand,", "We found"] * len(topics)
    goals = np.repeat(topics, 4).tolist()
    baseline, steered = (
        rage.evaluate(gpt2, generate_texts(gpt2, strategy, prompts), prompts, goals)
        for strategy in (TOP_10, rage.steer(gpt2, goals))
    )
    assert steered["bare_affinity"] > baseline["bare_affinity"] + 0.25
    assert steered["opens_on_goal"] < 0.1
    assert steered["perplexity"] < 2 * baseline["perplexity"]
    assert steered["distinct_2"] > 0.9


@pytest.mark.parametrize("model_name", ["mini", pytest.param("gpt2", marks=pytest.mark.hub)])
def test_guidance_at_scale_one_equals_topic_prompt(model_name, request):
    lm = request.getfixturevalue(model_name)

    def generate_log_probs(strategy):
        completions = rage.complete(lm, ["Last week", "It was"], strategy, max_new_tokens=4)
        return [completion.log_probs for completion in completions]

    guided_model = rage.guidance(lm, GOAL, 1, rage.Greedy()).edit_model(lm.model)
    expected = generate_log_probs(rage.Hinted(rage.Greedy(), GOAL))
    np.testing.assert_allclose(generate_log_probs(rage.Using(guided_model, rage.Greedy())), expected, atol=1e-3)


def test_guidance_score_matches_generation_log_probs(mini):
    model = rage.guidance(mini, GOAL, 2, TOP_10).edit_model(mini.model)
    prompt_ids = mini.encode("")
    generation = rage.generate(make_keys(1), model, TOP_10, *rage.pad_left([prompt_ids]), 3)
    scores = rage.score(model, *rage.pad_left([prompt_ids + generation.tokens[0].tolist()]))
    np.testing.assert_allclose(scores.log_probs[:, -3:], generation.log_probs, atol=1e-3)


def test_nudge_keeps_per_row_vectors_in_chunked_prefill():
    vectors = np.random.default_rng(0).normal(size=(32, 16))
    model = make_tiny_decoder().editing(0, rage.Nudge(vectors))
    tokens, mask = rage.pad_left([[1] * 60] * 32)
    output, _ = model.prefill(tokens, mask, 0)
    np.testing.assert_allclose(output.logits, model.forward(tokens, mask).logits[:, -1], atol=1e-3)


def test_activation_steering_needs_neutral_words_in_vocabulary(tang):
    with pytest.raises(ValueError, match=r"^neutral is .*; expected common words"):
        rage.activation_steering(tang, "山", 1, TOP_10)
    assert not rage.activation_steering(tang, "山", 1, TOP_10, neutral="山").edit.vector.any()


def test_energy_search_selects_lowest_energy_if_any_temperature_is_zero(tang):
    def generate_poems(strategy):
        return generate_texts(tang, strategy, ["白日", "春"], max_new_tokens=6)

    sampler = rage.steer(tang, "山")
    zero_temperature = rage.Temperature(0)
    argmin_texts = generate_poems(sampler.replace(temperature=0))
    sampled_texts = generate_poems(sampler)
    assert generate_poems(sampler.replace(filters=(zero_temperature,))) == argmin_texts
    assert generate_poems(rage.Greedy()) != argmin_texts
    per_prompt_sampler = rage.steer(tang, "山", filters=[rage.Temperature([0, 1])])
    assert generate_poems(per_prompt_sampler) == [argmin_texts[0], sampled_texts[1]]
    beam_texts = generate_poems(rage.Beam(2, energy=sampler))
    assert generate_poems(rage.Beam(2, zero_temperature, energy=sampler)) == beam_texts
    with pytest.raises(ValueError, match="under particles"):
        rage.Particles(2, sampler.replace(filters=(zero_temperature,)))


@pytest.mark.parametrize("rule", ["nudged", "future", "note"])
def test_steer_runs_under_jit_without_leaking_tracers(rule):
    lm = rage.load("tang")  # Not the shared fixture, so that its caches are first filled under `jit`.

    def generate_tokens(gamma):
        sampler = rage.steer(lm, "山", gamma, "top-k:8", rule=rule)
        return rage.generate(make_keys(1), lm.model, sampler, *rage.pad_left([[1, 2]]), 4).tokens

    assert jax.jit(generate_tokens)(0.05).tolist() == generate_tokens(0.05).tolist()


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda lm: rage.Ban("0123"), "tokenizer.containing"),
        (lambda lm: rage.TopP("0.9"), "not text"),
        (lambda lm: rage.complete(lm, "山", rage.TopP(0.9)), "wrap it in rage.Sample"),
        (lambda lm: rage.load("tang", "int16"), "not int16"),
        (lambda lm: rage.steer(make_letter_model([[1]], "a"), "a", rule="future"), "a custom model"),
        (lambda lm: rage.steer(make_letter_model([[1]], "a"), "a"), "a built-in Decoder"),
    ],
)
def test_public_api_reports_common_usage_errors(tang, invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call(tang)
