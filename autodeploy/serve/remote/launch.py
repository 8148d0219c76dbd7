"""Starts the engine's process, serves from this one, and leaves no process behind."""

import contextlib
import functools
import multiprocessing
import pickle
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch

from autodeploy.llm import LLM
from autodeploy.serve.app import app_for
from autodeploy.serve.config import ServerConfig
from autodeploy.serve.process import Server
from autodeploy.serve.remote.client import RemoteClient
from autodeploy.serve.remote.engine_main import run_engine
from autodeploy.serve.remote.messages import Channel, Ready
from autodeploy.serve.served_model import ServedModel
from autodeploy.serve.service import Service

_SECONDS_TO_EXIT = 5


class _Engine(NamedTuple):
    client: RemoteClient
    model: ServedModel
    process_id: int


def _describe_end(process: BaseProcess) -> str:
    process.join(_SECONDS_TO_EXIT)
    if (code := process.exitcode) is None:
        return "the engine's process has stopped answering"
    if code < 0:
        advice = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
        return f"the engine's process was ended by signal {-code} ({signal.strsignal(-code)}){advice}"
    return f"the engine's process has exited with the code {code}"


def _ready(channel: Channel, process: BaseProcess) -> Ready:
    try:
        message = channel.receive()
    except EOFError:
        raise ChildProcessError(_describe_end(process)) from None
    except BaseException:  # Such as Ctrl-C.
        process.terminate()
        raise
    if isinstance(message, BaseException):
        raise message
    return message


@contextlib.contextmanager
def _engine_process(open_llm: Callable[[], LLM], bound: socket.socket) -> Iterator[_Engine]:
    """A forked child need not import torch again, and it has this process's log, warnings and number of threads."""
    ours, theirs = map(Channel, socket.socketpair())

    def child() -> None:
        bound.close()
        ours.close()
        run_engine(open_llm, theirs)

    process = multiprocessing.get_context("fork").Process(target=child, name="autodeploy-engine")
    with contextlib.closing(theirs):
        process.start()
    with contextlib.ExitStack() as on_exit:  # Its callbacks run from the last to the first.
        on_exit.callback(ours.close)
        on_exit.callback(process.join)
        on_exit.callback(process.kill)
        on_exit.callback(process.join, _SECONDS_TO_EXIT)
        ready = _ready(ours, process)
        sys.path += [folder for folder in ready.import_path if folder not in sys.path]
        client = RemoteClient(ours, pickle.loads(ready.pickled), functools.partial(_describe_end, process))
        on_exit.callback(client.shutdown)
        if ready.seed is not None:
            client.seed_requests(ready.seed)
        assert process.pid is not None
        yield _Engine(client, ready.model, process.pid)


def serve_in_two_processes(
    open_llm: Callable[[], LLM], bound: socket.socket, config: ServerConfig, drain_seconds: int, **tls: Any
) -> None:
    """Serves until a signal, and raises `ChildProcessError` if the engine's process dies first.

    `open_llm` runs in a forked child, and its error is raised here. This process must not have used a GPU or torch's
    threads yet, since neither survives a fork.
    """
    with _engine_process(open_llm, bound) as (client, model, process_id):
        torch.set_num_threads(1)  # For images' processors. The cores are the engine's.
        service = Service(client, model, config)
        service.metrics.add_engine_process(process_id)
        server = Server(app_for(service), drain_seconds, client.shutdown, **tls)
        client.lost.add_done_callback(lambda _: server.stop_after_failure())
        server.serve_on(bound)
    if client.lost.done():
        raise ChildProcessError(client.lost.result())
