"""The metadata keys of a GGUF file's architecture, from which its config is made."""

import re
from collections.abc import Mapping
from typing import Any

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.factories.checkpoint.gguf.checkpoint import GgufCheckpoint
from autodeploy.factories.checkpoint.gguf.header import Metadata

Config = dict[str, Any]
"""The fields of a config.json."""

# These describe the encoders of images and sound, and where their outputs go. Text does not depend on them.
_OF_ENCODERS = re.compile(r"(vision|audio|mm)\..*|n_deepstack_layers|deepstack_mapping|(image|vision_\w+)_token_id")


def architecture_keys(metadata: Metadata) -> Config:
    """Those of the language model, without their prefix."""
    prefix = f"{metadata['general.architecture']}."
    unprefixed = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    return {key: value for key, value in unprefixed.items() if not _OF_ENCODERS.fullmatch(key)}


class Keys:
    """An architecture's metadata, without its prefix. Each key is taken once, so what is left was never read."""

    def __init__(self, checkpoint: GgufCheckpoint, name: str) -> None:
        self.left = architecture_keys(checkpoint.metadata)
        self.checkpoint = checkpoint
        self._name = name
        self._blocks = self.take_size("block_count")
        self.layers = self._blocks - len(checkpoint.mtp_blocks)
        if self._blocks > len(checkpoint.entries):
            raise self.refusal(f"block_count is {self._blocks}, which is more than it has tensors")
        self.left.pop("nextn_predict_layers", None)

    def refusal(self, problem: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"The config of {self._name} cannot be made from its metadata: {problem}. "
            "Pass hf_config_path=, the Hub id or the folder of the original model"
        )

    def take(self, key: str, default: Any = None) -> Any:
        if key not in self.left and default is None:
            raise self.refusal(f"it has no {key}")
        return self.left.pop(key, default)

    def take_size(self, key: str, default: int | None = None) -> int:
        if not isinstance(size := self.take(key, default), int) or size < 1:
            raise self.refusal(f"{key} is {size!r:.80}, not one positive integer")
        return size

    def take_renamed(self, names: Mapping[str, str], prefix: str = "") -> Config:
        return {field: self.left.pop(prefix + key) for key, field in names.items() if prefix + key in self.left}

    def take_by_layer(self, key: str) -> tuple[int, list[bool]]:
        """A size that is 0 in the layers that lack its module, and which layers have it."""
        stated = self.take(key)
        sizes = stated if isinstance(stated, list) else [stated] * self._blocks
        if len(sizes) != self._blocks or not all(isinstance(size, int) and size >= 0 for size in sizes):
            raise self.refusal(f"{key} is {stated!r:.80}, not a size for each of {self._blocks} blocks")
        sizes = sizes[: self.layers]
        if len(set(sizes) - {0}) > 1:
            raise self.refusal(f"{key} differs from layer to layer")
        return max(sizes), [size > 0 for size in sizes]

    def layers_with(self, tensor: str) -> list[int]:
        return [layer for layer in range(self.layers) if f"blk.{layer}.{tensor}" in self.checkpoint.entries]

    def has(self, tensor: str) -> bool:
        """Whether any layer has the tensor."""
        return bool(self.layers_with(tensor))
