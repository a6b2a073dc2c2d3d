"""Score the built-in error rules on failures that real libraries raise.

    python benchmarks/failures/run.py [BATCH ...]

The labels are model-labelled, by these rules:

fixable    Other arguments or another approach could work. So is any failure of a host, URL,
           path or command that came from the arguments.
transient  The same call could work later.
unfixable  The tool's own credentials, quota, installation or settings are at fault.

The sample is split by a seed. Never fit the rules to its held-out half, which gives the published
estimate: after a change to the rules, a new estimate needs a new sample.

A false stop is a fixable failure judged otherwise. The exit status is 1 on a false stop, on a
planted secret in a description, below 90% right in a batch, or below 75% of the texts
that are not fixable.
"""

import argparse
import asyncio
import importlib
import inspect
import logging
import random
import sys
import warnings
from functools import cache
from pathlib import Path

import rig
import sample_texts
import texts

SEED = 20261225
HALVES = ("development", "held-out")
HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent.parent))

from agentloop import ErrorRegistry  # noqa: E402
from agentloop._redaction import describe  # noqa: E402
from agentloop.mcp import ToolError  # noqa: E402


def provoke(case):
    try:
        outcome = case.tool(**case.arguments)
        if inspect.isawaitable(outcome):
            asyncio.run(asyncio.wait_for(outcome, 30))
    except Exception as exc:
        return exc
    return None


def half(rows, name):
    """One of the two halves of the sample."""
    shuffled = random.Random(SEED).sample(rows, len(rows))
    return shuffled[HALVES.index(name) :: 2]


@cache
def cases_in(module):
    rig.CASES.clear()
    importlib.import_module(module)
    return rig.CASES.copy()


def score(batch, raised_only):
    cases = half(cases_in("sample"), batch) if batch in HALVES else cases_in(batch)
    right = false_stops = faults = 0
    for case in cases:
        exc = provoke(case)
        if exc is None or type(exc) in (NameError, AttributeError, TypeError):
            print(f"BROKEN {case.name}: raised {exc!r}")
            faults += 1
            continue
        text = describe(exc)
        if rig.SECRET in text:
            print(f"LEAK {case.name}: {text}")
            faults += 1
        if raised_only:
            print(f"{case.name}: {text[:110]!r}")
            continue
        verdict = ErrorRegistry().classify(exc, arguments=case.arguments)
        right += verdict.severity == case.label
        if verdict.severity != case.label:
            false_stops += case.label == rig.F
            print(f"MISS {case.name}: {case.label}, judged {verdict.severity}: {verdict.rule}")
            print(f"     {type(exc).__module__}.{text[:260]!r}")
    total = len(cases)
    if not raised_only:
        print(f"{batch}: {right}/{total} right ({right / total:.0%}), false stops: {false_stops}")
    return not faults and (raised_only or (not false_stops and right >= 0.9 * total))


def score_texts(names):
    passed = True
    for name in names:
        rows = half(sample_texts.TEXTS, name) if name in HALVES else getattr(texts, name)
        wrong = []
        for label, text, arguments in rows:
            verdict = ErrorRegistry().classify(ToolError(text), arguments=arguments)
            if verdict.severity != label:
                wrong.append(label)
                print(f"MISS {text[:90]!r}: {label}, judged {verdict.severity}: {verdict.rule}")
        serious, false_stops = sum(label != rig.F for label, *_ in rows), wrong.count(rig.F)
        caught = serious - len(wrong) + false_stops
        print(
            f"texts, {name.lower()}: {len(rows) - len(wrong)}/{len(rows)} right, "
            f"{caught}/{serious} of the transient and unfixable, false stops: {false_stops}"
        )
        passed &= not false_stops and caught >= 0.75 * serious
    return passed


def main():
    batches = [*sorted(path.stem for path in HERE.glob("batch*.py")), "texts", *HALVES]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("batch", nargs="*", help=f"any of {', '.join(batches)}; all by default")
    parser.add_argument(
        "--raised", action="store_true", help="show what each case raises, and judge nothing"
    )
    options = parser.parse_args()
    if unknown := set(options.batch) - set(batches):
        parser.error(f"no such batch: {', '.join(sorted(unknown))}")
    logging.disable()
    warnings.simplefilter("ignore")
    rig.isolate()
    passed = []
    for batch in options.batch or batches:
        if batch == "texts":
            passed.append(score_texts(["QUOTED", "WRITTEN", "LATEST"]))
            continue
        passed.append(score(batch, options.raised))
        if batch in HALVES and not options.raised:
            passed.append(score_texts([batch]))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
