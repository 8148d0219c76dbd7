"""The engine's Python interface."""

import contextlib
import dataclasses
import functools
import gc
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch.fx import GraphModule
from tqdm import tqdm

from autodeploy.base.ambient import compiling
from autodeploy.base.device import release_memory
from autodeploy.base.threads import limit_default_threads
from autodeploy.base.validation import check_names
from autodeploy.compat.engine_args import EngineArgs
from autodeploy.compat.options import check_call, encoding_options, engine_config, without_unset
from autodeploy.compiler.build import build, open_target, open_tokenizer
from autodeploy.core.adapters import LoRARequest
from autodeploy.core.generation_config import GenerationConfig
from autodeploy.core.metrics import Metric
from autodeploy.core.outputs import RequestOutput
from autodeploy.core.sampling import SamplingParams
from autodeploy.factories.drafters.methods.mtp.drafter import settle_auto
from autodeploy.runtime.output.stream import RequestStream
from autodeploy.text.prompts import Conversation, Encoded, Prompt, implied_by, split_conversations, split_prompts
from autodeploy.transforms.pipeline import PassReport

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Progress = bool | Callable[..., Iterable[Any]]


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Start-up makes millions of lasting objects, and the garbage collector would keep rescanning them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _for_each_prompt(name: str, given: Any, num_prompts: int) -> list[Any]:
    each = list(given) if isinstance(given, list | tuple) else [given] * num_prompts
    if len(each) != num_prompts:
        raise ValueError(f"{name} has {len(each)} entries for {num_prompts} prompts")
    return each


def _results(streams: Iterable[RequestStream]) -> list[RequestOutput]:
    """Waits for all. If any failed, the first error is then raised, with all the outputs as its `results`."""
    results: list[Any] = []
    failures: list[tuple[int, Any]] = []
    for index, stream in enumerate(streams):
        try:
            results.append(stream.result())
        except Exception as error:
            results.append(None)
            failures.append((index, error))
    if failures:
        index, failure = failures[0]
        failure.results = results
        failure.add_note(
            f"That was prompt {index}; {len(failures)} of {len(results)} failed. See this error's `results`."
        )
        raise failure
    return results


