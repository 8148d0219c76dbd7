"""Joins the target, acceptance, the cache commit and the drafter's passes into one step graph, or into two halves."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer

from autodeploy.core.interfaces import Drafter
from autodeploy.core.step import Accepted
from autodeploy.core.step_inputs import INPUT_SPECS, StepInputs
from autodeploy.kernels import ops
from autodeploy.kernels.ops.verify import accept_in_plain_ops
from autodeploy.kernels.private_torch import schema_of
from autodeploy.transforms.cache.caches import page_table_names
from autodeploy.transforms.cache.states import commit_call, stateful_layers
from autodeploy.transforms.ir.graph import attribute, calls, named_arguments, outputs
from autodeploy.transforms.step.mark_drafting import mark_drafting


class Inlined(NamedTuple):
    """One copy of a graph in a step: the names of the step's nodes that stand for its inputs and its outputs."""

    graph: str
    inputs: dict[str, str]
    outputs: dict[str, str]


def inlined(step: GraphModule) -> list[Inlined]:
    """The passes of the target and the drafter in a spliced graph, in order."""
    return step.meta["inlined"]


def is_spliced(module: GraphModule) -> bool:
    return "inlined" in module.meta


class _Builder(GraphAppendingTracer):
    """Records calls on proxies into one graph, into which the named `graphs` can be copied."""

    def __init__(self, graphs: Mapping[str, GraphModule]) -> None:
        super().__init__(Graph())
        self.graphs = graphs
        self.page_tables: dict[str, Any] = {}
        self._attributes: dict[str, Any] = {}
        self._loaded: dict[int, Node] = {}
        self._inlined: list[Inlined] = []

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, torch.Tensor):
            return self._load(f"constant_{len(self._attributes)}", a)
        return super().create_arg(a)

    def create_proxy(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> Any:
        """An op with several outputs gives a tuple, as it does outside a trace."""
        proxy: Any = super().create_proxy(kind, target, *args, **kwargs)
        count = len(schema.returns) if (schema := schema_of(target)) else 1
        return tuple(proxy[index] for index in range(count)) if count > 1 else proxy

    def inputs(self, names: Sequence[str]) -> list[Any]:
        return [Proxy(self.graph.placeholder(name), self) for name in names]

    def add_page_tables(self) -> None:
        names = [name for module in self.graphs.values() for name in page_table_names(module)]
        self.page_tables = dict(zip(names, self.inputs(names), strict=True))

    def step_inputs(self) -> StepInputs:
        declared = dict(zip(INPUT_SPECS, self.inputs(list(INPUT_SPECS)), strict=True))
        self.add_page_tables()
        return StepInputs(**declared, page_tables=self.page_tables)

    def attribute(self, graph: str, node: Node) -> Any:
        return Proxy(self._load(f"{graph}.{node.target}", attribute(node)), self)

    def constant(self, tensor: torch.Tensor) -> Any:
        return Proxy(self.create_arg(tensor), self)

    def inline(self, graph: str, /, **inputs: Any) -> dict[str, Any]:
        module = self.graphs[graph]
        inputs |= self.page_tables
        copies = {}
        for node in module.graph.nodes:
            if node.op == "placeholder":
                copies[node] = inputs[node.name].node
            elif node.op == "get_attr":
                copies[node] = self.attribute(graph, node).node
            elif node.op != "output":
                copies[node] = self.graph.node_copy(node, copies.__getitem__)
                copies[node].meta["graph"] = graph
                if node.op == "call_module":
                    copies[node].target = f"{graph}.{node.target}"
                    self._attributes[copies[node].target] = attribute(node)
        given = {node.name: copies[node].name for node in module.graph.find_nodes(op="placeholder")}
        results = {name: copies[node] for name, node in outputs(module).items()}
        self._inlined.append(Inlined(graph, given, {name: node.name for name, node in results.items()}))
        return {name: Proxy(node, self) for name, node in results.items()}

    def finish(self, results: Any) -> GraphModule:
        self.graph.output(self.create_arg(results))
        for node in self.graph.find_nodes(op="call_function", target=operator.getitem):
            if not node.users:
                self.graph.erase_node(node)
        module = GraphModule(self._attributes, self.graph)
        module.meta["inlined"] = self._inlined
        mark_drafting(module)
        return module

    def _load(self, name: str, tensor: torch.Tensor) -> Node:
        if id(tensor) not in self._loaded:
            self._attributes[name] = tensor
            self._loaded[id(tensor)] = self.graph.get_attr(name)
        return self._loaded[id(tensor)]


def _sample(step: StepInputs, logits: Any, logprobs_mode: str) -> tuple[Any, Any]:
    """The token to follow each tree node, and its regret. It leaves in `logits` what the logprobs are taken from."""
    tables = step.nodes, step.settings, step.factors
    restrictions = step.token_lists, step.biases, step.masks
    processed = ops.process_logits(logits, step.nodes, step.node_paths, *tables[1:], *restrictions, None, None)
    if logprobs_mode.startswith("processed"):
        ops.keep_processed(logits, processed, *tables, step.logprob_counts, logprobs_mode.endswith("logprobs"))
    ops.add_noise(processed, *tables, None, False)
    chosen = ops.argmax(processed)
    ops.relax_sampled(chosen, processed, *tables, step.draft_probs)
    return chosen, ops.relax_asd(chosen, processed, step.nodes, step.asd_limits)


def _commit(builder: _Builder, paths: Any, spans: Any) -> None:
    _commit_pages(builder, paths, spans)
    _commit_states(builder, paths, spans)


def _commit_states(builder: _Builder, paths: Any, spans: Any) -> None:
    def in_step(node: Node) -> Any:
        return builder.page_tables[node.name] if node.op == "placeholder" else builder.attribute("target", node)

    for layer in stateful_layers(builder.graphs["target"]):
        op, args = commit_call(layer, paths, spans)
        op(*map_arg(args, in_step))


def _commit_pages(builder: _Builder, paths: Any, spans: Any) -> None:
    committed = set()
    for layer in calls(builder.graphs["target"], ops.paged_attention):
        given = named_arguments(layer)
        pages, page_size = builder.page_tables[given["pages"].name], given["page_size"]
        if (joined := layer.meta.get("joined_caches")) is None:
            caches = [builder.attribute("target", given[name]) for name in ("k_cache", "v_cache")]
            ops.commit_path(*caches, paths, spans, pages, page_size)
        elif id(joined) not in committed:
            committed.add(id(joined))
            ops.commit_path(*(builder.constant(cache) for cache in joined), paths, spans, pages, page_size)


def _verify(builder: _Builder, step: StepInputs, logprobs_mode: str, *, commit: bool) -> tuple[Accepted, Any, Any, Any]:
    """The accepted paths, the logprobs, the regrets and the captured hidden states."""
    results = builder.inline("target", **step.named())
    if "features" in results:
        results["features"].node.meta["is_features"] = True
    chosen, regrets = _sample(step, results["logits"], logprobs_mode)
    accepted = Accepted(*accept_in_plain_ops(step.tokens, chosen, step.spans, step.parents))
    ranked, as_logits = (results["logits"], step.logprob_counts), logprobs_mode.endswith("logits")
    top = ops.top_logprobs(*ranked, as_logits)
    logprobs = *top, *ops.token_logprobs(*ranked, chosen, step.prompt_tokens, as_logits)
    if commit:
        _commit(builder, accepted.paths, step.spans)
    return accepted, logprobs, regrets, results.get("features")


def splice(
    graphs: Mapping[str, GraphModule], drafter: Drafter | None, *, trees: bool, logprobs_mode: str = "raw_logprobs"
) -> GraphModule:
    """The graph from the tensors of `StepInputs` to the fields of `StepOutputs`. It shares weights and KV caches.

    Without a drafter, captured hidden states take the proposal's place. Without `trees`, nothing is committed.
    """
    builder = _Builder(graphs)
    step = builder.step_inputs()
    accepted, *scores, hidden_states = _verify(builder, step, logprobs_mode, commit=trees)
    last = tuple(drafter.propose(step, accepted, hidden_states, builder.inline)) if drafter else hidden_states
    return builder.finish((tuple(accepted), *scores, last))


def splice_apart(
    graphs: Mapping[str, GraphModule], drafter: Drafter, *, logprobs_mode: str = "raw_logprobs"
) -> tuple[GraphModule, GraphModule]:
    """The step in two halves. The second takes the step's inputs, then what the first accepted and captured."""
    first = _Builder(graphs)
    accepted, *scores, hidden_states = _verify(first, first.step_inputs(), logprobs_mode, commit=True)
    verify = first.finish((tuple(accepted), *scores, hidden_states))

    second = _Builder(graphs)
    step = second.step_inputs()
    paths, new_tokens, hidden_states = second.inputs(["paths", "new_tokens", "features"])
    proposal = drafter.propose(step, Accepted(paths, new_tokens), hidden_states, second.inline)
    return verify, second.finish(tuple(proposal))


def splice_commit(target: GraphModule) -> GraphModule:
    """The commit alone, for a rank that is told which paths were accepted."""
    builder = _Builder({"target": target})
    paths, spans = builder.inputs(["paths", "spans"])
    builder.add_page_tables()
    _commit(builder, paths, spans)
    return builder.finish(())
