"""The folder of an unfinished run, inside the output folder: its record, its shards and its training state.

docs/guide/training.md describes the format. Every later release must open what an earlier one wrote.
"""

import contextlib
import fcntl
import json
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from autodeploy.base.errors import CheckpointError, summary
from autodeploy.base.log import logger
from autodeploy.train.config import TrainConfig
from autodeploy.train.data_parallel import DataParallelGroup
from autodeploy.train.files import PARTIAL, move, write_atomic
from autodeploy.train.initial_head import TRAINED_HERE
from autodeploy.train.student import ARCHITECTURE

FORMAT = 1
# Raise it when a release reads the same prompts as other tokens, which changes their fingerprint.
_ROW_RULES = 2
# In the order in which they are put in place. Without its config, a folder does not load as a head.
HEAD_FILES = ("model.safetensors", "training.png", "README.md", "config.json")
_FOLDER = "training"
_SHARDS = "shards"
_STAGING = "head"
_RECORD = "run.json"
_STATE = "state.safetensors"
_LOCK = "lock"
_ONLY_IN_STATE = {"unroll", "draft_vocab_size", "init"}  # The rest of a run's identity shapes its data too.
_UNSTATED = {"init": None}  # What a record of an earlier release leaves out.


class _Clock(NamedTuple):
    """The progress fields of `run.json`."""

    logit_scale: float
    data_seconds: float | None
    reused_seconds: float
    seconds: float


def _holds_another_model(output: Path) -> bool:
    if any(output.glob("pytorch_model*.bin")) or any(output.glob("*.index.json")):
        return True
    try:
        config = json.loads((output / "config.json").read_bytes())
        return TRAINED_HERE not in config and config["architectures"] != [ARCHITECTURE]
    except FileNotFoundError:
        return False
    except (ValueError, TypeError, KeyError, RecursionError):
        return True


def check_output(output: Path, *, overwrite: bool) -> None:
    """Raises if training into `output` would overwrite something that it must not."""
    if output.exists() and not output.is_dir():
        raise NotADirectoryError(f"{output} is a file: give a folder for the head")
    if _holds_another_model(output):
        raise FileExistsError(f"{output} holds a model that is no EAGLE-3 head in this layout: choose another folder")
    run_files = {_RECORD, _RECORD + PARTIAL, _LOCK}
    if not (output / _FOLDER / _RECORD).exists() and {file.name for file in (output / _FOLDER).glob("*")} - run_files:
        raise FileExistsError(f"{output / _FOLDER} exists and is no training run: move it, or choose another folder")
    was_publishing = (output / _FOLDER / _STAGING / "ready").exists() and not (output / "config.json").exists()
    found = [name for name in reversed(HEAD_FILES) if (output / name).exists()]
    if found and not (overwrite or was_publishing):
        raise FileExistsError(f"{output} already has {found[0]}: choose another folder, or set overwrite to replace it")


def _checked_format(file: Path, fields: Any) -> dict[str, Any]:
    if (stated := fields["format"]) != FORMAT:
        raise CheckpointError(f"{file} has format {stated!r:.20}, and this release reads {FORMAT}: upgrade autodeploy")
    return fields


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        remedy = "it to train again on the same data" if file.name == _STATE else f"{file.parent} to start again"
        raise CheckpointError(f"{file} is damaged ({summary(error)}). Delete {remedy}") from error


