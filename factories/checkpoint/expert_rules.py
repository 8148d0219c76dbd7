"""Conversion rules for experts that are stored one by one, where the model holds them stacked.

Quantisers work on linear layers, so they take stacked experts apart. Transformers has rules only for the families
whose original weights are stored that way.
"""

from typing import Any

import torch


def _are_stacked_experts(module: torch.nn.Module) -> bool:
    """Those with all gate rows before all up rows, and not interleaved with them."""
    stacks = [getattr(module, name, None) for name in ("gate_up_proj", "down_proj")]
    is_stacked = all(isinstance(stack, torch.Tensor) and stack.ndim == 3 for stack in stacks)
    return is_stacked and getattr(module, "is_concatenated", True)


def expert_rules(model: torch.nn.Module) -> list[Any]:
    from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter

    experts: Any = next(filter(_are_stacked_experts, model.modules()), None)
    if experts is None:
        return []
    has_inputs_first = experts.gate_up_proj.shape[2] == 2 * experts.down_proj.shape[1]
    orientation = [Transpose(1, 2)] if has_inputs_first else []
    return [
        WeightConverter(
            [".experts.*.gate_proj.weight", ".experts.*.up_proj.weight"],
            ".experts.gate_up_proj",
            [MergeModulelist(dim=0), Concatenate(dim=1), *orientation],
        ),
        WeightConverter(".experts.*.down_proj.weight", ".experts.down_proj", [MergeModulelist(dim=0), *orientation]),
    ]
