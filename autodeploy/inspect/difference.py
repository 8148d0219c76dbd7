"""What a pass changed in a graph. Nodes keep their names, so they are matched by name and not by their place.

A node that has only moved is no change. Nor is one that only reads the successor of a node that was removed.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from autodeploy.inspect.listing import Entry
from autodeploy.transforms.ir.module_names import any_layer


class Change(NamedTuple):
    """An edited node is a removal, then an addition."""

    sign: str  # "-" or "+"
    entry: Entry
    successor: str | None = None  # What all the users of a removed node now read.

    def lines(self) -> list[str]:
        return [self.sign + line for line in self.entry.lines(f"now {self.successor}" if self.successor else "")]


class Hunk(NamedTuple):
    """The changes in one layer, or outside all of them."""

    title: str
    changes: list[Change]
    alike: list[str]  # The titles of the hunks that were folded into this one.


def _successors(before: list[Entry], after: dict[str, Entry]) -> dict[str, str]:
    found = defaultdict(set)
    for old in before:
        if (new := after.get(old.name)) and new.form == old.form:
            for source, successor in zip(old.inputs, new.inputs, strict=False):
                if source not in after:
                    found[source].add(successor)
    return {source: matches.pop() for source, matches in found.items() if len(matches) == 1}


def _changes(before: list[Entry], after: list[Entry]) -> Iterator[Change]:
    """Between two unchanged ops, what was removed comes first. Weights are no landmarks, since passes move them."""
    later = {entry.name: entry for entry in after}
    successors = _successors(before, later)
    unchanged = set()
    removed: dict[str, list[Change]] = {}  # Under the name of the landmark that they follow.
    gap = removed[""] = []
    for old in before:
        new = later.get(old.name)
        inputs = [successors.get(source, source) for source in old.inputs]
        if new and (new.form, new.inputs, new.body) == (old.form, inputs, old.body):
            unchanged.add(old.name)
            gap = gap if old.is_static else removed.setdefault(old.name, [])
        else:
            gap.append(Change("-", old, successors.get(old.name)))
    yield from removed[""]
    for new in after:
        yield from removed.get(new.name, ()) if new.name in unchanged else [Change("+", new)]


def difference(before: list[Entry], after: list[Entry]) -> list[Hunk]:
    hunks: dict[str, Hunk] = {}
    for change in _changes(before, after):
        title = ": ".join(filter(None, [change.entry.graph, change.entry.layer or "outside the layers"]))
        hunks.setdefault(title, Hunk(title, [], [])).changes.append(change)
    return list(hunks.values())


def folded(hunks: list[Hunk]) -> list[Hunk]:
    """Keeps the first of the hunks that differ only in the names of their nodes and weights."""
    firsts: dict[object, Hunk] = {}
    for hunk in hunks:
        kinds = [
            (sign, line.type if line.op == "stored" else line.form, len(line.body), any_layer(line.module))
            for sign, line, _ in hunk.changes
        ]
        if (key := (any_layer(hunk.title), *kinds)) in firsts:
            firsts[key].alike.append(hunk.title)
        else:
            firsts[key] = hunk._replace(alike=[])
    return list(firsts.values())


def difference_lines(hunks: list[Hunk]) -> list[str]:
    lines = []
    for title, changes, alike in hunks:
        others = f", and the same in {len(alike)} more layer{'s' * (len(alike) > 1)}" if alike else ""
        lines += [f"@@ {title}{others}", *(line for change in changes for line in change.lines())]
    return lines
