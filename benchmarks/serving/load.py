"""Sends a server mixed requests from many clients. A fifth are dropped midway, a tenth are malformed, and a tenth
are costly: oversized bodies, deep schemas and wide logprobs.

Each finished answer is compared with the same request alone, on an engine without a drafter. Each of the server's
processes has a cap on its address space, and /health is polled throughout.

Drafts have a fixed length unless --planned is given. Among so many short answers, the planner finds that hardly any
would repay their rows, and the run would then say nothing of speculation.
"""

import argparse
import functools
import json
import random
import resource
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from autodeploy import LLM, SamplingParams
from autodeploy.base.flag_values import positive
from benchmarks.lib.served import Endpoint, events, served

_TOPICS = "the sea", "a red fox", "prime numbers", "rain", "Rome", "tea", "the moon", "chess"
_SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1, "n": 2},
    {"temperature": 0, "repetition_penalty": 1.2, "stop": [" a", "."]},
    {"temperature": 0.7, "regex": "[a-z ]{20,40}"},
]
_MALFORMED: list[Any] = [
    b'{"prompt": "cut',
    b"\xff\xfe",
    b"[" * 5000,
    {"prompt": []},
    {"prompt": [10**9]},
    {"prompt": "x", "temperature": -1},
    {"prompt": "x", "n": 10**6},
    {"prompt": "x", "max_tokens": 10**9},
    {"prompt": "x", "regex": "("},
    {"prompt": "x", "tools": [{}]},
    {"prompt": "x", "model": "another"},
]


def _deep_schema(by_anchor: bool) -> dict[str, Any]:
    definitions: dict[str, Any] = {"25": {"$anchor": "a25", "type": "integer"}}
    for index in range(25):
        schema: dict[str, Any] = {"$ref": f"#a{index + 1}" if by_anchor else f"#/$defs/{index + 1}"}
        for _ in range(100):
            schema = {"items": schema}
        definitions[str(index)] = schema | {"$anchor": f"a{index}"}
    return {"$defs": definitions, "$ref": "#/$defs/0"}


def costly_refusals() -> dict[str, bytes]:
    """Bodies near the default limit of 8 MiB, and schemas within theirs, that must get a 4xx."""
    choices = [{"anyOf": [{"required": [f"a{at}"]}, {"required": [f"b{at}"]}]} for at in range(40)]
    bodies = {
        "a long text": {"prompt": "hello world " * 690_000},
        "a text just short of the limit on characters": {"prompt": "1" * 260_000},
        "many ids": {"prompt": [1] * 4_000_000},
        "many lists": {"prompt": "x", "user": [[]] * 2_700_000},
        "many strings": {"prompt": "x", "stop": ["a"] * 2_000_000},
        "many messages": {"messages": [{"role": "user", "content": "a"}] * 10_000},
        "a deep schema": {"prompt": "x", "json_schema": _deep_schema(by_anchor=False)},
        "a deep schema, by anchors": {"prompt": "x", "json_schema": _deep_schema(by_anchor=True)},
        "an exponential schema": {"prompt": "x", "json_schema": {"allOf": choices}},
        "too many logprobs": {"prompt": ["x"] * 8, "logprobs": 20_000, "max_tokens": 16},
    }
    return {name: json.dumps(body, separators=(",", ":")).encode() for name, body in bodies.items()}


class Job(NamedTuple):
    kind: str
    body: Any
    expected: list[list[int]] | None = None

    @property
    def path(self) -> str:
        is_chat = self.body.startswith(b'{"messages"') if isinstance(self.body, bytes) else "messages" in self.body
        return "/v1/chat/completions" if is_chat else "/v1/completions"


def costly_jobs(llm: LLM, count: int) -> list[Job]:
    kinds = [Job("malformed", body) for body in costly_refusals().values()]
    for prompt, fields in (
        ("Rome", {"logprobs": 20_000}),
        ("Tell me about tea. " * 60, {"logprobs": 20, "echo": True}),
    ):
        [result] = llm.generate(prompt, SamplingParams(max_tokens=4))
        body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "return_token_ids": True, **fields}
        kinds += [
            Job("finished", body | {"stream": streams}, [result.outputs[0].token_ids]) for streams in (False, True)
        ]
    return [kinds[index % len(kinds)] for index in range(count)]


