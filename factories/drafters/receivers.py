"""Receives new weights for a draft head whose module is ours, or a user's."""

import functools
from collections.abc import Callable, Collection

import torch

from autodeploy.base.log import logger
from autodeploy.factories.checkpoint.keymap import listed, renamed_sources, tied_groups
from autodeploy.factories.checkpoint.weights import MappedWeights
from autodeploy.factories.updates.new_weights import NewWeights, require_fit, tied_names
from autodeploy.factories.updates.offer import Offer


class HeadReceiver:
    """`rename` gives the module's name for a key, or `None` to pass over it. `check_files` refuses another config."""

    def __init__(
        self,
        name: str,
        build: Callable[[], torch.nn.Module],
        rename: Callable[..., str | None],
        check_files: Callable[[Offer], None],
        borrowed: Collection[str] = (),
    ) -> None:
        self._name = name
        self._build = functools.cache(build)
        self._rename = rename
        self._check_files = check_files
        self._borrowed = borrowed

    def receive(self, offer: Offer) -> NewWeights:
        if offer.has_config:
            self._check_files(offer)
        module, checkpoint = self._build(), offer.checkpoint()
        expected = module.state_dict()

        def rename(key: str) -> str | None:
            return key if offer.model is not None and key in expected else self._rename(module, key)

        sources, unexpected, misfits = renamed_sources(expected, checkpoint, rename)
        require_fit(offer, self._name, unexpected, misfits)
        if (lent := sources.keys() & self._borrowed) and offer.model is None:
            logger.warning("%s goes on sharing the target's %s.", self._name, listed(lent))
        weights = MappedWeights(checkpoint, sources, self._build)
        new = NewWeights()
        new.add(weights, tied_names(weights, sources.keys() - lent, tied_groups(module)))
        return new
