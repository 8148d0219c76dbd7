"""Finds a model's folder or GGUF file, downloading what is needed from the Hugging Face Hub."""

import glob
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import list_repo_files, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from autodeploy.base import private_transformers
from autodeploy.base.errors import summary
from autodeploy.factories.checkpoint import weight_files
from autodeploy.factories.checkpoint.gguf.file_names import tagged_files

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


@dataclass(frozen=True)
class Resolved(os.PathLike[str]):
    """A model's folder or file that is already resolved. It acts as that path, and prints as the user's name for it."""

    name: str
    location: Path

    def __fspath__(self) -> str:
        return str(self.location)

    def __str__(self) -> str:
        return self.name


def is_gguf(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(4) == b"GGUF"


def _download(name: str, **options: Any) -> Path:
    try:
        return Path(snapshot_download(name, **options))
    except Exception as error:  # The Hub client raises its own errors and those of its HTTP library.
        raise _unreachable(name, error) from error


def _unreachable(name: str, error: Exception) -> OSError:
    return OSError(
        f"{name!r} is not a local folder, and could not be fetched from the Hugging Face Hub. "
        f"Check the name, the revision and your access to it. ({summary(error)})"
    )


def _cached_snapshot(repository: str, error: Exception, **options: Any) -> Path:
    """What an earlier download has left, for when the Hub is out of reach."""
    if isinstance(error, RepositoryNotFoundError | RevisionNotFoundError) and not isinstance(error, GatedRepoError):
        raise _unreachable(repository, error) from error
    try:
        return Path(snapshot_download(repository, local_files_only=True, allow_patterns=[], **options))
    except (OSError, ValueError):
        raise _unreachable(repository, error) from error


def from_pretrained(loader: Any, folder: Path, name: str, **options: Any) -> Any:
    """Has transformers load from a folder that the user called `name`.

    A snapshot in the Hub's cache goes by its repository's id, by which transformers chooses some classes and finds
    further files. It is fetched from only if the user gave that id.
    """
    stored_as = folder.parent.parent.name
    if folder.parent.name != "snapshots" or not stored_as.startswith("models--"):
        return loader.from_pretrained(folder, **options)
    repository = stored_as.removeprefix("models--").replace("--", "/")
    place = {"revision": folder.name, "cache_dir": folder.parents[2], "local_files_only": name != repository}
    return loader.from_pretrained(repository, **place, **options)


def _fetch_weights(repository: str, folder: Path, *, of_model: bool) -> None:
    """Fetches those of the adapter in a snapshot, if there is one, and with `of_model` those of the model."""

    def fetch(*names: str) -> bool:
        if missing := [name for name in names if not (folder / name).exists()]:
            place = {"revision": folder.name, "cache_dir": folder.parents[2]}
            try:
                private_transformers.fetch_existing(repository, missing, **place)
            except Exception as error:
                raise _unreachable(repository, error) from error
        return all((folder / name).exists() for name in names)

    if (folder / weight_files.ADAPTER_CONFIG).exists():
        any(map(fetch, weight_files.ADAPTER_NAMES))
    if of_model and (main := weight_files.main_file(folder, fetch)) and weight_files.is_index(main):
        fetch(*sorted(set(weight_files.read_index(main).values())))


def _gguf_files_in(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf")]


def _resolve_tagged(repository: str, tag: str, **options: Any) -> Path:
    if (folder := Path(repository).expanduser()).is_dir():
        return folder / tagged_files(repository, tag, _gguf_files_in(folder))[0]
    try:
        files = list_repo_files(repository, revision=options["revision"])
    except Exception as error:
        return _resolve_tagged(str(_cached_snapshot(repository, error, **options)), tag)
    parts = tagged_files(repository, tag, files)
    return _download(repository, allow_patterns=list(map(glob.escape, parts)), **options) / parts[0]


def resolve(
    name: str | os.PathLike[str], *, revision: str | None, weights: bool, code: bool, cache_dir: str | None = None
) -> Path:
    """The local folder of a Hub id or folder, or the GGUF file of a path or of `org/repo:Q4_K_M`.

    `weights` and `code` say whether to fetch those too. A GGUF file is always fetched whole.
    """
    if not isinstance(name, str | os.PathLike) or not str(name):
        raise ValueError(f"a model must be given as a Hub id, a folder or a GGUF file; got {name!r}")
    path = Path(name).expanduser()
    if path.is_dir() or (path.is_file() and (path.suffix.lower() == ".gguf" or is_gguf(path))):
        return path
    if path.exists():
        raise NotADirectoryError(f"{name} is a file, but not GGUF: give the folder with config.json and the weights")
    repository, _, tag = str(name).partition(":")
    is_path = not isinstance(name, str) or repository.startswith(("/", ".", "~")) or repository.count("/") > 1
    if tag and (not is_path or Path(repository).expanduser().is_dir()):
        return _resolve_tagged(repository, tag, revision=revision, cache_dir=cache_dir)
    if path.suffix.lower() == ".gguf":
        raise FileNotFoundError(f"the file {name} does not exist. One on the Hub is named as in org/repo:Q4_K_M")
    if is_path:
        raise FileNotFoundError(f"the model folder {name} does not exist")

    small = [*_SMALL_FILES, "*.py"] if code else _SMALL_FILES
    options: dict[str, Any] = {"revision": revision, "cache_dir": cache_dir}
    try:
        folder = Path(snapshot_download(str(name), allow_patterns=small, ignore_patterns="*/*", **options))
    except Exception as error:
        folder = _cached_snapshot(str(name), error, **options)
        if not any(folder.glob("*.json")):
            raise _unreachable(str(name), error) from error
    _fetch_weights(str(name), folder, of_model=weights)
    return folder
