"""Validation against a JSON Schema, and the stricter schema that llguidance compiles in its place.

Every document that the stricter schema accepts is valid under the original. No `$ref` is ever fetched.
"""

import json
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

type Nodes = dict[int, dict[str, Any]]  # Subschemas that apply to the same value, by `id`.

MAX_EXACT_INTEGER = 2**53  # llguidance stores every number as a float64.
COMBINATORS = ("allOf", "anyOf", "oneOf")
DROPPED_KEYWORDS = ("$id", "id", "$schema", "$anchor", "$defs", "definitions", "x-guidance")
LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
MONTH_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = f"({YEAR}-{MONTH_DAY}|{LEAP_YEAR}-02-29)"
TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
LABEL_SUFFIX = "([a-zA-Z0-9-]{0,48}[a-zA-Z0-9])?"  # Five labels of 50 characters would exceed a hostname's 253.
# These replace llguidance's patterns, which accept invalid values.
FORMAT_PATTERNS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "hostname": rf"([a-zA-Z0-9]{LABEL_SUFFIX}\.){{0,4}}[a-zA-Z]([a-zA-Z0-9-]{{0,46}}[a-zA-Z0-9])?",
}


def create_validator(schema: dict[str, Any]) -> Any:
    """Return a jsonschema validator for the draft that `$schema` names, or else the newest that accepts `schema`."""
    import jsonschema
    import referencing

    drafts = [jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator]
    declared = None
    if isinstance(schema.get("$schema"), str):
        declared = jsonschema.validators.validator_for(schema, default=None)
    if declared is jsonschema.Draft3Validator:
        raise ValueError(f"$schema is {schema['$schema']!r}; expected draft 4 or later")
    errors = []
    for draft in [declared] if declared else drafts:
        try:
            draft.check_schema(schema)
            # The empty registry prevents the retrieval of a remote `$ref`.
            return draft(schema, registry=referencing.Registry(), format_checker=drafts[0].FORMAT_CHECKER)
        except jsonschema.SchemaError as error:
            errors.append(error)
    raise ValueError(f"the schema is invalid at {errors[0].json_path}: {errors[0].message:.200}")


