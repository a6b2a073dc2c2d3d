"""Finds the values in a call's arguments that have the wrong type for the tool's JSON Schema.

It runs no user code, and reads only what a schema says about types. Where a schema allows several
alternatives, a value is wrong only if every alternative forbids its type.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

Path: TypeAlias = tuple[str | int, ...]
_Schema: TypeAlias = Mapping[str, Any]

_TYPES: dict[str, set[type]] = {
    "string": {str},
    "integer": {int},
    "number": {int, float},
    "boolean": {bool},
    "null": {type(None)},
    "array": {list},
    "object": {dict},
}
_ANY_TYPE = set[type]().union(*_TYPES.values())
_ANYTHING: _Schema = {}


class Mismatch(NamedTuple):
    path: Path
    value: Any
    expected: "Expected"


class Expected:
    """What one position in the arguments allows: a value that fits any of `alternatives`."""

    def __init__(self, index: "SchemaTypes", schemas: list[_Schema], optional: bool) -> None:
        self._index = index
        self.alternatives = [each for schema in schemas for each in index.alternatives(schema)]
        self.optional = optional
        """This is a named field that may be left out."""
        self.types = set[type]().union(*map(_types_of, self.alternatives))
        self._objects = [each for each in self.alternatives if dict in _types_of(each)]
        self._arrays = [each for each in self.alternatives if list in _types_of(each)]
        self._scalars = self.types - {list, dict}
        texts = [each for each in self.alternatives if str in _types_of(each)]
        if self.types - self._scalars and all(_choices(t) or "format" in t for t in texts):
            self._scalars.discard(str)  # in Literal["all"] | list[str], '["a"]' is not text
        self._children: dict[str | int | None, Expected] = {}
        self._keys = {name for each in self._objects for name in each.get("properties") or ()}
        self._keys.update(*(range(len(each.get("prefixItems") or ())) for each in self._arrays))

    def check(self, value: Any, path: Path, found: list[Mismatch]) -> None:
        kind = type(value)
        if kind is dict and self._objects:
            chosen = self if len(self._objects) == 1 else self._narrowed(value)
            chosen._check_members(value.items(), None, path, found)
        elif kind is list and self._arrays:
            self._check_members(enumerate(value), -1, path, found)
        elif kind is str and str in self.types and not value.lstrip().startswith(("[", "{")):
            return
        elif not (kind is float and int in self.types and value.is_integer()):
            found.append(Mismatch(path, value, self))

    def _check_members(
        self, members: Iterable[tuple[Any, Any]], other: Any, path: Path, found: list[Mismatch]
    ) -> None:
        """`other` stands for every key that the schema does not name, which bounds the cache."""
        for key, member in members:
            slot = key if key in self._keys else other
            child = self._children.get(slot) or self._child(slot)
            if type(member) not in child._scalars and child.alternatives != [_ANYTHING]:
                child.check(member, (*path, key), found)

    def _child(self, key: str | int | None) -> "Expected":
        if isinstance(key, int):
            schemas, optional = [_item(each, key) for each in self._arrays], False
        else:
            schemas = [_property(each, key) for each in self._objects]
            optional = key is not None and not any(key in _required(o) for o in self._objects)
        child = self._children[key] = self._index.expected(schemas, optional)
        return child

    def _narrowed(self, value: dict[str, Any]) -> "Expected":
        """The members of a union that the object can be, judging by its keys and its tag."""
        possible = [each for each in self._objects if _can_be(value, each)]
        return self._index.expected(possible, False) if possible else self


class SchemaTypes:
    """One tool's schema. Each part is read when a call first reaches it, and then cached."""

    def __init__(self, root: _Schema) -> None:
        self._root = root
        self._alternatives: dict[int, list[_Schema]] = {}
        self._expected: dict[tuple[int, ...], Expected] = {}
        self._arguments = self.expected([root], False)

    def mismatches(self, arguments: dict[str, Any]) -> list[Mismatch]:
        found: list[Mismatch] = []
        self._arguments.check(arguments, (), found)
        return found

    def expected(self, schemas: list[_Schema], optional: bool) -> Expected:
        unique = {id(schema): schema for schema in schemas}
        key = optional, *sorted(unique)
        if key not in self._expected:
            self._expected[key] = Expected(self, list(unique.values()), optional)
        return self._expected[key]

    def alternatives(self, schema: Any) -> list[_Schema]:
        """The schema with its references and unions expanded. What it cannot read allows all."""
        if not isinstance(schema, Mapping):
            return [_ANYTHING]
        if id(schema) not in self._alternatives:
            self._alternatives[id(schema)] = [_ANYTHING]  # for a schema that refers to itself
            parts = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf") or []
            if "$ref" in schema:
                parts = [self._follow(schema["$ref"])]
            own = {k: v for k, v in schema.items() if k not in ("anyOf", "oneOf", "allOf", "$ref")}
            merged: list[_Schema] = [
                {**each, **own, "required": [*_required(each), *_required(own)]}
                for part in parts
                for each in self.alternatives(part)
            ]
            self._alternatives[id(schema)] = merged if 0 < len(merged) <= 256 else [schema]
        return self._alternatives[id(schema)]

    def _follow(self, reference: str) -> Any:
        start, *steps = reference.split("/")
        target: Any = self._root if start == "#" else None
        for step in steps:
            target = target.get(step) if isinstance(target, Mapping) else None
        return target


def _types_of(schema: _Schema) -> set[type]:
    names = schema.get("type")
    if names is None:
        return {type(choice) for choice in _choices(schema)} or _ANY_TYPE
    names = [names] if isinstance(names, str) else [*names]
    names += ["null"] if schema.get("nullable") else []
    return set[type]().union(*(_TYPES.get(name, _ANY_TYPE) for name in names))


def _choices(schema: _Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema.get("enum") or []


def _required(schema: _Schema) -> list[str]:
    names = schema.get("required")
    return names if isinstance(names, list) else []


def _property(schema: _Schema, name: str | None) -> Any:
    other = None if "patternProperties" in schema else schema.get("additionalProperties")
    return (schema.get("properties") or {}).get(name, other)


def _item(schema: _Schema, index: int) -> Any:
    prefix = schema.get("prefixItems") or ()
    return prefix[index] if 0 <= index < len(prefix) else schema.get("items")


def _can_be(value: dict[str, Any], schema: _Schema) -> bool:
    fields = schema.get("properties") or {}
    return all(name in value for name in _required(schema)) and all(
        member in choices
        for name, member in value.items()
        if isinstance(member, str) and (choices := _choices(fields.get(name) or _ANYTHING))
    )
