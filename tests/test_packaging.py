import json
import platform
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from autodeploy import SamplingParams
from autodeploy.kernels import native
from benchmarks.lib.served import served
from tests.paths import ROOT, TEST_DATA
from tests.tiers import thorough


def output(*command, cwd):
    return subprocess.check_output(list(map(str, command)), cwd=cwd, text=True)


def installed(wheel, folder):
    """The new environment borrows this one's dependencies, but not the hook that makes the checkout importable."""
    output(sys.executable, "-m", "venv", "env", cwd=folder)
    output("env/bin/pip", "install", "-q", "--no-deps", wheel, cwd=folder)
    [packages] = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return packages


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
@pytest.mark.parametrize("compiles_kernels", [False, thorough(True)])
def test_a_wheel_built_from_a_git_url_runs_outside_the_checkout(tmp_path, tiny, tiny_draft, compiles_kernels):
    repository = tmp_path / "repository"
    for name in output("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Snapshot"]):
        output("git", *command, cwd=repository)
    setting = "cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0" if compiles_kernels else "wheel.cmake=false"
    url = f"git+{repository.as_uri()}"
    output(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", f"--config-settings={setting}", url, cwd=tmp_path)
    shutil.rmtree(repository)
    [wheel] = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert len(names) == len(set(names))
    assert {"autodeploy/kernels/cuda/acceptance.cu", "autodeploy/kernels/common/verify_tree.h"} <= set(names)
    assert {"autodeploy/transformers_asd/custom_generate/generate.py", "autodeploy/inspect/page.html"} <= set(names)
    assert {name.split("/")[0].split("-")[0] for name in names} == {"autodeploy"}

    packages = installed(wheel, tmp_path)
    if not compiles_kernels:
        libraries = "autodeploy/kernels/lib"
        shutil.copytree(Path(sysconfig.get_path("platlib"), libraries), packages / libraries)
    assert str(packages) in output(
        "env/bin/python", "-c", "from autodeploy.kernels import ops; print(ops)", cwd=tmp_path
    )
    command, engine = tmp_path / "env/bin/autodeploy", [tiny, "--draft", tiny_draft, "--draft-len", 3]
    (tmp_path / "prompts").write_text("hello")
    answer = json.loads(output(command, "generate", *engine, "--prompts=prompts", "--max-tokens=30", cwd=tmp_path))
    assert answer["metrics"]["accepted"] > 0
    assert "recognise_attention" in output(command, "inspect", *engine, cwd=tmp_path)
    if compiles_kernels:
        assert json.loads(output(command, "check", *engine, "--json", cwd=tmp_path))["passed"]
        gguf = TEST_DATA / "quantized/gguf/llama3.gguf"
        request = gguf, "--prompts=prompts", "--raw", "--max-tokens=8"
        assert json.loads(output(command, "generate", *request, cwd=tmp_path))["token_ids"]
    with served(*engine, command=[command], cwd=tmp_path) as server:
        body = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 30, "temperature": 0}
        assert server.ask("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"] == answer["text"]


@pytest.mark.thorough
@pytest.mark.timeout(1800)
def test_the_portable_wheel_serves_the_same_chat_without_a_compiler(tmp_path, tiny, tiny_draft, plain):
    output(ROOT / "deploy/build-wheel.sh", "dist", cwd=tmp_path)
    [wheel] = tmp_path.glob(f"dist/*-py3-none-manylinux_2_28_{platform.machine()}.whl")
    installed(wheel, tmp_path)
    question = "from autodeploy.kernels import native; print(*native.supported_isas())"
    assert output("env/bin/python", "-c", question, cwd=tmp_path).split() == native.supported_isas()
    environment = {"PATH": str(tmp_path / "env/bin"), "HOME": str(tmp_path)}
    messages = [{"role": "user", "content": "hello"}]
    [expected] = plain.chat(messages, SamplingParams(max_tokens=30, temperature=0.8, seed=1))[0].outputs
    with served(tiny, "--draft", tiny_draft, command=["autodeploy"], cwd=tmp_path, env=environment) as server:
        body = {"messages": messages, "max_tokens": 30, "temperature": 0.8, "seed": 1, "return_token_ids": True}
        assert server.ask("/v1/chat/completions", body)[1]["choices"][0]["token_ids"] == expected.token_ids
