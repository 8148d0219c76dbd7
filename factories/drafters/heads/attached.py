"""A draft head bound to one target: the hidden states that it reads, the weights that it shares, and its graphs."""

import dataclasses
import functools
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from autodeploy.base.log import logger
from autodeploy.core.interfaces import FINAL_NORM
from autodeploy.core.speculative import NAMED_BOUNDARIES, SpeculativeConfig
from autodeploy.factories.checkpoint.keymap import Remapping, tied_groups
from autodeploy.factories.checkpoint.weights import BorrowingWeights
from autodeploy.factories.drafters.heads.config import HeadConfig
from autodeploy.factories.drafters.heads.factory import EMBEDDING, OUTPUT, HeadFactory, head_remapping
from autodeploy.factories.drafters.kinds import head_kinds
from autodeploy.factories.target import tracing
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.factories.target.hollow import hollow_out

_MAX_PADDING = 1024


def _check_made_for(name: str, config: HeadConfig, target: CausalLMFactory, tokenizer: object) -> None:
    """Raises unless the head's hidden size, vocabulary and layer count match the target's."""
    layout = target.layout
    is_padding = abs(config.vocab_size - target.vocab_size) <= min(target.vocab_size // 8, _MAX_PADDING)
    is_padding &= config.vocab_size >= min(getattr(tokenizer, "vocab_size", 0), target.vocab_size)
    same_depth = config.num_target_layers in (None, layout.layers)
    if config.target_hidden_size != layout.hidden_size or not is_padding or not same_depth:
        depth = f" and {config.num_target_layers} layers" if config.num_target_layers else ""
        raise ValueError(
            f"{name} was made for a target with hidden size {config.target_hidden_size} and {config.vocab_size} "
            f"tokens{depth}, but {target.name} has hidden size {layout.hidden_size}, {target.vocab_size} tokens and "
            f"{layout.layers} layers. Choose a head that was trained for this target."
        )


def _aux_hidden_layers(
    name: str, config: HeadConfig, settings: SpeculativeConfig, target: CausalLMFactory
) -> tuple[int, ...]:
    """The layer boundaries to capture: from the user's settings, the head's config or its kind's default."""
    kind = head_kinds()[config.method]
    layers = target.layout.layers
    advice = "Name the layers whose outputs it reads in eagle3_layers_to_capture."
    if (chosen := settings.eagle3_layers_to_capture) is not None:
        last = layers if config.use_aux_hidden_state else FINAL_NORM
        special: dict[int | str, int] = {-1: last, **NAMED_BOUNDARIES}
        boundaries = list(dict.fromkeys(special[layer] if layer in special else int(layer) + 1 for layer in chosen))
        if kind.sorts_layers or isinstance(chosen, Set):
            boundaries.sort(key=lambda boundary: (boundary == FINAL_NORM, boundary))
        aux_hidden_layers = tuple(boundaries)
        origin = f"eagle3_layers_to_capture={list(chosen)}"
        advice = "Layers count from 0, and -1 is the last."
    elif config.aux_hidden_layers is not None:
        aux_hidden_layers = config.aux_hidden_layers
        origin = f"The config of {name}"
    elif default := kind.default_layers(layers):
        aux_hidden_layers = default
        origin = "The default"
    else:
        raise ValueError(f"{name} names no layers to capture, and has no default for a target of {layers}. {advice}")
    if max(aux_hidden_layers) > layers:
        raise ValueError(
            f"{origin} asks for the output of layer {max(aux_hidden_layers) - 1}, "
            f"but {target.name} has only {layers} layers. {advice}"
        )
    if len(aux_hidden_layers) != config.num_features:
        raise ValueError(
            f"{origin} gives {len(aux_hidden_layers)} layers, but {name} reads {config.num_features}. {advice}"
        )
    return aux_hidden_layers


class AttachedHead:
    """A draft head bound to its target.

    Its module is built on the meta device. `config` has the target's sizes for the weights borrowed from it.
    """

    def __init__(
        self, factory: HeadFactory, settings: SpeculativeConfig, target: CausalLMFactory, tokenizer: object
    ) -> None:
        self.name = factory.name
        self.factory = factory
        config = factory.read_config(settings.method)
        self.stored_config = config
        _check_made_for(self.name, config, target, tokenizer)
        self._settings = settings
        self._target = target
        if settings.rope_theta is not None:
            rope = {**config.rope_parameters, "rope_theta": float(settings.rope_theta)}
            config = dataclasses.replace(config, rope_parameters=rope)

        missing = factory.borrowed(config)
        layout = target.layout
        model = factory.build_model("meta", config)
        stored = factory.weights(model, missing)
        self.sizes = {name: weight.numel() for name, weight in model.named_parameters() if name not in missing}
        token_map = factory.token_map(config, stored)
        self.borrowed = {name: layout.embedding if name == EMBEDDING else layout.output for name in missing}
        if OUTPUT in missing:
            if token_map is not None and not torch.equal(token_map, torch.arange(len(token_map))):
                raise ValueError(f"{self.name} has a d2t that renumbers tokens, but no lm_head.weight to go with it")
            biased = layout.output_bias is not None
            token_map = None
            config = dataclasses.replace(config, draft_vocab_size=target.vocab_size, has_d2t=False, lm_head_bias=biased)
            if layout.output_bias:
                self.borrowed["lm_head.bias"] = layout.output_bias
        if EMBEDDING in missing:
            config = dataclasses.replace(config, vocab_size=target.vocab_size)
        if missing:
            logger.info("%s has no %s, and shares the target's.", self.name, " or ".join(missing))

        self.config: Any = config  # Of its kind's `architecture`.
        self.weights = BorrowingWeights(stored, target.weights, self.borrowed)
        # Only ids that both have can be drafted: either vocabulary may be padded.
        self.shared_vocab_size = min(config.usable_vocab_size, target.vocab_size)
        self.token_map = None if token_map is None else self.draftable(token_map)

    def draftable(self, token_map: torch.Tensor) -> torch.Tensor:
        return token_map.where(token_map < self.shared_vocab_size, -1)

    @functools.cached_property
    def aux_hidden_layers(self) -> tuple[int, ...]:
        return _aux_hidden_layers(self.name, self.config, self._settings, self._target)

    def part(self, wrapper: Callable[[Any], torch.nn.Module], *example: torch.Tensor) -> "HeadPart":
        """One of the head's graphs: that of `wrapper(head)`, traced with one row of each input."""
        return HeadPart(self.name, self.weights, self, wrapper, example)


@dataclass(frozen=True)
class HeadPart:
    """One of a head's graphs, as an `Exportable`."""

    name: str
    weights: BorrowingWeights
    head: AttachedHead
    wrapper: Callable[[Any], torch.nn.Module]
    example: tuple[torch.Tensor, ...]

    def structure_key(self) -> list[Any]:
        return [self.wrapper.__qualname__, repr(self.head.config)]

    def remapping(self) -> Remapping:
        factory = self.head.factory
        return head_remapping(factory.build_model("meta", self.head.config), factory.stored_keys())

    def export(self) -> GraphModule:
        model = self.head.factory.build_model("meta", self.head.config)
        return tracing.export_module(self.wrapper(model), hollow_out(model, tied_groups(model)), *self.example)
