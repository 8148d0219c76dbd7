"""`python -m tests.core.options_page` rewrites the tables of docs/reference/options.md from core/config.py."""

import re

from autodeploy.cli.flags import spellings
from autodeploy.core.config import CACHE_OPTIONS, ENGINE_OPTIONS, EVERY_COMMAND, RUNNING
from tests.paths import ROOT

PAGE = ROOT / "docs/reference/options.md"
HEADER = "| Option | Default | Meaning | vLLM's name | Flags | Commands |", "|---|---|---|---|---|---|"


def code(value):
    return f"`{value!r}`".replace("'", '"')


def default(option):
    return option.shown_default or ("" if option.default is None else code(option.default))


def meaning(option):
    if not option.kind.choices:
        return option.description
    return f"{option.description} One of {', '.join(map(code, option.kind.choices))}."


def vllm_name(option):
    if option.vllm_values:
        changing = (value for value, ours in option.vllm_values.items() if ours != option.default)
        return ", ".join(f"`{option.vllm}={code(value)[1:]}" for value in changing)
    return f"`{option.vllm}`" if option.vllm else ""


def commands(option):
    if set(option.commands) == set(EVERY_COMMAND):
        return "All"
    if set(option.commands) >= set(RUNNING):
        return "All but " + ", ".join(f"`{name}`" for name in EVERY_COMMAND if name not in option.commands)
    return ", ".join(f"`{name}`" for name in option.commands)


def row(option):
    flags = ", ".join(f"`{flag}`" for flag in spellings(option)) if option.commands else ""
    cells = f"`{option.name}`", default(option), meaning(option), vllm_name(option), flags, commands(option)
    return f"| {' | '.join(cells)} |"


def current_page():
    """The page, with the table after each marker written afresh."""
    page = PAGE.read_text()
    for name, options in {"EngineConfig": ENGINE_OPTIONS, "KvCacheConfig": CACHE_OPTIONS}.items():
        marker = f"<!-- {name}: written by `python -m tests.core.options_page` -->\n\n"
        before, after = page.split(marker)
        table = "".join(f"{line}\n" for line in (*HEADER, *map(row, options)))
        page = before + marker + table + re.sub(r"\A(\|.*\n)*", "", after)
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
