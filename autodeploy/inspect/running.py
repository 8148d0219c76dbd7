"""Runs one of an engine's graphs on token ids, node by node, with KV caches and states of its own."""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from autodeploy.base.validation import check_choice, check_names
from autodeploy.core.kv_cache_spec import STATE_TABLE_SUFFIX
from autodeploy.core.rope_range import RopeRange
from autodeploy.core.sampling import SamplingParams
from autodeploy.core.step_inputs import INPUT_SPECS
from autodeploy.kernels import table
from autodeploy.kernels.cache_format import CacheEntry, CacheFormat
from autodeploy.llm import LLM
from autodeploy.runtime.batch import Batch
from autodeploy.runtime.step_inputs import InputBuilder
from autodeploy.transforms.ir.graph import stored_arguments
from autodeploy.transforms.step.splice import inlined

Watch = Callable[[Node, Any], None]

_STEPS = "step", "verify", "propose"
_FROM_ZEROS = [-1, 0]  # A row of state slots: none to read, and the first to write.


def _scratch(graphs: Mapping[str, GraphModule], num_slots: int, gpu: torch.device | None) -> dict[int, Tensor]:
    """Stand-ins for the engine's KV caches and states, under their ids, with room for one sequence of `num_slots`."""
    tensors: dict[int, Tensor] = {}
    for stored in (stored_arguments(node) for module in graphs.values() for node in module.graph.nodes):
        if "k_cache" in stored and id(stored["k_cache"]) not in tensors:
            real = stored["k_cache"], stored["v_cache"]
            caches = CacheFormat(real[0].dtype).allocate(num_slots, CacheEntry.of(*real), gpu=gpu)
            tensors |= zip(map(id, real), caches, strict=True)
        if "states" in stored and id(states := stored["states"]) not in tensors:
            tensors[id(states)] = states.new_zeros(1, *states.shape[1:])
            tensors[id(stored["drafts"])] = torch.empty_like(stored["drafts"])
    return tensors


class _Interpreter(Interpreter):
    def __init__(
        self, module: GraphModule, scratch: dict[int, Tensor], device: torch.device | None, watch: Watch | None
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._scratch = scratch
        self._device = device
        self._watch = watch

    def run_named(self, inputs: Mapping[str, Any]) -> Any:
        is_on_gpu = self._device and self._device.type == "cuda"
        with torch.no_grad(), torch.cuda.device(self._device) if is_on_gpu else contextlib.nullcontext():
            return self.run(*(inputs[name].to(self._device) for name in _input_names(self.module)))

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Tensor:
        tensor = self.fetch_attr(target)
        return self._scratch.get(id(tensor), tensor).to(self._device)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if self._device and target is not operator.getitem:
            return table.run(target, table.GPU, *args, **kwargs)
        return target(*args, **kwargs)

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        if self._watch and node.op not in ("get_attr", "output"):
            self._watch(node, result)
        return result


def _input_names(module: Any) -> list[str]:
    return [node.name for node in module.graph.find_nodes(op="placeholder")]


def _replaced(inputs: dict[str, Tensor], given: Mapping[str, Any], graph: str) -> dict[str, Tensor]:
    check_names(given, inputs, f"the graph {graph!r}")
    for name, tensor in given.items():
        usual = inputs[name]
        if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.shape) != (usual.dtype, usual.shape):
            found = f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ValueError(f"{name} must be a tensor of {usual.dtype} {list(usual.shape)}; got {found}")
    return inputs | dict(given)


def _step_results(graph: str, results: Any) -> dict[str, Tensor]:
    named = {}
    if graph != "propose":
        (_, tokens), _, _, results = results
        named["tokens"] = tokens[0, :1]
    if isinstance(results, Tensor):
        return named | {"features": results}
    if results is not None:
        tokens, parents, scores, _ = results
        is_node = tokens[0] >= 0
        tree = {"draft_tokens": tokens, "draft_parents": parents, "draft_scores": scores}
        named |= {name: rows[0, is_node] for name, rows in tree.items()}
    return named


