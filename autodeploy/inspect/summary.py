"""An inspection as text."""

import re
from collections import Counter
from collections.abc import Iterator

from autodeploy.factories.checkpoint.keymap import Remapping
from autodeploy.inspect.inspection import Inspection


def _folded(key: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", key)


def remapping_lines(remapping: Remapping) -> Iterator[str]:
    rules, names, tied = remapping
    if names:
        yield f"{sum(key == name for key, name in names.items())} of {len(names)} keys keep their names"
        moved = Counter((_folded(key), name and _folded(name)) for key, name in names.items() if key != name)
        for (key, name), count in moved.items():
            yield f"{key} -> {name or 'not loaded'}" + (f" ({count} keys)" if count > 1 else "")
    else:
        yield "The checkpoint is not at hand. " + ("These rules would apply:" if rules else "No rule would apply.")
        yield from (f"{source} -> {target}" for source, target in rules)
    yield from (f"tied: {' = '.join(group)}" for group in tied)


def escaped(line: str) -> str:
    """Escapes control characters, so that a checkpoint's keys cannot control the terminal."""
    return line if line.isprintable() else line.encode("unicode_escape").decode()


def summary_lines(inspection: Inspection) -> list[str]:
    lines = [inspection.title, "", f"{'Graph':<13}{'Pass':<25}{'Matches':>8}{'ms':>9}"]
    for graph, name, matches, seconds, is_cached in inspection.report:
        note = "  (cached)" if is_cached else ""
        lines.append(f"{graph:<13}{name:<25}{matches:>8}{seconds * 1e3:>9.1f}{note}")
    lines += ["", f"Captured: {', '.join(inspection.captured) or 'nothing'}"]
    for role, remapping in inspection.remappings.items():
        lines += ["", f"Keys of the {role}:", *(f"  {line}" for line in remapping_lines(remapping))]
    lines.append("")
    for name, op_names in inspection.fallbacks.items():
        lines.append(f"Left on ATen in {name}: {', '.join(op_names) or 'nothing'}")
    return lines
