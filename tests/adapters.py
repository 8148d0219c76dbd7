"""LoRA adapters with random weights, made and run by PEFT."""

import copy
import warnings

import peft
import torch
import transformers

from autodeploy.factories.checkpoint.lora.branch import kind_of


def adapted(base, folder, seed=1, **options):
    """PEFT's model, with every trained weight moved from its start. It is saved in `folder`, and takes `base` over."""
    torch.manual_seed(seed)  # PEFT draws the start from this.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "task_type": "CAUSAL_LM", **options})
        model = peft.get_peft_model(base, config)
        generator = torch.Generator().manual_seed(seed)
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
        model.save_pretrained(folder)
    return model.eval()


def inner_layers(model):
    """The paths of its linear layers, but for the LM head and those that PEFT refuses in a Mamba layer."""
    head = model.get_output_embeddings()
    paths = [path for path, layer in model.named_modules() if kind_of(layer) in ("linear", "transposed")]
    refused = ("out_proj",) if "mamba" in repr(model).lower() else ()
    return [path for path in paths if model.get_submodule(path) is not head and not path.endswith(refused)]


def save_adapter(base, folder, rank=4, seed=1, **options):
    """Saves one for every linear layer of a model or of a model's folder, and returns PEFT's model."""
    is_loaded = isinstance(base, torch.nn.Module)
    model = copy.deepcopy(base) if is_loaded else transformers.AutoModelForCausalLM.from_pretrained(base)
    return adapted(model, folder, seed, **{"r": rank, "target_modules": inner_layers(model), **options})
