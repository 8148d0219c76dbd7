"""A section of `gpu_check`: tunes the products of Llama-3.1-8B's shape, and times a layer's against `torch.matmul`."""

import argparse
import functools

import torch

from autodeploy.compiler import placement
from autodeploy.kernels import ops, table
from autodeploy.kernels.ops import packing
from autodeploy.kernels.triton import tiles
from autodeploy.kernels.weight_format import INT4, WeightFormat
from autodeploy.runtime.gpu.device import CudaDevice
from autodeploy.runtime.gpu.program import Call
from autodeploy.runtime.gpu.tuning import tune_products
from benchmarks.gpu_check.section import report, section
from benchmarks.lib.llama_8b import PRODUCTS, VOCABULARY_PRODUCT

_BFLOAT16 = WeightFormat("bfloat16")
_TARGET = 0.7


def _product(device: CudaDevice, form: WeightFormat, outputs: int, inputs: int) -> Call:
    """One tile of random outputs is repeated, since packing would take longer than timing."""
    packed = packing.pack(torch.randn(packing.TILE, inputs) / 50, form, tiled=True).to(device.device)
    return Call((None, packed.repeat(outputs // packing.TILE, 1, 1), str(form), outputs, False, None, "none"), {})


def _seconds(device: CudaDevice, call: Call, rows: int) -> tuple[float, float]:
    """Ours, and torch's in bfloat16."""
    matrix = tiles.Matrix.of(*call.args[1:3])
    x = torch.randn(rows, matrix.inputs, device=device.device).bfloat16()
    weight = torch.randn(matrix.outputs, matrix.inputs, device=device.device).bfloat16() / 50
    kernel = table.find(ops.packed_linear, table.GPU, call.args)
    ours = device.seconds(functools.partial(kernel.run, x, *call.args[1:]))
    theirs = device.seconds(functools.partial(torch.matmul, x, weight.T))
    tile = tiles.tile_for(device.device, matrix, rows)
    print(f"{matrix.form.codes} {matrix[1:]}, {rows} rows: {ours * 1e6:.0f} us against {theirs * 1e6:.0f}, {tile}")
    return ours, theirs


def main(*, emulate: bool) -> None:
    device = placement.CudaDevice(0)
    shapes = [(128, 64)] * 2 if emulate else [*PRODUCTS.values(), VOCABULARY_PRODUCT]
    with device.active():
        for form, rows in ((_BFLOAT16, 512), (_BFLOAT16, 1), (INT4, 1), (_BFLOAT16, 96), (_BFLOAT16, 64), (INT4, 512)):
            *layer, vocabulary = (_product(device, form, *shape) for shape in shapes)
            tune_products(device, [*layer, vocabulary], [rows])
            ours, theirs = map(sum, zip(*(_seconds(device, call, rows) for call in layer), strict=True))
            has_target = (form, rows) == (_BFLOAT16, 512)
            report(
                f"A layer's {form.codes} products, {rows} rows",
                f"{ours * 1e6:.0f} us, {theirs / ours:.0%} of torch.matmul's rate",
                f"{_TARGET:.0%}" * has_target,
                met=theirs / ours >= _TARGET if has_target else None,
            )


if __name__ == "__main__":
    with section(argparse.ArgumentParser(description=__doc__)) as arguments:
        main(emulate=arguments.emulate)
