"""Has each coding agent read twice as much as a 32k context holds, so that it must compact and go on.

The agents are the real programs, set up as the guide says. The model is a tiny one with a real tokenizer and template,
and a script: it reads the file after the last one that its prompt tells of, and writes a summary when asked.
"""

import argparse
import contextlib
import json
import random
import re
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
import uvicorn

from autodeploy import LLM
from autodeploy.serve import create_app
from autodeploy.serve.process import bind
from benchmarks.lib.scripted import scripted
from benchmarks.lib.served import Endpoint
from benchmarks.serving import agent_setups
from benchmarks.serving.agent_setups import AGENTS, Agent

CONTEXT = 32768
_TOKENIZER = "HuggingFaceTB/SmolLM3-3B"
_TASK = "Read every part in this folder, in order."
_DONE = "Every part has been read."
_NUM_PARTS = 36
_WORDS = "the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "while", "seven", "green", "birds", "sing"
_LINES, _WORDS_A_LINE = 150, 12  # About 2,000 tokens.
_LARGE_PARTS = {8: 10, 17: 20, 26: 5}  # How many times as long. The agent must cut these.
_SECONDS_FOR_A_SESSION = 900


class Script:
    """It keeps no place of its own, so it goes on after a compaction only if the summary reaches it."""

    def __init__(self, agent: Agent, tokenizer: Any) -> None:
        self._agent = agent
        self._tokenizer = tokenizer
        self.parts_read: list[int] = []
        self.prompt_lengths: list[int] = []
        self.num_summaries = 0

    def answer_to(self, prompt: list[int]) -> str:
        text = self._tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
        self.prompt_lengths.append(len(prompt))
        last = max(map(int, re.findall(r"This is part (\d+)\.", text)), default=0)
        if self._agent.asks_for_summary in text:
            self.num_summaries += 1
            return f"<summary>The task is to read every part. The last said: This is part {last}.</summary>"
        if "<tools>" not in text:
            return "Reading parts"  # A title for the session.
        if last == _NUM_PARTS:
            return _DONE
        self.parts_read.append(last + 1)
        arguments = {self._agent.command_argument: f"cat part{last + 1}.txt"}
        call = json.dumps({"name": self._agent.shell_tool, "arguments": arguments})
        thought = "" if text.rstrip().endswith("</think>") else f"<think>\nPart {last + 1} is next.\n</think>\n"
        return f"{thought}<tool_call>\n{call}\n</tool_call>"


def _save_model(folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(_TOKENIZER)
    sizes: Any = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {"vocab_size": len(tokenizer), "max_position_embeddings": CONTEXT, "eos_token_id": tokenizer.eos_token_id}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _write_parts(folder: Path) -> None:
    folder.mkdir(parents=True)
    words = random.Random(0)
    for number in range(1, _NUM_PARTS + 1):
        lines = [" ".join(words.choices(_WORDS, k=_WORDS_A_LINE)) for _ in range(_LINES * _LARGE_PARTS.get(number, 1))]
        (folder / f"part{number}.txt").write_text(
            "\n".join([f"This is part {number}.", *lines, f"This is part {number}.\n"])
        )


@contextlib.contextmanager
def _serving(llm: LLM) -> Iterator[Endpoint]:
    server = uvicorn.Server(uvicorn.Config(create_app(llm, served_model_name="local"), log_level="warning"))
    with bind("127.0.0.1", 0) as bound:
        bound.listen()
        thread = threading.Thread(target=server.run, args=([bound],))
        thread.start()
        try:
            yield Endpoint(bound.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()


def _session(llm: LLM, server: Endpoint, name: str, scratch: Path, clients: Path) -> bool:
    """Prints a row of the table, and returns whether the agent got to the end."""
    agent, home = AGENTS[name], scratch / name
    _write_parts(home / "project")
    commands = agent_setups.documented(agent, home, server.url)
    version = agent_setups.run(name, ["--version"], home, clients, 60).stdout
    script, before = Script(agent, llm.tokenizer), server.metrics()
    with scripted(llm, script.answer_to):
        ended = agent_setups.run(commands, [*agent.one_task, _TASK], home, clients, _SECONDS_FOR_A_SESSION)
    counted: Counter[str] = server.metrics() - before
    lengths = script.prompt_lengths or [0]
    has_finished = _DONE in ended.stdout and script.parts_read == [*range(1, _NUM_PARTS + 1)]
    is_whole = has_finished and ended.returncode == 0
    cells = [
        f"{agent.title} {''.join(re.findall(r'[0-9.]{3,}', version)[:1])}",
        *(f"{count:,}" for count in (len(script.parts_read), script.num_summaries, max(lengths))),
        f"{counted['autodeploy:errors_total']:.0f}",
        f"{counted['vllm:prefix_cache_hits_total'] / max(sum(lengths), 1):.0%}",
        ("yes" if has_finished else "NO") + (f", with exit status {ended.returncode}" if ended.returncode else ""),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    if not is_whole:
        print(
            f"Parts {script.parts_read}, prompts {lengths}\n{ended.stdout[-2000:]}\n{ended.stderr[-2000:]}",
            file=sys.stderr,
        )
    return is_whole and script.num_summaries > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=agent_setups.__doc__)
    parser.add_argument("clients", type=Path, help="the folder that npm installed the agents in")
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not agent_setups.is_isolated():
        with tempfile.TemporaryDirectory() as scratch:
            _save_model(Path(scratch, "model"))
            sys.exit(agent_setups.run_isolated(Path(scratch), "--scratch", scratch))
    print("| Agent | Calls | Compactions | Longest prompt | Refusals | Prompt tokens from the cache | Finished |")
    print("|---|---|---|---|---|---|---|")
    with LLM(args.scratch / "model", device="cpu") as llm, _serving(llm) as server:
        results = [_session(llm, server, name, args.scratch, args.clients.resolve()) for name in args.agents]
    if not all(results):
        sys.exit("An agent did not compact, go on to the end and exit with 0")


if __name__ == "__main__":
    main()
