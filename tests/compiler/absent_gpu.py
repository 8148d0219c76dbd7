"""Starts an engine twice for a GPU that is not there: `python -m tests.compiler.absent_gpu MODEL OPTIONS`.

Triton works out each launch's specialisation as it would on an H100, but compiles and runs nothing, so every comparison
is told to pass. For each start it prints the kernels that were compiled ahead, and by stage those that were not.
"""

import collections
import json
import sys
import threading
from unittest import mock

import torch
import triton

from autodeploy import LLM
from autodeploy.base import device, progress
from autodeploy.compiler import check, placement, region_check
from autodeploy.kernels import ops, table
from autodeploy.kernels.cuda import cublaslt
from autodeploy.kernels.triton import launch
from autodeploy.runtime.gpu import attention_check, self_check, tuning
from tests.kernels.triton.compile_ahead import AbsentDriver


class AbsentDevice:
    device = torch.device("cpu")

    def __init__(self, index):
        self.active = self.scratch_pool = mock.MagicMock
        self.identity, self.cuda_release, self.free_bytes = lambda: ["absent"], lambda: (12, 8), lambda: 2**26
        self.seconds = self.peak_bytes = lambda work: (work(), 1)[1]
        self.capture = lambda work: lambda: None
        self.stamp = lambda cells: None
        self.staging = lambda size: torch.empty(size, dtype=torch.uint8)
        self.download = lambda source: torch.zeros_like(source).numpy


def zeros_from(op):
    def run(*args, **_):
        results = op(*(arg.to("meta") if isinstance(arg, torch.Tensor) else arg for arg in args))
        return results and [torch.zeros_like(result, device=args[0].device) for result in results]

    return run


def pass_every_comparison():
    for module in (self_check, tuning, attention_check):
        module.have_same_bits = lambda *_: True
        module.always_gives = lambda work, expected: work() is not None
    region_check.wrong_outputs = lambda *args, compare=region_check.wrong_outputs: compare(*args)[:0]
    torch.allclose = lambda *_, **__: True
    self_check._Cases._tree = lambda _: iter(())
    check.CompileCheck._errors = lambda _, rows: torch.zeros(len(rows))
    for op, kernels in table.KERNELS[table.GPU].items():
        kernels[:] = [kernel._replace(run=zeros_from(op)) if kernel.is_cuda else kernel for kernel in kernels]
    table.KERNELS[table.GPU][ops.gather_rows] = [table.Kernel(lambda x, rows: x.new_empty(len(rows), *x.shape[1:]))]
    cublaslt.matmul = lambda x, weight, dtype: x.new_empty(len(x), len(weight), dtype=dtype)


def main(model, options):
    ahead, late, launchers, functions = [], collections.defaultdict(list), [], set()

    def compile_nothing(source, **_):
        functions.add(source.fn)
        if threading.current_thread() is threading.main_thread():
            late[progress._display.get()._shown.description].append(source.name)
        else:
            ahead.append(source.name)
        return mock.Mock(src=source)

    driver = AbsentDriver(90)
    driver.launcher_cls = lambda source, metadata: launchers.append(source.name)
    triton.runtime.driver.set_active(driver)
    triton.compiler.compile = compile_nothing
    placement.CudaDevice, device.gpu_problem, tuning._LEAST_WEIGHTS = AbsentDevice, lambda index: None, 1
    launch.start = lambda function, grid, args, given: args[0].is_meta or function.warmup(*args, grid=grid, **given)
    pass_every_comparison()
    with mock.patch.object(placement, "check_static", wraps=placement.check_static) as check_static:
        for _ in range(2):
            LLM(model, device="cuda", **options)
            found = {"ahead": ahead, "late": late, "launchers": launchers, "static_checks": check_static.call_count}
            print(json.dumps(found))
            for function in functions:
                function.device_caches.clear()
            for record in (ahead, late, launchers):
                record.clear()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
