"""A mistake in declaring a tool fails at once, and the error names the fix."""

import functools
import socket
from collections.abc import Callable

import pytest

from agentloop import Agent, tool
from agentloop.testing import ScriptedModel


def fine(n: int): ...
def takes_a_socket(n: int, connection: socket.socket): ...
def takes_a_function(callback: Callable[[], int]): ...
def takes_many(*numbers: int): ...
def größe(): ...


def generates():
    yield


async def generates_async():
    yield


class Shop:
    def look(self): ...

    def __call__(self):
        yield


MISTAKES = {
    "one name twice": (lambda: [fine, tool(fine)], "Two tools are named 'fine'.*name="),
    "no schema": (lambda: [takes_a_socket], "'takes_a_socket'.*'connection'.*Context"),
    "a callable parameter": (lambda: [takes_a_function], "'callback' has no JSON schema"),
    "star args": (lambda: [takes_many], r"\*numbers.*Take a list"),
    "generator": (lambda: [generates], "generator.*Return"),
    "async generator": (lambda: [generates_async], "generator.*Return"),
    "generator object": (lambda: [Shop()], "generator.*Return"),
    "unnamed lambda": (lambda: [lambda: 1], "'<lambda>'.*name="),
    "name not ASCII": (lambda: [größe], "'größe'.*ASCII"),
    "name with a space": (lambda: [tool(fine, name="a b")], "'a b'.*name="),
    "name too long": (lambda: [tool(fine, name="a" * 65)], "64"),
    "name by position": (lambda: [tool("lookup")], "not callable.*name="),
    "called by mistake": (lambda: [fine(1)], "None is not callable"),
    "no instance": (lambda: [Shop.look], "instance.method"),
    "not a list": (lambda: fine, r"tools=\[...\]"),
    "a dict": (lambda: {"fine": fine}, "'fine' is not callable"),
    "a list in the list": (lambda: [[fine]], "Unpack"),
    "declared twice": (lambda: [tool(tool(fine))], "already.*replace"),
    "settings lost": (lambda: [functools.partial(tool(fine), 1)], "Apply tool.. last"),
    "no signature": (lambda: [max], "no signature.*Wrap"),
    "zero timeout": (lambda: [tool(fine, timeout=0)], "timeout=0.*above 0"),
    "timeout as text": (lambda: [tool(fine, timeout="5")], "timeout='5'.*seconds"),
    "idempotent as text": (lambda: [tool(fine, idempotent="no")], "True, False or None, not 'no'"),
    "optional as text": (
        lambda: [tool(fine, optional="no")],
        "optional must be True or False, not 'no'",
    ),
    "description not text": (lambda: [tool(fine, description=("a", "b"))], "description.*string"),
    "approval rule": (lambda: [tool(fine, needs_approval=lambda a: 1)], "arguments, context"),
}


@pytest.mark.parametrize(("tools", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_fails_before_any_run(tools, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Agent(ScriptedModel([]), tools=tools())
