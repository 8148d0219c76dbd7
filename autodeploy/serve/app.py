"""The FastAPI app and its routes."""

import functools
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware

from autodeploy.llm import LLM
from autodeploy.serve import gate, tokens
from autodeploy.serve.completions import ChatAnswer, CompletionAnswer
from autodeploy.serve.config import ServerConfig
from autodeploy.serve.errors import ApiError, json_response
from autodeploy.serve.exchange import Generation, Query
from autodeploy.serve.fields import Json, RequestFields
from autodeploy.serve.messages.answer import MessagesAnswer
from autodeploy.serve.messages.request import MessagesRequest
from autodeploy.serve.protocol import ChatBody, CompletionBody
from autodeploy.serve.request_log import Logging, RequestLog
from autodeploy.serve.responses.answer import ResponsesAnswer
from autodeploy.serve.responses.request import ResponsesRequest
from autodeploy.serve.served_model import ServedModel
from autodeploy.serve.service import Service
from autodeploy.serve.token_generation import GenerateAnswer, GenerateRequest
from autodeploy.serve.trainer.folder import TrainerFolder
from autodeploy.serve.trainer.routes import add_trainer_routes

# The routes read their own bodies, within the limits, so FastAPI does not know these.
_BODIES: dict[str, type[RequestFields]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
    "/v1/messages/count_tokens": MessagesRequest,
    "/inference/v1/generate": GenerateRequest,
    "/tokenize": tokens.TokenizeBody,
    "/detokenize": tokens.DetokenizeBody,
}


def _guarded_routes(service: Service) -> APIRouter:
    async def check_caller(request: Request) -> None:
        gate.check_caller(request, service.config)

    routes = APIRouter(dependencies=[Depends(check_caller)])

    @routes.post("/v1/chat/completions")
    async def chat() -> Response:
        return Generation(service, ChatBody.parse, ChatAnswer)

    @routes.post("/v1/completions")
    async def complete() -> Response:
        return Generation(service, CompletionBody.parse, CompletionAnswer)

    @routes.post("/v1/responses")
    async def responses() -> Response:
        return Generation(service, ResponsesRequest.parse_as_chat, ResponsesAnswer)

    @routes.post("/v1/messages")
    async def messages() -> Response:
        return Generation(service, MessagesRequest.parse_as_chat, MessagesAnswer)

    @routes.post("/v1/messages/count_tokens")
    async def count_tokens() -> Response:
        return Query(service, tokens.count_tokens)

    @routes.post("/inference/v1/generate")
    async def generate() -> Response:
        return Generation(service, GenerateRequest.parse_as_completion, GenerateAnswer)

    @routes.post("/tokenize")
    async def tokenize() -> Response:
        return Query(service, tokens.tokenize)

    @routes.post("/detokenize")
    async def detokenize() -> Response:
        return Query(service, tokens.detokenize)

    @routes.get("/v1/models")
    async def models() -> Response:
        cards = list(service.models.cards().values())
        page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return json_response({"object": "list", "data": cards} | page)

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.models.check(name)
        return json_response(service.models.cards()[name])

    if service.config.trainer_dir is not None:
        add_trainer_routes(routes, service, TrainerFolder(service.config.trainer_dir))
    return routes


def _description(app: FastAPI, root_path: str | None) -> Json:
    """The OpenAPI document."""
    servers: Any = [{"url": root_path}] if root_path else None
    document = get_openapi(title=app.title, version=app.version, routes=app.routes, servers=servers)
    references, schemas = models_json_schema(
        [(body, "validation") for body in _BODIES.values()], ref_template="#/components/schemas/{model}"
    )
    for path, body in _BODIES.items():
        content = {"application/json": {"schema": references[body, "validation"]}}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return document


def create_app(llm: LLM, **options: Any) -> FastAPI:
    """An ASGI app that serves `llm`, which stays the caller's to shut down. The options are `ServerConfig`'s fields."""
    return app_for(Service(llm.engine_client, ServedModel.of(llm), ServerConfig(**options)))


def app_for(service: Service) -> FastAPI:
    app = bare_app(service.config)
    add_service(app, service)
    return app


def bare_app(config: ServerConfig, lobby: Middleware | None = None) -> FastAPI:
    """All of an app that needs no model. Requests may wait in `lobby` until `add_service`."""
    rooted = [Middleware(gate.RootPath, root=config.root_path)] if config.root_path else []
    innermost = [lobby, *rooted] if lobby else []
    app = FastAPI(
        title="autodeploy",
        version=version("autodeploy"),
        middleware=[*rooted, Middleware(Logging), Middleware(gate.CrossOrigin, config=config), *innermost],
        openapi_url=None,  # The generated pages would load their scripts from another site.
        redirect_slashes=False,  # A redirect would quote the Host header.
    )
    app.state.service = None

    @app.get("/version")
    async def release() -> Response:
        return json_response({"version": app.version})

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        app.state.service.note_failure(error, RequestLog.of(request.scope))
        return error.response(request.scope["path"])

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {path:.200}")
        RequestLog.of(request.scope).fail(refusal)
        response = refusal.response(path)
        response.headers.update(error.headers or {})
        return response

    return app


def add_service(app: FastAPI, service: Service) -> None:
    app.state.service = service
    app.include_router(_guarded_routes(service))
    description = functools.cache(lambda: _description(app, service.config.root_path))

    @app.get("/health")
    async def health() -> Response:
        service.probe()
        service.check_health()
        return json_response({"status": service.status()})

    @app.get("/metrics")
    def metrics() -> Response:
        try:
            return Response(service.metrics_text(), media_type=CONTENT_TYPE_LATEST)
        except RuntimeError:  # The engine's process has gone.
            service.check_health()
            raise

    @app.get("/openapi.json", include_in_schema=False)
    def openapi() -> Response:
        return json_response(description())
