"""Builds an MTP head out of the target's own layer and norm classes, with transformers' `MtpModel`."""

from typing import Any

import torch
from torch import Tensor

from autodeploy.base import private_transformers
from autodeploy.factories.checkpoint.mtp import TEXT_MODEL_PREFIX
from autodeploy.factories.target.tracing import Wrapper

_STATEFUL_LAYERS = "linear_attention", "conv"


class _Blocks(torch.nn.ModuleList):
    """Stands for the one layer of a head, in a model each of whose layers is only attention or only an MLP."""

    def forward(self, hidden_states: Tensor, *, position_embeddings: Any, **options: Any) -> Tensor:
        for block in self:
            hidden_states = block(hidden_states, **options)
        return hidden_states


def _refuse_unsupported(target: Any, config: Any) -> None:
    if getattr(config, "mtp_use_dedicated_embeddings", False):
        raise ValueError("mtp_use_dedicated_embeddings is not supported")
    if hasattr(target.get_decoder(), "hyper_connection_mixer") or getattr(config, "hc_mult", 1) > 1:
        raise ValueError("its layers have several residual streams (hyper-connections), which is not supported")


def _describe_head(config: Any, block_types: list[str] | None) -> None:
    """Most configs leave unsaid that the head is one layer like the model's last attention layer."""
    defaults: dict[str, Any] = {"num_mtp_layers": 1}
    if kinds := getattr(config, "layer_types", None):
        defaults["mtp_layer_types"] = block_types or [kind for kind in kinds if kind not in _STATEFUL_LAYERS][-1:]
    if kinds := getattr(config, "mlp_layer_types", None):
        defaults["mtp_mlp_layer_types"] = kinds[-1:]
    defaults["rms_norm_eps"] = getattr(config, "layer_norm_epsilon", None)
    for name, default in defaults.items():
        if not getattr(config, name, None):
            setattr(config, name, default)


def build_head(target: Any) -> Any:
    """The first MTP module, on the meta device. It shares the target's embedding, output layer and RoPE.

    It drafts every level, even where a checkpoint stores further modules for later ones.
    """
    from transformers.modeling_layers import MtpModel

    config = target.config.get_text_config(decoder=True)
    _refuse_unsupported(target, config)
    block_types = getattr(config, "mtp_layers_block_type", None)
    _describe_head(config, block_types)
    with torch.device("meta"):
        head = MtpModel(target, 1)
        if block_types:
            layer = head.layers[0]
            layer.mtp_block = _Blocks(type(layer.mtp_block)(head.config, index) for index in range(len(block_types)))
    head.layers[0].mtp_block.register_forward_hook(_hidden_states_alone)
    head.conversion_rules = _conversion_rules(head, target, len(block_types or ()))
    return head.eval()


def _hidden_states_alone(block: torch.nn.Module, inputs: Any, outputs: Any) -> Tensor:
    """Some layers also return what later layers reuse, such as their indexer's choice. A head has no later layer."""
    return outputs[0] if isinstance(outputs, tuple) else outputs


def _conversion_rules(head: Any, target: Any, block_count: int) -> list[Any]:
    """The decoder's own rules apply, since a multimodal target confines them to the keys under its text model."""
    from transformers.core_model_loading import WeightRenaming

    without_wrapper = WeightRenaming(f"^{TEXT_MODEL_PREFIX}", "")
    return [without_wrapper, *_block_rules(block_count), *head.get_weight_conversions(target.get_decoder())]


def _block_rules(count: int) -> list[Any]:
    """Such a head is stored as several layers. The first also has its entry, and the last its final norm."""
    from transformers.core_model_loading import WeightRenaming

    renamings = {rf"^mtp\.layers\.{count - 1}\.final_layernorm\.": "mtp.layers.0.post_norm."}
    for block in range(count):
        renamings |= {
            rf"^mtp\.layers\.{block}\.{part}\.": f"mtp.layers.0.mtp_block.{block}.{part}." for part in ("norm", "mixer")
        }
    return [WeightRenaming(*pair) for pair in renamings.items()] if count else []


class MtpSlot(Wrapper):
    """The state that goes on to the next level is the one after the head's final norm."""

    def forward(self, tokens: Tensor, positions: Tensor, hidden: Tensor) -> dict[str, Tensor]:
        state = self.model.forward_layer(0, hidden[None], positions[None], None, input_ids=tokens[None])
        return {"logits": private_transformers.mtp_logits(self.model, state)[0], "hidden": state[0]}
