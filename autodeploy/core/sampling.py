"""A request's settings."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from autodeploy.base.validation import (
    KnownAttributes,
    check_flags,
    check_integer,
    check_names,
    check_number,
    check_unicode,
    is_integer,
    is_within,
)
from autodeploy.core.asd import AsdLimits, asd_limits
from autodeploy.core.structured_outputs import StructuredOutputsParams
from autodeploy.grammar import regex_grammar, schema_grammar

MAX_SAMPLES = 100_000
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_PREDICTION_LENGTH = 2**18
MAX_BIAS = 1e6
_LARGE = 1e6


@dataclass(kw_only=True)
class SamplingParams(KnownAttributes):
    """A request's sampling parameters: vLLM's field names, with `None` for unset; see docs/guide/sampling.md.

    Decoding is greedy unless `temperature`, `top_p` or `top_k` is given. Only the last six fields, which ask for an
    acceptance rule by name, let the drafts affect the output.
    """

    _ADVICE: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(
            ("guided_decoding", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), "structured_outputs"
        ),
        "truncate_prompt_tokens": "generate's tokenization_kwargs={'truncate_prompt_tokens': ...}",
        "cache_salt": "a prompt such as {'prompt': ..., 'cache_salt': ...}",
        **dict.fromkeys(("allowed_token_ids", "bad_words"), "logit_bias, in which -inf forbids a token"),
        **dict.fromkeys(
            ("best_of", "use_beam_search", "length_penalty"), "n, since there is no beam search or ranking"
        ),
        "logits_processors": "logit_bias or structured_outputs, since no Python runs within a step",
        "logprob_token_ids": "logprobs=-1, which gives every token's",
        "max_new_tokens": "max_tokens",
        "do_sample": "temperature, which samples if it is above 0",
        "output_kind": "generate_async(streaming=True), whose outputs have text and text_diff",
        "skip_reading_prefix_cache": "a new cache_salt in the prompt; the cache never changes an output",
        "spaces_between_special_tokens": "skip_special_tokens alone; no space is ever added",
    }

    max_tokens: int | None = 256
    min_tokens: int | None = None
    thinking_token_budget: int | None = None
    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    json_schema: Any = None
    regex: str | None = None
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None

    ignore_eos: bool = False
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    speculate: bool = True
    trace: bool = False
    prediction: str | None = None

    ratio_test: bool = False
    threshold_single: float | None = None
    threshold_acc: float | None = None
    asd_budget: float | None = None
    asd_local_ratio: float | None = None
    asd_max_mismatches: int | None = None

    def __post_init__(self) -> None:
        for name, default in _NEVER_UNSET.items():
            if getattr(self, name) is None:
                setattr(self, name, default)
        check_flags(self, *_FLAGS)
        self._check_ranges()
        self._settle_types()
        self._settle_stops()
        self._settle_bias()
        self._settle_form()
        self._check_rule()
        self._check_prediction()

    @property
    def _is_greedy(self) -> bool:
        is_unset = self.temperature is None and self.top_p is None and self.top_k is None
        is_cold = self.temperature is not None and self.temperature < 1e-30
        return is_unset or is_cold or self.top_p == 0 or self.top_k == 1

    @property
    def _bounds_thinking(self) -> bool:
        """As in vLLM, -1 is no limit."""
        return self.thinking_token_budget not in (None, -1)

    @property
    def _grammar(self) -> str | None:
        """What the answer must match, checked, in llguidance's JSON form."""
        if isinstance(self.structured_outputs, StructuredOutputsParams):
            return self.structured_outputs._compile()
        if self.regex is not None:
            return regex_grammar("regex", self.regex)
        return None if self.json_schema is None else schema_grammar("json_schema", self.json_schema)

    @property
    def _asd(self) -> AsdLimits | None:
        return asd_limits(self.asd_budget, self.asd_local_ratio, self.asd_max_mismatches)

    @property
    def _rules(self) -> dict[str, str]:
        """The rule that each of the fields that are set asks for."""
        rules = {"ratio_test": "ratio_test"} if self.ratio_test else {}
        named = {"threshold_single": "thresholds", "threshold_acc": "thresholds", "asd_budget": "asd"}
        return rules | {name: rule for name, rule in named.items() if getattr(self, name) is not None}

    @property
    def acceptance_rule(self) -> str:
        """ "exact", or the rule that was asked for: "ratio_test", "thresholds" or "asd"."""
        return next(iter(self._rules.values()), "exact")

    def _without_drafts(self) -> "SamplingParams":
        """The same request for plain decoding, which has no use for a prediction or a named acceptance rule."""
        unset: dict[str, Any] = dict.fromkeys(("prediction", *self._rules, "asd_local_ratio", "asd_max_mismatches"))
        return dataclasses.replace(self, speculate=False, **unset)

    def _check_ranges(self) -> None:
        check_integer("max_tokens", self.max_tokens, 1)
        check_integer("min_tokens", self.min_tokens, 0, min(int(self.max_tokens or 2**31), 2**31))
        check_integer("thinking_token_budget", self.thinking_token_budget, -1)
        check_integer("n", self.n, 1, MAX_SAMPLES)
        check_integer("top_k", self.top_k, -1)
        check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        check_number("temperature", self.temperature, 0, _LARGE)
        check_number("repetition_penalty", self.repetition_penalty, 1 / _LARGE, _LARGE)
        for name in ("top_p", "min_p", "threshold_single", "threshold_acc"):
            check_number(name, getattr(self, name), 0, 1)
        for name in ("frequency_penalty", "presence_penalty"):
            check_number(name, getattr(self, name), -2, 2)
        for name in ("logprobs", "prompt_logprobs"):
            check_integer(name, getattr(self, name), -1)

    def _settle_types(self) -> None:
        """Converts NumPy's scalars, whose small integers would overflow in the engine's arithmetic."""
        for name, kind in _SCALARS.items():
            if (value := getattr(self, name)) is not None and type(value) is not kind:
                setattr(self, name, kind(value))

    def _settle_stops(self) -> None:
        if self.stop_token_ids is not None:
            if not isinstance(self.stop_token_ids, list | tuple | set) or not all(map(is_integer, self.stop_token_ids)):
                raise ValueError(f"stop_token_ids must be a list of integers; got {self.stop_token_ids!r:.80}")
            self.stop_token_ids = list(map(int, self.stop_token_ids))
        if self.stop is None:
            return
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stops, list | tuple) or len(stops) > MAX_STOPS:
            raise ValueError(f"stop must be a string or a list of up to {MAX_STOPS}; got {self.stop!r:.80}")
        if wrong := [stop for stop in stops if not (isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH)]:
            raise ValueError(f"stop must hold strings of 1 to {MAX_STOP_LENGTH} characters; got {wrong[0]!r:.80}")
        if stops and not self.detokenize:
            raise ValueError("stop strings are found in the text, so stop needs detokenize=True")
        self.stop = list(stops)

    def _settle_bias(self) -> None:
        if self.logit_bias is None:
            return
        if not isinstance(self.logit_bias, Mapping):
            raise ValueError(f"logit_bias must be a dict from token id to bias; got {self.logit_bias!r:.80}")
        given: Mapping[Any, Any] = self.logit_bias
        for token, bias in given.items():
            if not (is_integer(token) or (isinstance(token, str) and token.isdecimal())):
                raise ValueError(f"logit_bias has the key {token!r:.80}, which is not a token id")
            if not (is_within(bias, -MAX_BIAS, MAX_BIAS) or is_within(bias, -math.inf, -math.inf)):
                raise ValueError(
                    f"logit_bias[{token}] must be a number within {MAX_BIAS:g} of 0, or -inf; got {bias!r}"
                )
        self.logit_bias = {int(token): float(bias) for token, bias in given.items()}

    def _settle_form(self) -> None:
        given = [name for name in ("json_schema", "regex", "structured_outputs") if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} exclude each other: give only one")
        form = self.structured_outputs
        if isinstance(form, Mapping):
            check_names(form, StructuredOutputsParams.__dataclass_fields__, "structured_outputs")
            self.structured_outputs = StructuredOutputsParams(**form)
        elif not isinstance(form, StructuredOutputsParams | None):
            raise ValueError(f"structured_outputs must be a StructuredOutputsParams or a dict; got {form!r:.80}")
        _ = self._grammar

    def _check_rule(self) -> None:
        rules = self._rules
        is_asd = self._asd is not None
        if len(set(rules.values())) > 1:
            raise ValueError(f"{' and '.join(rules)} ask for different acceptance rules: choose one")
        for name in rules:
            if not self.speculate:
                raise ValueError(f"{name} is a rule for accepting drafts, and speculate=False makes none")
            if is_asd and not self._is_greedy:
                raise ValueError(f"{name} applies to greedy decoding, not to sampling: set temperature=0")
            if not is_asd and self._is_greedy:
                raise ValueError(f"{name} applies to sampling: give a temperature above 0")

    def _check_prediction(self) -> None:
        if (text := self.prediction) is None:
            return
        if not isinstance(text, str):
            raise ValueError(f"prediction must be a string; got {type(text).__name__}")
        if len(text) > MAX_PREDICTION_LENGTH:
            raise ValueError(f"prediction has {len(text):,} characters, and the limit is {MAX_PREDICTION_LENGTH:,}")
        check_unicode("prediction", text)
        if not self.speculate:
            raise ValueError("prediction is a source of drafts, and speculate=False makes none")
        if self._rules:
            raise ValueError(f"prediction must not change the answer, and under {min(self._rules)} it would: drop one")


_FIELDS = dataclasses.fields(SamplingParams)
_NEVER_UNSET = {field.name: field.default for field in _FIELDS if field.type in (bool, int)}
_FLAGS = [field.name for field in _FIELDS if field.type is bool]
_SCALARS = {
    field.name: kind
    for field in _FIELDS
    for kind in (bool, int, float)
    if field.type in (kind, kind | None) and not field.name.startswith("asd_")
}
