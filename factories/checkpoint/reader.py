"""Reads tensors from safetensors or PyTorch files, sharded or not, one at a time."""

import contextlib
import errno
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from autodeploy.base.errors import CheckpointError, InsufficientMemoryError
from autodeploy.base.opened_files import OpenedFiles
from autodeploy.factories.checkpoint.weight_files import damaged, is_index, main_file, read_index, weight_files
from autodeploy.kernels.weight_format import WeightFormat

_SAFETENSORS_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}


class Entry(NamedTuple):
    """Where a tensor is stored, with its shape and dtype. A quantised one stands for float32 values."""

    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    quantized_as: WeightFormat | None = None

    @property
    def format(self) -> WeightFormat:
        return self.quantized_as or WeightFormat.of(self.dtype)


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    """Turns an error in reading `file` into one that names the file and says what to do."""
    if not file.is_file():
        raise FileNotFoundError(f"the checkpoint file {file} is missing")
    try:
        yield
    except (CheckpointError, PermissionError):
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or os.strerror(errno.ENOMEM) in str(error):
            raise InsufficientMemoryError(
                f"There is no room to map {file}: free some memory, or raise ulimit -v"
            ) from error
        if "weights_only" in str(error) and "GLOBAL" in str(error):
            raise CheckpointError(
                f"{file} holds pickled objects other than tensors, which are never run. Save it as safetensors"
            ) from error
        raise damaged(file, error) from error


def _are_identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(first.flatten().view(torch.uint8), second.flatten().view(torch.uint8))


def stored_keys(folder: Path) -> list[str]:
    """The checkpoint's keys; empty if the folder has only a config.

    They come from the index if there is one, so the shards need not be present.
    """
    if (main := main_file(folder)) is None:
        return []
    return list(read_index(main) if is_index(main) else Checkpoint(folder).entries)


class Checkpoint:
    """A lazy reader of a checkpoint's tensors.

    A file is memory-mapped only while one of its tensors is alive, so reading does not double the memory in use.
    Whoever keeps a tensor must therefore copy it. A file that has changed since it was opened is refused.
    """

    def __init__(self, folder: Path, files: list[Path] | None = None) -> None:
        self.location = folder
        self.files = files or weight_files(folder)
        self._opened = OpenedFiles(self.files)
        self.entries: dict[str, Entry] = {}
        self._unmappable: tuple[Path, dict[str, torch.Tensor]] | None = None
        for file in self.files:
            with self._opened.reading(file), _reading(file):
                entries = self._describe(file)
            for key in entries.keys() & self.entries.keys():
                if not _are_identical(self.read(key), self._read_from(file, key)):
                    raise CheckpointError(
                        f"{key} is in both {self.entries[key].file} and {file}, with different values"
                    )
            self.entries |= entries

    def meta_tensor(self, key: str) -> torch.Tensor:
        return torch.empty(self.entries[key].shape, dtype=self.entries[key].dtype, device="meta")

    def format_of(self, keys: list[str]) -> WeightFormat:
        """The narrowest of these tensors' formats."""
        return min((self.entries[key].format for key in keys), key=lambda weight_format: weight_format.bits)

    def all_keys(self) -> list[str]:
        """The keys in its files. Those of a quantised checkpoint are not its `entries`."""
        return list(self.entries)

    def stored_as(self, key: str) -> list[str]:
        """The keys in its files that make one of the `entries`."""
        return [key]

    def is_filler(self, key: str) -> bool:
        """Whether a tensor that the model does not have can be left out without changing any result."""
        return False

    def cache_scales(self, key: str, heads: int) -> torch.Tensor | None:
        """As a `WeightSource`'s. Only a quantised checkpoint has any."""
        return None

    def read(self, key: str) -> torch.Tensor:
        return self._read_from(self.entries[key].file, key)

    def read_all(self) -> dict[str, torch.Tensor]:
        """The tensors as its files hold them. For many small ones, that is far quicker than reading each."""
        tensors: dict[str, torch.Tensor] = {}
        for file in self.files:
            with self._opened.reading(file), _reading(file):
                tensors |= load_file(file) if file.suffix == ".safetensors" else self._unpickle(file)
        return tensors

    def _read_from(self, file: Path, key: str) -> torch.Tensor:
        with self._opened.reading(file), _reading(file):
            if file.suffix != ".safetensors":
                return self._unpickle(file)[key].detach()
            with safe_open(file, "pt") as tensors:
                return tensors.get_tensor(key)

    def _describe(self, file: Path) -> dict[str, Entry]:
        if file.suffix != ".safetensors":
            return {key: Entry(file, tuple(value.shape), value.dtype) for key, value in self._unpickle(file).items()}
        entries = {}
        with safe_open(file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118 - It is not a dict.
                header = tensors.get_slice(key)
                if header.get_dtype() not in _SAFETENSORS_TYPES:
                    raise CheckpointError(f"{key} in {file} has the unsupported type {header.get_dtype()}")
                entries[key] = Entry(file, tuple(header.get_shape()), _SAFETENSORS_TYPES[header.get_dtype()])
        return entries

    def _unpickle(self, file: Path) -> dict[str, torch.Tensor]:
        if zipfile.is_zipfile(file):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        if self._unmappable is None or self._unmappable[0] != file:  # The format before torch 1.6 is read whole.
            self._unmappable = file, torch.load(file, map_location="cpu", weights_only=True)
        return self._unmappable[1]
