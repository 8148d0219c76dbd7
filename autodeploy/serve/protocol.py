"""The bodies of OpenAI's completion and chat requests. The other APIs' requests are converted into a chat."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from autodeploy.runtime.input_processor import MAX_SALT_LENGTH
from autodeploy.serve.agents.attachments import is_image
from autodeploy.serve.errors import check_limit
from autodeploy.serve.fields import MAX_FIELDS, Fields, Json, Many, RequestFields

MAX_MESSAGES = 10_000
_MAX_PROMPTS = 256
_MAX_PARTS = 10_000
_GUIDED = "guided_json", "guided_regex", "guided_choice", "guided_grammar", "grammar", "ebnf", "structural_tag"
_LENGTHS = "max_new_tokens", "max_output_tokens", "n_predict", "num_predict"
# Of OpenAI, vLLM, SGLang and llama.cpp.
_UNSUPPORTED: dict[str, list[Any]] = {
    **{name: [] for name in (*_GUIDED, *_LENGTHS, "audio", "chat_template", "prompt_embeds", "web_search_options")},
    **{name: [] for name in ("allowed_token_ids", "enable_thinking", "thinking", "lora_path", "moderation")},
    **{name: [[]] for name in ("bad_words", "documents", "functions", "logits_processors", "lora", "samplers")},
    **{name: [{}] for name in ("kv_transfer_params", "mm_processor_kwargs", "vllm_xargs")},
    **{name: [1] for name in ("best_of", "length_penalty", "repeat_penalty", "tfs_z", "typical_p")},
    **{name: [0] for name in ("dry_multiplier", "dynatemp_range", "mirostat", "top_a", "xtc_probability")},
    **{name: [False] for name in ("echo", "use_beam_search")},
    "function_call": ["none"],
    "modalities": [["text"]],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "truncation_side": ["left"],
}
_ADVICE = {
    **dict.fromkeys(_GUIDED, "Use structured_outputs."),
    **dict.fromkeys(_LENGTHS, "Use max_tokens."),
    **dict.fromkeys(("functions", "function_call"), "Use tools and tool_choice."),
    "enable_thinking": "Use reasoning_effort, or put it in chat_template_kwargs.",
    "thinking": "Use reasoning_effort.",
    "repeat_penalty": "Use repetition_penalty.",
}
BOOKKEEPING = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "priority", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt"),
)


def as_parts(content: Any) -> Any:
    """In the Responses and Messages APIs, a string is short for a list of one text part."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class StreamOptions(Fields):
    HARMLESS = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Schema(Fields):
    """The `json_schema` of a `response_format`.

    The schema is always enforced. Its name and description are not shown to the model.
    """

    HARMLESS = "name", "description", "strict"

    definition: Json = Field(alias="schema")


class ResponseFormat(Fields):
    UNSUPPORTED: ClassVar = {"schema": []}
    ADVICE: ClassVar = {"schema": "Put it in response_format.json_schema."}

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class TextPart(Fields):
    HARMLESS = ("prompt_cache_breakpoint",)

    type: Literal["text"]
    text: str


