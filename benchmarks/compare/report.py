"""The samples as Markdown tables, each written between its markers in docs/benchmarks.md."""

import os
import platform
import re
from pathlib import Path
from statistics import median
from typing import NamedTuple

import rig
from growth import DEPTHS
from scenarios import SCENARIOS

PAGE = rig.ROOT / "docs" / "benchmarks.md"


class Case(NamedTuple):
    title: str
    case: str
    figure: str
    targets: tuple[float, ...] = ()
    """How many times better than the best peer each of ours is meant to be."""


CASES = [
    Case("10-step run, 5 tools: ms a step", "alone", "short", (2.5, 4)),
    Case("100 steps, 2 KB results: ms a step", "alone", "long", (4, 6)),
    Case("2,000 streamed chunks: µs a chunk", "alone", "stream", (2.5, 5)),
    Case("500 concurrent runs: CPU s", "crowd 500", "cpu", (2.5, 5)),
    Case("500 concurrent runs: peak MB", "crowd 500", "peak", (1.5, 1.5)),
    Case("Import, build, first run: ms", "alone", "start", (2.5, 2)),
]
LAG = Case("500 concurrent runs: worst loop lag, ms", "crowd 500", "lag")


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def cell(values):
    """The median, and half of the range as a share of it."""
    middle = median(values)
    return f"{number(middle)} ±{(max(values) - min(values)) / 2 / middle:.0%}"


def table(heading, rows):
    lines = [heading, ["---", *["--:"] * (len(heading) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def having(samples, case):
    return [name for name in rig.CONTENDERS if any(key[:2] == (name, case) for key in samples)]


def titles(names):
    return [rig.CONTENDERS[name].title for name in names]


def speed(samples):
    names = having(samples, "alone")
    rows = [[c.title, *(cell(samples[n, c.case, c.figure]) for n in names)] for c in (*CASES, LAG)]
    return table(["Case", *titles(names)], names and rows)


def targets(samples):
    names, rows = having(samples, "alone"), []
    peers, ours = ([name for name in names if name in group] for group in (rig.PEERS, rig.OURS))
    for title, case, figure, wanted in CASES if peers and ours else ():
        middle = {name: median(samples[name, case, figure]) for name in names}
        best = min(peers, key=middle.get)
        rows.append([title.partition(":")[0] + ", memory" * (figure == "peak"), *titles([best])])
        for name in ours:
            ratio, target = middle[best] / middle[name], wanted[rig.OURS.index(name)]
            rows[-1].append(f"{ratio:.2f}× ({target}×{'' if ratio >= target else ', **missed**'})")
    return table(["Times better (target)", "Best peer", *titles(ours)], rows)


def profile(samples):
    groups = [key[2] for key in samples if key[1] == "profile short"]
    cases = "profile short", "profile crowd"
    rows = [[g, *(f"{median(samples['ours_aiohttp', c, g]):.0f}%" for c in cases)] for g in groups]
    return table(["Share of CPU, with aiohttp", "10-step run", "500 concurrent runs"], rows)


def growth(samples):
    rows = [
        [f"{title}: {kind}", *(cell(samples[name, "growth", f"{kind} {n}"]) for n in DEPTHS)]
        for kind in ("text", "screenshots")
        for name in having(samples, "growth")
        for title in titles([name])
    ]
    return table(["CPU ms for one step, after", *(f"{n:,} steps" for n in DEPTHS)], rows)


def crowds(samples):
    sizes = [n for n in (50, 500, 5000) if having(samples, f"crowd {n}")]
    figures = {"run": "CPU ms a run", "peak": "peak MB", "lag": "worst loop lag, ms"}
    rows = [
        [f"{title}: {words}", *(cell(samples[name, f"crowd {n}", figure]) for n in sizes)]
        for figure, words in figures.items()
        for name in having(samples, "crowd 5000")
        for title in titles([name])
    ]
    return table(["Concurrent runs", *(f"{n:,}" for n in sizes)], rows)


def stores(samples):
    figures = [*(f"cpu {n}" for n in DEPTHS), "wall"]
    rows = [
        [title, *(cell(samples["ours_aiohttp", f"stored {kind}", figure]) for figure in figures)]
        for kind, title in {"none": "None", "sqlite": "SQLite", "postgres": "PostgreSQL"}.items()
        if having(samples, f"stored {kind}")
    ]
    return table(["Store", *(f"CPU ms, step {n:,}" for n in DEPTHS), "Elapsed ms a step"], rows)


def money(samples):
    def ending(calls, tokens, fault, **_):
        return f"{calls} / {tokens:,}" + (f", **{fault}**" if fault else "")

    names = having(samples, "money")
    found = {key: [samples[name, "money", key][0] for name in names] for key in SCENARIOS}
    rows = [[SCENARIOS[key].title, *(ending(**each) for each in found[key])] for key in SCENARIOS]
    right = [sum(not each["fault"] for each in runs) for runs in zip(*found.values(), strict=True)]
    rows.append(["Handled correctly", *(f"{count} of {len(SCENARIOS)}" for count in right)])
    return table(["Model calls / tokens", *titles(names)], names and rows)


def machine(rounds):
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    pins = dict(line.split("==") for line in rig.PINS.read_text().splitlines() if "==" in line)
    peers = (rig.CONTENDERS[name] for name in rig.PEERS)
    versions = ", ".join(f"{peer.title} {pins[peer.environment]}" for peer in peers)
    return (
        f"{rounds} rounds on {os.cpu_count()} cores of {model[1] if model else platform.machine()}"
        f", {platform.system()}, Python {platform.python_version()}.\n{versions}."
    )


def tables(samples, rounds):
    made = {
        each.__name__: each(samples)
        for each in (speed, targets, profile, growth, crowds, stores, money)
    }
    return {"machine": machine(rounds), **made}


def write(made):
    text = PAGE.read_text()
    for name, body in made.items():
        before, start, rest = text.partition(f"<!-- {name} -->\n")
        _, end, after = rest.partition(f"<!-- /{name} -->")
        if not end:
            raise SystemExit(f"{PAGE} has lost its markers for the table {name!r}.")
        text = f"{before}{start}\n{body}\n\n{end}{after}"
    PAGE.write_text(text)
