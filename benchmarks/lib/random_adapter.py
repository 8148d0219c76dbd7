"""LoRA adapters with random weights, saved as PEFT saves them. They need neither PEFT nor the base's weights."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from autodeploy import LoRARequest


def save_random_adapter(
    model: Path | str, folder: Path, *, rank: int = 16, seed: int = 0, everywhere: bool = False, dora: bool = False
) -> LoRARequest:
    """It adapts each linear layer but the output layer, or `everywhere` that and the embedding too."""
    with torch.device("meta"):
        base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model))
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, module in base.named_modules():
        is_lookup = module is base.get_input_embeddings()
        is_inner = isinstance(module, torch.nn.Linear) and module is not base.get_output_embeddings()
        if not (is_inner or (everywhere and (is_lookup or module is base.get_output_embeddings()))):
            continue
        outputs, inputs = (module.weight.T if is_lookup else module.weight).shape
        key = f"base_model.model.{name}.lora_" + ("embedding_{}" if is_lookup else "{}.weight")
        tensors[key.format("A")] = torch.randn(rank, inputs, generator=generator) * inputs**-0.5
        tensors[key.format("B")] = torch.randn(outputs, rank, generator=generator) * 0.2 * rank**-0.5
        if dora:
            tensors[f"base_model.model.{name}.lora_magnitude_vector"] = 0.5 + torch.rand(outputs, generator=generator)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank, "use_dora": dora}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest(folder.name, seed + 1, str(folder))
