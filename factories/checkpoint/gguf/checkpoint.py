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

from autodeploy.base.errors import AutodeployWarning, CheckpointError, UnsupportedModelError
from autodeploy.base.opened_files import OpenedFiles
from autodeploy.factories.checkpoint.gguf.blocks import BLOCK_TYPES
from autodeploy.factories.checkpoint.gguf.file_names import SPLIT_NAME
from autodeploy.factories.checkpoint.gguf.header import FLOAT_TYPES, TensorInfo, read_header
from autodeploy.factories.checkpoint.gguf.scales import scaled_format, scaled_rows
from autodeploy.factories.checkpoint.reader import Checkpoint, Entry
from autodeploy.kernels.quantized_rows import QuantizedRows
from autodeploy.kernels.quantized_tensor import QuantizedTensor, StoredMatrix

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"
ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_ENCODERS = "v.", "a.", "mm."  # Of images and of sound, with their projectors. Ollama stores them with the model.
_SCALE = re.compile(r"(?P<module>.*)\.(input_)?scale")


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


def _entry(info: TensorInfo, is_scaled: bool) -> Entry:
    if info.type in FLOAT_TYPES:
        return Entry(info.file, info.shape, torch.float32 if is_scaled else FLOAT_TYPES[info.type])
    stored = BLOCK_TYPES[info.type].format
    return Entry(info.file, info.shape, torch.float32, scaled_format(stored) if is_scaled else stored)


def _scale_key(key: str) -> str:
    return f"{key.removesuffix('.weight')}.scale"


class GgufCheckpoint(Checkpoint):
    """Its keys are the file's own names. `metadata` is that of all its parts.

    The `entries` leave out encoders, and the scales of matrices. A weight's scale is folded into it. That of its input
    is not needed, since activations are not rounded to 4 bits. A part that has changed since it was opened is refused.
    """

    def __init__(self, path: Path) -> None:
        self.location = path
        self.files = _split_files(path)
        self._opened = OpenedFiles(self.files)
        self.metadata: dict[str, Any] = {}
        self._infos: dict[str, TensorInfo] = {}
        for number, file in enumerate(self.files):
            with self._opened.reading(file):
                self._add_part(number, file)
        if len(self.files) > 1 and self.metadata.get("split.tensors.count", len(self._infos)) != len(self._infos):
            raise CheckpointError(
                f"The parts of {path} hold {len(self._infos)} tensors, but split.tensors.count is "
                f"{self.metadata['split.tensors.count']!r:.40}: download them again"
            )
        self.encoder_keys = [key for key in self._infos if key.startswith(_ENCODERS)]
        self.entries = {
            key: _entry(info, self._is_scaled(key))
            for key, info in self._infos.items()
            if not (key.startswith(_ENCODERS) or self._is_scale(key))
        }

    @property
    def identity(self) -> list[Any]:
        """The compile cache key for the parts as they were when the metadata was read."""
        return list(self._opened.stamps.values())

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

    def all_keys(self) -> list[str]:
        return list(self._infos)

    def stored_as(self, key: str) -> list[str]:
        return [key, _scale_key(key)] if self._is_scaled(key) else [key]

    def read(self, key: str) -> torch.Tensor:
        entry = self.entries[key]
        factors = self._row_factors(key) if self._is_scaled(key) else None
        if entry.quantized_as is None:
            values = self._floats(key)
            return values if factors is None else values * factors.view(*entry.shape[:-1], 1)
        read_rows = functools.partial(self._read_rows, self._infos[key], factors)
        return QuantizedTensor.of(StoredMatrix(entry.quantized_as, read_rows), entry.shape)

    def warn_of_widening(self) -> None:
        infos = [self._infos[key] for key in self.entries]
        widened = [info for info in infos if info.type in BLOCK_TYPES and BLOCK_TYPES[info.type].is_widened]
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

    def _add_part(self, number: int, file: Path) -> None:
        metadata, infos = read_header(file)
        place = metadata.pop("split.no", 0), metadata.get("split.count") or 1
        metadata.pop("general.alignment", None)  # The reader has used it, and each part has its own.
        agrees = all(metadata[key] == self.metadata[key] for key in metadata.keys() & self.metadata.keys())
        if place != (number, len(self.files)) or not agrees or infos.keys() & self._infos.keys():
            raise CheckpointError(
                f"{file} is not part {number + 1} of {len(self.files)} of this model. The parts of a split file "
                "must belong together, and keep their names, such as NAME-00001-of-00002.gguf"
            )
        self.metadata |= metadata
        self._infos |= infos

    def _is_scale(self, key: str) -> bool:
        matrix = (scale := _SCALE.fullmatch(key)) and self._infos.get(f"{scale['module']}.weight")
        return matrix is not None and len(matrix.shape) > 1

    def _is_scaled(self, key: str) -> bool:
        return key.endswith(".weight") and _scale_key(key) in self._infos and self._is_scale(_scale_key(key))

    def _row_factors(self, key: str) -> torch.Tensor:
        *experts, outputs, _ = self._infos[key].shape
        scale = self._infos[_scale_key(key)]
        if scale.type not in FLOAT_TYPES or math.prod(scale.shape) not in (1, math.prod(experts)):
            raise CheckpointError(
                f"{_scale_key(key)} in {scale.file} is {scale.type} of shape {list(scale.shape)}, "
                f"not one floating-point factor for {'each expert in ' if experts else ''}{key}"
            )
        return self._floats(_scale_key(key)).float().flatten().expand(math.prod(experts)).repeat_interleave(outputs)

    def _floats(self, key: str) -> torch.Tensor:
        info = self._infos[key]
        with self._opened.reading(info.file):
            return torch.from_numpy(_mapped(info)).view(FLOAT_TYPES[info.type]).view(info.shape)

    def _read_rows(self, info: TensorInfo, factors: torch.Tensor | None, rows: torch.Tensor) -> QuantizedRows:
        _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[info.type]]
        is_one_run = len(rows) > 0 and bool((rows.diff() == 1).all())
        with self._opened.reading(info.file):
            blocks = torch.from_numpy(_mapped(info)).view(math.prod(info.shape[:-1]), -1, block_bytes)
            chosen = blocks.narrow(0, int(rows[0]), len(rows)) if is_one_run else blocks.index_select(0, rows)
            stored = BLOCK_TYPES[info.type].read(chosen)
        return stored if factors is None else scaled_rows(stored, factors[rows])
