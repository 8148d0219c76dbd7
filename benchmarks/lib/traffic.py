"""The bytes that a plain decode step must read, and how fast this machine can read."""

import os
import statistics
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

from autodeploy import LLM
from autodeploy.kernels import ops
from benchmarks.lib.peers import Answer
from benchmarks.lib.tables import decode_rate


class Traffic(NamedTuple):
    weights: int
    cache_per_token: int

    @classmethod
    def of(cls, llm: LLM) -> "Traffic":
        graph = llm.graphs["target"].graph
        matmuls = graph.find_nodes(op="call_function", target=ops.packed_linear)
        attentions = graph.find_nodes(op="call_function", target=ops.paged_attention)
        entries = sum(side.meta["val"].numel() for node in attentions for side in node.args[1:3])
        return cls(
            sum(node.args[1].meta["val"].nbytes for node in matmuls), entries * llm.config.cache_format.dtype.itemsize
        )

    def per_step(self, context: float) -> float:
        return self.weights + self.cache_per_token * context

    def summary(self, prompts: list[list[int]], plain: list[Answer], bandwidths: list[float]) -> str:
        """How near plain decoding came to the bandwidths that were measured beside it."""
        pairs = zip(prompts, plain, strict=True)
        contexts = [len(ids) + done for ids, answer in pairs for done in range(1, len(answer.token_ids))]
        bandwidth = statistics.mean(bandwidths)
        lines = [
            f"Read bandwidth: {bandwidth / 1e9:.1f} GB/s ({min(bandwidths) / 1e9:.1f} to {max(bandwidths) / 1e9:.1f})"
        ]
        for what, size in (("weights", self.weights), ("weights and cache", self.per_step(statistics.mean(contexts)))):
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
