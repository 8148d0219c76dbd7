"""Other engines, each as a function from a prompt's ids to a timed answer."""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

_START_SECONDS = 180


class Answer(NamedTuple):
    """Prefill ends with the first token, and decode covers the rest."""

    token_ids: list[int]
    prefill_seconds: float
    decode_seconds: float


Side = Callable[[list[int], int], Answer]


@contextlib.contextmanager
def llama_server(program: str, gguf: str, options: Sequence[str] = (), slots: int = 1) -> Iterator[Side]:
    """Starts llama.cpp's server on loopback, and takes the timings that it reports itself."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(route: str, body: Any = None) -> Any:
        payload = json.dumps(body).encode() if body else None
        with opener.open(f"http://127.0.0.1:{port}/{route}", payload, timeout=3600) as response:
            return json.load(response)

    def answer(ids: list[int], max_tokens: int) -> Answer:
        greedy = {"temperature": 0, "samplers": ["temperature"], "cache_prompt": False, "return_tokens": True}
        reply = fetch("completion", {"prompt": ids, "n_predict": max_tokens, **greedy})
        return Answer(reply["tokens"], reply["timings"]["prompt_ms"] / 1000, reply["timings"]["predicted_ms"] / 1000)

    command = [program, "--model", gguf, "--threads", str(torch.get_num_threads()), *options]
    command += ["--host", "127.0.0.1", "--port", str(port), "--parallel", str(slots), "--ctx-size", str(2048 * slots)]
    command += ["--load-mode", "none"]  # A host may drop the mapped pages of a server that waits for its turn.
    command += ["--cache-ram", "0"]  # It would copy each finished prompt's KV cache, for a reuse that is turned off.
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while True:
                with contextlib.suppress(OSError):
                    fetch("health")
                    break
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise OSError(f"llama.cpp did not start:\n{log.read().decode(errors='replace')[-2000:]}")
                time.sleep(0.25)
            yield answer
        finally:
            server.terminate()


@contextlib.contextmanager
def llama_sides(
    name: str, program: str, gguf: str, draft_gguf: str, drafts: Sequence[str]
) -> Iterator[dict[str, Side]]:
    """A plain server, and one for each of `drafts`, which are written as "LENGTH:MIN_PROBABILITY"."""
    with contextlib.ExitStack() as stack:
        sides = {name: stack.enter_context(llama_server(program, gguf))}
        for setting in drafts:
            length, probability = setting.split(":")
            options = ["--spec-type", "draft-simple", "--spec-draft-model", draft_gguf]
            options += ["--spec-draft-n-max", length, "--spec-draft-p-min", probability]
            sides[f"{name}, drafts {setting}"] = stack.enter_context(llama_server(program, gguf, options))
        yield sides


class _Clock:
    """A streamer for transformers, which hands it the prompt and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def transformers_side(model: Any, assistant: Any = None) -> Side:
    def answer(ids: list[int], max_tokens: int) -> Answer:
        prompt, clock = torch.tensor([ids]), _Clock()
        options = {"max_new_tokens": max_tokens, "do_sample": False, "assistant_model": assistant, "streamer": clock}
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0, len(ids) :]
        return Answer(tokens.tolist(), clock.times[1] - clock.times[0], clock.times[-1] - clock.times[1])

    return answer
