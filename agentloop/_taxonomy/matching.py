"""Matches what a chain of exceptions says, in signs and in words, against the rules."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import islice
from typing import NamedTuple

from agentloop._taxonomy.addresses import URL
from agentloop._taxonomy.arguments import Arguments
from agentloop._taxonomy.evidence import Sign
from agentloop._taxonomy.phrases import LOOK_ALIKES, VOCABULARY
from agentloop._taxonomy.rules import RULES, Rule
from agentloop._taxonomy.safe_access import regex

Reading = tuple[Sequence[Sign], str]
"""The signs and the plain words of one exception."""

_N = r"(40\d|41\d|42\d|43[1-3]|451|50[0-47]|52\d)(?![\w%]|[.,:/-]\d)"
_REASON = (
    r"(?:(?:client|server) error|bad (?:request|gateway)|unauthori[sz]ed|payment required|forbidden"
    r"|not found|conflict|unprocessable|too many requests|internal server|service unavailable"
    r"|gateway time|request time|proxy auth)"
)
_END = r"(?= ?(?:$|[\n.,:;{(\[)\]\"'-]|from\b|for\b|error\b))"
_LABELLED_STATUS = (
    r"(?i)\b(?:http(?:/[\d.]{1,3}|[ _]?(?:error|status|code|response)){0,2}|status(?:[ _]?code)?"
    r"|(?:error|response)[ _]code|errno|api error|returned error"
    rf"|responded with)[\s:=\"'(\[]{{1,4}}{_N}"
)
_BARE_STATUS = (
    rf"(?i)\b{_N}\W{{1,3}}{_REASON}|\b{_REASON}\W{{1,3}}{_N}|^\W?{_N}{_END}"
    rf"|\bcode['\"]: ?['\"]?{_N}|\b(?:\w{{0,30}}(?:error|exception)|failed(?: with)?"
    rf"|returned(?: an?)?)[\s:(\[]{{1,3}}{_N}{_END}|\bfailed to [a-z ]{{1,60}}: {_N}{_END}"
    rf"|\b(?:error|fail)[^\n]{{0,99}}[:(] ?(401|429|50[234])\b{_END}"
)
_VARIABLE = r"\b[A-Z][A-Z0-9_]{0,60}_(KEY|TOKEN|SECRET|PASSWORD|UR[LI]|DSN|HOST|CREDENTIALS)\b"
_REWRITES = {
    rf"{URL}|headers ?[:=] ?\w*\(?\{{[^}}\n]*": "\0",
    _VARIABLE: r"\g<0> envvar",
    r"(?<=[a-z])(?=[A-Z])|(?<=API)(?=[A-Z][a-z])|\\n|[_-]": " ",
    r"(?<=[Cc]an)'t": "not",
    r"n't\b": " not",
    r"[`\"*]|(?<!\w)'|'(?!\w)": "",
}
# The few words on either side of a subject that can be about it.
_BEFORE = r"(\b|$)(\b((out|all) of|(?!(for|of|in|on|with|from|as|by) )[\w']++) ){0,5}$"
# A word before a colon ends the clause. It is left out if it labels a value: "expired: false".
_AFTER = (
    r"(:? (?!but |and )[^\s.,;:{}]+(\.\w+)*(?![\w:])){0,7}"
    r"( [a-z]+(?=:(?! ?(false|none|null|0)\b)))?"
)


class Match(NamedTuple):
    rule: Rule
    evidence: str
    """The sign that decided. It never quotes the error's text, which may hold a secret."""


def first_match(readings: Sequence[Reading], given: Arguments) -> Match | None:
    candidates: defaultdict[int, dict[str, Sign]] = defaultdict(dict)
    for own_signs, words in readings:
        for sign in own_signs:
            for position in _rows_on(sign):
                candidates[position].setdefault(words, sign)
    for position in sorted(candidates):
        rule = RULES[position]
        signs = (sign for each, _ in readings for sign in each)
        if rule.also and not any(_is_among(rule.also, sign) for sign in signs):
            continue
        for words, (kind, value) in candidates[position].items():
            if rule.says is None or says(words, rule.says, given):
                is_name = "name" in kind or kind in ("class", "code")
                evidence = value if is_name else f"{kind} {value}"
                return Match(rule, "by its wording" if kind == "words" else evidence)
    return None


