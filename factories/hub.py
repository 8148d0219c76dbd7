"""Finds a model's folder, downloading what is needed from the Hugging Face Hub."""

import os
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from autodeploy.core.errors import summary

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
# Safetensors are preferred. Subfolders and other names hold further copies of the weights, in other formats.
_WEIGHT_FILES = (["model*.safetensors"], ["pytorch_model*.bin"])


@dataclass(frozen=True)
class Resolved(os.PathLike[str]):
    """A model folder that is already resolved. It acts as the folder's path, and prints as the user's name for it."""

    name: str
    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        return self.name


def resolve(
    name: str | os.PathLike[str], *, revision: str | None, weights: bool, code: bool, cache_dir: str | None = None
) -> Path:
    """The local folder of a Hub id or folder; `weights` and `code` say whether to fetch those too."""
    if not isinstance(name, str | os.PathLike) or not str(name):
        raise ValueError(f"a model must be given as a Hub id or a folder; got {name!r}")
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise NotADirectoryError(f"{name} is a file: give the folder that holds config.json and the weights")
    if not isinstance(name, str) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"the model folder {name} does not exist")

    small = [*_SMALL_FILES, "*.py"] if code else _SMALL_FILES
    weight_formats = _WEIGHT_FILES if weights else ([],)
    for patterns in weight_formats:
        try:
            found = snapshot_download(
                name, revision=revision, cache_dir=cache_dir, allow_patterns=small + patterns, ignore_patterns="*/*"
            )
        except Exception as error:  # The Hub client raises its own errors and those of its HTTP library.
            raise OSError(
                f"{name!r} is not a local folder, and could not be fetched from the Hugging Face Hub. "
                f"Check the name, the revision and your access to it. ({summary(error)})"
            ) from error
        folder = Path(found)
        if any(any(folder.glob(pattern)) for pattern in patterns):
            break
    return folder
