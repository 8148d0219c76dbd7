"""How fast this machine can read, and how near plain decoding comes to that."""

import os
import statistics
import subprocess
from pathlib import Path

import torch
from torch.fx import GraphModule

from autodeploy.inspect.traffic import decode_traffic
from benchmarks.lib.peers import Answer
from benchmarks.lib.tables import decode_rate


def bandwidth_summary(
    target: GraphModule, prompts: list[list[int]], plain: list[Answer], bandwidths: list[float]
) -> str:
    """How near plain decoding came to the bandwidths that were measured beside it."""
    pairs = zip(prompts, plain, strict=True)
    contexts = [len(ids) + done for ids, answer in pairs for done in range(1, len(answer.token_ids))]
    read = decode_traffic(target, round(statistics.mean(contexts)) - 1)
    bandwidth = statistics.mean(bandwidths)
    lines = [f"Read bandwidth: {bandwidth / 1e9:.1f} GB/s ({min(bandwidths) / 1e9:.1f} to {max(bandwidths) / 1e9:.1f})"]
    for what, size in (("weights", read.weights), ("weights and cache", sum(read))):
        share = decode_rate(plain) * size / bandwidth
        lines.append(f"Plain decode reads {size / 1e9:.2f} GB of {what} a token, at {share:.0%} of that rate")
    return "\n".join(lines)


class BandwidthMeter:
    """Builds `bandwidth.cpp` in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._program, source = folder / "bandwidth", Path(__file__).with_name("bandwidth.cpp")
        flags = ["-O3", "-march=native", "-pthread", "-o", str(self._program), str(source)]
        subprocess.run([os.environ.get("CXX", "c++"), *flags], check=True)

    def measure(self, size: int) -> float:
        """Bytes a second, over at least `size` bytes."""
        return float(subprocess.check_output([self._program, str(max(size, 2**30)), str(torch.get_num_threads())]))
