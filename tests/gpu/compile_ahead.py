"""Compiles the kernels for a GPU that is not there: `python -m tests.gpu.compile_ahead 90 [--all]`.

It compiles what an EAGLE-3 step of Llama-3.1-8B launches, at 16 and 512 rows, and DeepSeek-V3's latent attention.
Then come the other kernels at the shapes of the op cases, and the GEMM for each kind of codes; with `--all`, at every
shape of those. It prints a line of JSON for each variant.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from autodeploy.compiler.build import open_drafter, open_target
from autodeploy.compiler.graphs import Graphs
from autodeploy.compiler.placement import blank_step
from autodeploy.core.compat import engine_config
from autodeploy.kernels import ops
from autodeploy.kernels.triton import KERNELS, launch
from autodeploy.kernels.triton.ahead import follow_on
from autodeploy.kernels.weight_format import WeightFormat
from autodeploy.runtime.gpu.buckets import Buckets, Variant
from autodeploy.runtime.gpu.program import Program
from autodeploy.runtime.gpu.run_ahead import rewritten
from autodeploy.runtime.gpu.runner import queue_step
from autodeploy.transforms.context import Context
from autodeploy.transforms.settings import Pipeline
from benchmarks.llama_8b import save_configs
from tests.gpu.op_checks import ON_THE_HOST, for_a_gpu
from tests.kernels.cases import CASES

META = torch.device("meta")


class AbsentDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


def large_step():
    """The step graph, with its weights and caches on the meta device."""
    with tempfile.TemporaryDirectory() as folder:
        model, drafting = save_configs(Path(folder), num_hidden_layers=7)
        config = engine_config(model, {"device": "cpu", "skip_loading_weights": True, "speculative_config": drafting})
        target = open_target(config)
        drafter, placed = open_drafter(config, target, None), {"gpu": META, "on_meta": True}
        context = Context(
            target.weights, WeightFormat("bfloat16"), drafter.aux_hidden_layers, cache_dtype=torch.bfloat16, **placed
        )
        graphs = Graphs(target, drafter, context, Pipeline())
        graphs.add_caches(32, {spec.name: 1024 for spec in graphs.kv_cache_specs})
        return graphs.splice(config.speculative_config)["step"]


def launch_latent_attention(dtype):
    """At DeepSeek-V3's shape. The check that ends compiling uses a cache of float32."""
    q, k, v = (torch.empty(16, width, device=META) for width in (128 * 576, 576, 512))
    caches = [torch.empty(shape, dtype=dtype, device=META) for shape in ops.cache_shapes(4096, 1, 576, 0)]
    tables = [torch.empty(1, columns, dtype=torch.int64, device=META) for columns in (4, 16, 128)]
    KERNELS[ops.paged_attention](q, k, v, *caches, *tables, 32, 0.1, 0, True)


def describe(function, compiled, arguments, source):
    ptx, ir = compiled.asm["ptx"], compiled.asm["ttgir"]
    return {
        "kernel": f"{function.module.rpartition('.')[2]}.{function.__name__}",
        "source": source,
        "weights": str(getattr(arguments.get("weight"), "dtype", None)),
        "rows": arguments.get("ROWS"),
        "shared": compiled.metadata.shared,
        "atomics": sorted(set(re.findall(r"\b(?:atom|red)\.global\S*", ptx))),
        "products": sorted(set(re.findall(r"\b(?:wg)?mma\.(?:sync|mma_async)\S*", ptx))),
        "operands": sorted(set(re.findall(r"opIdx = (\d), parent = #mma\d*, kWidth = (\d+)", ir))),
        "prefetched": sorted(set(re.findall(r"async_copy_global_to_local.*? : tensor<(\S+?)>, ", ir))),
    }


def main(capability, everything):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    seen, kernels, source = set(), set(), "8B"

    def compile_only(function, grid, args, options):
        layout = options.get("LAYOUT")
        codes = layout.codes if layout and function.__name__ == "_linear" else None
        is_always_wanted = everything or source in ("8B", "latent") or function.__name__ == "_recur"
        if is_always_wanted or (function, codes) not in kernels:
            kernels.add((function, codes))
            compiled = function.warmup(*args, grid=grid, **options)
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                named = dict(zip(function.arg_names, args, strict=False)) | options
                print(json.dumps(describe(function, compiled, named, source)), flush=True)

    launch.start = compile_only
    module = large_step()
    program, buckets = Program(module, META), Buckets(512, 256)
    for rows in (1, 16, 32, 64, 512) if everything else (16, 512):
        step = blank_step(module, buckets, rows, 1, META)
        outputs = queue_step([program], step, Variant(passes=-1 if rows == 16 else 0, ranked=8, tested=1))
    for trees in (outputs.proposal[:2], None):
        follow_on(rewritten(step), outputs.accepted.tokens, trees)
    source = "latent"
    for dtype in (torch.bfloat16, torch.float32):
        launch_latent_attention(dtype)
    for source, (op, args) in CASES.items():  # noqa: B007
        if op not in ON_THE_HOST:
            KERNELS[op](*for_a_gpu(op, args, META), **({launch.SIZED[op]: 40} if op in launch.SIZED else {}))


if __name__ == "__main__":
    main(int(sys.argv[1]), "--all" in sys.argv)
