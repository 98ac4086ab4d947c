"""`complete`: stop conditions, seeds, per-row hyperparameters, errors and rendering."""

import json

import numpy as np
import pytest
import rich.console
from engine_helpers import use_small_batches
from helpers import make_letter_model, make_random_table

import rage
from rage.cli import main

VOCABULARY = ["s", "xE", "N", "Dy", "$", "t", "u"]


def make_deterministic_lm(successors):
    """Return a model over `VOCABULARY` in which token `i` is always followed by `successors[i]`. "$" is the EOS."""
    return make_letter_model(np.eye(7)[successors], VOCABULARY, end_tokens=(4,))


def get_texts(completions):
    return [completion.text for completion in completions]


@pytest.mark.parametrize("strategy", [rage.Greedy(), rage.Beam(2)])
def test_complete_matches_stop_string_across_tokens_and_keeps_partial_match(strategy):
    (stopped,) = rage.complete(make_deterministic_lm([1, 2, 3, 0, 4, 5, 6]), "s", strategy, stop="END")
    (ended,) = rage.complete(make_deterministic_lm([1, 2, 4, 0, 4, 5, 6]), "s", strategy, stop=["END", "s"])
    assert (stopped.text, stopped.finish_reason, stopped.tokens) == ("x", "stop", [1, 2, 3])
    assert (ended.text, ended.finish_reason, ended.tokens) == ("xEN", "eos", [1, 2, 4])


def test_complete_raises_when_no_token_is_allowed():
    with pytest.raises(ValueError, match="cannot continue 't'"):
        rage.complete(make_deterministic_lm([0, 1, 2, 3, 4, 4, 6]), ["u", "t"], rage.Greedy(rage.MinNewTokens(1)))


def test_complete_keeps_finished_completions_when_later_row_fails():
    lm, strategy = make_deterministic_lm([1, 2, 3, 4, 4, 4, 6]), rage.Greedy(rage.MinNewTokens(9))
    with use_small_batches(steps_per_sync=1), pytest.raises(ValueError, match="1 of 2 completions") as error:
        rage.complete(lm, [[0], [0]], strategy, max_new_tokens=[1, 9])
    assert [completion and completion.tokens for completion in error.value.completions] == [[1], None]


def test_complete_applies_per_prompt_settings_and_seeds_across_batches():
    lm = make_letter_model(make_random_table(0, 3), "abc")
    prompts = ["a", "bc", "cab"] * 50
    temperatures = np.tile([0, 2.0], 75)
    batched = rage.complete(lm, prompts, rage.Sample(rage.Temperature(temperatures)), seed=range(150), n=2)
    for index in (0, 77, 149):
        single = rage.complete(lm, prompts[index], rage.Sample(rage.Temperature(temperatures[index])), seed=index, n=2)
        assert get_texts(batched[2 * index : 2 * index + 2]) == get_texts(single)
        assert (single[0].text == single[1].text) == (temperatures[index] == 0)
    with pytest.raises(ValueError, match="2 entries for 150 prompts"):
        rage.complete(lm, prompts, rage.Sample(rage.Temperature([1, 2])))


def test_complete_preserves_settings_and_keys_when_samples_span_batches():
    lm = make_letter_model(make_random_table(0, 3), "abc")
    sampler = rage.Sample(rage.Temperature([0, 2]))
    texts = get_texts(rage.complete(lm, ["a", "b"], sampler, seed=[0, 1], n=100))
    assert texts[:2] + texts[100:102] == get_texts(rage.complete(lm, ["a", "b"], sampler, seed=[0, 1], n=2))
    assert len(set(texts[:100])) == 1
    assert len(set(texts[100:])) == 100


def test_complete_reports_full_context_and_accepts_empty_prompt(tang):
    truncated, unprompted = rage.complete(tang, ["山" * 90, ""], rage.Greedy(rage.MinNewTokens(99)), max_new_tokens=10)
    assert (truncated.finish_reason, len(truncated.tokens)) == ("context_full", 5)
    assert (unprompted.finish_reason, len(unprompted.text)) == ("length", 10)


