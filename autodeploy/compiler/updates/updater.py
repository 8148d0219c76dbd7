"""Fits new weights to an engine's models, and has every rank write them."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from autodeploy.base.ambient import plain_torch
from autodeploy.base.errors import CheckpointError, RankError
from autodeploy.compiler.adapter_slots import CompiledSlots, OwnAdapter
from autodeploy.compiler.graphs import Graphs
from autodeploy.compiler.placement import Placement
from autodeploy.compiler.updates.lent_weights import Catalogue, Lender
from autodeploy.compiler.updates.rank import RankWeights
from autodeploy.core.config import EngineConfig
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.factories.target.vision import TowerEmbedder
from autodeploy.factories.updates.language_model import ModelReceiver, ModelWeights
from autodeploy.factories.updates.new_weights import NewWeights
from autodeploy.factories.updates.offer import Offer, open_offer
from autodeploy.kernels.adapter_weights import AdapterWeights
from autodeploy.kernels.quantized_tensor import as_plain
from autodeploy.runtime.distributed.commands import Command
from autodeploy.transforms.adapters.tables import adapter_tables
from autodeploy.transforms.weights.recipe import Write, whole_write


class Updater:
    """The `EngineMemory` of an engine. Every rank makes one before it starts to follow, and rank 0's leads.

    It keeps nothing of the target's factory, which may hold the caller's model.
    """

    def __init__(
        self,
        config: EngineConfig,
        target: CausalLMFactory,
        graphs: Graphs,
        embedder: TowerEmbedder | None,
        placement: Placement,
        slots: CompiledSlots | None,
    ) -> None:
        self.unsound: list[str] = []
        self.is_written = False
        self._of_adapter = frozenset(target.adapter_map.replaced if target.adapter_map else ())
        self._placement = placement
        self._slots = slots
        self._tower = embedder.weights if embedder else {}
        self._target = ModelReceiver.of(target)
        self._drafter = cast(Any, graphs.drafter)  # Every kind is a `TreeDrafter`.
        self._draft_receiver: Any = self._drafter and self._drafter.receiver(self._target)
        models = {"target": target, **(self._drafter.parts if self._drafter else {})}
        self._own_adapters = {
            role: OwnAdapter(model, graphs.models[role])
            for role, model in models.items()
            if isinstance(model, CausalLMFactory) and model.adapter
        }
        rank = self._rank = RankWeights(graphs, placement, may_narrow=config.dtype != "float32")
        command = functools.partial(Command, placement.ranks)
        self._check = command("check weights", rank.check)
        self._write = command("write weights", rank.write)
        self._write_adapters = command("write adapters", rank.write_adapters, is_collective=True)
        self._confirm = command("confirm weights", rank.confirm)
        self._list_unsound = command("list unsound weights", rank.unsound)
        self._sleep = command("sleep", rank.sleep)
        self._wake = command("wake", rank.wake)

    def open(self, source: Any) -> Offer:
        return open_offer(source)

    @contextlib.contextmanager
    def checked(self, offer: Offer, *, drafter: bool) -> Iterator[Callable[[], None]]:
        self.is_written = False
        try:
            with plain_torch(), torch.no_grad(), offer.opened.reading():
                new = self._for_drafter(offer) if drafter else self._for_target(offer)
                lender, adapters = self._plan(offer, new)
            changed = [role for role, weights in new.items() if weights.names]
            yield functools.partial(self._apply, offer, lender, adapters, changed)
        finally:
            self._take_stock()

    def sleep(self, level: int) -> None:
        self.unsound = self.unsound or ["all weights"] * (level == 2)
        try:
            self._sleep(level, self._of_adapter)
        finally:
            self._take_stock()

    def wake(self, tags: Collection[str]) -> None:
        self._wake(tags)

    def _take_stock(self) -> None:
        """Until this has succeeded, `unsound` says the worst."""
        with contextlib.suppress(RankError):
            self.unsound = sorted(set().union(*self._list_unsound()))

    def _for_drafter(self, offer: Offer) -> dict[str, NewWeights]:
        if self._drafter is None:
            raise ValueError("drafter=True needs an engine with a draft model or a head, and this one has none")
        if self._draft_receiver is None:
            raise ValueError("this kind of drafter cannot take new weights: start a new engine with them")
        return dict.fromkeys(self._drafter.parts, self._draft_receiver.receive(offer))

    def _for_target(self, offer: Offer) -> dict[str, NewWeights]:
        """A head follows with what it borrows, and with what the target's checkpoint holds of it."""
        new = self._target.receive(offer)
        if self._drafter is None:
            return {"target": new}
        receiver = self._draft_receiver
        of_head = receiver.within(new, offer) if getattr(receiver, "follows_target", False) else NewWeights()
        of_head.add(new, {name: there for name, there in self._drafter.borrowed.items() if there in new.names})
        return {"target": new, **dict.fromkeys(self._drafter.parts, of_head)}

    def _plan(self, offer: Offer, new: dict[str, NewWeights]) -> tuple[Lender, dict[str, AdapterWeights]]:
        """Leaves each rank's writes pending."""
        adapters = {role: adapter for role, weights in new.items() if (adapter := self._new_adapter(role, weights))}
        if not (adapters or any(weights.names or weights.has_cache_scales for weights in new.values())):
            raise CheckpointError(f"There is nothing in {offer.name} that this update could change")
        rank = self._rank
        of_target = rank.offered = new.get("target", NewWeights())
        lender = Lender(of_target)
        self._check(Catalogue.of(of_target), answer=lender.answer)
        rank.pending += self._tower_writes(of_target)
        if of_drafter := {role: weights for role, weights in new.items() if role != "target"}:
            rank.pending += [write for role, weights in of_drafter.items() for write in rank.writes(role, weights)]
            rank.pending += self._constant_writes(next(iter(of_drafter.values())))
        rank.pending += [whole_write(("adapter", role), f"the {role}'s adapter", lambda: None) for role in adapters]
        return lender, adapters

    def _apply(self, offer: Offer, lender: Lender, adapters: dict[str, AdapterWeights], changed: list[str]) -> None:
        self.unsound = self.unsound or [f"the weights of {offer.name}"]
        try:
            with offer.opened.reading():
                self._write(answer=lender.answer)
                if self._slots:
                    self._slots.note_weights(self._rank.offered, self._rank.offered.names)
            if any(map(adapter_tables, self._rank.models.values())):
                self._write_adapters(adapters, changed)
            self.is_written = True
            self._confirm()
        finally:
            self._take_stock()

    def _new_adapter(self, role: str, weights: NewWeights) -> AdapterWeights | None:
        if not (isinstance(weights, ModelWeights) and (given := weights.adapter)):
            return None
        own = self._own_adapters[role]
        if given.folder:
            return own.from_folder(given.folder)
        adapter = own.with_tensors(given.tensors)
        for layer, factors in adapter.layers.items() if given.scalings else ():
            if not math.isclose(scaling := given.scalings.get(layer, 0), factors.scaling):
                raise CheckpointError(
                    f"The given model scales its adapter of {layer} by {scaling}, and the running one by "
                    f"{factors.scaling}. Give the adapter's folder, which brings its own scaling"
                )
        return adapter

    def _tower_writes(self, new: NewWeights) -> Iterator[Write]:
        def replace(name: str, gaps: Tensor | None) -> None:
            tensor = as_plain(new.read(name))
            self._tower[name] = tensor.clone() if gaps is None else torch.where(gaps, self._tower[name], tensor)

        for name in self._tower.keys() & new.names:
            gaps = new.gaps(name)
            write = whole_write(("tower", name), name, functools.partial(replace, name, gaps))
            yield write if gaps is None else write._replace(kept=gaps)

    def _constant_writes(self, new: NewWeights) -> Iterator[Write]:
        def replace(constant: Tensor, value: Tensor) -> None:
            self._placement.copy_again(constant.copy_(value))

        for constant, value in self._drafter.new_constants(new):
            yield whole_write(id(constant), "the drafter's d2t", functools.partial(replace, constant, value))
