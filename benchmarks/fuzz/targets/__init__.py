"""What is fuzzed, by the module that has it.

Each module has `TARGETS`, which maps a name to a function and its seeds' function. The function
takes bytes, may be async, and raises only if the library misbehaved.
"""

_NAMES = {
    "replies": "openai-chat openai anthropic gemini bedrock sse aws-frames headers",
    "model_output": "prose partial-json arguments schemas",
    "requests": "vercel ag-ui chat-request cursors",
    "stored": "dumps records",
    "errors": "redaction verdicts",
    "mcp_servers": "mcp",
}
MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
