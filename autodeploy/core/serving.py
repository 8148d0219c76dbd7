"""A server's settings."""

from dataclasses import dataclass, field, fields

from autodeploy.core.validation import KnownKeywords, check_integer


@dataclass(frozen=True, kw_only=True)
class ServerConfig(KnownKeywords):
    """`create_app`'s options, with `None` for unset; docs/serving.md describes them."""

    served_model_name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    chat_template: str | None = None
    max_body_bytes: int = 2**23
    max_n: int = 16
    max_logprobs: int = 20
    max_schema_bytes: int = 2**15
    max_queue: int = 256

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is None:
                object.__setattr__(self, option.name, option.default)
            elif option.type is int:
                check_integer(option.name, value, 0 if option.name in ("max_queue", "max_logprobs") else 1)
            elif not isinstance(value, str) or not value.strip():
                raise ValueError(f"{option.name} must be a string that is not empty")
        if self.api_key and not all("!" <= character <= "~" for character in self.api_key):
            raise ValueError("api_key travels in a header, so it must be printable ASCII without spaces")
