"""One rank's share of an update, of sleep and of waking."""

import functools
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any

import torch

from autodeploy.base.ambient import plain_torch
from autodeploy.base.errors import CheckpointError
from autodeploy.compiler.graphs import Graphs
from autodeploy.compiler.placement import Placement
from autodeploy.compiler.updates.ledger import Ledger
from autodeploy.compiler.updates.lent_weights import Catalogue, LentWeights
from autodeploy.compiler.updates.sleep import Sleeper
from autodeploy.kernels.adapter_weights import AdapterWeights
from autodeploy.transforms.adapters.tables import adapter_tables, rewrite_adapters
from autodeploy.transforms.weights.cache_scales import loaded_scales
from autodeploy.transforms.weights.recipe import Write, whole_write


class RankWeights:
    """An update is `check`, `write`, `write_adapters` and `confirm`. On rank 0, `offered` is set first."""

    def __init__(self, graphs: Graphs, placement: Placement, *, may_narrow: bool) -> None:
        self.models = graphs.models
        self.offered: Any = None
        self.pending: list[Write] = []
        self._recipes: dict[str, Any] = graphs.recipes
        self._placement = placement
        self._may_narrow = may_narrow
        self._ledger = Ledger()
        self._sleeper = Sleeper(graphs.models, placement)

    def writes(self, role: str, weights: Any) -> list[Write]:
        may_narrow = self._may_narrow or role != "target"
        return [*self._recipes[role].writes(weights, may_narrow=may_narrow), *self._scale_writes(role, weights)]

    def check(self, catalogue: Catalogue) -> None:
        """For the target, which alone has a share on every rank."""
        ranks = self._placement.ranks
        self.pending = []
        with plain_torch():
            self.pending = self.writes(
                "target", LentWeights(ranks, catalogue) if ranks and ranks.rank else self.offered
            )

    def write(self) -> None:
        with plain_torch(), torch.no_grad(), self._placement.active():
            for write in self.pending:
                self._ledger.spoil(write.place, ~write.kept, write.names_of)
                write.run()
            self._placement.wait()  # The caller may change its tensors as soon as the update has returned.

    def write_adapters(self, adapters: Mapping[str, AdapterWeights], changed: Collection[str]) -> None:
        """DoRA's gains follow the weights of the models that have `changed`."""
        with plain_torch(), self._placement.active():
            for role, module in self.models.items():
                if role in adapters and (tables := adapter_tables(module)):
                    tables.write(0, adapters[role])
                if role in changed:
                    rewrite_adapters(module)
            self._placement.wait()

    def confirm(self) -> None:
        self._ledger.confirm(self.pending)

    def unsound(self) -> set[str]:
        """It ends any update."""
        self.offered, self.pending = None, []
        return self._ledger.names()

    def sleep(self, level: int, of_adapter: Set[str]) -> None:
        """Only the target's matrices are ever discarded. A trainer has those, and they are nearly all of it.

        Those that are `of_adapter` last, since no update of the base gives them.
        """
        matrices = list(self._recipes["target"].matrices(without=of_adapter)) if level == 2 else []
        for place, rows, names_of in matrices:
            self._ledger.spoil(place, rows, names_of)
        with plain_torch():
            self._sleeper.sleep({place for place, _, _ in matrices})

    def wake(self, tags: Collection[str]) -> None:
        with plain_torch():
            self._sleeper.wake(tags)

    def _scale_writes(self, role: str, weights: Any) -> Iterator[Write]:
        for source, loaded in loaded_scales(self.models[role]):
            new = source.read(weights) if weights.has_cache_scales else None
            if new is None and weights.is_checkpoint and not weights.names.isdisjoint(source.projections):
                new = torch.ones(2, source.heads)
            if new is None:
                continue
            name = f"the KV cache's scales beside {source.projections[0]}"
            if loaded is not None:
                yield whole_write(id(loaded), name, functools.partial(loaded.copy_, new[:, source.share]))
            elif (new != 1).any():
                raise CheckpointError(f"The engine was started without {name}, and only a new one can take them")
