import itertools
import json
import re

import jsonschema
import numpy as np
import pytest
from constraints.constraint_helpers import END_TOKEN, build_model, complete_four, count_rejected_tokens, create_matcher

import rage

BRACKETS = 'start: group+\ngroup: "(" group* ")"'
TOOL_SCHEMA = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "pattern": "^[ab ]*$"},
        "a": {"type": "null"},
        "b": {"enum": ["a", "c"]},
    },
    "required": ["query"],
}


def is_balanced(text):
    depths = np.cumsum([{"(": 1, ")": -1}.get(character, np.nan) for character in text])
    return bool(text) and depths.min() == depths[-1] == 0


def cut_at_stop(data, stop):
    """Return `data` up to the first of the strings `stop`, or None if it has none."""
    offsets = [data.index(string.encode()) for string in stop if string.encode() in data]
    return data[: min(offsets)] if offsets else None


def enumerate_endings(matcher, stop, max_tokens, data=b""):
    """Yield `(text, finish_reason)` for each sequence of at most `max_tokens` that the masks allow."""
    tokens = np.flatnonzero(matcher.compute_mask()).tolist()
    assert tokens, f"no token is allowed after {data}"
    for token in tokens:
        next_data = data + build_model().tokenizer.spellings[token]
        if token == END_TOKEN:
            yield data.decode(), "eos"
        elif (text := cut_at_stop(next_data, stop)) is not None:
            yield text.decode(), "stop"
        elif max_tokens > 1:
            child = matcher.clone()
            child.consume_token(token)
            yield from enumerate_endings(child, stop, max_tokens - 1, next_data)


@pytest.mark.parametrize(
    ("grammar", "characters", "phrases", "stop", "is_valid"),
    [
        (BRACKETS, "()", [], [], is_balanced),
        (BRACKETS, "()", [], ["((("], lambda text: is_balanced(text) and "(((" not in text),
        ('start: /[ab]{2}/ (" " /[ab]/)?', "ab ", ["AB", "ba a"], [], re.compile("(aa|bb)( [ab])?|ba( b)?").fullmatch),
        ('start: "b" (",a" | ",b")*', "ab,", ["a"], [], re.compile("b(,b)*").fullmatch),
        ('start: "a"+ ("\\n" "a"+)*', "a\n", [], ["\n\n"], re.compile("a+(\na+)*").fullmatch),
        (r"start: /a\n?/", "a\n", [], ["\n\n"], re.compile("a\n?").fullmatch),
        ("start: /a{1,2}/", "axyz", [], ["xyz", "y"], re.compile("a{1,2}").fullmatch),
    ],
)
def test_grammar_masks_match_brute_force(grammar, characters, phrases, stop, is_valid):
    matcher = create_matcher([rage.Grammar(grammar), *[rage.Excluding(phrases)] * bool(phrases)], stop=stop)
    endings = set(enumerate_endings(matcher, stop, max_tokens=7))
    texts = ("".join(text) for length in range(7) for text in itertools.product(characters, repeat=length))
    assert {text for text, reason in endings if reason == "eos"} == set(filter(is_valid, texts))
    stopped_texts = [text for text, reason in endings if reason == "stop"]
    assert all(map(is_valid, stopped_texts)) and bool(stopped_texts) == bool(stop)


def test_grammar_allows_special_token_that_it_names():
    constraints = [rage.Grammar('start: "b" <tool> "c" | "a"'), rage.Excluding("a")]
    assert count_rejected_tokens(constraints, "b<tool>c") == 0
    assert count_rejected_tokens(constraints, "a") == 2


def test_grammar_requires_the_space_of_a_healed_prompt():
    grammar = rage.Grammar('start: " "? "b"')
    assert [count_rejected_tokens(grammar, text, prompt="a ") for text in (" b", "  b", "b")] == [0, 0, 2]


