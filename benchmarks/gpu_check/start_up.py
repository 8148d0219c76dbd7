"""A section of `gpu_check`: times a first and a second start at the shape of Llama-3.1-8B, with default settings.

Each is a fresh process, timed from before its imports. The first has empty caches of autodeploy and Triton. The weights
are 16 GB of safetensors in a temporary folder, which have just been written and so come from the page cache.
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from autodeploy import LLM
from autodeploy.base.device import release_memory
from benchmarks.gpu_check.random_model import random_model
from benchmarks.gpu_check.section import going_on, report, section, wait_for_turn
from benchmarks.lib.llama_8b import TINY, save_configs

_SECONDS = {"first": 45, "second": 15}  # The targets on an H100.


def _save_checkpoint(folder: Path, *, emulate: bool) -> Path:
    model, _ = save_configs(folder, **TINY | {"num_hidden_layers": 1} if emulate else {})
    random_model(model, "cpu" if emulate else "cuda").save_pretrained(model, max_shard_size="5GB")
    return model


def _time_start(which: str, model: str, launched_at: float, *, emulate: bool) -> None:
    logging.basicConfig(format="%(relativeCreated)6d ms  %(message)s")
    logging.getLogger("autodeploy").setLevel(logging.INFO)
    small = {"max_num_tokens": 2, "max_seq_len": 16} if emulate else {}
    with LLM(model, device="cuda", skip_tokenizer_init=True, **small):
        seconds = time.monotonic() - launched_at
    has_target = not emulate and torch.cuda.get_device_capability() == (9, 0)
    met = seconds <= _SECONDS[which] if has_target else None
    report(f"A {which} start", f"{seconds:.1f} s", f"{_SECONDS[which]} s" * has_target, met=met)


def main(*, emulate: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = _save_checkpoint(Path(folder), emulate=emulate)
        release_memory()
        caches = {"AUTODEPLOY_CACHE": f"{folder}/autodeploy", "TRITON_CACHE_DIR": f"{folder}/triton"}
        wait_for_turn()
        for which in _SECONDS:
            command = [sys.executable, "-m", __spec__.name, *["--emulate"] * emulate]
            with going_on(f"A {which} start"):
                command += ["--start", which, str(model), str(time.monotonic())]
                subprocess.run(command, env=os.environ | caches, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", nargs=3, metavar=("WHICH", "MODEL", "LAUNCHED_AT"), help="time this process")
    with section(parser) as arguments:
        if arguments.start:
            which, model, launched_at = arguments.start
            _time_start(which, model, float(launched_at), emulate=arguments.emulate)
        else:
            main(emulate=arguments.emulate)
