"""The public interface as data: `python -m tests.release.interface MODEL` prints it, to pin a release."""

import dataclasses
import importlib
import inspect
import json
import re
import sys

import torch
from fastapi.testclient import TestClient

from autodeploy import LLM, SamplingParams
from autodeploy.cli.main import _parser
from autodeploy.compat.options import engine_config
from autodeploy.compat.vllm_modules import MODULES as VLLM_MODULES
from autodeploy.serve import create_app
from autodeploy.serve.config import ServerConfig
from autodeploy.serve.messages.request import MessagesRequest
from autodeploy.serve.protocol import ChatBody, CompletionBody
from autodeploy.serve.responses.request import ResponsesRequest
from autodeploy.serve.tokens import DetokenizeBody, TokenizeBody

MODULES = ["", ".factories", ".inspect", ".kernels.acceptance", ".scale", ".serve", ".testing", ".train", ".transforms"]
MODULES += [".trl"]
# The public methods and attributes of the classes that those modules export, under the name of the class or of a base.
# The fields of a dataclass, and the arguments of every constructor, are public without being listed.
MEMBERS = {
    "LLM": """chat chat_async from_engine_args generate generate_async get_default_sampling_params get_metrics
        get_tokenizer graphs is_sleeping reset_prefix_cache shutdown sleep update_weights wake_up weights_version""",
    "CompletionOutput": "content parts reasoning_content",
    "Context": "graph rank",
    "DecodingConfig": "method name",
    "DraftHead": "depth forward layers rename",
    "Eagle3TargetModel": "from_pretrained generate_eagle3_data set_aux_hidden_states_layers",
    "EagleDrafterFactory": "aux_hidden_layers build_model load_or_random_init method",
    "EngineArgs": "add_cli_args from_cli_args",
    "GRPOTrainer": "llm",
    "LoadReport": "loaded renamed",
    "RequestOutput": "num_cached_tokens",
    "SamplingParams": "acceptance_rule",
}
LLM_ATTRIBUTES = ["config", "report", "tokenizer"]
REQUEST_STREAM = ["__aiter__", "__await__", "__iter__", "abort", "finished", "outputs", "request_id", "result"]


def signature(name, function):
    """A line for each argument, with its place if it can be given by position, and with its default."""
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        yield f"{name}({parameter.name})"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}({parameter.name}) at {place}"
        if isinstance(parameter.default, bool | int | float | str | None):
            yield f"{name}({parameter.name}={parameter.default!r})"


def members(name, kind):
    if issubclass(kind, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__)
        return
    public = {member for base in kind.__mro__ for member in MEMBERS.get(base.__name__, "").split()}
    if kind.__name__ != "Context":  # Users' passes are given one. Its other fields and its constructor are ours.
        yield from signature(name, kind.__init__)
        if dataclasses.is_dataclass(kind):
            public |= {field for field in inspect.signature(kind.__init__).parameters if hasattr(kind, field)}
    for member in public:
        value = getattr(kind, member)
        yield from signature(f"{name}.{member}", value) if callable(value) else [f"{name}.{member}"]


def exported_names():
    for suffix in MODULES:
        module = importlib.import_module(f"autodeploy{suffix}")
        for short_name in module.__all__:
            name, value = f"{module.__name__}.{short_name}", getattr(module, short_name)
            if isinstance(value, torch._ops.OpOverload):
                yield str(value._schema)
            elif inspect.isclass(value):
                yield from members(name, value)
            elif inspect.isfunction(value):
                yield from signature(name, value)
            yield name
    for path, values in VLLM_MODULES.items():
        yield from (f"autodeploy.{path}.{value.__name__}" for value in values)


def listed_in_refusal(options):
    """An unknown keyword is answered with all the known ones, other engines' names included."""
    try:
        engine_config("model", options)
    except ValueError as error:
        return str(error).partition("It takes: ")[2].removesuffix(".").split(", ")
    raise AssertionError(f"{options} was accepted")


def engine_options():
    yield from (f"LLM({name})" for name in listed_in_refusal({"?": 1}))
    for source in ({"model": "drafter"}, {"method": "ngram"}):
        names = listed_in_refusal({"speculative_config": source | {"?": 1}})
        yield from (f"speculative_config {source} {name}" for name in names)
    yield from signature("create_app", ServerConfig)


def results(llm):
    stream = llm.generate_async([1, 1, 1, 1], SamplingParams(max_tokens=40, logprobs=1, trace=True))
    yield from (f"request.{member}" for member in REQUEST_STREAM if hasattr(stream, member))
    result = stream.result()
    [logprob, *_] = result.outputs[0].logprobs[0].values()
    values = {"metrics": result.metrics, "trace": result.trace[0], "logprob": logprob, "llm.config": llm.config}
    for name, value in values.items():
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
    yield from (f"llm.{name}" for name in LLM_ATTRIBUTES if hasattr(llm, name))
    yield from (f"llm.graphs[{name!r}]" for name in llm.graphs)
    yield from (f"llm.report {field}" for field in llm.report[0]._fields)
    yield from (f"pass {entry.name}" for entry in llm.report)


def flags():
    commands = next(action.choices for action in _parser()._actions if action.dest == "command")
    for command, parser in {"": _parser(), **commands}.items():
        for action in parser._actions:
            yield from (f"autodeploy {command} {flag}" for flag in action.option_strings or [action.dest])


def server(llm):
    app = create_app(llm)
    for path, methods in app.openapi()["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)
    for body in (ChatBody, CompletionBody, ResponsesRequest, MessagesRequest, TokenizeBody, DetokenizeBody):
        yield from (f"{body.__name__}.{field}" for field in (*body.model_fields, *body.HARMLESS))
    with TestClient(app) as client:
        metrics = client.get("/metrics").text
    yield from (f"metric {line}" for line in re.findall(r"^# TYPE ((?:vllm|autodeploy):.*)", metrics, re.MULTILINE))


def interface(model):
    with LLM(model, speculative_config={"method": "ngram", "max_draft_len": 2}) as llm:
        return sorted({*exported_names(), *engine_options(), *results(llm), *flags(), *server(llm)})


if __name__ == "__main__":
    print(json.dumps(interface(sys.argv[1]), indent=0))
