"""Updates, sleep and waking: what each waits for, what it makes out of date, and when requests are refused."""

import contextlib
import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol

from autodeploy.base.errors import NotReadyError, summary
from autodeploy.base.log import logger
from autodeploy.base.validation import check_choice, is_integer
from autodeploy.runtime.engine import Engine
from autodeploy.runtime.image_cache import ImageCache
from autodeploy.runtime.request import Sequence

WEIGHTS, KV_CACHE = TAGS = "weights", "kv_cache"

MustFinish = Callable[[Sequence], bool]
Pause = Callable[[MustFinish | None], contextlib.AbstractContextManager[None]]
"""Keeps new requests waiting, and enters between two steps, once those sequences have ended. `None` stands for all."""


class EngineMemory(Protocol):
    """The weights and caches of all ranks. Steps may be running during `open`, and around `checked`."""

    unsound: list[str]
    """The weights that sleep has discarded or a failed update has touched, and that no update has given since."""

    is_written: bool
    """Whether the weights that were last checked have been written to their end."""

    def open(self, source: Any) -> Any:
        """What `checked` takes. A one-shot source has been read to its end."""

    def checked(self, opened: Any, /, *, drafter: bool) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """Raises unless the weights fit, and gives what writes them."""

    def sleep(self, level: int) -> None: ...

    def wake(self, tags: Collection[str]) -> None: ...


class WeightState(NamedTuple):
    version: int = 0
    asleep: frozenset[str] = frozenset()


def check_level(level: Any) -> None:
    if not is_integer(level) or level not in (1, 2):
        raise ValueError(f"level must be 1, which keeps a copy of the weights, or 2, which does not; got {level!r:.80}")


def checked_tags(tags: Any) -> list[str]:
    if tags is not None and (isinstance(tags, str) or not isinstance(tags, Collection)):
        raise ValueError(f"tags must be a list, such as ['weights']; got {tags!r:.80}")
    for tag in tags or ():
        check_choice("each of tags", tag, TAGS)
    return sorted(tags or TAGS)


def _depends_on_drafts(sequence: Sequence) -> bool:
    return bool(sequence.params._rules)


def _unsound_error(names: list[str], failed_by: str | None) -> NotReadyError:
    cause = f"an update failed midway ({failed_by})" if failed_by else "sleep(level=2) discarded the weights"
    further = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return NotReadyError(f"{cause}, so no request runs until update_weights gives {', '.join(names[:3])}{further}")


class WeightChanges:
    """Makes one change at a time, on its caller's thread. Any thread may read `state`, `refusal` and `failure`."""

    def __init__(self, memory: EngineMemory, engine: Engine | None, image_cache: ImageCache | None) -> None:
        self.memory = memory
        self.lock = threading.RLock()
        self.state = WeightState()
        self._engine: Any = engine  # Only rank 0 has one, and only it makes changes.
        self._image_cache = image_cache
        self._unsound: tuple[list[str], str | None] = [], None  # Between changes, with what failed an update.

    @property
    def refusal(self) -> NotReadyError | None:
        """Why no request can run now."""
        if asleep := self.state.asleep:
            return NotReadyError(f"the engine is asleep ({' and '.join(sorted(asleep))}): call wake_up() first")
        names, failed_by = self._unsound
        return _unsound_error(names, failed_by) if names else None

    @property
    def failure(self) -> NotReadyError | None:
        names, failed_by = self._unsound
        return _unsound_error(names, failed_by) if names and failed_by else None

    def update(self, source: Any, pause: Pause, *, drafter: bool) -> WeightState:
        """A drafter cannot change an answer, so most requests go on across its update."""
        opened = self.memory.open(source)
        with self.lock, self.memory.checked(opened, drafter=drafter) as write:
            with pause(_depends_on_drafts if drafter else None):
                self._wake([WEIGHTS])
                version = self.state.version + (not drafter)
                try:
                    self._forget_old_weights(drafter=drafter)
                    write()
                    self._count_update(version)
                except BaseException as error:
                    if self.memory.is_written:  # Ctrl-C may have come just after the last write.
                        self._count_update(version)
                    self._take_stock(summary(error))
                    if refusal := self.failure:
                        error.add_note(f"Now {refusal}.")
                    raise
            return self.state

    def sleep(self, level: int, pause: Pause) -> WeightState:
        with self.lock, pause(None):
            self.state = self.state._replace(asleep=frozenset(TAGS))
            self._engine.kv_cache.drop_cached()
            if self._image_cache:
                self._image_cache.clear()
            try:
                self.memory.sleep(level)
            finally:
                self._take_stock()
            return self.state

    def wake_up(self, tags: Collection[str]) -> WeightState:
        """No request is running while anything is asleep."""
        with self.lock:
            if not self.state.asleep:
                logger.warning("wake_up has no effect, since the engine is not asleep.")
            self._wake(tags)
            return self.state

    def survive_fork(self) -> bool:
        """In a child process: whether no other thread was making a change."""
        if is_free := self.lock.acquire(blocking=False):
            self.lock.release()
        return is_free

    def _wake(self, tags: Collection[str]) -> None:
        if waking := self.state.asleep.intersection(tags):
            self.memory.wake(waking)
            self.state = self.state._replace(asleep=self.state.asleep - waking)

    def _forget_old_weights(self, *, drafter: bool) -> None:
        self._engine.kv_cache.drop_cached()
        if spec_decode := self._engine.spec_decode:
            spec_decode.forget_drafter()
            if not drafter:
                spec_decode.forget_texts()

    def _count_update(self, version: int) -> None:
        """It may be cut short, and called again."""
        if version != self.state.version:
            if self._image_cache:
                self._image_cache.outdate()
            self._engine.weights_version = version
            self.state = self.state._replace(version=version)
        self._take_stock()

    def _take_stock(self, failed_by: str | None = None) -> None:
        names = self.memory.unsound
        self._unsound = names, (failed_by or self._unsound[1]) if names else None
