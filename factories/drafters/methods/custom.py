"""Heads that users define: modules without attention, which go from one state to the next."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from autodeploy.base.validation import check_integer, is_integer
from autodeploy.core.interfaces import FINAL_NORM, RunPart
from autodeploy.core.speculative import NGRAM_METHODS, SpeculativeConfig
from autodeploy.core.step import Accepted, DraftPass, Proposal
from autodeploy.core.step_inputs import StepInputs
from autodeploy.core.tree import MAX_DEPTH
from autodeploy.factories.base import Factory
from autodeploy.factories.checkpoint.keymap import renamed_sources, require_fit, tied_groups
from autodeploy.factories.checkpoint.load_report import ReportingWeights
from autodeploy.factories.checkpoint.weights import MappedWeights, RandomWeights
from autodeploy.factories.drafters.base import TreeDrafter, Vocabulary
from autodeploy.factories.drafters.kinds import KINDS, DrafterKind, register
from autodeploy.factories.drafters.loading import Setting
from autodeploy.factories.drafters.receivers import HeadReceiver
from autodeploy.factories.target import tracing
from autodeploy.factories.target.hollow import hollow_out
from autodeploy.factories.updates.configs import differences, refuse_differences
from autodeploy.factories.updates.language_model import ModelReceiver
from autodeploy.factories.updates.new_weights import Receiver
from autodeploy.factories.updates.offer import Offer
from autodeploy.kernels import ops


class DraftHead(torch.nn.Module):
    """A kind of head, for `register_drafter`. It is built on the meta device, from the dict in its `config.json`."""

    depth: int = 1
    """The most levels that it can draft."""
    layers: Sequence[int] | None = None
    """The target's layers, from 0, whose outputs it reads side by side. `None` is the state after the final norm."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()

    def forward(self, state: Tensor, token: Tensor, level: int) -> tuple[Tensor, Tensor]:
        """The logits of what follows `token`, `[1, vocabulary]`, and the state for the next level.

        At level 0, `state` is the target's, `[1, width]`, from which it chose `token`, `[1]`. Later tokens are drafts.
        """
        raise NotImplementedError

    def rename(self, key: str) -> str | None:
        """This module's name for a key of the checkpoint, or `None` to pass over it."""
        return key


class _Level(tracing.Wrapper):
    def __init__(self, model: DraftHead, level: int) -> None:
        super().__init__(model)
        self._level = level

    def forward(self, state: Tensor, token: Tensor) -> dict[str, Tensor]:
        logits, following = self.model(state, token, self._level)
        return {"logits": logits, "hidden": following}


@dataclass(frozen=True)
class _Part:
    """Implements `Exportable`. Nothing can tell when a user's code has changed, so it is never cached."""

    name: str
    weights: ReportingWeights
    structure: Any

    def structure_key(self) -> None:
        return None

    def export(self) -> GraphModule:
        return self.structure()


