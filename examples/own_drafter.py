"""A drafter of one's own: Medusa's heads, each of which guesses one later token from the target's final state."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from autodeploy import DraftHead, register_drafter


class Medusa(DraftHead):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.depth, width = config["medusa_num_heads"], config["hidden_size"]
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(self.depth))
        self.outputs = nn.ModuleList(nn.Linear(width, config["vocab_size"], bias=False) for _ in range(self.depth))

    def forward(self, state: Tensor, token: Tensor, level: int) -> tuple[Tensor, Tensor]:
        return self.outputs[level](state + nn.functional.silu(self.blocks[level](state))), state

    def rename(self, key: str) -> str:
        level, *_, kind = key.split(".")  # The keys are "0.0.linear.weight", "0.0.linear.bias", "0.1.weight" and so on.
        return f"{'blocks' if '.linear.' in key else 'outputs'}.{level}.{kind}"


MedusaDecodingConfig = register_drafter("medusa", Medusa)
