"""The program of the engine's process. It ends when the server tells it to, or with the server."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

import torch

from autodeploy.base.errors import portable, summary
from autodeploy.base.log import logger, progress_on_stderr
from autodeploy.base.threads import share_the_gil_finely
from autodeploy.llm import LLM
from autodeploy.serve.remote.host import Host
from autodeploy.serve.remote.messages import Channel, Ready
from autodeploy.serve.served_model import ServedModel


def _exit_with(server: multiprocessing.process.BaseProcess) -> NoReturn:
    """Nobody is left to read an answer, so it waits neither for a load nor for a step."""
    server.join()
    logger.error("The server's process has died, so the engine's ends its requests and exits")
    os._exit(1)


def _ready(llm: LLM) -> Ready:
    try:
        pickled = pickle.dumps(llm.engine_client.input_processor)
    except Exception as error:
        raise ValueError(
            f"this model's tokenizer or processor cannot be pickled for the server's process ({summary(error)}): "
            "serve it in one process, with autodeploy.serve.create_app"
        ) from error
    return Ready(ServedModel.of(llm), llm.config.seed, pickled, sys.path)


def run_forked(open_llm: Callable[[], LLM], end: socket.socket, servers_sockets: list[socket.socket]) -> None:
    for inherited in servers_sockets:
        inherited.close()
    _run(open_llm, Channel(end))


def run_spawned(open_llm: Callable[[], LLM], end: socket.socket, log_level: int, num_threads: int) -> None:
    """Sets up what a fork would have inherited."""
    end.set_inheritable(False)
    torch.set_num_threads(num_threads)
    with progress_on_stderr():
        logger.setLevel(log_level)
        _run(open_llm, Channel(end))


def _run(open_llm: Callable[[], LLM], channel: Channel) -> None:
    """A signal may reach both processes, and the server decides: while it drains, the engine must go on."""
    server = multiprocessing.parent_process()
    assert server is not None
    server_id = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # It removes what it has half written.
    watcher = threading.Thread(target=_exit_with, args=(server,), name="autodeploy-server-watcher", daemon=True)
    watcher.start()
    with contextlib.ExitStack() as stack:
        try:
            llm = stack.enter_context(open_llm())
            ready = _ready(llm)
        except BaseException as error:
            channel.send(portable(error))
            return
        signal.signal(signal.SIGTERM, lambda number, _: os.kill(server_id, number))
        share_the_gil_finely()
        gc.freeze()  # Or every full collection would stall a step to scan all that start-up has left.
        host = Host(llm.engine_client, channel)
        channel.send(ready)
        try:
            host.serve()
        except EOFError:
            watcher.join()
