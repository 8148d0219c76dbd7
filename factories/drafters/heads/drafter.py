"""What the drafters that read the target's hidden states share."""

import dataclasses
import functools

import torch

from autodeploy.base.errors import CheckpointError
from autodeploy.factories.drafters.base import TreeDrafter, Vocabulary
from autodeploy.factories.drafters.heads.factory import TOKEN_OFFSETS, HeadFactory, name_in_head, token_ids
from autodeploy.factories.drafters.loading import Setting
from autodeploy.factories.drafters.receivers import HeadReceiver
from autodeploy.factories.updates.configs import differences, refuse_differences
from autodeploy.factories.updates.language_model import ModelReceiver
from autodeploy.factories.updates.new_weights import NewWeights, Receiver
from autodeploy.factories.updates.offer import Offer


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

    def receiver(self, target: ModelReceiver) -> Receiver:
        head = self.head
        build = functools.partial(head.factory.build_model, "meta", head.config)
        return HeadReceiver(head.name, build, name_in_head, self._check_files, head.borrowed)

    def new_constants(self, weights: NewWeights) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """A head that was trained anew may have chosen other tokens to draft."""
        if TOKEN_OFFSETS not in weights.names:
            return []
        ids = token_ids(weights.read(TOKEN_OFFSETS), self.head.config, "the new head")
        return self._with_token_map(self.head.draftable(ids))

    def _check_files(self, offer: Offer) -> None:
        head, files = self.head, HeadFactory(offer.resolved)
        config = files.read_config(head.stored_config.method)
        new, own = (dataclasses.asdict(each) | {"speculative_tokens": None} for each in (config, head.stored_config))
        refuse_differences(offer.name, head.name, differences(new, [own]))
        if differing := {*files.borrowed(config)} ^ {*head.factory.borrowed(config)}:
            raise CheckpointError(f"Only one of {offer.name} and {head.name} has its own {' and '.join(differing)}")
