"""What the names of GGUF files say: which are the parts of one model, and which model a tag such as Q4_K_M means."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from autodeploy.base.log import logger

SPLIT_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
# Draft heads and importance matrices lie beside a model. Their writers start a name with these words, but the name of
# a whole model may have one further on.
_COMPANION = re.compile(r"imatrix|(mtp|dflash|eagle3|dspark)-")
_VISION_TOWER = "mmproj"


class _Model(NamedTuple):
    stem: str  # Its path, without the number of a part and without `.gguf`.
    parts: list[str]

    @property
    def name(self) -> str:
        return PurePosixPath(self.stem).name


def _models(files: Iterable[str]) -> list[_Model]:
    """In the order of their paths. A repository may hold one model both whole and split."""
    parts: dict[tuple[str, str], list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf") and _VISION_TOWER not in file.lower():
            split = SPLIT_NAME.fullmatch(file)
            key = (split["stem"], split["count"]) if split else (file.removesuffix(".gguf"), "")
            parts.setdefault(key, []).append(file)
    return [_Model(stem, model_files) for (stem, _), model_files in parts.items()]


def _ending_in(tag: str, models: list[_Model]) -> list[_Model]:
    """Of Q4_K_M and UD-Q4_K_M, only the shorter."""
    ending = re.compile(rf"(^|[-./_]){re.escape(tag)}$", re.IGNORECASE)
    found = [model for model in models if ending.search(model.stem)]
    bases = [ending.sub("", model.name) for model in found]
    shortest = [model for model, base in zip(found, bases, strict=True) if all(b.startswith(base) for b in bases)]
    return shortest or found


def _containing(tag: str, models: list[_Model]) -> list[_Model]:
    word = re.compile(rf"(^|[-./]){re.escape(tag)}[.-]", re.IGNORECASE)
    return [model for model in models if word.search(model.parts[0])]


def _matches(tag: str, models: list[_Model]) -> list[_Model]:
    """The tag is a file's name, or else a word in a model's. Only its full name gets a companion of a model."""
    stem = tag.removesuffix(".gguf")
    named = [model for model in models if any(f"/{part}".endswith(f"/{stem}.gguf") for part in model.parts)]
    named = named or [model for model in models if stem.lower() in (model.stem.lower(), model.name.lower())]
    certain = [model for model in models if not _COMPANION.search(model.name)]
    possible = [model for model in models if not _COMPANION.match(model.name)] or models
    return named or _ending_in(stem, certain) or _containing(stem, certain) or _ending_in(stem, possible)


def tagged_files(repository: str, tag: str, files: Iterable[str]) -> list[str]:
    """The parts of the model that `tag` names. Of several, it is the first, as in llama.cpp."""
    models = _models(files)
    if not (found := _matches(tag, models)):
        names = ", ".join(dict.fromkeys(f"{model.stem}.gguf" for model in models)) or "none"
        raise FileNotFoundError(
            f"{repository} has no GGUF file that matches {tag!r}. Give a type or a file's name, of these: {names}"
        )
    first = found[0]
    if others := [model.parts[0] for model in found if model.stem != first.stem]:
        logger.warning(
            "%s:%s is taken to be %s. For %s, give that name as the tag.",
            *(repository, tag, first.parts[0], " or ".join(others)),
        )
    return first.parts
