"""The first rows of `gpu_check`: versions and, with `--gpu`, the GPU. It exits with the reason if that will not do."""

import importlib.metadata
import platform
import sys
import tomllib

import torch
from packaging.requirements import Requirement

from autodeploy.base.device import gpu_index, gpu_problem
from autodeploy.kernels.cuda.compilers import find_compiler
from autodeploy.kernels.cuda.driver import Driver
from benchmarks.gpu_check.run import ROOT
from benchmarks.gpu_check.section import report


def _installed(package: str) -> str:
    return next((found.version for found in importlib.metadata.distributions(name=package)), "missing")


def report_transformers() -> None:
    """No installation has checked its version. An older one refuses hybrids and some heads, on any device."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [wanted] = (requirement.specifier for requirement in map(Requirement, listed) if requirement.name == "transformers")
    version = _installed("transformers")
    report(
        "transformers", version, str(wanted), met=version != "missing" and wanted.contains(version, prereleases=True)
    )


def main(*, needs_gpu: bool) -> None:
    report("Python", platform.python_version())
    report("torch", f"{torch.__version__}, for CUDA {torch.version.cuda}" if torch.version.cuda else torch.__version__)
    report("triton", _installed("triton"))
    report_transformers()
    if not needs_gpu:
        return
    if problem := gpu_problem(index := gpu_index("cuda")):
        sys.exit(f"The GPU cannot be used: {problem}")
    compiler = find_compiler()
    report("CUDA ops", "{} {}.{}, on a driver for CUDA {}".format(compiler.name, *compiler.version, Driver().version()))
    gpu = torch.cuda.get_device_properties(index)
    size = f"{gpu.multi_processor_count} multiprocessors, {gpu.total_memory / 1e9:.0f} GB"
    report("GPU", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {size}")


if __name__ == "__main__":
    main(needs_gpu="--gpu" in sys.argv)
