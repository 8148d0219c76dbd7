"""The GPU's products and embeddings, in every format. Each check takes the device to run on."""

import functools
import unittest

import torch
from torch.nn import functional

from autodeploy.kernels import ops, table
from autodeploy.kernels.ops import gpu_packing, packing
from autodeploy.kernels.ops.gpu_matrix import Matrix
from autodeploy.kernels.ops.operand import Operand
from autodeploy.kernels.ops.quantized_packing import read_panels
from autodeploy.kernels.ops.region import Input, Member, Region, Result
from autodeploy.kernels.quantized_rows import QuantizedRows
from autodeploy.kernels.quantized_tensor import QuantizedTensor, StoredMatrix
from autodeploy.kernels.triton import features
from autodeploy.kernels.triton.regions.launcher import kernel_of
from autodeploy.kernels.triton.tiles import candidates
from autodeploy.kernels.weight_format import WeightFormat
from benchmarks.lib.gpu_weights import as_multiplied
from tests.kernels.cases import randn, weight_in
from tests.kernels.weights import FORMATS, QUANTIZED

PACKED_AT = {ops.packed_linear: 1, ops.packed_embedding: 1, ops.packed_expert_linear: 2}
A100, H100 = 80, 90  # Any GPU can run the coded layouts of both. An A100 decodes FP8 as it does other codes.


def gpu_kernel(op):
    """It takes the emulated GPU's tensors too, which the op itself would give to the CPU's kernel."""
    return functools.partial(table.run, op, table.GPU)


def packed_for(device, weight, form, capability=None):
    return packing.pack(weight, form, capability or features.capability_of(torch.device(device))).to(device)


def _stored(panels, form, inputs):
    """The matrix that a CPU's panels hold, with its codes if it has any."""
    if not (form := WeightFormat.of(form)).is_quantized:
        return packing.unpack(panels, form, len(panels) * packing.PANEL, inputs)
    _, codes, fields = read_panels(panels, form)
    matrix = StoredMatrix(form, lambda at: QuantizedRows(form, codes[at], {k: v[at] for k, v in fields.items()}))
    return QuantizedTensor.of(matrix, (len(codes), inputs))


def _inputs(op, args):
    return args[0].shape[1] if op is ops.packed_linear else args[4 if op is ops.packed_embedding else 6]


def repacked(op, args, device):
    at = PACKED_AT[op]
    weight = _stored(*args[at : at + 2], _inputs(op, args))
    return [*args[:at], packed_for(device, weight, args[at + 1]), *args[at + 1 :]]


def assert_matches_its_reference(op, args, device):
    """The reference is given the rounded activations and the decoded weights, in float32."""
    at, inputs = PACKED_AT[op], _inputs(op, args)
    on_gpu = [arg.to(device) if isinstance(arg, torch.Tensor) else arg for arg in repacked(op, args, device)]
    actual = gpu_kernel(op)(*on_gpu).cpu()
    matrix = Matrix.of(*on_gpu[at : at + 2], args[4] if op is ops.packed_expert_linear else 0)
    args = list(args)
    weight = _stored(*args[at : at + 2], inputs)
    if matrix.layout.kind != "floats":
        weight = as_multiplied(weight, matrix.layout)
    args[at : at + 2] = packing.pack(weight, "float32"), "float32"
    if op is ops.packed_embedding:
        assert torch.equal(actual, ops.REFERENCES[op](*args))
        return
    args[0] = Operand.of(matrix.layout).values(args[0].reshape(-1, inputs)).reshape(args[0].shape)
    atol = 1e-5
    if matrix.sums_dtype(gated=op is ops.packed_linear and args[4]) == torch.bfloat16:
        atol = 0.04  # A sum of up to 4 is rounded by 1/128, and a gate multiplies that.
    elif matrix.layout.kind == "fp8" and device != "cpu":
        atol = 2e-3  # Hopper sums a block with 14 bits.
    torch.testing.assert_close(actual, ops.REFERENCES[op](*args), atol=atol, rtol=2e-6, equal_nan=True)


def decodes_alike_with_and_without_ptx(name, capability, device):
    """Every code is used. The product is with the identity's rows, and so gives the weights themselves."""
    form, weight = FORMATS[name], weight_in(FORMATS[name], 32, 300)
    packed = packed_for(device, weight, form, capability)
    expected = as_multiplied(weight, Matrix.of(packed, form).layout)
    ids, columns = torch.tensor([3, 30]), torch.arange(5, 300, 19)

    def assert_decodes():
        assert torch.equal(gpu_kernel(ops.packed_embedding)(ids.to(device), packed, form, 32, 300).cpu(), expected[ids])
        x = torch.eye(300)[columns].to(device)
        product = gpu_kernel(ops.packed_linear)(x, packed, form, 32, False, None, "none")
        assert torch.equal(product.cpu(), expected.T[columns])

    assert_decodes()
    with features.without(packed.device, features.INLINE_PTX):
        assert_decodes()


