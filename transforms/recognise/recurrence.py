"""Recognises the update and readout of a recurrent state as `recurrence`: the delta rule, Mamba and their kin.

The update is `state * decay + outer(k, u)`, and the readout sums the new state times q over k's axis. Every operand is
looked at as `Elements` on the state's grid of `[heads, key_dim, value_dim]`, whichever way the model lays that out.
"""

import functools
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import as_row, emit, replace, reshaped
from autodeploy.transforms.ir.elements import ElementEmitter, Elements
from autodeploy.transforms.ir.graph import arguments, aten, is_static, numel, outputs, shape, unshaped
from autodeploy.transforms.ir.rows import column_indices
from autodeploy.transforms.ir.states import drop_states, state_inputs

_KEY, _VALUE = 1, 2


class _Unrecognised(Exception):
    """Says which part of a layer is not that of a recurrence."""


class _Readout(NamedTuple):
    result: Node
    grid: Tensor  # Each element's place in the state, as `[heads, key_dim, value_dim]`.
    q: Elements


def _readers(node: Node) -> list[tuple[Node, Node]]:
    """Each op that reads the node, with the view of it that it reads."""
    views = [node, *(user for user in node.users if user.target is aten.reshape.default)]
    return [(user, view) for view in views for user in view.users]


def _grid(view: Node, summed: int) -> Tensor:
    """From the shape in which the state is read, and the axis that is summed."""
    rank = len(shape(view))
    if rank < 2 or summed % rank < rank - 2:
        raise _Unrecognised("it is summed over its heads")
    grid = column_indices(view).reshape(-1, *shape(view)[-2:])
    return grid.mT if summed % rank == rank - 1 else grid


def _summed_axis(node: Node) -> int | None:
    dims = arguments(node)[1] if node.target is aten.sum.dim_IntList else None
    return dims[0] if dims and len(dims) == 1 else None


def _partner(product: Elements, known: Node) -> Elements | None:
    """The other factor of a product, if one factor is `known` with its elements in order."""
    for one, other in permutations(product.operands(aten.mul.Tensor), 2):
        if unshaped(one.node) is known and torch.equal(one.index, product.index):
            return other
    return None


def _find_readout(new_state: Node) -> _Readout:
    for reader, view in _readers(new_state):
        if reader.target in (aten.bmm.default, aten.matmul.default) and reader.args[0] is view:
            q = arguments(reader)[1]
            if shape(q)[-1] == 1 and numel(reader) * shape(view)[-1] == numel(view):
                grid = _grid(view, -1)
                return _Readout(reader, grid, Elements(q, column_indices(q).mT.expand(shape(view)).flatten()[grid]))
        elif reader.target is aten.mul.Tensor and shape(reader) == shape(view):
            for total in reader.users:
                if (axis := _summed_axis(total)) is not None:
                    grid = _grid(view, axis)
                    if q := _partner(Elements(reader, grid), new_state):
                        return _Readout(total, grid, q)
    raise _Unrecognised("nothing multiplies it by a query")


def _split_update(new_state: Elements, state: Node) -> tuple[Node, Elements, Elements]:
    """The decayed state, the decay, and what is added."""
    for decayed, added in permutations(new_state.operands(aten.add.Tensor), 2):
        if torch.equal(decayed.index, new_state.index) and (decay := _partner(decayed, state)):
            return unshaped(decayed.node), decay, added
    raise _Unrecognised("its update is not the decayed state plus something")


def _outer_factors(product: Elements) -> list[Elements]:
    """Factors of which none varies along both the key and the value axis."""
    if not (product.varies_along(_KEY) and product.varies_along(_VALUE)):
        return [product]
    if not (factors := product.operands(aten.mul.Tensor)):
        raise _Unrecognised("what is added to it is not an outer product")
    return [part for factor in factors for part in _outer_factors(factor)]


def _key_factors(product: Elements) -> list[Elements]:
    """Splits off what is the same for all of a key, such as Mamba's time step, so that heads can share the rest."""
    factors = product.operands(aten.mul.Tensor) if product.varies_along(_KEY) else []
    if all(factor.varies_along(_KEY) for factor in factors):
        return [product]
    return [part for factor in factors for part in _key_factors(factor)]


