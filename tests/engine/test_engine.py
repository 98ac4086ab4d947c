"""The engine's host loop, and the options of `complete` that rest on it."""

import dataclasses
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rich.console
from engine_helpers import generate_reference, make_prompts, make_tiny_lm, use_small_batches
from helpers import get_token_lists, log_softmax, make_letter_model, make_random_table

import rage
from rage.core.profile import PROFILES, use_profile
from rage.engine import engine, narrow_weights
from rage.engine.batch import Batch
from rage.io import progress

SAMPLER = rage.Sample(rage.Temperature(3), rage.RepetitionPenalty(1.2))


class SharedIndexModel(rage.Node):
    """A user's model whose cache has a position for each row, but which reads only the first."""

    vocab_size = 5
    context = 99
    end_tokens = ()

    def prefill(self, tokens, mask, steps):
        return self.extend(tokens[:, -1], {"position": jnp.zeros(len(tokens), int)})

    def extend(self, tokens, cache):
        logits = 99 * jax.nn.one_hot(jnp.full(len(tokens), cache["position"][0] % 5), 5)
        return rage.Step(logits, logits), {"position": cache["position"] + 1}


class TwoPassModel(rage.Node):
    """A wrapper that extends its decoder by two tokens a step, reads one cache twice, and caches a weight."""

    decoder: rage.Model
    bias: jax.Array
    vocab_size = 23
    context = 190
    end_tokens = ()

    def prefill(self, tokens, mask, steps):
        step, cache = self.decoder.prefill(tokens, mask, 2 * steps)
        return step, (cache, self.bias)

    def extend(self, tokens, cache):
        decoder_cache, bias = cache
        _, extended_cache = self.decoder.extend(tokens, decoder_cache)
        contrast, _ = self.decoder.extend((tokens + 1) % 23, decoder_cache)
        step, extended_cache = self.decoder.extend(tokens, extended_cache)
        return step._replace(logits=step.logits - 0.5 * contrast.logits + bias), (extended_cache, bias)


def test_waiting_prompt_enters_when_a_slot_frees(monkeypatch):
    step_counts = []
    run_steps = Batch.run_steps
    monkeypatch.setattr(Batch, "run_steps", lambda batch, count: step_counts.append(count) or run_steps(batch, count))
    limits = [41] + [4] * 30  # The short ones take 10 times 3 steps in three slots, and 1 that ran ahead.
    with use_small_batches(steps_per_sync=1):
        completions = rage.complete(make_tiny_lm(), make_prompts([3] * 31), SAMPLER, max_new_tokens=limits)
    assert [len(completion.tokens) for completion in completions] == limits
    assert sum(step_counts) == 41  # The last call finds no step to run.


def test_model_without_rewindable_cache_runs_in_lockstep():
    lm = dataclasses.replace(make_letter_model(np.eye(5), "abcde"), model=SharedIndexModel())
    limits = [7, 2, 3, 4, 7, 7]
    with use_small_batches():
        completions = rage.complete(lm, ["a"] * 6, rage.Greedy(), max_new_tokens=limits)
    assert [completion.text for completion in completions] == ["abcdeab"[:limit] for limit in limits]


def test_wrapper_may_reuse_and_outgrow_its_cache():
    lm = make_tiny_lm()
    bias = jnp.linspace(0, 1, 23)[None]
    lm = dataclasses.replace(lm, model=TwoPassModel(lm.model, bias))
    (completion,) = rage.complete(lm, "abc", SAMPLER, max_new_tokens=90)
    assert [completion.tokens] == get_token_lists(generate_reference(lm, ["abc"], SAMPLER, [0], 90))
    assert not bias.is_deleted()


def test_accelerator_profile_rarely_waits_for_the_device(monkeypatch):
    lm = make_tiny_lm()
    events = []
    run_steps, to_host = Batch.run_steps, engine.to_host
    monkeypatch.setattr(Batch, "run_steps", lambda *arguments: events.append("steps") or run_steps(*arguments))
    monkeypatch.setattr(engine, "to_host", lambda tree: events.append("sync") or to_host(tree))
    # A CPU ignores JAX's transfer guard, so count each conversion of a device array, wherever it happens.
    array_class = type(jnp.zeros(()))
    get_value = array_class._value.fget
    read_times = set()
    monkeypatch.setattr(array_class, "_value", property(lambda array: read_times.add(len(events)) or get_value(array)))
    with use_profile(PROFILES["tpu"]):
        (completion,) = rage.complete(lm, "abc", rage.Sample(rage.TopP(0.9)), max_new_tokens=256)
    assert len(completion.tokens) == 256
    assert events == ["steps", "sync"] * events.count("sync")  # The next steps are dispatched before each wait.
    assert 0 < len(read_times) <= 32
    assert all(events[time - 1] == "sync" for time in read_times - {0})


