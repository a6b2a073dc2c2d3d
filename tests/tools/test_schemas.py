import functools
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from agentloop import Agent, Context, Tool, ToolCall, tool
from agentloop.testing import ScriptedModel


def schema(required=(), /, **properties):
    return {"type": "object", "properties": properties} | (
        {"required": required} if required else {}
    )


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
ORDER = schema(["id"], id=INTEGER, note=STRING, tags={"type": "array", "items": STRING})


async def run(declared, *calls, deps=None):
    step = [ToolCall(name=declared.name, arguments=arguments) for arguments in calls]
    return await Agent(ScriptedModel([step, "done"]), tools=[declared]).run("?", deps=deps)


async def outcome(parameters, arguments):
    """What the function got, or what the model was told."""
    got = []
    declared = tool(lambda **given: got.append(given), name="t", parameters=parameters)
    (result,) = (await run(declared, arguments)).messages[2].results
    assert result.error_type == (None if got else "InvalidArguments")
    return got[0] if got else result.content


async def test_the_function_gets_keywords_and_a_context_that_the_model_cannot_set():
    @tool(parameters=ORDER)
    async def find(context: Context, id: "NotImported", **rest):  # noqa: F821
        """Find an order."""
        return [context.deps, id, rest]

    result = await run(find, {"id": 7, "note": "a", "context": "mine"}, deps="deps")
    assert result.messages[2].results[0].content == '["deps",7,{"note":"a"}]'
    assert (find.parameters, find.description) == (ORDER, "Find an order.")


async def test_methods_and_partials_work_and_bound_keywords_stay_bound():
    class Shop:
        @tool(parameters=ORDER)
        def find(self, **arguments):
            return arguments

    def call(path, **arguments):
        return path

    assert (await run(Shop().find, {"id": 1})).messages[2].results[0].content == '{"id":1}'
    bound = tool(functools.partial(call, path="/orders"), parameters=ORDER)
    assert (await run(bound, {"id": 1, "path": "/x"})).messages[2].results[0].content == "/orders"


@pytest.mark.parametrize(
    ("rule", "value", "told"),
    [
        (INTEGER, "secret", "x: Input should be a valid integer"),
        (INTEGER, True, "x: Input should be a valid integer"),
        ({"enum": ["a", "b", "c"]}, "secret", "x: Input should be 'a', 'b' or 'c'"),
        ({"minimum": 1}, 0, "x: Input should be greater than or equal to 1"),
        ({"maxLength": 2}, "secret", "x: String should have at most 2 characters"),
        ({"pattern": "^a{2}$"}, "secret", "x: String should match pattern '^a{2}$'"),
        ({"multipleOf": 0.01}, 0.015, "x: Input should be a multiple of 0.01"),
        ({"items": ORDER}, [{"id": 1}, {}], "x.1.id: Field required"),
        ({"additionalProperties": False}, {"a": 1}, "x.a: Extra inputs are not permitted"),
        ({"additionalProperties": False}, {"\ud800": 1}, "x.?: Extra inputs are not permitted"),
        ({"anyOf": [{"type": "null"}, ORDER]}, {}, ": x.id: Field required."),
        ({"anyOf": [False, INTEGER]}, "secret", "x: Input should be a valid integer"),
        ({"oneOf": [{}, STRING]}, "secret", "x: Input should match exactly one"),
        ({"not": STRING}, "secret", 'x: Input should satisfy {"not": {"type": "string"}}'),
    ],
)
async def test_the_model_is_told_where_and_why_without_the_value(rule, value, told):
    message = await outcome(schema(x=rule), {"x": value})
    assert told in message
    assert "secret" not in message


async def test_errors_read_as_they_do_for_type_hints():
    def t(id: int, note: str): ...

    strict = schema(["id", "note"], id=INTEGER, note=STRING) | {"additionalProperties": False}
    hinted = (await run(tool(t), {"other": 1})).messages[2].results[0].content
    given = await outcome(strict, {"other": 1})
    assert sorted(given.replace(";", ".").split()) == sorted(hinted.replace(";", ".").split())


async def test_numbers_are_read_as_json_means_them():
    got = await outcome(schema(n=INTEGER, price={"multipleOf": 0.01}), {"n": 7.0, "price": 19.99})
    assert repr(got) == "{'n': 7, 'price': 19.99}"


async def test_calls_are_repaired():
    written = {"id": "7", "note": None, "tags": '["a", 1]'}
    assert await outcome(ORDER, written) == {"id": 7, "tags": ["a", "1"]}


async def test_a_function_that_changes_its_arguments_leaves_the_history_alone():
    declared = tool(lambda id, tags, note="": tags.clear(), name="t", parameters=ORDER)
    result = await run(declared, {"id": 1, "tags": ["a"]})
    assert result.messages[1].tool_calls[0].arguments["tags"] == ["a"]


