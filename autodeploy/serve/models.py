"""The names that a request's `model` may have: the base model's own, and its adapters'."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from autodeploy.base.errors import summary
from autodeploy.base.log import logger
from autodeploy.core.adapters import LoRARequest
from autodeploy.runtime.client import Client, EngineClient
from autodeploy.serve.config import ServerConfig
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Json
from autodeploy.serve.remote.client import beside_the_engine
from autodeploy.serve.served_model import ServedModel

_THREADS_FOR_READING = 8  # An adapter has at most one, so a slow download holds up no other.
_ids = itertools.count(2**32)  # Several apps may share an engine, with each other and with its program's own requests.


def _pin(request: LoRARequest, engine: EngineClient) -> None:
    assert engine.input_processor.adapters is not None
    engine.input_processor.adapters.pin(request)


def _forget(request: LoRARequest, engine: EngineClient) -> None:
    if engine.input_processor.adapters is not None:
        engine.input_processor.adapters.forget(request)


def _card(name: str, max_seq_len: int, created: datetime) -> Json:
    """Both APIs list models at the same path, so it has OpenAI's fields and then Anthropic's."""
    return {
        "id": name,
        "object": "model",
        "created": int(created.timestamp()),
        "owned_by": "autodeploy",
        "max_model_len": max_seq_len,
        "type": "model",
        "display_name": name,
        "created_at": created.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": max_seq_len - 1,
        "max_tokens": max_seq_len - 1,
    }


@dataclass
class ServedAdapter:
    request: LoRARequest
    parent: str
    reading: Future[None]  # The latest attempt.
    created: datetime = field(default_factory=lambda: datetime.now(UTC))
    num_holders: int = 1  # Its name, and the open requests that have named it.

    @property
    def is_read(self) -> bool:
        return self.reading.done() and self.reading.exception() is None


class Models:
    """For use from one event loop. An adapter stays in the engine's memory while it has a name or a request."""

    def __init__(self, engine: Client[Any], model: ServedModel, config: ServerConfig) -> None:
        self.base_names = tuple(config.served_model_name or [model.name])
        self._engine = engine
        self._takes_adapters = model.takes_adapters
        self._max_seq_len = model.max_seq_len
        self._created = datetime.now(UTC)
        self._readers = ThreadPoolExecutor(_THREADS_FOR_READING, "autodeploy-adapters")
        self._adapters: dict[str, ServedAdapter] = {}
        config.check_adapters(self.base_names, enable_lora=model.takes_adapters)
        for module in config.modules:
            self._adapters[module.name] = self._opened(module.name, module.path, module.base_model_name)
        for name, adapter in self._adapters.items():
            if error := adapter.reading.exception():
                logger.warning("The adapter %r cannot be used, so its requests will fail: %s", name, summary(error))
            else:
                logger.info("Adapter %r: %s", name, adapter.request.lora_path)

    def check(self, name: str | None) -> None:
        if name not in (None, *self.base_names) and name not in self._adapters:
            known = ", ".join(map(repr, [*self.base_names, *self._adapters]))
            message = f"The model {name!r:.200} does not exist. This server has {known}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def cards(self) -> dict[str, Json]:
        cards = {name: _card(name, self._max_seq_len, self._created) for name in self.base_names}
        for name, adapter in self._adapters.items():
            origin = {"root": str(adapter.request.lora_path), "parent": adapter.parent}
            cards[name] = _card(name, self._max_seq_len, adapter.created) | origin
        return cards

    @contextlib.contextmanager
    def chosen(self, name: str | None) -> Iterator[ServedAdapter | None]:
        """The adapter that has this name now. It can be used until this ends, even if it is unloaded or replaced."""
        self.check(name)
        if name is None or (adapter := self._adapters.get(name)) is None:
            yield None
            return
        adapter.num_holders += 1
        try:
            yield adapter
        finally:
            self._release(adapter)

    async def read_again(self, adapter: ServedAdapter) -> None:
        """For one that could not be read, whose files may have been mended. Requests share an attempt."""
        if adapter.reading.done() and not adapter.is_read:
            adapter.reading = self._read(adapter.request)
        await self._until_read(adapter, "model")

    async def load(self, name: str, folder: Path, *, replaces: bool) -> None:
        """An adapter that cannot be used changes nothing."""
        self._check_loadable(name, replaces=replaces)
        adapter = self._opened(name, folder)
        try:
            await self._until_read(adapter, "lora_path")
            self._check_loadable(name, replaces=replaces)  # Another request may have taken the name meanwhile.
        except BaseException:
            self._release(adapter)
            raise
        if replaced := self._adapters.get(name):
            self._release(replaced)
        self._adapters[name] = adapter

    def unload(self, name: str) -> None:
        if name not in self._adapters:
            raise ApiError(404, f"No adapter is called {name!r:.200}", param="lora_name", code="model_not_found")
        self._release(self._adapters.pop(name))

    def _check_loadable(self, name: str, *, replaces: bool) -> None:
        if not self._takes_adapters:
            raise ApiError(400, "This server takes no adapters. Start it with --enable-lora")
        if name in self.base_names:
            raise ApiError(400, f"{name!r:.200} is a name of the base model. Choose another", param="lora_name")
        if name in self._adapters and not replaces:
            message = f"The adapter {name!r:.200} is loaded already. Unload it, or set load_inplace to replace it"
            raise ApiError(400, message, param="lora_name")

    def _opened(self, name: str, path: str | Path, parent: str | None = None) -> ServedAdapter:
        request = LoRARequest(name, next(_ids), path)
        return ServedAdapter(request, parent if parent in self.base_names else self.base_names[0], self._read(request))

    def _read(self, request: LoRARequest) -> Future[None]:
        return self._readers.submit(beside_the_engine, self._engine, functools.partial(_pin, request))

    async def _until_read(self, adapter: ServedAdapter, param: str) -> None:
        try:
            await asyncio.shield(asyncio.wrap_future(adapter.reading))
        except (ValueError, OSError) as error:
            message = f"The adapter {adapter.request.lora_name!r:.200} cannot be used: {error}"
            raise ApiError(400, message, param=param, code="invalid_adapter") from None

    def _release(self, adapter: ServedAdapter) -> None:
        adapter.num_holders -= 1
        if adapter.num_holders == 0:
            forget = functools.partial(_forget, adapter.request)
            adapter.reading.add_done_callback(lambda _: self._readers.submit(beside_the_engine, self._engine, forget))
