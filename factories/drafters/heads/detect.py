"""Detects which kind of drafter a checkpoint holds."""

import re
from collections.abc import Mapping
from typing import Any

from autodeploy.factories.drafters.heads.fields import Fields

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
    "DFlash 2": r"dflash2|^selector_(rank|top_k)$",
    "built-in DSpark": r"^dspark_block_size$",
    "Medusa": r"medusa",
    "MLP speculator": r"mlp_?speculator",
    "stand-alone MTP": r"^mtp$|_mtp$|mtpmodel|^mtpdraft",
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


def _is_dspark(config: Mapping[str, Any], labels: list[str], shapes: Shapes) -> bool:
    fields = Fields(Fields(config).section("dflash_config"), config)
    is_named = fields.get("projector_type") == "dspark" or any("dspark" in label for label in labels)
    return is_named or bool(fields.get("markov_rank")) or any(key.startswith("markov_head.") for key in shapes)


def is_assistant(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")


def detect_method(config: Mapping[str, Any], shapes: Shapes) -> str | None:
    """The head's method, or `None` if nothing marks the checkpoint as a head.

    Without tensors, `None` is not conclusive: some heads have a plain model's config.
    """
    fields = Fields(config)
    if is_assistant(config):
        return "mtp"
    labels = _labels(fields)
    clues = [*labels, *config, *shapes, *fields.section("dflash_config")]
    for kind, pattern in _UNSUPPORTED.items():
        if any(re.search(pattern, clue) for clue in (labels if kind == "stand-alone MTP" else clues)):
            supported = "EAGLE-1, EAGLE-2, EAGLE-3, P-EAGLE, DFlash and DSpark"
            raise ValueError(f"it is a {kind} head. {supported} heads are supported")
    if _is_dspark(config, labels, shapes):
        return "dspark"
    if "dflash_config" in config or any("dflash" in label for label in labels):
        return "dflash"
    method = _by_tensors(shapes)
    if method is None and (any("eagle3" in label for label in labels) or fields.get("draft_vocab_size")):
        method = "eagle3"
    is_parallel = method == "eagle3" and (fields.flag("parallel_drafting") or "mask_hidden" in shapes)
    if is_parallel or any("peagle" in label for label in labels):
        return "peagle"
    if method:
        return method
    return "eagle" if any("eagle" in label for label in labels) else None
