"""A server's settings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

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


@dataclass(frozen=True, kw_only=True)
class ServerConfig(KnownKeywords):
    """`create_app`'s options, with `None` for unset; docs/guide/serving.md describes them."""

    served_model_name: str | Sequence[str] | None = None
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
