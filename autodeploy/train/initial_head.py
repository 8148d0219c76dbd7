"""The head that a run goes on training. The result keeps its layout, and all of it that is not trained."""

import hashlib
import json
import os
from collections.abc import Mapping

import torch
from torch import Tensor

from autodeploy.core.speculative import SpeculativeConfig
from autodeploy.factories.drafters.heads.attached import AttachedHead
from autodeploy.factories.drafters.heads.config import HeadConfig
from autodeploy.factories.drafters.heads.factory import EMBEDDING, HeadFactory, head_remapping
from autodeploy.factories.drafters.methods.eagle import EAGLE3
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.train.files import head_files

TRAINED_HERE = "trained_with_autodeploy"
"""A flag in the config of a head that a run has written, whatever its layout."""


def _obstacle(config: HeadConfig) -> str | None:
    """What the engine runs in this head, but training does not."""
    if not config.use_aux_hidden_state:
        return "use_aux_hidden_state is false, and training stores the outputs of three layers"
    if config.num_features != 3:
        return f"it reads {config.num_features} layers, and training stores the outputs of three"
    if any(config.windows):
        return "it has a sliding_window, and training attends to the whole text"
    return None


class InitialHead:
    """An EAGLE-3 head in any trainer's layout, checked against the target as the engine checks it."""

    def __init__(self, name: str | os.PathLike[str], target: CausalLMFactory, tokenizer: object) -> None:
        self._files = files = HeadFactory(name)
        kind = None if files.location.is_file() else files.kind
        if kind is not EAGLE3:
            raise ValueError(f"init must be an EAGLE-3 head, and {name} is {kind.name if kind else 'a language model'}")
        if obstacle := "it is quantised" if files.quantization_config else _obstacle(files.read_config()):
            raise ValueError(f"init cannot be {name}, since {obstacle}")
        self._head = head = AttachedHead(files, SpeculativeConfig(speculative_model=name), target, tokenizer)
        assert files.checkpoint is not None
        self._checkpoint = files.checkpoint
        self._fields = files.read_json("config.json")
        self._target_vocab_size = target.vocab_size
        self.name, self.folder, self.config = files.name, files.location, head.config
        self.layers = [boundary - 1 for boundary in head.aux_hidden_layers]
        self.borrows_embedding = EMBEDDING in head.borrowed

    @property
    def token_ids(self) -> Tensor:
        """The target's id for each draft token, or -1."""
        if self._head.token_map is not None:
            return self._head.token_map
        ids = torch.arange(self.config.draft_vocab_size)
        return ids.where(ids < self._head.shared_vocab_size, -1)

    def fingerprint(self) -> str:
        """A hash of its config and all its weights, wherever its files lie."""
        digest = hashlib.sha256(json.dumps(self._fields, sort_keys=True).encode())
        for key in sorted(self._checkpoint.entries):
            digest.update(key.encode())
            digest.update(self._checkpoint.read(key).flatten().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()

    def module(self, device: torch.device) -> torch.nn.Module:
        """The head in float32, with what it borrows from the target."""
        module = self._files.build_model("meta", self.config)
        module.load_weights(self._head.weights, device)
        if (lacking := self._target_vocab_size - self.config.vocab_size) > 0:  # The engine feeds those as token 0.
            stored = module.model.embed_tokens.weight.detach()
            table = torch.cat([stored, stored[:1].expand(lacking, -1)])
            module.model.embed_tokens = torch.nn.Embedding.from_pretrained(table)
        return module

    def files(self, trained: Mapping[str, Tensor]) -> dict[str, bytes]:
        """Its own config and keys, with the `trained` weights, by the module's names, in the type that they had."""
        names = head_remapping(self._files.build_model("meta", self.config), list(self._checkpoint.entries)).names
        tensors = {}
        for key, name in names.items():
            stored = self._checkpoint.read(key)
            latest = trained[name].detach() if name is not None and name in trained else stored
            tensors[key] = latest.to("cpu", stored.dtype, copy=True).contiguous()
        return head_files(tensors, self._fields | {TRAINED_HERE: True})
