"""The default steering rule: its components, its goal formats and cost heads."""

import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_history, make_keys, make_tiny_decoder, make_turn

import rage
from rage.cli import main
from rage.steering.phrase_target import get_phrase_target, split_terms
from rage.steering.stem_penalty import StemPenalty, index_stems
from rage.steering.targets import SparseTokenCosts, SteeringTarget
from rage.steering.word_completion import WordCompletionFilter

pytestmark = pytest.mark.usefixtures("fixed_batch_size")
PROMPTS = ["Last week", "It was", "In the end,", "The first"]
SPACE_GOAL = "planet orbit"
WAR_GOAL = "army battle"
SPACE_PATTERN = r"planet|orbit|star|Sun|Earth|Moon|solar|Jupiter|Mars"
WAR_PATTERN = r"army|Army|troop|battle|soldier|milit|forces|war"


def generate_texts(lm, strategy, prompts=PROMPTS, **options):
    return [completion.text for completion in rage.complete(lm, prompts, strategy, **options)]


def count_matches(pattern, texts):
    return len(re.findall(pattern, " ".join(texts)))


def test_echo_penalty_scales_with_repeated_length_in_generated_text():
    history = make_history([[1, 2, 5, 1, 2, 3, 4, 2, 6, 1, 2]], num_generated=8)
    assert rage.EchoPenalty(0.5)(jnp.zeros((1, 7)), history).tolist() == [[0, 0, 0, -1, 0, 0, -0.5]]


def test_stem_penalty_covers_inflections_of_generated_content_words(mini):
    prompt, generated, inflected, other = (
        mini.tokenizer.encode(text, bare=True)
        for text in (" river", " painted the games", " painting paintings game", " river the pain gamma")
    )
    history = make_history([prompt + generated], num_generated=len(generated))
    penalty = StemPenalty(index_stems(mini.tokenizer, mini.model.vocab_size), 2.0)
    logits = np.asarray(penalty(jnp.zeros((1, mini.model.vocab_size)), history))[0]
    assert logits[inflected].tolist() == [-2] * 3
    assert not logits[other].any()


def test_lookahead_rule_steers_in_sweep(mini):
    def count_goal_words(records):
        return [count_matches(SPACE_PATTERN, [record["text"]]) for record in records]

    options = {"gammas": [0.01], "searches": ["all"], "rule": "lookahead", "metrics": {"matches": count_goal_words}}
    unsteered, steered = rage.sweep(mini, SPACE_GOAL, prompts=PROMPTS, **options).summary
    assert steered["matches"] > unsteered["matches"] + 1


def test_tactful_gates_and_warms_up_cost():
    cost = rage.Tactful(rage.TokenCosts([-1, -2, -4]), gate=0.1, ramp=4)
    logits = np.log([0.8, 0.15, 0.05])
    turns = [make_turn(logits, None, make_history([[0] * 9], num_generated)) for num_generated in (0, 1, 8)]
    costs = [cost(turn, np.arange(3)[None])[0] for turn in turns]
    np.testing.assert_allclose(costs, [[0, 0, 0], [-0.25, -0.5, 0], [-1, -2, 0]], atol=1e-5)


def test_word_completion_forces_word_once_and_respects_masked_tokens():
    target = SteeringTarget.create(np.zeros(1), {}, {}, [[1, 2, 3]])
    word_filter = WordCompletionFilter(target.word_token_ids, [0])

    def get_forced_ids(token_ids, num_generated, logits=(0.0,) * 5):
        filtered_logits = word_filter(jnp.array([logits]), make_history([token_ids], num_generated))
        return np.flatnonzero(filtered_logits[0] > 9).tolist()

    assert get_forced_ids([4, 1], 1) == [2]
    assert get_forced_ids([1, 2], 2) == [3]
    assert get_forced_ids([1, 2, 3, 1], 4) == []  # The word has already been generated.
    assert get_forced_ids([4, 1], 0) == []  # Its first token is in the prompt.
    assert get_forced_ids([4, 1], 1, (0, 0, -np.inf, 0, 0)) == []


