"""Makes requests from an SDK's types: one for each field, each member of a union and each literal value."""

import functools
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, Required, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

_MOST_LITERALS = 8  # Longer lists are of models' names.
_TOOLS_WITH_SCHEMAS = "function", "custom", "namespace", "tool_search"
_PLAIN = {int: [1], float: [0.5], bool: [True, False], object: [{}], Any: [{}]}


class Example(NamedTuple):
    value: Any
    path: tuple[
        str, ...
    ] = ()  # The fields down to what it is an example of, with the `type` of each object on the way.
    word: str | None = None  # The text at the end of that path, if any text will do.


@functools.cache
def _fields(kind):
    return get_type_hints(kind, include_extras=True)


def _is_required(hint):
    return get_origin(hint) is Required or (get_origin(hint) is typing.Annotated and _is_required(get_args(hint)[0]))


def _objects(kind, held_as, above, seen):
    fields = _fields(kind)
    needed = [name for name, hint in fields.items() if _is_required(hint) or name == "type"]
    least = {name: next(examples(fields[name], name, seen=None)).value for name in needed}
    tag = tuple(value for name, value in least.items() if name in ("type", "role") and isinstance(value, str))
    yield Example(least, tag)
    place = kind, above if above and "role" in _fields(above) else None
    is_skipped_whole = held_as in ("tools", "definition") and tag and tag[0] not in _TOOLS_WITH_SCHEMAS
    if seen is None or place in seen or is_skipped_whole:
        return
    seen.add(place)
    for name, hint in fields.items():
        for value, path, word in examples(hint, name, kind, seen=seen):
            yield Example(least | {name: value}, (*tag, name, *path), word)


def examples(hint, name="", above=None, *, seen):
    """An object's fields are varied once, and a block's once for each role. `seen` records that; None varies none."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Required, NotRequired, typing.Annotated):
        yield from examples(arguments[0], name, above, seen=seen)
    elif origin in (typing.Union, types.UnionType):
        for member in arguments:
            yield from examples(member, name, above, seen=seen)
    elif origin is typing.Literal:
        yield from map(Example, arguments[:_MOST_LITERALS])
    elif is_typeddict(hint):
        yield from _objects(hint, name, above, seen)
    elif hint is str:
        yield Example(f"word_{name}", word=f"word_{name}")
    elif hint in _PLAIN:
        yield from map(Example, _PLAIN[hint])
    elif isinstance(origin, type) and issubclass(origin, Mapping):
        yield Example({})
    elif origin in (list, Iterable, Sequence):
        for example in examples(arguments[0], name, above, seen=seen):
            yield example._replace(value=[example.value])
    # What remains is None, a file that the SDK encodes, or a class of its answers that it turns into one of these.