def test_complete_explain_reports_cost_and_fluency_of_each_candidate():
    probs = make_random_table(1, 3)
    costs = np.array([0.5, 0.1, 0.9])
    sampler = rage.EnergySearch(rage.TokenCosts(costs), 0.2, temperature=0)
    (completion,) = rage.complete(make_letter_model(probs, "abc"), "c", sampler, max_new_tokens=4, explain=True)
    previous_tokens = [2, *completion.tokens[:-1]]
    for previous, token, candidates in zip(previous_tokens, completion.tokens, completion.candidates, strict=True):
        assert candidates[0].token == token
        for candidate in candidates:
            assert candidate.cost == pytest.approx(costs[candidate.token], abs=1e-5)
            assert candidate.fluency == pytest.approx(-0.2 * np.log(probs[previous, candidate.token]), abs=1e-5)
    assert len(json.loads(json.dumps(completion.to_dict()))["candidates"]) == 4


def test_completion_rendering_escapes_markup_and_control_characters(mini):
    prompt = '<script>"x"</script> =1+1 $x$ [red]a[/red] \x1b[2J'
    (completion,) = rage.complete(mini, prompt, max_new_tokens=2)
    console = rich.console.Console(width=200)
    with console.capture() as capture:
        console.print(completion)
    assert prompt.replace("\x1b", "\\x1b") in capture.get()
    assert "<script>" not in completion._repr_html_()
    assert "&lt;script&gt;" in completion._repr_html_()


def test_chat_template_runs_in_sandbox(tang):
    def render_template(template):
        config = {"chat_template": template, "eos_token": {"content": "!"}}
        return rage.Tokenizer(tang.tokenizer.backend, config).chat("hi")

    assert render_template("{{ messages[0].content }}{{ eos_token }}") == "hi!"
    with pytest.raises(ValueError, match="unsafe"):
        render_template("{{ messages.__class__.__mro__ }}")


@pytest.mark.parametrize("prompt", [None, 3.5, [], [{"role": "user"}], [1, "a"]])
def test_complete_rejects_invalid_prompt(prompt):
    with pytest.raises(ValueError, match="a prompt is a string"):
        rage.complete(make_deterministic_lm([0] * 7), [prompt])


def test_beam_rejects_per_completion_setting():
    lm = make_letter_model(make_random_table(0, 3), "abc")
    beam = rage.Beam(4, rage.RepetitionPenalty([1, 5]))
    with pytest.raises(ValueError, match="may differ by prompt only"):
        rage.complete(lm, "a", beam, n=2)
    with pytest.raises(ValueError, match="may differ by prompt only"):
        rage.beam_search(lm.model, beam, [[0]], [[True]], 2)


def test_generate_command_parses_escapes_and_reports_line_of_invalid_prompt(tmp_path, capsys, monkeypatch):
    lm = make_letter_model(0.9 * np.eye(5)[[1, 2, 3, 4, 0]] + 0.1 * np.eye(5), "a\\n\n\t")
    monkeypatch.setattr(rage, "load", lambda *_: lm)

    def run_generate(*arguments):
        """Run the `generate` command with greedy decoding, and return the generated text."""
        main(["generate", "--json", "--temperature", "0", "--max-new-tokens", "5", *map(str, arguments)])
        return json.loads(capsys.readouterr().out)["text"]

    assert [run_generate("a", "--stop", stop) for stop in (r"\n", r"\t", r"\\n")] == ["\\n", "\\n\n", ""]
    assert run_generate("a", "--ban-characters", r"\n") == "\\nnnn"
    (tmp_path / "a.txt").write_text("a\n\n" + "a" * 9)
    lm = make_letter_model([[1]], "a", context=8)
    with pytest.raises(SystemExit, match=r"a.txt, line 3: a prompt of 9 tokens"):
        run_generate("--prompts", tmp_path / "a.txt")


@pytest.mark.hub
def test_bfloat16_model_has_no_tied_top_logits():
    lm = rage.load("gpt2", "bfloat16")
    tokens, mask = rage.pad_left([lm.encode("When the ferry left the harbour at dawn, the captain told us that")])
    for logits in (lm.model.forward(tokens, mask).logits[mask], lm.model.prefill(tokens, mask, 1)[0].logits):
        assert {len(set(row)) for row in np.sort(logits)[:, -50:]} == {50}
