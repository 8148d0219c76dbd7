"""A draft head as a PyTorch module of its own, outside an engine."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

import torch

from autodeploy.base.errors import CheckpointError
from autodeploy.base.opened_files import whole_load
from autodeploy.core.speculative import SpeculativeConfig
from autodeploy.factories.checkpoint.load_report import LoadReport
from autodeploy.factories.drafters.heads.attached import AttachedHead
from autodeploy.factories.drafters.heads.config import HeadConfig
from autodeploy.factories.drafters.heads.factory import HeadFactory
from autodeploy.factories.drafters.heads.layers import Head
from autodeploy.factories.target.models import open_model


class _Absent(torch.nn.Module):
    """A placeholder for a layer that a head borrows from its target. It raises, so the layer is never left random."""

    def __init__(self, problem: str) -> None:
        super().__init__()
        self.problem = problem

    def forward(self, *_: Any) -> torch.Tensor:
        raise CheckpointError(self.problem)


class EagleDrafterFactory(HeadFactory):
    """Builds and loads an EAGLE-1, EAGLE-2, EAGLE-3, P-EAGLE, DFlash or DSpark head, in any trainer's format.

    `target` is the model that it drafts for, as `LLM` takes it. Only the layers that the head borrows are read from it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        skip_loading_weights: bool = False,
        *,
        target: str | os.PathLike[str] | torch.nn.Module | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        hf_config_path: str | os.PathLike[str] | None = None,
        hf_overrides: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            model,
            skip_loading_weights,
            revision=revision,
            trust_remote_code=trust_remote_code,
            hf_config_path=hf_config_path,
            hf_overrides=hf_overrides,
        )
        self._target = None
        if target is not None:
            skips = self.skip_loading_weights and not isinstance(target, torch.nn.Module)
            self._target = open_model(target, skips, trust_remote_code=trust_remote_code)

    @property
    def aux_hidden_layers(self) -> tuple[int, ...]:
        """The target's layer boundaries that the head reads, in order. -1 is the hidden state after the final norm."""
        if self._attached is None:
            raise ValueError("aux_hidden_layers depends on the target: pass target= to EagleDrafterFactory")
        return self._attached.aux_hidden_layers

    def build_model(self, device: str | torch.device, config: HeadConfig | None = None) -> Any:
        if config is None and self._attached:
            config = self._attached.config
        return super().build_model(device, config)

    @whole_load()
    def load_or_random_init(self, model: Head, device: str | torch.device) -> LoadReport:
        """Loads the checkpoint in place, or random weights with `skip_loading_weights`.

        Without a target, a layer that the head would borrow from it is absent, and raises when it is used.
        """
        if self._attached:
            model.load_weights(self._attached.weights, device)
            return self._attached.weights.report()
        absent = self.borrowed(model.config) if self.checkpoint else []
        weights = self.weights(model, absent)
        self.token_map(model.config, weights)
        for name in absent:
            problem = f"{self.name} has no {name}, and takes its target's: pass target= to EagleDrafterFactory"
            model.set_submodule(name.removesuffix(".weight"), _Absent(problem))
        model.load_weights(weights, device)
        return dataclasses.replace(weights.report(), absent=absent)

    @functools.cached_property
    def _attached(self) -> AttachedHead | None:
        if self._target is None:
            return None
        return AttachedHead(self, SpeculativeConfig(speculative_model=self.name), self._target, None)
