"""What the process that builds an engine must be told about its device."""

from pathlib import Path
from typing import NamedTuple


class Pace(NamedTuple):
    step_seconds: float  # Of the target's pass with its sampling, whatever its rows.
    pass_seconds: float  # Of each pass of a drafter.
    acceptance: float  # How often a drafter's best token is right.


class Setup(NamedTuple):
    totals: Path  # The meter's file.
    vocab_size: int
    pace: Pace | None  # Without one, the device is a real GPU.
