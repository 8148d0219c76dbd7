import torch
from torch.nn import functional as F

from autodeploy.transforms.fuse.activation import fuse_activation
from autodeploy.transforms.fuse.gate_up import fuse_gate_up
from autodeploy.transforms.fuse.qkv import fuse_qkv
from autodeploy.transforms.fuse.residual_norm import fuse_residual_norm
from tests.transforms.small import Case

WEIGHTS = {"a": (16, 16), "b": (16, 16), "c": (8, 16), "bias": (16,)}


def test_an_activation_joins_its_matmul():
    Case(fuse_activation, lambda m, x, _: F.gelu(F.linear(x, m.a)), **WEIGHTS).check(1, activation=0)


def test_an_activation_stays_apart_if_its_input_is_used_again():
    Case(fuse_activation, lambda m, x, _: F.gelu(y := F.linear(x, m.a)) + y, **WEIGHTS).check(0, activation=1)


def test_a_second_activation_stays_apart():
    Case(fuse_activation, lambda m, x, _: F.silu(F.gelu(F.linear(x, m.a))), **WEIGHTS).check(1, activation=1)


def test_gate_and_up_fuse_with_one_bias():
    case = Case(fuse_gate_up, lambda m, x, _: F.linear(x, m.b, m.bias) * F.silu(F.linear(x, m.a)), **WEIGHTS)
    case.check(1, gated_linear=1, linear=0, mul=0)


def test_gate_and_up_of_different_inputs_stay_apart():
    case = Case(fuse_gate_up, lambda m, x, _: F.silu(F.linear(x, m.a)) * F.linear(x + 1, m.b), **WEIGHTS)
    case.check(0, linear=2)


def test_projections_of_one_input_fuse():
    def body(m, x, _):
        return torch.cat([F.linear(x, m.a), F.linear(x, m.c), F.linear(x, 2 * m.b, m.bias)], -1)

    Case(fuse_qkv, body, **WEIGHTS).check(1, linear=1, narrow=3)


def test_projections_in_a_row_stay_apart():
    Case(fuse_qkv, lambda m, x, _: F.linear(F.linear(x, m.a), m.b), **WEIGHTS).check(0, linear=2)


def test_a_residual_sum_joins_its_norm_and_stays_available():
    def body(m, x, _):
        total = x + F.linear(x, m.a)
        return F.layer_norm(total, (16,)) * total

    Case(fuse_residual_norm, body, **WEIGHTS).check(1, add_layer_norm=1, add=0)


def test_a_sum_that_is_needed_before_its_norm_stays_apart():
    def body(m, x, _):
        total = x + F.linear(x, m.a)
        return F.linear(total, m.b) * F.rms_norm(total, (16,))

    Case(fuse_residual_norm, body, **WEIGHTS).check(0, add=1, rms_norm=1)