def linear_ignores_the_row_count(name, gated, device):
    """Coded weights have three splits here, of which the last is shorter. Each may have a program, or one takes all."""
    form, width = FORMATS[name], 40 if gated else 70
    x, weight, bias = randn(130, 1600), weight_in(form, width, 1600), randn(width * (1 + gated))
    weight = packing.interleave(weight, weight_in(form, width, 1600)) if gated else weight
    packed = packed_for(device, weight, form)
    matrix = Matrix.of(packed, form)
    assert matrix.splits == (3 if matrix.layout.kind == "coded" else 1)

    def run(rows, **options):
        arguments = packed, form, width, gated, bias.to(device), "silu"
        return gpu_kernel(ops.packed_linear)(rows.to(device), *arguments, **options).cpu()

    together = run(x)
    for rows in (1, 17):
        assert torch.equal(run(x[-rows:]), together[-rows:])
    alone = candidates(matrix, 16, A100)[-1]._replace(shares_splits=False)
    assert torch.equal(run(x[-2:], tile=alone), together[-2:])
    args = x[-2:], packing.pack(weight, form), form, width, gated, bias, "silu"
    assert_matches_its_reference(ops.packed_linear, args, device)


def experts_ignore_the_other_rows(name, device):
    x, weights, chosen = randn(90, 150), randn(5, 40, 150), randn(90, 4).argsort(1)[:, :2].float()
    weights[4] = torch.nan
    form = FORMATS[name]
    packed = packed_for(device, packing.stack_experts(weights), form)

    def run(rows, slots):
        return gpu_kernel(ops.packed_expert_linear)(rows.to(device), slots.to(device), packed, form, 5, 40, 150, None)

    together = run(x, chosen)
    for rows in (1, 20):
        assert torch.equal(run(x[-rows:], chosen[-rows:]), together[-rows:])
    assert not run(x[:2] * 0, torch.tensor([4.0])).any()


def a_norm_adds_a_products_parts(op, device):
    """With the bits that it gives for the whole product, as its first operand and as its second."""
    form = FORMATS["Q4_K"]
    packed, bias = packed_for(device, weight_in(form, 72, 1100), form), randn(72).to(device)
    product = functools.partial(gpu_kernel(ops.packed_linear), randn(3, 1100).to(device), packed, form, 72, False)
    whole, parts = product(bias, "none"), product(bias, "none", in_parts=True)
    assert parts.shape == (3, 72, 2)
    residual, weights = randn(3, 72).to(device), (randn(72).to(device), None, 1e-5)
    expected = gpu_kernel(getattr(ops, op))(whole, residual, *weights)
    norm = Member(getattr(ops, op), (*map(Result, range(3)), *weights[1:]))
    region = Region((Input(72), Input(72), Input(72, is_vector=True)), (norm,), (Result(3), Result(4)))
    for operands in ((parts, residual), (residual, parts)):
        assert all(map(torch.equal, kernel_of(region, (Operand(torch.float32),) * 2)(*operands, weights[0]), expected))


def a_norm_rounds_to_fp8_as_a_product_would(by_block, width, group, device):
    if features.capability_of(torch.device(device)) < gpu_packing.FP8_CAPABILITY:
        raise unittest.SkipTest("needs FP8 tensor cores")
    x = (
        randn(3, width)
        * torch.tensor([[1.0], [0], [1]])
        * functional.pad(torch.full((9,), 99.0), (0, width - 9), value=1)
    )
    inputs, operand = (x.to(device), randn(group).to(device)), Operand(gpu_packing.E4M3, by_block)
    expected = operand.stored(gpu_kernel(ops.rms_norm)(*inputs, None, 1e-5).cpu())
    norm = Member(ops.rms_norm, (Result(0), Result(1), None, 1e-5))
    region = Region((Input(width), Input(group, is_vector=True)), (norm,), (Result(2),))
    actual = kernel_of(region, (operand,))(*inputs)[0].cpu()
    blocks = -(-width // gpu_packing.BLOCK)
    used = blocks * gpu_packing.BLOCK + 4 * (blocks if by_block else 1)
    assert actual.shape == expected.shape
    assert torch.equal(actual.view(torch.uint8)[:, :used], expected.view(torch.uint8)[:, :used])


_IN_FP8 = "fp8", "fp8-rows"
_KINDS = "float32", "float16", "bfloat16", "int8"
SETTINGS = [
    (decodes_alike_with_and_without_ptx, *[(name, H100) for name in QUANTIZED if name not in _IN_FP8]),
    (
        decodes_alike_with_and_without_ptx,
        *[(name, A100) for name in (*_IN_FP8, "int8", "Q5_K", "Q6_K", "nvfp4", "nf4")],
    ),
    (linear_ignores_the_row_count, *[(name, False) for name in (*_KINDS, "fp8", "fp8-rows")]),
    (linear_ignores_the_row_count, ("bfloat16", True), ("Q4_K", True)),
    (experts_ignore_the_other_rows, *[(name,) for name in _KINDS]),
    (a_norm_adds_a_products_parts, ("add_rms_norm",), ("add_layer_norm",)),
    (a_norm_rounds_to_fp8_as_a_product_would, (False, 300, 300), (True, 300, 300), (False, 48, 48), (True, 256, 128)),
]
