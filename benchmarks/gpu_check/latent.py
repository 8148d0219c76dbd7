"""A section of `gpu_check`: times one layer of DeepSeek-V3's latent attention, with the writing of its cache."""

import argparse
import functools
from typing import NamedTuple

import torch

from autodeploy.compiler import placement
from autodeploy.kernels import ops, table
from autodeploy.kernels.cache_format import CACHE_FORMATS, cache_shapes
from autodeploy.kernels.triton import features
from autodeploy.kernels.triton.launch import cdiv
from autodeploy.runtime.gpu.attention_check import check_attention
from autodeploy.runtime.gpu.device import CudaDevice
from benchmarks.gpu_check.section import report, section

_KEY_DIM, _VALUE_DIM = 576, 512
_PAGE_SIZE = 32
_TARGET_MS = 1.0
_TARGET_CAPABILITY = 90


class _Case(NamedTuple):
    requests: int
    rows: int  # Of each request.
    context: int  # The tokens before them.
    is_tree: bool = False  # Whether all rows but the first are drafts, in a binary tree.
    heads: int = 128
    cache: str = "bfloat16"

    def __str__(self) -> str:
        rows = f"{self.requests} x {self.rows} rows{' in trees' * self.is_tree}"
        return f"Latent attention, {self.heads} heads, {self.cache}, {rows} after {self.context:,}"

    def operations(self) -> int:
        """Those of both products, for the keys that each row sees."""
        depths = [(row + 1).bit_length() - 1 if self.is_tree else row for row in range(self.rows)]
        keys = sum(self.context + depth + 1 for depth in depths)
        return 2 * self.requests * keys * self.heads * (_KEY_DIM + _VALUE_DIM)


_PREFILL = _Case(1, 512, 768)  # 146 GFLOP.
_CASES = (
    _PREFILL,
    _PREFILL._replace(cache="fp8"),
    _PREFILL._replace(heads=16),
    _Case(1, 1, 4096),
    _Case(64, 1, 1024),
    _Case(64, 4, 1024, is_tree=True),
)
_TINY_CASES = _Case(1, 4, 64, heads=16), _Case(2, 3, 8, is_tree=True, heads=2, cache="fp8")


def _arguments(case: _Case, device: torch.device) -> dict[str, object]:
    """Those of `paged_attention`, in its order."""
    random = functools.partial(torch.randn, device=device)
    integers = functools.partial(torch.tensor, device=device)
    rows, columns = case.requests * case.rows, cdiv(case.context + case.rows, _PAGE_SIZE)
    shapes = cache_shapes(case.requests * columns * _PAGE_SIZE, 1, _KEY_DIM, 0)
    k_cache, v_cache = (random(shape).to(CACHE_FORMATS[case.cache].dtype) for shape in shapes)
    tree_start = case.context if case.is_tree else case.context + case.rows - 1
    parents = [[(node - 1) // 2 for node in range(case.rows)]] * case.requests
    return {
        "q": random(rows, case.heads * _KEY_DIM),
        "k": random(rows, _KEY_DIM),
        "v": random(rows, _VALUE_DIM),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "spans": integers([[first, case.rows, case.context, tree_start] for first in range(0, rows, case.rows)]),
        "parents": integers(parents) if case.is_tree else None,
        "pages": torch.randperm(case.requests * columns, device=device).view(case.requests, columns),
        "page_size": _PAGE_SIZE,
        "scale": _KEY_DIM**-0.5,
        "window": 0,
        "causal": True,
    }


def _seconds(device: CudaDevice, case: _Case, *, checks_routes: bool) -> float:
    arguments, options = _arguments(case, device.device), {"dtype": torch.bfloat16}
    if checks_routes:
        check_attention(device, [arguments | options])
    return device.seconds(functools.partial(table.run, ops.paged_attention, table.GPU, *arguments.values(), **options))


def main(*, emulate: bool) -> None:
    device = placement.CudaDevice(0)
    with device.active():
        for case in _TINY_CASES if emulate else _CASES:
            has_target = case == _PREFILL
            # As an engine does, it drops any route that is wrong. Each other shape would compile all its routes too.
            seconds = _seconds(device, case, checks_routes=has_target)
            is_judged = has_target and features.capability_of(device.device) == _TARGET_CAPABILITY
            report(
                str(case),
                f"{seconds * 1e3:.3f} ms, {case.operations() / seconds / 1e12:.0f} TFLOP/s",
                f"{_TARGET_MS} ms" * has_target,
                met=seconds * 1e3 <= _TARGET_MS if is_judged else None,
            )


if __name__ == "__main__":
    with section(argparse.ArgumentParser(description=__doc__)) as arguments:
        main(emulate=arguments.emulate)
