"""Joins the factories' reading of adapters to the tables of a compiled graph."""

import os
from collections.abc import Mapping
from typing import cast

from torch import Tensor
from torch.fx import GraphModule

from autodeploy.base.errors import CheckpointError
from autodeploy.core.adapters import LoadedAdapter
from autodeploy.factories.checkpoint.keymap import listed, misfit
from autodeploy.factories.checkpoint.lora.adapter import Adapter, stored_layer, without_prefix
from autodeploy.factories.checkpoint.lora.factors import read_factors, require_finite, with_digest
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.kernels.adapter_weights import AdapterWeights
from autodeploy.transforms.adapters.tables import TABLES, AdapterTables


class CompiledSlots:
    """The `AdapterSlots` of one rank's graph. All ranks must `write` together. It keeps no part of the factory."""

    def __init__(self, target: CausalLMFactory, module: GraphModule) -> None:
        self._tables: AdapterTables = module.meta[TABLES]
        self._reader = target.adapter_reader(self._tables.room.max_rank)
        self.note_weights = self._reader.note_weights

    @property
    def num_slots(self) -> int:
        return self._tables.room.slots

    def read(self, path: str | os.PathLike[str], name: str) -> AdapterWeights:
        adapter = self._reader.read(path, name)
        self._tables.check(adapter)
        return adapter

    def write(self, slot: int, adapter: LoadedAdapter) -> None:
        self._tables.write(slot, cast(AdapterWeights, adapter))


class OwnAdapter:
    """Gives new values to the adapter that a model was compiled with. Its layers and ranks stay as they are.

    Tensors go by the names that PEFT saves them under, less `base_model.model.`. It changes nothing: the caller
    writes the result to slot 0.
    """

    def __init__(self, model: CausalLMFactory, module: GraphModule) -> None:
        assert model.adapter
        self._tables: AdapterTables = module.meta[TABLES]
        self._branches = model.compiled_branches()
        keys = [key for branch in self._branches.values() for key in branch.keys]
        self._expected = {without_prefix(key): model.adapter.checkpoint.meta_tensor(key) for key in keys}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> AdapterWeights:
        """The running adapter, with some or all of its tensors replaced."""
        return self._updated(self._running.name, tensors, {})

    def from_folder(self, adapter: Adapter) -> AdapterWeights:
        """That adapter's branches, with its own scaling."""
        with adapter.opened.reading():
            keys = {without_prefix(key): key for key in adapter.checkpoint.entries if stored_layer(key)}
            if missing := self._expected.keys() - keys:
                raise CheckpointError(f"The adapter {adapter.name} lacks the running one's {listed(missing)}")
            scalings = {}
            for layer, branch in self._branches.items():
                stored = str(stored_layer(branch.down))
                if (rank := adapter.config.rank(stored)) != (running := len(self._running.layers[layer].down)):
                    raise CheckpointError(
                        f"The adapter {adapter.name} has the rank {rank} for {stored}, and the running one {running}"
                    )
                scalings[layer] = adapter.config.scaling(stored)
            saved = adapter.checkpoint.read_all()
            return self._updated(adapter.name, {name: saved[key] for name, key in keys.items()}, scalings)

    @property
    def _running(self) -> AdapterWeights:
        return cast(AdapterWeights, self._tables.held[0])

    def _updated(self, name: str, tensors: Mapping[str, Tensor], scalings: Mapping[str, float]) -> AdapterWeights:
        if unknown := tensors.keys() - self._expected:
            raise CheckpointError(f"The running adapter has no {listed(unknown)}, and only a new engine can add any")
        if misfits := [fault for key, tensor in tensors.items() for fault in misfit(key, tensor, self._expected[key])]:
            raise CheckpointError(f"These do not fit the running adapter: {listed(misfits)}")
        layers = {}
        for layer, earlier in self._running.layers.items():
            branch = self._branches[layer]._replace(scaling=scalings.get(layer, earlier.scaling))
            layers[layer] = read_factors(branch, lambda key: tensors.get(without_prefix(key)), earlier)
        require_finite(updated := with_digest(name, layers))
        return updated
