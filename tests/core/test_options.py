"""One entry in the table of options is all that `LLM`, the command, `EngineArgs` and the docs need."""

import argparse
import dataclasses
import subprocess
import sys

import pytest

from autodeploy import LLM, EngineArgs
from autodeploy.cli.main import _parser
from autodeploy.cli.options import llm_options
from autodeploy.compat.options import engine_config
from autodeploy.core.config import OPTIONS, RUNNING
from autodeploy.core.option import SWITCH, option, options_of
from tests.core.options_page import PAGE, current_page
from tests.paths import ROOT

# The second is one that vllm_options.py refuses.
NEW_ENTRIES = '''
    max_widgets: int = option(4, integer(1, read=token_count), RUNNING, vllm="widget_limit", short_flag="-w")
    """The most [widgets](api.md) at once. More may follow."""
    enable_lora: bool = option(False, SWITCH, ("serve",))
    """Lets each request name an adapter."""
'''
WITH_ANOTHER_TABLE = """
import importlib.util, sys

class Finder:
    def find_spec(self, name, *_):
        return importlib.util.spec_from_file_location(name, sys.argv[1]) if name == "autodeploy.core.config" else None

sys.meta_path.insert(0, Finder())
from tests.core.test_options import check_the_new_entries
check_the_new_entries(sys.argv[2])
"""


def check_the_new_entries(model):
    def of_command(*words):
        return engine_config(model, llm_options(_parser().parse_args([*words, model])))

    assert engine_config(model, {}).max_widgets == 4
    assert engine_config(model, {"max_widgets": 5, "enable_lora": True}).max_widgets == 5
    with pytest.raises(ValueError, match="max_widgets must be an integer, at least 1"):
        LLM(model, widget_limit=0)

    for flag in ("--max-widgets", "--widget-limit", "-w"):
        assert of_command("chat", flag, "2k").max_widgets == 2000
    assert of_command("serve", "--enable-lora").enable_lora
    with pytest.raises(ValueError, match="--enable-lora must be False"):
        of_command("chat", "--enable-lora")

    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    assert "The most widgets at once (default: 4)" in " ".join(parser.format_help().split())
    args = parser.parse_args(["--model", model, "--widget-limit", "6", "--enable-lora"])
    with LLM.from_engine_args(EngineArgs.from_cli_args(args)) as llm:
        assert (llm.config.max_widgets, llm.config.enable_lora) == (6, True)
    assert {"max_widgets", "widget_limit"} <= {field.name for field in dataclasses.fields(EngineArgs)}

    row = "| `max_widgets` | `4` | The most [widgets](api.md) at once. More may follow. | `widget_limit` |"
    assert row in current_page()


def test_a_new_entry_reaches_the_engine_the_command_engine_args_and_the_docs(tiny, tmp_path):
    before, after = (ROOT / "autodeploy/core/config.py").read_text().split("    _: KW_ONLY\n")
    (table := tmp_path / "config.py").write_text(f"{before}    _: KW_ONLY{NEW_ENTRIES}{after}")
    subprocess.run([sys.executable, "-c", WITH_ANOTHER_TABLE, table, tiny], cwd=ROOT, check=True)


def test_the_page_of_options_is_current():
    assert PAGE.read_text() == current_page(), "Rewrite it with `.venv/bin/python -m tests.core.options_page`"


@dataclasses.dataclass
class Undescribed:
    quiet: bool = option(False, SWITCH, RUNNING)


@dataclasses.dataclass
class Undeclared:
    quiet: bool = False
    """Says less."""


@pytest.mark.parametrize("config", [Undescribed, Undeclared])
def test_half_an_entry_is_refused(config):
    with pytest.raises(TypeError, match=r"\.quiet must be an option\(\.\.\.\), with a docstring"):
        options_of(config)


def test_every_entry_names_commands_that_exist():
    commands = next(action.choices for action in _parser()._actions if action.dest == "command")
    assert {command for entry in OPTIONS for command in entry.commands} == commands.keys()
