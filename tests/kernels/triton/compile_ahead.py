"""Compiles the kernels for a GPU that is not there: `python -m tests.kernels.triton.compile_ahead 90 [--all]`.

It compiles what an EAGLE-3 step of Llama-3.1-8B launches at 16 and 512 rows, and that model's products in the common
formats. Experts and adapters follow, and the generated kernels of published families at their real widths. Attention is
compiled by every route, in FP8 and in float32, and with Gemma's heads of 256 and DeepSeek-V3's latent ones. Then come
the other kernels at the shapes of the op cases, and the GEMM for each kind of codes. With `--all` it takes more row
counts and formats, every tile that tuning may try, and every case. It prints a line of JSON for each variant.
"""

import functools
import itertools
import json
import math
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from autodeploy.base import device
from autodeploy.compat.options import engine_config
from autodeploy.compiler.build import open_drafter, open_target
from autodeploy.compiler.graphs import Graphs
from autodeploy.core.step_inputs import Axis
from autodeploy.inspect.inspection import Inspection
from autodeploy.kernels import ops, table
from autodeploy.kernels.attention_spec import AttentionSpec
from autodeploy.kernels.cache_format import CACHE_FORMATS, cache_shapes
from autodeploy.kernels.ops import packing
from autodeploy.kernels.ops.gpu_matrix import Matrix
from autodeploy.kernels.ops.gpu_packing import E4M3, FP8_CAPABILITY
from autodeploy.kernels.ops.operand import Operand
from autodeploy.kernels.ops.region import Input, Member, Region, Result
from autodeploy.kernels.triton import features, launch
from autodeploy.kernels.triton.attention_routes import Layer, Routes, routes_of
from autodeploy.kernels.triton.clock import stamp
from autodeploy.kernels.triton.regions.launcher import kernel_of
from autodeploy.kernels.triton.tiles import candidates, row_class
from autodeploy.kernels.weight_format import INT4, WeightFormat
from autodeploy.runtime.gpu.blank_steps import blank_step
from autodeploy.runtime.gpu.buckets import Buckets, Variant
from autodeploy.runtime.gpu.program import Program
from autodeploy.runtime.gpu.runner import queue_step
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.fused_region import fused_region
from autodeploy.transforms.ir.region_trial import trial_inputs
from autodeploy.transforms.settings import Pipeline
from benchmarks.lib import families
from benchmarks.lib.llama_8b import save_configs
from tests.kernels.cases import CASES
from tests.kernels.triton import state_checks
from tests.kernels.triton.machine_code import describe_loop, dumped, product_loop
from tests.kernels.triton.op_checks import ON_THE_HOST, for_a_gpu, gpu_kernel
from tests.kernels.triton.ptx_order import WAIT, races
from tests.kernels.triton.region_checks import GPT_OSS_TAIL
from tests.kernels.weights import QUANTIZED

META = torch.device("meta")
BFLOAT16 = WeightFormat("bfloat16")
_FEW_FAMILIES = "Qwen3-30B-A3B", "gpt-oss-20b"
_FORMATS = "Q4_K", "fp8-rows", "fp8", "int4", "int8", "Q6_K", "MXFP4", "nvfp4", "nf4"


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
            target.weights, BFLOAT16, drafter.aux_hidden_layers, cache_format=CACHE_FORMATS["bfloat16"], **placed
        )
        graphs = Graphs(target, drafter, context, Pipeline())
        graphs.add_caches(32, {spec.name: 1024 for spec in graphs.kv_cache_specs})
        return graphs.splice(config.speculative_config)["step"]


