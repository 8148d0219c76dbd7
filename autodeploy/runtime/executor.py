"""Lowers a graph to lists of kernel calls, and replays them with no Python in between."""

import bisect
import operator
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from autodeploy.core.step import Phase
from autodeploy.kernels import native, ops, table
from autodeploy.kernels.private_torch import schema_of

Input = torch.Tensor | np.ndarray | None

_NARROW = torch.ops.aten.narrow.default


def _is_native(node: Node) -> bool:
    return node.target in ops.NATIVE_OPS or (node.target is operator.getitem and _is_native(node.all_input_nodes[0]))


def _assign_buffers(nodes: list[Node], keep: Iterable[Node] = ()) -> tuple[dict[Node, list[int]], int]:
    """Numbers a buffer for each output of each kernel, reusing those whose contents are no longer needed."""
    last_use = dict.fromkeys(keep, len(nodes))
    for index, node in reversed(list(enumerate(nodes))):
        is_view = node.target in (_NARROW, operator.getitem)
        for source in node.all_input_nodes:
            last_use[source] = max(last_use.get(source, 0), last_use.get(node, index) if is_view else index)

    assigned: dict[Node, list[int]] = {}
    released: dict[int, list[int]] = defaultdict(list)
    free: list[int] = []
    count = 0
    for index, node in enumerate(nodes):
        if node.target in ops.NATIVE_OPS:
            assigned[node] = []
            for _ in schema_of(node.target).returns:
                if not free:
                    free.append(count)
                    count += 1
                assigned[node].append(free.pop())
            released[last_use.get(node, index)] += assigned[node]
        free += released.pop(index, [])
    return assigned, count


def _map_nodes(output: Any, result: Callable[[Node], Any]) -> Any:
    """As `map_arg`, which takes several times as long over the tuples that a step returns."""
    if type(output) is not tuple:
        return map_arg(output, result)
    return tuple([result(item) if type(item) is Node else _map_nodes(item, result) for item in output])


class _Run(native.Program):
    """The kernel calls of neighbouring nodes, which `mark_drafting` may have marked."""

    def __init__(self, calls: dict[Node, native.KernelCall], slots: dict[Node, Any]) -> None:
        super().__init__(list(calls.values()))
        self.nodes = list(calls)
        places = {node: place for place, node in enumerate(calls)}
        phases = [node.meta.get("phase", Phase.VERIFY) for node in calls]
        self.phases = [self.seconds[bisect.bisect_left(phases, p) : bisect.bisect_right(phases, p)] for p in Phase]
        for node, place in places.items():
            guard, end = node.meta.get("idle", (None, None))
            if places.get(end, 0) > place + 1:
                self.skip_if_empty(slots[guard], range(place + 1, places[end]))


