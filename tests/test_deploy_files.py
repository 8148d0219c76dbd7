"""The files in deploy/ fit the command and the build. Neither Docker nor systemd is needed."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest

from autodeploy.cli.main import _parser
from autodeploy.kernels.cache_folder import cache_folder
from autodeploy.serve import process
from tests.paths import ROOT

UNIT = (ROOT / "deploy/autodeploy.service").read_text()
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
WHEEL_SCRIPT = (ROOT / "deploy/build-wheel.sh").read_text()
STAGES = dict(re.findall(r"^FROM \S+ AS (\w+)\n(.*?)(?=^FROM|\Z)", DOCKERFILE, re.MULTILINE | re.DOTALL))


def setting(name):
    [value] = re.findall(rf"^{name}=(.*)", UNIT, re.MULTILINE)
    return value


def instruction(stage, name):
    [value] = re.findall(rf"^ *{name} (.*)", STAGES[stage], re.MULTILINE)
    return value


def test_the_units_command_reads_the_sample_config_and_has_time_to_drain():
    _, *words = shlex.split(setting("ExecStart").replace("/etc/autodeploy/", f"{ROOT}/deploy/"))
    args = _parser().parse_args(words)
    assert (args.command, args.host) == ("serve", "127.0.0.1") and args.model and args.draft
    longest_stop = args.drain_seconds + process._SECONDS_TO_SEND_ERRORS + process._SECONDS_FOR_THREADS
    assert int(setting("TimeoutStopSec")) > longest_stop


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd's tools")
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    unit = tmp_path / "autodeploy.service"
    unit.write_text(UNIT.replace("/opt/autodeploy/bin/autodeploy", sys.executable))
    verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (verdict.returncode, "autodeploy" in verdict.stderr) == (0, False), verdict.stderr


@pytest.mark.parametrize(("stage", "device"), [("cpu", None), ("gpu", "cuda")])
def test_an_image_serves_on_its_exposed_port_without_privileges(stage, device):
    program, *words = json.loads(instruction(stage, "ENTRYPOINT"))
    args = _parser().parse_args([*words, "some/model"])
    assert (program, args.command, args.device) == ("autodeploy", "serve", device)
    assert instruction("base", "EXPOSE") == str(args.port) and str(args.port) in instruction("base", "CMD")
    assert f"useradd --uid {instruction(stage, 'USER').partition(':')[0]} " in STAGES["base"]


def test_every_cache_lies_in_the_folder_that_is_kept(monkeypatch):
    kept = instruction("base", "VOLUME")
    assert kept == f"/var/cache/{setting('CacheDirectory')}"
    of_unit = dict(re.findall(r"^Environment=(\w+)=(.*)", UNIT, re.MULTILINE))
    assert of_unit == dict(re.findall(r"(\w+)=(/var\S+)", STAGES["base"]))
    assert all(folder.startswith(kept) for folder in of_unit.values())
    for name, folder in of_unit.items():
        monkeypatch.setenv(name, folder)
    assert cache_folder().is_relative_to(kept)


def test_the_images_get_all_that_the_wheel_is_built_from_and_the_tested_torch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {*project["tool"]["scikit-build"]["wheel"]["packages"].values(), project["project"]["readme"]}
    sent = set(re.findall(r"^!(.*)", (ROOT / "deploy/Dockerfile.dockerignore").read_text(), re.MULTILINE))
    needed |= set(re.findall(r"\bdeploy/[\w.-]+", DOCKERFILE.partition("FROM")[2] + WHEEL_SCRIPT))
    assert sent == needed | {"pyproject.toml", "CMakeLists.txt"}
    [version] = re.findall(r"^TORCH \?= .*?([\d.]+)$", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert f"ARG TORCH={version}\n" in DOCKERFILE
