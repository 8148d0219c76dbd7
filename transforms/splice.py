"""Joins the target, acceptance, the cache commit and the drafter's passes into one step graph."""

import operator
from typing import Any

from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.node import map_aggregate
from torch.fx.proxy import GraphAppendingTracer

from autodeploy.core.interfaces import Drafter
from autodeploy.core.step import Accepted, PassInputs, StepInputs
from autodeploy.kernels import ops
from autodeploy.transforms.graph import arguments, calls

STEP_ARGUMENTS = (*PassInputs._fields, *StepInputs._fields[1:])


class _Builder:
    """Records calls on proxies into one graph, into which other graphs can be copied."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.attributes: dict[str, Any] = {}
        self._tracer = GraphAppendingTracer(self.graph)
        self._loaded: dict[str, Node] = {}

    def proxy(self, node: Node) -> Any:
        return Proxy(node, self._tracer)

    def attribute(self, prefix: str, module: GraphModule, node: Node) -> Node:
        name = self._adopt(prefix, module, node)
        if name not in self._loaded:
            self._loaded[name] = self.graph.get_attr(name)
        return self._loaded[name]

    def inline(self, prefix: str, module: GraphModule, inputs: Any) -> Any:
        copies: dict[Node, Node] = {}
        for node in module.graph.nodes:
            if node.op == "placeholder":
                copies[node] = getattr(inputs, node.name).node
            elif node.op == "get_attr":
                copies[node] = self.attribute(prefix, module, node)
            elif node.op != "output":
                copies[node] = self.graph.node_copy(node, copies.__getitem__)
                if node.op == "call_module":
                    copies[node].target = self._adopt(prefix, module, node)
        return self.proxy(copies[module.graph.output_node().all_input_nodes[0]])

    def _adopt(self, prefix: str, module: GraphModule, node: Node) -> str:
        name = f"{prefix}.{node.target}"
        self.attributes[name] = operator.attrgetter(str(node.target))(module)
        return name


def splice(target: GraphModule, drafter: Drafter | None = None, draft: GraphModule | None = None) -> GraphModule:
    """The graph from flattened `StepInputs` to the fields of `StepOutputs`. It shares weights and caches."""
    builder = _Builder()
    *fields, logprob_counts, draft_plans = (builder.proxy(builder.graph.placeholder(name)) for name in STEP_ARGUMENTS)
    inputs = PassInputs(*fields)

    logits = builder.inline("target", target, inputs)
    paths, new_tokens = ops.accept_tree(inputs.tokens, ops.argmax(logits), inputs.spans, inputs.parents)
    accepted = Accepted(paths, new_tokens)
    top_ids, top_logprobs = ops.top_logprobs(logits, logprob_counts)

    proposal = None
    if drafter is not None and draft is not None:
        for layer in calls(target, ops.paged_attention):
            _, _, _, k_cache, v_cache, _, _, _, page_size, *_ = arguments(layer)
            caches = [builder.proxy(builder.attribute("target", target, cache)) for cache in (k_cache, v_cache)]
            ops.commit_path(*caches, paths, inputs.spans, inputs.pages, page_size)
        step = StepInputs(inputs, logprob_counts, draft_plans)
        proposal = drafter.propose(step, accepted, lambda given: builder.inline("draft", draft, given))

    outputs: Any = (tuple(accepted), top_ids, top_logprobs, proposal and tuple(proposal))
    builder.graph.output(map_aggregate(outputs, lambda item: item.node if isinstance(item, Proxy) else item))
    return GraphModule(builder.attributes, builder.graph)
