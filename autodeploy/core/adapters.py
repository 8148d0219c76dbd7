"""How a request names its LoRA adapter, and what the compiler offers the runtime for running it."""

import os
from dataclasses import dataclass
from typing import Protocol

from autodeploy.base.validation import check_integer

NO_ADAPTER = -1
"""In the step's `adapter_slots`: the base model."""


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter's folder or Hub id, with a name and a positive number of the caller's choice, as in vLLM.

    The engine knows an adapter by its content, so no name or number can make a request run with another's weights.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        if not isinstance(self.lora_name, str) or not self.lora_name:
            raise ValueError(f"lora_name must be a string that is not empty; got {self.lora_name!r:.80}")
        check_integer("lora_int_id", self.lora_int_id, low=1)
        if not isinstance(self.lora_path, str | os.PathLike) or not os.fspath(self.lora_path):
            raise ValueError(f"lora_path must be an adapter's folder or Hub id; got {self.lora_path!r:.80}")


class LoadedAdapter(Protocol):
    """An adapter that fits the target, and is wholly in memory. It must allow weak references."""

    @property
    def digest(self) -> bytes:
        """A hash of all that decides its arithmetic."""


class AdapterSlots(Protocol):
    """The room that the target's graph has for adapters. Each sequence of a step names a slot, or `NO_ADAPTER`."""

    @property
    def num_slots(self) -> int: ...

    def read(self, path: str | os.PathLike[str], name: str) -> LoadedAdapter:
        """Any thread may call it. A `ValueError` or an `OSError` says why the adapter cannot be used."""

    def write(self, slot: int, adapter: LoadedAdapter) -> None:
        """Fills a slot in place, on every rank. The engine's thread calls it, and the next step sees the result."""
