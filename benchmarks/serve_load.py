"""Sends a server mixed requests from many clients. A fifth are dropped midway, and a tenth are malformed.

Each finished answer is compared with the same request alone, on an engine without a drafter.
"""

import argparse
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from autodeploy import LLM, SamplingParams
from autodeploy.cli.flags import positive
from benchmarks.served import Endpoint, events, served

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


class Job(NamedTuple):
    kind: str
    body: Any
    expected: list[list[int]] | None = None

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if isinstance(self.body, dict) and "messages" in self.body else "/v1/completions"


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--requests", type=positive, default=1000)
    parser.add_argument("--clients", type=positive, default=32)
    args = parser.parse_args()
    with LLM(args.model) as llm:
        jobs = make_jobs(llm, args.requests, 100)
    outcomes: Counter[str] = Counter()
    # Idle prefixes stay in the cache until it is full, so a small one shows sooner whether anything else grows.
    with served(args.model, "--draft", args.draft, "--kv-cache-tokens=4096", "--max-seq-len=512") as server:
        for start in range(0, len(jobs), part := -(-len(jobs) // 5)):
            outcomes += run_jobs(server, jobs[start : start + part], args.clients)
            resident = server.metrics()["process_resident_memory_bytes"]
            print(f"After {outcomes.total()} requests: all pages free, {resident / 1e6:.0f} MB resident", flush=True)
        totals = server.metrics()
    print(dict(outcomes), f"with {totals['vllm:spec_decode_num_accepted_tokens_total']:.0f} drafts accepted")
    return int(outcomes != Counter(job.kind for job in jobs))


if __name__ == "__main__":
    sys.exit(main())
