"""The lengths over which a sequence keeps its RoPE frequencies.

Longrope rotates every token of a sequence with other frequencies once the sequence is longer than the model's original
context. Such a length is a *switch*. Nothing that was cached before a switch is valid after it.
"""

import sys
from collections.abc import Collection
from typing import NamedTuple


class RopeRange(NamedTuple):
    """Both ends are included. Without a switch, one range has every length."""

    shortest: int = 1
    longest: int = sys.maxsize

    @classmethod
    def around(cls, length: int, switches: Collection[int]) -> "RopeRange":
        last_passed = max((switch for switch in switches if switch < length), default=0)
        return cls(last_passed + 1, min((switch for switch in switches if switch >= length), default=sys.maxsize))
