"""Tiny models with an MTP head in their publishers' layouts, and that head's forward pass, written out."""

import copy
import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.end_to_end.architectures.tiny import tiny_of
from tests.factories.drafters.heads.made import FAVOURED, favour
from tests.models import edit_config, save_tokenizer


class Layout(NamedTuple):
    """The stored names. L stands for the target's number of layers."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str | None  # ERNIE's is the target's.
    layer: str


DEEPSEEK = Layout(*(f"model.layers.L.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm", "")))
QWEN = Layout("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm", "mtp.layers.0.")
ERNIE = Layout("model.mtp_emb_norm.0", "model.mtp_hidden_norm.0", "model.mtp_linear_proj.0", None, "model.mtp_block.0.")
NEMOTRON = Layout(
    *(f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")), "mtp.layers.1.final_layernorm", "mtp.layers."
)
_ATTENTION = {"layer_types": ["full_attention"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_DENSE_THEN_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_SPARSE = {"first_k_dense_replace": 0}
# The layout, the fields of a target of two layers, and those of a model that is only the head's layer.
FAMILIES = {
    "deepseek_v3": (DEEPSEEK, {}, _SPARSE),
    "deepseek_v32": (
        DEEPSEEK,
        {"layer_types": None, **_DENSE_THEN_SPARSE},
        {"layer_types": None, "mlp_layer_types": ["sparse"]},
    ),
    "glm4_moe": (DEEPSEEK, {}, _SPARSE),
    "glm4_moe_lite": (DEEPSEEK, _DENSE_THEN_SPARSE, {"mlp_layer_types": ["sparse"]}),
    "qwen3_5_text": (QWEN, _HYBRID, _ATTENTION),
    "qwen3_5_moe_text": (QWEN, _HYBRID, _ATTENTION),
    "qwen3_next": (QWEN, _HYBRID, _ATTENTION),
    "ernie4_5_moe": (ERNIE, {"moe_layer_start_index": 1, "moe_layer_end_index": 1}, {"moe_layer_start_index": 1}),
    "nemotron_h": (
        NEMOTRON,
        {"layers_block_type": ["linear_attention", "full_attention"]},
        {"layers_block_type": ["full_attention", "moe"]},
    ),
}


def _final_norm(model):
    return model.model.norm_f if hasattr(model.model, "norm_f") else model.model.norm


class Head(nn.Module):
    """`body` is a model of the target's family with only the head's layer and final norm in use."""

    def __init__(self, target, body, layout):
        super().__init__()
        self.body = body
        self.layout = layout
        self._target = [target]
        self.embedding_norm, self.hidden_norm = (copy.deepcopy(_final_norm(body)) for _ in range(2))
        self.projection = nn.Linear(2 * body.config.hidden_size, body.config.hidden_size, bias=False)
        generator = torch.Generator().manual_seed(2)
        with torch.no_grad():
            self.projection.weight.normal_(0, 0.15, generator=generator)
            for parameter in (*body.parameters(), *self.embedding_norm.parameters(), *self.hidden_norm.parameters()):
                parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
        if layout.final_norm is None:
            body.model.norm = target.model.norm

    def forward(self, hidden_states, next_tokens):
        """Slot t has the target's state t, after its final norm, and token t + 1. Returns logits and its own states."""
        [target] = self._target
        embeddings = self.embedding_norm(target.get_input_embeddings()(next_tokens))
        joined = self.projection(torch.cat([embeddings, self.hidden_norm(hidden_states)], -1))
        states = self.body.model(inputs_embeds=joined, use_cache=False).last_hidden_state
        return target.lm_head(states), states

    @torch.no_grad()
    def logits_after(self, tokens, drafts):
        """`tokens` end in the root, which the target has not run."""
        [target] = self._target
        states = target.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for depth in range(len(drafts) + 1):
            logits, drafted = self(states, torch.tensor([tokens[1:] + drafts[:depth]]))
            states = torch.cat([states, drafted[:, -1:]], 1)
        return logits[0, -1]

    def named_tensors(self):
        """Its own tensors under the layout's names, with the experts stacked."""
        tensors = {}
        for name, tensor in self.body.state_dict().items():
            if within := name.partition(".layers.")[2]:
                tensors[self.layout.layer + (within if self.layout is NEMOTRON else within.removeprefix("0."))] = tensor
        modules = self.embedding_norm, self.hidden_norm, self.projection, _final_norm(self.body)
        tensors |= {
            f"{name}.weight": module.weight.data for name, module in zip(self.layout, modules, strict=False) if name
        }
        layers = self._target[0].config.get_text_config().num_hidden_layers
        return {key.replace(".L.", f".{layers}."): tensor for key, tensor in tensors.items()}


def experts_one_by_one(tensors):
    """With views of each expert's matrices, as linear layers hold them, in place of the stacks."""
    results = {}
    for key, tensor in tensors.items():
        owner, _, name = key.rpartition(".")
        if not owner.endswith(".experts"):
            results[key] = tensor
            continue
        is_llama4s = ".feed_forward." in key and key.startswith("language_model.")  # They have their inputs first.
        names = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
        for expert, matrix in enumerate(tensor.mT if is_llama4s else tensor):
            parts = zip(names, matrix.chunk(len(names)), strict=True)
            results |= {f"{owner}.{expert}.{part}.weight": rows for part, rows in parts}
    return results


def tiny_pair(model_type, **fields):
    layout, of_target, of_body = FAMILIES[model_type]
    fields |= {"tie_word_embeddings": False, "eos_token_id": None}
    shared = {name: value for name, value in fields.items() if name not in of_body}
    counts = [{}, {}] if model_type == "nemotron_h" else [{"num_hidden_layers": count} for count in (2, 1)]
    target = tiny_of(model_type, **counts[0] | of_target | fields)
    return target, Head(target, tiny_of(model_type, **counts[1] | of_body | shared), layout)


def save_pair(folder, target, head, *, fuses_experts=False):
    target.save_pretrained(folder)
    save_tokenizer(folder)
    stored = head.named_tensors() if fuses_experts else experts_one_by_one(head.named_tensors())
    tensors = load_file(folder / "model.safetensors") | {key: tensor.clone() for key, tensor in stored.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    if head.layout is not QWEN:
        fields = json.loads((folder / "config.json").read_text())
        edit_config(folder, **{"num_mtp_layers" if "num_mtp_layers" in fields else "num_nextn_predict_layers": 1})
    return folder


def save_with_head(folder, model_type="qwen3_5_text", **options):
    """The target favours a few tokens, so that a random head is often right. Returns the head."""
    target, head = tiny_pair(model_type)
    target.lm_head.weight.data = favour(target.lm_head.weight.data, FAVOURED)
    save_pair(folder, target, head, **options)
    return head
