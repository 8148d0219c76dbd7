"""The server as a process: its socket, and its draining on a signal."""

import asyncio
import contextlib
import errno
import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from autodeploy.base.errors import frames_of
from autodeploy.base.log import logger
from autodeploy.base.threads import share_the_gil_finely

_SECONDS_TO_SEND_ERRORS = 5
_SECONDS_FOR_THREADS = 2
_MOST_HEADER_BYTES = 2**16


def bind(host: str, port: int) -> socket.socket:
    """A socket that listens already."""
    with contextlib.ExitStack() as on_failure:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            bound = on_failure.enter_context(socket.socket(family, kind, protocol))
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
            bound.listen()
        except (OSError, UnicodeError) as error:
            raise OSError(f"cannot listen on {host!r}, port {port}: {error}. Choose another --host or --port") from None
        on_failure.pop_all()
    return bound


def _remove_if_abandoned(path: Path) -> None:
    """Only a socket on which nobody listens, as a killed server leaves it."""
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


@contextlib.contextmanager
def bind_unix(path: Path) -> Iterator[socket.socket]:
    """A listening Unix socket. Its file is removed at the end, unless a later server has put its own there."""
    with socket.socket(socket.AF_UNIX) as bound:
        try:
            _remove_if_abandoned(path)
            bound.bind(str(path))
            bound.listen()
        except OSError as error:
            raise OSError(f"cannot listen on {path}: {error}. Choose another --uds") from None
        ours = _identity(path)
        try:
            yield bound
        finally:
            with contextlib.suppress(OSError):
                if _identity(path) == ours:
                    path.unlink()


def url_of(host: str, port: int, *, has_tls: bool) -> str:
    return f"{'https' if has_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def address_of(bound: socket.socket, *, has_tls: bool) -> str:
    if bound.family == socket.AF_UNIX:
        return f"unix:{bound.getsockname()}"
    host, port = bound.getsockname()[:2]
    return url_of(host, port, has_tls=has_tls)


def check_tls(options: dict[str, Any]) -> None:
    """Has uvicorn load the files of its `ssl_` options, which it would otherwise do only after the model."""
    if not options:
        return
    if "ssl_certfile" not in options:
        raise ValueError(f"--{min(options).replace('_', '-')} needs --ssl-certfile")
    try:
        uvicorn.Config(lambda *_: None, interface="asgi3", ws="none", log_config=None, **options).load()
    except OSError as error:
        files = ", ".join(str(value) for name, value in options.items() if name.endswith(("file", "certs")))
        raise OSError(f"cannot set up TLS from {files}: {error}") from None


@contextlib.contextmanager
def handling_signals(handler: Callable[[int, Any], object]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def _without_messages(record: logging.LogRecord) -> bool:
    """A filter for uvicorn's log of an error that has escaped the app."""
    if record.exc_info and (error := record.exc_info[1]):
        record.exc_info, record.exc_text = None, frames_of(error)
    return True


class _HttpProtocol(HttpToolsProtocol):
    """Uvicorn's faster protocol, which by itself would gather a request's headers without limit."""

    _unfinished_bytes = 0  # Those received since the headers, or a part of the body, last came whole.

    def data_received(self, data: Any) -> None:  # Bytes, or in later versions of uvicorn a view of them.
        self._unfinished_bytes += len(data)
        super().data_received(data)
        if self._unfinished_bytes > _MOST_HEADER_BYTES and not self.transport.is_closing():
            reason = f"The request's headers are over the limit of {_MOST_HEADER_BYTES:,} bytes"
            logger.info('A request got 400 reason="%s"', reason)
            self.send_400_response(reason)

    def on_headers_complete(self) -> None:
        self._unfinished_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unfinished_bytes = 0
        super().on_body(body)


class Server(uvicorn.Server):
    """A uvicorn server that drains on a signal.

    After a signal, open requests have `drain_seconds` to finish. The rest then get an error: `give_up` ends those
    that are in the engine.
    """

    def __init__(self, app: FastAPI, drain_seconds: int, give_up: Callable[[], None], **tls: Any) -> None:
        options: Any = {"lifespan": "off", "ws": "none", "log_level": "warning", "server_header": False} | tls
        seconds = drain_seconds + _SECONDS_TO_SEND_ERRORS
        super().__init__(uvicorn.Config(app, http=_HttpProtocol, timeout_graceful_shutdown=seconds, **options))
        logging.getLogger("uvicorn.error").addFilter(_without_messages)
        self._drain_seconds = drain_seconds
        self._give_up = give_up
        self._app = app
        self._exit_timers: contextlib.ExitStack | None = None  # Only for a server that is its process's one job.
        self._has_failed = False

    def serve_on(self, bound: socket.socket) -> None:
        """Serves as this process's one job, and shuts the engine down. If that takes too long, the process exits."""
        share_the_gil_finely()
        # Uvicorn raises the signal again once it has drained.
        with handling_signals(self.handle_exit), contextlib.ExitStack() as self._exit_timers:
            self.run([bound])
            self._give_up()
            self._exit_within(_SECONDS_FOR_THREADS)
            if service := self._app.state.service:
                service.preparers.join()

    def stop_after_failure(self) -> None:
        """For any thread, once the engine is gone for good. Nothing is left to drain."""
        self._has_failed = True
        self._drain_seconds = 0
        self.config.timeout_graceful_shutdown = _SECONDS_TO_SEND_ERRORS
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._app.state.service:
            logger.info("Draining %d open requests", len(self.server_state.tasks))
        self._exit_within(self._drain_seconds + _SECONDS_TO_SEND_ERRORS + _SECONDS_FOR_THREADS)
        timer = asyncio.get_running_loop().call_later(self._drain_seconds, self._end_the_rest)
        await super().shutdown(sockets)
        timer.cancel()

    def _exit_within(self, seconds: float) -> None:
        """Ends the process if `serve_on` has not returned by then."""
        if self._exit_timers:
            timer = threading.Timer(seconds, self._exit_at_once)
            timer.start()
            self._exit_timers.callback(timer.cancel)

    def _exit_at_once(self) -> None:
        """An orderly exit would wait for every thread, and abort the process over a daemon that is inside torch."""
        logger.warning("Exiting without waiting for the work that is still running")
        for child in multiprocessing.active_children():
            child.kill()
            child.join(_SECONDS_FOR_THREADS)
        os._exit(int(self._has_failed))

    def _end_the_rest(self) -> None:
        if service := self._app.state.service:
            service.preparers.give_up()
        asyncio.get_running_loop().run_in_executor(None, self._give_up)
