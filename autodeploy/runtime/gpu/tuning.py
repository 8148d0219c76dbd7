"""Chooses how each of a model's products runs on this GPU, and remembers that.

A tile must give the plain kernel's bits again and again, on rows that fill the chip, since a race shows only then. A
library must give them at each shape that it is to take. Among the ways that do, the fastest is taken.
"""

import collections
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from autodeploy.base import progress
from autodeploy.base.errors import summary
from autodeploy.base.log import logger
from autodeploy.kernels.ops.gpu_matrix import Matrix
from autodeploy.kernels.triton import features, libraries, tiles
from autodeploy.kernels.triton.tiles import Tile
from autodeploy.runtime.gpu import device_cache
from autodeploy.runtime.gpu.comparing import always_gives, have_same_bits
from autodeploy.runtime.gpu.compile_ahead import META, compile_ahead, on_meta
from autodeploy.runtime.gpu.device import CudaDevice
from autodeploy.runtime.gpu.program import Call
from autodeploy.runtime.gpu.refusal import check_with_or_without_dependent_launch, refusal
from autodeploy.runtime.gpu.trial_products import Trial, trial_of

_LEAST_WEIGHTS = 2**22  # The time of a smaller product is that of its launch.
_DEFAULT_SECONDS = 30
_LEAST_GAIN = 0.98  # A smaller one may be noise, and the default is already compiled for other models.
_BYTES_FOR_EACH_SUM = 16  # Comparing a library takes two results, its own sums, and what differs.


def _allowed_seconds() -> float:
    given = os.environ.get("AUTODEPLOY_TUNING_SECONDS") or _DEFAULT_SECONDS
    try:
        return float(given)
    except ValueError:
        raise ValueError(f"AUTODEPLOY_TUNING_SECONDS must be a number; got {given!r:.80}") from None


def _is_large(matrix: Matrix) -> bool:
    return matrix.outputs * matrix.inputs * max(matrix.experts, 1) >= _LEAST_WEIGHTS


