"""What the drafters that read the target's hidden states share."""

import torch

from autodeploy.factories.drafters.base import TreeDrafter, Vocabulary
from autodeploy.factories.drafters.loading import Setting


class HeadDrafter(TreeDrafter):
    def __init__(self, setting: Setting, *, deepest: int | None = None) -> None:
        self.head = head = setting.head
        config = head.config
        drafted = config.draft_vocab_size if config.has_d2t else min(config.draft_vocab_size, head.shared_vocab_size)
        vocabulary = Vocabulary(config.vocab_size, drafted, head.token_map)
        positions = config.max_position_embeddings
        super().__init__(setting, vocabulary, positions, deepest=deepest, advised=config.speculative_tokens)
        self.aux_hidden_layers, self.borrowed = head.aux_hidden_layers, head.borrowed
        self.weight_bytes = self._bytes_of(head.weights, head.sizes)
        self._one_feature_row = torch.zeros(1, config.num_features * config.target_hidden_size)
