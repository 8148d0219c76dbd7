"""Decodes a prompt on a CPU, and times its steps: some as the engine runs them, and the others op by op."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import GraphModule, Node

from autodeploy.core.sampling import SamplingParams
from autodeploy.core.step import StepOutputs
from autodeploy.core.step_inputs import StepInputs
from autodeploy.inspect.traffic import Traffic, needed_values, traffic
from autodeploy.llm import LLM
from autodeploy.runtime.executor import Executor, Input
from autodeploy.runtime.model_runner import CpuModelRunner, DrafterSeconds, ModelRunner
from autodeploy.transforms.step.splice import inlined

_SALT = "profile"  # Keeps an answer out of the pool of suffix drafts, from which the next would be copied whole.


class TimedOp(NamedTuple):
    node: Node
    seconds: float
    traffic: Traffic | None


class Parts(NamedTuple):
    """What a profiled step measured. No part is a remainder: each has its own clock readings."""

    ops: list[TimedOp]
    schedule: float
    binding: float
    commit: float
    draft_passes: int


class TimedStep(NamedTuple):
    rows: int
    calls: int  # It falls when the executor leaves passes of the drafter out.
    tokens: int
    seconds: float
    parts: Parts | None  # `None` for an unprofiled step.


class _Stamping(ModelRunner):
    """Notes when a step enters the real runner, and when it leaves."""

    def __init__(self, real: ModelRunner) -> None:
        self._real = real
        self.entered = self.left = 0.0

    def run(self, padded: StepInputs) -> StepOutputs:
        self.entered = time.perf_counter()
        outputs = self._real.run(padded)
        self.left = time.perf_counter()
        return outputs

    def drafter_seconds(self) -> DrafterSeconds:
        return self._real.drafter_seconds()


class _ProfiledExecutor(Executor):
    """Keeps the values that `traffic` reads, and times how it binds its inputs and copies its results."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module, needed_values(module))
        self.binding_seconds = 0.0

    def bind_inputs(self, inputs: Iterable[Input]) -> None:
        start = time.perf_counter()
        super().bind_inputs(inputs)
        self.binding_seconds = time.perf_counter() - start

    def copy_results(self, *, as_arrays: bool = False) -> Any:
        start = time.perf_counter()
        results = super().copy_results(as_arrays=as_arrays)
        self.binding_seconds += time.perf_counter() - start
        return results


def _node_named(executor: Executor, name: str) -> Node:
    return next(node for node in executor.module.graph.nodes if node.name == name)


def _draft_logits(executor: Executor) -> list[Node]:
    """The op that gives the logits of each of the drafter's passes."""
    copies = [copy for copy in inlined(executor.module) if copy.graph != "target" and "logits" in copy.outputs]
    return [_node_named(executor, copy.outputs["logits"]) for copy in copies]


class StepClock:
    """Steps the engine on the calling thread, so the `LLM` must have no other request meanwhile.

    A profiled step runs the same graphs in executors of its own.
    """

    def __init__(self, llm: LLM) -> None:
        self._client = llm.engine_client
        engine = self._client.engine
        assert engine is not None and isinstance(engine.runner, CpuModelRunner)
        self._engine, self._runner = engine, engine.runner
        self._runner.num_threads = torch.get_num_threads()
        self._stamping = _Stamping(self._runner)
        self._usual = self._runner.executors
        self._profiled = [_ProfiledExecutor(executor.module) for executor in self._usual]
        self._draft_logits = _draft_logits(self._profiled[-1])
        self._tokens = _node_named(self._usual[0], "tokens")

    def decode(self, prompt: Sequence[int], max_tokens: int, *, speculate: bool, phase: int) -> Iterator[TimedStep]:
        """The steps after the prefill. Two in every four are profiled, and `phase` says which."""
        encoded = self._client.encoder.encode({"prompt_token_ids": prompt, "cache_salt": _SALT})
        params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, speculate=speculate)
        [sequence] = self._client.prepare(encoded, params, streaming=True).sequences
        self._engine.add([sequence])
        try:
            for number in itertools.count(phase):
                if sequence.finished:
                    return
                is_decoding = sequence.row.length > len(prompt)
                step = self._step(is_profiled=is_decoding and number % 4 < 2)
                if is_decoding:
                    yield step
        finally:
            self._engine.abort([sequence])

    def _step(self, *, is_profiled: bool) -> TimedStep:
        executors = self._profiled if is_profiled else self._usual
        earlier = [executor.node_seconds() for executor in executors]
        self._runner.executors = executors
        self._engine.runner = self._stamping if is_profiled else self._runner
        try:
            start = time.perf_counter()
            updates = self._engine.step()
            end = time.perf_counter()
        finally:
            self._runner.executors, self._engine.runner = self._usual, self._runner
        for update in updates:
            if update.error:
                raise update.error
        spent = [executor.node_seconds() - before for executor, before in zip(executors, earlier, strict=True)]
        parts = None
        if is_profiled:
            ops = [op for pair in zip(executors, spent, strict=True) for op in _timed_ops(*pair)]
            ran = {op.node for op in ops}
            passes = sum(node in ran and any(executors[-1].sizes(node)) for node in self._draft_logits)
            binding = sum(executor.binding_seconds for executor in self._profiled)
            parts = Parts(ops, self._stamping.entered - start, binding, end - self._stamping.left, passes)
        rows, calls = len(executors[0].value(self._tokens)), sum(int(np.count_nonzero(seconds)) for seconds in spent)
        return TimedStep(rows, calls, sum(len(update.token_ids) for update in updates), end - start, parts)


def _timed_ops(executor: Executor, spent: np.ndarray) -> list[TimedOp]:
    pairs = zip(executor.timed_nodes, spent.tolist(), strict=True)
    return [TimedOp(node, seconds, traffic(node, executor)) for node, seconds in pairs if seconds]
