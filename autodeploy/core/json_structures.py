"""Counts the arrays, objects and fields of JSON text without parsing it: each costs far more than its few bytes."""

from collections.abc import Sequence

import numpy as np

MAX_STRUCTURES = 2**17


def _count(data: bytes) -> int:
    return sum(map(data.count, b"[{:"))


def _outside_strings(data: bytes) -> bytes:
    codes = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    return codes[~np.logical_xor.accumulate(codes == ord('"'))].tobytes()


def has_too_many_structures(documents: Sequence[bytes]) -> bool:
    """Whether they have more than `MAX_STRUCTURES` together."""
    if sum(map(_count, documents)) <= MAX_STRUCTURES:
        return False
    return sum(_count(_outside_strings(data)) for data in documents) > MAX_STRUCTURES