def says(words: str, wording: str, given: Arguments) -> bool:
    """Whether the wording is in the words, and is no echo of the arguments."""
    if (words, wording) not in given.said:
        given.said[words, wording] = not all(map(given.contains, quotes(words, wording)))
    return given.said[words, wording]


@lru_cache(maxsize=4096)
def _rows_on(sign: Sign) -> tuple[int, ...]:
    """The positions of the rows that this sign brings into play."""
    return tuple(position for position, rule in enumerate(RULES) if _is_among(rule.on, sign))


def _is_among(signs: Mapping[str, str], sign: Sign) -> bool:
    patterns = signs.get(sign[0], "").split()
    return any(_fits(_spelling(sign[0], pattern), _spelling(*sign)) for pattern in patterns)


@lru_cache(maxsize=4096)
def _spelling(kind: str, value: str) -> str:
    if kind not in ("name", "any name", "code"):
        return value
    letters = regex(r"[^a-z0-9*]").sub("", value[:200].lower())
    return letters.removesuffix("error").removesuffix("exception")


def _fits(pattern: str, value: str) -> bool:
    if pattern.startswith("*"):
        return pattern[1:-1] in value if pattern.endswith("*") else value.endswith(pattern[1:])
    return value.startswith(pattern[:-1]) if pattern.endswith("*") else value == pattern


def plain(text: str) -> str:
    """Lower-case words, without URLs or headers. Codes and class names become words too."""
    for pattern, replacement in _REWRITES.items():
        text = regex(pattern).sub(replacement, text)
    return _compiled(LOOK_ALIKES).sub("\0", text.lower()).strip()


def quotes(words: str, wording: str) -> Iterator[str]:
    """The places where plain words hold any phrase of the wording."""
    any_simple, lines = _phrases(wording)
    has_simple = any_simple.search(words)  # one scan instead of one for each line
    for subject, condition in lines:
        if not (condition or has_simple):
            continue
        for found in islice(_compiled(subject).finditer(words), 6):
            if not condition:
                yield found[0]
                continue
            before = regex(_BEFORE).search(words[max(found.start() - 80, 0) : found.start()])
            after = regex(_AFTER).match(words, found.end())
            assert before and after  # both match the empty string
            clause, at = f"{before[0]}IT{after[0]}", len(before[0])
            for state in _compiled(condition).finditer(clause):
                quote = clause[min(at, state.start()) : max(at + 2, state.end())]
                yield quote.replace("IT", found[0])


@cache
def _phrases(wording: str) -> tuple[re.Pattern[str], list[tuple[str, str]]]:
    """A pattern for all the lines that have no condition, and each line's subject and condition."""
    lines = [line.strip().partition(" ~ ")[::2] for line in wording.splitlines()]
    simple = "\n".join(subject for subject, condition in lines if not condition)
    return _compiled(simple or "(?!)"), lines


@cache
def _compiled(lines: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?=\w){_expanded(lines)}")


def _expanded(lines: str) -> str:
    pattern = "|".join(line.strip() for line in lines.splitlines())
    return (
        "(?:" + regex(r"(?!IT)[A-Z]{2,}").sub(lambda w: _expanded(VOCABULARY[w[0]]), pattern) + ")"
    )


def quoted_signs(text: str, *, labelled_only: bool) -> Iterator[tuple[Sign, str]]:
    """The signs that the text quotes, each with the words that it was read from."""
    patterns = (_LABELLED_STATUS,) if labelled_only else (_LABELLED_STATUS, _BARE_STATUS)
    statuses = (regex(each).search(text) for each in patterns)
    if regex(r"[45]\d\d").search(text) and (found := next(filter(None, statuses), None)):
        status = found[found.lastindex or 0]
        yield ("http", status), found[0] if regex("(?i)http|code").search(found[0]) else status
    words = [] if labelled_only else regex(r"\b[A-Za-z][a-z]*[A-Z_]\w{2,60}").findall(text)
    for word in words[:20]:
        yield ("errno" if regex(r"E[A-Z]+").fullmatch(word) else "code", word), word
