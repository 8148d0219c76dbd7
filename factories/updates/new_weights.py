"""New values for some or all of a model's tensors, under the names that its graph has for them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from autodeploy.base.errors import CheckpointError
from autodeploy.core.interfaces import WeightSource
from autodeploy.factories.checkpoint.keymap import Source, convert, fitted_sources, listed, match_keys, rule_of
from autodeploy.factories.checkpoint.reader import Checkpoint
from autodeploy.factories.checkpoint.weights import MappedWeights
from autodeploy.factories.updates.offer import Offer
from autodeploy.kernels.quantized_tensor import as_plain
from autodeploy.kernels.weight_format import WeightFormat

_LAST_NUMBER = re.compile(r"^.*\.(\d+)\.")


class NewWeights:
    """A `WeightSource` for its `names`. Where a tensor is given only in part, the rest is read as zeros."""

    def __init__(self) -> None:
        self.has_cache_scales = False
        self.is_checkpoint = False  # Then an attention that comes without scales for an FP8 cache has none.
        self._given: dict[str, tuple[Any, str]] = {}  # Where each is, and its name there.
        self._scales: Checkpoint | None = None

    @property
    def names(self) -> Any:
        return self._given.keys()

    def add(self, weights: WeightSource, names: Mapping[str, str]) -> None:
        """`names` has the name in `weights` of each of the graph's tensors that those give."""
        self._given |= {name: (weights, there) for name, there in names.items()}

    def take_cache_scales(self, checkpoint: Checkpoint) -> None:
        """They may come without the weights that they lie beside."""
        self._scales, self.has_cache_scales = checkpoint, True

    def format(self, name: str) -> WeightFormat:
        weights, there = self._given[name]
        return weights.format(there)

    def read(self, name: str, *, anywhere: bool = False) -> Tensor:
        """On the host, or with `anywhere` on the device where it is."""
        weights, there = self._given[name]
        tensor = weights.read(there)
        return tensor if anywhere else tensor.cpu()

    def gaps(self, name: str) -> Tensor | None:
        """Which elements are left out of a tensor that is given in part."""
        weights, there = self._given[name]
        return weights.gaps(there) if hasattr(weights, "gaps") else None

    def cache_scales(self, name: str, heads: int) -> Tensor | None:
        weights, there = self._given.get(name, (None, ""))
        if weights:
            return weights.cache_scales(there, heads)
        return self._scales.cache_scales(name, heads) if self._scales else None


class Receiver(Protocol):
    """Knows what weights one model takes."""

    def receive(self, offer: Offer) -> NewWeights:
        """Raises a `ValueError` unless all that is offered fits."""


def require_fit(offer: Offer, model_name: str, unexpected: Collection[str], misfits: Collection[str]) -> None:
    kinds = {"unexpected tensors": unexpected, "misshapen tensors": misfits}
    if problems := [f"{kind}: {listed(names)}" for kind, names in kinds.items() if names]:
        raise CheckpointError(f"{model_name} cannot take the weights of {offer.name}; {'; '.join(problems)}")


def _are_equal(first: Tensor, second: Tensor) -> bool:
    first, second = as_plain(first), as_plain(second).to(first.device)
    return first.is_set_to(second) or torch.equal(first, second)


def tied_names(weights: WeightSource, given: Collection[str], groups: Iterable[list[str]]) -> dict[str, str]:
    """For the first name of each group of tied tensors, which is the graph's, the one under which it is given."""
    names = {}
    for group in groups:
        if not (offered := [name for name in group if name in given]):
            continue
        for other in offered[1:]:
            if not _are_equal(weights.read(offered[0]), weights.read(other)):
                raise CheckpointError(f"{offered[0]} and {other} differ, and the engine holds them as one tied tensor")
        names[group[0]] = offered[0]
    return names


class _WithGaps(Checkpoint):
    """A checkpoint with zeros for the experts, or other parts of a joined tensor, that it leaves out."""

    def __init__(self, given: Checkpoint) -> None:
        self.entries = dict(given.entries)
        self.given = given

    def add_gap(self, like: str) -> str:
        key = f"({len(self.entries) - len(self.given.entries)} parts left out, like {like})"
        self.entries[key] = self.given.entries[like]
        return key

    def read(self, key: str) -> Tensor:
        if key in self.given.entries:
            has_gaps = len(self.entries) > len(self.given.entries)
            return self.given.read(key).cpu() if has_gaps else self.given.read(key)
        return torch.zeros((), dtype=self.entries[key].dtype).expand(self.entries[key].shape)

    def cache_scales(self, key: str, heads: int) -> Tensor | None:
        return self.given.cache_scales(key, heads)


class FittedWeights(MappedWeights):
    """Those of a checkpoint's `keys` that transformers' model takes, through its key map."""

    def __init__(self, model: Any, checkpoint: Checkpoint, keys: Iterable[str]) -> None:
        self._filled = _WithGaps(checkpoint)
        placed, self.unexpected = match_keys(model, keys)
        self.unexpected = [key for key in self.unexpected if not checkpoint.is_filler(key)]
        expected = model.state_dict()
        completed = {name: self._completed(model, source, expected[name].shape) for name, source in placed.items()}
        self.names, self.misfits = fitted_sources(model, self._filled, completed)
        super().__init__(self._filled, self.names, lambda: model)

    def gaps(self, name: str) -> Tensor | None:
        source, given = self.names[name], self._filled.given.entries
        if all(key in given for key in source.keys):
            return None

        def is_gap(key: str) -> Tensor:
            return torch.tensor(key not in given).expand(self._filled.entries[key].shape)

        return convert(self._model(), source, is_gap)[name]

    def _completed(self, model: Any, source: Source, shape: tuple[int, ...]) -> Source:
        """A pattern with a star takes one key for each expert, and any other a single key."""
        if source.patterns is None:
            return source
        numbered: dict[str, dict[int, str]] = defaultdict(dict)
        for key, pattern in zip(source.keys, source.patterns, strict=True):
            number = _LAST_NUMBER.match(key) if "*" in pattern else None
            if numbered[pattern].setdefault(int(number[1]) if number else 0, key) != key:
                self.unexpected.append(key)
        rule = rule_of(model, source)
        # A rule with several results may deal the experts out among them.
        num_experts = shape[0] * len(rule.target_patterns)
        keys, patterns = [], []
        for pattern in rule.source_patterns:
            count = num_experts if "*" in pattern else 1
            given = numbered[pattern]
            self.unexpected += [key for number, key in given.items() if number >= count]
            like = next(iter(given.values()), source.keys[0])
            keys += [given.get(number) or self._filled.add_gap(like) for number in range(count)]
            patterns += [pattern] * count
        return Source(keys, patterns, source.applied_as)