def test_phrase_target_omits_word_that_starts_with_function_word(mini):
    assert mini.tokenizer.encode(" onion", bare=True)[:1] == mini.tokenizer.encode(" on", bare=True)
    forced_ids = get_phrase_target(mini, "onion volcano").word_token_ids
    assert mini.tokenizer.decode(forced_ids[forced_ids >= 0].tolist()) == " volcano"


def test_sparse_token_costs_select_stage_per_row():
    cost = SparseTokenCosts([1, 2], [5, 7], starts=[0, 3])
    history = make_history([[0] * 5] * 2, 3).replace(count=jnp.array([2, 3]))
    costs = cost(make_turn(np.zeros((2, 3)), None, history), np.array([[0, 1, 2]] * 2))
    assert costs.tolist() == [[0, 5, 0], [0, 0, 7]]


def test_nudge_applies_from_stage_start():
    decoder = make_tiny_decoder()
    stage_vectors = np.append(np.zeros(16), np.linspace(-9, 9, 16))
    edited_decoder = decoder.editing(0, rage.Nudge(stage_vectors, starts=[0, 3]))
    baseline, steered = (
        rage.generate(make_keys(1), model, rage.Greedy(), *rage.pad_left([[1, 2]]), 5).log_probs[0]
        for model in (decoder, edited_decoder)
    )
    assert np.isclose(baseline, steered, atol=1e-5).tolist() == [True, True, True, False, False]


def test_steer_applies_each_prompts_goal_independently(mini):
    goals = [SPACE_GOAL, {WAR_GOAL: 1}, {0: SPACE_GOAL, 24: WAR_GOAL}, {SPACE_GOAL: 1, WAR_GOAL: 1}]
    batched = rage.complete(mini, ["It was"] * 4, rage.steer(mini, goals), max_new_tokens=48, seed=[1] * 4)
    for index in (0, 2):
        unbatched = generate_texts(mini, rage.steer(mini, goals[index]), "It was", max_new_tokens=48, seed=1)
        assert [batched[index].text] == unbatched
    assert batched[0].tokens[:24] == batched[2].tokens[:24]


def test_steer_switches_topic_at_stage_start(mini):
    strategy = rage.steer(mini, {0: SPACE_GOAL, 24: WAR_GOAL})
    completions = rage.complete(mini, PROMPTS, strategy, max_new_tokens=48, end_tokens=())
    first_stage = ["".join(completion.pieces[:24]) for completion in completions]
    second_stage = ["".join(completion.pieces[30:]) for completion in completions]
    assert count_matches(SPACE_PATTERN, first_stage) > 3 * count_matches(WAR_PATTERN, first_stage)
    assert count_matches(WAR_PATTERN, second_stage) > count_matches(SPACE_PATTERN, second_stage)


def test_steer_favors_goal_with_larger_weight(mini):
    space_texts = generate_texts(mini, rage.steer(mini, {SPACE_GOAL: 2, WAR_GOAL: 0.5}), n=2)
    war_texts = generate_texts(mini, rage.steer(mini, {SPACE_GOAL: 0.5, WAR_GOAL: 2}), n=2)
    assert count_matches(SPACE_PATTERN, space_texts) > count_matches(SPACE_PATTERN, war_texts)
    assert count_matches(WAR_PATTERN, war_texts) > count_matches(WAR_PATTERN, space_texts)


def test_steer_away_suppresses_topic_of_prompt(mini):
    baseline = generate_texts(mini, rage.Sample(rage.TopK(10)), "The planet orbits the", n=16)
    steered = generate_texts(mini, rage.steer(mini, away=SPACE_GOAL), "The planet orbits the", n=16)
    assert count_matches(SPACE_PATTERN, steered) < count_matches(SPACE_PATTERN, baseline) / 2


def test_steer_without_world_model_matches_in_generate_and_complete(mini):
    params = jax.tree.map(lambda weight: weight * 1.01, mini.decoder.params)
    lm = dataclasses.replace(mini, model=mini.decoder.replace(params=params), world_directory=None)
    assert not lm.has_world_model
    strategy = rage.steer(lm, SPACE_GOAL, temperature=0)
    (completion,) = rage.complete(lm, "It was", strategy, max_new_tokens=12)
    generation = rage.generate(make_keys(1), lm.model, strategy, *rage.pad_left([lm.encode("It was")]), 12)
    assert generation.tokens[0].tolist() == completion.tokens
    assert count_matches(SPACE_PATTERN, [completion.text]) > 0


