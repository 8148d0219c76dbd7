"""The HTTP server; see docs/guide/serving.md."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autodeploy.serve.app import create_app

__all__ = ["create_app"]


def __getattr__(name: str) -> Any:
    """Imports FastAPI only for a server. Every command imports `serve.config`, to list its flags."""
    if name != "create_app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from autodeploy.serve.app import create_app

    return create_app
