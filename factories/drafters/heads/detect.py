"""Detects which kind of drafter a checkpoint holds."""

import re
from collections.abc import Mapping
from typing import Any

from autodeploy.factories.drafters.heads.fields import Fields, Shapes
from autodeploy.factories.drafters.kinds import KINDS, DrafterKind, head_kinds

# Each unsupported kind, with a pattern that identifies it among a config's names or a checkpoint's keys.
_UNSUPPORTED = {
    "DFlash 2": r"dflash2|^selector_(rank|top_k)$",
    "built-in DSpark": r"^dspark_block_size$",
    "Medusa": r"medusa",
    "MLP speculator": r"mlp_?speculator",
    "stand-alone MTP": r"^mtp$|_mtp$|mtpmodel|^mtpdraft",
}


class Clues:
    """What a checkpoint says of itself. Its labels are its config's names for the model and the algorithm."""

    def __init__(self, config: Mapping[str, Any], shapes: Shapes) -> None:
        self.config, self.shapes = config, shapes
        fields = Fields(config)
        algorithm = Fields(fields.section("speculators_config")).text("algorithm", "")
        named = [fields.text(name, "") for name in ("model_type", "speculators_model_type")]
        self.labels = [label.lower() for label in (*fields.items("architectures", str), *named, algorithm)]

    def is_labelled(self, word: str) -> bool:
        return any(word in label for label in self.labels)


def detect_kind(config: Mapping[str, Any], shapes: Shapes) -> DrafterKind | None:
    """The head's kind, or `None` if nothing marks the checkpoint as a head.

    Without tensors, `None` is not conclusive: some heads have a plain model's config.
    """
    clues = Clues(config, shapes)
    in_order = sorted(KINDS.values(), key=lambda kind: kind.precedence, reverse=True)
    found = next((kind for kind in in_order if kind.recognises(clues)), None)
    names = [*clues.labels, *config, *shapes, *Fields(config).section("dflash_config")]
    for unsupported, pattern in _UNSUPPORTED.items():
        if found and unsupported in found.supports:
            continue
        if any(re.search(pattern, name) for name in (clues.labels if unsupported == "stand-alone MTP" else names)):
            supported = ", ".join(kind.name for kind in head_kinds().values())
            raise ValueError(f"it is a {unsupported} head. These are supported: {supported}")
    return found
