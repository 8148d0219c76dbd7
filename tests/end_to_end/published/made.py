"""Writes a shrunk checkpoint with random weights, and keeps transformers' model of the values that it stands for."""

import copy
import json
import re

import torch
import transformers
from safetensors.torch import save_file

from tests.factories.drafters.heads.made import FAVOURED, favour
from tests.factories.drafters.methods.mtp.made import Head, experts_one_by_one

_SHARDS = 3


def _model_of(fields):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(fields))
    auto = transformers.AutoModelForImageTextToText if "text_config" in fields else transformers.AutoModelForCausalLM
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return auto.from_config(config, **options).eval().requires_grad_(False)


def _randomise(module):
    """Matrices keep their inputs' size. Scales, biases and decays move away from where transformers starts them."""
    for tensor in module.state_dict().values():
        if tensor.ndim > 1:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        elif tensor.is_floating_point():
            tensor += 0.1 * torch.randn(tensor.shape)


def _under_published_names(published, model, head):
    """Views of the modules' own tensors. Of those that are tied, only the embedding is stored."""
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    tensors |= head.named_tensors() if head else {}
    stacked = {
        name: tensor for name, tensor in tensors.items() if published.stacked and re.search(published.stacked, name)
    }
    others = {name: tensor for name, tensor in tensors.items() if name not in stacked}
    tensors = stacked | experts_one_by_one(others)
    for pattern, replacement in published.renamed.items():
        tensors = {re.sub(pattern, replacement, key): tensor for key, tensor in tensors.items()}
    return tensors


def _stored(published, tensors):
    """Also rounds `tensors`, to the values that are stored."""
    stored = {}
    dtype = torch.float16 if published.config.get("torch_dtype") == "float16" else torch.bfloat16
    unmatched = set(published.quantised)
    for key, tensor in tensors.items():
        pattern = next(
            (pattern for pattern in published.quantised if tensor.ndim > 1 and re.search(pattern, key)), None
        )
        if pattern:
            parts, values = published.quantised[pattern](tensor)
            stored |= {key.removesuffix("weight") + end: part for end, part in parts.items()}
            unmatched.discard(pattern)
        else:
            values = stored[key] = tensor.to(dtype) if tensor.is_floating_point() else tensor
        tensor.copy_(values)
    assert not unmatched
    for pattern, replacement in published.extras.items():
        extras = {re.sub(pattern, replacement, key): torch.tensor(0.7) for key in tensors if re.search(pattern, key)}
        assert extras and not extras.keys() & stored.keys()
        stored |= extras
    return stored


def _write_shards(folder, stored):
    """Neighbours go to different shards, so that no layer's codes and scales are in one."""
    names = [f"model-{number + 1:05}-of-{_SHARDS:05}.safetensors" for number in range(_SHARDS)]
    places = {key: names[number % _SHARDS] for number, key in enumerate(stored)}
    for name in names:
        shard = {key: tensor.contiguous().clone() for key, tensor in stored.items() if places[key] == name}
        save_file(shard, folder / name, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def write_config(folder, published):
    config = copy.deepcopy(published.config)
    if published.stated_in == "hf_quant_config.json":
        (folder / published.stated_in).write_text(json.dumps(published.quantization))
    elif published.quantization:
        config.get(published.stated_in, config)["quantization_config"] = published.quantization
    (folder / "config.json").write_text(json.dumps(config))


def save_published(folder, published):
    """Returns the model and its MTP head, if it has one. With a head it favours a few tokens, so that drafts hit."""
    torch.manual_seed(0)
    model, head = _model_of(published.config), None
    if published.head:
        text = published.config.get("text_config", published.config)
        head = Head(model, _model_of(text | {"num_hidden_layers": 1} | published.head_layer), published.head)
        _randomise(head)
    _randomise(model)
    if head:
        model.lm_head.weight.copy_(favour(model.lm_head.weight, FAVOURED))
    _write_shards(folder, _stored(published, _under_published_names(published, model, head)))
    write_config(folder, published)
    return model, head
