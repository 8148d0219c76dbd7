"""The manual's examples run, with tiny models in place of those that they name, and its links lead somewhere."""

import contextlib
import importlib.util
import re
import shlex
import subprocess
import sys

import pytest
import torch
import transformers

import autodeploy
from autodeploy.cli.main import _parser, main
from benchmarks.lib.served import served
from tests.adapters import save_adapter
from tests.factories.drafters.heads.made import EMBEDDING, eagle3
from tests.factories.drafters.methods.mtp.assistants import save_gemma
from tests.factories.drafters.methods.mtp.made import save_with_head
from tests.llava import picture, save_llava
from tests.models import save_noisy_copy
from tests.paths import ROOT
from tests.scale.ray_processes import ray_environment, ray_timeout, run_with_ray
from tests.train.runs import save_teacher

MANUAL = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))}
PAGES = MANUAL | {name: ROOT / name for name in ("CONTRIBUTING.md", "CHANGELOG.md")}
# Benchmarks run the agents, and their server, whose context is too long for a tiny model.
OTHER_PROGRAMS = "export", "claude", "codex", "opencode", "python"
AGENTS_MODEL = "HuggingFaceTB/SmolLM3-3B"


def blocks(name, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[name].read_text(), re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in found if language in languages]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    target, llava = save_teacher(tmp_path_factory.mktemp("target")), tmp_path_factory.mktemp("llava")
    save_llava(llava)
    return {
        "HuggingFaceTB/SmolLM2-1.7B-Instruct": str(target),
        "HuggingFaceTB/SmolLM2-135M-Instruct": str(save_noisy_copy(target, tmp_path_factory.mktemp("small"))),
        "llava-hf/llava-1.5-7b-hf": str(llava),
        "minutes=30": "max_data_tokens=600, max_answer_tokens=16, epochs=1",
    }


def mtp_stand_ins(folder):
    save_with_head(qwen := folder / "qwen")
    save_gemma(gemma := folder / "gemma")
    folders = {"google/gemma-4-E2B-it-assistant": gemma / "assistant", "google/gemma-4-E2B-it": gemma}
    return {name: str(place) for name, place in (folders | {"Qwen/Qwen3.5-0.8B": qwen, "my/fine-tune": qwen}).items()}


def free_names(page, target, head):
    """What the shorter examples leave to the reader."""
    ids = torch.tensor([[1, 2, 3, 1, 2]])
    names = {"autodeploy": autodeploy, "LLM": autodeploy.LLM, "torch": torch, "picture": picture(0), "path": head}
    names |= {"model": target, "name": target, "drafter": target, "my_pass": lambda module, context, divisor: 0}
    names |= {"ids": ids, "input_ids": ids, "mask": ids > 0, "loss_mask": ids > 0, "features": torch.zeros(1, 5, 192)}
    if page == "sampling.md":
        model = transformers.AutoModelForCausalLM.from_pretrained(target)
        names |= {"model": model, "draft": model, "inputs": {"input_ids": ids, "max_new_tokens": 8}}
    return names


@ray_timeout
@pytest.mark.parametrize("page", [name for name in MANUAL if blocks(name, "python", "sh")])
def test_the_examples_run(page, stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.jsonl").write_text("".join(f'"Question {number}"\n' for number in range(40)))
    (tmp_path / "requests.jsonl").write_text(blocks("batch.md", "json")[0][1])
    names = free_names(
        page, stand_ins["HuggingFaceTB/SmolLM2-1.7B-Instruct"], eagle3(extra=EMBEDDING).save(tmp_path / "made")
    )
    swaps = stand_ins | (mtp_stand_ins(tmp_path) if page == "mtp.md" else {})
    if page == "adapters.md":
        save_adapter(names["model"], tmp_path / "sql-lora")
    if page == "tools.md":  # Its prompt is longer than a tiny model's context.
        swaps = {}
    with contextlib.ExitStack() as servers:
        for language, code in blocks(page, "python", "sh"):
            for old, new in swaps.items():
                code = code.replace(old, new)
            if "import ray" in code:  # Ray takes over the process that starts it.
                with ray_environment(tmp_path) as environment:
                    run_with_ray([sys.executable, "-c", code], env=environment)
            elif language == "python":
                exec(compile(code, page, "exec"), names)
            lines = code.replace("\\\n", "").splitlines() if language == "sh" else []
            for words in (shlex.split(line, comments=True) for line in lines):
                if words[0] in OTHER_PROGRAMS:
                    continue
                if AGENTS_MODEL in words:
                    _parser().parse_args(words[1:])
                elif words[0] == "make":
                    subprocess.run(["make", "--dry-run", *words[1:]], cwd=ROOT, check=True, capture_output=True)
                elif words[1] != "serve":
                    assert main(words[1:]) == 0
                else:
                    swaps["http://127.0.0.1:8000"] = servers.enter_context(served(*words[2:])).url
    for engine in (value for value in names.values() if isinstance(value, names["LLM"])):
        engine.shutdown()


def test_every_command_has_a_synopsis_whose_flags_exist():
    commands = next(action.choices for action in _parser()._actions if action.dest == "command")
    flags = {}
    for page in PAGES:
        for _, code in blocks(page, ""):
            for command, rest in re.findall(r"autodeploy ([\w-]+) +MODEL(.*)", code):
                flags.setdefault(command, set()).update(re.findall(r"--[a-z-]+", rest))
    assert flags.keys() == commands.keys()
    for command, named in flags.items():
        assert named, command
        assert named <= commands[command]._option_string_actions.keys(), command


def test_the_modules_that_are_run_exist():
    manual = "\n".join(page.read_text() for page in PAGES.values())
    modules = re.findall(r"python -m ((?:benchmarks|tests)[\w.]+)", manual)
    assert modules
    for module in modules:
        assert importlib.util.find_spec(module), module


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (path or PAGES[page].name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], (
                path,
                anchor,
            )


def test_the_map_names_every_folder_and_only_paths_that_exist():
    named = set(
        re.findall(r"`((?:autodeploy|factories|transforms|kernels|tests)/[\w/.]*)`", PAGES["layout.md"].read_text())
    )
    assert [path for path in named if not (ROOT / path).exists()] == []
    packages = (
        file.parent for name in ("autodeploy", "factories", "transforms") for file in ROOT.glob(f"{name}/*/__init__.py")
    )
    assert {f"{folder.relative_to(ROOT)}/" for folder in packages if not folder.is_symlink()} <= named
