"""An MTP head bound to its target, as one graph to compile."""

import functools
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from autodeploy.base.disk_cache import remembered
from autodeploy.base.errors import CheckpointError
from autodeploy.factories.checkpoint.keymap import Remapping, Source
from autodeploy.factories.checkpoint.load_report import ReportingWeights
from autodeploy.factories.checkpoint.weights import BorrowingWeights, RandomWeights
from autodeploy.factories.drafters.methods.mtp.module import MtpSlot, build_head
from autodeploy.factories.drafters.methods.mtp.receiver import MtpReceiver
from autodeploy.factories.target import implementations, tracing
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.factories.target.hollow import hollow_out
from autodeploy.factories.updates.language_model import ModelReceiver


class _Built(NamedTuple):
    head: Any
    target: Any
    target_names: dict[torch.Tensor, str]  # The name of each of the hollow target's placeholders.

    @property
    def head_tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in self.head.state_dict().items() if tensor.is_meta}


class MtpHead:
    """Implements `Exportable`. `source` is the model whose checkpoint holds the head, usually the target itself."""

    def __init__(self, target: CausalLMFactory, source: CausalLMFactory) -> None:
        self.name = f"the MTP head of {source.name}"
        self._target = target
        self._source = source
        self._stored = source.stored_mtp_head()
        if not self._stored.keys and not source.skip_loading_weights:
            raise CheckpointError(
                f"{source.name} has no MTP head: none of its tensors is under mtp. or has an eh_proj. Fine-tunes, "
                "quantised copies and models in memory often lack it. Give a checkpoint with one as speculative_model"
            )
        key = self.structure_key()
        facts = remembered(["mtp", key, source.weights_key()], self._find_tensors) if key else self._find_tensors()
        self._sources = {name: Source(*found) for name, found in facts["sources"].items()}
        self.sizes: dict[str, int] = facts["sizes"]
        self.borrowed = {name: name for name in facts["borrowed"]}

    @functools.cached_property
    def weights(self) -> ReportingWeights:
        if self._source.checkpoint is None:
            head_weights: ReportingWeights = RandomWeights(self._on_meta.head, self._source.stored_dtype)
        else:
            head_weights = self._stored.weights(self._sources, lambda: self._on_meta.head)
        return BorrowingWeights(head_weights, self._target.weights, self.borrowed)

    def receiver(self, target: ModelReceiver) -> MtpReceiver:
        follows_target = self._source is self._target
        source = target if follows_target else ModelReceiver.of(self._source)
        return MtpReceiver(self.name, target.blueprint, source, self.sizes.keys(), follows_target=follows_target)

    def structure_key(self) -> list[Any] | None:
        key = self._target.structure_key()
        return key and ["mtp", key]

    def remapping(self) -> Remapping:
        names = {key: name for name, source in self._sources.items() for key in source.keys}
        return Remapping([], {key: names.get(key) for key in self._stored.keys}, [])

    def export(self) -> GraphModule:
        built = self._build()
        example = tracing.one_index(), tracing.one_index(), torch.zeros(1, self._target.layout.hidden_size)
        with self._source._refusing("have its MTP head exported"), implementations.explain_errors():
            names = hollow_out(built.head, [[name] for name in built.head_tensors])
            return tracing.export_module(MtpSlot(built.head), built.target_names | names, *example)

    @functools.cached_property
    def _on_meta(self) -> _Built:
        return self._build()

    def _build(self) -> _Built:
        target, names = self._target.hollow_model(implementations.register())
        with self._source._refusing("draft with an MTP head"):
            return _Built(build_head(target), target, names)

    def _find_tensors(self) -> dict[str, Any]:
        """In values that JSON can hold."""
        head, target, target_names = self._on_meta
        head_tensors = self._on_meta.head_tensors
        tensors = head.state_dict(keep_vars=True).values()
        return {
            "sources": self._stored.fit(head, target, head_tensors) if self._source.checkpoint else {},
            "sizes": {name: tensor.numel() for name, tensor in head_tensors.items()},
            "borrowed": sorted({target_names[tensor] for tensor in tensors if tensor in target_names}),
        }
