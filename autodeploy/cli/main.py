"""Parses the command line, and turns errors into one message."""

import argparse
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

import autodeploy
from autodeploy.base.log import progress_on_stderr
from autodeploy.cli import bench, chat, check, export, flags, generate, inspect, run_batch, serve, train
from autodeploy.cli.parser import CommandParser

_MODULES = (generate, chat, serve, run_batch, check, bench, inspect, export, train)
_COMMANDS = {module.__name__.rpartition(".")[2].replace("_", "-"): module for module in _MODULES}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autodeploy", description=autodeploy.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=autodeploy.__version__)
    commands = parser.add_subparsers(dest="command", required=True, parser_class=CommandParser)
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        flags.add_engine_options(subparser, name)
        command.add_arguments(subparser)
    return parser


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """SIGTERM ends a command as Ctrl-C does, so that it removes what it has half written."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with progress_on_stderr(), _unwinding_on_sigterm():
            return _COMMANDS[args.command].run(args)
    except BrokenPipeError:  # The reader closed the pipe. Python would complain when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, MemoryError, FloatingPointError, ImportError) as error:
        print(f"autodeploy: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
