"""What the contenders run in: an environment each, the mock server and a PostgreSQL."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
HOME = ROOT / ".nox" / "contenders"
PINS = HERE / "pins.txt"


class Entry(NamedTuple):
    title: str
    environment: str


CONTENDERS = {
    "ours": Entry("agentloop", "agentloop"),
    "ours_aiohttp": Entry("agentloop, aiohttp", "extras"),
    "peer_agno": Entry("Agno", "agno"),
    "peer_openai_agents": Entry("OpenAI Agents SDK", "openai-agents"),
    "peer_pydantic_ai": Entry("Pydantic AI", "pydantic-ai-slim"),
    "peer_langchain": Entry("LangChain", "langchain"),
    "floor": Entry("Bare loop, httpx", "agentloop"),
    "floor_aiohttp": Entry("Bare loop, aiohttp", "extras"),
}
OURS = ["ours", "ours_aiohttp"]
CHATS_ONLY = [name for name in CONTENDERS if name.endswith("_unbatched")]
PEERS = [name for name in CONTENDERS if name.startswith("peer_")]

_PEER_PACKAGES = {
    "agno": ["agno", "openai"],
    "openai-agents": ["openai-agents", "httpx"],  # httpx is for the tool that fails
    "pydantic-ai-slim": ["pydantic-ai-slim[openai]", "httpx"],
    "langchain": ["langchain", "langchain-openai"],
}
_OUR_PACKAGES = {"agentloop": [str(ROOT)], "extras": [f"{ROOT}[aiohttp,postgres]"]}
_QUIET = {
    "AGNO_TELEMETRY": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "DO_NOT_TRACK": "1",
}


def uv(*arguments, **options):
    if not shutil.which("uv"):
        sys.exit("The benchmark builds its environments with uv. Install it: pip install uv")
    return subprocess.run(["uv", "--quiet", *map(str, arguments)], check=True, cwd=ROOT, **options)


def python_of(environment):
    return HOME / environment / "bin" / "python"


def install(environment):
    """Ours get a copy of the working tree, with the versions in uv.lock."""
    python = python_of(environment)
    if not python.exists():
        uv("venv", "--python", sys.executable, HOME / environment)
    if environment in _PEER_PACKAGES:
        wanted = ["-c", PINS, *_PEER_PACKAGES[environment]]
    else:
        locked = HOME / "locked.txt"
        export = "export --frozen --all-extras --no-default-groups --no-emit-project --no-hashes"
        uv(*export.split(), "-o", locked, stdout=subprocess.DEVNULL)
        wanted = ["-c", locked, "--reinstall-package", "agentloop", *_OUR_PACKAGES[environment]]
    uv("pip", "install", "--exact", "--python", python, *wanted)


def renew_pins():
    heading = PINS.read_text().splitlines(keepends=True)[:2]
    wanted = "\n".join(package for each in _PEER_PACKAGES.values() for package in each)
    command = "pip compile --no-header --no-annotate --python-version 3.11 -o"
    with tempfile.TemporaryDirectory() as folder:
        uv(*command.split(), pins := Path(folder, "pins.txt"), "-", input=wanted, text=True)
        PINS.write_text("".join(heading) + pins.read_text())


def variables(**more):
    """Nothing is inherited, so no contender sees a real key, a proxy or a tracing setting."""
    return {
        "PATH": os.defpath,
        "HOME": str(HOME),
        "LANG": "C.UTF-8",
        "PYTHONPYCACHEPREFIX": str(HOME / "bytecode"),
        "OPENAI_API_KEY": "not-a-key",
        **_QUIET,
        **more,
    }


@contextlib.contextmanager
def mock_server():
    command = [python_of("agentloop"), HERE / "server.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables()) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
        finally:
            server.kill()


def measure(url, contender, *case):
    command = [python_of(CONTENDERS[contender].environment), HERE / "worker.py", contender, *case]
    done = subprocess.run(
        command,
        env=variables(OPENAI_BASE_URL=url),
        cwd=HOME,
        capture_output=True,
        text=True,
        timeout=600,
    )
    if done.returncode:
        sys.exit(f"{contender} failed in the case {case[0]}:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


@contextlib.contextmanager
def postgres():
    """The URL of a new server with default settings, or None if PostgreSQL is not installed."""
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if initdb is None:
        yield None
        return
    user = "nobody" if os.geteuid() == 0 else None  # initdb refuses root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [Path(initdb).with_name(program), "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, cwd=folder, user=user, stdout=subprocess.DEVNULL)

        run("initdb", "-U", "bench", "-A", "trust", "-E", "UTF8", "--no-sync")
        run("pg_ctl", "-w", "-o", f"-k {folder} -c listen_addresses=''", "-l", "log", "start")
        try:
            yield f"postgresql://bench@/postgres?host={folder}"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")
