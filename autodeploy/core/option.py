"""What an entry in config.py's table of options may say."""

import ast
import dataclasses
import inspect
import itertools
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from autodeploy.base.validation import check_choice, check_integer


class Kind(NamedTuple):
    """The values of an option: how its flag's text is read, and the check that is given its name and value."""

    metavar: str | None
    read: Callable[[str], Any] = str
    check: Callable[[str, Any], None] | None = None
    choices: tuple[str, ...] | None = None


SWITCH = Kind(None, check=partial(check_choice, choices=(True, False, None)))


def integer(low: int, high: int | None = None, read: Callable[[str], Any] = int) -> Kind:
    return Kind("N", read, partial(check_integer, low=low, high=high))


def one_of(*choices: str) -> Kind:
    return Kind(None, check=partial(check_choice, choices=choices), choices=choices)


@dataclasses.dataclass(frozen=True)
class Option:
    default: Any
    kind: Kind
    commands: tuple[str, ...]  # Those that have its flag.
    vllm: str | None = None  # vLLM's name, if it has another.
    vllm_values: Mapping[Any, Any] | None = None  # Our value for each of vLLM's, if they differ too.
    flag_name: str = ""  # What the command calls it; by default, its name.
    short_flag: str | None = None
    shown_name: str | None = None  # For errors.
    shown_default: str | None = None  # For the help and the docs.
    name: str = ""  # `options_of` fills in these two, from the field and its docstring.
    description: str = ""

    @property
    def help(self) -> str:
        """The description's first sentence, without Markdown, for argparse."""
        plain = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", self.description).replace("`", "").replace("%", "%%")
        sentence = plain.partition(". ")[0].removesuffix(".")
        default = self.shown_default or self.default
        return f"{sentence} (default: {default})" if default else sentence


def option(default: Any, kind: Kind, commands: tuple[str, ...], **more: Any) -> Any:
    """A dataclass's field, with the arguments of `Option`."""
    return dataclasses.field(default=default, metadata={"option": Option(default, kind, commands, **more)})


def options_of(config: type) -> list[Option]:
    """Python does not keep the docstrings of fields, so they are read from the source."""
    statements = ast.parse(inspect.getsource(config)).body[0].body  # type: ignore[attr-defined]
    docstrings = {}
    for statement, following in itertools.pairwise(statements):
        if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
            docstrings[ast.unparse(statement.target)] = " ".join(ast.literal_eval(following.value).split())
    options = []
    for field in (field for field in dataclasses.fields(config) if field.name != "model"):
        name, entry = field.name, field.metadata.get("option")
        if entry is None or name not in docstrings:
            raise TypeError(f"{config.__name__}.{name} must be an option(...), with a docstring below it")
        flag_name = entry.flag_name or name
        options.append(dataclasses.replace(entry, name=name, flag_name=flag_name, description=docstrings[name]))
    return options


def check_options(config: object, options: list[Option]) -> None:
    for entry in options:
        if entry.kind.check:
            entry.kind.check(entry.shown_name or entry.name, getattr(config, entry.name))
