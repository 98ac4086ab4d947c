"""Arguments of `steer`, `cost_head` and `activation_steering`."""

import numpy as np
import pytest
from helpers import make_keys, make_tiny_decoder

import rage


def test_steer_in_reply_edits_only_the_last_prompt_position(tang):
    steered = rage.steer(tang, "山", positions="reply")
    batch = rage.pad_left([tang.encode("白日依")])

    def nudge_last_position(decoder):
        """Return the logits of an edited decode step on the last prompt token, after an unedited prefill."""
        _, cache = decoder.prefill(*(array[:, :-1] for array in batch), 1)
        return decoder.editing(steered.layer, steered.edit).extend(batch[0][:, -1], cache)[0].logits[0]

    generation = rage.generate(make_keys(1), tang.model, steered, *batch, 1)
    token = generation.tokens[0, 0]
    logits = np.stack([nudge_last_position(tang.decoder), tang.model.prefill(*batch, 1)[0].logits[0]])
    expected, unedited = logits[:, token] - np.logaddexp.reduce(logits, 1)
    assert abs(expected - unedited) > 0.01
    np.testing.assert_allclose(generation.log_probs[0, 0], expected, atol=1e-3)
    with pytest.raises(ValueError, match="positions is 'prompt'"):
        rage.steer(tang, "山", positions="prompt")


def test_energy_search_edits_every_listed_layer():
    decoder = make_tiny_decoder()
    nudge = rage.Nudge(np.linspace(-3, 3, 16))
    batch = rage.pad_left([[1, 2]])
    search = rage.EnergySearch(rage.TokenCosts(np.zeros(23)), 1, temperature=0, edit=nudge, layer=[0, 1])
    expected = rage.generate(make_keys(1), decoder.editing(0, nudge).editing(1, nudge), rage.Greedy(), *batch, 2)
    np.testing.assert_allclose(
        rage.generate(make_keys(1), decoder, search, *batch, 2).log_probs, expected.log_probs, 1e-3
    )


@pytest.mark.parametrize("rule", ["future", "note", "note-drawn"])
def test_steer_rejects_cost_head_of_another_decoder(tang, rule):
    head = rage.CostHead(np.ones(tang.world.future.table.shape[1]), np.zeros(()))
    rage.steer(tang, head, rule=rule)
    with pytest.raises(ValueError, match="fingerprint 0123"):
        rage.steer(tang, head.replace(decoder="0123"), rule=rule)


@pytest.mark.parametrize("examples", [[[{"role": "user", "content": "山"}]], ["山", None], [b"a"], "山", 3])
def test_cost_head_rejects_examples_that_are_not_strings(tang, examples):
    with pytest.raises(ValueError, match=r"^unwanted.* is .*; expected a"):
        rage.cost_head(tang, ["水"], examples)


def test_activation_steering_takes_one_strength_per_prompt(tang):
    def compute_logits(strength):
        model = rage.activation_steering(tang, "山", strength, rage.Greedy(), neutral="人").edit_model(tang.model)
        return model.forward(*rage.pad_left([tang.encode("白日")] * 2)).logits[:, -1]

    expected = [tang.model.forward(*rage.pad_left([tang.encode("白日")] * 2)).logits[0, -1], compute_logits(2)[1]]
    assert not np.allclose(*expected, atol=0.1)
    np.testing.assert_allclose(compute_logits([0, 2]), expected, atol=1e-3)
