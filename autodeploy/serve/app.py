"""The FastAPI app and its routes."""

import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from autodeploy.core.serving import ServerConfig
from autodeploy.llm import LLM
from autodeploy.serve import gate
from autodeploy.serve.errors import ApiError, json_response
from autodeploy.serve.exchange import Exchange
from autodeploy.serve.protocol import ChatBody, CompletionBody
from autodeploy.serve.service import Service


def _openai_routes(service: Service) -> APIRouter:
    async def check_caller(request: Request) -> None:
        gate.check_caller(request, service.config.api_key)

    routes = APIRouter(prefix="/v1", dependencies=[Depends(check_caller)])
    card = {"id": service.model, "object": "model", "created": int(time.time()), "owned_by": "autodeploy"}
    card["max_model_len"] = service.max_seq_len

    @routes.post("/chat/completions")
    async def chat() -> Response:
        return Exchange(service, ChatBody)

    @routes.post("/completions")
    async def complete() -> Response:
        return Exchange(service, CompletionBody)

    @routes.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @routes.get("/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name)
        return json_response(card)

    return routes


def create_app(llm: LLM, **options: Any) -> FastAPI:
    """An ASGI app that serves `llm`, which stays the caller's to shut down. The options are `ServerConfig`'s fields."""
    service = Service(llm, ServerConfig(**options))
    # The generated pages would load their scripts from another site. A redirect would quote the Host header.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.service = service
    app.include_router(_openai_routes(service))

    @app.get("/health")
    async def health() -> Response:
        service.probe()
        service.check_health()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(service.metrics_text(), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        service.metrics.count_error(error.status)
        return error.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        body = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']:.200}").body()
        return json_response(body, error.status_code, dict(error.headers or {}))

    return app
