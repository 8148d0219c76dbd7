"""The base class of model factories, which gives access to a model's folder, JSON files and checkpoint."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from autodeploy.base.errors import CheckpointError, UnsupportedModelError, summary
from autodeploy.base.json_files import read_json_object
from autodeploy.base.opened_files import OpenedFiles
from autodeploy.factories.checkpoint import hub
from autodeploy.factories.checkpoint.model_files import open_files
from autodeploy.factories.checkpoint.quantized.checkpoint import QuantizedCheckpoint
from autodeploy.factories.checkpoint.quantized.description import find_quantization_config
from autodeploy.factories.checkpoint.quantized.schemes import scheme_of
from autodeploy.factories.checkpoint.reader import Checkpoint, stored_keys


def _special_float(value: dict[str, Any]) -> Any:
    """Transformers writes infinity, the usual end of Mamba-2's `time_step_limit`, as an object."""
    return float(str(value["__float__"])) if value.keys() == {"__float__"} else value


class Factory:
    """Base class for building a model from a Hub id, a folder or a GGUF file.

    The weights are at `location`. The config and the tokenizer are in `folder`, which is the same unless
    `hf_config_path` is given. With `skip_loading_weights`, only the config is needed. All of them must stay as they
    are in `opened`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        skip_loading_weights: bool = False,
        *,
        revision: str | None = None,
        trust_remote_code: bool = False,
        hf_config_path: str | os.PathLike[str] | None = None,
        hf_overrides: Mapping[str, Any] | None = None,
    ) -> None:
        self.hf_overrides = dict(hf_overrides or {})
        self.name = str(model)
        self.skip_loading_weights = bool(skip_loading_weights)
        self.trust_remote_code = bool(trust_remote_code)
        self.location = hub.resolve(model, revision=revision, weights=not skip_loading_weights, code=trust_remote_code)
        self.folder = self.location
        self.folder_name = str(hf_config_path or model)
        if hf_config_path is not None:
            self.folder = hub.resolve(hf_config_path, revision=None, weights=False, code=trust_remote_code)
        self.opened = open_files(self.location, self.folder, weights=not skip_loading_weights, code=trust_remote_code)

    @functools.cached_property
    def opened(self) -> OpenedFiles:
        """A model in memory has no files."""
        return OpenedFiles([])

    @functools.cached_property
    def checkpoint(self) -> Checkpoint | None:
        if self.skip_loading_weights:
            return None
        with self.opened.reading():
            if not (config := self.quantization_config):
                return Checkpoint(self.location)
            scheme = scheme_of(config, self.name)
            return QuantizedCheckpoint(Checkpoint(self.location), scheme)

    @functools.cached_property
    def quantization_config(self) -> dict[str, Any] | None:
        return find_quantization_config(self, self.hf_overrides)

    def stored_keys(self) -> list[str]:
        """The checkpoint's keys, for the files that are available locally."""
        return list(self.checkpoint.entries) if self.checkpoint else stored_keys(self.location)

    def has_file(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def read_json(self, name: str) -> dict[str, Any]:
        self.opened.add([self.folder / name])
        with self.opened.reading(self.folder / name):
            if not self.has_file(name):
                raise FileNotFoundError(
                    f"{self.folder} has no {name}: give a model in the Hugging Face layout, or one GGUF file "
                    "by its path or as in org/repo:Q4_K_M"
                )
            return read_json_object(self.folder / name, CheckpointError, only_utf8=True, object_hook=_special_float)

    @contextlib.contextmanager
    def _refusing(self, action: str) -> Iterator[None]:
        """Turns an unexpected error into an `UnsupportedModelError` that says the model cannot do `action`."""
        try:
            yield
        except (CheckpointError, OSError, MemoryError):
            raise
        except Exception as error:
            raise UnsupportedModelError(f"{self.name} cannot {action}: {summary(error)}") from error
