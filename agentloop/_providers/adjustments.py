"""Works out which setting a provider refused, so that the request can be resent without it."""

import re
import zlib
from collections.abc import Iterator, Mapping

from agentloop._types.calls import CallArgs
from agentloop._types.exceptions import ModelError

STATE = "state"
"""Replayed state is refused for one history, not for a model, so it is never remembered."""

_REFUSED = re.compile(
    r"unsupported|support|deprecated|unknown|unrecogni[sz]ed|unexpected|not (be )?"
    r"(allowed|permitted|enabled|available|compatible|accepted|used|combined|specified|set)"
    r"|extra.(inputs|forbidden)|cannot|can't|may only|only be|incompatible|removed|no longer"
)
_STATE = re.compile(
    r"bound to a different conversation|invalid .?signature|thought.?signature|thinking.{0,3} block"
    r"|encrypted.content.{0,200}(verif|decrypt)|invalid_encrypted_content|item .{0,200}\brs_"
    r"|item '?rs_|messages.{0,120}reasoning.{0,80}(unsupported|not permitted|not allowed)"
)
# These options protect the user's data, so they are never dropped.
_SAFEGUARDS = {"provider", "store", "inference_geo", "safetySettings", "safety_settings"}


class SettingRefused(ModelError):
    """The request may succeed if it is resent at once without `setting`."""

    setting = ""


def setting_key(name: str, value: object) -> str:
    """Identify a setting together with its value, because another value may be accepted."""
    return f"{name}#{zlib.crc32(ascii(value).encode()):08x}"


def temperature_setting(args: CallArgs) -> str:
    """Some models refuse a temperature only while they think."""
    return f"temperature with effort={args.effort}" if args.effort else "temperature"


def suspected_settings(text: str, args: CallArgs, options: Mapping[str, object]) -> Iterator[str]:
    """The settings that a lower-case error text may refer to, most likely first."""

    def mentions(pattern: str) -> bool:
        return re.search(pattern, text) is not None

    if _STATE.search(text) and any(getattr(message, "state", None) for message in args.messages):
        yield STATE
    if args.output_schema is not None and mentions(
        r"response.?format|json.?schema|text\.format|output.?format|output_config\.format"
        r"|response.?mime.?type|structured output|json mode|grammar|schema is too complex"
    ):
        yield setting_key("output_schema", args.output_schema)
    if args.max_tokens is None and mentions(r"max_tokens: \d+ > \d+"):
        yield "default_max_tokens"
    if args.effort and mentions(r"reasoning\.summary|reasoning summar"):
        yield "reasoning_summary"
    if args.effort and mentions(r"thinking.?budget|budget \d+ is invalid"):
        yield f"effort={args.effort}"
    if not _REFUSED.search(text):
        return
    if args.temperature is not None and mentions(r"temperature|sampling param"):
        yield temperature_setting(args)
    for name, value in options.items():
        if name not in _SAFEGUARDS and mentions(_option_pattern(name)):
            yield setting_key(name, value)
    if args.tool_choice not in (None, "auto", "none") and mentions(r"tool.?choice|forced tool"):
        yield "tool_choice"
    if args.tools and mentions(r"tools with reasoning_effort"):
        yield "reasoning_with_tools"
    if args.effort and mentions(r"effort|thinking|reasoning"):
        yield f"effort={args.effort}"
    if (
        args.max_tokens is not None
        and mentions(r"max_(completion_)?tokens")
        and not mentions("too large|at most")
    ):
        yield "max_tokens_field"
    if args.instructions and mentions(
        r"'system'|system (role|message)|(developer|system) instruction"
    ):
        yield "system_role"
    if mentions(r"stream_options|include_usage"):
        yield "stream_options"
    if mentions(r"cache_control"):
        yield "cache_control"
    if mentions(r"encrypted.content|'include'"):
        yield "encrypted_content"


def _option_pattern(option: str) -> str:
    """An option whose name is an ordinary word, such as `user`, must be quoted as a field."""
    name = re.escape(option.lower())
    if not re.fullmatch("[a-z]+", option):
        return rf"\b{name}\b"
    field = r"\(in|param(eter)?s?:?|arguments?( supplied)?:?|fields?:?|property:?"
    return rf"""["'`]{name}["'`.]|({field}) {name}\b|\b{name}(:| is not| is unsupported)"""
