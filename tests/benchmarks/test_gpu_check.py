"""How `benchmarks.gpu_check` runs its sections. Scripts stand in for them."""

import argparse
import json
import os
import subprocess
import sys
import time

import pytest
import torch

from autodeploy import LLM, SamplingParams
from autodeploy.base.log import logger
from autodeploy.factories.checkpoint.gguf.blocks import BLOCK_TYPES
from autodeploy.kernels import ops
from autodeploy.runtime.gpu.cuda_graphs import Capturer
from autodeploy.transforms.ir.graph import calls
from benchmarks.gpu_check import run as gpu_check
from benchmarks.gpu_check import versions as gpu_versions
from benchmarks.gpu_check.random_codes import as_q4_k_m, has_more_bits
from benchmarks.gpu_check.run import Section
from benchmarks.gpu_check.section import section, watching_fallbacks
from benchmarks.gpu_check.thread_scaling import thread_counts
from benchmarks.lib.llama_8b import TINY, save_configs
from tests.runtime.gpu import run
from tests.runtime.gpu.emulation import EmulatedDevice

SCRIPT = """
import json, os, sys, time
from benchmarks.gpu_check.section import report, wait_for_turn

name = sys.argv[1]
if name == "ops":
    print(json.dumps({"checks": ["sound", "faulty", "endless"]}))
    print(json.dumps({"check": "sound", "outcome": "passed", "reason": ""}))
    print(json.dumps({"check": "faulty", "outcome": "failed", "reason": "Traceback\\nwrong bits"}))
wait_for_turn()
if name == "ops":
    time.sleep(600)
report(name, os.environ["AUTODEPLOY_TUNING_SECONDS"], met=True)
"""
EXTRA = {"slow": 999, "quick": 1}


def test_a_section_that_hangs_loses_neither_its_results_nor_the_later_sections(tmp_path, monkeypatch):
    (tmp_path / "section.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    shares = {"ops": 0, "decode": 1, "int4": 1}
    sections = {name: Section(("section", name), share, prepares=name != "ops") for name, share in shares.items()}
    sections |= {name: Section(("section", name), seconds, is_extra=True) for name, seconds in EXTRA.items()}
    finish = gpu_check.Child.finish  # No section's time is up before it has said what it has to.
    monkeypatch.setattr(gpu_check.Child, "finish", lambda child, end: child.is_ready.wait() and finish(child, end))
    for name, value in {"SECTIONS": sections, "BUILD": tmp_path, "_RESULTS": tmp_path / "results.jsonl"}.items():
        monkeypatch.setattr(gpu_check, name, value)
    args = argparse.Namespace(emulate=False, only="")
    gpu_check.run_sections(list(sections), args, gpu_check.Results(), time.monotonic() + 200)
    written = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert [(row["figure"], row["value"], row["met"]) for row in written if "figure" in row] == [
        ("faulty", "wrong bits", False),
        ("Checks: ops", "1 passed, 1 failed, 1 not run", False),
        ("ops", f"did not finish: see {os.path.relpath(tmp_path / 'ops.log')}", False),
        ("decode", "0", True),
        ("int4", "0", True),
        ("quick", "0", True),
        ("Skipped for lack of time", "pass --sections slow", None),
    ]


def test_the_sections_with_targets_fit_and_an_extra_engine_needs_time_to_prepare():
    first = [name for name, section in gpu_check.SECTIONS.items() if not section.is_extra]
    assert gpu_check._that_fit(first, 0.75 * gpu_check._GPU_SECONDS) == first
    assert gpu_check._that_fit(["engine", "eagle3", "cpu"], 100) == ["cpu"]
    assert gpu_check._that_fit(["engine", "eagle3", "cpu"], 160) == ["engine", "eagle3"]


def test_random_codes_reach_the_engine_as_those_of_a_q4_k_m_file(tmp_path):
    model, _ = save_configs(tmp_path, **TINY | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2})
    with as_q4_k_m():
        llm = LLM(model, skip_loading_weights=True, transforms={"check": False})
    names = {str(BLOCK_TYPES[name].format): name for name in ("Q4_K", "Q6_K")}
    products = [(names[node.args[2]], node.args[3]) for node in calls(llm.graphs["target"], ops.packed_linear)]
    assert [outputs for name, outputs in products if name == "Q6_K"] == [128, 256, 128]  # v, down and the logits.
    assert len(products) == 10 and sum(has_more_bits(layer, 32) for layer in range(32)) == 16
    assert len(llm.generate([1, 2], SamplingParams(max_tokens=3, ignore_eos=True))[0].outputs[0].token_ids) == 3


def test_an_option_that_is_dropped_anywhere_is_a_fallback():
    with watching_fallbacks((fallbacks := []).append):
        logger.warning("Attention does without %s.", "a tile")
        logger.warning("The KV cache is small.")
    assert fallbacks == ["Attention does without a tile."]


def fall_back(*_):
    Capturer(EmulatedDevice(0), enforce_eager=False, has_ranks=False).capture(torch.ones(1).item)


def test_a_failed_capture_fails_its_check_and_its_section(monkeypatch, capsys):
    monkeypatch.setitem(run.GROUPS, "engine", {"eager": fall_back})
    outcome, reason = run.run_one("eager", emulate=True)
    assert outcome == "failed" and "could not be captured" in reason
    assert "Traceback" in capsys.readouterr().err
    monkeypatch.setattr(sys, "argv", ["section", "--emulate"])
    with section(argparse.ArgumentParser()):
        fall_back()
    assert json.loads(capsys.readouterr().out)["met"] is False


@pytest.mark.thorough
def test_its_sections_need_none_of_the_packages_that_a_bare_machine_lacks():
    lacking = "gguf", "loky", "llguidance", "fastapi", "pydantic", "uvicorn"
    modules = {section.command[0] for section in gpu_check.SECTIONS.values()} | {"benchmarks.gpu_check.versions"}
    modules |= {"autodeploy.runtime.gpu.tuning", "autodeploy.compiler.region_check"}  # Start-up imports these late.
    script = f"import sys; sys.modules.update(dict.fromkeys({lacking})); import {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", script], cwd=gpu_check.ROOT, check=True)


@pytest.mark.parametrize(("version", "met"), [("5.17.0", False), ("missing", False), ("5.99.0.dev0", True)])
def test_a_transformers_that_is_too_old_is_named(monkeypatch, capsys, version, met):
    monkeypatch.setattr(gpu_versions, "_installed", lambda _: version)
    gpu_versions.report_transformers()
    assert json.loads(capsys.readouterr().out)["met"] is met


def test_threads_double_up_to_all_cores():
    assert [thread_counts(cores) for cores in (1, 2, 12)] == [[1], [1, 2], [1, 2, 4, 8, 12]]
