"""Run agents against real models on llama.cpp's server: its APIs, remedies and tool tasks.

Prints Markdown tables, and fails if a check of agentloop does. See docs/real-model.md.
"""

import argparse
import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

from endpoints import APIS, check_endpoints
from remedies import measure_remedies
from server import serving
from tool_use import measure_tool_use
from weights import four_bit, gguf_of

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
TOOL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def check_demo(url):
    """The command with which a key holder checks a provider. Returns the failures."""
    environment = os.environ | {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "unused",
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "unused",
    }
    failures = []
    for prefix in APIS.values():
        command = [sys.executable, "-m", "agentloop", "demo", "--model", f"{prefix}:smollm2"]
        if status := subprocess.run(command, env=environment).returncode:
            failures.append(f"agentloop demo on {prefix} ended with status {status}")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        choices=["endpoints", "demo", "remedies", "tools"],
        help="tools runs only if named",
    )
    parser.add_argument("--server", default="llama-server", help="the program's name or path")
    parser.add_argument("--models", type=Path, default=Path(".nox/models"), help="for GGUF files")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tasks", type=int, default=60)
    given = parser.parse_args()
    if not (program := shutil.which(given.server)):
        parser.error(f"{given.server} was not found. Install llama.cpp, or pass --server PATH.")
    if given.tasks < 1:
        parser.error("--tasks must be 1 or more.")

    if given.only == "tools":
        model = four_bit(gguf_of(TOOL_MODEL, given.models), program)
        with serving(program, model, given.threads) as url:
            asyncio.run(measure_tool_use(url, model.with_suffix(".transcripts.txt")))
        return

    failures = []
    with serving(program, gguf_of(SMALL, given.models), given.threads) as url:
        if given.only in (None, "endpoints"):
            failures += asyncio.run(check_endpoints(url))
        if given.only in (None, "demo"):
            failures += check_demo(url)
        if given.only in (None, "remedies"):
            with serving(program, gguf_of(LARGE, given.models), given.threads) as large_url:
                asyncio.run(measure_remedies(url, large_url, given.tasks))
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
