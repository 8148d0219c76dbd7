"""The base class of model factories, which gives access to a model's folder, JSON files and checkpoint."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from typing import Any

from autodeploy.core.errors import CheckpointError, UnsupportedModelError, summary
from autodeploy.factories import hub
from autodeploy.factories.checkpoint import Checkpoint


class Factory:
    """Base class for building a model from a Hub id or a folder.

    With `skip_loading_weights`, only the config is needed.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        skip_loading_weights: bool = False,
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.name = str(model)
        self.skip_loading_weights = bool(skip_loading_weights)
        self.trust_remote_code = bool(trust_remote_code)
        self.folder = hub.resolve(model, revision=revision, weights=not skip_loading_weights, code=trust_remote_code)

    @functools.cached_property
    def checkpoint(self) -> Checkpoint | None:
        return None if self.skip_loading_weights else Checkpoint(self.folder)

    def read_json(self, name: str) -> dict[str, Any]:
        file = self.folder / name
        if not file.is_file():
            raise FileNotFoundError(f"{self.folder} has no {name}: give a model in the Hugging Face layout")
        try:
            fields = json.loads(file.read_text("utf-8"))
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{file} is not valid JSON in UTF-8: {error}") from error
        if not isinstance(fields, dict):
            raise CheckpointError(f"{file} must hold a JSON object")
        return fields

    @contextlib.contextmanager
    def _refusing(self, action: str) -> Iterator[None]:
        """Turns an unexpected error into an `UnsupportedModelError` that says the model cannot do `action`."""
        try:
            yield
        except (CheckpointError, OSError, MemoryError):
            raise
        except Exception as error:
            raise UnsupportedModelError(f"{self.name} cannot {action}: {summary(error)}") from error
