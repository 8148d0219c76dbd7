"""Compiles the CUDA sources with nvcc, into a cache from which a stale or damaged library is rebuilt."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from autodeploy.kernels.cache_folder import cache_folder

SOURCE = Path(__file__).with_name("acceptance.cu")
_FLAGS = ("-std=c++20", "-O2", "-shared", "-Xcompiler", "-fPIC", "--fmad=false")


def find_nvcc() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    folders = [*(f"{home}/bin" for home in homes if home), os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _staging_folder(folder: Path) -> Path:
    """The cache's folder, or a temporary one if that cannot be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(dir=folder))
    except OSError:
        return Path(tempfile.mkdtemp(dir=tempfile.mkdtemp()))


def library_for(architecture: str) -> Path:
    """The library for an architecture such as "sm_90". Its name ends with the checksum of its contents."""
    headers = sorted((SOURCE.parents[1] / "common").glob("*.h"))
    recipe = b"".join(file.read_bytes() for file in (SOURCE, *headers)) + repr(_FLAGS).encode()
    stem = f"cuda-{architecture}-{_digest(recipe)}"
    for file in cache_folder().glob(f"{stem}-*.so"):
        if file.stem == f"{stem}-{_digest(file.read_bytes())}":
            return file

    if (nvcc := find_nvcc()) is None:
        raise FileNotFoundError(
            "autodeploy compiles its CUDA ops at first use, and found no nvcc: install the CUDA toolkit, "
            "and put it on PATH or set CUDA_HOME"
        )
    staging = _staging_folder(cache_folder())
    try:
        built = staging / "library.so"
        command = [nvcc, *_FLAGS, f"-arch={architecture}", str(SOURCE), "-o", str(built)]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise RuntimeError(f"{nvcc} could not compile {SOURCE.name} for {architecture}:\n{result.stderr}")
        return built.replace(staging.parent / f"{stem}-{_digest(built.read_bytes())}.so")
    finally:
        shutil.rmtree(staging)
