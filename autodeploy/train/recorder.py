"""An engine without a drafter, whose requests also return the states that the capture pass brings out."""

import threading
from collections.abc import Iterable
from typing import Any

import torch

from autodeploy.compiler.build import build
from autodeploy.core.config import EngineConfig
from autodeploy.core.sampling import SamplingParams
from autodeploy.factories.causal_lm import CausalLMFactory
from autodeploy.runtime.request import Job, Request, Update


class Recording:
    """One running request. Its last token is never fed to the model, and so has no state."""

    def __init__(self, prompt: list[int], params: SamplingParams, stops: Iterable[int], *, record: bool) -> None:
        length = len(prompt) + (params.max_tokens or 1)
        recorder = self._record if record else None
        job = Job(prompt, params, length, dict.fromkeys(stops), params.seed or 0, self._deliver, recorder)
        self.request = Request(job)
        self._states: list[torch.Tensor] = []
        self._rows, self._ended = 0, threading.Event()

    def wait(self) -> Update:
        """What the last step gave."""
        self._ended.wait()
        if self._last.error is not None:
            raise self._last.error
        return self._last

    def states(self) -> torch.Tensor:
        """A row for each token that was run, which after an abort may be none. It can be taken once.

        A request and its recording refer to each other, so states that stayed would wait for the garbage collector.
        """
        self.wait()
        states, self._states = self._states, []
        return torch.cat(states) if states else torch.empty(0, 0)

    def _record(self, position: int, states: torch.Tensor) -> None:
        new = states[self._rows - position :]  # A request that was preempted runs its tokens again.
        self._states.append(new.clone())
        self._rows += len(new)

    def _deliver(self, update: Update) -> None:
        if update.finish_reason is not None:
            self._last = update
            self._ended.set()


class Recorder:
    """Callers check their own ids, and that prompt and answer fit in `max_seq_len`."""

    def __init__(self, config: EngineConfig, target: CausalLMFactory, aux_hidden_layers: tuple[int, ...]) -> None:
        compiled = build(config, target, None, aux_hidden_layers)
        self.max_seq_len, self._engine, self.together = compiled.max_seq_len, compiled.engine, compiled.together
        self.stopped, self._lock = False, threading.Lock()

    def start(self, prompt: list[int], stops: Iterable[int] = (), *, record: bool = True, **params: Any) -> Recording:
        recording = Recording(prompt, SamplingParams(**params), stops, record=record)
        with self._lock:
            if self.stopped:
                recording.request.end()
            else:
                self._engine.submit([recording.request])
        return recording

    def abort(self, recordings: Iterable[Recording]) -> None:
        self._engine.abort(recording.request for recording in recordings)

    def stop(self) -> None:
        """Aborts what is running, and whatever is started later, and frees the weights. For any thread."""
        with self._lock:
            self.stopped = True
        self._engine.shutdown()
