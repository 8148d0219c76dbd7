"""The bytes that a step reads and writes, each counted once.

They follow from the sizes of its tensors, and from the experts and the cache entries that the step chose.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from autodeploy.core.step_inputs import Span
from autodeploy.kernels import ops
from autodeploy.kernels.attention_spec import AttentionSpec
from autodeploy.kernels.cache_format import CacheEntry, CacheFormat
from autodeploy.kernels.weight_format import WeightFormat
from autodeploy.runtime.executor import Executor
from autodeploy.transforms.ir.graph import aten, calls, named_arguments, stored_arguments

_CACHES = "k_cache", "v_cache", "states", "drafts"
_TABLES = "spans", "paths", "chosen", "slots"


class Traffic(NamedTuple):
    weights: int = 0
    cache: int = 0  # KV cache entries and states.
    activations: int = 0


def needed_values(module: GraphModule) -> list[Node]:
    """The nodes whose values `traffic` reads, which the executor must keep."""
    needed = []
    for node in module.graph.nodes:
        if node.target in _RULES:
            names = (*_TABLES, "x") if node.target is ops.packed_expert_linear else _TABLES
            needed += [given for name, given in named_arguments(node).items() if name in names and given is not None]
    return needed


def _entry_bytes(k_cache: torch.Tensor, v_cache: torch.Tensor) -> int:
    """Of one token's keys and values."""
    return CacheFormat(k_cache.dtype).bytes_per_token(CacheEntry.of(k_cache, v_cache))


class _Call:
    """A node's arguments and results in the executor that ran it."""

    def __init__(self, node: Node, executor: Executor) -> None:
        self.arguments = named_arguments(node)
        self._executor = executor
        caches = [self.arguments.get(name) for name in _CACHES]
        sources = [source for source in node.all_input_nodes if source not in caches]
        self.written = sum(executor.sizes(node))
        self.weights = sum(self.size(source) for source in sources if source.op == "get_attr")
        self.activations = self.written + sum(self.size(source) for source in sources if source.op != "get_attr")

    def __getitem__(self, name: str) -> Any:
        given = self.arguments[name]
        return self._executor.value(given) if isinstance(given, Node) else given

    def size(self, source: Node) -> int:
        return sum(self._executor.sizes(source))

    def spans(self) -> list[Span]:
        return [span for row in self["spans"].tolist() if (span := Span(*row)).num_rows]

    def entry_bytes(self) -> int:
        return _entry_bytes(self["k_cache"], self["v_cache"])

    def state_bytes(self) -> int:
        return self["states"].nbytes // len(self["states"])


def _whole_tensors(call: _Call) -> Traffic:
    return Traffic(call.weights, 0, call.activations) if call.written else Traffic()


def _selection(call: _Call) -> Traffic:
    """It reads only what it writes."""
    return Traffic(activations=2 * call.written)


def _embedding(call: _Call) -> Traffic:
    values = call.written // torch.float32.itemsize
    return Traffic(round(values * WeightFormat.of(call["weight_format"]).bytes_per_weight), 0, call.activations)


def _experts(call: _Call) -> Traffic:
    """An expert is read once if any slot that chose it has an input other than zeros."""
    if not call.written:
        return Traffic()
    is_used, chosen = torch.broadcast_tensors(call["x"].unflatten(1, (-1, call["inputs"])).any(2), call["chosen"])
    return Traffic(call.weights * len(chosen[is_used].unique()) // call["experts"], 0, call.activations)


def _adapters(call: _Call) -> Traffic:
    """Each adapter that some row takes is read once, up to its own ranks."""
    if not call.written:
        return Traffic()
    slots = torch.tensor([0]) if call["slots"] is None else call["slots"].unique()
    ranks, down = call["ranks"][slots[slots >= 0]], call["down"]
    return Traffic(int((ranks * (down.shape[3] + call["starts"].diff())).sum()) * down.itemsize, 0, call.activations)


def _attention(call: _Call) -> Traffic:
    lookback = AttentionSpec.of(call.arguments).lookback
    entries = 0
    for span in call.spans():
        first = lookback.first_visible(min(span.first_index, span.tree_start))
        entries += span.first_index + span.num_rows - first
    return Traffic(call.weights if entries else 0, entries * call.entry_bytes(), call.activations)


def _cache_write(call: _Call) -> Traffic:
    return Traffic(0, sum(span.num_rows for span in call.spans()) * call.entry_bytes(), call.activations)


def _path_commit(call: _Call) -> Traffic:
    num_moved = sum(node > depth for path in call["paths"].tolist() for depth, node in enumerate(path))
    return Traffic(cache=2 * num_moved * call.entry_bytes())


def _stateful(call: _Call) -> Traffic:
    """Each sequence's state is read, and written too unless all its rows are drafts."""
    spans = call.spans()
    passes = sum(1 + (span.first_index <= span.tree_start) for span in spans)
    return Traffic(call.weights if spans else 0, passes * call.state_bytes(), call.activations)


def _state_commit(call: _Call) -> Traffic:
    return Traffic(cache=2 * int((call["paths"] > 0).any(1).sum()) * call.state_bytes())


_RULES = {
    aten.narrow.default: lambda call: Traffic(),
    **dict.fromkeys([ops.gather_rows, ops.take_columns, ops.pick_columns], _selection),
    ops.packed_embedding: _embedding,
    ops.packed_expert_linear: _experts,
    ops.add_lora: _adapters,
    **dict.fromkeys([ops.paged_attention, ops.cached_attention], _attention),
    ops.write_cache: _cache_write,
    ops.commit_path: _path_commit,
    **dict.fromkeys([ops.cached_conv, ops.cached_recurrence], _stateful),
    **dict.fromkeys([ops.commit_conv, ops.commit_recurrence], _state_commit),
}


def traffic(node: Node, executor: Executor) -> Traffic | None:
    """`None` for the ops that sample and grow trees, since a request's settings decide how much they read."""
    if node.target in _RULES:
        return _RULES[node.target](_Call(node, executor))
    if "graph" not in node.meta:
        return None
    return _whole_tensors(_Call(node, executor)) if node.op == "call_module" or named_arguments(node) else Traffic()


def decode_traffic(model: GraphModule, position: int) -> Traffic:
    """What the token at `position` reads whatever the step chooses: the dense matrices, and its KV cache entries."""
    weights = sum(stored_arguments(node)["weight"].nbytes for node in calls(model, ops.packed_linear))
    cache = 0
    for node in calls(model, ops.paged_attention):
        stored, lookback = stored_arguments(node), AttentionSpec.of(named_arguments(node)).lookback
        cache += (position + 1 - lookback.first_visible(position)) * _entry_bytes(stored["k_cache"], stored["v_cache"])
    return Traffic(weights, cache)
