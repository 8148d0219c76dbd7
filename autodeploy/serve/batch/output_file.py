"""The file of a batch's results, which is valid at every moment and never loses an answer."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from autodeploy.base.staging import staging_folder
from autodeploy.serve.batch.input_file import Request
from autodeploy.serve.batch.results import LINE_START, Results, stored_in
from autodeploy.serve.fields import Json

_ADVICE = "Nothing was changed. Choose another --output-file"


class _Place(NamedTuple):
    line: int  # The request's, in the input.
    offset: int
    size: int


def _lock(file: BinaryIO) -> bool:
    """Until the file is closed. Returns False if another process has the lock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # The file system has no locks.
        pass
    return True


def _is_cut_off(data: bytes) -> bool:
    """Whether it is the start of a line that a run did not live to finish. A power cut can leave zeros."""
    start = data.rstrip(b"\0")[: len(LINE_START)]
    return not data.endswith(b"\n") and LINE_START.startswith(start)


class OutputFile:
    """Results are appended as they come. Any other change is made in a copy, which then takes the file's place."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.name = str(path)
        self._path = path.resolve()
        self._file = file
        self._places: list[_Place] = []
        self._has_leftovers = False

    def unanswered(self, requests: Sequence[Request], results: Results) -> list[Request]:
        """Reads what earlier runs wrote. A file that holds anything else is refused."""
        waiting = {results.id_of(request): request for request in requests}
        offset = 0
        self._file.seek(0)
        for number, data in enumerate(self._file, 1):
            stored = stored_in(data)
            where = f"{self.name}, line {number}"
            if stored is None and data.strip() and not _is_cut_off(data):
                raise ValueError(f"{where}, was not written by run-batch. {_ADVICE}")
            if stored is None or stored.has_failed:
                self._has_leftovers = True
            elif not results.has_settings_of(stored.id):
                advice = f"{_ADVICE}, or resume with the same model and settings"
                raise ValueError(
                    f"{where}, is an answer of another model or adapter, or under other settings. {advice}"
                )
            elif (request := waiting.pop(stored.id, None)) is None:
                problem = f"answers {stored.custom_id!r:.80} again, or that request has changed or gone"
                raise ValueError(f"{where}, {problem}. {_ADVICE}, or remove that line")
            else:
                self._places.append(_Place(request.line, offset, len(data)))
                self._has_leftovers |= not data.endswith(b"\n")
            offset += len(data)
        return list(waiting.values())

    def drop_failures(self) -> None:
        """Leaves only the earlier answers. It must come before `append`."""
        if self._has_leftovers:
            self._rewrite()

    def append(self, line: int, result: Json) -> None:
        data = json.dumps(result).encode() + b"\n"
        descriptor = self._file.fileno()
        offset = os.fstat(descriptor).st_size
        try:
            written = 0
            while written < len(data):
                written += os.write(descriptor, data[written:])
        except OSError as error:
            os.ftruncate(descriptor, offset)
            raise OSError(error.errno, error.strerror, self.name) from None
        self._places.append(_Place(line, offset, len(data)))

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def sort(self) -> None:
        """Puts the results into the input's order."""
        if self._places != sorted(self._places) or not self.is_in_place():
            self._rewrite()

    def is_in_place(self) -> bool:
        return self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))

    def close(self) -> None:
        self._file.close()

    def _rewrite(self) -> None:
        with staging_folder(self._path.parent) as staging, contextlib.ExitStack() as closing:
            staged = staging / self._path.name
            copy = closing.enter_context(staged.open("a+b"))
            _lock(copy)
            places = []
            for line, offset, size in sorted(self._places):
                data = os.pread(self._file.fileno(), size, offset).removesuffix(b"\n") + b"\n"
                places.append(_Place(line, copy.tell(), copy.write(data)))
            copy.flush()
            os.fsync(copy.fileno())
            if self.is_in_place():
                shutil.copymode(self._path, staged)
            elif self._path.exists():
                raise FileExistsError(f"another file has taken the place of {self.name}")
            staged.replace(self._path)
            closing.pop_all()
        self._file.close()
        self._file, self._places, self._has_leftovers = copy, places, False


@contextlib.contextmanager
def opened_output(path: Path) -> Iterator[OutputFile]:
    """For this process alone. A new file that stays empty is removed."""
    is_new = not os.path.lexists(path)
    if path.exists() and not path.is_file():
        raise ValueError(f"--output-file must be a regular file, from which a run can resume; {path} is not")
    file = path.open("a+b")
    with contextlib.closing(OutputFile(path, file)) as output:
        if not (_lock(file) and output.is_in_place()):
            raise BlockingIOError(f"another run is writing {path}")
        try:
            yield output
        finally:
            if is_new and output.is_in_place() and not path.stat().st_size:
                path.unlink()
