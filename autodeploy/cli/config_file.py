"""Reads a YAML file of flags, in vLLM's form: each key is a flag's name without its dashes."""

import argparse
import json
import re
from collections.abc import Mapping
from pathlib import Path

import yaml

from autodeploy.base.flag_values import flag_of, json_or_text
from autodeploy.base.validation import meant_name

_MAX_BYTES = 2**20
_MAX_JSON_PIECES = 2**17  # Aliases can repeat a small file into a huge value.
_NULL = "tag:yaml.org,2002:null"


class _Loader(yaml.SafeLoader):
    """It reads 1e6 as a number, as JSON and YAML 1.2 do."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    """As nodes, which know their lines and keep their text: a key such as 0123 or a name such as 1.10 is no number."""
    with path.open("rb") as file:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"{path} is over the limit of {_MAX_BYTES:,} bytes for --config")
        try:
            root = yaml.compose(file, _Loader)
        except (yaml.YAMLError, RecursionError) as error:
            raise ValueError(f"{path} is not valid YAML in UTF-8: {' '.join(str(error).split())}") from None
    if root is None or root.tag == _NULL:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} must hold a flag and its value on each line, such as 'port: 8000'")
    return root.value


def _as_json(node: yaml.Node) -> str:
    pieces = []
    try:
        for piece in json.JSONEncoder(default=str).iterencode(_Loader("").construct_document(node)):
            pieces.append(piece)
            if len(pieces) > _MAX_JSON_PIECES:
                raise ValueError("it is too large")
    except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"is nothing that JSON can hold: {' '.join(str(error).split())}") from None
    return "".join(pieces)


def _text(node: yaml.Node, action: argparse.Action) -> str:
    """One value, checked here so that its error can name the line."""
    if isinstance(node, yaml.ScalarNode):
        if not node.tag.startswith("tag:yaml.org,2002:"):
            raise ValueError(f"starts with {node.tag[0]!r}, which YAML takes for a tag: put it in quotes")
        text = node.value
    elif action.metavar == "JSON" or action.type is json_or_text:
        text = _as_json(node)
    else:
        raise ValueError("takes one value, not a list or a map")
    try:
        value = action.type(text) if callable(action.type) else text
    except argparse.ArgumentTypeError as error:
        raise ValueError(str(error)) from None
    except ValueError:
        raise ValueError(f"cannot be {text!r:.80}") from None
    if action.choices is not None and value not in action.choices:
        raise ValueError(f"must be one of {', '.join(action.choices)}; got {text!r:.80}")
    return text


def _switched(flag: str, node: yaml.Node, action: argparse.Action) -> list[str]:
    is_on = _Loader.bool_values.get(node.value.lower()) if isinstance(node, yaml.ScalarNode) else None
    if is_on is None:
        raise ValueError("must be true or false")
    if is_on:
        return [flag]
    opposite = f"--{flag.removeprefix('--no-')}" if flag.startswith("--no-") else f"--no-{flag.removeprefix('--')}"
    return [opposite] if opposite in action.option_strings else []


def _words(flag: str, node: yaml.Node, action: argparse.Action) -> list[str]:
    if node.tag == _NULL:
        if flag == "--api-key":  # An unfilled template, or a key that starts with "#", must not open the server.
            raise ValueError("has no value: put the key in quotes, or remove the line")
        return []
    if action.nargs == 0:
        return _switched(flag, node, action)
    is_repeated = isinstance(action, argparse._AppendAction)
    is_list = isinstance(node, yaml.SequenceNode) and (is_repeated or action.nargs == "+")
    texts = [_text(item, action) for item in (node.value if is_list else [node])]
    return [f"{flag}={text}" for text in texts] if is_repeated or len(texts) < 2 else [flag, *texts]


def flags_in(path: Path, actions: Mapping[str, argparse.Action]) -> dict[argparse.Action, list[str]]:
    """The words of a command line, for each action that the file sets. `actions` are the command's, by their flags."""
    known = [
        flag.removeprefix("--") for flag in actions if flag.startswith("--") and flag not in ("--config", "--help")
    ]
    found: dict[argparse.Action, list[str]] = {}
    for key, node in _entries(path):
        place = f"{path}, line {key.start_mark.line + 1}"
        name = key.value.lstrip("-").replace("_", "-") if isinstance(key, yaml.ScalarNode) else ""
        if name not in known:
            meant = meant_name(name, (each.replace("-", "_") for each in known))
            hint = f"Did you mean {meant.replace('_', '-')!r}?" if meant else "--help lists the flags."
            raise ValueError(f"{place}: {name!r:.80} is no flag of this command. {hint}")
        if (action := actions[flag_of(name)]) in found:
            raise ValueError(f"{place}: {name} is set on an earlier line too")
        try:
            found[action] = _words(flag_of(name), node, action)
        except ValueError as error:
            raise ValueError(f"{place}: {name} {error}") from None
    return found