class CustomHead(TreeDrafter):
    def __init__(self, kind: type[DraftHead], setting: Setting) -> None:
        setting.refuse_head_options(f"does not apply to the method {setting.config.method!r}")
        self._kind, self._files, target = kind, setting.files, setting.target
        self._fields = self._files.read_json("config.json")
        head = self._build()
        check_integer(f"{kind.__name__}.depth", head.depth, 1, MAX_DEPTH)
        layers, count = head.layers, target.layout.layers
        if layers is not None and not (layers and all(is_integer(layer) and 0 <= layer < count for layer in layers)):
            raise ValueError(f"{kind.__name__}.layers must be None, or numbers from 0 to {count - 1}; got {layers!r}")
        vocabulary = Vocabulary(target.vocab_size, target.vocab_size)
        super().__init__(setting, vocabulary, target.max_positions, deepest=head.depth)
        self.aux_hidden_layers = (FINAL_NORM,) if layers is None else tuple(layer + 1 for layer in layers)
        weights, width = self._weights(head), len(self.aux_hidden_layers) * target.layout.hidden_size
        sizes = {name: weight.numel() for name, weight in head.named_parameters()}
        self.weight_bytes, self.parts = self._bytes_of(weights, sizes), {}
        for level in range(self.shape.depth):
            self.parts[f"draft_{level}"] = _Part(
                self._files.name, weights, functools.partial(self._export, level, width)
            )
            width = self._next_width(head, level, width)

    def propose(self, step: StepInputs, accepted: Accepted, hidden_states: Any, run: RunPart) -> Proposal:
        states = hidden_states
        parts = iter(self.parts)

        def predict(rows: DraftPass, _: Any) -> Any:
            nonlocal states
            sources, tokens = (ops.gather_rows(column, rows.logit_rows) for column in (rows.sources, rows.tokens))
            results = run(next(parts), state=ops.gather_rows(states, sources), token=tokens)
            states = results["hidden"]
            return results["logits"]

        return self._grow(self._begin(step, accepted, shift=True), predict)

    def receiver(self, target: ModelReceiver) -> Receiver:
        return HeadReceiver(self._files.name, self._build, self._kind.rename, self._check_files)

    def _check_files(self, offer: Offer) -> None:
        fields = Factory(offer.resolved).read_json("config.json")
        refuse_differences(offer.name, self._files.name, differences(fields, [self._fields]))

    def _build(self) -> DraftHead:
        config = copy.deepcopy(self._fields)
        with self._files._refusing(f"be built as a {self._kind.__name__}"), torch.device("meta"):
            return self._kind(config).float().eval()

    def _weights(self, head: DraftHead) -> ReportingWeights:
        if (checkpoint := self._files.checkpoint) is None:
            return RandomWeights(head, torch.float32)
        sources, unexpected, misfits = renamed_sources(head.state_dict(), checkpoint, head.rename)
        for group in tied_groups(head):
            if stored := [sources[name] for name in group if name in sources]:
                sources[group[0]] = stored[0]
        require_fit(
            head, checkpoint, [group[0] for group in tied_groups(head) if group[0] not in sources], unexpected, misfits
        )
        return MappedWeights(checkpoint, sources, lambda: head)

    def _next_width(self, head: DraftHead, level: int, width: int) -> int:
        with self._files._refusing(f"draft from the target's {width} features"), torch.device("meta"):
            logits, state = head(torch.zeros(1, width), tracing.one_index(), level)
            if logits.shape[:-1] != (1,) or state.shape[:-1] != (1,) or logits.shape[1] < self.vocabulary.drafted:
                raise ValueError(
                    f"it returns {list(logits.shape)} and {list(state.shape)}, "
                    f"not [1, {self.vocabulary.drafted}] and [1, any]"
                )
        return state.shape[1]

    def _export(self, level: int, width: int) -> GraphModule:
        head = self._build()
        with self._files._refusing("be exported"):
            names = hollow_out(head, tied_groups(head))
            return tracing.export_module(_Level(head, level), names, torch.zeros(1, width), tracing.one_index())


class _CustomKind(DrafterKind):
    """A later `register_drafter` may replace it, as when a notebook's cell runs again."""


def register_drafter(method: str, head: type[DraftHead]) -> type[SpeculativeConfig]:
    """Makes a kind of head available as that `method` of `speculative_config`, and returns its config class."""
    built_in = [name for name, kind in KINDS.items() if not isinstance(kind, _CustomKind)]
    if not isinstance(method, str) or method in ("", *built_in, *NGRAM_METHODS):
        raise ValueError(f"method must be a name that no built-in drafter has; got {method!r}")
    if not (isinstance(head, type) and issubclass(head, DraftHead)):
        raise ValueError(f"head must be a subclass of DraftHead; got {head!r}")
    config = type(f"{head.__name__}DecodingConfig", (SpeculativeConfig,), {"method": method})
    load = functools.partial(CustomHead, head)
    register(_CustomKind(config=config, name=f"a {head.__name__} head", load=load, trusts_config=True))
    return config
