"""A command's parser, which also takes flags from a YAML file, and the model by `--model`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autodeploy.cli.config_file import flags_in

_SOURCES = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
_SOURCES.add_argument("--model", dest="model_flag", metavar="MODEL", help="in place of the first argument")
_SOURCES.add_argument(
    "--config",
    type=Path,
    action="append",
    metavar="FILE",
    help="a YAML file of flags, such as 'max-seq-len: 8192'. Those on the command line replace its own",
)


class CommandParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(parents=[_SOURCES], **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        try:
            sources = _SOURCES.parse_known_args(words)[0]
            parsed, unknown = super().parse_known_args([*self._from_file(sources.config, words), *words], namespace)
        except (argparse.ArgumentError, ValueError, OSError) as error:
            self.exit(2, f"{self.prog}: error: {error}\n")
        if parsed.model and sources.model_flag not in (None, parsed.model):
            self.error("MODEL and --model disagree: give only one")
        parsed.model = self._model_of(parsed)
        return parsed, unknown

    def _from_file(self, paths: list[Path] | None, words: Sequence[str]) -> list[str]:
        """The file's flags that the command line does not have."""
        if not paths:
            return []
        if len(paths) > 1:
            raise ValueError("--config takes one file")
        given = {word.partition("=")[0] for word in words}
        flags = flags_in(paths[0], self._option_string_actions)
        kept = [
            word for action, spelled in flags.items() if given.isdisjoint(action.option_strings) for word in spelled
        ]
        return [*kept, f"--config={paths[0]}"]  # That ends a last list, which would take MODEL for one more item.

    def _model_of(self, parsed: argparse.Namespace) -> str:
        for model in (parsed.model, parsed.model_flag):
            if model is not None:
                return model
        if len(names := getattr(parsed, "served_model_name", None) or []) > 1:  # MODEL has come right after them.
            return names.pop()
        modules = getattr(parsed, "lora_modules", None) or []
        if len(modules) > 1 and isinstance(modules[-1], str) and "=" not in modules[-1]:
            return modules.pop()
        return self.error("the following arguments are required: MODEL (or --model, or 'model' in --config)")
