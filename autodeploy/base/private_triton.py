"""Every private name of Triton that we use. One that is missing fails by name."""

from typing import Any

from autodeploy.base.errors import private_member


def hash_installation() -> None:
    """Triton reads its whole library once in each process, before it looks up any kernel. That takes a second."""
    from triton.runtime import cache

    private_member(cache, "triton_key")()


def launcher_signature(compiled: Any) -> str:
    """Kernels that agree in this share their launcher."""
    return str(list(private_member(compiled, "src").signature.values()))


def build_launcher(compiled: Any) -> None:
    """Triton 3.6 would run a C compiler for it at the kernel's first launch."""
    from triton.runtime import driver

    private_member(driver.active, "launcher_cls")(compiled.src, compiled.metadata)
