"""Keeps the static part of a graph once it is loaded, so that new weights can go through it again, in place."""

import functools
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Set
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from autodeploy.base.errors import CheckpointError
from autodeploy.core.interfaces import WeightSource
from autodeploy.kernels.ops import packing
from autodeploy.kernels.quantized_tensor import QuantizedTensor
from autodeploy.kernels.weight_format import FLOAT32, QUANTIZATIONS, WeightFormat
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import arguments, aten, call_with, is_static, shape, value
from autodeploy.transforms.ir.stored_weights import LAYOUT_OPS, evaluate, is_from_quantized, stored_names
from autodeploy.transforms.weights.compute import Piece, matrix_of, pack_into, pieces_of

_NEW_ENGINE = "Start a new engine on these weights"


class SomeWeights(WeightSource, Protocol):
    """New values for some of a model's tensors."""

    @property
    def names(self) -> Set[str]:
        """Those that are given, wholly or in part."""

    def read(self, name: str, *, anywhere: bool = False) -> Tensor:
        """On the host, or with `anywhere` on the device where it is."""

    def gaps(self, name: str) -> Tensor | None:
        """Which elements are left out of a tensor that is given in part."""


class Write(NamedTuple):
    """A change that has been checked, of the one tensor that `place` stands for.

    `kept` marks the rows of a packed matrix, or else the elements, that stay as they are. `names_of` takes such marks,
    and returns the weights that those are made from.
    """

    place: Hashable
    kept: Tensor
    run: Callable[[], object]
    names_of: Callable[[Tensor], list[str]]


def whole_write(place: Hashable, name: str, run: Callable[[], object]) -> Write:
    return Write(place, torch.tensor(False), run, lambda _: [name])


class _Filled(WeightSource):
    """All of a graph's weights, with zeros for those that are not given."""

    def __init__(self, given: SomeWeights, meta_tensors: Mapping[str, Tensor], *, anywhere: bool = False) -> None:
        self.given = given
        self._meta_tensors = meta_tensors
        self._anywhere = anywhere

    def format(self, name: str) -> WeightFormat:
        return self.given.format(name) if name in self.given.names else FLOAT32

    def read(self, name: str) -> Tensor:
        if name in self.given.names:
            return self.given.read(name, anywhere=self._anywhere)
        return torch.zeros(()).expand(self._meta_tensors[name].shape)


class _Sources(dict[str, Tensor]):
    """Stands for the module before its load: it has the constants, and a meta tensor for each weight."""

    def get_buffer(self, name: str) -> Tensor:
        return self[name]


def input_orders(matrix: Tensor) -> Tensor | None:
    """For each row of stored codes, a checksum of the order of its inputs. `None` if none has an order of its own."""
    if not isinstance(matrix, QuantizedTensor) or matrix.input_dim != 1:
        return None
    orders = {serial: part.input_order for serial, part in matrix.matrices.items() if part.input_order is not None}
    sums = {serial: 1 + zlib.crc32(order.long().numpy().tobytes()) for serial, order in orders.items()}
    return torch.tensor([sums.get(serial, 0) for serial in matrix.serials.tolist()]) if sums else None


