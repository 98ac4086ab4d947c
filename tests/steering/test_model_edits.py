import numpy as np
import pytest
from helpers import log_softmax

import rage


@pytest.mark.parametrize("guidance_is_outer", [True, False])
def test_guidance_composes_with_activation_steering(mini, guidance_is_outer):
    activation = rage.activation_steering(mini, "planet", 0.7, rage.Sample())
    guidance = rage.guidance(mini, "football", 2.0, rage.Sample())
    strategy = guidance.replace(strategy=activation) if guidance_is_outer else activation.replace(strategy=guidance)
    (completion,) = rage.complete(mini, "It was", strategy, max_new_tokens=5)

    edited_decoder = mini.decoder.editing(activation.layer, activation.edit)

    def compute_distributions(prompt):
        tokens = rage.pad_left([mini.encode(prompt) + completion.tokens], 32)
        return log_softmax(edited_decoder.forward(*tokens).logits[0, -6:-1])

    conditional, unconditional = map(compute_distributions, ["Topic: football.\n\nIt was", "It was"])
    expected = log_softmax(unconditional + 2 * (conditional - unconditional))[np.arange(5), completion.tokens]
    np.testing.assert_allclose(completion.sampler_log_probs, expected, atol=2e-3)
