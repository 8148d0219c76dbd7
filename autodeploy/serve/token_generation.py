"""vLLM's `/inference/v1/generate`: a completion whose prompt and answer are token ids."""

from typing import ClassVar

from autodeploy.core.outputs import CompletionOutput, Logprob, RequestOutput
from autodeploy.serve.completions import CompletionAnswer, finite, id_as_token, ranks_from
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Json, Many, RequestFields
from autodeploy.serve.protocol import BOOKKEEPING, CompletionBody


class GenerateRequest(RequestFields):
    HARMLESS = BOOKKEEPING
    UNSUPPORTED: ClassVar = {"features": [], "kv_transfer_params": [{}]}
    ADVICE: ClassVar = {"features": "Send images to /v1/chat/completions."}
    HOLDS_TOKEN_IDS = True

    token_ids: Many[int]
    sampling_params: Json
    model: str | None = None
    stream: bool = False
    stream_options: Json | None = None
    cache_salt: str | None = None

    @classmethod
    def _on_unknown(cls, name: str) -> None:
        if name in CompletionBody.model_fields:
            raise ApiError(400, f"The field {name!r} is not one of this route's. See sampling_params", param=name)
        super()._on_unknown(name)

    @classmethod
    def parse_as_completion(cls, data: bytes) -> CompletionBody:
        own = dict(cls.parse(data))
        sampling = own.pop("sampling_params")
        sampling.pop("output_kind", None)  # `stream` decides it.
        own |= {"prompt": own.pop("token_ids"), "echo": False, "return_token_ids": True}
        for name in sorted(own.keys() & sampling.keys()):
            raise ApiError(400, f"sampling_params may not have {name!r}", param="sampling_params")
        return CompletionBody.checked(sampling | own)


def _entry(token: int, entry: Logprob) -> Json:
    """vLLM's clients read `token_id` from its version 0.32 on, and `token` before."""
    return {"token_id": token, "token": id_as_token(token), "logprob": finite(entry), "rank": entry.rank}


class GenerateAnswer(CompletionAnswer):
    PREFIX = "generate-tokens"
    WHOLE = "token_completion"
    CHUNK = "token_completion"

    def _identity(self) -> Json:
        identity = super()._identity()
        return identity | {"request_id": identity["id"]}

    def _prompt_fields(self, result: RequestOutput, *, is_first: bool = True) -> Json:
        return super()._extras(result) if result.finished else {}

    def _extras(self, result: RequestOutput) -> Json:
        """They stand beside the choices here."""
        return {}

    def _content(
        self,
        index: int,
        result: RequestOutput,
        output: CompletionOutput,
        characters: int,
        tokens: int,
        *,
        is_first: bool,
    ) -> Json:
        if output.logprobs is None:
            return {"logprobs": None}
        entries = []
        for token, ranked in ranks_from(tokens, output):
            drawn_first = {token: ranked[token]} | ranked
            entries.append(
                _entry(token, ranked[token]) | {"top_logprobs": [_entry(*top) for top in drawn_first.items()]}
            )
        return {"logprobs": {"content": entries}}
