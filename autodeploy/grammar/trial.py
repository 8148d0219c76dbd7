"""Tries each new grammar in a helper process first, where compiling it can overflow no stack or heap of ours.

A few kilobytes of schema can take llguidance minutes and gigabytes, in more ways than any static limit would catch.
"""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

# The limits for every 32,768 characters of a grammar's source, or part of that.
CHARACTERS_PER_SHARE = 2**15
CPU_SECONDS = 0.6
MEMORY_BYTES = 2**29


class _Helper:
    """It starts with the first grammar, and again after one has killed it. It ends when its input does."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, question: list[object]) -> list[str] | int:
        """The answer, or the exit status of a helper that died over it."""
        with self._lock:
            try:
                process = self._running()
                assert process.stdin and process.stdout
                process.stdin.write(json.dumps(question).encode() + b"\n")
                process.stdin.flush()
                answer = process.stdout.readline()
                return json.loads(answer) if answer else process.wait()
            except BaseException:  # After Ctrl-C, the next caller would get this answer.
                self.stop()
                raise

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def _running(self) -> "subprocess.Popen[bytes]":
        if self._process and self._process.poll() is None:
            return self._process
        self.stop()
        command = [sys.executable, "-P", str(Path(__file__).with_name("trial_main.py"))]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)}
        pipe = subprocess.PIPE
        process = self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment, start_new_session=True
        )
        if not (process.stdout and process.stdout.readline()):
            raise OSError(f"the process that checks grammars could not start: try `{' '.join(command)}`")
        return process


_helper = _Helper()
os.register_at_fork(after_in_child=lambda: vars(_helper).update(vars(_Helper())))
atexit.register(_helper.stop)


def tried(grammar: str, characters: int, *, explore: bool, is_gbnf: bool = False) -> tuple[str, str]:
    """Why a grammar cannot be used, which is empty if it can; and its JSON form, if it is in GBNF.

    With `explore`, some of its paths are searched for dead ends.
    """
    shares = max(-(-characters // CHARACTERS_PER_SHARE), 1)
    answer = _helper.ask([grammar, shares * CPU_SECONDS, shares * MEMORY_BYTES, explore, is_gbnf])
    if isinstance(answer, list):
        problem, converted = answer
        return problem, converted
    if answer == -signal.SIGPROF:
        return f"compiling it takes more than the limit of {shares * CPU_SECONDS:.1f} s of CPU time", ""
    return f"compiling it overflows the stack, or the limit of {shares * MEMORY_BYTES >> 20} MiB", ""
