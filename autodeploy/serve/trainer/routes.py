"""The routes that load adapters, change weights, pause and sleep. They have vLLM's names, where it has them."""

import asyncio
import operator
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response

from autodeploy.base.errors import frames_of, summary
from autodeploy.base.log import logger
from autodeploy.serve.errors import ApiError, json_response
from autodeploy.serve.fields import Json
from autodeploy.serve.remote.client import beside_the_engine
from autodeploy.serve.service import Service
from autodeploy.serve.trainer import bodies
from autodeploy.serve.trainer.folder import TrainerFolder

_OF_NCCL = "/init_weight_transfer_engine", "/start_weight_update", "/update_weights", "/finish_weight_update"
_NO_NCCL = (
    "This server takes no weights over NCCL. Save them under its --trainer-dir, and post that folder to "
    "/update_weights_from_disk. Or train a LoRA adapter against a server with --enable-lora"
)


async def _allowed(check: Callable[[str], Path], given: str, param: str) -> Path:
    try:
        return await asyncio.to_thread(check, given)
    except (ValueError, OSError) as error:
        raise ApiError(400, f"{param} cannot be used: {error}", param=param) from None


class _Trainer:
    """Each method answers one route. They take no place in the queue, and go on if their client leaves."""

    def __init__(self, service: Service, folder: TrainerFolder) -> None:
        self._service = service
        self._folder = folder
        self._in_order = ThreadPoolExecutor(1, "autodeploy-trainer")

    async def load_lora_adapter(self, order: bodies.LoadAdapter) -> Json:
        folder = await _allowed(self._folder.adapter, order.lora_path, "lora_path")
        await self._service.models.load(order.lora_name, folder, replaces=order.load_inplace)
        return self._service.models.cards()[order.lora_name]

    async def unload_lora_adapter(self, order: bodies.UnloadAdapter) -> Json:
        self._service.models.unload(order.lora_name)
        return {"id": order.lora_name, "object": "model", "deleted": True}

    async def update_weights_from_disk(self, order: bodies.UpdateWeights) -> Json:
        folder = await _allowed(self._folder.checkpoint, order.model_path, "model_path")
        return {"weights_version": await self._change("update_weights", folder, drafter=order.drafter)}

    async def sleep(self, order: bodies.Sleep) -> Json:
        await self._change("sleep", order.level)
        return await self.is_sleeping()

    async def wake_up(self, order: bodies.WakeUp) -> Json:
        await self._change("wake_up", order.tags)
        return await self.is_sleeping()

    async def is_sleeping(self) -> Json:
        return {"is_sleeping": self._service.engine.is_sleeping}

    async def pause(self, order: bodies.PauseRequests) -> Json:
        """With "keep", running requests go on to their ends, since none may see two versions."""
        pause = self._service.pause
        pause.begin()
        if order.mode != "keep":
            if order.mode == "abort" and not order.wait_for_inflight_requests:
                pause.abort_running()
            await pause.until_none_runs()
            if order.clear_cache:
                await self._change("reset_prefix_cache")
        return {"status": "paused"}

    async def resume(self, _: bodies.Order) -> Json:
        self._service.pause.end()
        return {"status": "resumed"}

    async def is_paused(self) -> Json:
        return {"is_paused": self._service.pause.is_on}

    async def reset_caches(self, _: bodies.ResetCache) -> Json:
        await self._change("reset_prefix_cache")
        return {"success": True}

    async def server_info(self) -> Json:
        read = operator.attrgetter("weights_version")
        version = await asyncio.to_thread(beside_the_engine, self._service.engine, read)
        ours = {"weights_version": version, "max_samples": self._service.capacity}
        return {"vllm_config": self._service.served.vllm_config} | ours

    async def get_world_size(self) -> Json:
        return {"world_size": self._service.served.vllm_config["parallel_config"]["world_size"]}

    async def _change(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Calls a method of the engine's client. An error that leaves the engine sound is the request's fault."""
        engine, work = self._service.engine, operator.methodcaller(method, *arguments, **options)
        try:
            return await asyncio.wrap_future(self._in_order.submit(beside_the_engine, engine, work))
        except (ValueError, OSError) as error:
            if engine.failure is None:
                raise ApiError(400, str(error)) from None
            raise ApiError(500, f"{summary(error)}. The engine has failed: {summary(engine.failure)}") from None


def add_trainer_routes(routes: APIRouter, service: Service, folder: TrainerFolder) -> None:
    trainer = _Trainer(service, folder)

    async def answered(answer: Awaitable[Json]) -> Response:
        try:
            return json_response(await answer)
        except ApiError:
            raise
        except Exception as error:
            logger.error("A trainer's request failed:\n%s", frames_of(error))
            raise ApiError(500, f"The request failed: {summary(error)}") from None

    def get(path: str, answer: Callable[[], Awaitable[Json]]) -> None:
        @routes.get(path, name=answer.__name__)
        async def respond() -> Response:
            return await answered(answer())

    def post(path: str, kind: type[bodies.Order], answer: Callable[[Any], Awaitable[Json]]) -> None:
        body = {"content": {"application/json": {"schema": kind.model_json_schema()}}}

        @routes.post(path, name=answer.__name__, openapi_extra={"requestBody": body})
        async def respond(request: Request) -> Response:
            return await answered(answer(await kind.of(request)))

    async def refuse_nccl() -> Response:
        raise ApiError(501, _NO_NCCL, code="unsupported_route")

    post("/v1/load_lora_adapter", bodies.LoadAdapter, trainer.load_lora_adapter)
    post("/v1/unload_lora_adapter", bodies.UnloadAdapter, trainer.unload_lora_adapter)
    post("/update_weights_from_disk", bodies.UpdateWeights, trainer.update_weights_from_disk)
    post("/sleep", bodies.Sleep, trainer.sleep)
    post("/wake_up", bodies.WakeUp, trainer.wake_up)
    post("/pause", bodies.PauseRequests, trainer.pause)
    post("/resume", bodies.Order, trainer.resume)
    post("/reset_prefix_cache", bodies.ResetCache, trainer.reset_caches)
    post("/reset_encoder_cache", bodies.ResetCache, trainer.reset_caches)
    get("/is_sleeping", trainer.is_sleeping)
    get("/is_paused", trainer.is_paused)
    get("/server_info", trainer.server_info)
    get("/get_world_size", trainer.get_world_size)
    for path in _OF_NCCL:
        routes.add_api_route(path, refuse_nccl, methods=["POST"], include_in_schema=False)
