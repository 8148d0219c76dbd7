"""Decompositions of ATen ops into those that `lower_to_rows` supports. `NotImplemented` keeps an op as it is."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autodeploy.kernels import ops
from autodeploy.kernels.private_torch import core_decompositions

aten: Any = torch.ops.aten

_MAX_EXACT_INDEX = 2**24  # Indices are held as float32, which is exact up to here.
_SMALL_PRODUCT = 2**16  # Multiply-adds.


def _flat(x: Tensor) -> Tensor:
    return x.float().reshape(1, -1)


def _filled(like: Tensor, size: Sequence[int], fill: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.full(size, fill, dtype=dtype or like.dtype)


def _tensor(given: Any, like: Tensor) -> Tensor:
    return given if isinstance(given, Tensor) else _filled(like, (), given, torch.result_type(like, given))


def _scaled(combine: Callable[[Any, Any], Tensor]) -> Callable[..., Any]:
    return lambda a, b, alpha=1: NotImplemented if alpha == 1 else combine(a, b * alpha)


def _logical(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    return lambda a, b: combine(a, b) if a.dtype == b.dtype == torch.bool else NotImplemented


def _floor_divide(a: Tensor, b: Any) -> Tensor:
    return (a / b).floor().to(torch.result_type(a, b))


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else x.maximum(_tensor(low, x))
    return x if high is None else x.minimum(_tensor(high, x))


def _mean(x: Tensor, dims: Any = None, keep: bool = False, **_: Any) -> Tensor:
    total = x.sum(dims, keep)
    return total / (x.numel() // total.numel())


def _variance(x: Tensor, dims: Any = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    total = (x - _mean(x, dims, True)).square().sum(dims, keepdim)
    return total / (x.numel() // total.numel() - (1 if correction is None else correction))


def _norm(x: Tensor, order: Any = 2, dims: Any = None, keep: bool = False, **_: Any) -> Any:
    if order not in (1, 2):
        return NotImplemented
    return x.abs().sum(dims, keep) if order == 1 else (x * x).sum(dims, keep).sqrt()


def _softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    weights = (x - x.amax(dim, True)).exp()
    return weights / weights.sum(dim, True)


def _log_softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


def _small_matmul(a: Tensor, b: Tensor) -> Any:
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2) if a.numel() * b.shape[-1] <= _SMALL_PRODUCT else NotImplemented


def _corner(x: Tensor, sizes: Sequence[int]) -> Tensor:
    return x[tuple(map(slice, sizes))]


def _columns(x: Tensor, dim: int, index: Tensor) -> Tensor:
    firsts = torch.arange(x.numel(), dtype=torch.float32).view(x.shape).narrow(dim, 0, 1)
    return _flat(_corner(firsts, index.shape) + index.float() * math.prod(x.shape[dim % x.ndim + 1 :]))


def _gather(x: Tensor, dim: int, index: Tensor, **_: Any) -> Any:
    if x.numel() > _MAX_EXACT_INDEX:
        return NotImplemented
    return ops.pick_columns(_flat(x), _columns(x, dim, index), 1).view(index.shape).to(x.dtype)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, accumulate: bool = False) -> Any:
    if x.numel() > _MAX_EXACT_INDEX:
        return NotImplemented
    values = _corner(source, index.shape) if isinstance(source, Tensor) else _filled(x, index.shape, source)
    return ops.put_columns(_flat(x), _columns(x, dim, index), _flat(values), accumulate).view(x.shape).to(x.dtype)


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    first = min(given)
    end = max(given) + 1
    is_plain = len(given) == end - first and all(index.dtype != torch.bool for index in given.values())
    if not is_plain or math.prod(x.shape[first:end]) > _MAX_EXACT_INDEX:
        return NotImplemented
    runs = torch.zeros(())
    for dim, index in given.items():
        runs = runs * x.shape[dim] + index.float() + (index < 0).float() * x.shape[dim]
    others = (*x.shape[:first], *x.shape[end:])
    table = _flat(x.flatten(first, end - 1).movedim(first, 0))
    picked = ops.pick_columns(table, _flat(runs), math.prod(others)).view(runs.numel(), *others).movedim(0, first)
    return picked.reshape((*x.shape[:first], *runs.shape, *x.shape[end:])).to(x.dtype)


def _fill_under_mask(x: Tensor, indices: Sequence[Any], fill: Tensor, accumulate: bool = False) -> Any:
    mask, *others = indices
    is_masked_fill = not others and mask.dtype == torch.bool and mask.shape == x.shape and fill.ndim == 0
    return torch.where(mask, fill, x) if is_masked_fill and not accumulate else NotImplemented


def _top(x: Tensor, count: int, dim: int = -1, largest: bool = True, *_: Any) -> tuple[Tensor, Tensor]:
    last = x.float().movedim(dim, -1)
    places = ops.top_columns(_flat(last if largest else -last), last.shape[-1], count)
    places = places.view(*last.shape[:-1], count).movedim(-1, dim).long()
    return x.gather(dim, places), places


def _extreme(x: Tensor, dim: int, keep: bool = False, *, largest: bool) -> tuple[Tensor, ...]:
    return tuple(part if keep else part.squeeze(dim) for part in _top(x, 1, dim, largest))


def _pad(x: Tensor, padding: Sequence[int], fill: Any = 0) -> Any:
    if min(padding, default=0) < 0:
        return NotImplemented
    for dim, sides in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        left, right = (_filled(x, (*x.shape[:-dim], size, *x.shape[x.ndim + 1 - dim :]), fill) for size in sides)
        x = torch.cat([left, x, right], -dim)
    return x.clone()


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.full_like: lambda x, fill, **options: _filled(x, x.shape, fill, **options),
    aten.zeros_like: lambda x, **options: _filled(x, x.shape, 0, **options),
    aten.empty_like: lambda x, **options: _filled(x, x.shape, 0, **options),
    aten.ones_like: lambda x, **options: _filled(x, x.shape, 1, **options),
    aten.new_full: _filled,
    aten.new_zeros: lambda x, size, **options: _filled(x, size, 0, **options),
    aten.new_empty: lambda x, size, **options: _filled(x, size, 0, **options),
    aten.new_ones: lambda x, size, **options: _filled(x, size, 1, **options),
    aten.fill.Scalar: lambda x, fill: _filled(x, x.shape, fill),
    aten.copy.default: lambda x, source, *_: source.to(x.dtype).expand(x.shape).clone(),
    aten.constant_pad_nd.default: _pad,
    aten.add.Tensor: _scaled(torch.add),
    aten.sub.Tensor: _scaled(torch.sub),
    aten.rsub: lambda x, other, alpha=1: _tensor(other, x).sub(x, alpha=alpha),
    aten.neg.default: lambda x: (x.float() * -1).to(x.dtype),
    aten.reciprocal.default: lambda x: torch.ones(()) / x,
    aten.rsqrt.default: lambda x: torch.ones(()) / x.sqrt(),
    aten.pow.Tensor_Scalar: lambda x, power: x * x if power == 2 else x * x * x if power == 3 else NotImplemented,
    aten.ceil.default: lambda x: -(-x).floor(),
    aten.sign.default: lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    aten.floor_divide.default: _floor_divide,
    aten.div.Tensor_mode: lambda a, b, rounding_mode: (
        _floor_divide(a, b) if rounding_mode == "floor" else NotImplemented
    ),
    aten.remainder.Scalar: lambda a, b: (a - (a / b).floor() * b).to(torch.result_type(a, b)),
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda x, high: _clamp(x, None, high),
    aten.hardtanh.default: lambda x, low=-1, high=1: _clamp(x, low, high),
    aten.elu.default: lambda x, alpha=1, scale=1, inner=1: torch.where(x > 0, x, (x * inner).expm1() * alpha) * scale,
    aten.leaky_relu.default: lambda x, slope=0.01: torch.where(x > 0, x, x * slope),
    aten.masked_fill: lambda x, mask, fill: torch.where(mask, _tensor(fill, x).to(x.dtype), x),
    aten.ne: lambda a, b: (a == b) == 0,
    aten.le: lambda a, b: (a < b).maximum(a == b),
    aten.ge: lambda a, b: (a > b).maximum(a == b),
    aten.logical_not.default: lambda x: x == 0,
    aten.logical_and.default: lambda a, b: a.bool().minimum(b.bool()),
    aten.logical_or.default: lambda a, b: a.bool().maximum(b.bool()),
    aten.bitwise_not.default: lambda x: x == 0 if x.dtype == torch.bool else NotImplemented,
    aten.bitwise_and.Tensor: _logical(torch.minimum),
    aten.bitwise_or.Tensor: _logical(torch.maximum),
    aten.mean: _mean,
    aten.var.correction: _variance,
    aten.linalg_vector_norm.default: _norm,
    aten.amin.default: lambda x, *where: -(-x).amax(*where),
    aten._softmax.default: _softmax,
    aten._log_softmax.default: _log_softmax,
    aten.mm.default: _small_matmul,
    aten.bmm.default: _small_matmul,
    aten.gather.default: _gather,
    aten.scatter.src: _scatter,
    aten.scatter.value: _scatter,
    aten.scatter_add.default: functools.partial(_scatter, accumulate=True),
    aten.index.Tensor: _index,
    aten.index_put.default: _fill_under_mask,
    aten.index_select.default: lambda x, dim, index: _index(x, [*[None] * (dim % x.ndim), index]),
    aten.embedding.default: lambda table, ids, *_: _index(table, [ids]),
    aten.topk.default: _top,
    aten.sort.default: lambda x, dim=-1, descending=False: _top(x, x.shape[dim], dim, descending),
    aten.max.dim: functools.partial(_extreme, largest=True),
    aten.min.dim: functools.partial(_extreme, largest=False),
    aten.max.default: lambda x: x.flatten().amax(0),
    aten.min.default: lambda x: x.flatten().amin(0),
    aten.argmin.default: lambda x, *where: _extreme(x, *where, largest=False)[1],
    aten.argmax.default: lambda x, *where: _extreme(x, *where, largest=True)[1],
}


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """The decomposition table: ours, and torch's core ATen decompositions for the rest."""
    table = core_decompositions()
    for op, decomposition in _DECOMPOSITIONS.items():
        overloads = [getattr(op, name) for name in op.overloads()] if hasattr(op, "overloads") else [op]
        table |= dict.fromkeys(overloads, decomposition)
    return table
