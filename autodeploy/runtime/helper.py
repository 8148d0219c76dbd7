"""A thread for the host's work that can go on while a step's kernels run."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Helper:
    """Runs one task at a time. Unlike an executor's thread, it still works while the interpreter is exiting."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="autodeploy-helper", daemon=True)
        self._thread.start()

    def start(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def wait(self) -> None:
        if (error := self._outcomes.get()) is not None:
            raise error

    def close(self) -> None:
        self._tasks.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            try:
                task()
                self._outcomes.put(None)
            except BaseException as error:
                self._outcomes.put(error)
