"""What factories offer to passes and to the runtime."""

from collections.abc import Callable
from typing import Protocol

import torch

from autodeploy.core.step import Accepted, PassInputs, Proposal, StepInputs


class WeightSource(Protocol):
    """A model's tensors under the model's own names, read one at a time in their stored type."""

    def dtype(self, name: str) -> torch.dtype: ...

    def read(self, name: str) -> torch.Tensor: ...


class Drafter(Protocol):
    """Proposes trees. Nothing that it does can change a request's output."""

    @property
    def max_seq_len(self) -> int:
        """Requests longer than this are not drafted for."""

    @property
    def spare_nodes(self) -> int:
        """The cache entries that its widest tree needs beyond those of a chain as deep."""

    def depth(self, batch_size: int) -> int:
        """How deep to draft, at least 1, in a step of that many requests."""

    def propose(self, step: StepInputs, accepted: Accepted, model: Callable[[PassInputs], torch.Tensor]) -> Proposal:
        """Traced once into the step graph. Each call of `model` splices in one pass of the drafter's own graph."""
