"""A hypothesis strategy for valid histories, including every awkward kind of content."""

from hypothesis import strategies as st

from agentloop import (
    AssistantMessage,
    Document,
    Image,
    ProviderState,
    ToolCall,
    ToolResult,
    ToolResultMessage,
    UserMessage,
)

PNG = Image(b"\x89PNG\r\n\x1a\n" + bytes(8))
PDF = Document(b"%PDF-1.4 tiny", name="report.pdf")

texts = st.sampled_from(["", " \n", "ok", "a\0b", "half \ud83d", "é😀\u2028", '"}]\\']) | st.text(
    max_size=12
)
words = texts.filter(str.strip)
media = st.sampled_from(
    [
        PNG,
        PDF,
        Image(url="https://example.com/cat.png"),
        Image(b"BM", media_type="image/bmp"),
        Document(url="https://example.com/report.pdf"),
        Document(b"a,b\r\n1,\xff", media_type="text/csv"),
        Document(b"PK", media_type="application/zip"),
    ]
)
names = st.sampled_from(["lookup", "move_mouse", "functions.look up", "9lives", "", "é" * 90])
server_ids = st.sampled_from([None, "", "call_0", "abcDEF123", "functions.lookup:0", "x" * 40])
arguments = st.dictionaries(
    texts, st.none() | st.integers() | texts | st.lists(texts, max_size=2), max_size=2
)
prompts = st.builds(
    UserMessage,
    words | st.tuples(texts, media) | st.tuples(words, texts),
    internal=st.booleans(),
)
states = st.none() | st.builds(
    ProviderState,
    provider=st.sampled_from(["acme", "other"]),
    model=st.just("m"),
    data=st.sampled_from([None, {"from": "another release"}]),
)


@st.composite
def steps(draw, number):
    """A message with tool calls, and its results in any order."""
    calls = []
    for index in range(draw(st.integers(1, 3))):
        malformed = draw(st.sampled_from([None, None, '{"city": "Os', "[1]"]))
        stem = draw(st.sampled_from(["call_", "a b.é", "y" * 70]))
        calls.append(
            ToolCall(
                id=f"{stem}{number}_{index}",
                name=draw(names),
                arguments={} if malformed else draw(arguments),
                malformed=malformed,
                provider_id=draw(server_ids),
            )
        )
    results = [
        ToolResult(
            tool_call_id=call.id,
            tool=call.name,
            content=draw(texts | st.lists(texts | media, max_size=3)),
            is_error=draw(st.booleans()),
        )
        for call in draw(st.permutations(calls))
    ]
    reply = AssistantMessage(
        draw(texts), tool_calls=calls, thinking=draw(texts), state=draw(states)
    )
    return [reply, ToolResultMessage(results)]


@st.composite
def histories(draw, max_turns=7):
    """Valid by `check_history`, and with at least one prompt. It may start or end on a reply."""
    answers = st.builds(AssistantMessage, texts, state=states)
    turns = [
        draw(steps(number) | st.tuples(prompts) | st.tuples(answers))
        for number in range(draw(st.integers(0, max_turns)))
    ]
    turns.insert(draw(st.integers(0, len(turns))), [draw(prompts)])
    return [message for turn in turns for message in turn]
