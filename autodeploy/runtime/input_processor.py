"""Checks a request against the model, and makes its sequences and its stream."""

import dataclasses
import functools
import itertools
import secrets
from collections.abc import Callable, Collection
from typing import Any, Generic, NamedTuple, TypeVar

from autodeploy.base.errors import warn_caller
from autodeploy.chat.images import PromptImage
from autodeploy.chat.prompt import AnswerPlan
from autodeploy.chat.syntax import ReasoningSpan
from autodeploy.core.adapters import LoadedAdapter, LoRARequest
from autodeploy.core.sampling import MAX_BIAS, SamplingParams
from autodeploy.core.speculative import DecodingConfig
from autodeploy.core.step import Tree
from autodeploy.runtime.adapters.library import AdapterLibrary
from autodeploy.runtime.constraint import Constraint
from autodeploy.runtime.grammar_vocabulary import GrammarVocabulary
from autodeploy.runtime.image_cache import ImageCache
from autodeploy.runtime.output.answer_reader import AnswerReader
from autodeploy.runtime.output.builder import OutputBuilder
from autodeploy.runtime.output.detokenizer import Detokenizer
from autodeploy.runtime.output.processor import OutputProcessor
from autodeploy.runtime.output.queue import OutputQueue
from autodeploy.runtime.output.stop_strings import StopStringChecker
from autodeploy.runtime.output.stream import RequestStream
from autodeploy.runtime.reasoning import ReasoningState
from autodeploy.runtime.request import Request, Sequence, SequenceUpdate
from autodeploy.runtime.thinking_budget import BoundedConstraint, ThinkingBudget
from autodeploy.text.prompts import Encoded, PromptEncoder
from autodeploy.text.token_text import TokenText

S = TypeVar("S")
Deliver = Callable[[SequenceUpdate], None]

MAX_LOGPROBS = 2**25
MAX_SALT_LENGTH = 1024


class Grammar(NamedTuple):
    source: str  # In llguidance's JSON form.
    control_ids: tuple[int, ...] = ()  # The tokens that it names by id.


class CheckedRequest(NamedTuple):
    """A request in values that can be pickled: its `request` has no `deliver` yet, no images and no adapter."""

    request: Request
    grammar: Grammar | None
    images: tuple[Any, ...]  # PIL images.
    reasoning: ReasoningSpan | None  # If the answer may have any.

    @property
    def is_costly(self) -> bool:
        """Whether making its sequences may take long, and may still refuse it."""
        return bool(self.grammar or self.images or self.request.lora_request)

    @property
    def is_bounded(self) -> bool:
        """Whether it has both a thinking budget and reasoning to spend it on."""
        return self.reasoning is not None and self.request.params._bounds_thinking


class PreparedRequest(NamedTuple, Generic[S]):
    """A request that has passed every check: the sequences to submit, and the stream to read them from."""

    sequences: list[S]
    stream: RequestStream


