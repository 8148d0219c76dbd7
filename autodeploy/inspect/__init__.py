"""Shows what compiling does to a model, and where a step's time goes; see docs/guide/inspect.md."""

from autodeploy.inspect.running import run_graph

__all__ = ["run_graph"]
