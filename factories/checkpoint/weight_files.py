"""Finds the files that hold a checkpoint's weights, by transformers' conventions."""

import json
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from autodeploy.base.errors import CheckpointError, summary

# In the order in which transformers tries them. Its own function for this imports all of its model code, and asks the
# Hub to convert the repositories that lack safetensors.
_MODEL_NAMES = SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_NAMES = "adapter_model.safetensors", "adapter_model.bin"


def damaged(file: Path, cause: Exception) -> CheckpointError:
    return CheckpointError(
        f"{file} is truncated or damaged. Download or copy it again ({type(cause).__name__}: {summary(cause)})"
    )


def _inside(name: object, named_in: Path) -> str:
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise CheckpointError(f"{named_in} names a file outside its folder: {name}")
    return name


def candidates(folder: Path) -> tuple[str, ...]:
    """The names under which the weights or their index may be. A config can give the name itself."""
    config = folder / "config.json"
    try:
        stated = json.loads(config.read_bytes()).get("transformers_weights")
    except (OSError, ValueError, AttributeError, RecursionError):  # Reading the config as a whole reports these.
        stated = None
    return (_inside(stated, config),) if stated else _MODEL_NAMES


def is_index(file: Path) -> bool:
    return file.name.endswith(".index.json")


def read_index(index: Path) -> dict[str, str]:
    """The name of the shard that holds each tensor."""
    try:
        shards = dict(json.loads(index.read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(index, error) from error
    return {key: _inside(shard, index) for key, shard in shards.items()}


def _further_shards(folder: Path) -> set[str]:
    """Those that an index adds to `model.safetensors`, as AutoRound's does for an MTP head.

    Transformers ignores an index there, and it may be left over from another save. So it counts only if it lists that
    file's tensors exactly.
    """
    try:
        shards = read_index(folder / SAFE_WEIGHTS_INDEX_NAME)
        with safe_open(folder / SAFE_WEIGHTS_NAME, "pt") as tensors:
            stored = set(tensors.keys())
    except (OSError, CheckpointError, SafetensorError):  # A fault of the whole file is reported when it is read.
        return set()
    listed = {key for key, shard in shards.items() if shard == SAFE_WEIGHTS_NAME}
    return set(shards.values()) - {SAFE_WEIGHTS_NAME} if listed == stored else set()


def main_file(folder: Path, is_there: Callable[[str], object] | None = None) -> Path | None:
    """The file with all the weights, or else their index. `is_there` may fetch a file before it answers."""
    is_there = is_there or (lambda name: (folder / name).exists())
    name = next(filter(is_there, candidates(folder)), None)
    if name == SAFE_WEIGHTS_NAME and (further := _further_shards(folder)) and all(map(is_there, sorted(further))):
        name = SAFE_WEIGHTS_INDEX_NAME
    return None if name is None else folder / name


def weight_files(folder: Path) -> list[Path]:
    if (main := main_file(folder)) is None:
        raise FileNotFoundError(f"{folder} has no weights: expected {' or '.join(candidates(folder))}")
    return [folder / shard for shard in sorted(set(read_index(main).values()))] if is_index(main) else [main]


def has_weights(folder: Path) -> bool:
    return main_file(folder) is not None


def has_all_weights(location: Path) -> bool:
    """A GGUF file has its own."""
    return location.is_file() or (has_weights(location) and all(file.exists() for file in weight_files(location)))
