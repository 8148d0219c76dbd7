"""Finds an MTP head's tensors in a GGUF file, which stores it as one more block."""

import re
from collections.abc import Callable, Collection
from typing import Any

from autodeploy.factories.checkpoint.gguf.checkpoint import GgufCheckpoint
from autodeploy.factories.checkpoint.gguf.keys import Config
from autodeploy.factories.checkpoint.gguf.names import name_map, stored_keys
from autodeploy.factories.checkpoint.gguf.weights import GgufWeights
from autodeploy.factories.checkpoint.keymap import Source, require_fit
from autodeploy.factories.checkpoint.load_report import ReportingWeights

# Within the block, for what no decoder layer has. A head of two blocks is folded into one.
_STORED_AS = {
    **{name: f"nextn.{name}" for name in ("enorm", "hnorm", "eh_proj")},
    "post_norm": "nextn.shared_head_norm",
    "mtp_block.0.norm": "attn_norm",
    "mtp_block.1.norm": "post_attention_norm",
}
_IN_LAYER = re.compile(r"mtp_block\.(\d+\.)?")
_COPIES = "nextn.embed_tokens.weight", "nextn.shared_head_head.weight"  # Of the target's own.


class GgufHead:
    def __init__(self, file: GgufCheckpoint, config: Config) -> None:
        self.keys = [key for key in file.entries if file.is_filler(key)]
        self._file = file
        self._config = config

    def fit(self, head: Any, target: Any, head_names: Collection[str]) -> dict[str, Source]:
        sources = {name: Source(keys) for name in head_names if (keys := self._keys_of(name.removeprefix("layers.0.")))}
        misfits = GgufWeights(self._file, self._config, sources).misfits(head.state_dict())
        used = {key for source in sources.values() for key in source.keys}
        in_block = [key for key in self.keys if key.startswith(f"blk.{self._file.mtp_blocks.start}.")]
        unused = [key for key in in_block if key not in used and not key.endswith(_COPIES)]
        missing = [name for name in head_names if name not in sources]
        require_fit(head, self._file, missing, [], [*misfits, *(f"{key} has no place in it" for key in unused)])
        return sources

    def weights(self, sources: dict[str, Source], head: Callable[[], Any]) -> ReportingWeights:
        return GgufWeights(self._file, self._config, sources)

    def _keys_of(self, name: str) -> list[str] | None:
        block = self._file.mtp_blocks.start
        if stored_as := _STORED_AS.get(name.removesuffix(".weight")):
            return [key] if (key := f"blk.{block}.{stored_as}.weight") in self._file.entries else None
        names = name_map(self._file.metadata["general.architecture"], block + 1)
        return stored_keys(_IN_LAYER.sub(f"model.layers.{block}.", name), names, self._file.entries)
