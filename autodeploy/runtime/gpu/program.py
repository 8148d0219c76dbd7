"""Queues a graph's kernels on a GPU, node by node. That happens twice for a bucket: to run it, and to capture it."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from autodeploy.core.step import Phase
from autodeploy.kernels import ops, table
from autodeploy.kernels.private_torch import schema_of


class Call(NamedTuple):
    args: tuple[Any, ...]
    options: dict[str, Any]  # The keywords of a fused form.


class Program:
    """A graph as a list of GPU kernel launches.

    On the meta device it queues nothing, and fails wherever it would read a value or size a result by one.
    """

    def __init__(self, module: GraphModule, device: torch.device) -> None:
        nodes = list(module.graph.nodes)
        self._inputs = [node for node in nodes if node.op == "placeholder"]
        self._output = nodes[-1].args[0]
        self.input_names = [node.name for node in self._inputs]
        self._constants: dict[Node, torch.Tensor] = {}
        self._stored: dict[Node, torch.Tensor] = {}  # The module's tensors, some of which are on the host.
        self._kernels: dict[Node, table.Kernel] = {}
        for node in nodes[:-1]:
            if node.op == "get_attr":
                self._stored[node] = operator.attrgetter(node.target)(module)
                self._constants[node] = self._stored[node].to(device)
            elif node.op == "call_module":
                self._kernels[node] = table.Kernel(module.get_submodule(node.target))
            elif node.target is operator.getitem:
                self._kernels[node] = table.Kernel(node.target)
            elif node.op != "placeholder":
                self._kernels[node] = table.find(node.target, table.GPU, map_arg(node.args, self._constants.get))
        self.kernel_calls = sum(  # A fused region is one.
            table.unfused(node.target) in ops.NATIVE_OPS or hasattr(kernel.run, "region")
            for node, kernel in self._kernels.items()
        )
        masked = {user for node in self._inputs if node.name == "masks" for user in node.users}
        self._first_masked = next((node for node in self._kernels if node in masked), None)

        last_users = {source: node for node in nodes for source in node.all_input_nodes}
        self._ending: dict[Node, list[Node]] = defaultdict(list)
        for source, last_user in last_users.items():
            self._ending[last_user].append(source)

    def copy_again(self, changed: torch.Tensor) -> None:
        """Brings its copy of one of the module's tensors up to date, in place."""
        for node, stored in self._stored.items():
            if stored is changed and self._constants[node] is not stored:
                self._constants[node].copy_(stored)

    def products(self) -> Iterator[Call]:
        """Each product with packed weights, with its constants in their places.

        Examples on the meta device stand for what a step gives it.
        """
        for node in self._kernels:
            if table.unfused(node.target) in (ops.packed_linear, ops.packed_expert_linear):
                args, options = map_arg((node.args, node.kwargs), self._example)
                yield Call(args, dict(options))

    def attentions(self) -> Iterator[dict[str, Any]]:
        """The arguments of each attention by name, with its constants in their places.

        Examples on the meta device stand for what a step gives it.
        """
        for node in self._kernels:
            if (op := table.unfused(node.target)) in (ops.paged_attention, ops.cached_attention):
                given = dict(zip((spec.name for spec in schema_of(op).arguments), node.args, strict=False))
                yield map_arg(given | node.kwargs, self._example)

    def _example(self, node: Node) -> Any:
        return self._constants.get(node, node.meta.get("val"))

    def __call__(
        self,
        *inputs: torch.Tensor | None,
        sizes: Mapping[str, int] | None = None,
        passes: int | None = None,
        on_phase: Callable[[Phase], None] | None = None,
        halfway: dict[Node, Any] | None = None,
    ) -> Any:
        """`sizes` are for the ops that shapes do not size. The drafter's passes after `passes` are left out.

        With `halfway`, which `until_masks` has returned, it queues only the rest.
        """
        values = halfway or self._given(inputs)
        phase = Phase.VERIFY
        resume_at = self._first_masked if halfway else None
        passed = 0
        for node in self._kernels:
            if resume_at not in (None, node):
                continue
            resume_at = None
            if on_phase and node.meta.get("phase", phase) != phase:
                on_phase(phase := node.meta["phase"])
            self._queue(node, values, sizes)
            if "idle" in node.meta:
                resume_at = node.meta["idle"][1] if passed == passes else None
                passed += 1
        return map_arg(self._output, values.__getitem__)

    def until_masks(self, *inputs: torch.Tensor | None, sizes: Mapping[str, int] | None = None) -> dict[Node, Any]:
        """Queues what comes before the first use of the grammars' masks, which is the target's forward pass."""
        values = self._given(inputs)
        for node in itertools.takewhile(lambda node: node is not self._first_masked, self._kernels):
            self._queue(node, values, sizes)
        return values

    def _given(self, inputs: Iterable[torch.Tensor | None]) -> dict[Node, Any]:
        return self._constants | dict(zip(self._inputs, inputs, strict=True))

    def _queue(self, node: Node, values: dict[Node, Any], sizes: Mapping[str, int] | None) -> None:
        kernel = self._kernels[node]
        told = {kernel.sized_by: sizes[kernel.sized_by]} if sizes and kernel.sized_by else {}
        if kernel.is_cuda:  # A step without a graph would leave the GPU idle while the host queues the rest.
            told["may_wait"] = False
        if not sizes or sizes["has_drafts"] or "needs_drafts" not in node.meta:
            args, options = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = kernel.run(*args, **options, **told)
        for source in self._ending[node]:
            del values[source]