class Recipe:
    """Make it before the static nodes go. `loaded` has each result, and `orders` the pieces' `input_orders`."""

    def __init__(
        self, module: GraphModule, context: Context, loaded: Mapping[Node, Tensor], orders: Mapping[Node, Tensor]
    ) -> None:
        self._gpu = context.gpu
        self._sources: Any = _Sources()
        self._graph = Graph()
        copies: dict[Node, Node] = {}
        for node in filter(is_static, module.graph.nodes):
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = self._graph.create_node(node.op, node.target, args, kwargs, node.name)
            copies[node].meta["val"] = value(node)
            if node.op == "get_attr":
                self._sources[node.target] = module.get_buffer(node.target)
        weights = (name for name, tensor in self._sources.items() if tensor.is_meta)
        self._quantized = {name for name in weights if context.weights.format(name).is_quantized}
        self._loaded = {copies[node]: tensor for node, tensor in loaded.items()}
        self._orders = {copies[node]: order for node, order in orders.items()}

    def writes(self, weights: SomeWeights, *, may_narrow: bool = True) -> Iterator[Write]:
        """One for each result that these weights change. It raises if one cannot be made as a load would make it.

        Without `may_narrow`, a matrix of floats must fit its packed type exactly.
        """
        for node, tensor in self._loaded.items():
            if weights.names.isdisjoint(self._names(node)):
                continue
            if node.target is packing.pack:
                yield self._matrix_write(node, tensor, weights, may_narrow=may_narrow)
            else:
                yield self._folded_write(node, tensor, weights)

    def matrices(self, without: Set[str]) -> Iterator[tuple[Hashable, Tensor, Callable[[Tensor], list[str]]]]:
        """For each packed matrix of other weights: its `place`, a mark on all its rows, and its `names_of`."""
        for node, tensor in self._loaded.items():
            if node.target is packing.pack and (names := self._names(node)) and without.isdisjoint(names):
                rows = torch.ones(shape(node.all_input_nodes[0])[0], dtype=torch.bool)
                yield id(tensor), rows, functools.partial(self._names_of_rows, node)

    def _context(self, weights: SomeWeights, *, anywhere: bool = False) -> Context:
        return Context(_Filled(weights, self._sources, anywhere=anywhere), gpu=self._gpu)

    def _only_moves_weights(self, node: Node) -> bool:
        if node.op == "get_attr":
            return self._sources[node.target].is_meta
        return node.target in LAYOUT_OPS and all(map(self._only_moves_weights, node.all_input_nodes))

    def _names(self, node: Node) -> list[str]:
        return stored_names(node, self._sources)

    def _names_of_rows(self, node: Node, rows: Tensor) -> list[str]:
        return [name for piece in pieces_of(node) if rows[piece.places].any() for name in self._names(piece.node)]

    def _folded_write(self, node: Node, tensor: Tensor, weights: SomeWeights) -> Write:
        gaps = self._gaps(node, weights)

        def run() -> None:
            new = evaluate(node, self._sources, self._context(weights), widen=True).to(tensor.device)
            tensor.copy_(new if gaps is None else torch.where(gaps.to(tensor.device), tensor, new))

        return Write(id(tensor), torch.tensor(False) if gaps is None else gaps, run, lambda _: self._names(node))

    def _matrix_write(self, node: Node, tensor: Tensor, weights: SomeWeights, *, may_narrow: bool) -> Write:
        form = WeightFormat.of(arguments(node)[1])
        kept = torch.zeros(shape(node.all_input_nodes[0])[0], dtype=torch.bool)
        changed: list[tuple[Piece, Tensor | None]] = []
        for piece in pieces_of(node):
            kept_rows = self._kept_rows(piece.node, weights)
            kept[piece.places] = False if kept_rows is None else kept_rows
            if kept_rows is None or not kept_rows.all():
                changed.append((piece, None if kept_rows is None else (~kept_rows).nonzero()[:, 0]))
                self._check_format(piece.node, changed[-1][1], form, weights, may_narrow=may_narrow)

        def rows() -> Iterator[packing.PlacedRows]:
            for (source, places), picked in changed:
                # What is on a GPU goes through the host only if a load would compute with it there.
                context = self._context(weights, anywhere=picked is None and self._only_moves_weights(source))
                yield _picked(places, picked), _picked(matrix_of(source, self._sources, context), picked)

        def run() -> None:
            pack_into(tensor, node, rows(), kept if kept.any() else None)

        return Write(id(tensor), kept, run, functools.partial(self._names_of_rows, node))

    def _kept_rows(self, node: Node, weights: SomeWeights) -> Tensor | None:
        if (gaps := self._gaps(node, weights)) is None:
            return None
        if gaps.stride() == (0, 0):  # Nothing of it is given.
            return gaps[:, 0]
        if not torch.equal(rows := gaps.all(1), gaps.any(1)):
            raise self._incomplete(node)
        return rows

    def _gaps(self, node: Node, weights: SomeWeights) -> Tensor | None:
        """Which of a static node's elements come from weights that are left out. They move as the values do."""
        names = self._names(node)
        if names and weights.names.isdisjoint(names):
            return torch.tensor(True).expand(shape(node))
        if node.op == "get_attr":
            return weights.gaps(str(node.target)) if names else None
        gaps = {source: self._gaps(source, weights) for source in node.all_input_nodes}
        if all(part is None for part in gaps.values()):
            return None
        index: Any = node.args[2] if node.target is aten.index_select.default else None
        if node.target not in LAYOUT_OPS or (index and self._names(index)):
            raise self._incomplete(node)

        def stand_in(source: Node) -> Tensor:
            if source is index:
                return evaluate(source, self._sources, self._context(weights), widen=True)
            return torch.tensor(False).expand(shape(source)) if (part := gaps[source]) is None else part

        return call_with(node, stand_in)

    def _incomplete(self, node: Node) -> CheckpointError:
        names = " and ".join(dict.fromkeys(self._names(node)))
        return CheckpointError(f"The engine keeps only what it computes from all of {names}: give them whole")

    def _check_format(
        self, node: Node, picked: Tensor | None, form: WeightFormat, weights: SomeWeights, *, may_narrow: bool
    ) -> None:
        """The kernels were chosen for the formats of the load, and inputs are reordered as its codes needed."""
        names = [name for name in self._names(node) if name in weights.names]
        context = self._context(weights)
        were_codes = not self._quantized.isdisjoint(self._names(node))
        if not (were_codes or is_from_quantized(node, self._sources, context)):
            for name in () if may_narrow or form.is_quantized else names:
                _check_exact(name, weights, form)
            return
        matrix = _picked(evaluate(node, self._sources, context, widen=False), picked)
        given = matrix.formats if isinstance(matrix, QuantizedTensor) else {WeightFormat.of(matrix.dtype)}
        if form.is_quantized:
            fits = given == {form} or (form in QUANTIZATIONS.values() and not any(f.is_quantized for f in given))
        else:
            fits = were_codes
        if not fits:
            raise CheckpointError(
                f"{names[0]} is given as {' and '.join(sorted(map(str, given)))}, and the engine holds it as {form}. "
                f"Give it as the engine's checkpoint stores it. {_NEW_ENGINE} otherwise"
            )
        old, new = self._orders.get(node), input_orders(matrix)
        in_turn = torch.zeros(len(matrix), dtype=torch.int64)
        orders = in_turn if old is None else _picked(old, picked), in_turn if new is None else new
        if form.is_quantized and not torch.equal(*orders):
            raise CheckpointError(
                f"{names[0]} has its inputs in another order (g_idx) than the engine's. {_NEW_ENGINE}"
            )


def _picked(matrix: Tensor, rows: Tensor | None) -> Tensor:
    return matrix if rows is None else matrix.index_select(0, rows.to(matrix.device))


def _check_exact(name: str, weights: WeightSource, form: WeightFormat) -> None:
    if form.dtype in (torch.float32, weights.format(name).dtype):
        return
    given = weights.read(name)
    if not torch.equal(given.to(form.dtype).to(given.dtype), given):
        raise CheckpointError(
            f"{name} would be rounded to {form}, in which the engine's checkpoint stored it, although dtype is "
            "'float32'. Start the engine from float32 weights, or with dtype='auto'"
        )
