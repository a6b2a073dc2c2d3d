"""A tool that returns has succeeded, whatever it returns."""

import io
import itertools
import json
import math
import uuid
from dataclasses import dataclass
from datetime import date
from typing import Any

import pytest
from pydantic import BaseModel, Field, SecretStr

from agentloop import Image, tool
from tests.loop.scripts import playing, result_of

ID = "65f1c2a9e4b0a1d2c3e4f5a6"
PHOTO = Image(b"\xff\xd8\xff")


class ObjectId:
    __slots__ = ("__id",)

    def __init__(self):
        self.__id = bytes.fromhex(ID)

    def __str__(self):
        return self.__id.hex()


class InsertResult:
    def __repr__(self):
        return f"InsertResult({ID!r})"


class Record:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    @property
    def lazy(self):
        raise AssertionError("a property may query the database")


class Slotted:
    __slots__ = ("_state", "id", "unset")

    def __init__(self):
        self.id, self._state = 7, "internal"


class BadRepr:
    def __repr__(self):
        raise RuntimeError


class BadIteration:
    def __iter__(self):
        yield 1
        raise ValueError("gone")


class BadMapping(dict):
    def items(self):
        raise RuntimeError


class UnboundProxy:
    def __getattribute__(self, name):
        raise RuntimeError


class Upload(BaseModel):
    id: Any
    digest: bytes
    key: SecretStr = SecretStr("hunter2")
    internal: str = Field("no", exclude=True)


@dataclass
class Page:
    rows: Any


def cycle():
    value = {"id": 1}
    value["self"] = value
    return value


def related_rows():
    customer = Record(name="Ada", _sa_instance_state=object())
    customer.orders = [Record(id=1, due=date(2030, 1, 2), customer=customer)]
    return customer


SHOWN = {
    "id": (lambda: {"_id": ObjectId(), "n": 1}, {"_id": ID, "n": 1}),
    "repr only": (InsertResult, f"InsertResult('{ID}')"),
    "bare object": (lambda: [1, object()], [1, "<object>"]),
    "binary": (lambda: {"a": b"\xff\xfe"}, {"a": "<2 bytes, base64: //4=>"}),
    "cycle": (cycle, {"id": 1, "self": "<circular reference>"}),
    "shared is no cycle": (lambda: [[ObjectId()]] * 2, [[ID], [ID]]),
    "infinity": (lambda: [math.inf], [math.inf]),
    "huge integer": (lambda: [10**5000], ["1" + "0" * 5000]),
    "enormous integer": (lambda: 1 << 10**7, "<an integer of 10,000,001 bits>"),
    "repr raises": (lambda: {"a": BadRepr(), "b": 2}, {"a": "<BadRepr>", "b": 2}),
    "iteration raises": (BadIteration, [1, "<the rest could not be read: ValueError: gone>"]),
    "items raises": (lambda: [BadMapping(a=1), 2], ["<BadMapping>", 2]),
    "everything raises": (lambda: [UnboundProxy(), 2], ["<UnboundProxy>", 2]),
    "generator": (lambda: Page(n for n in (1, ObjectId())), {"rows": [1, ID]}),
    "slots": (Slotted, {"id": 7}),
    "keys": (
        lambda: {(1, 2): 0, uuid.UUID(int=0): 1, ObjectId(): 2, ObjectId(): 3},
        {"[1,2]": 0, str(uuid.UUID(int=0)): 1, ID: 2, f"{ID} (4)": 3},
    ),
    "ORM rows": (
        related_rows,
        {
            "name": "Ada",
            "orders": [{"id": 1, "due": "2030-01-02", "customer": "<circular reference>"}],
        },
    ),
    "model": (
        lambda: Upload(id=ObjectId(), digest=b"\xff"),
        {"id": ID, "digest": "<1 bytes, base64: /w==>", "key": "**********"},
    ),
}


@pytest.mark.parametrize(("make", "shown"), SHOWN.values(), ids=SHOWN)
async def test_a_value_that_json_cannot_represent_is_a_success(make, shown):
    async def insert():
        return make()

    result = await result_of(tool(insert, idempotent=False))
    assert not result.is_error
    assert json.loads(result.content) == shown


@pytest.mark.parametrize("sync", [True, False], ids=["sync", "async"])
async def test_a_proxy_that_raises_on_every_access_is_a_success(sync):
    def insert():
        return UnboundProxy()

    async def insert_async():
        return UnboundProxy()

    assert (await result_of(insert if sync else insert_async)).content == '"<UnboundProxy>"'


async def test_nan_is_shown():
    assert (await result_of(playing({"mean": math.nan}))).content == '{"mean":NaN}'


async def test_an_endless_or_very_deep_value_is_cut_with_a_note():
    endless = (await result_of(playing({"ids": itertools.count()}))).content
    assert endless.startswith('{"ids":[0,1,2,') and endless.endswith('"<the rest is left out>"]}')

    deep = []
    for _ in range(100_000):
        deep = [deep]
    assert "<nested too deeply>" in (await result_of(playing(deep))).content


async def test_an_image_inside_a_value_is_attached():
    result = await result_of(playing({"shot": PHOTO}))
    assert result.content == ('{"shot":"<attachment 1: image/jpeg>"}', PHOTO)


async def test_an_object_shows_no_private_attribute_or_credential():
    class Session:
        def __init__(self):
            self._password, self._state = "hunter2", "hunter3"

        def __repr__(self):
            return f"Session(ada/{self._password}, _state={self._state})"

    @dataclass
    class Settings:
        region: str = "north"
        _note: str = "hunter2"

    client = Record(
        host="db.example",
        _internal="hunter2",
        api_key="hunter2",
        accessToken="hunter2",
        password_hash=b"hunter2",
        url="postgres://ada:hunter2@db.example/shop",
        headers={"Authorization": "hunter2", "Accept": "text/csv"},
        login=Session(),
        settings=Settings(),
    )
    shown = (await result_of(playing(client))).content
    assert "hunter" not in shown
    assert all(word in shown for word in ("db.example/shop", "text/csv", "Session(ada", "north"))


async def test_a_stream_or_client_inside_an_object_is_not_read():
    class Cache:
        def keys(self):
            used.append("keys")

    used, stream = [], io.StringIO("unread")
    await result_of(playing(Record(stream=stream, cache=Cache())))
    assert (stream.read(), used) == ("unread", [])


async def test_a_dict_is_shown_whole_even_beside_an_object():
    result = await result_of(playing({"token": "abc", "id": ObjectId()}))
    assert json.loads(result.content) == {"token": "abc", "id": ID}
