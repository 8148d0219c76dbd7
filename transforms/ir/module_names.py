"""The name of the module that each node belongs to, such as `layers.3.self_attn.qkv`."""

import itertools
import re
from collections.abc import Iterable, Sequence

from torch.fx import Node

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def module_name(node: Node) -> str:
    """The path of the innermost module that computes the node, without leading `model.`s. Empty if there is none."""
    return node.meta.get("module", "")


def layer_name(name: str) -> str:
    """The name up to its first index, such as `layers.3`. Empty for a module outside the layers."""
    found = _INDEX.search(name)
    return name[: found.end()] if found else ""


def any_layer(name: str) -> str:
    """The name with a `*` for its layer's index."""
    return _INDEX.sub("*", name, count=1)


def shared_start(sequences: Sequence[list[str]]) -> list[str]:
    shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*sequences, strict=False))
    return [parts[0] for parts in shared]


def enclosing_name(nodes: Iterable[Node]) -> str:
    """The innermost module that holds all the nodes."""
    return ".".join(shared_start([module_name(node).split(".") for node in nodes]))


def _joined(siblings: list[str]) -> str:
    words = [name.split("_") for name in siblings]
    start, end = shared_start(words), shared_start([name_words[::-1] for name_words in words])
    middles = [name_words[len(start) : len(name_words) - len(end)] for name_words in words]
    if any(len(middle) != 1 or "." in middle[0] for middle in middles):
        return "+".join(siblings)
    separator = "" if all(len(word) == 1 for [word] in middles) else "_"
    return "_".join([*start, separator.join(word for [word] in middles)])


def fused_name(nodes: Sequence[Node]) -> str:
    """A name for one op that does the work of these: `q_proj`, `k_proj` and `v_proj` give `qkv`."""
    names = [module_name(node) for node in nodes]
    if len(set(map(layer_name, names)) - {""}) > 1:
        names = list(map(any_layer, names))
    paths = [name.split(".") for name in dict.fromkeys(names)]
    parent = shared_start(paths)
    if parent in paths:
        return ".".join(parent)
    return ".".join([*parent, _joined([".".join(path[len(parent) :]) for path in paths])])