def launch_attention(dtype, heads, group, key_dim, value_dim, *, is_latent=False, uses=Routes._fields):
    """By the routes for these `uses`. That for many rows is taken only where there are no trees."""
    widths = heads * group * key_dim, heads * key_dim, heads * value_dim
    q, k, v = (torch.empty(16, width, device=META) for width in widths)
    shapes = cache_shapes(4096, heads, key_dim, 0 if is_latent else value_dim)
    caches = [torch.empty(shape, dtype=dtype, device=META) for shape in shapes]
    tables = [torch.empty(1, columns, dtype=torch.int64, device=META) for columns in (4, 16, 128)]
    layer = Layer.of(q.shape[1], *caches, value_dim, 32, AttentionSpec(0.1))
    for use in uses:
        route = getattr(routes_of(layer, table.gpu_capability()), use)
        arguments = *caches, tables[0], None if use == "many_rows" else tables[1], tables[2], 32, 0.1, 0, True
        gpu_kernel(ops.paged_attention)(q, k, v, *arguments, dtype=torch.bfloat16, route=route)


def launch_product(form, outputs, inputs, rows, *, gated=False, bias=None, every_tile=False, **options):
    capability = features.capability_of(META)
    weight = packing.pack(torch.empty(outputs * (1 + gated), inputs, device=META), form, capability)
    x = torch.empty(rows, inputs, dtype=torch.bfloat16, device=META)
    arguments = x, weight, str(form), outputs, gated, bias, "silu" if gated else "none"
    for tile in candidates(Matrix.of(weight, str(form)), row_class(rows), capability) if every_tile else [None]:
        gpu_kernel(ops.packed_linear)(*arguments, tile=tile, **options)


def launch_layer(form, rows):
    """Its narrowest product, which is split if any is, and its widest."""
    launch_product(form, 4096, 14336, rows)
    launch_product(form, 14336, 4096, rows, gated=True, dtype=torch.bfloat16)


def launch_experts(form, rows, *, is_shared=False, **options):
    """At the widths of Qwen3-30B-A3B's."""
    weight = packing.pack(torch.empty(8 * 1536, 2048, device=META), form, features.capability_of(META))
    x, chosen = torch.empty(rows, 2048, device=META), torch.empty(2 if is_shared else (rows, 2), device=META)
    gpu_kernel(ops.packed_expert_linear)(x, chosen, weight, str(form), 8, 1536, 2048, None, **options)


def launch_adapters(rows, widths, inputs, *, rank=16, parts=1, dtype=torch.bfloat16, gated=False):
    """For eight slots, after a product with segments of these widths."""
    outputs, ints = sum(widths), functools.partial(torch.empty, dtype=torch.int64, device=META)
    y, x = torch.empty(rows, parts, outputs, device=META).mT, torch.empty(rows, inputs, dtype=dtype, device=META)
    y = y.to(dtype) if gated else y
    factors = x.new_empty(8, len(widths), rank, inputs), x.new_empty(8, rank, outputs)
    tables = ints(len(widths) + 1), ints(8, len(widths)), *factors, ints(8), y.new_empty(8, outputs)
    gpu_kernel(ops.add_lora)(y, x, ints(rows), None, gated, "silu" if gated else "none", *tables, dtype=dtype)


def launch_regions(family):
    """Those of two layers at their real widths."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(device, "gpu_problem", lambda index: None):
        families.save_config(Path(folder), families.TWO_LAYERS[family] | {"num_hidden_layers": 2})
        step = Inspection(engine_config(folder, {"device": "cuda"}), keep_listings=False).steps["step"]
    for region in filter(None, map(fused_region, step.graph.nodes)):
        region(*(x.to(META) for x in trial_inputs(region)))


def resources(compiled):
    """A thread's registers, and the bytes that it spills."""
    usage = dumped(compiled, "-res-usage")
    return {
        key: int(re.search(rf"{name}:(\d+)", usage)[1]) for key, name in [("registers", "REG"), ("spilled", "STACK")]
    }


def terms_of_sums(ir):
    """Of each floating-point reduction. With more than two, its order would follow the layout."""
    found = re.findall(
        r'"tt.reduce".*axis = (\d).*\n.*\n.*arith.addf .*\n.*tt.reduce.return .*\n.*?\(tensor<(\S+)xf32', ir
    )
    return sorted({int(shape.split("x")[int(axis)]) for axis, shape in found})


