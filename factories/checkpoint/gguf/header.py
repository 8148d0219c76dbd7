"""The metadata and the tensor table of one GGUF file."""

import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch

from autodeploy.base.errors import CheckpointError, private_member
from autodeploy.factories.checkpoint.gguf.blocks import BLOCK_TYPES
from autodeploy.factories.checkpoint.hub import is_gguf
from autodeploy.factories.checkpoint.weight_files import damaged

Metadata = Mapping[str, Any]

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_MAX_DIMS = 4
_MAX_ARRAY_LENGTH = 2**22  # Several times the largest vocabulary's merges.


class TensorInfo(NamedTuple):
    file: Path
    type: str
    shape: tuple[int, ...]
    start: int  # In the file.
    num_bytes: int


class _Reader(gguf.GGUFReader):
    """The library's reader, which here checks every read against the file's end, and takes each array whole.

    By itself, it makes several NumPy arrays for each token of a vocabulary, which takes seconds.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.infos: dict[str, TensorInfo] = {}
        self._arrays: dict[int, list[Any]] = {}  # By the offset of each one's end.
        for name in ("_get", "_get_field_parts", "_build_tensors"):  # The private methods that it overrides.
            private_member(gguf.GGUFReader, name)
        super().__init__(path)

    def metadata(self) -> dict[str, Any]:
        def end(field: gguf.ReaderField) -> int:
            return field.offset + sum(part.nbytes for part in field.parts)

        return {
            name: self._arrays[end(field)] if field.types == [gguf.GGUFValueType.ARRAY] else field.contents()
            for name, field in self.fields.items()
            if not name.startswith("GGUF.")  # The library lists the header's counts among the keys.
        }

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order != "I":
            raise CheckpointError(f"{self.path} is big-endian: give the usual, little-endian file")
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise ValueError("its header runs past its end")
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        item_type, count = struct.unpack_from("<IQ", data, orig_offs)
        end = orig_offs + 12
        if count > _MAX_ARRAY_LENGTH:
            raise ValueError(f"an array in its header has {count} items")
        if item_type == gguf.GGUFValueType.STRING:
            items = []
            for _ in range(count):
                start = end + 8
                end = start + struct.unpack_from("<Q", data, end)[0]
                if end > len(data):
                    raise ValueError("its header runs past its end")
                items.append(str(data[start:end], "utf-8", "replace"))
        else:
            numbers = self._get(end, self.gguf_scalar_to_np[item_type], count)
            items = numbers.tolist()
            end += numbers.nbytes
        self._arrays[end] = items
        return end - orig_offs, [self.data[orig_offs:end]], [], [gguf.GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            *_, sizes, (type_number,), (offset,) = (part.tolist() for part in field.parts)
            kind = next((kind for kind in gguf.GGMLQuantizationType if kind == type_number), None)
            if kind is None or kind.name not in (*FLOAT_TYPES, *BLOCK_TYPES):
                raise CheckpointError(
                    f"{field.name} in {self.path} has the type {kind.name if kind else f'number {type_number}'}, "
                    f"which is not one of {', '.join([*FLOAT_TYPES, *BLOCK_TYPES])}"
                )
            block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            if not 1 <= len(sizes) <= _MAX_DIMS or 0 in sizes or sizes[0] % block_size or field.name in self.infos:
                raise ValueError(f"{field.name} is listed twice, or cannot have the sizes {sizes[:_MAX_DIMS]}")
            start = int(start_offs) + offset
            num_bytes = math.prod(sizes) // block_size * block_bytes
            if start + num_bytes > len(self.data):
                raise ValueError(f"{field.name} ends at byte {start + num_bytes}, and the file at {len(self.data)}")
            self.infos[field.name] = TensorInfo(self.path, kind.name, tuple(reversed(sizes)), start, num_bytes)


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    """The file's metadata and its tensors, which are known to lie within it."""
    if not is_gguf(path):
        raise CheckpointError(
            f"{path} does not start as a GGUF file does. It may be a Git LFS pointer or an error page: "
            "download it again"
        )
    try:
        reader = _Reader(path)
        return reader.metadata(), reader.infos
    except CheckpointError:
        raise
    except (ValueError, KeyError, struct.error) as error:
        raise damaged(path, error) from error
