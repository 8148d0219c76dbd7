"""Reads the adapters that requests bring. They share one base, so each may only add to its layers."""

import hashlib
import os
from collections.abc import Container, Iterable
from typing import Any

import torch

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.core.interfaces import WeightSource
from autodeploy.factories.checkpoint import hub
from autodeploy.factories.checkpoint.keymap import listed, names_of
from autodeploy.factories.checkpoint.lora.adapter import Adapter, AdapterMap
from autodeploy.kernels.adapter_weights import AdapterWeights

_ADVICE = "Run it in an engine of its own, with adapter="


def _digest(tensor: torch.Tensor) -> bytes:
    return hashlib.sha256(tensor.detach().contiguous().view(torch.uint8).numpy().data).digest()


def _vocabulary_weights(model: Any) -> Iterable[str]:
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    paths = [path for path, module in model.named_modules() if module in layers]
    return (f"{path}.{name}" for path in paths for name in ("weight", "bias"))


class AdapterReader:
    """`model` is the base on the meta device, and `groups` are its tied tensors. It keeps nothing of `weights`.

    Beside a branch on the embedding or the LM head, PEFT saves a copy of that layer. Such a copy is not used, so
    it must be one that the base has had.
    """

    def __init__(self, model: Any, groups: list[list[str]], weights: WeightSource, max_rank: int) -> None:
        self._model = model
        self._groups = groups
        self._max_rank = max_rank
        self._names = names_of(model, model.state_dict())
        wanted = set(_vocabulary_weights(model))
        self._copied_groups = [group for group in groups if not wanted.isdisjoint(group)]
        self._versions: dict[str, frozenset[tuple[torch.dtype, bytes]]] = {}  # Replaced whole, as other threads read.
        self.note_weights(weights, [group[0] for group in groups])

    def note_weights(self, weights: WeightSource, names: Container[str]) -> None:
        """The base has taken these `names` from `weights`, so adapters may now bring copies of them."""
        for group in self._copied_groups:
            if group[0] in names and not weights.format(group[0]).is_quantized:
                stored = weights.read(group[0])
                versions = self._versions.get(group[0], frozenset()) | {(stored.dtype, _digest(stored))}
                self._versions |= dict.fromkeys(group, versions)

    def read(self, path: str | os.PathLike[str], name: str) -> AdapterWeights:
        adapter = Adapter(hub.resolve(path, revision=None, weights=False, code=False), name)
        with adapter.opened.reading():
            if saved := adapter.config.modules_to_save:
                raise UnsupportedModelError(
                    f"The adapter {name} has modules_to_save={saved!r:.80}, and the adapters of one engine share "
                    f"their base's weights. {_ADVICE}"
                )
            fitted = adapter.fit(self._model, self._groups, self._names)
            self._check_ranks(adapter, fitted)
            self._check_replaced(adapter, fitted)
            return adapter.in_memory(fitted.branches)

    def _check_ranks(self, adapter: Adapter, fitted: AdapterMap) -> None:
        for layer, branch in fitted.branches.items():
            if (rank := adapter.rank_of(branch)) > self._max_rank:
                raise ValueError(
                    f"The adapter {adapter.name} has the rank {rank} for {layer}, and max_lora_rank is "
                    f"{self._max_rank}. Start the engine with a larger one"
                )

    def _check_replaced(self, adapter: Adapter, fitted: AdapterMap) -> None:
        if fitted.vocab_size:
            raise UnsupportedModelError(
                f"The adapter {adapter.name} resizes the embeddings to {fitted.vocab_size} tokens, and the adapters of "
                f"one engine share their base's vocabulary. {_ADVICE}"
            )
        names = {key: name for name, key in fitted.replaced.items()}
        if changed := [key for key, name in names.items() if not self._is_original(name, adapter, key)]:
            advice = _ADVICE
            if any(".base_layer.weight" in key for key in changed):
                advice += ", or if those were never changed, save it with save_embedding_layers=False"
            raise UnsupportedModelError(
                f"The adapter {adapter.name} replaces tensors of its base, which the adapters of one engine share: "
                f"{listed(changed)}. {advice}"
            )

    def _is_original(self, name: str, adapter: Adapter, key: str) -> bool:
        versions = self._versions.get(name, frozenset())
        for dtype in {dtype for dtype, _ in versions}:
            as_stored = (saved := adapter.checkpoint.read(key)).to(dtype)
            if (dtype, _digest(as_stored)) in versions and torch.equal(as_stored.to(saved.dtype), saved):
                return True
        return False
