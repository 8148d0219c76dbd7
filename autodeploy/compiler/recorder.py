"""An engine without a drafter, whose requests also return the hidden states that the capture pass brings out."""

import threading
from collections.abc import Iterable
from typing import Any

import torch

from autodeploy.compiler.build import build
from autodeploy.core.config import EngineConfig
from autodeploy.core.sampling import SamplingParams
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.runtime.request import Request, Sequence, SequenceUpdate


class Recording:
    """One running request. Its last token is never fed to the model, and so has no hidden state."""

    def __init__(self, prompt: list[int], params: SamplingParams, stops: Iterable[int], *, record: bool) -> None:
        length = len(prompt) + (params.max_tokens or 1)
        seed = params.seed or 0
        recorder = self._record if record else None
        request = Request(prompt, params, length, dict.fromkeys(stops), seed, self._deliver, on_hidden_states=recorder)
        self.sequence = Sequence(request)
        self._states: list[torch.Tensor] = []
        self._rows = 0
        self._ended = threading.Event()

    def wait(self) -> SequenceUpdate:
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

    def _deliver(self, update: SequenceUpdate) -> None:
        if update.finish:
            self._last = update
            self._ended.set()


class Recorder:
    """Starts recordings. Callers check their own ids, and that prompt and answer fit in `max_seq_len`."""

    def __init__(self, config: EngineConfig, target: CausalLMFactory, aux_hidden_layers: tuple[int, ...]) -> None:
        compiled = build(config, target, None, aux_hidden_layers)
        self.max_seq_len = compiled.max_seq_len
        self.together = compiled.client.on_all_ranks
        self.stopped = False
        self._engine = compiled.client
        self._lock = threading.Lock()

    def start(self, prompt: list[int], stops: Iterable[int] = (), *, record: bool = True, **params: Any) -> Recording:
        recording = Recording(prompt, SamplingParams(**params), stops, record=record)
        with self._lock:
            if self.stopped:
                recording.sequence.request.deliver(recording.sequence.abort())
            else:
                self._engine.submit([recording.sequence])
        return recording

    def abort(self, recordings: Iterable[Recording]) -> None:
        self._engine.abort(recording.sequence for recording in recordings)

    def stop(self) -> None:
        """Aborts what is running, and whatever is started later, and frees the weights. For any thread."""
        with self._lock:
            self.stopped = True
        self._engine.shutdown()
