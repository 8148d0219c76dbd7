"""Reads the tensors of a GGUF file, whole or split, one at a time."""

import functools
import math
import re
import warnings
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from autodeploy.core.errors import AutodeployWarning, CheckpointError, UnsupportedModelError
from autodeploy.factories.checkpoint import Checkpoint, Entry
from autodeploy.factories.gguf.blocks import BLOCK_TYPES
from autodeploy.factories.gguf.header import FLOAT_TYPES, TensorInfo, read_header
from autodeploy.factories.hub import SPLIT_NAME
from autodeploy.kernels.quantized_rows import QuantizedRows
from autodeploy.kernels.quantized_tensor import QuantizedTensor, StoredMatrix
from autodeploy.kernels.weight_format import WeightFormat

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"


def _split_files(path: Path) -> list[Path]:
    """All the parts of a split file, from any one of them."""
    if not (split := SPLIT_NAME.fullmatch(path.name)):
        return [path]
    count = split["count"]
    files = [path.with_name(f"{split['stem']}-{n:05}-of-{count}.gguf") for n in range(1, max(int(count), 1) + 1)]
    if missing := next((file for file in files if not file.is_file()), None):
        raise FileNotFoundError(f"{missing} is missing: all {len(files)} parts of a split file must be in one folder")
    return files


def _mapped(info: TensorInfo) -> np.ndarray:
    return np.memmap(info.file, np.uint8, "c", info.start, info.num_bytes)


def _read_rows(info: TensorInfo, rows: torch.Tensor) -> QuantizedRows:
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[info.type]]
    blocks = torch.from_numpy(_mapped(info)).view(math.prod(info.shape[:-1]), -1, block_bytes)
    is_one_run = len(rows) > 0 and bool((rows.diff() == 1).all())
    chosen = blocks.narrow(0, int(rows[0]), len(rows)) if is_one_run else blocks.index_select(0, rows)
    return BLOCK_TYPES[info.type].read(chosen)


def _entry(info: TensorInfo) -> Entry:
    if info.type in FLOAT_TYPES:
        return Entry(info.file, info.shape, WeightFormat(FLOAT_TYPES[info.type]).dtype)
    return Entry(info.file, info.shape, torch.float32, BLOCK_TYPES[info.type].format)


class GgufCheckpoint(Checkpoint):
    """Its keys are the file's own names. `metadata` is that of the first part."""

    def __init__(self, path: Path) -> None:
        self.location = path
        self.files = _split_files(path)
        self.metadata: dict[str, Any] = {}
        self._infos: dict[str, TensorInfo] = {}
        for number, file in enumerate(self.files):
            metadata, infos = read_header(file)
            self.metadata = self.metadata or metadata
            place = metadata.get("split.no", 0), metadata.get("split.count") or 1
            if place != (number, len(self.files)) or infos.keys() & self._infos.keys():
                raise CheckpointError(
                    f"{file} is not part {number + 1} of {len(self.files)} of this model. The parts of a split file "
                    "must belong together, and keep their names, such as NAME-00001-of-00002.gguf"
                )
            self._infos |= infos
        self.entries = {name: _entry(info) for name, info in self._infos.items()}

    @functools.cached_property
    def mtp_blocks(self) -> range:
        """The last blocks may be an MTP head's, which the model's logits do not depend on."""
        prefix = self.metadata.get("general.architecture")
        blocks, count = (self.metadata.get(f"{prefix}.{key}", 0) for key in ("block_count", "nextn_predict_layers"))
        if not count:
            return range(0)
        if not (isinstance(blocks, int) and isinstance(count, int) and 0 < count < blocks):
            raise CheckpointError(f"{self.location} has nextn_predict_layers={count!r:.40} of {blocks!r:.40} blocks")
        if not any(key.startswith("blk.0.") for key in self.entries):
            raise UnsupportedModelError(f"{self.location} holds only an MTP head: give the file of the model itself")
        return range(blocks - count, blocks)

    def is_filler(self, key: str) -> bool:
        block = re.match(r"blk\.(\d+)\.", key)
        return block is not None and int(block[1]) in self.mtp_blocks

    def read(self, key: str) -> torch.Tensor:
        info = self._infos[key]
        entry = self.entries[key]
        if entry.quantized_as is None:
            return torch.from_numpy(_mapped(info)).view(entry.dtype).view(entry.shape)
        return QuantizedTensor.of(StoredMatrix(entry.quantized_as, functools.partial(_read_rows, info)), entry.shape)

    def warn_of_widening(self) -> None:
        widened = [
            info for info in self._infos.values() if info.type in BLOCK_TYPES and BLOCK_TYPES[info.type].is_widened
        ]
        if not widened:
            return
        stored = sum(info.num_bytes for info in widened)
        loaded = sum(math.prod(info.shape) * BLOCK_TYPES[info.type].format.bytes_per_weight for info in widened)
        warnings.warn(
            f"{self.files[0].name} has {', '.join(sorted({info.type for info in widened}))} tensors, which have no "
            f"kernels of their own. They keep their values in a wider format, and take {loaded / 1e6:,.1f} MB of "
            f"memory instead of {stored / 1e6:,.1f} MB. A Q4_K_M or IQ4_XS file runs as it is stored",
            AutodeployWarning,
            stacklevel=2,
        )
