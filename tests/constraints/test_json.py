import json
import re

import jsonschema
import pydantic
import pytest
from constraints.constraint_helpers import build_model, complete_four, count_rejected_tokens

import rage
from rage.engine.request import GenerationRequest

INTEGER = {"type": "integer"}
STRATEGIES = {
    "sample": rage.Sample(),
    "beams": rage.Beam(3),
    "particles": rage.Particles(3),
    "speculative": rage.Speculative(rage.Sample()),
}


def make_object_schema(*names, **properties):
    """Return an object schema with an integer property for each of `names`, and the schemas in `properties`."""
    return {"type": "object", "properties": dict.fromkeys(names, INTEGER) | properties}


def make_format_schema(name):
    return {"type": "string", "format": name}


TREE = make_object_schema("a", child={"$ref": "#"})
BASE = {"$defs": {"base": make_object_schema("a")}, "allOf": [{"$ref": "#/$defs/base"}, make_object_schema("b")]}
NESTED = {"allOf": [make_object_schema(x=make_object_schema("a")), make_object_schema(x=make_object_schema("b"))]}
FINITE_KEYS = {"type": "object", "patternProperties": {"^(a|b)$": INTEGER}, "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "accepted", "rejected"),
    [
        ({"type": "object"}, '{"a": {"a": 1}, "ab": ["a", "a"]}', '{"a": {"b": 1}, "a": 2}'),
        (make_object_schema("a/") | {"additionalProperties": True}, '{"a/": 1, "b": "x"}', r'{"a\/": "x"}'),
        (make_object_schema("\n") | {"additionalProperties": True}, r'{"\n": 1}', r'{"\u000a": "x"}'),
        (FINITE_KEYS, '{"b": 1, "a": 2}', '{"b": 1, "b": 2}'),
        (make_format_schema("date"), '"2000-02-29"', '"1900-02-29"'),
        (make_format_schema("date"), '"0001-12-31"', '"0000-12-31"'),
        (make_format_schema("date-time"), '"2024-02-29T23:59:59Z"', '"2024-02-29T23:59:60Z"'),
        (make_format_schema("time"), '"10:20:30.5+01:00"', '"10:20:30"'),
        (make_format_schema("hostname"), '"3m.example.com"', '"' + "abcdefghi." * 26 + 'com"'),
        (INTEGER, str(-(2**63)), "1" * 21),
        ({"type": "number"}, "-1.7976931348623157e+308", "1e999"),
        ({"type": "number"}, "0.00012345678901234567", "0.5" + "0" * 30),
        ({"type": "number", "minimum": 0, "exclusiveMaximum": 1}, "0.9999999999999999", "0.99999999999999999"),
        (INTEGER | {"minimum": 0, "maximum": 2**60 - 1}, str(2**59), str(2**60)),
        (TREE, '{"child": {"child": {"a": 1}}}', '{"child": {"child": {"z": 1}}}'),
        (BASE, '{"a": 1, "b": 2}', '{"a": 1, "z": 2}'),
        (NESTED, '{"x": {"a": 1, "b": 2}}', '{"x": {"a": 1, "z": 2}}'),
        (
            make_object_schema("a") | {"anyOf": [make_object_schema("b"), make_object_schema("c")]},
            '{"a": 1, "c": 2}',
            '{"b": 1, "c": 2}',
        ),
        (make_object_schema("a") | {"required": ["b"]}, '{"a": 1, "b": 2}', '{"b": 1, "z": 2}'),
        (make_object_schema("a") | {"patternProperties": {"^x": INTEGER}}, '{"a": 1, "xy": 2}', '{"a": 1, "z": 2}'),
        ({"type": "array", "items": make_object_schema("id")}, '[{"id": 1}]', '[{"z": 1}]'),
    ],
)
def test_json_masks_invalid_text_before_the_end_token(schema, accepted, rejected):
    assert count_rejected_tokens(rage.Json(schema), accepted) == 0
    assert count_rejected_tokens(rage.Json(schema), rejected) > 1


def test_json_masks_end_token_when_only_the_validator_rejects():
    schema = {"type": "string", "pattern": r"^\D$"}  # Only Python counts Arabic-Indic digits as digits.
    assert count_rejected_tokens(rage.Json(schema), '"é"') == 0
    assert count_rejected_tokens(rage.Json(schema), '"٣"') == 1


