import collections
import dataclasses
import json
import re
from unittest import mock

import jax
import jsonschema
import numpy as np
import pytest
from constraints.constraint_helpers import TOKENIZER_TYPES, VOCAB_SIZE, build_model, complete_four
from helpers import make_keys, make_letter_model, make_random_table

import rage
from rage.cli import main
from rage.core.profile import PROFILES, get_profile
from rage.engine.batch import Batch
from rage.text.constraints import TABLE_CACHE_BYTES, _build_token_table

PATTERNS = [
    r"\d{2,4}-[a-f]+", r"(é|中)+🙂?x", r"a|ab|abc", r"(?i)straße\s\w{1,3}", r"[^\x00-\x7f]{2}\.", r"^ (in|fox)+?$",
    r'"[^"\n]{0,9}"', r"(a?){3}b*",
]  # fmt: skip
STRATEGIES = {
    "sample": rage.Sample(rage.TopK([VOCAB_SIZE, 3] * 8)),  # Each prompt is sampled without and with truncation.
    "beams": rage.Beam(3),
    "particles": rage.Particles(3),
    "energy": rage.EnergySearch(lambda turn, tokens: tokens % 3 * 1.0, 0.5),
}


def contains_word(text, word_pattern):
    return bool(re.search(rf"(?<![a-zA-Z0-9_é]){word_pattern}(?![a-zA-Z0-9_é])", text))


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
@pytest.mark.parametrize("strategy_name", STRATEGIES)
def test_complete_satisfies_constraints_under_tight_budgets(tokenizer_type, strategy_name):
    lm = build_model(tokenizer_type)
    strategy = STRATEGIES[strategy_name]
    prompts = ["", "fox", "fox ", "in."] * 2
    word_constraints = [rage.Including(["fox", ("dog", "é"), "中"]), rage.Excluding(["a", "in a"])]
    for seed, token_limits in enumerate(([11, 24] * 4, [24, 11] * 4)):
        options = {"max_new_tokens": token_limits, "seed": seed, "n": 2}
        completions = rage.complete(lm, prompts, strategy, constraints=rage.Regex(PATTERNS), **options)
        for pattern, completion in zip(np.repeat(PATTERNS, 2), completions, strict=True):
            assert re.fullmatch(pattern, completion.text) or completion.finish_reason == "unfilled", completion
        for completion in rage.complete(lm, prompts, strategy, constraints=word_constraints, **options):
            assert contains_word((completion.prompt or " ") + completion.text, "(dog|é)"), completion
            assert "中" in completion.text, completion
            assert contains_word(completion.text, "fox"), completion
            assert not re.search(r"(?i)(?<![^ -/:-@])a(?![^ -/:-@])", completion.text), completion


VOCABULARY = ["a", "b", " ", "ab", " a", "b a", "é", ".", "$"]
PROMPT_TOKEN = VOCABULARY.index(".")
END_TOKEN = VOCABULARY.index("$")
# Each case is a constraint, the stop strings, and a reference predicate on the text.
CASES = {
    "regex": (rage.Regex("(ab|é)+ a{0,2}"), None, lambda text: re.fullmatch("(ab|é)+ a{0,2}", text)),
    "one-of": (rage.OneOf(["a", "ab a", "abab."]), None, lambda text: text in ["a", "ab a", "abab."]),
    "including": (
        rage.Including(["ab", "é"]),
        None,
        lambda text: contains_word(text, "ab") and contains_word(text, "é"),
    ),
    "excluding": (rage.Excluding(["B a", "é"]), None, lambda text: not contains_word(text, "(b +a|é)")),
    "stop": (rage.Including("b"), ["a.", " a"], lambda text: contains_word(text, "b")),
}


def enumerate_completions(bigram_probs, max_new_tokens, stop_strings=None):
    """Yield `(tokens, text, probability)` for each completion of `PROMPT_TOKEN` under a bigram model."""

    def extend_prefix(tokens, probability):
        text = "".join(VOCABULARY[token] for token in tokens).removesuffix("$")
        stop_index = min((text.index(stop) for stop in stop_strings or () if stop in text), default=None)
        last_token = tokens[-1] if tokens else PROMPT_TOKEN
        if len(tokens) == max_new_tokens or last_token == END_TOKEN or stop_index is not None:
            yield tokens, text[:stop_index], probability
        else:
            for token in range(len(VOCABULARY)):
                yield from extend_prefix((*tokens, token), probability * bigram_probs[last_token, token])

    return extend_prefix((), 1.0)


