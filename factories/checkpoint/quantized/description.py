"""Finds where a model's folder describes its quantisation."""

from collections.abc import Mapping
from typing import Any, Protocol

from autodeploy.base.errors import CheckpointError

_TEXT_CONFIGS = "decoder", "generator", "text_config"  # Where transformers looks for the language model's config.
_FIELDS = "quantization_config", "compression_config"
# The files that quantising tools write for their own loaders, and the method of one that names none.
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


class JsonFiles(Protocol):
    def has_file(self, name: str) -> bool: ...

    def read_json(self, name: str) -> dict[str, Any]: ...


def _in_config(fields: Mapping[str, Any], hf_overrides: Mapping[str, Any]) -> dict[str, Any] | None:
    sections = [{**fields, **hf_overrides}]
    for name in _TEXT_CONFIGS:
        layers = [source[name] for source in (fields, hf_overrides) if isinstance(source.get(name), Mapping)]
        sections.append({key: value for layer in layers for key, value in layer.items()})
    stated = next((section[field] for section in sections for field in _FIELDS if section.get(field)), None)
    if stated is not None and not isinstance(stated, dict):
        raise CheckpointError(f"quantization_config must be a JSON object; got {stated!r:.80}")
    return stated


def find_quantization_config(files: JsonFiles, hf_overrides: Mapping[str, Any]) -> dict[str, Any] | None:
    """That of config.json. A side file for the same method gives the keys that it leaves out."""
    config = _in_config(files.read_json("config.json"), hf_overrides)
    for name, method in _SIDE_FILES.items():
        if files.has_file(name):
            side = {"quant_method": method} | files.read_json(name)
            if config is None or config.get("quant_method") == side["quant_method"]:
                return side | (config or {})
    return config
