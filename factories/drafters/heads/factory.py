"""The factory for draft heads, which knows nothing of their targets."""

import functools
import re
from collections.abc import Collection
from typing import Any

import torch

from autodeploy.base.errors import CheckpointError
from autodeploy.base.log import logger
from autodeploy.factories.base import Factory
from autodeploy.factories.checkpoint.keymap import STALE_BUFFERS, Remapping, renamed_sources, require_fit
from autodeploy.factories.checkpoint.load_report import ReportingWeights
from autodeploy.factories.checkpoint.weight_files import has_weights
from autodeploy.factories.checkpoint.weights import MappedWeights, RandomWeights
from autodeploy.factories.drafters.heads.config import HeadConfig
from autodeploy.factories.drafters.heads.detect import detect_kind
from autodeploy.factories.drafters.heads.dialects import read_config
from autodeploy.factories.drafters.heads.fields import Shapes
from autodeploy.factories.drafters.heads.layers import Head
from autodeploy.factories.drafters.kinds import DrafterKind, head_kinds

EMBEDDING = "model.embed_tokens.weight"
OUTPUT = "lm_head.weight"
TOKEN_OFFSETS = "model.d2t"

_UNUSED = rf"{STALE_BUFFERS}|^model\.(t2d|verifier_(lm_head|norm)\.weight)$"  # The latter are for training.


def _renamed(model: Head, key: str) -> str:
    for pattern, replacement in model._checkpoint_conversion_mapping.items():
        key = re.sub(pattern, replacement, key)
    return key


def name_in_head(model: Head, key: str) -> str | None:
    """`None` for a tensor that checkpoints hold, and drafting does not need."""
    name = _renamed(model, key)
    return None if re.search(_UNUSED, name) else name


def token_ids(offsets: torch.Tensor, config: HeadConfig, name: str) -> torch.Tensor:
    """The target's token id for each draft token id. `d2t` holds the differences."""
    if offsets.is_floating_point() or offsets.dtype == torch.bool:
        raise CheckpointError(f"d2t in {name} is {offsets.dtype}, and must hold integers")
    ids = offsets.long() + torch.arange(len(offsets))
    if outside := ((ids < 0) | (ids >= config.vocab_size)).nonzero().flatten().tolist():
        raise CheckpointError(
            f"d2t in {name} takes the draft id {outside[0]} to {int(ids[outside[0]])}, outside the "
            f"vocabulary of {config.vocab_size}. It must hold offsets: the target's id minus the draft id"
        )
    return ids


def head_remapping(model: Head, keys: list[str]) -> Remapping:
    expected = model.state_dict()
    names = {key: name if (name := _renamed(model, key)) in expected else None for key in keys}
    return Remapping(list(model._checkpoint_conversion_mapping.items()), names, [])


class HeadFactory(Factory):
    """Reads and builds any kind of head, in any trainer's format."""

    @functools.cached_property
    def shapes(self) -> Shapes:
        entries = self.checkpoint.entries if has_weights(self.location) and self.checkpoint else {}
        return {key.removeprefix("model."): entry.shape for key, entry in entries.items()}

    @functools.cached_property
    def kind(self) -> DrafterKind | None:
        """`None` if nothing marks the checkpoint as a head."""
        fields = self.read_json("config.json")
        with self._refusing("be used as a drafter"):
            return detect_kind(fields, self.shapes)

    @property
    def method(self) -> str | None:
        return self.kind.method if self.kind else None

    def read_config(self, method: str | None = None) -> HeadConfig:
        """Parses the head's config. `method` is used when a config without tensors does not show the method."""
        if self.method is None and self.shapes:
            raise CheckpointError(f"{self.name} is not a draft head: it has neither fc.weight nor a head's layers")
        method = self.method or method or "eagle"
        if method not in head_kinds():
            raise CheckpointError(f"{self.name} is built around its target: give it to LLM, with the method {method!r}")
        fields = self.read_json("config.json")
        with self._refusing("be used as a drafter"):
            return read_config(fields, head_kinds()[method], self.shapes)

    def build_model(self, device: str | torch.device, config: HeadConfig | None = None) -> Any:
        """The head in float32 and in eval mode, with no weights loaded."""
        config = config or self.read_config()
        with self._refusing("be built"), torch.device(device):
            return head_kinds()[config.method].module(config).eval()

    def borrowed(self, config: HeadConfig) -> list[str]:
        """The embedding and LM head weights that the checkpoint lacks, and that the target can supply."""
        if config.hidden_size != config.target_hidden_size:
            return []
        usable = [EMBEDDING, OUTPUT] if config.draft_vocab_size == config.vocab_size else [EMBEDDING]
        if not head_kinds()[config.method].may_borrow_embedding:
            usable.remove(EMBEDDING)
        return [name for name in usable if name.removeprefix("model.") not in self.shapes]

    def weights(self, model: Head, borrowed: Collection[str]) -> ReportingWeights:
        """The head's weights. Raises unless the checkpoint has exactly the tensors not borrowed, in their shapes."""
        if (checkpoint := self.checkpoint) is None:
            return RandomWeights(model, model.config.dtype)
        expected = {name: meta_tensor for name, meta_tensor in model.state_dict().items() if name not in borrowed}
        sources, unexpected, misfits = renamed_sources(expected, checkpoint, functools.partial(_renamed, model))
        unexpected = [key for key in unexpected if name_in_head(model, key)]
        missing = [self._as_stored(name) for name in expected if name not in sources]
        require_fit(model, checkpoint, missing, unexpected, misfits)
        return MappedWeights(checkpoint, sources, lambda: model)

    def token_map(self, config: HeadConfig, weights: ReportingWeights) -> torch.Tensor | None:
        if not config.has_d2t:
            return None
        ids = token_ids(weights.read(TOKEN_OFFSETS), config, self.name)
        if self.checkpoint and "t2d" in self.checkpoint.entries:
            drafted = self.checkpoint.read("t2d").flatten().nonzero().flatten()
            if len(drafted) and not torch.isin(ids, drafted).all():
                logger.warning(
                    "d2t and t2d in %s name different tokens. If acceptance is poor, d2t is wrong.", self.name
                )
        return ids

    def _as_stored(self, name: str) -> str:
        """The key that this checkpoint would have for one of the module's names."""
        key = name.removeprefix("model.")
        if any(stored.startswith("midlayer.0.") for stored in self.shapes):
            return re.sub(r"^layers\.", "midlayer.", key)
        prefix = next((p for p in ("midlayer.", "transformer.") if any(k.startswith(p) for k in self.shapes)), None)
        return key.replace("layers.0.", prefix) if prefix else key