class _Prefill:
    """The step that runs one prompt whole, chooses the next token greedily, and drafts as deep as the drafter can."""

    def __init__(self, llm: LLM, token_ids: Sequence[int]) -> None:
        client = llm.engine_client
        assert client.engine is not None
        self._graphs = llm.graphs
        self._steps = [name for name in _STEPS if name in self._graphs]
        prompt = client.encoder.encode({"prompt_token_ids": token_ids})
        params = SamplingParams(max_tokens=None, temperature=0, ignore_eos=True)
        [sequence] = client.prepare(prompt, params, streaming=False).sequences
        length = len(prompt.token_ids)
        sequence.start(RopeRange(length))
        batch = Batch.open([sequence])
        num_slots = length
        self._most_drafted = 0
        if drafter := client.engine.spec_decode and client.engine.spec_decode.drafter:
            limit = min(sequence.request.max_length - 1, drafter.max_seq_len)
            batch.draft_limit, batch.draft_depth = limit, drafter.shape.depth
            num_slots += 1 + drafter.most_draft_slots
            self._most_drafted = limit - 2
        self._length = length

        page_size = llm.config.kv_cache_config.tokens_per_block
        pages = list(range(-(-num_slots // page_size)))
        tables = [name for name in _input_names(self._graphs[self._steps[0]]) if name not in INPUT_SPECS]
        page_tables = {name: np.array([_FROM_ZEROS if name.endswith(STATE_TABLE_SUFFIX) else pages]) for name in tables}
        self._inputs = InputBuilder(client.encoder.vocab_size).build(batch, page_tables).to(None).named()
        self._gpu = None if llm.config.device == "cpu" else next(self._graphs["target"].buffers()).device
        self._scratch = _scratch(self._graphs, len(pages) * page_size, self._gpu)

    def run(self, graph: str, inputs: Mapping[str, Any], watch: Watch | None = None) -> Any:
        return _Interpreter(self._graphs[graph], self._scratch, self._gpu, watch).run_named(inputs)

    def inputs_of(self, graph: str) -> dict[str, Tensor]:
        """What the step gives to that graph the first time that it runs it, except that every row has logits."""
        inputs = self._inputs
        if graph == "propose":
            (paths, new_tokens), _, _, features = self.run("verify", inputs)
            inputs = inputs | {"paths": paths, "new_tokens": new_tokens, "features": features}
        elif graph not in (*_STEPS, "target"):
            inputs = self._drafter_inputs(graph)
        inputs = {name: inputs[name] for name in _input_names(self._graphs[graph])}
        if graph not in _STEPS and "logit_rows" in inputs:
            inputs["logit_rows"] = torch.arange(int(inputs["spans"][0, 1]))
        return inputs

    def _drafter_inputs(self, graph: str) -> dict[str, Tensor]:
        if self._length > self._most_drafted:
            raise ValueError(f"the drafter drafts after at most {self._most_drafted} tokens; got {self._length}")
        step = self._steps[-1]
        first = next((copy for copy in inlined(self._graphs[step]) if copy.graph == graph), None)
        if first is None:
            raise ValueError(f"this engine's step never runs {graph!r}, so there are no inputs to give it")
        seen: dict[str, Any] = dict.fromkeys(first.inputs.values())

        def keep(node: Node, value: Any) -> None:
            if node.name in seen:
                # Later passes write to some, such as the tree's parents. A GPU may have rounded others.
                seen[node.name] = value.to(torch.float32 if value.is_floating_point() else value.dtype, copy=True)

        self.run(step, self.inputs_of(step), keep)
        unused = torch.empty(0, dtype=torch.int64)
        return {name: unused if seen[node] is None else seen[node] for name, node in first.inputs.items()}


def run_graph(
    llm: LLM, graph: str, token_ids: Sequence[int], /, *, watch: Watch | None = None, **inputs: Tensor
) -> dict[str, Tensor]:
    """Runs `llm.graphs[graph]` as a prompt of these tokens would, and returns its outputs by name.

    A drafter's graph gets what the target and the step would give it. `inputs` replace any of the graph's inputs, and
    `watch` is called with each node and its value. The engine's caches are neither read nor written.
    """
    check_choice("graph", graph, llm.graphs)
    if llm.config.world_size > 1:
        raise ValueError("run_graph needs world_size=1, since each rank holds only a share of the target")
    if isinstance(token_ids, str):
        raise ValueError("token_ids must be ids, not text: use llm.tokenizer.encode")
    prefill = _Prefill(llm, token_ids)
    results = prefill.run(graph, _replaced(prefill.inputs_of(graph), inputs, graph), watch)
    return _step_results(graph, results) if graph in _STEPS else dict(results)
