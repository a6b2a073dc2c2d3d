"""Builds a type's validator and JSON Schema, and describes validation errors."""

from functools import cache
from typing import TYPE_CHECKING, Any

from pydantic_core import SchemaError, ValidationError

if TYPE_CHECKING:
    from pydantic import TypeAdapter
    from pydantic.json_schema import GenerateJsonSchema

MAX_PROBLEMS = 20
_MAX_READABLE = 10_000
"""pydantic lists all of its errors or none, and more than these would stall the event loop."""


def adapter_and_schema(annotation: Any) -> "tuple[TypeAdapter[Any], dict[str, Any]]":
    """Raises TypeError if JSON cannot describe the type."""
    # pydantic takes longer to import than the rest of agentloop, and may not be needed.
    from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter

    try:
        adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        return adapter, adapter.json_schema(schema_generator=_generator())
    except (PydanticUserError, PydanticUndefinedAnnotation, SchemaError) as error:
        raise TypeError(str(error).split("\n")[0].split(". ")[0].rstrip(".")) from None


@cache
def _generator() -> "type[GenerateJsonSchema]":
    from pydantic.json_schema import GenerateJsonSchema

    class WithoutTitles(GenerateJsonSchema):
        ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

        def field_title_should_be_set(self, schema: Any) -> bool:
            return False  # a title repeats the field's name, and costs tokens at every step

    return WithoutTitles


def problems(error: ValidationError) -> str:
    """Describe each validation error and its location, for the model."""
    if (count := error.error_count()) > _MAX_READABLE:
        return f"{count:,} values do not match the schema"
    faults = error.errors(include_url=False, include_input=False, include_context=False)
    lines = [
        f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" if fault["loc"] else fault["msg"]
        for fault in faults[:MAX_PROBLEMS]
    ]
    if len(faults) > MAX_PROBLEMS:
        lines.append(f"and {len(faults) - MAX_PROBLEMS} more")
    return "; ".join(lines)