class _Chooser:
    """Its methods take the trials of one matrix. Each has an epilogue, and so a binary, of its own."""

    def __init__(self, device: CudaDevice, seconds: float) -> None:
        self._device = device
        self._gpu = device.device
        self._seconds = seconds
        self._free_bytes = device.free_bytes()
        self._dropped: dict[tuple[str, str], set[str]] = collections.defaultdict(set)
        self.num_untimed = 0

    def start_clock(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def _key(self, trial: Trial, *question: Any) -> list[Any]:
        used = [features.uses(self._gpu, feature) for feature in (features.INLINE_PTX, features.DEPENDENT_LAUNCH)]
        return ["product", *map(repr, trial.matrix), trial.epilogue, used, *question]

    def _verdict(self, key: list[Any], find: Callable[[], Any]) -> Any:
        if (verdict := device_cache.recall(self._device, key)) is None:
            device_cache.remember(self._device, key, verdict := find())
        return verdict

    def _passes(self, trials: Sequence[Trial], way: object, agrees: Callable[[Trial], bool]) -> bool:
        """An error drops the way for this start alone. Lack of memory is no fault of it, so that raises."""
        try:
            fault = "" if all(map(agrees, trials)) else "it changes bits"
        except torch.OutOfMemoryError:
            raise
        except OutOfResources:  # It is too large for this GPU, and a smaller one follows.
            return False
        except Exception as error:
            fault = f"it failed to run ({summary(error)})"
        if fault:
            self._dropped[str(way), fault].add(str(trials[0].matrix))
        return not fault

    def warn(self) -> None:
        """At every start, since each is slower for it."""
        for (way, fault), matrices in self._dropped.items():
            logger.warning("This GPU does without %s for %s, since %s.", way, " and ".join(sorted(matrices)), fault)

    def _tile_agrees(self, tile: Tile, trial: Trial) -> bool:
        def find() -> bool:
            work = trial.work(trial.rows_to_fill_the_chip(tile))
            with features.plainly(self._gpu):
                expected = work()
            return always_gives(functools.partial(work, tile=tile), expected)

        return self._verdict(self._key(trial, "tile", tile), find)

    def _is_sound(self, trials: Sequence[Trial], tile: Tile) -> bool:
        return self._passes(trials, tile, functools.partial(self._tile_agrees, tile))

    def rehearse(self, trials: Sequence[Trial], rows: int) -> None:
        """Launches on the meta device what the checks of this class of rows will, unless they have their verdicts."""
        matrix, row_class = trials[0].matrix, tiles.row_class(trials[0].tile_rows(rows))
        default, *others = tiles.candidates(matrix, row_class, features.capability_of(self._gpu))
        is_timed = _is_large(matrix) and self._seconds > 0
        for tile, trial in itertools.product([default, *(x for x in others if is_timed and x.stages > 1)], trials):
            if device_cache.recall(self._device, self._key(trial, "tile", tile)) is None:
                work = on_meta(trial.work(trial.rows_to_fill_the_chip(tile)))
                work(tile=tile)
                with features.plainly(META):
                    work()
                if matrix.layout.kind == "coded":
                    with features.without(META, features.DEPENDENT_LAUNCH):
                        work(tile=tiles.plain_tile(self._gpu, matrix))

    def check_ptx(self, trials: Sequence[Trial]) -> None:
        """The plain tile with inline PTX, against the same with its twins."""
        matrix = trials[0].matrix
        if matrix.layout.kind == "coded" and features.uses(self._gpu, features.INLINE_PTX):
            agrees = functools.partial(self._tile_agrees, tiles.plain_tile(self._gpu, matrix))
            with features.without(self._gpu, features.DEPENDENT_LAUNCH):
                if not self._passes(trials, features.INLINE_PTX.name, agrees):
                    features.drop(self._gpu, features.INLINE_PTX)

    def _fastest(self, trials: Sequence[Trial], rows: int, others: Iterable[Tile], default: Tile) -> Tile:
        work = trials[0].work(rows)
        sound = [default, *(tile for tile in others if tile.stages > 1 and self._is_sound(trials, tile))]
        seconds = {tile: self._device.seconds(functools.partial(work, tile=tile)) for tile in sound}
        seconds[default] *= _LEAST_GAIN
        return min(sound, key=seconds.__getitem__)

    def choose_tile(self, trials: Sequence[Trial], rows: int) -> None:
        """For the class that a step of so many rows is in. Checking has no time limit, and timing has."""
        matrix, row_class = trials[0].matrix, tiles.row_class(trials[0].tile_rows(rows))
        candidates = iter(tiles.candidates(matrix, row_class, features.capability_of(self._gpu)))
        tile = next((tile for tile in candidates if self._is_sound(trials, tile)), None)
        if tile is None:
            faults = [fault for (_, fault), matrices in self._dropped.items() if str(matrix) in matrices]
            cause = faults[-1] if faults else "it does not fit"
            raise refusal(self._device, f"with {matrix}, even the last tile for {row_class} rows fails, since {cause}")
        key = self._key(trials[0], "fastest", row_class, tile, [trial.epilogue for trial in trials])
        if _is_large(matrix):
            if time.monotonic() < self._deadline or device_cache.recall(self._device, key):
                tile = Tile(*self._verdict(key, functools.partial(self._fastest, trials, rows, candidates, tile)))
            else:
                self.num_untimed += 1
        tiles.CHOSEN.setdefault((self._gpu, matrix), {})[row_class] = tile

    def choose_library(self, trials: Sequence[Trial], rows: int) -> None:
        """After the tiles. The bits are compared at every start, since a library can change without torch's version."""
        first = trials[0]
        matrix, operand_rows = first.matrix, first.operand_rows(rows)
        if (
            not libraries.serves(matrix, features.capability_of(self._gpu))
            or first.tile_rows(rows) <= tiles.FEW_ROWS
            or not _is_large(matrix)
            or operand_rows * (matrix.outputs + matrix.inputs) * _BYTES_FOR_EACH_SUM > self._free_bytes
        ):
            return
        tile = tiles.tile_for(self._gpu, matrix, first.tile_rows(rows))

        def agrees(trial: Trial) -> bool:
            work = trial.work(rows)
            return have_same_bits(work(by_library=True), work(tile=tile))

        def is_faster() -> bool:
            work = first.work(rows)
            theirs, ours = functools.partial(work, by_library=True), functools.partial(work, tile=tile)
            return self._device.seconds(theirs) < self._device.seconds(ours)

        way = f"{libraries.name(matrix)} at some row counts"
        if self._passes(trials, way, agrees) and self._verdict(self._key(first, "is faster", operand_rows), is_faster):
            libraries.CHOSEN.update((self._gpu, matrix, trial.sums_dtype, operand_rows) for trial in trials)


def _choose(device: CudaDevice, by_matrix: Sequence[Sequence[Trial]], row_counts: Sequence[int]) -> None:
    allowed = _allowed_seconds()
    chooser = _Chooser(device, allowed)
    classes = {
        (trials, tiles.row_class(trials[0].tile_rows(rows))): rows for rows in row_counts for trials in by_matrix
    }

    def rehearse() -> None:
        for (trials, _), rows in classes.items():
            chooser.rehearse(trials, rows)

    compile_ahead(device.device, "for the products", rehearse)
    chooser.start_clock()
    with progress.stage("Checking and tuning the products", len(classes) + 2 * len(by_matrix)) as stage:
        for trials in stage.each(by_matrix):
            chooser.check_ptx(trials)
        for (trials, _), rows in stage.each(classes.items()):
            chooser.choose_tile(trials, rows)
        for trials in stage.each(by_matrix):
            for rows in row_counts:
                chooser.choose_library(trials, rows)
    chooser.warn()
    if chooser.num_untimed and allowed > 0:
        logger.info("Tuning has had its %g s, and leaves %d products to the next start", allowed, chooser.num_untimed)


def choose_products(device: CudaDevice, products: Iterable[Call], row_counts: Iterable[int]) -> None:
    """For steps of these row counts, fewest first. What the time allowed does not reach is timed at the next start."""
    distinct: dict[tuple[Matrix, int], dict[str, Trial]] = collections.defaultdict(dict)
    for call in products:
        trial = trial_of(device.device, call)
        distinct[trial.matrix, trial.operand_rows(1)][trial.epilogue] = trial
    by_matrix = [tuple(trials.values()) for trials in distinct.values()]
    choose = functools.partial(_choose, device, by_matrix, sorted(row_counts))
    check_with_or_without_dependent_launch(device, choose, "the products")
