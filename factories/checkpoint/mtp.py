"""Finds an MTP head's tensors in a checkpoint of the Hugging Face layout."""

import re
from collections.abc import Callable, Collection
from typing import Any

from autodeploy.base import private_transformers
from autodeploy.factories.checkpoint.keymap import Source, find_sources, require_fit
from autodeploy.factories.checkpoint.load_report import ReportingWeights
from autodeploy.factories.checkpoint.reader import Checkpoint
from autodeploy.factories.checkpoint.weights import MappedWeights

TEXT_MODEL_PREFIX = r"(?:model\.|language_model\.)*"  # A multimodal model's wrappers come in either order.
_OWN_PREFIX = re.compile(rf"{TEXT_MODEL_PREFIX}mtp[._]")
# The DeepSeek layout goes on numbering the decoder's layers. These modules tell it from a model that has been cut.
_LAYER = re.compile(rf"{TEXT_MODEL_PREFIX}layers\.(?P<layer>\d+)\.")
_ONLY_IN_A_HEAD = re.compile(r"\.(enorm|hnorm|eh_proj|shared_head)\.")
_LATER_MODULE = re.compile(r"layers\.[1-9]\d*\.")


def head_keys(keys: Collection[str]) -> list[str]:
    """Those of any MTP module. A config's count of modules proves nothing, since it has a default."""
    layers = {key: match["layer"] for key in keys if (match := _LAYER.match(key))}
    head_layers = {layer for key, layer in layers.items() if _ONLY_IN_A_HEAD.search(key)}
    return [key for key in keys if _OWN_PREFIX.match(key) or layers.get(key) in head_layers]


class StoredHead:
    """`GgufHead` has the same members."""

    def __init__(self, checkpoint: Checkpoint | None, stored_keys: list[str]) -> None:
        self.keys = head_keys(stored_keys)
        self._checkpoint = checkpoint
        self._all_keys = stored_keys

    def fit(self, head: Any, target: Any, head_names: Collection[str]) -> dict[str, Source]:
        """The source of each of the head's tensors. Raises unless it is whole."""
        assert self._checkpoint
        patterns = private_transformers.keys_shared_with_mtp(target)
        shared = [key for key in self._all_keys if any(re.search(pattern, key) for pattern in patterns)]
        sources, unexpected, misfits = find_sources(head, self._checkpoint, [*self.keys, *shared])
        first_layer = target.config.get_text_config().num_hidden_layers
        unexpected = [key for key in unexpected if not is_of_a_later_module(key, first_layer)]
        require_fit(head, self._checkpoint, [name for name in head_names if name not in sources], unexpected, misfits)
        return {name: sources[name] for name in head_names}

    def weights(self, sources: dict[str, Source], head: Callable[[], Any]) -> ReportingWeights:
        assert self._checkpoint
        return MappedWeights(self._checkpoint, sources, head)


def is_of_a_later_module(key: str, first_layer: int) -> bool:
    if in_decoder := _LAYER.match(key):
        return int(in_decoder["layer"]) > first_layer
    return _LATER_MODULE.search(key) is not None
