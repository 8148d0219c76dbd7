"""Starts `autodeploy serve` as a process of its own, and reads its streams and metrics."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

_SECONDS_TO_START = 900


class Endpoint:
    def __init__(self, port: int) -> None:
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    @contextlib.contextmanager
    def sent(self, path: str, body: Any = None, **headers: str) -> Iterator[http.client.HTTPConnection]:
        """The connection of a request that has been sent. A body that is not bytes goes as JSON."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
            connection.request("GET" if data is None else "POST", path, data, headers)
            yield connection

    def ask(self, path: str, body: Any = None, **headers: str) -> tuple[int, Any]:
        with self.sent(path, body, **headers) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def metrics(self) -> Counter[str]:
        """Each metric, summed over its labels."""
        totals: Any = Counter()
        with self.sent("/metrics") as connection:
            for family in text_string_to_metric_families(connection.getresponse().read().decode()):
                for sample in family.samples:
                    totals[sample.name] += sample.value
        return totals

    def wait_for(self, seconds: float = 60, **wanted: float) -> None:
        """Until these of vLLM's metrics have these values."""
        deadline = time.monotonic() + seconds
        while (found := {name: self.metrics()[f"vllm:{name}"] for name in wanted}) != wanted:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the server's metrics are still {found}")
            time.sleep(0.02)

    def wait_until_idle(self) -> None:
        self.wait_for(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)


def events(response: http.client.HTTPResponse) -> Iterator[Any]:
    """The chunks of a stream, which must end as a whole one does."""
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.startswith(b"data: "):
            yield json.loads(line.removeprefix(b"data: "))
    raise ConnectionError("the stream was cut short")


class Served(Endpoint):
    def __init__(self, process: "subprocess.Popen[bytes]", log: Path) -> None:
        self.process, self._log = process, log
        super().__init__(int(self.wait_to_say(r"Serving on http://127.0.0.1:(\d+)")[1]))

    @property
    def log(self) -> str:
        return self._log.read_text()

    def wait_to_say(self, pattern: str) -> re.Match[str]:
        deadline = time.monotonic() + _SECONDS_TO_START
        while True:
            is_over = self.process.poll() is not None or time.monotonic() > deadline
            if found := re.search(pattern, self.log):
                return found
            if is_over:
                raise RuntimeError(f"the server never said {pattern!r}:\n{self.log[-3000:]}")
            time.sleep(0.05)


@contextlib.contextmanager
def served(
    *arguments: Any, command: Sequence[Any] = (sys.executable, "-m", "autodeploy"), **options: Any
) -> Iterator[Served]:
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*command, "serve", *map(str, arguments), "--port=0"], stdout=log, stderr=log, **options
        )
        try:
            yield Served(process, Path(log.name))
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(90)
            process.kill()