class InputProcessor:
    """Does all that a request needs before the engine sees it, on the caller's thread.

    `process` has three parts. If the engine has a process of its own, `sequences` runs there.
    """

    def __init__(self, encoder: PromptEncoder, eos_ids: Collection[int], speculation: DecodingConfig | None) -> None:
        self.encoder = encoder
        self.token_text = TokenText(encoder.tokenizer)
        self.has_suffix_drafts = bool(speculation and speculation.suffixes)
        self.image_cache: ImageCache | None = None  # A rank that runs no request itself has none.
        self.adapters: AdapterLibrary | None = None  # Only with `enable_lora`.
        self._vocabulary = GrammarVocabulary(self.token_text, encoder.vocab_size)
        self._eos_ids = sorted(token for token in eos_ids if 0 <= token < encoder.vocab_size)
        self._speculation = speculation
        self._request_ids = itertools.count()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets one without the caches, and so without the vision tower and the adapters."""
        return InputProcessor, (self.encoder, self._eos_ids, self._speculation)

    def process(
        self, checked: CheckedRequest, prompt: Encoded, abort: Callable[[list[Sequence]], None]
    ) -> PreparedRequest[Sequence]:
        sequences: list[Sequence] = []
        deliver, stream = self.stream(checked.request, prompt, lambda: abort(sequences))
        sequences += self.sequences(checked, deliver)
        return PreparedRequest(sequences, stream)

    def checked(
        self, prompt: Encoded, given: Any, *, streaming: bool, running_metrics: bool = True, lora_request: Any = None
    ) -> CheckedRequest:
        params = self._checked_params(given)
        if not isinstance(lora_request, LoRARequest | None):
            raise ValueError(f"lora_request must be a LoRARequest; got {type(lora_request).__name__}")
        _check_salt(prompt.cache_salt)
        ids = prompt.token_ids
        max_seq_len = self.encoder.max_seq_len
        max_length = min(len(ids) + (params.max_tokens or max_seq_len), max_seq_len)
        _check_logprobs(params, len(ids), max_length)
        stop_tokens: dict[int, int | None] = {token: token for token in params.stop_token_ids or ()}
        if not params.ignore_eos:
            stop_tokens |= dict.fromkeys(self._eos_ids)
        request = Request(
            ids,
            params,
            max_length,
            stop_tokens,
            _seed(params),
            _undeliverable,
            lora_request=lora_request,
            prediction=self._encode_prediction(params.prediction),
            cache_salt=prompt.cache_salt,
            streaming=streaming,
            running_metrics=running_metrics,
        )
        of_content = params._grammar
        reasoning = prompt.plan.reasoning(has_format=of_content is not None) if prompt.plan else None
        if params._bounds_thinking:
            self._check_budget(request, prompt.plan, reasoning)
        return CheckedRequest(request, _grammar(of_content, prompt.plan, stop_tokens), prompt.images, reasoning)

    def stream(self, request: Request, prompt: Encoded, abort: Callable[[], None]) -> tuple[Deliver, RequestStream]:
        """Where a request's updates go in, and where its outputs come out."""
        params = request.params
        detokenizers = self._detokenizers(request)
        # As in vLLM, a stop token is among the ids but by default not in the text.
        hidden = () if params.include_stop_str_in_output else request.stop_tokens
        queue = OutputQueue(params.n, abort, streaming=request.streaming)
        output = OutputProcessor(queue, [] if params.stop else detokenizers, hidden)
        readers = self._readers(prompt.plan, params, detokenizers, hidden)
        token_text = self.token_text if detokenizers else None
        builder = OutputBuilder(str(next(self._request_ids)), prompt, params, token_text, readers, request.lora_request)
        return output.deliver, RequestStream(builder, queue)

    def sequences(self, checked: CheckedRequest, deliver: Deliver) -> list[Sequence]:
        """The tower runs last, so that a refused request does not run it."""
        request = checked.request
        params = request.params
        is_constrained = checked.grammar or checked.is_bounded
        new_constraint, needs_masks = self._constraints(checked) if is_constrained else (None, False)
        adapter = self._adapter(request.lora_request) if request.lora_request else None
        images: tuple[PromptImage, ...] = ()
        if checked.images and (image_cache := self.image_cache):
            images = image_cache.place(request.prompt, checked.images, request.cache_salt)
        request = dataclasses.replace(request, deliver=deliver, images=images, adapter=adapter)
        stop_strings: list[StopStringChecker | None] = [None] * params.n
        if params.stop:
            keep_stop = params.include_stop_str_in_output
            reasoning = ReasoningState.start(checked.reasoning, self.token_text) if checked.reasoning else None
            detokenizers = self._detokenizers(request)
            stop_strings = [
                StopStringChecker(each, params.stop, keep_stop=keep_stop, reasoning=reasoning) for each in detokenizers
            ]
        return [
            Sequence(request, index, checker, new_constraint, needs_masks=needs_masks)
            for index, checker in enumerate(stop_strings)
        ]

    def _adapter(self, wanted: LoRARequest) -> LoadedAdapter:
        if self.adapters is None:
            raise ValueError("lora_request needs an engine with enable_lora=True")
        return self.adapters.get(wanted)

    def _detokenizers(self, request: Request) -> list[Detokenizer]:
        """One for each sample, if text is wanted."""
        params = request.params
        if not params.detokenize or self.encoder.tokenizer is None:
            return []
        first = Detokenizer(self.token_text, request.prompt, skip_special_tokens=params.skip_special_tokens)
        return [first, *(first.copy() for _ in range(params.n - 1))]

    def _readers(
        self, plan: AnswerPlan | None, params: SamplingParams, detokenizers: list[Detokenizer], hidden: Collection[int]
    ) -> list[AnswerReader]:
        """One for each sample of a chat, unless all of its text is content."""
        if not (plan and plan.needs_parser(has_format=params._grammar is not None)):
            return []
        if params.skip_special_tokens:
            hidden = self.token_text.special_ids.union(hidden)
        return [AnswerReader(plan, detokenizer.copy(), hidden) for detokenizer in detokenizers]

    def _encode_prediction(self, text: str | None) -> tuple[int, ...]:
        if text is None:
            return ()
        if not self.has_suffix_drafts:
            raise ValueError(
                "prediction needs suffix drafts, and this engine makes none: start it with speculative_config='auto' "
                "(--draft auto), or set its drafter's suffix_drafts"
            )
        if self.encoder.tokenizer is None:
            raise ValueError("prediction is text, and this LLM has no tokenizer: pass tokenizer= to LLM")
        ids = self.encoder.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if len(ids) > (limit := self.encoder.max_seq_len):
            raise ValueError(f"prediction has {len(ids):,} tokens, and the limit is max_seq_len, {limit:,}")
        return tuple(token if token < self.encoder.vocab_size else -1 for token in ids)

    def _constraints(self, checked: CheckedRequest) -> tuple[Callable[[], Constraint], bool]:
        """What gives each sample its constraint, and whether its first step needs masks.

        One is made now, to refuse a grammar that allows no first token.
        """
        request, grammar, _, reasoning = checked
        new_constraint: Callable[[], Constraint]
        if reasoning and checked.is_bounded:
            # A grammar allows reasoning only at the start.
            budget = self._budget(request, reasoning._replace(repeats=reasoning.repeats and not grammar))
            new_matcher = self._vocabulary.matchers(*grammar)[0] if grammar else None
            new_constraint = functools.partial(BoundedConstraint, budget, new_matcher)
        else:
            assert grammar
            new_constraint = functools.partial(Constraint, *self._vocabulary.matchers(*grammar), request.stop_tokens)
        ready = [new_constraint()]
        ready[0].masks(Tree.root(request.prompt[-1]))
        return lambda: ready.pop() if ready else new_constraint(), ready[0].needs_masks

    def _budget(self, request: Request, reasoning: ReasoningSpan) -> ThinkingBudget:
        limit = request.params.thinking_token_budget
        assert limit is not None
        start = ReasoningState.start(reasoning, self.token_text)
        spell = self._vocabulary.speller(reasoning.control_ids.values())
        return ThinkingBudget(limit, start, spell, self.encoder.vocab_size, request.stop_tokens)

    def _check_budget(self, request: Request, plan: AnswerPlan | None, reasoning: ReasoningSpan | None) -> None:
        """The budget also outranks a bias that forbids the closer, which becomes the lowest that does not."""
        if plan is None:
            raise ValueError(
                "thinking_token_budget needs a chat, whose template says how reasoning is marked: use chat(), "
                "or /v1/chat/completions"
            )
        if reasoning is None:
            return
        budget = self._budget(request, reasoning)
        if bias := request.params.logit_bias:
            forced = bias.keys() & {*budget.line_break, *budget.closer}
            request.params.logit_bias = {**bias, **{token: max(bias[token], -MAX_BIAS) for token in forced}}

    def _checked_params(self, given: Any) -> SamplingParams:
        """A copy, safe from later changes, in which -1 for all logprobs has become their number."""
        if given is not None and not isinstance(given, SamplingParams):
            raise ValueError(f"sampling_params must be a SamplingParams; got {type(given).__name__}")
        params = dataclasses.replace(given or SamplingParams())
        self.encoder.check_ids("stop_token_ids", params.stop_token_ids or ())
        self.encoder.check_ids("logit_bias", params.logit_bias or ())
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name)) == -1:
                setattr(params, name, self.encoder.vocab_size)
            elif count is not None and count > self.encoder.vocab_size:
                raise ValueError(f"{name} is {count}, but the vocabulary has only {self.encoder.vocab_size} tokens")
        if params.stop and self.encoder.tokenizer is None:
            raise ValueError("stop strings need a tokenizer, and this LLM has none: use stop_token_ids")
        if params._rules and self._speculation is None:
            raise ValueError(f"{min(params._rules)} is a rule for accepting drafts: give the LLM a speculative_config")
        if params.min_p and params.temperature is None and params._is_greedy:
            warn_caller("min_p has no effect on greedy decoding: give a temperature")
        return params


