"""A case's clients, as threads that call an `LLM`, or that drain the streams of a server in another process."""

import contextlib
import json
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import transformers

from autodeploy import LLM, SamplingParams
from autodeploy.base.flag_values import flag_of
from benchmarks.paced import patches
from benchmarks.paced.cases import Case
from benchmarks.paced.model import Model
from benchmarks.paced.setup import Setup

Send = Callable[[list[int], dict[str, Any]], object]


class Load(NamedTuple):
    clients: list[Future[None]]
    count_tokens: Callable[[], float]  # Those generated so far.

    def check(self) -> None:
        """Raises the error of a client that has failed."""
        for client in self.clients:
            if client.done():
                client.result()


@contextlib.contextmanager
def _clients(case: Case, model: Model, send: Send, end_requests: Callable[[], object]) -> Iterator[list[Future[None]]]:
    is_over = threading.Event()

    def run(client: int) -> None:
        for request in case.requests(model, client):
            if is_over.is_set():
                return
            send(*request)

    with ThreadPoolExecutor(case.clients) as pool:
        try:
            yield [pool.submit(run, client) for client in range(case.clients)]
        finally:
            is_over.set()
            end_requests()


@contextlib.contextmanager
def in_process(case: Case, model: Model, setup: Setup) -> Iterator[Load]:
    def send(prompt: list[int], params: dict[str, Any]) -> None:
        llm.generate_async(prompt, SamplingParams(**params)).result()

    def count_tokens() -> float:
        metrics: list[Any] = llm.get_metrics()
        return sum(metric.value for metric in metrics if metric.name == "vllm:generation_tokens")

    with (
        patches.applied(setup),
        LLM(model.target, **case.engine_options(model)) as llm,
        _clients(case, model, send, llm.shutdown) as clients,
    ):
        yield Load(clients, count_tokens)


def _flags(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if value is True:
            yield flag_of(name)
        elif value is not None:
            yield f"{flag_of(name)}={json.dumps(value) if isinstance(value, dict) else value}"


def _drain(port: int, body: dict[str, Any]) -> None:
    """Reads a stream to its end, and parses none of it."""
    data = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(data)}\r\n"
    with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rb") as reader:
        connection.sendall(f"{head}Content-Type: application/json\r\nConnection: close\r\n\r\n{data}".encode())
        response = reader.read()
    if b"[DONE]" not in response or b'{"error":' in response:
        raise ConnectionError(f"a stream ended with {response[-500:]!r}")


@contextlib.contextmanager
def over_http(case: Case, model: Model, setup: Setup) -> Iterator[Load]:
    from benchmarks.lib.served import served  # It needs the server's packages.

    def send(prompt: list[int], params: dict[str, Any]) -> None:
        _drain(server.port, {"prompt": tokenizer.decode(prompt), "stream": True, **params})

    tokenizer = transformers.AutoTokenizer.from_pretrained(model.target)
    flags = *_flags(case.engine_options(model)), "--drain-seconds=0"
    with (
        served(model.target, *flags, command=patches.command(setup)) as server,
        _clients(case, model, send, server.process.terminate) as clients,
    ):
        yield Load(clients, lambda: server.metrics()["vllm:generation_tokens_total"])
