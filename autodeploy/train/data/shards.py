"""Stores the target's hidden states on disk, and reads them back one conversation at a time."""

import json
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from autodeploy.base.errors import summary
from autodeploy.base.log import logger
from autodeploy.train.files import write_atomic

_SHARD_BYTES = 64 * 2**20


class Sample(NamedTuple):
    """One conversation, with a row for each token."""

    tokens: Tensor  # int32
    features: Tensor  # Auxiliary hidden states, in bfloat16 since they can exceed float16's range
    finals: Tensor  # Hidden states after the final norm, in float16


class Entry(NamedTuple):
    """The location of a conversation in a shard. `number` is its index in the run's plan."""

    number: int
    start: int
    length: int
    answer_start: int
    held_out: bool
    file: Path

    def read(self) -> Sample:
        return Sample(*self._columns(*Sample._fields))

    def tokens(self) -> Tensor:
        return self._columns("tokens")[0]

    def _columns(self, *names: str) -> list[Tensor]:
        with safe_open(self.file, "pt") as shard:
            return [shard.get_slice(name)[self.start : self.start + self.length].clone() for name in names]


def read_entries(folder: Path) -> list[Entry]:
    """Lists all stored conversations, in plan order. A damaged shard is skipped: the target can regenerate it."""
    entries = []
    for file in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(file, "pt") as shard:
                entries += [Entry._make([*fields, file]) for fields in json.loads(shard.metadata()["entries"])]
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            logger.warning("Leaving out the damaged shard %s (%s).", file, summary(error))
    return sorted(entries)


def can_train_on(entries: list[Entry]) -> bool:
    """Whether there is at least one conversation to train on, and one held out."""
    return {entry.held_out for entry in entries} == {True, False}


class ShardWriter:
    """Buffers conversations, and writes them as one safetensors file at each `flush`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._samples: list[Sample] = []
        self._entries: list[tuple[int, int, int, int, bool]] = []
        self._rows = self._bytes = 0

    @property
    def is_full(self) -> bool:
        return self._bytes >= _SHARD_BYTES

    def add(self, number: int, sample: Sample, answer_start: int, *, held_out: bool) -> None:
        self._samples.append(sample)
        self._entries.append((number, self._rows, len(sample.tokens), answer_start, held_out))
        self._rows += len(sample.tokens)
        self._bytes += sum(part.nbytes for part in sample)

    def flush(self) -> None:
        if self._samples:
            columns = map(torch.cat, zip(*self._samples, strict=True))
            tensors = dict(zip(Sample._fields, columns, strict=True))
            metadata = {"entries": json.dumps(self._entries)}
            write_atomic(
                self._folder / f"{self._entries[0][0]:09}.safetensors", safetensors.torch.save(tensors, metadata)
            )
        self._samples = []
        self._entries = []
        self._rows = 0
        self._bytes = 0
