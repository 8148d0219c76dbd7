"""Tells the stored tensors that a model has no use for from those that show a config at odds with its weights."""

import re
from collections.abc import Collection
from typing import Any

_MTP_COUNTS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "mtp_num_layers"
# Modules that give no text logits: MTP heads, and the encoders of other modalities.
_SIDE_MODULE = re.compile(r"(^|\.)(mtp|nextn|visual|vision|audio|speech|multi_modal_projector|mm_projector)(_\w+)?\.")
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")


def harmless_extras(model: Any, unexpected: Collection[str], stored: Collection[str], *, is_cut: bool) -> list[str]:
    """The unexpected keys that belong to no part of the language model.

    Transformers drops all unexpected keys. But a bias, a norm or a layer inside the decoder was used in training, so
    the result would not be the checkpoint's. `is_cut` says that the user has asked for fewer layers.
    """
    config = model.config.get_text_config()
    num_layers = getattr(config, "num_hidden_layers", 0)
    num_mtp_layers = max(getattr(part, name, None) or 0 for part in (config, model.config) for name in _MTP_COUNTS)
    has_prefix = any(key.startswith(f"{model.base_model_prefix}.") for key in stored)

    def is_harmless(key: str) -> bool:
        first, _, rest = key.partition(".")
        if "lora_" in key:
            return False
        if has_prefix and rest and not hasattr(model, first):  # Another head, such as a value or a classifier head.
            return True
        if _SIDE_MODULE.search(key):
            return True
        layer = _LAYER.search(key)
        return (
            layer is not None
            and num_layers <= int(layer[1])
            and (is_cut or int(layer[1]) < num_layers + num_mtp_layers)
        )

    return [key for key in unexpected if is_harmless(key)]