class LLM:
    """Compiles a Hugging Face causal language model, and optionally a drafter, into an engine.

    `model` is a Hub id, a folder, a GGUF file or a transformers model. The options are `EngineConfig`'s fields, or
    vLLM's names for them. A request's ids and logprobs do not depend on the drafter, the batch, the cache or the
    thread count.
    """

    @compiling()
    @_collector_paused()
    def __init__(self, model: str | os.PathLike[str] | torch.nn.Module, **options: Any) -> None:
        config = engine_config(model, options)
        limit_default_threads()
        target = open_target(config)
        config = settle_auto(config, target)
        self._generation_config = GenerationConfig.chosen(
            config.generation_config, target.generation_config(), config.override_generation_config
        )
        self.tokenizer = open_tokenizer(config, target)
        compiled = build(config, target, self.tokenizer)
        if isinstance(model, torch.nn.Module):  # The engine has its own copy of the weights.
            config = dataclasses.replace(config, model=target.name)
        config = config.for_checkpoint(target.stored_dtype, target.has_fp8_weights)
        self.config = dataclasses.replace(
            config, max_seq_len=compiled.max_seq_len, max_num_tokens=compiled.max_num_tokens
        )
        self.report: list[PassReport] = compiled.report
        self.engine_client = compiled.client  # For the server, the command and Ray. It is not public.
        self._graphs = compiled.graphs
        self._adapter_name = target.adapter.name if target.adapter else None
        if config.seed is not None:
            self.engine_client.seed_requests(config.seed)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    @property
    def graphs(self) -> dict[str, GraphModule]:
        """The target's graph and the drafter's, and under "step" the spliced one that the engine runs."""
        self.engine_client.check_open()
        return self._graphs

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: Progress = False,
        lora_request: Adapters = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Completes one prompt or many, each text or token ids. If any is invalid, none is run."""
        check_call(others, self.generate)
        encode, how = self.engine_client.encoder.encode, encoding_options(tokenization_kwargs)
        items = list(map(without_unset, split_prompts(prompts)))
        return self._run(items, lambda prompt, _: encode(prompt, **how), sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: Progress = False,
        lora_request: Adapters = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        response_template: Mapping[str, Any] | None = None,
        sanitize_control_tokens: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation or many, rendered by the tokenizer's chat template; see docs/guide/tools.md."""
        check_call(others, self.chat)
        encode = functools.partial(
            self._encode_chat,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            reasoning_effort=reasoning_effort,
            response_template=response_template,
            sanitize_control_tokens=sanitize_control_tokens,
            chat_template_kwargs=chat_template_kwargs,
            tokenization_kwargs=tokenization_kwargs,
        )
        return self._run(split_conversations(messages), encode, sampling_params, lora_request, use_tqdm)

    def chat_async(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        streaming: bool = False,
        *,
        lora_request: LoRARequest | None = None,
        **options: Any,
    ) -> RequestStream:
        """Starts one conversation, with `chat`'s options, and returns at once."""
        known = inspect.signature(self.chat).parameters.keys() - {"messages", "sampling_params", "use_tqdm", "others"}
        check_names(options, known, "chat_async")
        prompt = self._encode_chat(messages, sampling_params, **options)
        return self.engine_client.start(prompt, sampling_params, streaming=streaming, lora_request=lora_request)

    def generate_async(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        streaming: bool = False,
        *,
        lora_request: LoRARequest | None = None,
    ) -> RequestStream:
        """Starts one request, which joins those that are running, and returns at once."""
        encoded = self.engine_client.encoder.encode(without_unset(prompt))
        return self.engine_client.start(encoded, sampling_params, streaming=streaming, lora_request=lora_request)

    def get_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise ValueError("this LLM has no tokenizer: drop skip_tokenizer_init, or pass tokenizer= to LLM")
        return self.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation config recommends. Only a server gives these to its requests unasked."""
        return self._generation_config.params(self.config.max_seq_len or 0)

    def get_metrics(self) -> list[Metric]:
        """What the engine has done so far, as the server's `/metrics` shows it."""
        return self.engine_client.metrics(str(self.config.model))

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Later requests reuse nothing of earlier ones. It always succeeds, so vLLM's arguments change nothing."""
        self.engine_client.reset_prefix_cache()
        return True

    def update_weights(self, source: Any, drafter: bool = False) -> int:
        """Writes new weights into the target, or the drafter, and returns their version; see docs/guide/weights.md.

        `source` is a folder, a model in memory, or pairs of a checkpoint's names and tensors.
        """
        return self.engine_client.update_weights(source, drafter=drafter)

    @property
    def weights_version(self) -> int:
        """The number of updates so far. Each output has the one that it was generated with."""
        return self.engine_client.weights_version

    def sleep(self, level: int = 1) -> None:
        """Frees the KV cache, and moves the weights off the device. Level 2 discards them."""
        self.engine_client.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Takes back the memory of "weights", "kv_cache", or by default both."""
        self.engine_client.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self.engine_client.is_sleeping

    def shutdown(self) -> None:
        """Aborts the running requests and frees the weights and the KV cache."""
        self._graphs = {}
        self.engine_client.shutdown()
        release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _encode_chat(
        self,
        conversation: Conversation,
        params: SamplingParams | None,
        *,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Encoded:
        prompt = self.engine_client.encoder.encode_chat(
            conversation,
            add_generation_prompt=add_generation_prompt,
            variables=chat_template_kwargs or {},
            **encoding_options(tokenization_kwargs),
            **implied_by(params),
            **options,
        )
        prompt.warn_of_unread_calls()
        return prompt

    def _run(
        self,
        items: list[Any],
        encode: Callable[[Any, Any], Encoded],
        params: Params,
        adapters: Adapters,
        use_tqdm: Progress,
    ) -> list[RequestOutput]:
        each_params = _for_each_prompt("sampling_params", params, len(items))
        each_adapter = _for_each_prompt("lora_request", adapters, len(items))
        client = self.engine_client
        prepared = []
        for index, (item, item_params, adapter) in enumerate(zip(items, each_params, each_adapter, strict=True)):
            try:
                prompt = encode(item, item_params)
                prepared.append(client.prepare(prompt, item_params, streaming=False, lora_request=adapter))
            except ValueError as error:
                if len(items) == 1:
                    raise
                raise ValueError(f"prompt {index}: {error}") from error
        sequences = [sequence for request in prepared for sequence in request.sequences]
        streams = [request.stream for request in prepared]
        progress = use_tqdm if callable(use_tqdm) else tqdm

        def run() -> list[RequestOutput]:
            try:
                client.submit(sequences)
                return _results(progress(streams, desc="Generating") if use_tqdm else streams)
            finally:  # After Ctrl-C, nobody is waiting for the rest.
                client.abort(sequences)

        return client.on_all_ranks([sequence.request.prompt for sequence in sequences], run)