def is_valid_document(validator: Any, text: bytes) -> bool:
    """Return whether `text` is JSON without duplicate keys that passes the jsonschema `validator`."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs):
            raise ValueError("duplicate key")
        return members

    try:
        return validator.is_valid(json.loads(text, object_pairs_hook=build_object))
    except (ValueError, ArithmeticError, RecursionError):
        return False


def restrict_schema(validator: Any, close_objects: bool = True) -> dict[str, Any]:
    """Return a stricter form of the jsonschema `validator`'s schema that llguidance can compile to a grammar.

    All `$ref` targets move to `$defs`. With `close_objects`, an object with `properties` allows no undeclared keys,
    unless the schema asks for them.
    """
    rewriter = _SchemaRewriter(_resolve_references(validator), close_objects)
    return rewriter.rewrite_node(validator.schema, {}) | {"$defs": rewriter.definitions}


def _resolve_references(validator: Any) -> dict[int, Any]:
    """Map the Python `id()` of each reachable subschema of `validator.schema` with a `$ref` to the target subschema.

    Raise ValueError for a reference outside the schema. Each node has its own resolver, as `$id` changes the base URI.
    """
    import referencing.exceptions
    import referencing.jsonschema

    specification = referencing.jsonschema.specification_with(validator.ID_OF(validator.META_SCHEMA))
    root_resolver = referencing.Registry().resolver_with_root(specification.create_resource(validator.schema))
    targets = {}
    visited = set()
    pending = [(validator.schema, root_resolver)]
    while pending:
        node, resolver = pending.pop()
        if not isinstance(node, dict) or id(node) in visited:
            continue
        visited.add(id(node))
        if "$ref" in node:
            try:
                resolved = resolver.lookup(node["$ref"])
            except referencing.exceptions.Unresolvable:
                raise ValueError(f"$ref {node['$ref']!r:.150} must point into the schema itself") from None
            targets[id(node)] = resolved.contents
            pending.append((resolved.contents, resolved.resolver))
        children = [*_iterate_value_schemas(node), *(child for name in COMBINATORS for child in node.get(name, ()))]
        for child in children:
            if isinstance(child, dict):
                pending.append((child, resolver.in_subresource(specification.create_resource(child))))
    return targets


def _iterate_value_schemas(node: dict[str, Any]) -> Iterator[Any]:
    """Yield the subschemas of the schema `node` for object values and array items; None for an absent keyword."""
    for keyword in ("properties", "patternProperties"):
        yield from node.get(keyword, {}).values()
    yield node.get("additionalProperties")
    yield from _iterate_item_schemas(node)


def _iterate_item_schemas(node: dict[str, Any]) -> Iterator[Any]:
    """Yield the subschemas of the schema `node` for array items; None for an absent keyword."""
    for keyword in ("items", "prefixItems", "additionalItems"):
        yield from node[keyword] if isinstance(node.get(keyword), list) else [node.get(keyword)]


class _SchemaRewriter:
    """Rewrites subschemas for llguidance, and collects the rewritten `$ref` targets in `definitions`.

    With `close_objects`, an object is limited to its declared keys: those that any subschema of that object names.
    """

    def __init__(self, targets: dict[int, Any], close_objects: bool) -> None:
        self.targets = targets  # Maps the `id()` of each subschema with a `$ref` to its target.
        self.close_objects = close_objects
        self.definitions: dict[str, Any] = {}  # The output schema's `$defs`.
        # Maps the `id()` of a target and those of the subschemas that apply with it to a name in `definitions`.
        self.definition_names: dict[tuple[int, frozenset[int]], str] = {}

    def rewrite_node(self, node: Any, context: Nodes) -> Any:
        """Return a stricter copy of the JSON subschema `node` for llguidance, with its descendants rewritten too.

        `context` holds the other subschemas that apply to the same JSON value, whose declared keys stay allowed.
        """
        if not isinstance(node, dict):
            return node
        # Drop identifiers and definitions, as references are redirected to a new `$defs`, and llguidance options.
        output = {keyword: value for keyword, value in node.items() if keyword not in DROPPED_KEYWORDS}
        # All schemas of this value: `context`, `node`, and those that it reaches by `$ref`, allOf, anyOf and oneOf.
        scope = context | self._flatten_nodes([node])
        peers = [peer for peer in scope.values() if peer is not node]
        for keyword in ("properties", "patternProperties"):
            if keyword in node:
                output[keyword] = {
                    name: self._rewrite_child(child, (peer.get(keyword, {}).get(name) for peer in peers))
                    for name, child in node[keyword].items()
                }
        if "additionalProperties" in node:
            peer_values = (peer.get("additionalProperties") for peer in peers)
            output["additionalProperties"] = self._rewrite_child(node["additionalProperties"], peer_values)
        peer_items = [item for peer in peers for item in _iterate_item_schemas(peer)]
        for keyword in ("items", "prefixItems", "additionalItems"):
            if isinstance(node.get(keyword), list):
                output[keyword] = [self._rewrite_child(child, peer_items) for child in node[keyword]]
            elif keyword in node:
                output[keyword] = self._rewrite_child(node[keyword], peer_items)
        for keyword in COMBINATORS:
            if keyword in node:
                output[keyword] = [
                    self.rewrite_node(child, context | self._collect_siblings(node, keyword, child))
                    for child in node[keyword]
                ]
        if "$ref" in node:
            target = self.targets[id(node)]
            output["$ref"] = self._define_target(target, context | self._collect_siblings(node, "$ref", target))
        if self.close_objects and "properties" in node and "additionalProperties" not in node:
            output |= _close_object(output, scope.values())
        return _restrict_format(_restrict_numbers(output))

    def _rewrite_child(self, child: Any, peer_children: Iterable[Any]) -> Any:
        """Rewrite `child`, the subschema of a property or item, to which `peer_children` also apply."""
        return self.rewrite_node(child, self._flatten_nodes(peer_children))

    def _define_target(self, target: Any, context: Nodes) -> str:
        """Add a stricter copy of the referenced subschema `target` to `self.definitions`, and return its `$ref` string.

        `target` gets one copy for each distinct set of subschemas in `context` that can declare keys.
        """
        relevant = {
            key: node for key, node in context.items() if "required" in node or any(_iterate_value_schemas(node))
        }
        key = id(target), frozenset(relevant)
        if key not in self.definition_names:
            # The name is registered first, so that a recursive reference terminates.
            name = self.definition_names[key] = str(len(self.definition_names))
            self.definitions[name] = self.rewrite_node(target, relevant)
        return f"#/$defs/{self.definition_names[key]}"

    def _collect_siblings(self, node: dict[str, Any], keyword: str, child: Any) -> Nodes:
        """Return, by `id()`, the schema `node` and its subschemas that apply to the same JSON value as `child`.

        `child` is a branch or the `$ref` target under `keyword`. It and its anyOf or oneOf alternatives are omitted.
        """
        excluded = node[keyword] if keyword in ("anyOf", "oneOf") else [child]
        siblings = (other for other in self._list_applied_schemas(node) if all(other is not skip for skip in excluded))
        return {id(node): node} | self._flatten_nodes(siblings)

    def _list_applied_schemas(self, node: dict[str, Any]) -> list[Any]:
        """Return the `$ref` target of the schema `node`, or None, followed by its allOf, anyOf and oneOf branches."""
        return [self.targets.get(id(node)), *(child for keyword in COMBINATORS for child in node.get(keyword, ()))]

    def _flatten_nodes(self, nodes: Iterable[Any]) -> Nodes:
        """Return, by `id()`, the schemas in `nodes` and all that they reach through `$ref`, allOf, anyOf and oneOf."""
        flattened: Nodes = {}
        queue = list(nodes)
        for node in queue:
            if isinstance(node, dict) and id(node) not in flattened:
                flattened[id(node)] = node
                queue += self._list_applied_schemas(node)
        return flattened


def _close_object(node: dict[str, Any], scope: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Return the keywords that forbid undeclared keys in the object schema `node`.

    `scope` has all subschemas that apply to the same object; a key that any of them names is declared. The result is
    empty if one of them explicitly allows additional properties, or `minProperties` exceeds the declared keys.
    """
    properties = dict(node["properties"])
    patterns = dict(node.get("patternProperties", {}))
    min_count = 0
    for peer in scope:
        if peer.get("additionalProperties", False) is not False:
            return {}
        constants = [value for value in (peer.get("const"), *peer.get("enum", ())) if isinstance(value, dict)]
        for names in (peer.get("properties", ()), peer.get("required", ()), *constants):
            properties |= {name: True for name in names if name not in properties}
        patterns |= {pattern: True for pattern in peer.get("patternProperties", ()) if pattern not in patterns}
        min_count = max(min_count, peer.get("minProperties", 0))
    if min_count > len(properties) and not patterns:
        return {}
    return {"properties": properties, "patternProperties": patterns, "additionalProperties": False}