def _undeliverable(update: SequenceUpdate) -> None:
    raise RuntimeError("a checked request has run before it had a stream")


def _grammar(of_content: str | None, plan: AnswerPlan | None, stop_tokens: Collection[int]) -> Grammar | None:
    if plan and (whole_answer := plan.grammar(of_content, stop_tokens)):
        return Grammar(whole_answer, tuple(plan.form.grammar_ids.values()))
    return Grammar(of_content) if of_content else None


def _check_salt(salt: Any) -> None:
    if salt is not None and not (isinstance(salt, str) and 0 < len(salt) <= MAX_SALT_LENGTH):
        raise ValueError(f"cache_salt must be a string of 1 to {MAX_SALT_LENGTH:,} characters")


def _check_logprobs(params: SamplingParams, prompt_length: int, max_length: int) -> None:
    entries = params.n * (max_length - prompt_length) * (params.logprobs or 0)
    entries += prompt_length * (params.prompt_logprobs or 0)
    if entries > MAX_LOGPROBS:
        raise ValueError(
            f"logprobs and prompt_logprobs ask for up to {entries:,} entries, and the limit is {MAX_LOGPROBS:,}: "
            "lower them, or max_tokens"
        )


def _seed(params: SamplingParams) -> int:
    """The given seed or a random one, as a signed 64-bit integer."""
    seed = secrets.randbits(64) if params.seed is None else int(params.seed)
    return (seed + 2**63) % 2**64 - 2**63
