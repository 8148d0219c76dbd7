"""Measures by a device's own clock how long it works on steps whose results are used."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Wait = Callable[[], np.ndarray]


class Totals(NamedTuple):
    """What has added up by the end of the last step that was used. Seconds are those of the device's clock."""

    seconds: float = 0
    busy_seconds: float = 0
    stopped_seconds: float = 0  # The CPU time of a stand-in, which its clock leaves out.
    cpu_seconds: float = 0  # Of all threads of the engine's process, with the stand-in's.
    steps: float = 0
    captures: float = 0

    def since(self, earlier: "Totals") -> "Totals":
        return Totals(*(now - then for now, then in zip(self, earlier, strict=True)))


def read_totals(path: Path) -> Totals:
    return Totals(*np.fromfile(path).tolist())


class Metered:
    """A `CudaDevice` or its stand-in, which keeps its `Totals` in a mapped file, where any process can read them.

    Only replays of graphs count as busy, and only once the host has waited for the download that follows them. Each
    graph stamps its own start and end. Events around a replay would count as busy any stall of the host between them.
    """

    def __init__(self, device: Any, path: Path, stopped_seconds: Callable[[], float] = float) -> None:
        self._device = device
        self._stopped_seconds = stopped_seconds
        self._file = np.asarray(np.memmap(path, np.float64, "w+", shape=len(Totals._fields)))
        self._stamps = torch.empty(2, dtype=torch.int64, device=device.device)
        self._unclaimed: list[Wait] = []  # For the stamps of each replay since the last download.
        self._first_start: int | None = None
        self._busy_nanoseconds = 0
        self._num_steps = 0
        self._num_captures = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        def stamped_work() -> None:
            self._device.stamp(self._stamps)
            work()
            self._device.stamp(self._stamps[1:])

        def stamped_replay() -> None:
            replay()
            self._unclaimed.append(self._device.download(stamp_bytes))

        self._device.stamp(self._stamps)  # Its kernel must not be compiled within the capture.
        replay = self._device.capture(stamped_work)
        stamp_bytes = self._stamps.view(torch.uint8)
        self._num_captures += 1
        return stamped_replay

    def download(self, source: Tensor) -> Wait:
        wait = self._device.download(source)
        replays, self._unclaimed = self._unclaimed, []

        def wait_and_count() -> np.ndarray:
            results = wait()
            if replays:
                self._count_step([stamps().view(np.int64).tolist() for stamps in replays])
                replays.clear()
            return results

        return wait_and_count

    def _count_step(self, intervals: list[list[int]]) -> None:
        if self._first_start is None:
            self._first_start = intervals[0][0]
        self._busy_nanoseconds += sum(end - start for start, end in intervals)
        self._num_steps += 1
        self._file[:] = Totals(
            seconds=(intervals[-1][1] - self._first_start) / 1e9,
            busy_seconds=self._busy_nanoseconds / 1e9,
            stopped_seconds=self._stopped_seconds(),
            cpu_seconds=time.process_time(),
            steps=self._num_steps,
            captures=self._num_captures,
        )
