import tracemalloc

import numpy as np
import pytest
from helpers import make_letter_model, make_random_table, make_table_model, make_tiny_decoder, safe_log

import rage
from rage.evaluation.metrics import compute_bootstrap_means, compute_interval, opens_on_goal, remove_goal_words
from rage.evaluation.summary import accumulate_metrics


def test_perplexity_weights_tokens_equally():
    assert rage.perplexity([np.log([0.5] * 3), np.log([1 / 8])]) == pytest.approx(2.828, abs=1e-3)


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("start_ids", [[], [0]])
def test_sliding_log_probs_scores_each_token_once(stride, start_ids):
    probs = make_random_table(0, 5)
    token_ids = [*start_ids, 3, 1, 4, 1, 2, 2, 4, 3, 1, 1]
    log_probs, single_token_log_probs = rage.sliding_log_probs(
        make_table_model(probs), [token_ids, [1]], 4, stride, start_token=0
    )
    np.testing.assert_allclose(log_probs, np.log(probs[token_ids[:-1], token_ids[1:]]), atol=1e-5)
    assert len(log_probs) == 9 + len(start_ids)
    assert len(single_token_log_probs) == 0


def test_sliding_log_probs_prepends_start_token_to_later_windows():
    model = make_tiny_decoder()
    (log_probs,) = rage.sliding_log_probs(model, [[0, 1, 2, 3, 4, 5]], 4, 2, start_token=0)
    expected = rage.score(model, [[0, 3, 4, 5]], [[True] * 4]).log_probs[0, -2:]
    np.testing.assert_allclose(log_probs[-2:], expected, atol=1e-4)


def test_text_log_probs_conditions_on_prompt_without_scoring_it():
    probs = make_random_table(0, 3)
    lm = make_letter_model(probs, "$ab", end_tokens=(0,))
    log_probs = rage.text_log_probs(lm, ["ab", "ab", ""], ["bb", "", "a"])
    np.testing.assert_allclose(np.concatenate(log_probs), np.log(probs[[2, 1, 0, 1], [1, 2, 1, 2]]), atol=1e-5)


def test_distinct_n_ignores_case_and_splits_han_characters():
    assert rage.distinct_n("A b a b a", 2) == 0.5
    assert rage.distinct_n("山水山水", 1) == 0.5


def test_loops_detects_only_long_adjacent_repeats():
    assert all(map(rage.loops, ["So it goes on. It goes on and on. It goes on and on. ", "ha " * 6, "\n" * 14]))
    assert not any(map(rage.loops, ["", "no, no, no", "It goes on and on, he said, and it goes on and on."]))


def test_nucleus_size_counts_kept_tokens():
    assert rage.nucleus_size(safe_log([[0.5, 0.3, 0.15, 0.05], [0.25] * 4]), 0.7).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("text", "goal", "expected"),
    [
        ("Goals, a field goal and no ungoaled AI aim", "goal, field ai", ", a   and no ungoaled  aim"),
        ("They saw the seas", "the sea", "They saw the "),
        ("青山水长", "山 月", "青水长"),
    ],
)
def test_remove_goal_words_matches_prefixes_of_content_words(text, goal, expected):
    assert remove_goal_words(text, goal) == expected


def test_opens_on_goal_skips_leading_punctuation():
    texts = ' "Goals', "\n\ngoal", " a goal", ""
    assert [opens_on_goal(text, "goal") for text in texts] == [True, True, False, False]


def test_bootstrap_means_resamples_goals_as_clusters():
    goal_values = np.random.default_rng(0).normal(size=(40, 1))
    mean, low, high = compute_interval(compute_bootstrap_means(np.tile(goal_values, (1, 25))))
    assert mean == pytest.approx(goal_values.mean())
    assert high - low == pytest.approx(2 * 1.96 * goal_values.std() / np.sqrt(40), rel=0.1)


def test_bootstrap_means_bounds_memory_for_large_table():
    values = np.random.default_rng(0).normal(size=(1, 10_000))
    tracemalloc.start()
    _, low, high = compute_interval(compute_bootstrap_means(values))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert high - low == pytest.approx(2 * 1.96 / 100, rel=0.1)
    assert peak_bytes < 100e6  # The weights of all resamples together would take 320 MB.


def test_compute_paired_differences_cancels_prompt_variance():
    prompt_effects, gains = np.random.default_rng(0).normal([[0], [0.5]], [[10], [0.3]], (2, 400))

    def create_records(method, affinities):
        fields = {"method": method, "surprisal": 1, "scored_tokens": 1, "distinct_2": 1, "loops": 0}
        return [fields | {"prompt": index, "affinity": affinity} for index, affinity in enumerate(affinities)]

    # The second method's records are reversed, so pairing by position would fail.
    records = create_records("a", prompt_effects) + create_records("b", prompt_effects + gains)[::-1]
    accumulators = accumulate_metrics(records, ["method"])
    differences = accumulators["b",].compute_paired_differences(accumulators["a",])
    margin = 1.96 * gains.std() / np.sqrt(400)
    deviations = [differences[key] - gains.mean() for key in ("affinity_low", "affinity", "affinity_high")]
    assert deviations == pytest.approx([-margin, 0, margin], abs=0.005)


def test_evaluate_resamples_texts_of_single_prompt(tang):
    texts = ["依山尽", "黄河入海流", "千里目"]
    summary = rage.evaluate(tang, texts, "白日", "山")
    assert summary == rage.evaluate(tang, texts, ["白日"] * 3, ["山"] * 3)
    assert summary["perplexity_low"] < summary["perplexity"] < summary["perplexity_high"]


def test_evaluate_omits_interval_for_single_text(tang):
    assert "perplexity_low" not in rage.evaluate(tang, "依山尽")


def test_evaluate_rejects_mismatched_goal_count(tang):
    with pytest.raises(ValueError, match="2 goals for 3 texts"):
        rage.evaluate(tang, ["依山尽", "黄河入海流", "千里目"], goals=["山", "水"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [("The fish and the Fishing boats, 12 12", 1 / 3), ("it was the", 0), ("", 0), ("山水山山", 0.5), ("cão cão", 0.5)],
)
def test_repeated_stems_counts_inflections_of_content_words(text, expected):
    assert rage.repeated_stems(text) == pytest.approx(expected)
