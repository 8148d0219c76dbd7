"""Takes an option under another of its names."""

import dataclasses
from collections.abc import Mapping
from typing import Any


def field_names(config: type) -> list[str]:
    return [field.name for field in dataclasses.fields(config)]


def set_once(options: dict[str, Any], name: str, value: Any, alias: str) -> None:
    if options.setdefault(name, value) != value:
        raise ValueError(f"{alias} and {name} are the same setting, and they disagree: give only one")


def rename(options: dict[str, Any], names: Mapping[str, str]) -> None:
    for alias in names.keys() & options.keys():
        set_once(options, names[alias], options.pop(alias), alias)
