"""Runs a compiled model through real steps on known tokens: chunked prefill, a tree, its commit, and what follows."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import GraphModule

from autodeploy.base import progress
from autodeploy.core.kv_cache_spec import StateSpec
from autodeploy.core.rope_range import RopeRange
from autodeploy.core.sampling import SamplingParams
from autodeploy.core.step import Tree
from autodeploy.core.step_inputs import StepInputs
from autodeploy.kernels import ops
from autodeploy.runtime.batch import Batch
from autodeploy.runtime.cache.manager import KVCacheManager
from autodeploy.runtime.cache.pool import PagePool
from autodeploy.runtime.constraint import mask_words
from autodeploy.runtime.executor import Executor
from autodeploy.runtime.gpu.buckets import Buckets, variant_of
from autodeploy.runtime.gpu.program import Program
from autodeploy.runtime.gpu.runner import queue_step
from autodeploy.runtime.model_runner import run_graphs
from autodeploy.runtime.request import Request, Sequence
from autodeploy.runtime.spec_decode.drafts import fix_tree
from autodeploy.runtime.step_inputs import InputBuilder
from autodeploy.transforms.cache.caches import cache_specs
from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.graph import calls, outputs, shape
from autodeploy.transforms.pipeline import CACHE, Pass, run_passes
from autodeploy.transforms.step.splice import splice

_NUM_SEQUENCES, _LENGTH = 3, 12
_PAGE_SIZE, _PAGES_PER_SEQUENCE = 4, 5
_MAX_ROWS = 32


class ProbedRow(NamedTuple):
    """The logits at one position of one of the sequences."""

    stage: str
    sequence: int
    position: int
    logits: torch.Tensor


def probe_sequences(vocab_size: int, max_positions: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocab_size, (_NUM_SEQUENCES, min(_LENGTH, max_positions)), generator=generator).tolist()


def _step_with_logits(module: GraphModule) -> GraphModule:
    """The step graph, which returns its logits where it would hidden states."""
    step = splice({"target": module}, None, trees=True)
    output = step.graph.output_node()
    results: Any = output.args[0]
    output.args = ((*results[:-1], calls(step, ops.top_logprobs)[0].args[0]),)
    return step


def _runner(step: GraphModule, context: Context, gpu_passes: list[Pass]) -> Callable[[StepInputs], Any]:
    """Runs a step, and returns the logits of its tree nodes, then of its prompt rows."""
    if (gpu := context.gpu) is None:
        executor = Executor(step)
        return lambda inputs: run_graphs([executor], inputs).hidden_states
    from autodeploy.kernels.triton import features  # These need Triton.
    from autodeploy.runtime.gpu.compile_ahead import META, compile_ahead

    run_passes(gpu_passes, step, context, "check")
    program = Program(step, gpu)

    def rehearse(padded: StepInputs) -> None:
        queue_step([Program(step, META)], padded.to(META), variant_of(padded))

    def run(inputs: StepInputs) -> torch.Tensor:
        padded = Buckets(_MAX_ROWS, _PAGES_PER_SEQUENCE).pad(inputs)
        with features.plainly(gpu):  # A race is no fault of the model. It is sought later.
            compile_ahead(gpu, "for the check against transformers", functools.partial(rehearse, padded))
            logits: Any = queue_step([program], padded.to(gpu), variant_of(padded)).hidden_states
        return torch.cat([logits[: len(inputs.nodes)], logits[len(padded.nodes) :][: len(inputs.prompt_tokens)]]).cpu()

    return run


def _tree(path: list[int], vocab_size: int, *, has_decoys: bool) -> tuple[Tree, list[int]]:
    """A tree with this path from its root, and the path's nodes. Decoys come first, so a commit must move entries."""
    tokens, parents, nodes = [path[0]], [-1], [0]
    for token in path[1:]:
        children = [(token + 1) % vocab_size, token] if has_decoys else [token]
        tokens += children
        parents += [nodes[-1]] * len(children)
        nodes.append(len(tokens) - 1)
    return Tree(tokens, parents), nodes


