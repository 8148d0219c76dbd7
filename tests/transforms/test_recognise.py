import pytest
import torch
from torch.nn import functional as F
from transformers.activations import ACT2FN

from autodeploy import UnsupportedModelError
from autodeploy.kernels import ops
from autodeploy.transforms.lower.to_rows import lower_to_rows
from autodeploy.transforms.prepare.simplify import simplify
from autodeploy.transforms.recognise.activations import recognise_activations
from autodeploy.transforms.recognise.attention import recognise_attention
from autodeploy.transforms.recognise.conv import recognise_conv
from autodeploy.transforms.recognise.linear import recognise_linear
from autodeploy.transforms.recognise.norms import recognise_norms
from autodeploy.transforms.recognise.rope import recognise_rope
from tests.transforms.small import Case


def test_simplify_drops_what_only_reshapes():
    def body(m, x, _):
        return F.dropout(x.view(1, 1, 4, 4).transpose(1, 2).contiguous().float() * 1.0, 0.5, False).sin()

    case = Case(simplify, body)
    case.check(case.matches, transpose=0, view=0, dropout=0, mul=0, to=0, sin=1)


def test_simplify_keeps_a_real_transpose_and_a_real_cast():
    case = Case(simplify, lambda m, x, _: x.view(4, 4).transpose(0, 1).half().float())
    case.check(case.matches, transpose=1, to=2)


def test_simplify_spells_slices_and_splits_as_narrow():
    case = Case(simplify, lambda m, x, _: x[..., -4:] + x.split([6, 4, 6], -1)[1] + x.chunk(4, 2)[3] + x[..., ::4])
    case.check(case.matches, narrow=3, slice=1, chunk=0, split_with_sizes=0)


def test_simplify_follows_writes_in_place():
    def body(m, x, _):
        y = x.clone()
        y[..., :4] *= 2
        return y

    case = Case(simplify, body)
    case.check(case.matches, mul_=0, copy_=0)


def test_attention_becomes_rows():
    def body(m, x, _):
        return ops.traced_attention(
            x.view(1, 4, 1, 4), x[..., :8].view(1, 2, 1, 4), x[..., 8:].view(1, 2, 1, 4), 0.5, 0
        )

    Case(recognise_attention, body).check(1, attention=1, traced_attention=0)


def test_attention_over_extra_keys_is_refused():
    def body(m, x, _):
        return ops.traced_attention(x.view(1, 4, 1, 4), x.view(1, 2, 2, 4), x.view(1, 2, 2, 4), 0.5, 0)

    with pytest.raises(UnsupportedModelError, match="one query, key and value per token"):
        Case(recognise_attention, body)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x, _: F.linear(x, m.w, m.b),
        lambda m, x, _: torch.addmm(m.b, x.view(1, 16), m.w),
        lambda m, x, _: x @ m.w,
    ],
)
def test_linear_in_each_spelling(body):
    Case(recognise_linear, body, w=(16, 16), b=(16,)).check(2, linear=1, embedding=1, addmm=0, matmul=0)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x, _: torch.addmm(m.b, x.view(1, 16), m.w, alpha=2),
        lambda m, x, _: x @ x.view(16, 1),
    ],
)
def test_other_products_are_left(body):
    Case(recognise_linear, body, w=(16, 16), b=(16,)).check(1, linear=0)


def rms(x, dim=-1, power=2):
    return x * torch.rsqrt(x.pow(power).mean(dim, keepdim=True) + 1e-2)


@pytest.mark.parametrize(
    ("body", "op"),
    [
        (lambda m, x, _: m.w * rms(x), "rms_norm"),
        (lambda m, x, _: rms(x) * (1 + m.w), "rms_norm"),
        (lambda m, x, _: rms(x), "rms_norm"),
        (lambda m, x, _: m.head * rms(x.view(1, 1, 4, 4)), "rms_norm"),
        (lambda m, x, _: F.rms_norm(x, (16,), m.w), "rms_norm"),
        (lambda m, x, _: F.layer_norm(x, (16,), m.w, m.w), "layer_norm"),
    ],
)
def test_norms(body, op):
    Case(recognise_norms, body, w=(16,), head=(4,)).check(1, mul=0, **{op: 1})


@pytest.mark.parametrize("body", [lambda m, x, _: rms(x.view(4, 4), dim=0), lambda m, x, _: rms(x, power=4)])
def test_near_norms_are_left(body):
    Case(recognise_norms, body).check(0, rms_norm=0)


def rotary(sign=-1, product=lambda positions, frequencies: positions[..., None].float() * frequencies):
    def body(m, x, positions):
        angles = product(positions, m.frequencies)
        doubled, heads = torch.cat([angles, angles], -1), x.view(1, 2, 1, 8)
        swapped = torch.cat([-heads[..., 4:] if sign < 0 else heads[..., 4:], heads[..., :4]], -1)
        return heads * (doubled.cos() * 1.5)[:, None] + swapped * (doubled.sin() * 1.5)[:, None]

    return body


def test_rope():
    Case(recognise_rope, rotary(), frequencies=(4,)).check(1, rope=1, rope_angles=1, cos=0, mul=0)


def test_rope_angles_from_a_matrix_product():
    body = rotary(product=lambda positions, f: (f[None, :, None] @ positions[:, None].float()).transpose(1, 2))
    Case(recognise_rope, body, frequencies=(4,)).check(1, rope_angles=1, matmul=0)


def test_a_rotation_with_the_wrong_sign_is_left():
    Case(recognise_rope, rotary(sign=1), frequencies=(4,)).check(0, rope=0)


def test_angles_that_are_not_linear_in_the_position_are_left():
    body = rotary(product=lambda positions, frequencies: positions[..., None].float().sqrt() * frequencies)
    Case(recognise_rope, body, frequencies=(4,)).check(1, rope=1, rope_angles=0)


@pytest.mark.parametrize("name", ["silu", "relu", "gelu", "gelu_python", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"])
def test_activations_in_each_spelling(name):
    Case(recognise_activations, lambda m, x, _: ACT2FN[name](x)).check(1, activation=1, mul=0, tanh=0)


def test_an_activation_of_a_scaled_input():
    Case(recognise_activations, lambda m, x, _: F.gelu(2 * x, approximate="tanh")).check(1, activation=1, mul=1)


@pytest.mark.parametrize("name", ["quick_gelu", "relu6", "mish"])
def test_other_activations_are_left(name):
    Case(recognise_activations, lambda m, x, _: ACT2FN[name](x)).check(0, activation=0)


def test_elementwise_ops_take_row_form():
    case = Case(lower_to_rows, lambda m, x, _: (m.w * x.view(4, 4) + 3)[1:3] * x[..., :8].view(2, 4), w=(4,))
    case.check(5, add=1, mul=2)
    assert all(node.target.namespace == "autodeploy" for node in case.module.graph.nodes if node.name.startswith("mul"))


def test_a_convolution_that_no_cache_feeds_is_refused():
    def body(m, x, _):
        return F.conv1d(x.transpose(1, 2), m.taps, padding=2, groups=16)[..., :1]

    with pytest.raises(UnsupportedModelError, match="mixes tokens by a convolution"):
        Case(recognise_conv, body, taps=(16, 1, 3))