@pytest.mark.parametrize("case_name", CASES)
def test_mask_matches_brute_force(case_name):
    constraint, stop_strings, is_valid = CASES[case_name]
    bigram_probs = make_random_table(0, len(VOCABULARY))
    lm = make_letter_model(bigram_probs, VOCABULARY, end_tokens=(END_TOKEN,))
    expected = {
        tokens: probability
        for tokens, text, probability in enumerate_completions(bigram_probs, 3, stop_strings)
        if is_valid(text)
    }
    num_beams = len(VOCABULARY) ** 3
    search = rage.Beam(num_beams, length_penalty=0, early_stopping="never")
    completions = rage.complete(
        lm, ".", search, n=num_beams, max_new_tokens=3, stop=stop_strings, constraints=constraint
    )
    actual = {
        tuple(completion.tokens): np.exp(sum(completion.sampler_log_probs))
        for completion in completions
        if completion.finish_reason != "unfilled"
    }
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("case_name", ["regex", "including"])
@pytest.mark.compute_bound
def test_particle_search_samples_exact_conditional_unlike_masking(case_name):
    constraint, _, is_valid = CASES[case_name]
    vocab_size = len(VOCABULARY)
    bigram_probs = make_random_table(3, vocab_size)
    lm = make_letter_model(bigram_probs, VOCABULARY, end_tokens=(END_TOKEN,))
    text_prefix = "x" if case_name == "including" else ""  # `constrain` assumes that the text starts inside a word.
    expected = np.zeros(vocab_size)  # The distribution of the first token, given a valid text.
    for tokens, text, probability in enumerate_completions(bigram_probs, 4):
        if is_valid(text_prefix + text):
            expected[tokens[0]] += probability
    expected /= expected.sum()

    prompt = rage.pad_left([[PROMPT_TOKEN]], 1)
    sampler = rage.Sample(rage.constrain(lm, constraint))
    masked_tokens = rage.generate(make_keys(1, 4000), lm.model, sampler, *prompt, 4).tokens[0, :, 0]
    particles = rage.particle_search(make_keys(1), lm.model, rage.Particles(20_000, sampler), *prompt, 4)
    particle_probs = np.bincount(particles.sequences.tokens[0, :, 0], np.exp(particles.log_weights[0]), vocab_size)
    assert abs(particle_probs - expected).max() < 0.02
    assert abs(np.bincount(masked_tokens, minlength=vocab_size) / 4000 - expected).max() > 0.1


@pytest.mark.compute_bound
def test_particles_weight_by_probability_of_allowed_tokens(monkeypatch):
    lm = make_letter_model([[0.1, 0.1, 0.8], [0.05, 0.9, 0.05], [0.5, 0.5, 0]], "ab$", end_tokens=(2,))
    monkeypatch.setitem(PROFILES, jax.default_backend(), dataclasses.replace(get_profile(), max_batch_size=2**18))

    def compute_frequency_of_a(strategy):
        completions = rage.complete(lm, "$", strategy, n=500, max_new_tokens=2, constraints=rage.OneOf(["a", "b"]))
        return np.mean([completion.text == "a" for completion in completions])

    assert compute_frequency_of_a(rage.Sample()) == pytest.approx(0.5, abs=0.07)
    assert compute_frequency_of_a(rage.Particles(32)) == pytest.approx(0.8 / 0.85, abs=0.03)


def test_constraint_filter_needs_no_recompilation_or_host_callback(compiled_names):
    lm = build_model()
    rage.complete(lm, "fox", constraints=rage.Regex(r"[0-9]{9}"), max_new_tokens=12)
    compiled_names.clear()
    rage.complete(lm, "fox", constraints=rage.Regex(r"[a-c]{4}é{3}"), max_new_tokens=12)
    assert compiled_names == []
    strategy = rage.Sample(rage.constrain(lm, rage.Including("dog")))
    jaxpr = jax.make_jaxpr(lambda key: rage.generate(key, lm.model, strategy, *rage.pad_left([[5]]), 9))(make_keys(1))
    assert "callback" not in str(jaxpr)


def test_table_cache_skips_table_above_its_capacity(monkeypatch):
    cache = _build_token_table.cache
    cache.clear()
    monkeypatch.setattr(cache, "getsizeof", lambda table: TABLE_CACHE_BYTES + 1)
    lm = build_model()
    [completion] = rage.complete(lm, ["fox"], constraints=rage.Regex("[0-9]{9}"), max_new_tokens=12)
    assert re.fullmatch("[0-9]{9}", completion.text)
    assert len(cache) == 0


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        (rage.Including(["dog", ("runs", "ran")]), "Including((('dog',), ('ran', 'runs')),)"),
        (rage.Including([["é"], ["b", "a"]]), "Including((('é',),), (('a',), ('b',)))"),
        (rage.Excluding(["b", "in \n a", "b"]), "Excluding(('b', 'in a'),)"),
        (rage.Regex([r"\d+", "a"]), r"Regex('\\d+', 'a')"),
        (rage.OneOf(["yes", "no"]), "OneOf(('no', 'yes'),)"),
        (rage.Json('{"type":"string","const":"é"}'), r"""Json('{"type": "string", "const": "\\u00e9"}',)"""),
        (rage.Grammar('start: "a"\r\n', after="<call>"), r"""Grammar('start: "a"\n',) after '<call>'"""),
    ],
)
def test_constraint_repr_matches_sweep_manifest_format(constraint, expected):
    assert repr(constraint) == expected


