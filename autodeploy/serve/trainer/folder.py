"""Keeps what a request makes the server read to safetensors under one folder."""

import os
from collections.abc import Iterable
from pathlib import Path

from autodeploy.factories.checkpoint.model_files import describing_files
from autodeploy.factories.checkpoint.weight_files import ADAPTER_NAMES, candidates, has_weights, weight_files


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a loop of links, and names where that is.


class TrainerFolder:
    """Its methods return a folder that may be read, or raise a `ValueError` or an `OSError`.

    No error tells whether something outside exists.
    """

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._root = _real(Path(root))

    def adapter(self, given: str) -> Path:
        folder = self._folder(given)
        _check_safetensors([folder / name for name in ADAPTER_NAMES if (folder / name).exists()][:1])
        return folder

    def checkpoint(self, given: str) -> Path:
        """It may hold an adapter, for an engine that has one of its own."""
        folder = self.adapter(given)
        self._check_files(folder / name for name in candidates(folder))
        if has_weights(folder):
            files = weight_files(folder)
            self._check_files(files)
            _check_safetensors(files)
        return folder

    def _folder(self, given: str) -> Path:
        folder = _real(self._root / given)
        if not folder.is_relative_to(self._root):
            raise PermissionError(f"{given!r:.200} is outside this server's --trainer-dir")
        if not folder.is_dir():
            raise NotADirectoryError(f"{given!r:.200} is no folder in this server's --trainer-dir. Nothing is fetched")
        self._check_files(describing_files(folder, code=False))
        self._check_files(file for pattern in ("*.json", "*.safetensors", "adapter_*") for file in folder.glob(pattern))
        return folder

    def _check_files(self, files: Iterable[Path]) -> None:
        """One that is missing is left for its reader to name."""
        for file in files:
            if not _real(file).is_relative_to(self._root):
                raise PermissionError(f"{file} is a link to a place outside this server's --trainer-dir")
            if file.is_symlink() and not file.exists():
                raise FileNotFoundError(f"{file} is a link to nothing")
            if file.exists() and not (file.is_file() or file.is_dir()):
                raise ValueError(f"{file} is not a regular file")


def _check_safetensors(files: Iterable[Path]) -> None:
    for file in files:
        if file.suffix != ".safetensors":
            raise ValueError(f"{file} is not safetensors, and a server unpickles nothing. Save it as safetensors")
