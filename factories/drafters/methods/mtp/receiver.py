"""Receives new weights for an MTP head, which lie among those of a whole language model."""

import functools
import re
from collections.abc import Collection
from typing import Any

from autodeploy.base import private_transformers
from autodeploy.factories.checkpoint.mtp import head_keys, is_of_a_later_module
from autodeploy.factories.drafters.methods.mtp.module import build_head
from autodeploy.factories.updates.language_model import Blueprint, ModelReceiver, ModelWeights
from autodeploy.factories.updates.new_weights import FittedWeights, NewWeights, require_fit
from autodeploy.factories.updates.offer import Offer


class MtpReceiver:
    """`source` receives the model whose checkpoint held the head. If that is the target, the head `follows_target`."""

    def __init__(
        self, name: str, target: Blueprint, source: ModelReceiver, names: Collection[str], *, follows_target: bool
    ) -> None:
        self.follows_target = follows_target
        self._name = name
        self._target = target
        self._source = source
        self._names = names

    def receive(self, offer: Offer) -> NewWeights:
        """The rest of a whole model is passed over, and any other tensor that is not the head's is refused."""
        whole = ModelWeights()
        if offer.is_gguf:
            whole.gguf = self._source.open_gguf(offer)
        else:
            whole.checkpoint = self._source.checkpoint_of(offer, whole)
            if not offer.is_model:
                require_fit(offer, self._name, whole.checkpoint.entries.keys() - {*self._keys(whole)}, [])
        return self.within(whole, offer)

    def within(self, whole: ModelWeights, offer: Offer) -> NewWeights:
        """What a language model's weights include of the head."""
        new = NewWeights()
        if whole.gguf and (stored := whole.gguf.stored_mtp_head()).keys:
            sources = stored.fit(self._head, self._target.model, self._names)
            new.add(stored.weights(sources, lambda: self._head), {name: name for name in sources})
        elif whole.checkpoint and (keys := self._keys(whole)):
            patterns = private_transformers.keys_shared_with_mtp(self._target.model)
            shared = [key for key in whole.checkpoint.entries if any(re.search(rule, key) for rule in patterns)]
            fitted = FittedWeights(self._head, whole.checkpoint, {*keys, *shared})
            first_layer = self._target.model.config.get_text_config().num_hidden_layers
            unexpected = [key for key in fitted.unexpected if not is_of_a_later_module(key, first_layer)]
            require_fit(offer, self._name, unexpected, fitted.misfits)
            new.add(fitted, {name: name for name in self._names if name in fitted.names})
        return new

    @functools.cached_property
    def _head(self) -> Any:
        return build_head(self._target.build())

    def _keys(self, whole: ModelWeights) -> list[str]:
        """A part of a head may not show that it is one, so the keys of the first checkpoint help."""
        offered = whole.checkpoint.entries if whole.checkpoint else {}
        return [key for key in head_keys({*offered, *self._source.blueprint.unused_keys}) if key in offered]