@pytest.mark.compute_bound
def test_many_requests_take_few_compilations_and_bounded_memory(compiled_names):
    lm = make_letter_model(make_random_table(0, 3), "abc", end_tokens=(2,))
    rng = np.random.default_rng(0)
    prompts = [rng.integers(0, 2, length).tolist() for length in rng.integers(1, 17, 10_000)]
    request = engine.GenerationRequest.create(lm, prompts, None, rng.integers(1, 5, 10_000))
    indices, array_counts = [], []
    for sync_index, outputs in enumerate(engine.run_request(request)):
        indices += [output.completion_index for output in outputs]
        if sync_index % 100 == 0:
            array_counts.append(len(jax.live_arrays()))
    assert sorted(indices) == list(range(10_000))
    assert len(compiled_names) < 60
    assert max(array_counts) < array_counts[0] + 50


def test_keyboard_interrupt_keeps_finished_completions(monkeypatch):
    lm = make_letter_model(np.eye(2), "ab")
    run_steps = Batch.run_steps

    def interrupt_fifth_step(batch, count):
        if batch.generated_lengths.max() >= 5:
            raise KeyboardInterrupt
        run_steps(batch, count)

    monkeypatch.setattr(Batch, "run_steps", interrupt_fifth_step)
    with use_small_batches(steps_per_sync=1), pytest.raises(KeyboardInterrupt, match="2 of 3") as interrupt:
        rage.complete(lm, ["a", "b", "a"], max_new_tokens=[9, 2, 3])
    assert [completion and completion.text for completion in interrupt.value.completions] == [None, "bb", "aaa"]


@pytest.mark.parametrize(("is_terminal", "threshold"), [(True, 0), (True, 999), (False, 0)])
def test_progress_bar_appears_only_for_slow_calls_in_a_terminal(is_terminal, threshold, monkeypatch):
    output = io.StringIO()
    monkeypatch.setattr(progress, "_console", rich.console.Console(file=output, force_terminal=is_terminal))
    monkeypatch.setattr(progress, "SLOW_CALL_SECONDS", threshold)
    monkeypatch.setenv("TERM", "xterm")
    rage.complete(make_letter_model(np.eye(2), "ab"), ["a", "b", "a"], max_new_tokens=3)
    assert bool(output.getvalue()) == (is_terminal and not threshold)


def test_token_id_prompts_match_text_prompts():
    lm = make_tiny_lm()
    expected = rage.complete(lm, ["abc", "d", "abc", "e"], SAMPLER, max_new_tokens=5)
    assert rage.complete(lm, [[0, 1, 2], np.array([3]), "abc", (4,)], SAMPLER, max_new_tokens=5) == expected
    assert rage.complete(lm, [0, 1, 2], SAMPLER, max_new_tokens=5)[0].tokens == expected[0].tokens


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[23]], {}, "a token id must be an integer from 0 to 22"),
        ([[1] * 400], {}, "too long for the context"),
        ([[1]], {"chat": True}, "token ids takes neither"),
        (["a", "b"], {"max_new_tokens": [1, 2, 3]}, r"max_new_tokens has shape \(3,\)"),
        ("a", {"top_log_probs": 24}, "top_log_probs must be an integer from 0 to 23"),
    ],
)
def test_complete_rejects_invalid_token_options(prompts, options, message):
    with pytest.raises(ValueError, match=message):
        rage.complete(make_tiny_lm(), prompts, **options)


@pytest.mark.parametrize("strategy", [rage.Sample(rage.Temperature(3)), rage.Beam(2)])
def test_top_log_probs_match_transition_table(strategy):
    table = make_random_table(0, 4)
    lm = make_letter_model(table, "abcd")
    (completion,) = rage.complete(lm, "ab", strategy, max_new_tokens=5, top_log_probs=2)
    for previous_token, actual in zip([1, *completion.tokens[:-1]], completion.top_log_probs, strict=True):
        log_probs = log_softmax(np.log(table[previous_token]))
        expected_ids = np.argsort(-log_probs)[:2].tolist()
        assert list(actual) == expected_ids
        np.testing.assert_allclose(list(actual.values()), log_probs[expected_ids], atol=1e-5)
    assert rage.complete(lm, "ab", strategy, max_new_tokens=5)[0].top_log_probs is None


def test_narrow_weights_copies_only_exact_matrices(monkeypatch):
    monkeypatch.setattr(narrow_weights, "MIN_WEIGHT_SIZE", 0)
    model = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16).astype(jnp.float32), make_tiny_lm().model)
    layer = model.params["block_0"]["down"]
    layer["weight"] = layer["weight"].at[-1, -1].set(1.0001)
    narrow_model = narrow_weights.narrow_weights(model)
    assert narrow_model.params["block_0"]["down"]["weight"] is layer["weight"]
    assert narrow_model.params["block_0"]["up"]["weight"].dtype == narrow_model.head.dtype == jnp.bfloat16
    batch = rage.pad_left([[1, 2, 3]], 3)
    np.testing.assert_allclose(narrow_model.forward(*batch).logits, model.forward(*batch).logits, atol=1e-4)
