"""A server's settings."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from autodeploy.base.validation import KnownKeywords, check_flags, check_integer
from autodeploy.chat.response_template import check_template

_ROOT_PATH = re.compile(r"(/[^/\s?#]+)*/?")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*,]+/?", re.IGNORECASE)


def _checked_origins(given: Any) -> tuple[str, ...]:
    """As browsers send them: in lower case, without a last slash or the scheme's own port."""
    is_listed = isinstance(given, list | tuple)
    if not (is_listed and all(isinstance(origin, str) and _ORIGIN.fullmatch(origin) for origin in given)):
        raise ValueError(
            f"allowed_origins must be a list of origins, such as 'https://example.com', or '*'; got {given!r}"
        )
    origins = (origin.lower().rstrip("/") for origin in given)
    return tuple(origin.removesuffix(":443" if origin.startswith("https:") else ":80") for origin in origins)


def _checked_names(given: Any) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given
    if not (
        isinstance(names, list | tuple) and names and all(isinstance(name, str) and name.strip() for name in names)
    ):
        raise ValueError("served_model_name must be a string that is not empty, or a list of such strings")
    return tuple(dict.fromkeys(names))


def _check_template_defaults(given: Any) -> None:
    if not (isinstance(given, dict) and all(isinstance(name, str) for name in given)):
        raise ValueError(f"default_chat_template_kwargs must be a dict of the template's variables; got {given!r:.80}")


class LoraModule(NamedTuple):
    """An adapter that is served from the start, with vLLM's fields."""

    name: str
    path: str
    base_model_name: str | None = None


def _checked_module(given: Any) -> LoraModule:
    fields = given._asdict() if isinstance(given, LoraModule) else given
    if isinstance(given, str) and not given.lstrip().startswith("{"):
        fields = dict(zip(("name", "path"), given.split("=", 1), strict=False))
    if isinstance(fields, Mapping):
        fields = {
            name: os.fspath(text) if isinstance(text, os.PathLike) else text for name, text in fields.items() if text
        }
        are_texts = all(isinstance(text, str) and text.strip() for text in fields.values())
        if are_texts and {"name", "path"} <= fields.keys() <= set(LoraModule._fields):
            return LoraModule(**fields)
    raise ValueError(
        "each of lora_modules must be NAME=PATH, or a JSON object with a name, a path and perhaps a base_model_name; "
        f"got {given!r:.200}"
    )


def _checked_modules(given: Any) -> tuple[LoraModule, ...]:
    if isinstance(given, Mapping):
        given = [{"name": name, "path": path} for name, path in given.items()]
    if not isinstance(given, list | tuple):
        raise ValueError(f"lora_modules must be a dict of names and paths, or a list; got {given!r:.80}")
    modules: dict[str, LoraModule] = {}
    for module in map(_checked_module, given):
        if modules.setdefault(module.name, module) is not module:
            raise ValueError(f"lora_modules has the name {module.name!r:.80} twice")
    return tuple(modules.values())


def _checked_trainer_dir(given: Any, api_key: str | None) -> str:
    if api_key is None:
        raise ValueError(
            "trainer_dir (--trainer-dir) lets callers replace the model's weights, so it needs an API key: "
            "set api_key (--api-key or AUTODEPLOY_API_KEY)"
        )
    if not (isinstance(given, str | os.PathLike) and os.fspath(given)):
        raise ValueError(f"trainer_dir must be a folder's path; got {given!r:.80}")
    if not (folder := Path(given).expanduser()).is_dir():
        raise NotADirectoryError(f"trainer_dir (--trainer-dir) must be a folder that exists; {given} is not")
    return str(folder.resolve())


@dataclass(frozen=True, kw_only=True)
class ServerConfig(KnownKeywords):
    """`create_app`'s options, with `None` for unset; docs/guide/serving.md describes them."""

    served_model_name: str | Sequence[str] | None = None
    lora_modules: Mapping[str, Any] | Sequence[Any] | None = None
    trainer_dir: str | os.PathLike[str] | None = None
    api_key: str | None = field(default=None, repr=False)
    chat_template: str | None = None
    response_template: dict[str, Any] | None = None
    default_chat_template_kwargs: dict[str, Any] | None = None
    default_thinking_token_budget: int | None = None
    sanitize_control_tokens: bool = True
    allowed_origins: Sequence[str] | None = None
    root_path: str | None = None
    pool_per_credential: bool = False
    max_body_bytes: int = 2**23
    max_n: int = 16
    max_logprobs: int = 20
    max_schema_bytes: int = 2**15
    max_queue: int = 256
    max_render_seconds: int = 10

    def __post_init__(self) -> None:
        self._default_unset_fields()
        for option in fields(self):
            value = getattr(self, option.name)
            if option.type is int:
                check_integer(option.name, value, 0 if option.name in ("max_queue", "max_logprobs") else 1)
            elif option.type == str | None and value is not None and not (isinstance(value, str) and value.strip()):
                raise ValueError(f"{option.name} must be a string that is not empty")
        check_integer("default_thinking_token_budget", self.default_thinking_token_budget, -1)
        if self.served_model_name is not None:
            object.__setattr__(self, "served_model_name", _checked_names(self.served_model_name))
        if self.root_path is not None:
            if not _ROOT_PATH.fullmatch(self.root_path):
                raise ValueError(f"root_path must be a URL's path, such as '/llm'; got {self.root_path!r:.80}")
            object.__setattr__(self, "root_path", self.root_path.rstrip("/") or None)
        if self.default_chat_template_kwargs is not None:
            _check_template_defaults(self.default_chat_template_kwargs)
        check_flags(self, "sanitize_control_tokens", "pool_per_credential")
        if self.response_template is not None:
            check_template(self.response_template)
        if self.allowed_origins is not None:
            object.__setattr__(self, "allowed_origins", _checked_origins(self.allowed_origins))
        if self.api_key and not all("!" <= character <= "~" for character in self.api_key):
            raise ValueError("api_key travels in a header, so it must be printable ASCII without spaces")
        if self.lora_modules is not None:
            object.__setattr__(self, "lora_modules", self.modules)
        if self.trainer_dir is not None:
            object.__setattr__(self, "trainer_dir", _checked_trainer_dir(self.trainer_dir, self.api_key))

    @property
    def modules(self) -> tuple[LoraModule, ...]:
        return () if self.lora_modules is None else _checked_modules(self.lora_modules)

    def check_adapters(self, base_names: Collection[str], *, enable_lora: bool) -> None:
        if self.modules and not enable_lora:
            raise ValueError("lora_modules (--lora-modules) needs an engine with enable_lora (--enable-lora)")
        for module in (module for module in self.modules if module.name in base_names):
            raise ValueError(f"lora_modules has {module.name!r:.80}, which is a name of the base model: choose another")
