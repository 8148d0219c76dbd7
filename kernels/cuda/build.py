"""Compiles the CUDA ops' kernels, into a cache from which a stale or damaged cubin is rebuilt."""

import contextlib
import hashlib
import tempfile
from pathlib import Path

from autodeploy.kernels.cache_folder import cache_folder
from autodeploy.kernels.cuda import compilers

SOURCE = Path(__file__).with_name("acceptance.cu")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _recipe() -> bytes:
    headers = [*SOURCE.parent.glob("*.h"), *(SOURCE.parents[1] / "common").glob("*.h")]
    return b"".join(file.read_bytes() for file in (SOURCE, Path(compilers.__file__), *sorted(headers)))


def _store(name: str, cubin: bytes) -> None:
    """A cache that cannot be written costs the next start a second."""
    folder = cache_folder()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            (staged := Path(staging, name)).write_bytes(cubin)
            staged.replace(folder / name)


def cubin_for(architecture: str, driver_version: int | None = None) -> bytes:
    """The kernels for an architecture such as "sm_90". A cached file's name ends with the checksum of its contents."""
    compiler = compilers.find_compiler(driver_version)
    stem = f"cuda-{architecture}-{_digest(_recipe() + repr((compiler.name, compiler.version)).encode())}"
    for file in cache_folder().glob(f"{stem}-*.cubin"):
        with contextlib.suppress(OSError):
            if file.stem == f"{stem}-{_digest(cubin := file.read_bytes())}":
                return cubin
    cubin = compiler.compile(SOURCE, architecture)
    _store(f"{stem}-{_digest(cubin)}.cubin", cubin)
    return cubin