def test_json_masks_comma_when_no_unused_key_remains():
    assert count_rejected_tokens(rage.Json(FINITE_KEYS), '{"a": 1, "b": 2,') == 2


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"enum": [[2**53 + 1]]}, "enum is"),
        ({"type": "number", "multipleOf": 0.01}, "multipleOf is 0.01"),
        ({"$ref": "other.json"}, r"\$ref 'other.json'"),
        ({"properties": 3}, r"invalid at \$.properties"),
        ({"oneOf": [make_object_schema("a") | {"required": ["a"]}, make_object_schema("b")]}, "oneOf"),
    ],
)
def test_json_rejects_unenforceable_keyword(schema, message):
    with pytest.raises(ValueError, match=message):
        rage.stream(build_model(), "a", constraints=rage.Json(schema))


def test_json_default_token_limit_fits_long_document():
    document = "abc" * 30
    (completion,) = rage.complete(build_model(), "a", constraints=rage.Json({"const": document}))
    assert json.loads(completion.text) == document
    assert len(completion.tokens) > 32


def test_json_accepts_nested_pydantic_model():
    class Point(pydantic.BaseModel):
        x: int

    class Marker(pydantic.BaseModel):
        point: Point
        label: str | None = None

    for text in ('{"point": {"x": 1}}', '{"point": {"x": 1}, "label": null}', '{"point": {"x": 1}, "label": "a"}'):
        assert count_rejected_tokens(rage.Json(Marker), text) == 0
    for text in ('{"point": {"y": 1}}', '{"point": {"x": 1}, "label": 2}', '{"label": null}'):
        assert count_rejected_tokens(rage.Json(Marker), text) > 1
    for completion in complete_four(rage.Json(Marker), ["a", "a "] * 2):
        Marker.model_validate_json(completion.text, strict=True)


@pytest.mark.parametrize("text", ['"yes"', '"no"'])
def test_json_keeps_every_choice_that_fits_the_budget(text):
    schema = {"enum": ["yes", "no", "undecided"]}
    assert count_rejected_tokens(rage.Json(schema), text, max_new_tokens=6) == 0
    assert count_rejected_tokens(rage.Json(schema), '"undecided"', max_new_tokens=6) == len('undecided"') + 1


def test_json_does_not_extend_key_into_duplicate_at_the_end_of_the_budget():
    # Closing '{"ab": 0, "ab' takes a further character, and the budget is one token short of that.
    assert count_rejected_tokens(rage.Json({"type": "object"}), '{"ab": 0, "ab', max_new_tokens=17) > 1


@pytest.mark.parametrize("name", STRATEGIES)
def test_json_closes_within_the_budget_after_optional_reasoning(name):
    schema = make_object_schema(text={"type": "string"}, day=make_format_schema("date")) | {"required": ["text", "day"]}
    direct, reasoned, *_ = complete_four(rage.Json(schema), ["a", "a<think>\n", "a ", "b"], STRATEGIES[name])
    reasoning, _, answer = reasoned.text.partition("</think>")
    assert reasoning and (direct.finish_reason, reasoned.finish_reason) == ("eos", "eos")
    for text in (direct.text, answer):
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_json_checks_token_that_spans_the_closing_tag():
    schema = make_object_schema("a")
    assert count_rejected_tokens(rage.Json(schema), '>x <</think>{"a": 1}', prompt="<think>") == 0
    assert count_rejected_tokens(rage.Json(schema), "</think>\n\n{}", prompt="<think>") == 0
    assert count_rejected_tokens(rage.Json(schema), "</think>x", prompt="<think>") == 2
    assert count_rejected_tokens(rage.Json(schema), "{}", prompt="<think>") == 1


def test_regex_applies_after_reasoning_only_where_a_block_is_open():
    prompts = ["a<think>\n", "<think></think>", "<think> is", "a "]
    reasoned, *direct = complete_four(rage.Regex("[0-9]{3}"), prompts)
    assert re.fullmatch(r"(?s).+</think>\n{0,2}[0-9]{3}", reasoned.text)
    assert all(re.fullmatch("[0-9]{3}", completion.text) for completion in direct)


def test_request_splits_batch_when_tables_exceed_free_memory(monkeypatch):
    def get_batch_size(patterns):
        request = GenerationRequest.create(build_model(), ["a"] * 4, None, 8, constraints=rage.Regex(patterns))
        [scheduler] = request.plan.create_schedulers()
        return len(scheduler.start_batch())

    monkeypatch.setattr("rage.decoding.memory_estimate.get_free_bytes", lambda: 2**30 - 1)
    monkeypatch.setattr("rage.text.constraints.count_entries", lambda table: 2**25)
    assert get_batch_size(["a"] * 4) == 4
    assert get_batch_size(["a", "b", "c", "d"]) == 1
