"""Finds where a model's folder describes its quantisation."""

from collections.abc import Mapping
from typing import Any, Protocol

# Where older folders describe their quantisation, and with which method.
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


class JsonFiles(Protocol):
    def has_file(self, name: str) -> bool: ...

    def read_json(self, name: str) -> dict[str, Any]: ...


def find_quantization_config(files: JsonFiles, hf_overrides: Mapping[str, Any]) -> dict[str, Any] | None:
    fields = {**files.read_json("config.json"), **hf_overrides}
    if stated := fields.get("quantization_config") or fields.get("compression_config"):
        return stated
    for name, method in _SIDE_FILES.items():
        if files.has_file(name):
            return {"quant_method": method} | files.read_json(name)
    return None
