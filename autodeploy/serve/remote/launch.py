"""Starts the engine's process, serves from this one, and leaves no process behind."""

import asyncio
import contextlib
import functools
import gc
import multiprocessing
import pickle
import signal
import socket
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

import torch
from starlette.middleware import Middleware

from autodeploy.base import device
from autodeploy.base.log import logger
from autodeploy.llm import LLM
from autodeploy.serve.app import add_service, bare_app
from autodeploy.serve.config import ServerConfig
from autodeploy.serve.process import Server, address_of
from autodeploy.serve.remote.client import RemoteClient
from autodeploy.serve.remote.engine_main import run_forked, run_spawned
from autodeploy.serve.remote.lobby import Loading, Lobby
from autodeploy.serve.remote.messages import Channel
from autodeploy.serve.service import Service

_SECONDS_TO_EXIT = 5


def _describe_end(process: BaseProcess) -> str:
    process.join(_SECONDS_TO_EXIT)
    if (code := process.exitcode) is None:
        return "the engine's process has stopped answering"
    if code < 0:
        advice = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
        return f"the engine's process was ended by signal {-code} ({signal.strsignal(-code)}){advice}"
    return f"the engine's process has exited with the code {code}"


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


class _EngineProcess:
    def __init__(self, open_llm: Callable[[], LLM], bound: socket.socket) -> None:
        self._process, self._channel = _start(open_llm, bound)
        self._is_loading = True
        self.client: RemoteClient | None = None

    def service(self, config: ServerConfig) -> Service:
        """Waits until the model has loaded, or raises the error that kept it from that."""
        try:
            ready = self._channel.receive()
        except EOFError:
            raise ChildProcessError(_describe_end(self._process)) from None
        self._is_loading = False
        if isinstance(ready, BaseException):
            raise ready
        sys.path += [folder for folder in ready.import_path if folder not in sys.path]
        describe_end = functools.partial(_describe_end, self._process)
        self.client = RemoteClient(self._channel, pickle.loads(ready.pickled), describe_end)
        if ready.seed is not None:
            self.client.seed_requests(ready.seed)
        service = Service(self.client, ready.model, config)
        assert self._process.pid is not None
        service.metrics.add_engine_process(self._process.pid)
        return service

    def stop(self) -> None:
        """Ends its requests, or its load."""
        if self.client:
            self.client.shutdown()
        elif self._is_loading:
            self._process.terminate()
            self._see_out()

    def close(self) -> None:
        try:
            self.stop()
        finally:
            self._see_out()
            self._channel.close()

    def _see_out(self) -> None:
        self._process.join(_SECONDS_TO_EXIT)
        self._process.kill()
        self._process.join()


class _LoadingServer(Server):
    """It listens from the start, and gets its routes when the model has loaded. `error` is why it has stopped."""

    def __init__(self, engine: _EngineProcess, config: ServerConfig, drain_seconds: int, **tls: Any) -> None:
        self._engine = engine
        self._settings = config
        self._loading = Loading()
        self.error: BaseException | None = None
        lobby = Middleware(Lobby, config=config, loading=self._loading)
        super().__init__(bare_app(config, lobby), drain_seconds, engine.stop, **tls)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        address = address_of(sockets[0], has_tls=self.config.is_ssl)
        await super().startup(sockets)
        logger.info("Listening on %s. Requests wait until the model has loaded.", address)
        self._opening = asyncio.create_task(self._open(address))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A load has nothing to drain, so the command ends as any other does."""
        if not self._loading.is_over.is_set():
            self._fail(SystemExit(128 + sig))
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if not self._loading.is_over.is_set():
            self._loading.end("The server stopped before the model had loaded")
            asyncio.get_running_loop().run_in_executor(None, self._engine.stop)
        await super().shutdown(sockets)

    async def _open(self, address: str) -> None:
        service = await asyncio.to_thread(self._load)
        if service is None or self.error:
            return
        add_service(self._app, service)
        gc.freeze()  # Or every full collection would stall the event loop to scan all that start-up has left.
        self._loading.end()
        logger.info("Serving on %s", address)

    def _load(self) -> Service | None:
        try:
            service = self._engine.service(self._settings)
        except BaseException as error:
            self._fail(error)
            return None
        assert self._engine.client
        self._engine.client.lost.add_done_callback(lambda lost: self._fail(ChildProcessError(lost.result())))
        return service

    def _fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.stop_after_failure()


def serve_in_two_processes(
    open_llm: Callable[[], LLM], bound: socket.socket, config: ServerConfig, drain_seconds: int, **tls: Any
) -> None:
    """Serves until a signal, and raises `ChildProcessError` if the engine's process dies first.

    `open_llm` runs in the child, and its error is raised here. It is pickled only if this process has started CUDA.
    This process must not have run torch on several threads, since their pool does not survive a fork.
    """
    with contextlib.closing(_EngineProcess(open_llm, bound)) as engine:
        torch.set_num_threads(1)  # For images' processors. The cores are the engine's.
        server = _LoadingServer(engine, config, drain_seconds, **tls)
        server.serve_on(bound)
    if server.error:
        raise server.error
