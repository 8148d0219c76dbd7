"""The rules of docs/internals/layout.md. Tools that check imports misread the three sibling folders."""

import ast
import re
from collections import Counter

import pytest

from autodeploy.transforms import pipeline
from tests.paths import ROOT

SIBLINGS = "kernels", "factories", "transforms"
# A part of a package imports only from the rows above its own.
LAYERS = {
    "autodeploy": [
        {"kernels"},
        {"base"},
        {"grammar"},
        {"core"},
        {"chat"},
        {"text"},
        {"factories", "transforms", "runtime"},
        {"compiler", "compat"},
        {"llm"},
        {"__init__", "serve", "train", "inspect", "export", "transformers_asd", "trl"},
        {"scale", "check"},
        {"cli", "testing"},
        {"__main__"},
    ],
    "autodeploy.factories": [{"checkpoint"}, {"base"}, {"target"}, {"updates"}, {"drafters"}, {"__init__"}],
    "autodeploy.transforms": [
        {"ir"},
        {"prepare", "recognise", "lower", "fuse", "weights", "adapters"},
        {"parallel", "cache"},
        {"step"},
        {"pipeline", "serialise"},
        {"settings"},
        {"__init__"},
    ],
    "benchmarks": [{"lib"}, {"cpu", "serving", "quality", "paced"}, {"gpu_check"}, {"__init__"}],
}
# The packages that each may import, of those in this repository.
REACH = {"autodeploy": {"autodeploy"}, "benchmarks": {"autodeploy", "benchmarks", "examples"}}
# The folders of tests/ that stand for no folder of the sources.
NOT_MIRRORED = "data", "end_to_end", "release", "kernels/avx512_on_avx2", "runtime/sampling", "scale/loopback_only"
# Where each library's private names are gathered.
PRIVATE_NAMES = (
    "kernels/private_torch.py",
    "autodeploy/base/private_transformers.py",
    "autodeploy/scale/private_ray.py",
    "factories/checkpoint/gguf/header.py",
)
MOST_FILES_IN_A_FOLDER = 25
MOST_LINES_IN_CORE = 2000


def files(*folders, suffixes=(".py",)):
    """Paths from the root. The links inside autodeploy/ are not followed."""
    found = (file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in suffixes)
    return [file.relative_to(ROOT) for file in found if file.resolve() == file]


def module_of(file):
    name = ".".join(file.with_suffix("").parts)
    return f"autodeploy.{name}" if file.parts[0] in SIBLINGS else name


def imports(source):
    """The dotted names that a source imports, anywhere in it."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def part_of(package, name):
    """The part of the package that holds a dotted name, if any does. What it exports counts as `__init__`."""
    if not f"{name}.".startswith(f"{package}."):
        return None
    part = f"{name}.".removeprefix(f"{package}.").partition(".")[0]
    return part if any(part in layer for layer in LAYERS[package]) else "__init__"


def is_allowed(module, name):
    if name.partition(".")[0] in {"", "tests", "examples", *SIBLINGS, *REACH} - REACH[module.partition(".")[0]]:
        return False
    for package, layers in LAYERS.items():
        importer, imported = part_of(package, module), part_of(package, name)
        if importer and imported and importer != imported:
            [level] = [number for number, layer in enumerate(layers) if importer in layer]
            return any(imported in layer for layer in layers[:level])
    return True


def test_each_folder_imports_only_those_below_it():
    sources = {module_of(file): (ROOT / file).read_text() for file in files("autodeploy", "benchmarks", *SIBLINGS)}
    for package, layers in LAYERS.items():
        inside = (module.removeprefix(f"{package}.") for module in sources if module.startswith(f"{package}."))
        assert {module.partition(".")[0] for module in inside} == set().union(*layers)
    imported = [(module, name) for module, source in sources.items() for name in imports(source)]
    assert [pair for pair in imported if not is_allowed(*pair)] == []


@pytest.mark.parametrize(
    "source",
    [
        "from autodeploy.runtime.engine import Engine",
        "def f():\n    from autodeploy import LLM",
        "from autodeploy import factories",
        "import autodeploy",
        "from ..runtime import engine",
        "from tests.models import SMALL",
        "from benchmarks.lib import tables",
        "from autodeploy.transforms.fuse.qkv import fuse_qkv",
        "from autodeploy.transforms import pipeline",
    ],
)
def test_a_breach_is_seen(source):
    [name] = imports(source)
    assert not is_allowed("autodeploy.transforms.recognise.rope", name)


def test_a_pass_lies_in_the_folder_of_its_stage():
    for function in (*pipeline.STRUCTURE, *pipeline.WEIGHTS, *pipeline.CACHE, *pipeline.GPU):
        stage, file = function.__module__.removeprefix("autodeploy.transforms.").split(".")
        verb = function.__name__.partition("_")[0]
        assert stage != "ir" and function.__name__.count(file) == 1
        assert stage == verb or not (ROOT / "transforms" / verb).is_dir()


def test_what_drafters_share_imports_no_method():
    shared = [file for file in files("factories/drafters") if "methods" not in file.parts]
    names = [name for file in shared for name in imports((ROOT / file).read_text())]
    assert names and not [name for name in names if ".drafters.methods." in name]


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def foreign_private_names(source, defined):
    """Those that a source imports, and the attributes that it reads although no source of ours defines them."""
    foreign = (name for name in imports(source) if not name.startswith("autodeploy."))
    yield from (name for name in foreign if any(map(is_private, name.split("."))))
    for node in ast.walk(ast.parse(source)):
        is_read = isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "aten", "argparse", "os")
        if is_read and is_private(node.attr) and node.attr not in defined:
            yield node.attr


def test_other_libraries_private_names_are_gathered():
    sources = {file.as_posix(): (ROOT / file).read_text() for file in files("autodeploy", *SIBLINGS)}
    gathered = [sources.pop(file) for file in PRIVATE_NAMES]
    defined = {"_replace", "_asdict", "_fields", "_field_defaults", "_make"}  # A named tuple's.
    defined |= set(re.findall(r"(?:def |self\.|^ +(?=\w+[: ]))(_\w+)", "\n".join(sources.values()), re.MULTILINE))
    assert all(list(foreign_private_names(source, defined)) for source in gathered)
    assert [(file, name) for file, source in sources.items() for name in foreign_private_names(source, defined)] == []


def test_folders_stay_small():
    folders = "autodeploy", "factories", "transforms", "benchmarks", "docs", "examples", "tests"
    counts = Counter(file.parent for file in files(*folders, suffixes=(".py", ".md")))
    assert max(counts.values()) <= MOST_FILES_IN_A_FOLDER, counts.most_common(1)
    assert sum(len((ROOT / file).read_text().splitlines()) for file in files("autodeploy/core")) < MOST_LINES_IN_CORE


def test_tests_mirror_the_sources():
    folders = {file.parent.relative_to("tests").as_posix() for file in files("tests")}
    mirrors = {folder for folder in folders if not folder.startswith(NOT_MIRRORED)}
    assert {
        folder for folder in mirrors if not any((base / folder).is_dir() for base in (ROOT, ROOT / "autodeploy"))
    } == set()
