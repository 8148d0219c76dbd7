"""Runs a graph on one sequence after any pass up to `load_weights`, with PyTorch's ops and without a KV cache.

Such a graph describes one token, so each node's value is a list with an entry for each token. Nodes run one at a time,
over all tokens, so that each weight is read once and only one is in memory.
"""

import collections
import graphlib
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from autodeploy.kernels import ops
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import aten, is_static, outputs, value
from autodeploy.transforms.ir.states import state_inputs
from autodeploy.transforms.ir.stored_weights import evaluate

CallOp = Callable[[Node, Any, Any], Any]
"""Runs one of our ops, given its node and its arguments for all tokens."""


def call_reference(node: Node, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    return ops.REFERENCES.get(target, target)(*args, **kwargs)


def _reachable(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, pending = {start}, [start]
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def _state_update(module: GraphModule, state: Node) -> list[Node]:
    """The nodes that take a hybrid's state from one token to the next, in order."""
    later = _reachable(state, lambda node: node.users)
    needed = _reachable(outputs(module)[state.name], lambda node: node.all_input_nodes if node in later else ())
    return [node for node in module.graph.nodes if node in later and node in needed and node is not state]


class _Run:
    def __init__(self, module: GraphModule, context: Context, tokens: list[int], call_op: CallOp) -> None:
        self.values: dict[Node, list[Any]] = {}
        self._module = module
        self._context = context
        self._tokens = torch.tensor(tokens)
        self._call_op = call_op

    def token_input(self, node: Node) -> list[Tensor]:
        length = len(self._tokens)
        inputs = {"tokens": self._tokens, "rope_lengths": torch.full((length,), length)}
        return list(inputs.get(node.name, torch.arange(length)).split(1))

    def states(self, state: Node, update: list[Node]) -> list[Tensor]:
        """The state before each token."""
        following = outputs(self._module)[state.name]
        weights = self._weights(update)
        states = [torch.zeros_like(value(state), device="cpu")]
        for token in range(len(self._tokens) - 1):
            known = weights | {state: states[-1]}
            for node in update:
                known[node] = self._for_token(node, token, known)
            states.append(known[following] if following in known else self.values[following][token])
        return states

    def call(self, node: Node) -> list[Any]:
        weights = self._weights([node])
        takes_rows = node.target in ops.REFERENCES or (node.target is aten.linear.default and len(weights) > 0)
        # Until `lower_to_rows`, a constant that an op combines with each row still has one token's shape.
        has_constant_row = any(value(weight).ndim == 2 and len(value(weight)) == 1 for weight in weights)
        if has_constant_row or not takes_rows:
            return [self._for_token(node, token, weights) for token in range(len(self._tokens))]
        # Attention as transformers calls it takes `[1, heads, tokens, dim]`, and gives `[1, tokens, heads, dim]`.
        joined, split = (2, 1) if node.target is ops.traced_attention else (0, 0)
        args, kwargs = map_arg(
            (node.args, node.kwargs),
            lambda source: weights[source] if source in weights else torch.cat(self.values[source], joined),
        )
        result = self._call_op(node, args, kwargs)
        if isinstance(result, Tensor):
            return list(result.chunk(len(self._tokens), split))
        return list(zip(*(part.chunk(len(self._tokens)) for part in result), strict=True))

    def _weights(self, nodes: list[Node]) -> dict[Node, Any]:
        static = {source for node in nodes for source in node.all_input_nodes if is_static(source)}
        return {source: evaluate(source, self._module, self._context, widen=True) for source in static}

    def _for_token(self, node: Node, token: int, known: dict[Node, Any]) -> Any:
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda source: known[source] if source in known else self.values[source][token]
        )
        if node.op == "call_module":
            return operator.attrgetter(str(node.target))(self._module)(*args, **kwargs)
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        return call_reference(node, args, kwargs)


@torch.no_grad()
def run_sequence(
    module: GraphModule, context: Context, tokens: list[int], rows: Tensor, call_op: CallOp = call_reference
) -> dict[str, Tensor]:
    """The graph's `logits` and `features`, at those rows."""
    results = {name: node for name, node in outputs(module).items() if name in ("logits", "features")}
    updates = {state: _state_update(module, state) for state in state_inputs(module)}
    nodes = [node for node in module.graph.nodes if node.op != "output" and not is_static(node)]
    sources = {node: {source for source in node.all_input_nodes if not is_static(source)} for node in nodes}
    for state, update in updates.items():
        needed = {outputs(module)[state.name]}.union(*(sources[node] for node in update))
        sources[state] = needed - {state, *update}
    users_left = collections.Counter(itertools.chain(results.values(), *sources.values()))

    run = _Run(module, context, tokens, call_op)
    for node in graphlib.TopologicalSorter(sources).static_order():
        if node in updates:
            run.values[node] = run.states(node, updates[node])
        else:
            run.values[node] = run.token_input(node) if node.op == "placeholder" else run.call(node)
        users_left.subtract(sources[node])
        for spent in (used for used in (node, *sources[node]) if not users_left[used]):
            del run.values[spent]
    return {name: torch.cat([run.values[node][row] for row in rows]) for name, node in results.items()}
