"""The P-EAGLE head: EAGLE-3's layers, trained to draft from mask slots that follow the last real one."""

import torch
from torch import Tensor, nn

from autodeploy.factories.drafters.heads.config import HeadConfig
from autodeploy.factories.drafters.heads.eagle import Eagle3DrafterForCausalLM


class PEagleDrafterForCausalLM(Eagle3DrafterForCausalLM):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        width = config.num_features * config.target_hidden_size
        self.model.mask_hidden = nn.Parameter(torch.zeros(*[1] * (config.mask_hidden_ndim - 1), width))

    def fill_masks(self, input_ids: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Gives each slot whose id is -1 the mask token, and `mask_hidden` in place of the target's features."""
        is_mask = input_ids < 0
        features = torch.where(is_mask[..., None], self.model.mask_hidden.flatten(), features)
        return input_ids.masked_fill(is_mask, self.config.mask_token_id), features
