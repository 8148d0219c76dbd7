"""Measures start-up time and peak memory in fresh processes: one with an empty compile cache, then warm ones."""

import argparse
import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_WARM_STARTS = 3


def _measure(args: argparse.Namespace) -> dict[str, float]:
    importlib.import_module("torch")
    importlib.import_module("transformers")
    start = time.perf_counter()
    from autodeploy import LLM, SamplingParams

    llm = LLM(args.model, speculative_config={"model": args.draft} if args.draft else None)
    seconds = time.perf_counter() - start

    from autodeploy.factories.target.models import open_model
    from benchmarks.lib.internals import engine_of
    from benchmarks.lib.prompts import encode_prompts, read_prompts

    prompt = max(encode_prompts(llm, read_prompts(args.prompts)[: args.limit]), key=len)
    llm.generate(prompt, SamplingParams(max_tokens=args.max_tokens, ignore_eos=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    kv_cache = engine_of(llm).kv_cache
    slots = [(group.pool.num_touched, group.spec) for group in kv_cache.groups]
    files = [file for name in (args.model, args.draft) if name for file in open_model(name).weights_key()]
    return {
        "seconds": seconds,
        "peak": peak,
        "cache": sum(count * spec.page_bytes(kv_cache.page_size) for count, spec in slots),
        "checkpoints": sum(f[1] for f in files),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft")
    parser.add_argument("--prompts", type=Path, required=True, help="the longest one is answered")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(_measure(args)))
        return

    print(
        "| Start | Seconds beyond imports | Peak memory, GB | Checkpoints, GB | Cache in use, GB |\n" + "|---" * 5 + "|"
    )
    with tempfile.TemporaryDirectory() as cache:
        for name in ["first"] + ["later"] * _WARM_STARTS:
            command = [sys.executable, "-m", "benchmarks.cpu.footprint", *sys.argv[1:], "--child"]
            run = json.loads(subprocess.check_output(command, env={**os.environ, "AUTODEPLOY_CACHE": cache}))
            sizes = " | ".join(f"{run[size] / 1e9:.2f}" for size in ("peak", "checkpoints", "cache"))
            print(f"| {name} | {run['seconds']:.2f} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
