"""Checking a request against the types in its vendor's SDK, unknown fields included."""

import collections.abc
import functools
import json
import types
import typing

import typing_extensions

from tests.providers import aws


def check(api, body):
    if api == "bedrock":
        return aws.check(body | {"modelId": "m"}, "ConverseRequest")
    if api == "gemini":
        return _check_gemini(body)
    if api == "anthropic":
        from anthropic.types import message_create_params as params

        # The SDK describes a later version of the API, which has no sampling fields.
        body = {name: value for name, value in body.items() if name != "temperature"}
        shape = params.MessageCreateParams
    elif api == "openai":
        from openai.types.responses.response_create_params import ResponseCreateParams as shape
    else:
        from openai.types.chat.completion_create_params import CompletionCreateParams as shape
    assert fits(body, shape), f"The SDK's types do not allow {json.dumps(body)[:3000]}"
    return None


def _check_gemini(body):
    from google.genai import types as gemini

    shapes = {
        "contents": gemini.Content,
        "systemInstruction": gemini.Content,
        "tools": gemini.Tool,
        "toolConfig": gemini.ToolConfig,
        "generationConfig": gemini.GenerationConfig,
    }
    for name, value in body.items():
        for each in value if isinstance(value, list) else [value]:
            shapes[name].model_validate_json(json.dumps(each))  # these forbid unknown fields


@functools.cache
def _fields(shape):
    hints = typing_extensions.get_type_hints(shape, include_extras=True)
    required = {n for n, hint in hints.items() if typing.get_origin(hint) is typing.Required}
    return hints, required


def fits(value, shape):
    origin, inner = typing.get_origin(shape), typing.get_args(shape)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return fits(value, inner[0])
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, member) for member in inner)
    if origin in (typing.Literal, typing_extensions.Literal):
        return value in inner
    if typing_extensions.is_typeddict(shape):
        hints, required = _fields(shape)
        return (
            isinstance(value, dict)
            and required <= value.keys() <= hints.keys()
            and all(fits(value[name], hints[name]) for name in value)
        )
    if origin in (dict, collections.abc.Mapping):
        return isinstance(value, dict) and all(fits(each, inner[1]) for each in value.values())
    if origin is not None:
        return isinstance(value, list) and all(fits(each, inner[0]) for each in value)
    return shape is object or (isinstance(shape, type) and isinstance(value, shape))
