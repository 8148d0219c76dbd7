"""Compiles the kernels of a stage of start-up on several threads, before that stage launches them one by one.

The stage is rehearsed on the meta device, where tensors have their types and offsets but no values, and its launches
are recorded. A kernel that this misses, or fails to compile, is compiled at its first launch as usual.
"""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import triton

from autodeploy.base import disk_cache, private_triton, progress
from autodeploy.base.errors import summary
from autodeploy.base.log import logger
from autodeploy.kernels.private_torch import pytree
from autodeploy.kernels.triton import attention_routes, features, launch, tiles

META = torch.device("meta")
_FEATURES = features.DEPENDENT_LAUNCH, features.INLINE_PTX, features.FAST_TILES
_MOST_THREADS = 8  # A compile holds the GIL for a quarter of its time, so more would only wait.


def _is_interpreted() -> bool:
    return triton.knobs.runtime.interpret


def hash_triton_meanwhile() -> None:
    def run() -> None:
        try:
            private_triton.hash_installation()
        except Exception as error:
            logger.info("Triton's installation could not be hashed ahead: %s", summary(error))

    if not _is_interpreted():
        threading.Thread(target=run, name="autodeploy-triton-hash").start()


def on_meta(work: Any) -> Callable[..., Any]:
    """A `functools.partial` with the likes of its tensors on the meta device."""
    args, options = pytree.tree_map_only(torch.Tensor, lambda x: x.to(META), (work.args, work.keywords))
    return functools.partial(work.func, *args, **options)


class _Compilers(ThreadPoolExecutor):
    def __init__(self, gpu: torch.device) -> None:
        super().__init__(min(len(os.sched_getaffinity(0)), _MOST_THREADS), "autodeploy-compiler")
        self._gpu = gpu
        self.is_stopped = False  # Triton would wait forever for a future that was cancelled.

    def submit(self, job: Callable[..., Any], /, *args: Any, **options: Any) -> Future[Any]:
        def run() -> Any:
            if self.is_stopped:
                raise InterruptedError
            # A kernel asks for the capability of the current GPU, which each thread has its own of.
            with torch.cuda.device(self._gpu) if self._gpu.type == "cuda" else contextlib.nullcontext():
                return job(*args, **options)

        return super().submit(run)


def _compile(gpu: torch.device, launches: Iterable[launch.Launch], purpose: str) -> None:
    with (
        progress.stage(f"Compiling kernels {purpose}") as stage,
        _Compilers(gpu) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
    ):
        try:
            kernels = [function.warmup(*args, grid=grid, **options) for function, grid, args, options in launches]
            pending = dict.fromkeys(kernel for kernel in kernels if isinstance(kernel, triton.FutureKernel))
            stage.total = len(pending)
            launchers = {}
            for kernel in stage.each(pending):
                if (compiled := kernel.result(ignore_errors=True)) is None:
                    logger.info("A kernel could not be compiled ahead, and is left to its first launch")
                elif (signature := private_triton.launcher_signature(compiled)) not in launchers:
                    launchers[signature] = pool.submit(private_triton.build_launcher, compiled)
            for launcher in launchers.values():
                launcher.result()
        finally:
            pool.is_stopped = True


@contextlib.contextmanager
def _meta_standing_for(gpu: torch.device) -> Iterator[None]:
    """Gives the meta device what has been chosen, dropped or set aside for the GPU. Only its libraries need values."""
    unused = [feature for feature in _FEATURES if not features.uses(gpu, feature)]
    chosen = {(META, matrix): by_rows for (device, matrix), by_rows in tiles.CHOSEN.items() if device == gpu}
    dropped: set[Any] = {(META, *entry[1:]) for entry in attention_routes.DROPPED if entry[0] == gpu}
    tiles.CHOSEN.update(chosen)
    attention_routes.DROPPED.update(dropped)
    try:
        with features.without(META, *unused):
            yield
    finally:
        attention_routes.DROPPED.difference_update(dropped)
        for key in chosen:
            del tiles.CHOSEN[key]


def compile_ahead(gpu: torch.device, purpose: str, rehearse: Callable[[], object]) -> None:
    """`rehearse` does on `META` what is about to be done on the GPU. `purpose` continues "Compiling kernels"."""
    if _is_interpreted():
        return
    try:
        with progress.stage(f"Listing the kernels {purpose}"), _meta_standing_for(gpu), launch.recording() as launches:
            rehearse()
        # In a context of its own, since Triton 3.6 stays in its asynchronous mode if it is interrupted.
        contextvars.copy_context().run(_compile, gpu, launches.values(), purpose)
    except Exception as error:
        logger.warning("The kernels %s will be compiled one by one, which is slower: %s", purpose, summary(error))


def compile_ahead_once(gpu: torch.device, purpose: str, rehearse: Callable[[], object], key: Any) -> None:
    """For a stage of every start. Its note under `key` lies in Triton's cache, so that it goes when the kernels go."""
    if _is_interpreted():
        return
    note = Path(triton.knobs.cache.dir, f"autodeploy-{disk_cache.digest(key)}")
    if not note.exists():
        compile_ahead(gpu, purpose, rehearse)
        try:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
        except OSError as error:
            logger.info("The next start will list the kernels again, since %s", summary(error))