def starts_from_zero(ir):
    """Whether each product's accumulator is a constant, as it is where no loop carries it."""
    return all(f"{name} = arith.constant dense<0.0" in ir for name in re.findall(r"tt.dot \S+ \S+ (%[\w#]+)", ir))


def fetches_first(compiled):
    """Whether its loop starts the next tile's copies before this tile's products."""
    return next(("LDGSTS" in line for line in product_loop(compiled) if re.search("LDGSTS|MMA", line)), False)


def describe(function, compiled, arguments, grid, source):
    ptx, ir = compiled.asm["ptx"], compiled.asm["ttgir"]
    return {
        "kernel": f"{function.module.rpartition('.')[2]}.{function.__name__}",
        "source": source,
        "weights": str(getattr(arguments.get("weight"), "dtype", None)),
        "result": str(getattr(arguments.get("out"), "dtype", None)),
        "rows": arguments.get("ROWS"),
        "outputs": arguments.get("OUTPUTS"),
        "layout": vars(layout) if (layout := arguments.get("LAYOUT")) else None,
        "loop": describe_loop(compiled, arguments) if "TURN" in arguments else None,
        "programs": math.prod(grid),
        "shared": compiled.metadata.shared,
        **resources(compiled),
        "target": compiled.metadata.target.arch,
        "waits": ptx.count(WAIT),
        "races": races(ptx),
        "atomics": sorted(set(re.findall(r"\b(?:atom|red)\.global\S*", ptx))),
        "loads": sorted(set(re.findall(r"\bld\.global\S*", ptx))),
        "products": sorted(set(re.findall(r"\b(?:wg)?mma\.(?:sync|mma_async)\S*", ptx))),
        "operands": sorted(set(re.findall(r"opIdx = (\d), parent = #mma\d*, kWidth = (\d+)", ir))),
        "prefetched": sorted(set(re.findall(r"async_copy_global_to_local.*? : tensor<(\S+?)>, ", ir))),
        "copies": sorted(set(re.findall(r"cp\.async\.c\w\.shared\.global.*?, (0x\w+)[,;]", ptx))),
        "warp_groups": sorted(set(re.findall(r"versionMajor = 3.*?warpsPerCTA = \[(\d+, \d+)\]", ir))),
        "fetches_first": "KIND" in arguments and fetches_first(compiled),
        "kind": arguments.get("KIND"),
        "starts_from_zero": starts_from_zero(compiled.asm["ttir"]),
        "roundings_to_float16": ptx.count("cvt.rz.f16.f32"),
        "sums": terms_of_sums(ir),
    }


