"""Folders in which a result is written before it is moved into place."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = ".autodeploy-partial-"


@contextlib.contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[bool]:
    """Yields whether it got the lock, which ends with its process however that ends."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_locked = True
        except OSError:  # It is held, or the file system has no locks.
            is_locked = False
        yield is_locked
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """A new folder that is removed at the end. Those that killed processes left in `parent` are removed first."""
    with contextlib.ExitStack() as stack:
        with _locked(parent, wait=True):  # Or another process could take the new one for abandoned.
            for other in parent.glob(f"{_PREFIX}*"):
                with contextlib.suppress(OSError), _locked(other, wait=False) as is_abandoned:
                    if is_abandoned:
                        shutil.rmtree(other)
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            stack.enter_context(_locked(folder, wait=False))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder
