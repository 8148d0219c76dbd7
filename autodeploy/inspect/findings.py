"""An inspection as plain values, for `--json`. docs/guide/inspect.md lists the fields."""

from dataclasses import asdict
from typing import Any

from autodeploy.inspect.answer import Answer
from autodeploy.inspect.difference import Hunk
from autodeploy.inspect.inspection import Inspection
from autodeploy.inspect.listing import Entry, listing
from autodeploy.inspect.profile import Profile

_NODE_FIELDS = "name", "op", "type", "inputs", "module", "weight_format", "graph", "code", "body"


def _node(entry: Entry) -> dict[str, Any]:
    return {name: getattr(entry, name) for name in _NODE_FIELDS}


def graph_after(graph: str, name: str, entries: list[Entry]) -> dict[str, Any]:
    return {"graph": graph, "pass": name, "nodes": list(map(_node, entries))}


def graph_difference(graph: str, name: str, hunks: list[Hunk]) -> dict[str, Any]:
    changes = [change for hunk in hunks for change in hunk.changes]
    return {
        "graph": graph,
        "pass": name,
        "removed": [_node(entry) | {"successor": successor} for sign, entry, successor in changes if sign == "-"],
        "added": [_node(entry) for sign, entry, _ in changes if sign == "+"],
    }


def findings(inspection: Inspection, answer: Answer | None, profile: Profile | None) -> dict[str, Any]:
    return {
        "model": inspection.model,
        "adapter": inspection.adapter,
        "draft": inspection.draft,
        "passes": [entry._asdict() for entry in inspection.report],
        "captured": inspection.captured,
        "keys": {role: remapping._asdict() for role, remapping in inspection.remappings.items()},
        "fallbacks": inspection.fallbacks,
        "steps": {name: list(map(_node, listing(module))) for name, module in inspection.steps.items()},
        "answer": asdict(answer) if answer else None,
        "profile": asdict(profile) if profile else None,
    }
