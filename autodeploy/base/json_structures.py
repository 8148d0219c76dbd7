"""Checks on JSON text from outside: its number of structures, and that no field replaces another."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

MAX_STRUCTURES = 2**17
MAX_ITEMS = 2**18


def _outside_strings(data: bytes) -> bytes:
    codes = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    return codes[~np.logical_xor.accumulate(codes == ord('"'))].tobytes()


def _has_more(documents: Sequence[bytes], marks: bytes, limit: int) -> bool:
    def count(texts: Iterable[bytes]) -> int:
        return sum(data.count(mark) for data in texts for mark in marks)

    return count(documents) > limit and count(map(_outside_strings, documents)) > limit


def broken_limit(documents: Sequence[bytes], *, counts_items: bool = True) -> str | None:
    """The limit that they are over together, found without parsing: a structure costs far more than its few bytes."""
    if _has_more(documents, b"[{:", MAX_STRUCTURES):
        return f"{MAX_STRUCTURES:,} arrays, objects and fields"
    if counts_items and _has_more(documents, b",", MAX_ITEMS):
        return f"{MAX_ITEMS:,} items in its arrays and objects"
    return None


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
