"""The slots for requests' adapters, of all ranks together."""

from autodeploy.compiler.adapter_slots import CompiledSlots
from autodeploy.compiler.placement import Placement
from autodeploy.core.adapters import LoadedAdapter
from autodeploy.runtime.distributed.commands import Command


class SlotsOfRanks:
    """An `AdapterSlots`. Every rank makes one before it starts to follow, and rank 0's leads."""

    def __init__(self, slots: CompiledSlots, placement: Placement) -> None:
        def write(slot: int, adapter: LoadedAdapter) -> None:
            with placement.active():
                slots.write(slot, adapter)

        self.num_slots = slots.num_slots
        self.read = slots.read
        self._write = Command(placement.ranks, "write a slot", write, is_collective=True)

    def write(self, slot: int, adapter: LoadedAdapter) -> None:
        self._write(slot, adapter)
