"""Takes what a caller gives as new weights: files, a model in memory, or named tensors."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autodeploy.base.errors import CheckpointError
from autodeploy.base.opened_files import OpenedFiles
from autodeploy.factories.base import Factory
from autodeploy.factories.checkpoint import hub
from autodeploy.factories.checkpoint.model_files import open_files
from autodeploy.factories.checkpoint.reader import Checkpoint, Entry

# What torch.compile, activation checkpointing and FSDP put anywhere in a name, and DDP and PEFT before it.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_OUTER_WRAPPERS = re.compile(r"^(module\.)*(base_model\.model\.)?")
_FORMS = "a folder, a model in memory, a state dict, or pairs of names and tensors"


def unwrapped_name(name: str) -> str:
    return _OUTER_WRAPPERS.sub("", _WRAPPERS.sub("", name))


class TensorCheckpoint(Checkpoint):
    """Tensors in memory. For a key among `computed`, the tensor has only the shape and type of what that gives."""

    def __init__(
        self, name: str, tensors: Mapping[str, Tensor], computed: Mapping[str, Callable[[], Tensor]] | None = None
    ) -> None:
        self.location = Path(name)
        self.files = []
        self.entries = {key: Entry(self.location, tuple(value.shape), value.dtype) for key, value in tensors.items()}
        self._tensors = tensors
        self._computed = computed or {}

    def read(self, key: str) -> Tensor:
        return self._computed[key]() if key in self._computed else self._tensors[key]


@dataclass(frozen=True)
class Offer:
    """Either the `location` of files, or `tensors`, which may be those of a `model`."""

    name: str
    location: Path | None = None
    opened: OpenedFiles = field(default_factory=lambda: OpenedFiles([]))
    tensors: dict[str, Tensor] = field(default_factory=dict)
    model: Any = None

    @property
    def has_config(self) -> bool:
        return self.location is not None and (self.location / "config.json").is_file()

    @property
    def is_gguf(self) -> bool:
        return self.location is not None and self.location.is_file() and self.location.suffix != ".safetensors"

    @property
    def is_model(self) -> bool:
        """Whether it was made as a whole, and its names were not picked by hand."""
        return self.has_config or self.model is not None

    @property
    def resolved(self) -> hub.Resolved:
        assert self.location
        return hub.Resolved(self.name, self.location)

    def checkpoint(self) -> Checkpoint:
        if self.location is None:
            return TensorCheckpoint(self.name, self.tensors)
        stored = Factory(self.resolved).checkpoint if self.has_config else None
        return stored or Checkpoint(self.location, None if self.location.is_dir() else [self.location])


def _checked_pair(pair: Any) -> tuple[str, Tensor]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise ValueError(f"source must be {_FORMS}; it holds a {type(pair).__name__} that is no such pair")
    name, tensor = pair
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor; got {type(tensor).__name__}")
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):  # FSDP's and tensor parallelism's shards, which may not all fit on one GPU.
        tensor = tensor.full_tensor().cpu()
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
        raise ValueError(f"{name} holds no plain values: it is on the meta device, sparse or quantised")
    return unwrapped_name(name), tensor


def _collected(pairs: Iterable[Any]) -> dict[str, Tensor]:
    """What an iterator yields may be valid only until its next item, so that is copied."""
    tensors = {}
    for name, tensor in map(_checked_pair, pairs):
        if name in tensors:
            raise CheckpointError(f"{name} is given twice")
        tensors[name] = tensor if isinstance(pairs, Collection) else tensor.to("cpu", copy=True)
    for gpu in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
        torch.cuda.current_stream(gpu).synchronize()  # The engine's stream would not wait for an optimiser's step.
    return tensors


def _of_files(source: str | os.PathLike[str]) -> Offer:
    path = Path(source).expanduser()
    is_one_file = path.suffix == ".safetensors" and path.is_file()
    location = path if is_one_file else hub.resolve(source, revision=None, weights=True, code=False)
    return Offer(str(source), location, open_files(location, location, weights=True, code=False))


def open_offer(source: Any) -> Offer:
    if isinstance(source, str | os.PathLike):
        return _of_files(source)
    if isinstance(source, torch.nn.Module):
        pairs = [pair for pair in source.state_dict().items() if not pair[0].endswith("_extra_state")]
        return Offer(f"the given {type(source).__name__}", tensors=_collected(pairs), model=source)
    if not isinstance(source, Iterable) or isinstance(source, Tensor | bytes):
        raise ValueError(f"source must be {_FORMS}; got {type(source).__name__}")
    return Offer("the given tensors", tensors=_collected(source.items() if isinstance(source, Mapping) else source))
