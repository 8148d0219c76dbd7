"""The engine's Python interface."""

import contextlib
import dataclasses
import functools
import gc
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch.fx import GraphModule
from tqdm import tqdm

from autodeploy.compiler.build import build, open_target
from autodeploy.core.ambient import compiling
from autodeploy.core.compat import engine_config
from autodeploy.core.config import EngineConfig
from autodeploy.core.device import release_memory
from autodeploy.core.outputs import RequestOutput
from autodeploy.core.prompts import Conversation, Encoded, Prompt, split_conversations, split_prompts
from autodeploy.core.sampling import SamplingParams
from autodeploy.core.threads import limit_default_threads
from autodeploy.factories import hub
from autodeploy.factories.causal_lm import CausalLMFactory
from autodeploy.factories.drafters.mtp import settle_auto
from autodeploy.factories.models import open_model
from autodeploy.factories.tokenizer import load_tokenizer
from autodeploy.runtime.output.stream import RequestStream
from autodeploy.transforms.pipeline import PassReport

Params = SamplingParams | Sequence[SamplingParams] | None


def _tokenizer(config: EngineConfig, target: CausalLMFactory) -> Any:
    if config.skip_tokenizer_init:
        return None
    trusted = target.trust_remote_code
    if config.tokenizer is None:
        return target.load_tokenizer()
    if not isinstance(config.tokenizer, str | os.PathLike):
        if not hasattr(config.tokenizer, "apply_chat_template"):
            raise ValueError(
                f"tokenizer must be a Hub id, a folder or a transformers tokenizer; got {config.tokenizer!r}"
            )
        return config.tokenizer
    folder = hub.resolve(config.tokenizer, revision=None, weights=False, code=trusted)
    tokenizer = (
        open_model(folder).load_tokenizer()
        if folder.is_file()
        else load_tokenizer(folder, str(config.tokenizer), trust_remote_code=trusted)
    )
    if tokenizer is None:
        raise FileNotFoundError(f"tokenizer={config.tokenizer!r} holds no tokenizer files")
    return tokenizer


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
        self.tokenizer = _tokenizer(config, target)
        compiled = build(config, target, self.tokenizer)
        if isinstance(model, torch.nn.Module):  # The engine has its own copy of the weights.
            config = dataclasses.replace(config, model=target.name)
        self.config = dataclasses.replace(config.for_checkpoint(target.stored_dtype), max_seq_len=compiled.max_seq_len)
        self.report: list[PassReport] = compiled.report
        self.engine_client = compiled.client  # For the server, the command and Ray. It is not public.
        self._graphs = compiled.graphs

    @property
    def graphs(self) -> dict[str, GraphModule]:
        """The target's graph and the drafter's, and under "step" the spliced one that the engine runs."""
        self.engine_client.check_open()
        return self._graphs

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool = False
    ) -> list[RequestOutput]:
        """Completes one prompt or many, each text or token ids. If any is invalid, none is run."""
        return self._run(split_prompts(prompts), self.engine_client.encoder.encode, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or many, rendered by the tokenizer's chat template."""
        encode = functools.partial(
            self.engine_client.encoder.encode_chat,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            **(chat_template_kwargs or {}),
        )
        return self._run(split_conversations(messages), encode, sampling_params, use_tqdm)

    def generate_async(
        self, prompt: Prompt, sampling_params: SamplingParams | None = None, streaming: bool = False
    ) -> RequestStream:
        """Starts one request, which joins those that are running, and returns at once."""
        return self.engine_client.start(self.engine_client.encoder.encode(prompt), sampling_params, streaming=streaming)

    def shutdown(self) -> None:
        """Aborts the running requests and frees the weights and the KV cache."""
        self._graphs = {}
        self.engine_client.shutdown()
        release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _run(
        self, items: list[Any], encode: Callable[[Any], Encoded], params: Params, use_tqdm: bool
    ) -> list[RequestOutput]:
        each = list(params) if isinstance(params, list | tuple) else [params] * len(items)
        if len(each) != len(items):
            raise ValueError(f"sampling_params has {len(each)} entries for {len(items)} prompts")
        client = self.engine_client
        prepared = []
        for index, (item, item_params) in enumerate(zip(items, each, strict=True)):
            try:
                prepared.append(client.prepare(encode(item), item_params, streaming=False))
            except ValueError as error:
                if len(items) == 1:
                    raise
                raise ValueError(f"prompt {index}: {error}") from error
        sequences = [sequence for request in prepared for sequence in request.sequences]
        streams = [request.stream for request in prepared]

        def run() -> list[RequestOutput]:
            try:
                client.submit(sequences)
                return _results(tqdm(streams, "Generating") if use_tqdm else streams)
            finally:  # After Ctrl-C, nobody is waiting for the rest.
                client.abort(sequences)

        return client.on_all_ranks([sequence.request.prompt for sequence in sequences], run)