def _is_prediction(found: Elements, decayed: Node, k: Elements, grid: Tensor) -> bool:
    """Whether these are the values that the decayed state holds for `k`."""
    total, index = found.unmoved()
    if (axis := _summed_axis(total)) is None or numel(product := arguments(total)[0]) != grid.numel():
        return False
    in_order = torch.equal(index[:, 0].flatten(), torch.arange(numel(total)))
    key = _partner(Elements(product, grid), decayed)
    return in_order and torch.equal(_grid(product, axis), grid) and key is not None and key.equals(k)


def _delta_rule(u: Elements, decayed: Node, k: Elements, grid: Tensor) -> tuple[Elements, Elements] | None:
    """v and beta, if `u` is `beta * (v - k @ decayed)`."""
    for error, beta in permutations(u.operands(aten.mul.Tensor), 2):
        terms = error.operands(aten.sub.Tensor)
        if terms and not beta.varies_along(_VALUE) and _is_prediction(terms[1], decayed, k, grid):
            return terms[0], beta
    return None


def _decay_operands(decay: Elements) -> tuple[Elements, Elements | None]:
    """The arguments `decay` and `rates`."""
    if not decay.varies_along(_VALUE):
        return decay.first_along(_VALUE) if decay.varies_along(_KEY) else decay.first_along(_KEY, _VALUE), None
    factors = [part for exponent in decay.operands(aten.exp.default) for part in exponent.operands(aten.mul.Tensor)]
    for step, rates in permutations(factors, 2):
        if is_static(rates.node) and not step.varies_along(_KEY):
            return step.first_along(_KEY), rates
    raise _Unrecognised("its decay is not the exponential of a time step times fixed rates")


def _heads_per_key(operands: list[Elements]) -> int:
    """How many neighbouring heads share their q and k."""
    labels = torch.cat([operand.labels()[:, :, 0] for operand in operands], 1)
    heads = len(labels)
    sizes = (size for size in range(heads, 0, -1) if heads % size == 0)
    return next(size for size in sizes if torch.equal(labels, labels[::size].repeat_interleave(size, 0)))


def _update_operands(added: Elements, decayed: Node, grid: Tensor) -> tuple[list[Elements], ...]:
    """The factors of k, those of v, and beta if there is one."""
    factors = _outer_factors(added)
    if len(factors) == 2:
        for k, u in permutations(factors, 2):
            if delta := _delta_rule(u, decayed, k, grid):
                return [k], [delta[0]], [delta[1]]
    factors = [part for factor in factors for part in _key_factors(factor)]
    keys = [factor for factor in factors if factor.varies_along(_KEY)]
    values = [factor for factor in factors if not factor.varies_along(_KEY)]
    if not (keys and values):
        raise _Unrecognised("what is added to it is not an outer product")
    return keys, values, []


def _rewrite(state: Node, new_state: Node) -> None:
    result, grid, q = _find_readout(new_state)
    if q.varies_along(_VALUE):
        raise _Unrecognised("its query differs from one value to the next")
    decayed, decay, added = _split_update(Elements(new_state, grid), state)
    keys, values, beta = _update_operands(added, decayed, grid)
    decay, rates = _decay_operands(decay)
    heads, key_dim, value_dim = grid.shape
    sharing = _heads_per_key([q, *keys])
    emitter = ElementEmitter(result)

    def row(*factors: Elements) -> Node:
        product = functools.reduce(functools.partial(emit, result, aten.mul.Tensor), map(emitter.emit, factors))
        if is_static(product):
            raise _Unrecognised("one of its operands does not depend on the token")
        return as_row(result, product)

    operands = (
        row(q.first_along(_VALUE).every(sharing)),
        row(*(factor.first_along(_VALUE).every(sharing) for factor in keys)),
        row(*(factor.first_along(_KEY) for factor in values)),
        row(decay),
        row(beta[0].first_along(_KEY, _VALUE)) if beta else None,
        rates and reshaped(result, emitter.emit(rates), (heads * key_dim, value_dim)),
    )
    replace(result, emit(result, ops.recurrence, *operands, heads, heads // sharing))


def recognise_recurrence(module: GraphModule, context: Context) -> int:
    states = state_inputs(module, "recurrent")
    for state in states:
        try:
            _rewrite(state, unshaped(outputs(module)[state.name]))
        except _Unrecognised as reason:
            raise UnsupportedModelError(f"{state.name} is not a state that the engine can run: {reason}") from None
    if still_read := drop_states(module, states):
        raise UnsupportedModelError(f"{still_read[0].name} is read by more than one update and one readout")
    return len(states)
