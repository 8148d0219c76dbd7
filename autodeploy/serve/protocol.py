"""The schemas of request bodies. A field that is not here is refused by name, unless it is null."""

import difflib
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from autodeploy.serve.errors import ApiError

# Unsupported fields, with the values that have no effect and so are accepted.
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "functions": [[]],
    "function_call": ["none"],
    "modalities": [["text"]],
    "parallel_tool_calls": [False, True],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}
_MAX_PROMPTS = 256
_MAX_FIELDS = 256
_MAX_PARTS = 10_000
_MAX_STRUCTURES = 2**17
# One fault is enough. Listing a million would take long.
Ids = Annotated[list[int], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]


def _check_structures(data: bytes) -> None:
    """Refuses too many arrays, objects and fields before they are parsed: each costs far more than its few bytes."""
    if len(data) <= _MAX_STRUCTURES or sum(map(data.count, b"[{:")) <= _MAX_STRUCTURES:
        return
    codes = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = codes[~np.logical_xor.accumulate(codes == ord('"'))].tobytes()
    if sum(map(outside_strings.count, b"[{:")) > _MAX_STRUCTURES:
        raise ApiError(400, f"The body has more than the limit of {_MAX_STRUCTURES:,} arrays, objects and fields")


def _check_counts(given: dict[str, Any]) -> None:
    """Refuses too many prompts or fields before pydantic, which would block the server while it lists them all."""
    prompt = given.get("prompt")
    wanted = given.get("response_format")
    if isinstance(prompt, list) and len(prompt) > _MAX_PROMPTS and not isinstance(prompt[0], int):
        raise ApiError(400, f"prompt is over this server's limit of {_MAX_PROMPTS} prompts", param="prompt")
    nested = [given.get("stream_options"), wanted, wanted.get("json_schema") if isinstance(wanted, dict) else None]
    if isinstance(prediction := given.get("prediction"), dict):
        parts = prediction.get("content")
        if isinstance(parts, list) and len(parts) > _MAX_PARTS:
            raise ApiError(400, f"prediction is over this server's limit of {_MAX_PARTS:,} parts", param="prediction")
        nested += [prediction, *(parts if isinstance(parts, list) else ())]
    if any(isinstance(part, dict) and len(part) > _MAX_FIELDS for part in (given, *nested)):
        raise ApiError(400, f"An object in the body has more than {_MAX_FIELDS} fields")


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Schema(_Strict):
    """The `json_schema` of a `response_format`.

    The schema is always enforced. Its name and description are not shown to the model.
    """

    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Prediction(_Strict):
    type: Literal["content"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class Sampling(_Strict):
    """The fields that go to `SamplingParams` as they are: OpenAI's, then our own."""

    n: int = Field(1, ge=1)
    seed: int | None = None
    stop: str | Texts | None = None
    temperature: float = Field(1, ge=0, le=2)
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None

    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Ids | None = None
    include_stop_str_in_output: bool | None = None
    detokenize: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = Field(None, ge=0)
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    speculate: bool | None = None
    trace: bool | None = None
    ratio_test: bool | None = None
    threshold_single: float | None = None
    threshold_acc: float | None = None
    asd_budget: float | None = None
    asd_local_ratio: float | None = None
    asd_max_mismatches: int | None = None


class Body(Sampling):
    DEFAULT_MAX_TOKENS: ClassVar[int | None] = None

    model: str | None = None
    max_tokens: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    return_token_ids: bool = False
    user: str | None = None

    @property
    def has_grammar(self) -> bool:
        is_formatted = self.response_format is not None and self.response_format.type != "text"
        return is_formatted or self.json_schema is not None or self.regex is not None

    @property
    def has_logprobs(self) -> bool:
        return any(count is not None and count is not False for count in (vars(self)["logprobs"], self.prompt_logprobs))

    @property
    def scores_prompt(self) -> bool:
        return self.has_logprobs and (self.prompt_logprobs is not None or getattr(self, "echo", False))

    @classmethod
    def parse(cls, data: bytes) -> Self:
        _check_structures(data)
        try:
            given = pydantic_core.from_json(
                data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False
            )
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise ApiError(400, "The body must be a JSON object")
        _check_counts(given)
        given = {name: value for name, value in given.items() if value not in (None, *_NEUTRAL.get(name, ()))}
        for name in (name for name in given if name not in cls.model_fields):
            nearest = [] if name in _NEUTRAL else difflib.get_close_matches(name[:80], cls.model_fields, 1, 0.8)
            message = f"The field {name!r:.80} is not supported."
            if nearest:
                message += f" Did you mean {nearest[0]!r}?"
            raise ApiError(400, message, param=name[:80], code="unsupported_parameter")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            faults = error.errors(include_input=False, include_url=False)
            place = ".".join(str(part)[:80] for part in faults[0]["loc"][: 1 if len(faults) > 1 else None])
            reasons = ", or ".join(
                dict.fromkeys(fault["msg"] for fault in faults[:4] if fault["loc"][0] == faults[0]["loc"][0])
            )
            raise ApiError(400, f"{place}: {reasons}", param=str(faults[0]["loc"][0])) from None


class CompletionBody(Body):
    DEFAULT_MAX_TOKENS = 16

    prompt: str | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)]
    logprobs: int | None = Field(None, ge=0)
    echo: bool = False


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(fail_fast=True, min_length=1, max_length=10_000)]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
