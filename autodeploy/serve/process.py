"""The server as a process: its socket, and its draining on a signal."""

import asyncio
import contextlib
import gc
import signal
import socket
from collections.abc import Callable, Iterator
from typing import Any

import uvicorn

from autodeploy.core.progress import logger

_SECONDS_TO_SEND_ERRORS = 5


def bind(host: str, port: int) -> socket.socket:
    """Binds a socket without listening, so that connections are refused while the model loads."""
    with contextlib.ExitStack() as on_failure:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            bound = on_failure.enter_context(socket.socket(family, kind, protocol))
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
        except (OSError, UnicodeError) as error:
            raise OSError(f"cannot listen on {host!r}, port {port}: {error}. Choose another --host or --port") from None
        on_failure.pop_all()
    return bound


def url_of(host: str, port: int, *, has_tls: bool) -> str:
    return f"{'https' if has_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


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


class Server(uvicorn.Server):
    """A uvicorn server that drains on a signal.

    After a signal, open requests have `drain_seconds` to finish. `give_up` then ends the rest with an error.
    """

    def __init__(self, app: Any, drain_seconds: int, give_up: Callable[[], None], **tls: Any) -> None:
        options: Any = {"lifespan": "off", "ws": "none", "log_level": "warning", "server_header": False} | tls
        super().__init__(
            uvicorn.Config(app, timeout_graceful_shutdown=drain_seconds + _SECONDS_TO_SEND_ERRORS, **options)
        )
        self._drain_seconds = drain_seconds
        self._give_up = give_up

    def serve_on(self, bound: socket.socket) -> None:
        gc.freeze()  # Or every full collection would stall the event loop to scan all that start-up has left.
        bound.listen(self.config.backlog)
        host, port = bound.getsockname()[:2]
        with handling_signals(self.handle_exit):  # Uvicorn raises the signal again once it has drained.
            logger.info("Serving on %s", url_of(host, port, has_tls=self.config.is_ssl))
            self.run([bound])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Draining %d open requests", len(self.server_state.tasks))
        loop = asyncio.get_running_loop()
        timer = loop.call_later(self._drain_seconds, loop.run_in_executor, None, self._give_up)
        await super().shutdown(sockets)
        timer.cancel()
