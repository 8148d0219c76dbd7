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

from autodeploy.base import device
from autodeploy.base.log import logger
from autodeploy.llm import LLM
from autodeploy.serve.app import app_for
from autodeploy.serve.config import ServerConfig
from autodeploy.serve.process import Server
from autodeploy.serve.remote.client import RemoteClient
from autodeploy.serve.remote.engine_main import run_forked, run_spawned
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


def _start(open_llm: Callable[[], LLM], bound: socket.socket) -> tuple[BaseProcess, Channel]:
    """A fork saves the seconds of importing torch again. But a library may have started CUDA as it was imported."""
    ours, theirs = socket.socketpair()
    process: BaseProcess
    if device.has_started_cuda():
        settings = logger.getEffectiveLevel(), torch.get_num_threads()
        process = multiprocessing.get_context("spawn").Process(target=run_spawned, args=(open_llm, theirs, *settings))
    else:
        process = multiprocessing.get_context("fork").Process(target=run_forked, args=(open_llm, theirs, [ours, bound]))
    with theirs:
        process.start()
    return process, Channel(ours)


@contextlib.contextmanager
def _engine_process(open_llm: Callable[[], LLM], bound: socket.socket) -> Iterator[_Engine]:
    process, channel = _start(open_llm, bound)
    with contextlib.ExitStack() as on_exit:  # Its callbacks run from the last to the first.
        on_exit.callback(channel.close)
        on_exit.callback(process.join)
        on_exit.callback(process.kill)
        on_exit.callback(process.join, _SECONDS_TO_EXIT)
        ready = _ready(channel, process)
        sys.path += [folder for folder in ready.import_path if folder not in sys.path]
        client = RemoteClient(channel, pickle.loads(ready.pickled), functools.partial(_describe_end, process))
        on_exit.callback(client.shutdown)
        if ready.seed is not None:
            client.seed_requests(ready.seed)
        assert process.pid is not None
        yield _Engine(client, ready.model, process.pid)


def serve_in_two_processes(
    open_llm: Callable[[], LLM], bound: socket.socket, config: ServerConfig, drain_seconds: int, **tls: Any
) -> None:
    """Serves until a signal, and raises `ChildProcessError` if the engine's process dies first.

    `open_llm` runs in the child, and its error is raised here. It is pickled only if this process has started CUDA.
    This process must not have run torch on several threads, since their pool does not survive a fork.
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
