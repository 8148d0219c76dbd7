"""Runs Claude Code, Codex and OpenCode as docs/guide/agents.md sets them up, where they can reach only this server.

Install them first, outside the project: npm install --prefix DIR @anthropic-ai/claude-code @openai/codex opencode-ai
"""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
GUIDE = ROOT / "docs/guide/agents.md"
_URL_IN_THE_GUIDE = "http://127.0.0.1:8000"
_INSIDE = "AUTODEPLOY_BENCHMARK_IS_ISOLATED"
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
}


class Agent(NamedTuple):
    title: str  # Of its section in the guide.
    one_task: tuple[str, ...]  # The arguments with which it does the task that follows them, and exits.
    shell_tool: str
    command_argument: str
    asks_for_summary: str  # Words of the request with which it compacts.


AGENTS = {
    "claude": Agent("Claude Code", ("--print",), "Bash", "command", "create a detailed summary"),
    "codex": Agent(
        "Codex",
        ("-c", "analytics.enabled=false", "exec", "--skip-git-repo-check"),
        "exec_command",
        "cmd",
        "CONTEXT CHECKPOINT COMPACTION",
    ),
    "opencode": Agent("OpenCode", ("run",), "bash", "command", "<conversation>"),
}


def documented(agent: Agent, home: Path, url: str) -> str:
    """Writes the files of the agent's section into a home, and returns its commands, of which the last starts it."""
    section = GUIDE.read_text().split(f"\n### {agent.title}\n")[1].split("\n##")[0].replace(_URL_IN_THE_GUIDE, url)
    for name, text in re.findall(r"`~/([^`]+)`:\n\n```\w+\n(.*?)```", section, re.DOTALL):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    [commands] = re.findall(r"```sh\n(.*?)\n```", section, re.DOTALL)
    return str(commands)


def _environment(home: Path, clients: Path) -> dict[str, str]:
    programs = [clients / "node_modules/.bin", Path(shutil.which("node") or "/usr/bin/node").parent, "/usr/bin", "/bin"]
    return {"HOME": str(home), "TMPDIR": str(home), "PATH": os.pathsep.join(map(str, programs)), **_NO_TELEMETRY}


def run(
    commands: str, arguments: list[str], home: Path, clients: Path, seconds: float
) -> subprocess.CompletedProcess[str]:
    """In the folder `project` of the home. The arguments go to the last command."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("an agent is run only in a network namespace that has nothing but loopback")
    (home / "project").mkdir(exist_ok=True)
    return subprocess.run(
        ["timeout", "--kill-after=5", str(seconds), "sh", "-c", f"{commands} {shlex.join(arguments)}"],
        cwd=home / "project",
        env=_environment(home, clients),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )


def is_isolated() -> bool:
    return _INSIDE in os.environ


def run_isolated(home: Path, *arguments: object) -> int:
    """Runs this program again, with only loopback and an empty environment. No process of it outlives it."""
    namespaces = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    spec = sys.modules["__main__"].__spec__
    assert spec, "run this with python -m"
    program = [sys.executable, "-m", spec.name, *sys.argv[1:], *map(str, arguments)]
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "HF_HUB_OFFLINE": "1", _INSIDE: "1"}
    environment |= {name: os.environ[name] for name in os.environ.keys() & {"OMP_NUM_THREADS"}}
    command = [*namespaces, "sh", "-c", 'ip link set lo up && "$@"', "sh", *program]
    return subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode
