"""Graph passes. These names are for writing your own; see docs/guide/extending.md."""

from autodeploy.transforms.ir.context import Context
from autodeploy.transforms.ir.edit import emit, replace
from autodeploy.transforms.ir.graph import arguments, calls, is_static, outputs, shape, weight_format
from autodeploy.transforms.ir.module_names import module_name

__all__ = [
    "Context",
    "arguments",
    "calls",
    "emit",
    "is_static",
    "module_name",
    "outputs",
    "replace",
    "shape",
    "weight_format",
]
