"""The flags that shape and limit what a server answers, which batch files share."""

import argparse
import os
from pathlib import Path
from typing import Any

from autodeploy.base.flag_values import flag_of, json_object, json_or_text
from autodeploy.base.json_files import read_json_object
from autodeploy.serve.config import LoraModule, ServerConfig

_LIMITS = {
    "max_body_bytes": "bytes in a request",
    "max_n": "samples for one prompt",
    "max_logprobs": "top logprobs per position",
    "max_schema_bytes": "bytes in a JSON schema or a regular expression",
    "max_render_seconds": "seconds of CPU time that the chat template may take for a request",
}
_AS_GIVEN = *_LIMITS, "sanitize_control_tokens", "default_chat_template_kwargs", "default_thinking_token_budget"


def add_limit(parser: argparse.ArgumentParser, name: str, of_what: str) -> None:
    text = f"the most {of_what} (default: {getattr(ServerConfig, name)})"
    parser.add_argument(flag_of(name), type=int, metavar="N", help=text)


def add_answer_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--served-model-name", nargs="+", metavar="NAME", help="what requests may call it (default: MODEL)"
    )
    parser.add_argument(
        "--lora-modules",
        nargs="+",
        type=json_or_text,
        metavar="NAME=PATH",
        help="adapters that a request's model may name, with --enable-lora; or vLLM's JSON for each",
    )
    parser.add_argument("--chat-template", type=Path, metavar="FILE", help="in place of the tokenizer's")
    parser.add_argument(
        "--response-template",
        type=Path,
        metavar="FILE",
        help="how to parse answers (default: derived from the template)",
    )
    parser.add_argument(
        "--default-chat-template-kwargs",
        type=json_object,
        metavar="JSON",
        help="the template's variables, where a request does not set them",
    )
    parser.add_argument(
        "--default-thinking-token-budget",
        type=int,
        metavar="N",
        help="the most tokens of reasoning, for a chat that sets no budget (default: no limit)",
    )
    parser.add_argument(
        "--sanitize-control-tokens",
        action=argparse.BooleanOptionalAction,
        help="encode control tokens in user and tool messages as plain text (default: on)",
    )
    for name, of_what in _LIMITS.items():
        add_limit(parser, name, of_what)


def _response_template(path: Path) -> Any:
    """The file holds a spec, or is a tokenizer_config.json with one."""
    spec = read_json_object(path)
    return spec.get("response_template", spec)


def _wherever_it_is_read(module: LoraModule) -> LoraModule:
    """A replica has another working directory."""
    path = Path(module.path).expanduser()
    return module._replace(path=str(path.absolute())) if os.path.exists(path) else module  # noqa: PTH110


def answer_options(args: argparse.Namespace) -> dict[str, Any]:
    """As `create_app`'s keywords. They are checked, so that a bad one is refused before the model is loaded."""
    settings = {name: getattr(args, name) for name in _AS_GIVEN}
    settings["served_model_name"] = args.served_model_name or args.model
    settings["chat_template"] = args.chat_template and args.chat_template.read_text(encoding="utf-8-sig")
    settings["response_template"] = args.response_template and _response_template(args.response_template)
    config = ServerConfig(**settings, lora_modules=args.lora_modules)
    config.check_adapters(args.served_model_name or [args.model], enable_lora=bool(args.enable_lora))
    return settings | {"lora_modules": list(map(_wherever_it_is_read, config.modules)) or None}