def test_cost_head_from_reward_steers_and_round_trips(mini, tang, tmp_path):
    def compute_rewards(texts):
        return [count_matches(WAR_PATTERN, [text]) for text in texts]

    head = rage.cost_head(mini, reward=compute_rewards, prompts="The", samples=256)
    path = tmp_path / "war.safetensors"
    head.save(path)
    steered = generate_texts(mini, rage.steer(mini, head))
    assert generate_texts(mini, rage.steer(mini, rage.CostHead.load(path))) == steered
    baseline = generate_texts(mini, rage.Sample(rage.TopK(10)))
    assert count_matches(WAR_PATTERN, steered) > 2 + count_matches(WAR_PATTERN, baseline)
    with pytest.raises(ValueError, match="not fitted"):
        rage.steer(tang, head)
    with pytest.raises(ValueError, match="not a cost head"):
        rage.CostHead.load(__file__)


def test_cli_generate_steers_by_example_files(tmp_path, capsys):
    (tmp_path / "like.txt").write_text("The planet orbits a star.\r\n\r\nThe Moon and the Sun\r\n", "utf-8-sig")
    (tmp_path / "unlike.txt").write_text("The army won the battle.\nThe king and the church\n")
    like_option = f"--like={tmp_path / 'like.txt'}"
    unlike_option = f"--unlike={tmp_path / 'unlike.txt'}"
    main(["generate", *PROMPTS, "--model", "mini", like_option, unlike_option, "--away", "king", "--json"])
    texts = [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()]
    assert count_matches(SPACE_PATTERN, texts) > 3 + count_matches(WAR_PATTERN, texts)
    with pytest.raises(SystemExit, match="must be used together"):
        main(["generate", "It", "--model", "mini", like_option])


def test_fit_trains_world_model_without_corpus(tang, tmp_path):
    metrics = rage.fit(None, tang, tmp_path, tokens=8000, steps=60)
    assert metrics["next_state_cosine"] > 0.3
    assert rage.load(tmp_path).world.future.table.shape == tang.world.future.table.shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a goal"),
        ({"goal": " "}, "goal is empty"),
        ({"goal": {"a": "b"}}, "weight"),
        ({"goal": {-1: "a"}}, "start"),
        ({"goal": ["a", "b"], "away": ["c"]}, "one for each prompt"),
        ({"goal": "a", "away": "b", "rule": "future"}, "neither `away`"),
    ],
)
def test_steer_rejects_invalid_goal(mini, options, message):
    with pytest.raises(ValueError, match=message):
        rage.steer(mini, **options)


def test_split_terms_joins_names_and_strips_punctuation():
    terms = split_terms("The Moon's dust, C++ and the U.S. in New Orleans, Paris. It's क्रिकेट")
    assert terms == ["The", "Moon", "dust", "C++", "and", "the", "U.S.", "in", "New Orleans", "Paris", "It", "क्रिकेट"]


def test_steer_at_gamma_zero_breaks_cost_ties_by_probability(mini):
    (zero_gamma,) = rage.complete(mini, "It was", rage.steer(mini, "planet", 0, temperature=0))
    (small_gamma,) = rage.complete(mini, "It was", rage.steer(mini, "planet", 1e-5, temperature=0))
    assert zero_gamma.ranks[0] < 100
    assert max(zero_gamma.ranks) < 500
    assert zero_gamma.tokens[:3] == small_gamma.tokens[:3]


def test_steer_is_invariant_to_scale_of_weights(mini):
    unscaled = rage.steer(mini, {"sea": 2, "war": -1})
    scaled = rage.steer(mini, {"sea": 20, "war": -10})
    np.testing.assert_allclose(scaled.edit.vector, unscaled.edit.vector, atol=1e-6)