class _Probe:
    def __init__(
        self,
        module: GraphModule,
        context: Context,
        sequences: list[list[int]],
        gpu_passes: list[Pass],
        slot: int | None,
    ) -> None:
        self.rows: list[ProbedRow] = []
        self._adapter_slots = None if slot is None else np.full(len(sequences), slot)
        self._tokens = sequences
        self._vocab_size = shape(outputs(module)["logits"])[-1]
        paged = GraphModule(module, copy.deepcopy(module.graph))
        num_pages = len(sequences) * _PAGES_PER_SEQUENCE
        context = dataclasses.replace(context, graph="target", page_size=_PAGE_SIZE, max_draft_rows=_MAX_ROWS)
        specs = cache_specs(paged, context)
        pools = {spec: PagePool(len(sequences) if isinstance(spec, StateSpec) else num_pages) for spec in specs}
        page_counts = {spec.name: pool.num_pages for spec, pool in pools.items()}
        run_passes(CACHE, paged, dataclasses.replace(context, page_counts=page_counts), "check")
        self._run = _runner(_step_with_logits(paged), context, gpu_passes)
        self._kv_cache = KVCacheManager(pools, _PAGE_SIZE, enable_prefix_caching=False)
        self._sequences = []
        for index, tokens in enumerate(sequences):
            # The first needs no logits for its prompt, so the step selects rows.
            params = SamplingParams(prompt_logprobs=0 if index else None)
            request = Request(tokens[: len(tokens) // 2], params, len(tokens) + 1, {}, 0, lambda _: None)
            sequence = Sequence(request)
            sequence.start(RopeRange(len(tokens)))  # Transformers reads it whole.
            sequence.row.has_grammar = True
            self._sequences.append(sequence)
            self._kv_cache.add(sequence)

    def step(self, stage: str, end: int, *, has_decoys: bool = False) -> None:
        """Takes every sequence's KV cache to `end` tokens. Those beyond its prompt are drafts, and are accepted."""
        trees, paths, masks = [], [], []
        for sequence, tokens in zip(self._sequences, self._tokens, strict=True):
            root = sequence.row.length - 1
            tree, path = Tree([], []), list[int]()
            if end > root:
                tree, path = _tree(tokens[root:end], self._vocab_size, has_decoys=has_decoys)
            following = dict(zip(path, [*tokens, 0][root + 1 :], strict=False))
            masks += [self._only(following.get(node, 0)) for node in range(len(tree.tokens))]
            trees.append(fix_tree(sequence, tree))
            paths.append(path)
            self._kv_cache.allocate(sequence, min(end, root) + len(tree.tokens))

        batch = Batch.open(self._sequences)
        batch.adapter_slots = self._adapter_slots
        for index, nodes in enumerate(trees):
            batch.set_rows(index, min(end, batch.length[index] - 1) - batch.start[index], len(nodes))
        inputs = InputBuilder(self._vocab_size).build(batch, self._kv_cache.page_tables(batch))
        if masks:
            inputs.masks[:] = masks
        logits = iter(self._run(inputs))
        for index, (nodes, path) in enumerate(zip(trees, paths, strict=True)):
            rows = [next(logits) for _ in nodes]
            root = int(batch.length[index]) - 1
            self.rows += [ProbedRow(stage, index, root + depth, rows[node]) for depth, node in enumerate(path)]
        for index, sequence in enumerate(self._sequences):
            self.rows += [ProbedRow("in prefill", index, at, next(logits)) for at in batch.scored_prompt(index)]
            sequence.prompt_logprobs += [{} for _ in batch.scored_prompt(index)]
            sequence.extend(self._tokens[index][sequence.row.length : end + 1])
            self._kv_cache.advance(sequence, end)

    def _only(self, token: int) -> np.ndarray:
        """A grammar's mask that makes the target choose this token."""
        mask = np.zeros(mask_words(self._vocab_size), np.uint32)
        mask[token // 32] = 1 << token % 32
        return mask.view(np.int32)


def run_probe(
    module: GraphModule, context: Context, sequences: list[list[int]], gpu_passes: list[Pass], slot: int | None = None
) -> list[ProbedRow]:
    """`module` has its weights, but no KV cache yet. The sequences have one length, and run packed together, with the
    adapter in `slot`."""
    length = len(sequences[0])
    with progress.stage("Checking the compiled model", total=3) as stage:
        probe = _Probe(module, context, sequences, gpu_passes, slot)
        if first_chunk := (length // 2 - 1) // 2:
            probe.step("in prefill", first_chunk)
        stage.advance()
        probe.step("in a draft tree", length // 2 + length // 6, has_decoys=True)
        stage.advance()
        probe.step("after a tree's commit", length)
    return probe.rows
