"""Talk with a model. Ctrl-C stops an answer, and Ctrl-D leaves."""

import argparse
import sys
from typing import Any

from autodeploy import LLM
from autodeploy.cli import flags, options
from autodeploy.cli.terminal import stream_text
from autodeploy.text.prompt_rows import PromptRow


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_sampling_options(parser, max_tokens=512)
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    parser.add_argument("--prompt", metavar="TEXT", help="answer this one message and leave")


def _converse(llm: LLM, history: list[dict[str, Any]], text: str, args: argparse.Namespace) -> None:
    """Streams the answer to one message, and adds both to `history` once the answer is complete."""
    message = {"role": "user", "content": text}
    client = llm.engine_client
    params = options.params_from(args)
    prompt = PromptRow("", [*history, message]).encoded(client.encoder, params, raw=False)
    [output] = stream_text(client.start(prompt, params, streaming=True)).outputs
    reasoning = {"reasoning_content": output.reasoning_content} if output.reasoning_content else {}
    history += [message, {"role": "assistant", "content": output.content, **reasoning}]


def run(args: argparse.Namespace) -> int:
    history = [{"role": "system", "content": args.system}] if args.system else []
    with options.open_llm(args) as llm:
        if not llm.engine_client.encoder.chat_formats.has_template:
            raise ValueError(f"{args.model} has no chat template: use `autodeploy generate`")
        if args.prompt is not None:
            _converse(llm, history, args.prompt, args)
            return 0
        while True:
            try:
                text = input("> " if sys.stdin.isatty() else "")
            except EOFError:
                return 0
            try:
                if text.strip():
                    _converse(llm, history, text, args)
            except KeyboardInterrupt:
                print("(stopped)", file=sys.stderr)
            except ValueError as error:
                print(f"error: {error}", file=sys.stderr)