def main(capability, everything):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    Context.capability = capability
    seen, kernels, source = set(), set(), "8B"

    def compile_only(function, grid, args, options):
        layout = options.get("LAYOUT")
        codes = layout.codes if layout and function.__name__ == "_linear" else None
        is_always_wanted = everything or source not in CASES
        if is_always_wanted or (function, codes) not in kernels:
            kernels.add((function, codes))
            compiled = function.warmup(*args, grid=grid, **options)
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                named = dict(zip(function.arg_names, args, strict=False)) | options
                print(json.dumps(describe(function, compiled, named, grid, source)), flush=True)

    launch.start = compile_only
    module = large_step()
    program, buckets = Program(module, META), Buckets(512, 256)
    for rows in (1, 16, 32, 64, 512) if everything else (16, 512):
        sizes = {Axis.ROWS: rows, Axis.NODES: min(rows, 16), Axis.LISTED_TOKENS: 1, Axis.BIASES: 1}
        step = blank_step(program.input_names, buckets, sizes, META)
        variant = Variant(passes=-1 if rows == 16 else 0, ranked=8, tested=1, truncates=True)
        queue_step([program], step, variant)
    stamp(step.tokens)
    source = "96 rows"
    for form in (BFLOAT16, INT4):
        launch_product(form, 4096, 14336, 96)
    source = "formats"
    for name in QUANTIZED if everything else _FORMATS:
        launch_layer(QUANTIZED[name], 1)
        for rows in (32, 64, 512) if everything else (512,) * (name in _FORMATS[:3]):
            launch_layer(QUANTIZED[name], rows)
    launch_layer(BFLOAT16, 64)
    for rows in (1, 32):
        launch_product(QUANTIZED["gptq4"], 4096, 4096, rows)
    source = "one turn"
    launch_product(BFLOAT16, 4096, 128, 1, bias=torch.empty(4096, device=META))
    launch_product(BFLOAT16, 4096, 128, 1, tail="add(x, y)", operand=torch.empty(4096, device=META))
    source = "experts"
    halves = {"skips_zeros": False, "tail": "mul(silu(x), y)", "pairs": [0, 768, 1], "dtype": torch.bfloat16}
    in_turns = halves | {"tail": GPT_OSS_TAIL, "pairs": [0, 1, 2]}
    for rows in (1, 96, 512):
        launch_experts(QUANTIZED["MXFP4"], rows, **in_turns)
        launch_experts(BFLOAT16, rows, **halves)
    launch_experts(INT4, 1, **halves)
    launch_experts(QUANTIZED["fp8"], 1)
    launch_experts(BFLOAT16, 512, is_shared=True, skips_zeros=False)
    launch_experts(BFLOAT16, 512, by_library=True, **halves)
    source = "adapters"
    launch_adapters(8, [14336, 14336], 4096, gated=True)
    launch_adapters(4096, [4096, 1024, 1024], 4096)
    if everything:
        launch_adapters(8, [4096], 14336, rank=64, parts=4)
        launch_adapters(4096, [14336, 14336], 4096, gated=True)
        launch_adapters(8, [14336, 14336], 4096, rank=256, dtype=torch.float32, gated=True)
    source = "tail"
    for form in (BFLOAT16, INT4):
        launch_product(form, 4096, 4096, 1, tail="mul(tanh(x), y)", operand=torch.empty(1, 4096, device=META))
    source = "regions"
    for family in families.TWO_LAYERS if everything or capability == 90 else _FEW_FAMILIES:
        launch_regions(family)
    if capability >= FP8_CAPABILITY:
        norm = Member(ops.rms_norm, (Result(0), Result(1), None, 1.0))
        region = Region((Input(8192), Input(8192, is_vector=True)), (norm,), (Result(2),))
        for by_block in (False, True):
            in_parts = torch.empty(1, 4, 8192, device=META).mT
            kernel_of(region, (Operand(E4M3, by_block),))(in_parts, torch.empty(8192, device=META))
    source = "routes"
    launch_attention(torch.bfloat16, 8, 4, 128, 128)
    source = "fp8 cache"
    launch_attention(torch.float8_e4m3fn, 8, 4, 128, 128, uses=["many_rows", "wide_chains"])
    source = "heads of 256"
    launch_attention(torch.bfloat16, 4, 2, 256, 256, uses=Routes._fields if everything else ["wide_chains"])
    source = "float32"
    launch_attention(torch.float32, 8, 4, 128, 128, uses=Routes._fields if everything else ["wide_runs"])
    source = "whole latent"
    launch_attention(torch.bfloat16, 1, 128, 576, 512, is_latent=True, uses=["rows"])
    source = "latent"
    for dtype in (torch.bfloat16, torch.float32):
        launch_attention(dtype, 1, 128, 576, 512, is_latent=True, uses=Routes._fields if everything else ["wide_runs"])
    source = "tuning"
    for form, outputs, rows in itertools.product((BFLOAT16, INT4), (4096, 28672), (1, 128, 512)) if everything else ():
        launch_product(form, outputs, 4096, rows, every_tile=True)
    source = "states"
    for name in state_checks.SHAPES if everything else ("qwen3.5", "conv"):
        state_checks.launch_real_layer(name)
    for source, (op, args) in CASES.items():  # noqa: B007
        if op not in ON_THE_HOST:
            kernel = table.find(op, table.GPU, args)
            kernel.run(*for_a_gpu(op, args, META), **({kernel.sized_by: 63} if kernel.sized_by else {}))


if __name__ == "__main__":
    main(int(sys.argv[1]), "--all" in sys.argv)