class Prediction(Fields):
    type: Literal["content"]
    content: str | Many[TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class Reasoning(Fields):
    HARMLESS = "summary", "generate_summary", "context"
    UNSUPPORTED: ClassVar = {
        "max_tokens": [],
        "enabled": [True],
        "exclude": [False],
        "mode": ["standard"],
        "experimental": [{}],
    }
    ADVICE: ClassVar = {"max_tokens": "Use thinking_token_budget."}

    effort: str | None = None


class _CommonSampling(RequestFields):
    """The fields of `Sampling` that the Responses and Messages APIs take too."""

    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    speculate: bool | None = None
    thinking_token_budget: int | None = None


class Sampling(_CommonSampling):
    """The fields that go to `SamplingParams` as they are: OpenAI's, then our own."""

    n: int = Field(1, ge=1)
    stop: str | Many[str] | None = None
    logit_bias: Json | None = None

    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Many[int] | None = None
    include_stop_str_in_output: bool | None = None
    detokenize: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = Field(None, ge=0)
    json_schema: str | Json | None = None
    regex: str | None = None
    structured_outputs: Json | None = None
    trace: bool | None = None
    ratio_test: bool | None = None
    threshold_single: float | None = None
    threshold_acc: float | None = None
    asd_budget: float | None = None
    asd_local_ratio: float | None = None
    asd_max_mismatches: int | None = None


class Body(Sampling):
    HARMLESS = *BOOKKEEPING, "verbosity", "parallel_tool_calls", "spaces_between_special_tokens"
    UNSUPPORTED = _UNSUPPORTED
    ADVICE = _ADVICE
    DEFAULT_MAX_TOKENS: ClassVar[int | None] = None
    CLAMPS_MAX_TOKENS: ClassVar[bool] = False

    model: str | None = None
    max_tokens: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = Field(None, min_length=1, max_length=MAX_SALT_LENGTH)
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool = True

    @property
    def has_format(self) -> bool:
        is_formatted = self.response_format is not None and self.response_format.type != "text"
        return is_formatted or any(form is not None for form in (self.json_schema, self.regex, self.structured_outputs))

    @property
    def has_grammar(self) -> bool:
        return self.has_format

    @property
    def only_reads_prompt(self) -> bool:
        """To score it, or to cache it. The engine generates one token all the same, which is left out."""
        return self.max_tokens == 0 and getattr(self, "echo", False)

    @property
    def has_images(self) -> bool:
        return False

    @property
    def has_logprobs(self) -> bool:
        return any(count is not None and count is not False for count in (vars(self)["logprobs"], self.prompt_logprobs))

    @property
    def wants_running_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.continuous_usage_stats)

    @property
    def scores_prompt(self) -> bool:
        return self.has_logprobs and (self.prompt_logprobs is not None or getattr(self, "echo", False))

    @classmethod
    def checked(cls, given: Json) -> Self:
        """Refuses too many prompts or parts before pydantic has gone through them."""
        if isinstance(prompt := given.get("prompt"), list) and prompt and not isinstance(prompt[0], int):
            check_limit("prompt", len(prompt), _MAX_PROMPTS, " prompts")
        if isinstance(prediction := given.get("prediction"), dict) and isinstance(prediction.get("content"), list):
            check_limit("prediction", len(prediction["content"]), _MAX_PARTS, " parts")
        return super().checked(given)


class CompletionBody(Body):
    DEFAULT_MAX_TOKENS = 16
    HOLDS_TOKEN_IDS = True

    prompt: str | Many[int] | Many[str] | Many[Many[int]]
    logprobs: int | None = Field(None, ge=0)
    echo: bool = False


class ChatBody(Body):
    CLAMPS_MAX_TOKENS = True  # Agents ask for more tokens than may fit.

    messages: Annotated[Many[Json], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0)
    tools: Many[Json] = Field(default_factory=list)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    include_reasoning: bool = True
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict, max_length=MAX_FIELDS)

    @property
    def has_grammar(self) -> bool:
        functions = (tool.get("function", tool) for tool in self.tools)
        is_strict = any(isinstance(function, dict) and function.get("strict") for function in functions)
        has_input_grammar = any("input_grammar" in tool or "custom" in tool for tool in self.tools)
        is_chosen = bool(self.tools) and self.tool_choice not in (None, "auto")
        return self.has_format or is_strict or has_input_grammar or is_chosen

    @property
    def has_images(self) -> bool:
        contents = (message.get("content") for message in self.messages)
        return any(is_image(part) for content in contents if isinstance(content, list) for part in content)


class ConvertedBody(ChatBody):
    """The chat that another API's request, its `source`, stands for."""

    source: Any

    @property
    def only_reads_prompt(self) -> bool:
        return self.max_tokens == 0


class AgentRequest(_CommonSampling):
    """The fields that another API's request has in common with a chat. The chat's others are refused."""

    UNSUPPORTED: ClassVar[dict[str, Any]] = (
        {name: [] for name in ChatBody.model_fields}
        | _UNSUPPORTED
        | {"n": [1], "logprobs": [False], "return_tokens_as_token_ids": [False]}
    )

    model: str | None = None
    stream: bool = False
    cache_salt: str | None = None
    chat_template_kwargs: Json | None = None

    def chat_fields(self) -> Json:
        raise NotImplementedError

    @classmethod
    def parse_as_chat(cls, data: bytes) -> ConvertedBody:
        request = cls.parse(data)
        shared = {name: getattr(request, name) for name in AgentRequest.model_fields}
        return ConvertedBody.checked(shared | request.chat_fields() | {"source": request})