class Run:
    """A resumable training run on disk.

    `identity` holds what must be the same for a run to resume. Only rank 0 writes anything but shards.
    """

    def __init__(self, output: Path, identity: dict[str, Any], config: TrainConfig, ranks: DataParallelGroup) -> None:
        self.output = output
        self._folder = output / _FOLDER
        self.shards = self._folder / _SHARDS
        self.staging = self._folder / _STAGING
        self._identity = identity
        self._config = config
        self._ranks = ranks
        self._began = time.monotonic()
        self.shows_progress = config.progress and ranks.rank == 0
        self.logit_scale = 1.0
        self.data_seconds: float | None = None  # Set once the data is complete.
        self.reused_seconds = 0.0  # Spent on data kept from an earlier run; not counted against `minutes`.
        self._lock: Any = None

    def __enter__(self) -> "Run":
        try:
            record = self._ranks.run_on_rank0(self._open)
        except BaseException:
            self.__exit__()
            raise
        if record is not None:
            self._restore(record)
            self.log(f"Resuming the run in {self._folder}")
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            self._lock.close()

    @property
    def seconds(self) -> float:
        """The time spent on the work that has been kept."""
        return time.monotonic() - self._began

    @seconds.setter
    def seconds(self, value: float) -> None:
        self._began = time.monotonic() - value

    def log(self, line: str) -> None:
        if self.shows_progress:
            tqdm.write(line, file=sys.stderr)

    def save(self) -> None:
        if self._ranks.rank == 0:
            record = {
                "format": FORMAT,
                "identity": self._identity,
                "row_rules": _ROW_RULES,
                **{name: getattr(self, name) for name in _Clock._fields},
            }
            write_atomic(self._folder / _RECORD, json.dumps(record, indent=2).encode())

    def save_state(self, tensors: dict[str, torch.Tensor], progress: dict[str, Any]) -> None:
        metadata = {"progress": json.dumps({"format": FORMAT, "seconds": self.seconds, **progress})}

        def on_cpu() -> dict[str, torch.Tensor]:
            return {name: tensor.cpu() for name, tensor in tensors.items()}

        self._ranks.run_on_rank0(
            lambda: write_atomic(self._folder / _STATE, safetensors.torch.save(on_cpu(), metadata))
        )

    def load_state(self, tensors: dict[str, torch.Tensor]) -> dict[str, Any] | None:
        """Fills the tensors, and returns the progress that was saved with them, if a state was saved."""
        if not (file := self._folder / _STATE).exists():
            return None
        with _reading(file), safe_open(file, "pt") as state:
            progress = _checked_format(file, json.loads(state.metadata()["progress"]))
            for name, tensor in tensors.items():
                tensor.copy_(state.get_tensor(name).view(tensor.shape))
            self.seconds = progress.pop("seconds")
        return {name: value for name, value in progress.items() if name != "format"}

    def stage(self, files: dict[str, bytes]) -> None:
        self.staging.mkdir(exist_ok=True)
        for name, payload in files.items():
            write_atomic(self.staging / name, payload)

    def publish(self) -> None:
        """Moves the staged head into the output folder, and removes the run. A kill here leaves no mixed head."""
        check_output(self.output, overwrite=self._config.overwrite)
        self.stage({"ready": b""})
        (self.output / "config.json").unlink(missing_ok=True)
        for name in HEAD_FILES:
            if (self.staging / name).exists():
                move(self.staging / name, self.output / name)
            else:
                (self.output / name).unlink(missing_ok=True)
        if self._config.keep_data:
            self.seconds = self.reused_seconds = self.data_seconds or 0
            self.save()
            self._delete_checkpoint()
            return
        self._discard()
        for name in (_RECORD, _LOCK):
            (self._folder / name).unlink()
        with contextlib.suppress(OSError):  # The user has put something there.
            self._folder.rmdir()

    def _open(self) -> _Clock | None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = (self._folder / _LOCK).open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise OSError(f"another run is training into {self.output}") from error
        for partial in self._folder.rglob(f"*{PARTIAL}"):
            partial.unlink()
        if (clock := self._resumable()) is None:
            self._discard()
        else:
            self._restore(clock)
        self.save()
        self.shards.mkdir(exist_ok=True)
        return clock

    def _restore(self, clock: _Clock) -> None:
        self.logit_scale, self.data_seconds, self.reused_seconds, self.seconds = clock

    def _resumable(self) -> _Clock | None:
        if not (file := self._folder / _RECORD).exists():
            return None
        with _reading(file):
            record = _checked_format(file, json.loads(file.read_bytes()))
            if record["identity"] is None or not any(self.shards.glob("*")):
                return None
            stated = _UNSTATED | record["identity"]
            changed = {name for name, value in self._identity.items() if stated[name] != value}
            clock = _Clock(*(record[name] and float(record[name]) for name in _Clock._fields))
        if not (self._folder / _STATE).exists():
            changed -= _ONLY_IN_STATE
        if changed == {"prompts"} and record.get("row_rules", 1) != _ROW_RULES and not self._config.overwrite:
            logger.warning(
                "The prompts give other tokens than those of the run in %s, which an earlier release read by other "
                "rules. It goes on with the data that it has. If these are new prompts, set overwrite.",
                self._folder,
            )
            return clock
        if changed:
            found = f"{self._folder} holds a run that differs in {', '.join(sorted(changed))}"
            if not self._config.overwrite:
                raise FileExistsError(f"{found}: repeat its settings to resume it, or set overwrite to discard it")
            self.log(f"{found}. Discarding {'all but its data' if changed <= _ONLY_IN_STATE else 'it'}.")
            self._delete_checkpoint()
        return clock if changed <= _ONLY_IN_STATE else None

    def _delete_checkpoint(self) -> None:
        (self._folder / _STATE).unlink(missing_ok=True)
        if self.staging.exists():
            shutil.rmtree(self.staging)

    def _discard(self) -> None:
        """Deletes the run's data and checkpoint. It voids the record first, so a partial deletion is never resumed."""
        write_atomic(self._folder / _RECORD, json.dumps({"format": FORMAT, "identity": None}).encode())
        self._delete_checkpoint()
        if self.shards.exists():
            shutil.rmtree(self.shards)
