"""`OutputType`: gives a type's JSON Schema, and parses a reply as that type."""

from functools import lru_cache
from typing import Any

from pydantic_core import ValidationError

from agentloop._retry.embedded_json import embedded_json
from agentloop._types.schemas import adapter_and_schema, problems


class OutputType:
    """A check that accepts text which contains a value of the type."""

    def __init__(self, annotation: Any) -> None:
        try:
            self._adapter, self.schema = adapter_and_schema(annotation)
        except TypeError as error:
            raise TypeError(
                f"{annotation!r} cannot be an output type: {error}. Use a pydantic model, a "
                "dataclass or a JSON-compatible type, or give Ladder a function of the text."
            ) from None

    async def __call__(self, text: str) -> Any:
        text = text.encode(errors="replace").decode().removeprefix("\ufeff").strip()
        try:
            return self._adapter.validate_json(text)
        except ValidationError as error:
            errors = [error.with_traceback(None)]
        failed_at = 0
        for candidate in await embedded_json(text):
            if failed_at and text.rfind(candidate) < failed_at:
                continue  # do not accept an earlier example or draft in place of a wrong answer
            try:
                return self._adapter.validate_json(candidate)
            except ValidationError as error:
                errors.append(error.with_traceback(None))
                if self._looks_like_answer(candidate):
                    failed_at = text.rfind(candidate)
        parsed = [
            e for e in errors if e.error_count() > 1 or e.errors()[0]["type"] != "json_invalid"
        ]
        try:
            return self._adapter.validate_python(text)  # an enum's value or a date, unquoted
        except ValidationError:
            pass
        # errors[0] is for the whole text. The error for a JSON-like piece is more useful.
        most_useful = parsed[0] if parsed else errors[min(1, len(errors) - 1)]
        raise ValueError(f"the reply must be JSON of the requested shape. {problems(most_useful)}")

    def _looks_like_answer(self, candidate: str) -> bool:
        if self.schema.get("type") == "array":
            return candidate.startswith("[")
        names = self.schema.get("properties", ())
        return candidate.startswith("{") and any(f'"{name}"' in candidate for name in names)


def output_type_of(annotation: Any) -> OutputType:
    return (
        _cached_output_type(annotation) if isinstance(annotation, type) else OutputType(annotation)
    )


_cached_output_type = lru_cache(maxsize=256)(OutputType)