async def test_named_parameters_get_defaults_and_limit_what_the_schema_leaves_open():
    def t(a, b, c=3):
        return [a, b, c]

    declared = tool(t, parameters=schema(a=INTEGER, b={"default": 2}, c=INTEGER))
    good, bad = (await run(declared, {"a": 1}, {"d": 4})).messages[2].results
    assert good.content == "[1,2,3]"
    assert "a: Field required; d: Extra inputs are not permitted" in bad.content


async def test_only_valid_and_distinct_calls_are_held_for_approval():
    def pay(id, note="", tags=()): ...

    declared = tool(
        pay,
        parameters=ORDER,
        idempotent=False,
        needs_approval=lambda arguments, context: arguments["id"] > 5 and not arguments["note"],
    )
    result = await run(declared, {"id": "9"}, {"id": 9, "note": ""}, {"id": "x"}, {"id": 1})
    assert [call.arguments for call in result.pending] == [{"id": 9}]
    errors = [each.error_type for each in result.messages[2].results]
    assert errors == ["Skipped", "InvalidArguments", None]


async def test_an_external_tool_needs_no_parameters_of_its_own():
    declared = tool(lambda: None, name="t", parameters=ORDER, external=True)
    result = await run(declared, {"id": "7"}, {})
    assert [call.arguments for call in result.pending] == [{"id": 7}]


async def test_local_references_and_older_drafts_work():
    tree = schema(size={"$ref": "#/definitions/size"}, child={"$ref": "#"}) | {
        "$schema": "http://json-schema.org/draft-04/schema#",
        "definitions": {"size": {"minimum": 0, "exclusiveMinimum": True}},
    }
    assert "child.size: Input should be greater than 0" in await outcome(
        tree, {"child": {"size": 0}}
    )


@pytest.mark.parametrize("wrappers", range(2, 8))
async def test_arguments_too_deep_to_validate_go_back_to_the_model(wrappers):
    child, value = {"$ref": "#"}, {}
    for _ in range(wrappers):
        child = {"allOf": [child]}
    for _ in range(199):
        value = {"child": value}
    assert "nested too deeply" in await outcome(schema(child=child), value)


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        (schema(a={"type": "int"}), r"at \$.properties.a.type"),
        (schema(a={"pattern": "("}), "regex"),
        ({"required": "a"}, r"at \$.required"),
        ({"$schema": 7}, "7 is not of type"),
        ({"type": "array"}, 'must be "object"'),
        (schema(a={"default": {1}}), "not a JSON value"),
        (schema(a={"$ref": "#/$defs/gone"}), "is not in the schema"),
        (schema(a={"$ref": "#/parts/a"}) | {"parts": {"a": {"type": "int"}}}, "'int'"),
        ({"anyOf": [{"$ref": "#"}]}, "leads back to itself"),
    ],
)
def test_an_invalid_schema_fails_at_declaration(parameters, words):
    with pytest.raises(ValueError, match=f"Tool 't' has an invalid JSON Schema: .*{words}"):
        tool(lambda **arguments: None, name="t", parameters=parameters)


def takes_context(note: Context, **arguments): ...


@pytest.mark.parametrize(
    ("function", "parameters", "words"),
    [
        (lambda arguments: None, ORDER, "does not take it"),
        (lambda user, **arguments: None, ORDER, "needs 'user'"),
        (takes_context, ORDER, "uses that name for its Context"),
        (lambda: None, "{}", "as a dict"),
    ],
)
def test_a_function_that_does_not_fit_fails_at_declaration(function, parameters, words):
    with pytest.raises(TypeError, match=words):
        tool(function, name="t", parameters=parameters)


def test_a_reference_is_never_fetched(tmp_path):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    (file := tmp_path / "a.json").write_text("{}")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.json"
        for parameters in (
            schema(a={"$ref": url}),
            schema(a={"$dynamicRef": url}),
            schema(a={"$ref": "b.json"}) | {"$id": url},
            schema(a={"$ref": file.as_uri()}),
        ):
            with pytest.raises(ValueError, match="never fetched"):
                tool(lambda a: None, name="t", parameters=parameters)
        tool(lambda: None, name="t", parameters={"$schema": url})
        server.shutdown()
    assert requests == []


async def test_the_tool_class_still_passes_one_unvalidated_dict():
    declared = Tool(name="t", function=lambda arguments: arguments, parameters=ORDER)
    assert (await run(declared, {"a": 1})).messages[2].results[0].content == '{"a":1}'


def test_jsonschema_is_imported_only_for_a_tool_that_needs_it():
    program = (
        "import sys; sys.modules['jsonschema'] = None; from agentloop import tool;"
        "print(tool(lambda a: a, name='t').name); tool(lambda: 1, name='t', parameters={})"
    )
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.stdout == "t\n"
    assert ran.stderr.endswith('pip install ".[jsonschema]"\n')
