"""What factories offer to passes and to the runtime."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch.fx import GraphModule

from autodeploy.core.step import Accepted, Proposal, StepInputs
from autodeploy.core.tree import TreeShape

FINAL_NORM = -1
"""As a boundary: the state after the final norm. Boundary k is the state that enters layer k, or leaves the last."""
LOGITS = -2
"""As a boundary: the logits, which are then computed for every row."""

RunPart = Callable[..., dict[str, torch.Tensor]]
"""Takes the name of one of a drafter's graphs and its inputs by name, splices in one pass, and returns its outputs."""


class WeightSource(Protocol):
    """A model's tensors under the model's own names, read one at a time in their stored type."""

    def dtype(self, name: str) -> torch.dtype: ...

    def read(self, name: str) -> torch.Tensor: ...


class RankGroup(Protocol):
    """The processes that share a target. All of them make the same calls, in the same order."""

    rank: int
    size: int

    def gather_columns(self, own: torch.Tensor) -> Sequence[torch.Tensor]:
        """Every rank's part of a result. They have one shape."""

    def end_pass(self) -> None:
        """Says that a pass has no more gathers."""

    def exchange(self, own: Any) -> list[Any]:
        """Every rank's value. It waits for ranks that are still compiling or loading."""


class Exportable(Protocol):
    """Something that compiles to one graph."""

    @property
    def name(self) -> str: ...

    @property
    def weights(self) -> WeightSource: ...

    def structure_key(self) -> list[Any] | None:
        """Everything that the exported graph depends on, apart from library versions. `None` forbids caching."""

    def export(self) -> GraphModule:
        """The graph for one row, with a dict of outputs."""


class Drafter(Protocol):
    """Proposes trees. Nothing that it does can change a request's output."""

    @property
    def parts(self) -> Mapping[str, Exportable]:
        """Its graphs, by name."""

    @property
    def aux_hidden_layers(self) -> tuple[int, ...]:
        """The target's states that it reads, in the order in which they are joined."""

    @property
    def reads_tokens_alone(self) -> bool:
        """If it needs no states, it can read a new root, and can sit steps out and catch up on their tokens later."""

    @property
    def borrowed(self) -> Mapping[str, str]:
        """The target's name for each of its weights that is the target's."""

    @property
    def weight_dtype(self) -> torch.dtype | None:
        """What its own matrices are stored as. `None` keeps the checkpoint's type."""

    @property
    def weight_bytes(self) -> int: ...

    @property
    def max_seq_len(self) -> int:
        """Requests longer than this are not drafted for."""

    @property
    def shape(self) -> TreeShape:
        """Its largest tree. A step says, for each request, how much of that to grow."""

    @property
    def spare_nodes(self) -> int:
        """The cache entries that drafting may need beyond a request's full length."""

    @property
    def reach(self) -> int:
        """The cache entries that drafting one tree, or without a given length one chain, needs beyond the target's."""

    @property
    def lookahead(self) -> int:
        """How many later tokens a cache entry of its own depends on."""

    def propose(self, step: StepInputs, accepted: Accepted, features: Any, run: RunPart) -> Proposal:
        """Traced once into the step graph. `features` holds the captured states of every row, if it asked for any."""