class Executor:
    """Runs a graph of native ops and submodules. Not for use by two threads at once.

    The results of the nodes in `keep` are not overwritten during a run, so `value` can give them after it.
    """

    def __init__(self, module: GraphModule, keep: Iterable[Node] = ()) -> None:
        self.module = module
        nodes = list(module.graph.nodes)
        assigned, count = _assign_buffers(nodes, keep)
        self._buffers = native.Buffers(count)
        self._inputs = [node for node in nodes if node.op == "placeholder"]
        self.input_names = [node.name for node in self._inputs]
        self._output = nodes[-1].args[0]
        self._slots: dict[Node, Any] = {}  # What kernels read and write: one slot, or a list for several outputs.
        self._values: dict[Node, Any] = {}  # What Python supplies.
        self._stages: list[_Run | Node] = []
        self.kernel_calls = len(assigned)

        calls: dict[Node, native.KernelCall] = {}
        for node in nodes[:-1]:
            if node.op == "get_attr":
                self._values[node] = operator.attrgetter(node.target)(module)
            elif node in assigned:
                outputs = [self._buffers.slot(index) for index in assigned[node]]
                kernel = table.find(node.target, table.CPU, map_arg(node.args, self._values.get))
                calls[node] = kernel.run, map_arg(node.args, self._slot), outputs
                self._slots[node] = outputs[0] if len(outputs) == 1 else outputs
            elif _is_native(node):
                self._slots[node] = self._slots[node.args[0]][node.args[1]]
            elif node.op == "call_module" or node.target is operator.getitem:
                self._stages += [_Run(calls, self._slots), node] if calls else [node]
                calls = {}
            elif node.op != "placeholder":
                raise ValueError(f"cannot lower {node.name}: {node.target} has no kernel")
        self._stages.append(_Run(calls, self._slots))
        self._runs = [stage for stage in self._stages if isinstance(stage, _Run)]
        in_python = [stage for stage in self._stages if isinstance(stage, Node)]
        self._python_places = {node: place for place, node in enumerate(in_python)}
        self._python_phases = np.array([node.meta.get("phase", Phase.VERIFY) for node in in_python], int)
        self._python_seconds = np.zeros(len(in_python))
        self.timed_nodes = [*(node for run in self._runs for node in run.nodes), *in_python]

    def __call__(
        self, *inputs: Input, threads: int | None = None, stop: native.StopFlag | None = None, as_arrays: bool = False
    ) -> Any:
        threads = threads or torch.get_num_threads()
        self.bind_inputs(inputs)
        for stage in self._stages:
            if isinstance(stage, _Run):
                stage.run(threads, stop)
            else:
                start = time.perf_counter()
                self._supply(stage, self._callable(stage)(*map_arg(stage.args, self.value)))
                self._python_seconds[self._python_places[stage]] += time.perf_counter() - start
        return self.copy_results(as_arrays=as_arrays)

    def bind_inputs(self, inputs: Iterable[Input]) -> None:
        """An array that is bound already stays so."""
        for node, value in zip(self._inputs, inputs, strict=True):
            if self._values.get(node) is not value or not isinstance(value, np.ndarray):
                self._supply(node, value)

    def copy_results(self, *, as_arrays: bool = False) -> Any:
        return _map_nodes(self._output, self._result_array if as_arrays else self._result)

    def kernel_seconds(self) -> dict[str, float]:
        """The time spent in each kind of kernel so far."""
        totals: Any = Counter()
        for run in self._runs:
            for name, seconds in run.timings():
                totals[name] += seconds
        return dict(totals.most_common())

    def phase_seconds(self) -> np.ndarray:
        """The time spent in each `Phase` so far."""
        in_python = np.bincount(self._python_phases, self._python_seconds, len(Phase))
        return sum((np.array([part.sum() for part in run.phases]) for run in self._runs), in_python)

    def node_seconds(self) -> np.ndarray:
        """The time spent in each of `timed_nodes` so far."""
        return np.concatenate([*(run.seconds for run in self._runs), self._python_seconds])

    def value(self, node: Node) -> Any:
        """An input, a stored tensor, or a view of a result that has not been overwritten."""
        value = self._values[node] if node in self._values else self._slots[node].view()
        return torch.from_numpy(value) if isinstance(value, np.ndarray) else value

    def sizes(self, node: Node) -> list[int]:
        """The bytes of each tensor that the node gave when it last ran."""
        held = self._values[node] if node in self._values else self._slots[node]
        return [part.nbytes for part in (held if isinstance(held, tuple | list) else [held])]

    def _callable(self, node: Node) -> Callable[..., Any]:
        return node.target if callable(node.target) else self.module.get_submodule(node.target)

    def _slot(self, node: Node) -> Any:
        if node not in self._slots:
            self._slots[node] = native.Slot().bind(self._values[node]) if node in self._values else native.Slot()
        return self._slots[node]

    def _supply(self, node: Node, value: Any) -> None:
        self._values[node] = value
        if (slot := self._slots.get(node)) is not None:
            (slot.bind_array if isinstance(value, np.ndarray) else slot.bind)(value)

    def _result(self, node: Node) -> torch.Tensor:
        return self.value(node).clone() if node in self._values else self._slots[node].copy()

    def _result_array(self, node: Node) -> np.ndarray:
        return self._result(node).numpy() if node in self._values else self._slots[node].to_array()
