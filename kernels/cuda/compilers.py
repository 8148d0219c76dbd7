"""Compiles CUDA device code to a cubin: with NVRTC, which torch's CUDA wheels bring, or without it with nvcc."""

import importlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

_FLAGS = ("--std=c++20", "--fmad=false")
_LEAST_VERSION = 12  # The first with C++20.


class CompilerError(RuntimeError):
    """No compiler will do, or one has refused a source."""


class Nvrtc:
    name = "NVRTC"

    def __init__(self) -> None:
        """Raises an `ImportError` without NVIDIA's bindings, and a `RuntimeError` if they find no library."""
        self._api: Any = importlib.import_module("cuda.bindings.nvrtc")
        self.version = tuple(self._call("nvrtcVersion"))

    def compile(self, source: Path, architecture: str) -> bytes:
        [program] = self._call("nvrtcCreateProgram", source.read_bytes(), os.fsencode(source), 0, [], [])
        try:
            flags = [*_FLAGS, f"--gpu-architecture={architecture}", f"--include-path={source.parent}"]
            [status] = self._api.nvrtcCompileProgram(program, len(flags), list(map(os.fsencode, flags)))
            if status:
                log = self._read("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
                raise CompilerError(f"NVRTC could not compile {source.name} for {architecture}: {log}")
            return self._read("CUBIN", program)
        finally:
            self._call("nvrtcDestroyProgram", program)

    def _read(self, part: str, program: Any) -> bytes:
        [size] = self._call(f"nvrtcGet{part}Size", program)
        self._call(f"nvrtcGet{part}", program, buffer := bytearray(size))
        return bytes(buffer)

    def _call(self, function: str, *args: Any) -> list[Any]:
        status, *results = getattr(self._api, function)(*args)
        if status:
            raise CompilerError(f"{function} failed with {status.name}")
        return results


class Nvcc:
    name = "nvcc"

    def __init__(self, path: str) -> None:
        self._path = path
        release = re.search(r"release (\d+)\.(\d+)", self._run("--version").stdout)
        self.version = tuple(map(int, release.groups())) if release else (0, 0)

    def compile(self, source: Path, architecture: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            cubin = Path(folder, "kernels.cubin")
            done = self._run(*_FLAGS, "--cubin", f"--gpu-architecture={architecture}", str(source), "-o", str(cubin))
            if done.returncode:
                raise CompilerError(f"{self._path} could not compile {source.name} for {architecture}: {done.stderr}")
            return cubin.read_bytes()

    def _run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([self._path, *arguments], capture_output=True, text=True)


def find_nvcc() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    folders = [*(f"{home}/bin" for home in homes if home), os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def find_compiler(driver_version: int | None = None) -> Nvrtc | Nvcc:
    """`driver_version` is the major version of CUDA that the driver runs, which loads no cubin of a later one."""
    compiler: Nvrtc | Nvcc
    try:
        compiler = Nvrtc()
    except (ImportError, RuntimeError, OSError):
        if (nvcc := find_nvcc()) is None:
            raise CompilerError(
                "the CUDA ops are compiled at first use, and neither NVRTC nor nvcc was found; "
                "`pip install cuda-bindings nvidia-cuda-nvrtc` brings the first"
            ) from None
        compiler = Nvcc(nvcc)
    found = "{} is of CUDA {}.{}".format(compiler.name, *compiler.version)
    if compiler.version[0] < _LEAST_VERSION:
        raise CompilerError(f"{found}, and the CUDA ops need {_LEAST_VERSION} or later")
    if driver_version is not None and compiler.version[0] > driver_version:
        raise CompilerError(f"{found}, and the driver runs only CUDA {driver_version}")
    return compiler
