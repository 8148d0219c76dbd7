"""The HTTP server; see docs/serving.md."""

from autodeploy.serve.app import create_app

__all__ = ["create_app"]
