"""The folders' import rules, as docs/architecture.md gives them. Tools for this misread the three sibling folders."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SIBLINGS = "kernels", "factories", "transforms"
LAYERS = [
    {"kernels"},
    {"core"},
    {"factories", "transforms", "runtime"},
    {"compiler", "vllm_api"},
    {"llm"},
    {"__init__", "serve", "train", "inspect", "export", "transformers_asd"},
    {"scale", "check"},
    {"cli", "testing"},
    {"__main__"},
]


def imported(source):
    """The parts of the package that a source imports, anywhere in it. Its public names count as `__init__`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names = ["autodeploy.relative"] if node.level else [f"{node.module}.{own.name}" for own in node.names]
        else:
            names = [own.name for own in node.names] if isinstance(node, ast.Import) else []
        for package, part, *_ in (f"{name}.".split(".") for name in names):
            if package in ("tests", "benchmarks", "examples", *SIBLINGS) or part == "relative":
                yield f"{package}.{part}"
            elif package == "autodeploy":
                yield part if any(part in layer for layer in LAYERS) else "__init__"


def forbidden(part, source):
    [level] = [number for number, layer in enumerate(LAYERS) if part in layer]
    return set(imported(source)) - {part}.union(*LAYERS[:level])


def test_each_folder_imports_only_those_below_it():
    files = {file: file.relative_to(ROOT).parts[0] for name in SIBLINGS for file in (ROOT / name).rglob("*.py")}
    inner = (file for file in (ROOT / "autodeploy").rglob("*.py") if file.resolve() == file)
    files |= {file: file.relative_to(ROOT).parts[1].removesuffix(".py") for file in inner}
    assert set(files.values()) == set().union(*LAYERS)
    assert not {str(file): wrong for file, part in files.items() if (wrong := forbidden(part, file.read_text()))}


@pytest.mark.parametrize(
    "source",
    [
        "from autodeploy.runtime.engine import Engine",
        "def f():\n    from autodeploy import LLM",
        "from autodeploy import factories",
        "import autodeploy",
        "from ..runtime import engine",
        "from tests.models import SMALL",
    ],
)
def test_a_breach_is_seen(source):
    assert forbidden("transforms", source)
