"""The tables in which a loaded graph holds adapters, each in a slot, and their writing in place."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.base.log import logger
from autodeploy.base.threads import one_thread
from autodeploy.core.interfaces import RankGroup
from autodeploy.kernels.adapter_weights import AdapterWeights, Factors
from autodeploy.transforms.adapters.gains import column_lengths, row_lengths
from autodeploy.transforms.adapters.loaded_matrix import ReadRows
from autodeploy.transforms.adapters.segments import Segment, Use
from autodeploy.transforms.ir.context import AdapterRoom

TABLES = "adapter_tables"
"""In the `meta` of a loaded graph that has adapters: its `AdapterTables`."""

_Gains = dict[tuple[str, int], Tensor]
"""DoRA's, under a layer and the first of its outputs that they are for."""
_KEPT_GAINS = 64


class Site(NamedTuple):
    """One call of `add_lora`. The tensors are that op's."""

    segments: Sequence[Segment]
    read_rows: ReadRows | None  # `None` where only gains apply.
    is_lookup: bool
    starts: Tensor
    ranks: Tensor
    down: Tensor
    up: Tensor
    has_gains: Tensor
    gains: Tensor

    def adapted(self, adapter: AdapterWeights) -> Iterator[tuple[int, slice, Segment, Factors]]:
        """The number, columns and factors of each segment that the adapter changes."""
        for number, (start, segment) in enumerate(zip(starts_of(self.segments), self.segments, strict=False)):
            if factors := adapter.layers.get(segment.layer):
                yield number, slice(start, start + segment.width), segment, factors

    def shares(self, segment: Segment, factors: Factors) -> tuple[Tensor, Tensor]:
        """The parts of a layer's factors that a segment takes as its `down` and its `up`."""
        down, up = (factors.down, factors.up) if segment.use == Use.FORWARD else (factors.up, factors.down)
        return down.narrow(1, segment.first_input, self.down.shape[3]), up.narrow(
            1, segment.first_output, segment.width
        )

    def write(self, slot: int, adapter: AdapterWeights, gains: _Gains) -> None:
        ranks = [0] * len(self.segments)
        scaled = []
        for number, columns, segment, factors in self.adapted(adapter):
            if segment.use != Use.GAINS:
                down, up = self.shares(segment, factors)
                ranks[number] = len(down)
                self.down[slot, number, : len(down)] = down
                self.up[slot, : len(up), columns] = up
            if factors.magnitude is not None and segment.use != Use.BACKWARD:
                scaled.append((columns, gains[segment.layer, segment.first_output]))
        self.ranks[slot] = torch.tensor(ranks)
        self.has_gains[slot] = len(scaled) > 0
        if scaled:
            self.gains[slot] = 1
        for columns, segment_gains in scaled:
            self.gains[slot, columns] = segment_gains


def starts_of(segments: Sequence[Segment]) -> list[int]:
    return list(itertools.accumulate((segment.width for segment in segments), initial=0))


class AdapterTables:
    """Ranks make the same calls together. Whatever changes a table is queued on a GPU's current stream."""

    def __init__(
        self, sites: Sequence[Site], room: AdapterRoom, idle_layers: Sequence[str], ranks: RankGroup | None
    ) -> None:
        self.sites = sites
        self.room = room
        self.held: list[AdapterWeights | None] = [None] * room.slots
        self._idle_layers = set(idle_layers)
        self._ranks = ranks
        self._layers = {segment.layer for site in sites for segment in site.segments}
        self._gains: dict[bytes, _Gains] = {}  # Under adapters' digests, the latest last.

    @property
    def nbytes(self) -> int:
        return sum(site.down.nbytes + site.up.nbytes + site.gains.nbytes for site in self.sites)

    def check(self, adapter: AdapterWeights) -> None:
        """Raises unless the adapter would do all that it does in PEFT. Any thread may call it."""
        unplaced = [layer for layer in adapter.layers if layer not in self._layers]
        unused = [layer for layer in unplaced if not adapter.layers[layer].changes_nothing]
        if refused := [layer for layer in unused if layer not in self._idle_layers]:
            raise UnsupportedModelError(
                f"The adapter {adapter.name} adapts {refused[0]}, which is no plain layer of the language model. "
                "Merge it into its base with PEFT, and give the merged model"
            )
        if unused:
            message = "The adapter %s has no effect on %d layers that the model does not run, such as %s."
            logger.warning(message, adapter.name, len(unused), unused[0])

    def write(self, slot: int, adapter: AdapterWeights) -> None:
        gains = self._gains_of(adapter)
        with one_thread():  # The copies are too small to share.
            for site in self.sites:
                site.write(slot, adapter, gains)
        self.held[slot] = adapter

    def clear(self, slot: int) -> None:
        self.held[slot] = None
        self.rewrite()

    def rewrite(self) -> None:
        """Fills every table again, for the weights that the graph has now."""
        self._gains.clear()
        for site in self.sites:
            site.starts.copy_(torch.tensor(starts_of(site.segments)))
            site.ranks.zero_()
            site.has_gains.zero_()
        for slot, adapter in enumerate(self.held):
            if adapter:
                self.write(slot, adapter)

    def _gains_of(self, adapter: AdapterWeights) -> _Gains:
        """Those of an adapter that comes back to a slot are remembered, since they take a pass over the weights."""
        gains = self._gains.pop(adapter.digest, None) or dict(self._computed_gains(adapter))
        if gains:
            self._gains = dict([*self._gains.items(), (adapter.digest, gains)][-_KEPT_GAINS:])
        return gains

    def _computed_gains(self, adapter: AdapterWeights) -> Iterator[tuple[tuple[str, int], Tensor]]:
        for site in self.sites:
            for _, columns, segment, factors in site.adapted(adapter):
                if factors.magnitude is None or site.read_rows is None:
                    continue
                down, up = site.shares(segment, factors)
                first = segment.first_output
                if site.is_lookup:
                    is_shared = down.shape != factors.down.shape
                    lengths = column_lengths(site.read_rows, 0, down, up, self._ranks if is_shared else None)
                elif segment.use == Use.BACKWARD:
                    first, lengths = segment.first_input, column_lengths(site.read_rows, columns.start, up, down)
                else:
                    lengths = row_lengths(site.read_rows, columns.start, up, down)
                yield (segment.layer, first), factors.magnitude.narrow(0, first, len(lengths)) / lengths


def adapter_tables(module: GraphModule) -> AdapterTables | None:
    return module.meta.get(TABLES)


def rewrite_adapters(module: GraphModule) -> None:
    """Call it on all ranks once a loaded graph's weights have changed."""
    if tables := adapter_tables(module):
        tables.rewrite()
