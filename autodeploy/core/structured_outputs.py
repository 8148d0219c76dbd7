"""vLLM's class for the form that an answer must have."""

from dataclasses import dataclass
from typing import Any

from autodeploy.base.validation import KnownAttributes, check_choice
from autodeploy.grammar import JsonStyle, choice_grammar, regex_grammar, rules_grammar, schema_grammar

_FORMS = "json", "regex", "choice", "grammar", "json_object"
_JSON_OPTIONS = "disable_any_whitespace", "disable_additional_properties", "whitespace_pattern"


@dataclass
class StructuredOutputsParams(KnownAttributes):
    """One of the first five fields gives the form, and the next three apply to JSON. See docs/guide/sampling.md."""

    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: None = None

    def __post_init__(self) -> None:
        self._compile()

    def _compile(self) -> str:
        """The checked grammar of the fields as they are now."""
        form = self._form()
        name = f"structured_outputs.{form}"
        if form in ("json", "json_object"):
            return schema_grammar(name, {"type": "object"} if self.json_object else self.json, self._json_style())
        for option in _JSON_OPTIONS:
            if getattr(self, option):
                raise ValueError(f"structured_outputs.{option} applies to json and json_object, not to {form}")
        compile_form = {"regex": regex_grammar, "choice": choice_grammar, "grammar": rules_grammar}[form]
        return compile_form(name, getattr(self, form))

    def _form(self) -> str:
        if self.structural_tag is not None:
            raise ValueError("structured_outputs.structural_tag is not implemented: use grammar, or a chat's tools")
        for flag in ("json_object", "disable_any_whitespace", "disable_additional_properties"):
            check_choice(f"structured_outputs.{flag}", getattr(self, flag), (True, False, None))
        given = [form for form in _FORMS if getattr(self, form) is not None]
        if "json_object" in given and not self.json_object:
            given.remove("json_object")
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise ValueError(f"structured_outputs needs exactly one of {', '.join(_FORMS)}; got {found}")
        return given[0]

    def _json_style(self) -> JsonStyle:
        if (pattern := self.whitespace_pattern) is not None:
            if self.disable_any_whitespace:
                raise ValueError("structured_outputs.whitespace_pattern contradicts disable_any_whitespace: drop one")
            if pattern != "":
                regex_grammar("structured_outputs.whitespace_pattern", pattern)
        is_compact = bool(self.disable_any_whitespace) or pattern == ""
        return JsonStyle(is_compact, pattern or None, bool(self.disable_additional_properties))