@pytest.mark.parametrize(
    ("create_constraints", "message"),
    [
        (lambda: rage.Regex(r"\d{40}"), r"need \d+ new tokens, and have 8"),
        (lambda: [rage.Including("dog"), rage.Excluding("DOG")], "allow no text"),
        (lambda: rage.Regex(r"(a)\1"), "backreference"),
        (lambda: rage.Regex("a(?=b)"), "lookahead"),
        (lambda: rage.Regex("a$b"), "away from"),
        (lambda: rage.Regex("(a"), "not valid"),
        (lambda: rage.Regex("(a|b)*a(a|b){30}"), "need more than"),
        (lambda: rage.Regex("((a{999}){999}){999}"), "need more than"),
        (lambda: rage.Including([f"word{letter}" for letter in "abcdefghijklmnop"]), "need more than"),
        (lambda: rage.Regex(["a", "b"]), "2 values for 1 prompts"),
        (lambda: rage.Including([""]), "empty word"),
        (lambda: rage.Json({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (lambda: "a+", r"constraints contains 'a\+'; expected Including"),
    ],
)
def test_stream_rejects_invalid_constraints_before_generating(create_constraints, message):
    with pytest.raises(ValueError, match=message):
        rage.stream(build_model(), "fox", max_new_tokens=8, constraints=create_constraints())


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
@pytest.mark.parametrize("strategy_name", ["sample", "beams", "particles"])
def test_json_applies_per_prompt_schema_and_truncates_overlong_document(tokenizer_type, strategy_name):
    array_schema = {"type": "array", "items": {"enum": ["é中", 7, None]}, "minItems": 2, "maxItems": 3}
    object_schema = {"properties": {"n": {"type": "integer", "minimum": 5, "maximum": 99}, "f": array_schema}}
    object_schema |= {"type": "object", "required": ["n", "f"], "additionalProperties": False}
    schemas = [array_schema, object_schema, {"type": "boolean"}, {"const": "x" * 99}]
    strategy = None if strategy_name == "sample" else STRATEGIES[strategy_name]
    completions = complete_four(rage.Json(schemas), ["", "fox ", "in", "in"], strategy, tokenizer_type)
    assert [completion.finish_reason for completion in completions] == ["eos", "eos", "eos", "length"]
    for completion, schema in zip(completions[:3], schemas, strict=False):
        jsonschema.validate(json.loads(completion.text), schema)


def test_constraints_follow_their_rows_when_the_batch_shrinks(allow_shrinking, monkeypatch):
    monkeypatch.setattr("rage.engine.scheduler.MAX_LATENCY_AFTER_SHRINK", 0.999)
    monkeypatch.setattr(
        Batch, "take_slots", take_slots := mock.create_autospec(Batch.take_slots, side_effect=Batch.take_slots)
    )
    texts = ["a", "b" * 20, "c", "d" * 20]
    for constraint in (rage.Regex(texts), rage.Grammar([f'start: "{text}"' for text in texts])):
        take_slots.reset_mock()
        assert [completion.text for completion in complete_four(constraint, ["a", "a", "a", "a "])] == texts
        assert take_slots.called


def test_sweep_applies_per_prompt_constraints(mini):
    words = rage.Including([["river"], ["engine", "Paris"]])
    result = rage.sweep(
        mini, "planet", 0.03, "all", ["It was", "The"], constraints=words, judge=lambda texts, _: np.ones(len(texts))
    )
    counts = collections.Counter(
        (record["prompt"], contains_word(record["text"], "river"), contains_word(record["text"], "Paris"))
        for record in result.generations()
    )
    assert counts == {("It was", True, False): 2, ("The", False, True): 2}


def test_stream_applies_constraints(mini):
    assert "".join(rage.stream(mini, "It was", constraints=rage.OneOf([" red", " blue"]))) in (" red", " blue")


def test_generate_command_applies_constraints(mini, tmp_path, capsys):
    (tmp_path / "schema.json").write_text('{"enum": [41]}', encoding="utf-8-sig")
    main(["generate", "It was", "--model", "mini", "--schema", str(tmp_path / "schema.json")])
    main(["generate", "It was", "--model", "mini", "--include", "cat|dog", "--exclude", "cat", "--regex", "[a-z ]{9}"])
    (tmp_path / "call.lark").write_bytes(b'\xef\xbb\xbfstart: "f(" value ")"\r\n\r\nvalue: "7"\r\n')
    grammar_options = ["--grammar", str(tmp_path / "call.lark"), "--after", "=>", "--max-new-tokens", "32"]
    main(["generate", "It was", "--model", "mini", *grammar_options])
    assert re.fullmatch(
        r"It was ?41\nIt was(?=.*\bdog\b)[a-z ]{9}\nIt was(?s:.+)=>\n*f\(7\)\n", capsys.readouterr().out
    )
