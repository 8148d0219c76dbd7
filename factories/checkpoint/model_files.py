"""Which files of a folder make up a model. Others, such as a training run's logs, may change while it loads."""

from pathlib import Path

from autodeploy.base.opened_files import OpenedFiles
from autodeploy.factories.checkpoint.weight_files import ADAPTER_CONFIG, has_weights, weight_files

TOKENIZER_FILES = "tokenizer*.json", "tokenizer.model*", "tekken.json", "vocab.json", "vocab.txt", "spiece.model"
PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json"
# The absence of one of these means something too.
_NAMES = (
    *("config.json", "generation_config.json", ADAPTER_CONFIG, *PROCESSOR_FILES),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)
_PATTERNS = (
    *(*TOKENIZER_FILES, "merges.txt", "added_tokens.json", "special_tokens_map.json", "*.model", "*.tiktoken"),
    *("chat_template.json", "additional_chat_templates/*.jinja"),
    *("*quant*config.json", "video_preprocessor_config.json", "*.index.json"),
)


def describing_files(folder: Path, *, code: bool) -> list[Path]:
    """Its configs, tokenizer, templates and index, and with `code` its own modules. Not all of them exist."""
    patterns = (*_PATTERNS, "*.py") if code else _PATTERNS
    return sorted({folder / name for name in _NAMES}.union(*map(folder.glob, patterns)))


def open_files(location: Path, folder: Path, *, weights: bool, code: bool) -> OpenedFiles:
    """Those of a model whose weights are at `location`, a folder or a GGUF file, and whose config is in `folder`."""
    files = []
    for place in dict.fromkeys((location, folder)):
        files += describing_files(place, code=code) if place.is_dir() else [place]
    opened = OpenedFiles(files)
    if weights and location.is_dir():
        with opened.reading():  # The config and the index say which these are.
            opened.add(weight_files(location) if has_weights(location) else [])
    return opened