def make_jobs(llm: LLM, count: int, distinct: int) -> list[Job]:
    rng, answered = random.Random(0), []
    for seed in range(distinct):
        text = f"Tell me about {rng.choice(_TOPICS)}."
        fields: dict[str, Any] = rng.choice(_SETTINGS) | {"seed": seed}
        params = SamplingParams(max_tokens=(length := rng.randint(2, 24)), **fields)
        question: Any = {"messages": [{"role": "user", "content": text}]} if seed % 2 else {"prompt": text}
        [result] = llm.chat(question["messages"], params) if seed % 2 else llm.generate(text, params)
        body = question | fields | {"max_tokens": length, "return_token_ids": True}
        answered.append(Job("finished", body, [output.token_ids for output in result.outputs]))
    jobs = [Job("malformed", _MALFORMED[index % len(_MALFORMED)]) for index in range(count // 10)]
    for index in range(count - len(jobs)):
        job = rng.choice(answered)
        body = job.body | {"stream": bool(index % 2)}
        endless = {"max_tokens": 64, "ignore_eos": True, "stop": None, "regex": None}
        jobs.append(Job("dropped", body | endless) if index < count // 5 else job._replace(body=body))
    rng.shuffle(jobs)
    return jobs


def run_job(server: Endpoint, job: Job) -> str:
    """The job's kind if it went as it should, and otherwise what went wrong."""
    with server.sent(job.path, job.body) as connection:
        if job.kind == "dropped" and not job.body["stream"]:
            server.ask("/health")  # By now the request has arrived.
            return job.kind
        response = connection.getresponse()
        if job.kind == "malformed" and 400 <= response.status < 500 and json.load(response)["error"]["message"]:
            return job.kind
        if response.status != 200 or job.kind == "malformed":
            return f"status {response.status}"
        ids: list[list[int]] = [[] for _ in range(job.body.get("n", 1))]
        for chunk in events(response) if job.body["stream"] else [json.load(response)]:
            if "error" in chunk:
                return "error in a stream"
            for choice in chunk["choices"]:
                ids[choice["index"]] += choice.get("token_ids", [])
            if job.kind == "dropped" and len(ids[0]) > 1:
                return job.kind
        return job.kind if ids == job.expected else "wrong tokens"


def run_jobs(server: Endpoint, jobs: list[Job], clients: int) -> Counter[str]:
    """It returns once every page is free."""
    with ThreadPoolExecutor(clients) as pool:
        outcomes = Counter(pool.map(lambda job: run_job(server, job), jobs))
    server.wait_until_idle()
    return outcomes


def _poll_health(server: Endpoint, stop: threading.Event) -> list[float]:
    """How long each call took."""
    waits = []
    while not stop.wait(0.05):
        start = time.perf_counter()
        status, _ = server.ask("/health")
        waits.append(time.perf_counter() - start)
        if status != 200:
            raise RuntimeError(f"/health gave the status {status}")
    return waits


def _time_refusals(server: Endpoint) -> None:
    for name, body in costly_refusals().items():
        start = time.perf_counter()
        status, _ = server.ask(Job("malformed", body).path, body)
        print(f"Alone, {name} gets a {status} after {time.perf_counter() - start:.2f} s")


def _resident(server: Endpoint) -> str:
    metrics = server.metrics()
    own, engines = (metrics[f"{prefix}process_resident_memory_bytes"] / 1e6 for prefix in ("", "autodeploy:engine_"))
    return f"{own:.0f} MB resident in the server and {engines:.0f} MB in its engine"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--planned", action="store_true", help="let the planner size the drafts")
    parser.add_argument("--requests", type=positive, default=1000)
    parser.add_argument("--clients", type=positive, default=32)
    parser.add_argument("--address-space-gb", type=positive, default=6)
    args = parser.parse_args()
    with LLM(args.model) as llm:
        jobs = make_jobs(llm, args.requests - args.requests // 10, 100) + costly_jobs(llm, args.requests // 10)
    random.Random(0).shuffle(jobs)
    outcomes: Counter[str] = Counter()
    # Idle prefixes stay in the cache until it is full, so a small one shows sooner whether anything else grows.
    flags = "--draft", args.draft, "--kv-cache-tokens=4096", "--max-seq-len=512", "--max-logprobs=20000"
    lengths = [] if args.planned else ["--draft-len=4"]
    cap = functools.partial(resource.setrlimit, resource.RLIMIT_AS, (args.address_space_gb * 10**9,) * 2)
    stop = threading.Event()
    with served(args.model, *flags, *lengths, preexec_fn=cap) as server, ThreadPoolExecutor(1) as poller:
        _time_refusals(server)
        polling = poller.submit(_poll_health, server, stop)
        try:
            for start in range(0, len(jobs), part := -(-len(jobs) // 5)):
                outcomes += run_jobs(server, jobs[start : start + part], args.clients)
                print(f"After {outcomes.total()} requests: all pages free, {_resident(server)}", flush=True)
        finally:
            stop.set()
        waits = sorted(polling.result())
        totals = server.metrics()
    accepted, drafted = (totals[f"vllm:spec_decode_num_{kind}_tokens_total"] for kind in ("accepted", "draft"))
    print(dict(outcomes), f"with {accepted:.0f} of {drafted:.0f} drafts accepted")
    print(f"/health took {waits[len(waits) // 2]:.3f} s at the median of {len(waits)} calls, {waits[-1]:.2f} s at most")
    return int(outcomes != Counter(job.kind for job in jobs) or not (accepted or args.planned))


if __name__ == "__main__":
    sys.exit(main())
