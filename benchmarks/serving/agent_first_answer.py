"""Times the guide's recipe with its real model: the server's start, and then an agent's first answer.

The model is downloaded first, which is not timed. The compile cache is empty, as a new user's is.
"""

import argparse
import re
import shlex
import sys
import tempfile
import time
from pathlib import Path

import huggingface_hub

from benchmarks.lib.served import served
from benchmarks.serving import agent_setups
from benchmarks.serving.agent_setups import AGENTS, GUIDE

_SECONDS_FOR_AN_ANSWER = 1800


def _recipe() -> list[str]:
    """The arguments of the guide's `autodeploy serve`, the first of which is the model."""
    [command] = re.findall(r"^autodeploy serve ((?:.*\\\n)*.*)", GUIDE.read_text(), re.MULTILINE)
    return shlex.split(command.replace("\\\n", " "))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=agent_setups.__doc__)
    parser.add_argument("clients", type=Path, help="the folder that npm installed the agents in")
    parser.add_argument("--agent", choices=AGENTS, default="claude")
    parser.add_argument("--task", default="What does git rebase do? Answer in one sentence.")
    parser.add_argument("--downloaded", help=argparse.SUPPRESS)
    args = parser.parse_args()
    model, *flags = _recipe()
    if not agent_setups.is_isolated():
        with tempfile.TemporaryDirectory() as home:
            sys.exit(agent_setups.run_isolated(Path(home), "--downloaded", huggingface_hub.snapshot_download(model)))
    agent, began = AGENTS[args.agent], time.monotonic()
    with served(args.downloaded, *flags) as server:
        commands = agent_setups.documented(agent, Path.home(), server.url)
        ready = time.monotonic()
        arguments = [*agent.one_task, args.task]
        ended = agent_setups.run(commands, arguments, Path.home(), args.clients.resolve(), _SECONDS_FOR_AN_ANSWER)
        seconds, counted = time.monotonic() - ready, server.metrics()
        if ended.returncode or not ended.stdout.strip():
            sys.exit(f"{agent.title} gave no answer:\n{ended.stdout}\n{ended.stderr}\n{server.log[-3000:]}")
    requests, prompt, cached, generated = (
        f"{counted[f'vllm:{name}_total']:,.0f}"
        for name in ("request_success", "prompt_tokens", "prefix_cache_hits", "generation_tokens")
    )
    print(ended.stdout.strip())
    print(f"\nThe server started in {ready - began:.0f} s, and {agent.title} answered {seconds:.0f} s later.")
    print(f"Requests: {requests}. Prompt tokens: {prompt}, of which {cached} were cached. Generated: {generated}.")


if __name__ == "__main__":
    main()
