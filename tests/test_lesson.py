"""Reproduces the numbers in the lesson on decoding. Its beam search example is in search/test_beam.py."""

import numpy as np
import pytest
from helpers import log_softmax, make_keys, make_table_model

import rage

pytestmark = pytest.mark.usefixtures("fixed_batch_size")


@pytest.mark.parametrize(("tail_mass", "median_step", "percentile_90_step"), [(0.04, 17, 57), (0.01, 69, 230)])
@pytest.mark.compute_bound
def test_sampling_first_tail_token_follows_geometric_distribution(tail_mass, median_step, percentile_90_step):
    model = make_table_model([[1 - tail_mass, tail_mass]] * 2, end_tokens=(1,))
    head_log_probs = rage.generate(make_keys(1), model, rage.Greedy(), [[0]], [[True]], 240).log_probs[0]
    cumulative_tail_probs = 1 - np.exp(np.cumsum(np.asarray(head_log_probs, float)))
    expected_steps = [median_step, percentile_90_step]
    assert [1 + np.argmax(cumulative_tail_probs > quantile) for quantile in (0.5, 0.9)] == expected_steps
    samples = rage.generate(make_keys(1, 3000), model, rage.Sample(), [[0]], [[True]], percentile_90_step + 1)
    first_tail_steps = np.asarray(samples.lengths)
    assert [(first_tail_steps <= step).mean() for step in expected_steps] == pytest.approx([0.5, 0.9], abs=0.03)


def test_top_p_stays_in_nucleus_unlike_high_temperature(tang):
    def count_tokens_outside_nucleus(sampler):
        """Return the number of sampled tokens whose more probable alternatives have a total mass above 0.9."""
        completions = rage.complete(tang, "", sampler, max_new_tokens=31, n=16, end_tokens=())
        token_ids = np.array([[0, *completion.tokens] for completion in completions])
        probs = np.exp(log_softmax(tang.model.forward(token_ids, token_ids >= 0).logits[:, :-1]))
        sampled_probs = np.take_along_axis(probs, token_ids[:, 1:, None], -1)
        return ((probs * (probs > sampled_probs)).sum(-1) > 0.9 + 1e-4).sum()

    assert count_tokens_outside_nucleus(rage.Sample(rage.TopP(0.9))) == 0
    assert count_tokens_outside_nucleus(rage.Sample(rage.Temperature(1.5))) > 50
