"""The server's app as a deployment on Ray Serve."""

import asyncio
import logging
import threading
import time
import uuid
from typing import Any

import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from autodeploy.base.errors import summary
from autodeploy.base.log import logger
from autodeploy.base.threads import share_the_gil_finely
from autodeploy.compat.options import engine_config
from autodeploy.scale import private_ray
from autodeploy.scale.board import MetricsBoard
from autodeploy.scale.cluster import Replica
from autodeploy.serve import create_app, gate
from autodeploy.serve.config import ServerConfig
from autodeploy.serve.process import handling_signals, url_of
from autodeploy.serve.served_model import ServedModel

_APPLICATION = "autodeploy"
_SECONDS_TO_END = 15
_SPARE_PLACES = 64  # Ray would queue without limit what the app should answer with 429.


class _Forwarded(Response):
    """A response that hands its request on to an ASGI app."""

    def __init__(self, app: Any, request: Request) -> None:
        super().__init__()
        self._app = app
        self._request = request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(self._request.scope, self._request.receive, send)


class Engine:
    """One replica: an engine and its FastAPI app."""

    def __init__(self, replica: Replica, options: dict[str, Any], board: str, log_level: int) -> None:
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(log_level)
        logger.propagate = False
        if gate.is_loopback(host := ray.util.get_node_ip_address()):
            private_ray.bind_grpc_to(host)
        share_the_gil_finely()
        self._app = create_app(replica.open(), **options)
        self._service = self._app.state.service
        self._board = MetricsBoard(board, serve.get_replica_context().replica_id.unique_id, self._service.metrics.text)
        self._service.metrics_text = self._board.merged

    async def __call__(self, request: Request) -> Response:
        return _Forwarded(self._app, request)

    async def served(self) -> ServedModel:
        """For the command to log, since Ray keeps a replica's log in a file."""
        return self._service.served

    async def check_health(self) -> None:
        """Raises if the engine has failed, so that Ray replaces the replica. Otherwise posts its metrics."""
        if (failure := self._service.failure) is not None:
            raise RuntimeError(summary(failure))
        await asyncio.to_thread(self._board.post)


def serve_replicas(
    replica: Replica, count: int, options: dict[str, Any], host: str, port: int, drain_seconds: int, **tls: Any
) -> None:
    """Serves `count` replicas until a signal arrives, and returns once they have drained."""
    quiet: Any = {"log_level": logging.WARNING, "enable_access_log": False}
    if serve.status().proxies:
        raise ValueError("Ray Serve is already running on this cluster, on an address of its own: shut it down first")
    batch_size = engine_config(replica.model, replica.options | {"device": "cpu"}).max_batch_size
    deployment = serve.deployment(
        num_replicas=count,
        ray_actor_options=replica.resources,
        max_ongoing_requests=batch_size + ServerConfig(**options).max_queue + _SPARE_PLACES,
        max_queued_requests=_SPARE_PLACES,
        graceful_shutdown_timeout_s=drain_seconds,
        health_check_period_s=1,
        logging_config=quiet,
    )(Engine)
    stopped = threading.Event()
    try:
        serve.start(http_options={"host": host, "port": port, **tls}, proxy_location="HeadOnly", logging_config=quiet)
        try:
            replicas = serve.run(
                deployment.bind(replica, options, uuid.uuid4().hex, logger.getEffectiveLevel()), name=_APPLICATION
            )
        except RuntimeError as error:
            raise ValueError(f"The replicas could not start: {str(error).strip().splitlines()[-1]}") from error
        replicas.served.remote().result().log()
        with handling_signals(lambda *_: stopped.set()):
            logger.info("Serving on %s", url_of(host, port, has_tls=bool(tls)))
            stopped.wait()
        logger.info("Draining %d replicas", count)
        private_ray.start_deleting(_APPLICATION)
        deadline = time.monotonic() + drain_seconds + _SECONDS_TO_END
        while _APPLICATION in serve.status().applications and time.monotonic() < deadline:
            time.sleep(0.1)
    finally:
        serve.shutdown()
