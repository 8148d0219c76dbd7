"""The adapters that have been read into memory."""

import os
import threading
from collections import OrderedDict
from pathlib import Path
from weakref import WeakValueDictionary

from autodeploy.base.opened_files import Stamp
from autodeploy.core.adapters import AdapterSlots, LoadedAdapter, LoRARequest

_Version = tuple[str, tuple[Stamp | None, ...]]


def _version_of(request: LoRARequest) -> _Version:
    """Tells apart the adapters that one folder has held. A Hub id has no files here, and so one version."""
    files = sorted(Path(request.lora_path).expanduser().glob("adapter_*"))
    return os.fspath(request.lora_path), tuple(map(Stamp.of, files))


class AdapterLibrary:
    """Holds the adapters that requests are using, the `capacity` latest, and those that are pinned.

    Any thread may call it. Reading one adapter holds up no request for another.
    """

    def __init__(self, slots: AdapterSlots, capacity: int) -> None:
        self._slots = slots
        self._capacity = capacity
        self.lock = threading.Lock()  # Guards all that follows.
        self._in_memory: WeakValueDictionary[_Version, LoadedAdapter] = WeakValueDictionary()
        self._latest: OrderedDict[str, LoadedAdapter] = OrderedDict()  # By path. The last is the latest used.
        self._pinned: dict[LoRARequest, LoadedAdapter] = {}
        self._reading: WeakValueDictionary[_Version, threading.Semaphore] = WeakValueDictionary()

    def get(self, request: LoRARequest) -> LoadedAdapter:
        """The adapter that was pinned for the request, or else the one that its folder holds now."""
        if (pinned := self._pinned.get(request)) is not None:
            return pinned
        adapter = self._read(request)
        path = os.fspath(request.lora_path)
        with self.lock:
            self._latest[path] = adapter
            self._latest.move_to_end(path)
            if len(self._latest) > self._capacity:
                self._latest.popitem(last=False)
        return adapter

    def pin(self, request: LoRARequest) -> LoadedAdapter:
        """Reads the adapter now. Until `forget`, the request gets that one, whatever becomes of its files."""
        adapter = self._pinned[request] = self._read(request)
        return adapter

    def forget(self, request: LoRARequest) -> None:
        """Requests that have the adapter already go on with it."""
        with self.lock:
            self._pinned.pop(request, None)
            self._latest.pop(os.fspath(request.lora_path), None)

    def _read(self, request: LoRARequest) -> LoadedAdapter:
        version = _version_of(request)
        with self.lock:
            one_reader = self._reading.setdefault(version, threading.Semaphore())
        with one_reader:
            if (adapter := self._in_memory.get(version)) is None:
                adapter = self._in_memory[version] = self._slots.read(request.lora_path, request.lora_name)
        return adapter
