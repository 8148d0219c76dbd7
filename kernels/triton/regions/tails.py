"""Generates the function that applies a product's tail."""

import functools
from typing import Any

from autodeploy.kernels.ops.tail import fold_tail
from autodeploy.kernels.triton.regions.source import compiled
from autodeploy.kernels.triton.regions.writer import mapping_code, number_code


@functools.cache
def tail_function(tail: str | None) -> Any:
    """It takes `x` and `y`, whose shapes broadcast."""
    if tail is None:
        return None
    return compiled(f"def tail(x, y):\n    return {fold_tail(tail, 'x', 'y', number_code, mapping_code)}\n")
