"""The routes that only tokenise: vLLM's two, and Anthropic's count."""

from autodeploy.serve.errors import ApiError, check_limit
from autodeploy.serve.fields import Json, Many, RequestFields
from autodeploy.serve.messages.request import MessagesRequest
from autodeploy.serve.protocol import Body, ChatBody, CompletionBody
from autodeploy.serve.service import Question, Service

_TOKENS_ALWAYS_DECODED = 2**18


class TokenizeBody(RequestFields):
    """A `prompt`, or `messages` with the options that their rendering depends on."""

    UNSUPPORTED = ChatBody.UNSUPPORTED

    model: str | None = None
    prompt: str | None = None
    messages: Many[Json] | None = None
    tools: Many[Json] | None = None
    reasoning_effort: str | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None
    truncate_prompt_tokens: int | None = None
    return_token_strs: bool = False

    def as_request(self) -> Body:
        if (self.prompt is None) == (self.messages is None):
            raise ApiError(400, "Give either prompt or messages", param="prompt")
        kind: type[Body] = ChatBody if self.prompt is None else CompletionBody
        return kind.checked({name: value for name, value in self if name != "return_token_strs"})


class DetokenizeBody(RequestFields):
    HOLDS_TOKEN_IDS = True

    model: str | None = None
    tokens: Many[int]


def _check_tokenizer(service: Service) -> None:
    if service.token_text.tokenizer is None:
        raise ApiError(400, "This model has no tokenizer")


def tokenize(service: Service, data: bytes) -> Question:
    body = TokenizeBody.parse(data)
    _check_tokenizer(service)
    service.models.check(body.model)
    request = body.as_request()

    def answer() -> Json:
        tokens = [] if body.prompt == "" else service.counted(request).token_ids
        spelled = service.token_text.tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return {"count": len(tokens), "max_model_len": service.max_seq_len, "tokens": tokens, "token_strs": spelled}

    return Question(answer, request.has_images)


def detokenize(service: Service, data: bytes) -> Question:
    body = DetokenizeBody.parse(data)
    _check_tokenizer(service)
    service.models.check(body.model)
    check_limit("tokens", len(body.tokens), max(service.max_seq_len, _TOKENS_ALWAYS_DECODED))
    size = len(service.token_text.tokenizer)
    for token in (token for token in body.tokens if not 0 <= token < size):
        raise ApiError(400, f"tokens has the id {token}, outside the vocabulary (0 to {size - 1})", param="tokens")
    return Question(lambda: {"prompt": service.token_text.decode(body.tokens)})


def count_tokens(service: Service, data: bytes) -> Question:
    body = MessagesRequest.parse_as_chat(data)
    return Question(lambda: {"input_tokens": len(service.counted(body).token_ids)}, body.has_images)
