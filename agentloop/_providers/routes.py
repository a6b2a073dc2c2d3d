"""Where each API takes requests: the paths of a plain one and of a streaming one, under a base."""

import re
from collections.abc import Callable
from typing import TypeAlias
from urllib.parse import quote

Route: TypeAlias = Callable[[str, str, str], tuple[str, str]]
"""From the base URL's path, the vendor's usual path and the model. A path may have a query."""


def chat(base: str, usual: str, model: str) -> tuple[str, str]:
    path = (base or usual) + "/chat/completions"
    return path, path


def responses(base: str, usual: str, model: str) -> tuple[str, str]:
    return base + "/responses", base + "/responses"


def azure_responses(base: str, usual: str, model: str) -> tuple[str, str]:
    return responses(base or usual, usual, model)


def messages(base: str, usual: str, model: str) -> tuple[str, str]:
    path = base.removesuffix("/v1") + "/v1/messages"
    return path, path


def gemini(base: str, usual: str, model: str) -> tuple[str, str]:
    if not re.search(r"/v\d\w*(/|$)", base):
        base += "/v1beta"
    collection, _, name = model.partition("/")
    if collection not in ("models", "tunedModels") or not name:
        collection, name = "models", model
    return _generate_content(f"{base}/{collection}/{quote(name, safe='@')}")


def converse(base: str, usual: str, model: str) -> tuple[str, str]:
    path = f"{base}/model/{quote(model, safe='')}/converse"
    return path, path + "-stream"


def vertex_gemini(base: str, usual: str, model: str) -> tuple[str, str]:
    base = _with_version(base, "v1beta1")  # v1 refuses the ids of calls
    if re.fullmatch(r"endpoints/\w+", model):  # a tuned model
        return _generate_content(f"{base}/{model}")
    return _generate_content(f"{base}/publishers/google/models/{quote(model, safe='@')}")


def vertex_claude(base: str, usual: str, model: str) -> tuple[str, str]:
    path = f"{_with_version(base, 'v1')}/publishers/anthropic/models/{quote(model, safe='@')}"
    return path + ":rawPredict", path + ":streamRawPredict"


def _generate_content(model: str) -> tuple[str, str]:
    return model + ":generateContent", model + ":streamGenerateContent?alt=sse"


def _with_version(base: str, version: str) -> str:
    """Each publisher needs its own version of Vertex's API, so one base URL serves them all."""
    start, projects, rest = base.partition("/projects/")
    return re.sub(r"/v1(beta1)?$", "", start) + f"/{version}{projects}{rest}"
