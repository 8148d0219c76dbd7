"""An attention's options. Ops have an argument for each, and all other code passes them on as one record."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from autodeploy.kernels.private_torch import OpOverload, op_name, schema_of


class Lookback(NamedTuple):
    """The options that decide which earlier tokens a layer sees, and so which its KV cache keeps."""

    window: int = 0
    chunk: int = 0

    @property
    def limit(self) -> int:
        """The most positions that one token sees, or 0 if it sees them all."""
        return min(filter(None, self), default=0)

    def first_visible(self, position: int) -> int:
        """The earliest position that the token at `position`, or any later one, attends to."""
        window_start = position + 1 - self.window if self.window else 0
        chunk_start = position - position % self.chunk if self.chunk else 0
        return max(window_start, chunk_start)


class AttentionSpec(NamedTuple):
    scale: float
    window: int = 0  # If set, a token sees only this many of the latest positions, its own included.
    causal: bool = True  # If not, the rows of a plain sequence also see the later ones.
    chunk: int = 0  # If set, a token sees only the positions since the last multiple of this.
    softcap: float = 0.0  # If set, it bounds the scores, by tanh.
    sinks: Any = None  # One more score for each head, which has no value: a tensor, or its node in a graph.

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "AttentionSpec":
        """That of a call, from its arguments by name. Within an op's function, those are its `locals()`."""
        return cls(**{name: arguments[name] for name in cls._fields if name in arguments})

    @property
    def lookback(self) -> Lookback:
        return Lookback(self.window, self.chunk)

    def arguments_for(self, op: OpOverload, **operands: Any) -> list[Any]:
        """All the arguments of an attention op, in its order. It must have one for each option that is set."""
        given = self._asdict() | operands
        ordered = [given.pop(spec.name, spec.default_value) for spec in schema_of(op).arguments]
        if lost := [name for name, value in given.items() if value != self._field_defaults.get(name)]:
            raise ValueError(f"{op_name(op)} does not take {', '.join(lost)}")
        return ordered
