"""Keeps a load to the files as they were when it opened them, and refuses it if any has changed since.

Holding the files open would not do. That hides neither a write in place nor a save that was already under way, and
transformers reads configs and tokenizers by name.
"""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from autodeploy.base.errors import CheckpointError
from autodeploy.base.scoped import holding

_in_use: contextvars.ContextVar[list["OpenedFiles"] | None] = contextvars.ContextVar("in_use", default=None)


class Stamp(NamedTuple):
    """Tells one version of a file from another. A copy can keep the time of writing, but not that of its inode."""

    real_path: str
    size: int
    written_at: int
    inode_changed_at: int

    @classmethod
    def of(cls, file: Path) -> "Stamp | None":
        try:
            status = file.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return cls(str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class OpenedFiles:
    """Some files as they are now. One that is absent must stay so. Nothing is held open."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.stamps: dict[Path, Stamp | None] = {}
        self.add(files)

    def add(self, files: Iterable[Path]) -> None:
        """Opens further files. One that is among them already keeps its stamp."""
        self.stamps |= {file: Stamp.of(file) for file in files if file not in self.stamps}
        self._join_load()

    def check(self, *files: Path) -> None:
        """Raises if one of these files has changed, or without arguments any. The running load does so at its end."""
        self._join_load()
        for file in files or self.stamps:
            if (now := Stamp.of(file)) != (opened := self.stamps[file]):
                change = "removed" if now is None else "added" if opened is None else "changed"
                raise CheckpointError(
                    f"{file} was {change} after the model was opened, so its files may be those of two checkpoints. "
                    "New permissions or links count too. Load it again once it is saved, or load a copy"
                )

    def reading(self, *files: Path) -> contextlib.AbstractContextManager[None]:
        return _checked_afterwards([self], *files)

    def _join_load(self) -> None:
        if (in_use := _in_use.get()) is not None and self not in in_use:
            in_use.append(self)


@contextlib.contextmanager
def _checked_afterwards(in_use: list[OpenedFiles], *files: Path) -> Iterator[None]:
    """Checks after a read. A change is also the reason for any error in it."""
    try:
        yield
    except Exception:
        for opened in in_use:
            opened.check(*files)
        raise
    for opened in in_use:
        opened.check(*files)


@contextlib.contextmanager
def whole_load() -> Iterator[None]:
    """Ends by checking all the files that this thread has opened or read in it, and in any load around it.

    Tensors are mapped, so only this check, which follows their copying, covers all that was read.
    """
    in_use = outer if (outer := _in_use.get()) is not None else []
    with holding(_in_use, in_use), _checked_afterwards(in_use):
        yield
