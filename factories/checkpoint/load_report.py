"""What became of each key of a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol, Self

from autodeploy.core.interfaces import WeightSource
from autodeploy.factories.checkpoint.keymap import Source
from autodeploy.factories.checkpoint.reader import Checkpoint


@dataclass(frozen=True)
class LoadReport:
    """`sources` has the keys that each of the module's tensors is made from, and `borrowed` the target's name for those
    that it takes from there. `ignored` lists keys. `random` and `absent` list tensors that nothing was loaded into."""

    sources: dict[str, list[str]] = field(default_factory=dict)
    borrowed: dict[str, str] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    random: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, checkpoint: Checkpoint, sources: Mapping[str, Source]) -> Self:
        stored = {
            name: [part for key in source.keys for part in checkpoint.stored_as(key)]
            for name, source in sources.items()
        }
        used = {key for keys in stored.values() for key in keys}
        return cls(stored, ignored=[key for key in checkpoint.all_keys() if key not in used])

    @property
    def loaded(self) -> list[str]:
        """The keys that are the module's own names."""
        return [name for name, keys in self.sources.items() if name in keys]

    @property
    def renamed(self) -> dict[str, str]:
        """The module's name for each of the other keys that are used. One that is split has that of its last part."""
        loaded = set(self.loaded)
        return {key: name for name, keys in self.sources.items() for key in keys if key not in loaded}

    def __str__(self) -> str:
        kinds = "loaded", "renamed", "borrowed", "ignored", "random", "absent"
        return ", ".join(f"{count} {kind}" for kind in kinds if (count := len(getattr(self, kind))))


class ReportingWeights(WeightSource, Protocol):
    """The weights that a factory gives."""

    def report(self) -> LoadReport: ...