@pytest.mark.parametrize(
    ("text", "prompt", "expected"),
    [
        (")( ::>\n\n()", "a", 0),
        (":::>()", "a", 0),  # The delimiter overlaps a partial match.
        ("()", "a", 1),
        ("::>x", "a", 2),  # ">x" is one token.
        ("::>)", "a", 2),
        ("fox ::>()", "a", 7),
        ("fox ::></think>b::>()", "<think>", 0),  # The reasoning block is not constrained.
        ("</think>()", "<think>", 1),
        ("::>()", "<think>", 1),
    ],
)
def test_grammar_applies_after_the_delimiter(text, prompt, expected):
    constraints = [rage.Grammar(BRACKETS, after="::>"), rage.Excluding("fox")]
    assert count_rejected_tokens(constraints, text, prompt=prompt) == expected


@pytest.mark.parametrize("after", ["", "<call>"])
def test_json_with_exclusions_ends_valid_under_any_allowed_tokens(after):
    constraints = [rage.Json(TOOL_SCHEMA, after=after), rage.Excluding(["a", "b b"])]
    spellings = build_model().tokenizer.spellings
    rng = np.random.default_rng(0)
    finish_reasons = set()
    for max_new_tokens in range(24, 48):
        matcher = create_matcher(constraints, stop=["\n", "</call>"], max_new_tokens=max_new_tokens)
        data = b""
        while (text := cut_at_stop(data, ["\n", "</call>"])) is None and not data.endswith(b"</s>"):
            token = int(rng.choice(np.flatnonzero(matcher.compute_mask())))
            matcher.consume_token(token)
            data += spellings[token]
        finish_reasons.add("eos" if text is None else "stop")
        text = (text or data.removesuffix(b"</s>")).decode()
        assert matcher.remaining_tokens >= 0
        assert not re.search(r"(?ia)(?<![^ -/:-@])(a|b +b)(?![^ -/:-@])", text), text
        jsonschema.validate(json.loads(text.partition(after)[2] if after else text), TOOL_SCHEMA)
    assert finish_reasons == {"eos", "stop"}


@pytest.mark.parametrize(
    ("create_constraints", "stop", "message"),
    [
        (lambda: rage.Grammar("start: value"), (), r'grammar cannot be enforced: at 1\(8\): unknown name: "value"$'),
        (lambda: rage.Grammar(3), (), "as a string, not 3"),
        (lambda: rage.Grammar(BRACKETS, after=3), (), "after is 3"),
        (lambda: [rage.Grammar(BRACKETS), rage.Json({})], (), "Excluding and stop strings, not Json"),
        (lambda: [rage.Regex("a"), rage.Json({})], (), "Excluding and stop strings, not Regex"),
        (lambda: [rage.Json({}), rage.Excluding([["a"], ["b"]])], (), "2 values for 1 prompts"),
        (lambda: [rage.Grammar('start: "a" | "b"'), rage.Excluding(["a", "b"])], (), "allow no text"),
        (lambda: rage.Grammar(BRACKETS, after="\n>"), "\n", "allow no text"),
        (lambda: rage.Json(TOOL_SCHEMA), "}", "allow no text"),
        (lambda: rage.Grammar("start: word\nword[max_tokens=3]: /a+/"), "\n", "max_tokens="),
    ],
)
def test_stream_rejects_invalid_grammar_before_generating(create_constraints, stop, message):
    with pytest.raises(ValueError, match=message):
        rage.stream(build_model(), "a", constraints=create_constraints(), stop=stop)


@pytest.mark.parametrize("strategy", [rage.Sample(), rage.Beam(3)], ids=["sample", "beams"])
def test_complete_applies_grammar_after_free_text(strategy):
    grammars = rage.Grammar(['start: "f(" /[0-9]{1,3}/ ")"', 'start: "a" | "b"'] * 2, after="<call>")
    completions = complete_four([grammars, rage.Excluding("a")], ["a", "b", "fox ", ""], strategy)
    for completion, pattern in zip(completions, [r"f\(\d+\)", "b"] * 2, strict=True):
        assert re.fullmatch(rf"(?s).+<call>\n*{pattern}", completion.text), completion
        assert completion.finish_reason == "eos"


def test_complete_applies_grammar_to_text_without_the_stripped_space():
    grammar = rage.Grammar('start: " "? "é" "中"?')
    completions = complete_four(grammar, ["", "fox ", "in", "a"], tokenizer_type="byte-fallback")
    assert all(re.fullmatch(" ?é中?", completion.text) for completion in completions), completions
