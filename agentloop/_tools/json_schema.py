"""Checks a JSON Schema, and validates values against it with errors that read like pydantic's.

Importing this module imports jsonschema, so it is done only when a tool needs it.
"""

import json
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, TypeAlias

try:
    from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import specification_with
except ImportError as error:
    raise ImportError(
        "tool(parameters=...) needs the jsonschema extra. In agentloop's folder, run: "
        'pip install ".[jsonschema]"'
    ) from error

Problem: TypeAlias = tuple[tuple[str | int, ...], str]
"""Where a value is wrong, and how."""

MISSING = "Field required"
UNEXPECTED = "Extra inputs are not permitted"

_MESSAGES = {
    "const": "Input should be {!r}",
    "minimum": "Input should be greater than or equal to {}",
    "maximum": "Input should be less than or equal to {}",
    "exclusiveMinimum": "Input should be greater than {}",
    "exclusiveMaximum": "Input should be less than {}",
    "multipleOf": "Input should be a multiple of {}",
    "minLength": "String should have at least {} characters",
    "maxLength": "String should have at most {} characters",
    "pattern": "String should match pattern '{}'",
    "minItems": "List should have at least {} items",
    "maxItems": "List should have at most {} items",
    "uniqueItems": "List should have unique items",
    "minProperties": "Object should have at least {} fields",
    "maxProperties": "Object should have at most {} fields",
    "oneOf": "Input should match exactly one of the alternatives",
}
_SAME_VALUE = "allOf", "anyOf", "oneOf", "not", "if", "then", "else"
"""The keywords whose subschemas apply to the value itself, and not to a part of it."""


class JsonSchema:
    """Raises ValueError if the schema is invalid, or refers to anything outside itself."""

    def __init__(self, schema: dict[str, Any]) -> None:
        named = isinstance(schema.get("$schema"), str)
        draft: Any = Draft202012Validator
        draft = validators.validator_for(schema, default=draft) if named else draft
        self._draft = draft
        self._specification = specification_with(draft.ID_OF(draft.META_SCHEMA))
        self._check(schema)
        # A registry with no `retrieve` function fetches nothing. jsonschema's default one would.
        registry: Registry[Any] = Registry()
        root = self._specification.create_resource(schema)
        self._check_references(schema, registry.resolver_with_root(root))
        extend: Any = validators.extend
        own = {key: value for key, value in schema.items() if key != "$schema"}  # keeps the class
        self._validator = extend(draft, {"multipleOf": _multiple_of})(own, registry=registry)

    def problems(self, value: Any) -> list[Problem]:
        return [each for error in self._validator.iter_errors(value) for each in _describe(error)]

    def _check(self, schema: Any) -> None:
        try:
            self._draft.check_schema(schema)
        except SchemaError as error:
            raise ValueError(f"at {error.json_path}, {error.message:.200}") from None

    def _check_references(self, root: Any, resolver: Any) -> None:
        done: set[int] = set()
        waiting = [(root, resolver)]

        def visit(schema: Any, resolver: Any, within: tuple[int, ...]) -> None:
            if id(schema) in within:
                raise ValueError("a $ref leads back to itself, so validation would never end")
            if not isinstance(schema, dict) or id(schema) in done:
                return
            within = (*within, id(schema))
            for reference in filter(None, map(schema.get, ("$ref", "$dynamicRef"))):
                try:
                    target = resolver.lookup(reference)
                except (Unresolvable, ValueError, TypeError, AttributeError):
                    raise ValueError(
                        f"the $ref {reference!r:.200} is not in the schema. References are never "
                        "fetched, so copy its target into $defs"
                    ) from None
                if id(target.contents) not in done:  # it may be under a key that is no keyword
                    self._check(target.contents)
                visit(target.contents, target.resolver, within)
            same_value = {id(each) for key in _SAME_VALUE for each in _listed(schema.get(key))}
            for part in self._specification.subresources_of(schema):
                if isinstance(part, dict):
                    inner = resolver.in_subresource(self._specification.create_resource(part))
                    if id(part) in same_value:
                        visit(part, inner, within)
                    else:
                        waiting.append((part, inner))
            done.add(id(schema))

        while waiting:
            visit(*waiting.pop(), ())


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[ValidationError]:
    """jsonschema divides floats, and so finds that 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("not a multiple")


def _describe(error: Any) -> Iterator[Problem]:
    """jsonschema's own messages repeat the value, which may be long or secret."""
    path, keyword, rule = tuple(error.absolute_path), error.validator, error.validator_value
    if error.context:  # no alternative fits
        # Those of another type say nothing useful, if there is one of the right type.
        other = {e.schema_path[0] for e in error.context if e.validator == "type" and not e.path}
        possible = [e for e in error.context if e.schema_path]  # not the schema `false`
        near = [e for e in possible if e.schema_path[0] not in other]
        for each in near or possible or error.context:
            yield from _describe(each)
    elif keyword == "required" and isinstance(rule, list):
        yield from (((*path, name), MISSING) for name in rule if name not in error.instance)
    elif keyword == "additionalProperties":
        names = _additional(error.instance, error.schema)
        yield from (((*path, name), UNEXPECTED) for name in names)
    elif keyword == "type":
        kinds = ["null" if kind == "null" else f"a valid {kind}" for kind in _listed(rule)]
        yield path, f"Input should be {_either(kinds)}"
    elif keyword == "enum":
        yield path, f"Input should be {_either([repr(choice) for choice in rule])}"
    elif keyword in _MESSAGES:
        if error.schema.get(strict := f"exclusive{keyword.title()}") is True:  # draft 4
            keyword = strict
        yield path, _MESSAGES[keyword].format(rule)
    elif keyword in ("dependentRequired", "dependencies", "unevaluatedProperties"):
        yield path, f"{error.message:.500}"  # these name only keys
    elif keyword is None:  # the schema `false`
        yield path, UNEXPECTED
    else:
        yield path, f"Input should satisfy {json.dumps({keyword: rule}):.500}"


def _additional(value: Mapping[str, Any], schema: Mapping[str, Any]) -> list[str]:
    named, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    return [n for n in value if n not in named and not any(re.search(p, n) for p in patterns)]


def _either(choices: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(choices[:-1]), *choices[-1:]]))
