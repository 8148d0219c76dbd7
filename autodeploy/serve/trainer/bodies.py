"""What the trainer's routes take, in a JSON body or, as in vLLM, in the query."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import ConfigDict, Field
from starlette.requests import Request

from autodeploy.serve import gate
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Json, Many, RequestFields, json_fields, unsupported

_MAX_BODY_BYTES = 2**16
_Name = Annotated[str, Field(min_length=1, max_length=256)]
_Path = Annotated[str, Field(min_length=1, max_length=4096)]
_OFF = False, "false", "False"


class Order(RequestFields):
    """Unlike a request for text, it may have no unknown field: what it changes, it changes for everyone."""

    model_config = ConfigDict(strict=False)  # A query has only strings.

    @classmethod
    def _on_unknown(cls, name: str) -> None:
        raise unsupported(name, f"This route takes {', '.join(cls.model_fields) or 'none'}.")

    @classmethod
    async def of(cls, request: Request) -> Self:
        data = await gate.read_body(request, _MAX_BODY_BYTES, lambda _: None)
        body = json_fields(data) if data.strip() else {}
        query: Json = dict(request.query_params)
        if "tags" in query:
            query["tags"] = request.query_params.getlist("tags")
        for name in sorted(body.keys() & query.keys()):
            raise ApiError(400, f"{name!r:.80} is in both the query and the body", param=name)
        return cls.checked(body | query)


class UnloadAdapter(Order):
    HARMLESS = ("lora_int_id",)

    lora_name: _Name


class LoadAdapter(Order):
    UNSUPPORTED: ClassVar = {"is_3d_lora_weight": _OFF}

    lora_name: _Name
    lora_path: _Path
    load_inplace: bool = False


class UpdateWeights(Order):
    model_path: _Path
    drafter: bool = False


class Sleep(Order):
    UNSUPPORTED: ClassVar = {"mode": ["wait"]}
    ADVICE: ClassVar = {"mode": "Running requests finish first. /pause can abort them."}

    level: int = Field(1, ge=1, le=2)


class WakeUp(Order):
    tags: Many[str] | None = None


class PauseRequests(Order):
    mode: Literal["abort", "wait", "keep"] = "abort"
    wait_for_inflight_requests: bool = False
    clear_cache: bool = True


class ResetCache(Order):
    UNSUPPORTED: ClassVar = {"reset_running_requests": _OFF, "reset_external": _OFF}