def _restrict_numbers(node: dict[str, Any]) -> dict[str, Any]:
    """Return the schema `node` with bounds of magnitude 2**53 or more moved inward by one float64 step.

    llguidance stores numbers as float64, whose rounding could otherwise widen the range. Raise ValueError for a
    `const`, `enum` or `multipleOf` that a float64 cannot represent exactly.
    """
    for keyword in ("const", "enum", "multipleOf"):
        if _has_inexact_integer(node.get(keyword)):
            raise ValueError(f"{keyword} is {node[keyword]!r:.60}; its integers must be within ±2**53")
    divisor = node.get("multipleOf", 1)
    if Fraction(str(divisor)) != Fraction(divisor):
        raise ValueError(f"multipleOf is {divisor}; expected an integer or an exact binary fraction such as 0.25")
    bounds = {}
    for keyword, sign in {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}.items():
        # The upper limit avoids overflow in the conversion to float64.
        if MAX_EXACT_INTEGER <= abs(node.get(keyword, 0)) < 2**1023:
            bounds[keyword] = math.nextafter(node[keyword], sign * math.inf)
    return node | bounds


def _has_inexact_integer(value: Any) -> bool:
    """Return whether the JSON `value` contains, at any depth, an integer too large to be exact as a float64."""
    if isinstance(value, dict | list):
        return any(map(_has_inexact_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER


def _restrict_format(node: dict[str, Any]) -> dict[str, Any]:
    """Return the schema `node` with a date, time or hostname `format` replaced by a `pattern`.

    llguidance's own patterns for these formats accept invalid values. The allOf preserves an existing `pattern`.
    """
    if node.get("format") not in FORMAT_PATTERNS:
        return node
    output = {keyword: value for keyword, value in node.items() if keyword != "format"}
    return output | {"allOf": [*node.get("allOf", ()), {"pattern": f"^{FORMAT_PATTERNS[node['format']]}$"}]}
