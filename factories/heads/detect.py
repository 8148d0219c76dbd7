"""Detects which kind of drafter a checkpoint holds."""

import re
from collections.abc import Mapping
from typing import Any

from autodeploy.factories.heads.fields import Fields

Shapes = Mapping[str, tuple[int, ...]]
"""A checkpoint's keys, without a leading "model.", and their shapes. Empty when there is only a config."""

NAMES = {
    "draft_model": "a language model",
    "eagle": "an EAGLE-1/2 head",
    "eagle3": "an EAGLE-3 head",
    "dflash": "a DFlash head",
    "dspark": "a DSpark head",
    "peagle": "a P-EAGLE head",
    "mtp": "an MTP head",
}

# Each unsupported kind, with a pattern that identifies it among a config's names or a checkpoint's keys.
_UNSUPPORTED = {
    "DSpark": r"dspark|markov_(head|rank)",
    "P-EAGLE": r"peagle|mask_hidden",
    "Medusa": r"medusa",
    "MLP speculator": r"mlp_?speculator",
    "MTP": r"^mtp$|_mtp$|mtpmodel|^mtpdraft",
}


def _labels(fields: Fields) -> list[str]:
    algorithm = Fields(fields.section("speculators_config")).text("algorithm", "")
    named = [fields.text(name, "") for name in ("model_type", "speculators_model_type")]
    return [label.lower() for label in (*fields.items("architectures", str), *named, algorithm)]


def _by_tensors(shapes: Shapes) -> str | None:
    """Detects the method from tensor names and shapes.

    Only in EAGLE-3 does the first layer's `q_proj` take the embedding and the hidden state concatenated.
    """
    if "hidden_norm.weight" in shapes:
        return "dflash"
    if not any(re.match(r"(fc|fusion_fc|midlayer|layers\.0\.hidden_norm)\.|d2t$", key) for key in shapes):
        return None
    for layer in ("midlayer", "midlayer.0", "layers.0", "transformer"):
        query, output = (shapes.get(f"{layer}.self_attn.{name}_proj.weight", ()) for name in "qo")
        if len(query) == len(output) == 2:
            return "eagle3" if query[1] == 2 * output[0] else "eagle"
    return "eagle3" if any(".hidden_norm." in key for key in shapes) else "eagle"


def detect_method(config: Mapping[str, Any], shapes: Shapes) -> str | None:
    """The head's method, or `None` if nothing marks the checkpoint as a head.

    Without tensors, `None` is not conclusive: some heads have a plain model's config.
    """
    fields = Fields(config)
    labels = _labels(fields)
    clues = [
        *labels,
        *config,
        *shapes,
        *fields.section("dflash_config"),
        str(fields.section("dflash_config").get("projector_type")),
    ]
    for kind, pattern in _UNSUPPORTED.items():
        if any(re.search(pattern, clue) for clue in (labels if kind == "MTP" else clues)):
            raise ValueError(f"it is a {kind} head. EAGLE-1, EAGLE-2, EAGLE-3 and DFlash heads are supported")
    if "dflash_config" in config or any("dflash" in label for label in labels):
        return "dflash"
    if method := _by_tensors(shapes):
        return method
    if any("eagle3" in label for label in labels) or fields.get("draft_vocab_size"):
        return "eagle3"
    return "eagle" if any("eagle" in label for label in labels) else None
