"""Runs a batch on two replicas, kills one of them midway, and prints the rows. Then it runs the command."""

import json
import subprocess
import sys
import tempfile

import psutil
import pytest
import ray

from autodeploy import SamplingParams
from autodeploy.scale import connect, generate_dataset


def replicas():
    family = psutil.Process().children(recursive=True)
    return [
        process
        for process in family
        if process.status() != psutil.STATUS_ZOMBIE and "(Generate)" in " ".join(process.cmdline())
    ]


if __name__ == "__main__":
    model, draft = sys.argv[1:]
    items = [{"number": n, "prompt": f"Row {n}" * (n != 7), "sampling_params": {"seed": n}} for n in range(240)]
    options = {"batch_size": 6, "speculative_config": {"model": draft, "max_draft_len": 3}}
    with connect(replicas=2), tempfile.NamedTemporaryFile("w") as file:
        dataset, rows = ray.data.from_items(items, override_num_blocks=40), []
        with pytest.raises(ValueError, match="Ray has room for"):
            generate_dataset(dataset, model, replicas=999)
        answered = generate_dataset(
            dataset, model, SamplingParams(max_tokens=40, temperature=0.8), replicas=2, **options
        )
        victim = None
        for batch in answered.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            rows += batch.to_pylist()
            if victim is None and (
                busy := [replica for replica in replicas() if ".submit" in " ".join(replica.cmdline())]
            ):
                assert len(replicas()) == 2, "the second replica had not started when the first was at work"
                victim = busy[0]
                victim.kill()
                print(f"Killed a replica after {len(rows)} rows.", file=sys.stderr, flush=True)
        assert victim is not None, "the batch ended before a replica was seen at work"

        print("The batch is done. Running the command.", file=sys.stderr, flush=True)
        print(*(f"Line {n}" for n in range(5)), sep="\n", file=file, flush=True)
        command = [sys.executable, "-m", "autodeploy", "generate", model, "--prompts", file.name, "--max-tokens=8"]
        command += ["--replicas=1", "--threads=1", "--ray-address", ray.get_runtime_context().gcs_address]
        print(json.dumps([rows, subprocess.check_output(command, text=True).splitlines()]))
