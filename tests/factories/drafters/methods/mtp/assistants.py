"""A tiny Gemma 4 with an assistant, and that assistant's drafts by transformers' module and by hand."""

import torch
import transformers
from torch.nn import functional

from tests.end_to_end.architectures.tiny import tiny_of
from tests.factories.drafters.heads.made import FAVOURED, favour
from tests.models import randomised, save_tokenizer

WINDOW = 6
_KINDS = ["sliding_attention", "full_attention"]
_TEXT = {
    "sliding_window": WINDOW,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "eos_token_id": None,
}


def save_gemma(folder, *, has_clusters=False, shared_layers=0):
    """The target is in `folder`, and the assistant in its subfolder."""
    fields = _TEXT | {"layer_types": _KINDS * 2, "num_kv_shared_layers": shared_layers, "tie_word_embeddings": False}
    target = tiny_of("gemma4_text", **fields)
    target.lm_head.weight.data = favour(target.lm_head.weight.data, FAVOURED)
    text = tiny_of("gemma4_text", **_TEXT, layer_types=_KINDS, num_hidden_layers=2, hidden_size=48).config.to_dict()
    clusters = {"use_ordered_embeddings": has_clusters, "num_centroids": 8, "centroid_intermediate_top_k": 5}
    config = transformers.AutoConfig.for_model(
        "gemma4_assistant", text_config=text | {"num_kv_shared_layers": 2}, backbone_hidden_size=64, **clusters
    )
    assistant = randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    assistant.lm_head.weight.data.copy_(favour(assistant.lm_head.weight.data, FAVOURED))
    for number, layer in enumerate(assistant.model.layers):
        layer.layer_scalar.fill_(0.7 + number / 10)
    if has_clusters:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(256, generator=torch.Generator().manual_seed(0)))
    target.save_pretrained(folder)
    save_tokenizer(folder)
    assistant.save_pretrained(folder / "assistant")
    return target, assistant


def by_transformers(assistant, inputs, position, caches):
    outputs = assistant(
        inputs_embeds=inputs[None, None], position_ids=torch.tensor([[position]]), shared_kv_states=caches
    )
    return outputs.logits[0, 0], outputs.last_hidden_state[0, 0]


def by_hand(assistant, inputs, position, caches):
    """Without clusters. Only the RoPE angles and the MLP are transformers'."""

    def norm(module, x):
        return functional.rms_norm(x, x.shape[-1:], module.weight, assistant.config.text_config.rms_norm_eps)

    state = assistant.pre_projection.weight @ inputs
    for layer, kind in zip(assistant.model.layers, _KINDS, strict=True):
        attention = layer.self_attn
        keys, values = (side[0] for side in caches[kind])
        q = (attention.q_proj.weight @ norm(layer.input_layernorm, state)).view(len(keys), -1, keys.shape[-1])
        q = norm(attention.q_norm, q)
        cos, sin = (x[0] for x in assistant.model.rotary_emb(q, torch.tensor([[position]]), kind))
        first, second = q.chunk(2, -1)
        q = q * cos + torch.cat([-second, first], -1) * sin
        attended = attention.o_proj.weight @ ((q @ keys.mT).softmax(-1) @ values).flatten()
        state = state + norm(layer.post_attention_layernorm, attended)
        state = state + norm(layer.post_feedforward_layernorm, layer.mlp(norm(layer.pre_feedforward_layernorm, state)))
        state = state * layer.layer_scalar
    state = norm(assistant.model.norm, state)
    return assistant.lm_head.weight @ state, assistant.post_projection.weight @ state


@torch.no_grad()
def logits_after(step, target, assistant, tokens, drafts):
    outputs = target.model(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
    caches = dict(outputs.shared_kv_states)
    caches["sliding_attention"] = tuple(side[:, :, -WINDOW:] for side in caches["sliding_attention"])
    state = outputs.last_hidden_state[0, -1]
    for token in [tokens[-1], *drafts]:
        inputs = torch.cat([target.get_input_embeddings()(torch.tensor(token)), state])
        logits, state = step(assistant, inputs, len(tokens) - 1, caches)
    return logits
