"""A stand-in for the step's `Program`, which launches no kernel and occupies the stream for as long as it is told."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule

from autodeploy.core.step import Phase
from autodeploy.kernels import ops
from autodeploy.transforms.ir.graph import calls
from benchmarks.paced import outputs
from benchmarks.paced.device import Stream
from benchmarks.paced.setup import Pace

_FORWARD_SHARE = 0.95  # Of a step's time, what comes before the grammars' masks are needed.


def _tensors(*arrays: np.ndarray) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, arrays))


def _no_logprobs(rows: int) -> tuple[Tensor, ...]:
    top = np.zeros((rows, 0), np.int64), np.zeros((rows, 0), np.float32)
    return _tensors(*top, np.zeros(rows, np.float32), np.zeros(rows, np.int64))


class PacedProgram:
    """It reads from the graph only the names of its inputs, and the sizes of its drafter's trees."""

    kernel_calls = 0

    def __init__(self, module: GraphModule, stream: Stream, pace: Pace, vocab_size: int) -> None:
        self.input_names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        self._stream = stream
        self._pace = pace
        self._vocab_size = vocab_size
        self._drafter = None
        if levels := calls(module, ops.grow_trees):
            width: Any = calls(module, ops.rank_drafts)[0].args[-1]
            num_drafts: Any = calls(module, ops.select_trees)[0].args[-1]
            self._drafter = outputs.Drafter(len(levels), width, pace.acceptance, vocab_size)
            self._tree_size = 1 + num_drafts

    def products(self) -> list[Any]:
        return []

    def until_masks(self, *tensors: Tensor, sizes: object = None) -> bool:
        self._occupy(_FORWARD_SHARE * self._pace.step_seconds)
        return True

    def __call__(
        self,
        *tensors: Tensor,
        sizes: object,
        passes: int,
        on_phase: Callable[[Phase], None] | None = None,
        halfway: bool | None = None,
    ) -> tuple[Any, ...]:
        if not halfway:
            self.until_masks()
        inputs = {name: tensor.numpy() for name, tensor in zip(self.input_names, tensors, strict=True)}
        paths, new_tokens = np.empty((2, *inputs["parents"].shape), np.int64)
        self._stream.launch(functools.partial(outputs.accept, inputs, self._vocab_size, paths, new_tokens))
        self._occupy((1 - _FORWARD_SHARE) * self._pace.step_seconds)
        proposal = self._propose(self._drafter, inputs, new_tokens, passes, on_phase) if self._drafter else None
        regrets = torch.from_numpy(np.zeros(len(inputs["nodes"]), np.float32))
        return _tensors(paths, new_tokens), _no_logprobs(len(inputs["logit_rows"])), regrets, proposal

    def _propose(
        self,
        drafter: outputs.Drafter,
        inputs: outputs.Inputs,
        new_tokens: np.ndarray,
        passes: int,
        on_phase: Callable[[Phase], None] | None,
    ) -> tuple[Tensor, ...]:
        """As on a GPU, a pass takes its time whether or not any tree has grown that far."""
        shape = len(new_tokens), self._tree_size
        trees = np.full(shape, -1), np.full(shape, -1), np.zeros(shape, np.float32)
        if passes:
            self._stream.launch(functools.partial(drafter.propose, inputs, new_tokens, *trees))
            for phase, count in (Phase.FIRST_PASS, 1), (Phase.LATER_PASSES, max(passes - 1, 0)):
                if on_phase:
                    on_phase(phase)
                self._occupy(count * self._pace.pass_seconds)
        return _tensors(*trees, np.zeros((0, 1), np.float32))

    def _occupy(self, seconds: float) -> None:
        self._stream.launch(functools.partial(self._stream.occupy, seconds))
