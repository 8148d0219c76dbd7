"""Checks on JSON text from outside: its number of structures, and that no field replaces another."""

from collections.abc import Sequence
from typing import Any

import numpy as np

MAX_STRUCTURES = 2**17


def _count(data: bytes) -> int:
    return sum(map(data.count, b"[{:"))


def _outside_strings(data: bytes) -> bytes:
    codes = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    return codes[~np.logical_xor.accumulate(codes == ord('"'))].tobytes()


def has_too_many_structures(documents: Sequence[bytes]) -> bool:
    """Counts their arrays, objects and fields without parsing them, since each costs far more than its few bytes."""
    if sum(map(_count, documents)) <= MAX_STRUCTURES:
        return False
    return sum(_count(_outside_strings(data)) for data in documents) > MAX_STRUCTURES


class RepeatedKeyError(ValueError):
    """An object has two fields of one name."""


def whole_object(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. Without one, the last of two fields of one name would win."""
    whole: dict[str, Any] = {}
    for name, value in fields:
        if name in whole:
            raise RepeatedKeyError(f"an object has the field {name!r:.80} twice")
        whole[name] = value
    return whole
