"""One record for each kind of drafter. Code that several kinds share reads it, and never asks for a method's name."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from autodeploy.core.interfaces import Drafter
from autodeploy.core.speculative import SpeculativeConfig
from autodeploy.factories.drafters.heads.config import HeadConfig
from autodeploy.factories.drafters.heads.fields import Fields, Shapes

if TYPE_CHECKING:
    from autodeploy.factories.drafters.heads.detect import Clues
    from autodeploy.factories.drafters.loading import Setting


@dataclass(frozen=True, kw_only=True)
class DrafterKind:
    config: type[SpeculativeConfig]  # Its `method` names the kind.
    name: str  # As messages say it, such as "an EAGLE-3 head".
    load: Callable[["Setting"], Drafter]
    is_parallel: bool = False  # Whether one pass of its layers serves every level.
    recognises: Callable[["Clues"], bool] = lambda clues: False
    precedence: int = 0  # Of the kinds that recognise a checkpoint, the highest has it.
    supports: tuple[str, ...] = ()  # The names among `_UNSUPPORTED` in heads/detect.py that it runs after all.
    trusts_config: bool = False  # Whether a config with its method is believed, whatever the checkpoint looks like.

    @property
    def method(self) -> str:
        return str(self.config.method)


@dataclass(frozen=True, kw_only=True)
class HeadKind(DrafterKind):
    """A head whose checkpoint is its own, and whose module is built from `heads/layers.py`."""

    architecture: type[HeadConfig]
    read_options: Callable[[Fields, Shapes, dict[str, Any]], dict[str, Any]]
    """Is given the fields of `architecture` that all heads share. Returns the others, and any that it changes."""
    module: Callable[[Any], Any]
    flags: tuple[str, ...] = ()
    """The flags of config.json that it honours. A head that sets a flag which only other kinds list is refused."""
    nested_options: Mapping[str, Collection[str]] = field(default_factory=dict)
    """What it reads in each section of config.json, beside the options that `heads/dialects.py` knows."""
    default_layers: Callable[[int], tuple[int, ...] | None] = lambda depth: None  # For a target of that depth.
    sorts_layers: bool = True  # Whether it joins hidden states in the target's order, or else in the listed one.
    numbers_the_embedding: bool = False  # Whether its config may name the embedding, as the output of layer -1.
    may_borrow_embedding: bool = True


KINDS: dict[str, DrafterKind] = {}
Kind = TypeVar("Kind", bound=DrafterKind)


def register(kind: Kind) -> Kind:
    KINDS[kind.method] = kind
    return kind


def head_kinds() -> dict[str, HeadKind]:
    return {method: kind for method, kind in KINDS.items() if isinstance(kind, HeadKind)}


def parallel_names() -> str:
    return " or ".join(kind.name for kind in KINDS.values() if kind.is_parallel)
