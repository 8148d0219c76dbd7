"""Graph passes. These names are for writing your own; see docs/extending.md."""

from autodeploy.transforms.context import Context
from autodeploy.transforms.graph import arguments, calls, emit, is_static, outputs, replace, shape

__all__ = ["Context", "arguments", "calls", "emit", "is_static", "outputs", "replace", "shape"]
