"""What a drafter is loaded from, and the choice of its kind."""

import functools
from dataclasses import dataclass

from autodeploy.core.config import EngineConfig
from autodeploy.core.interfaces import Drafter
from autodeploy.core.speculative import ParallelDraftingConfig, SpeculativeConfig
from autodeploy.factories.checkpoint.lora.adapter import is_adapter
from autodeploy.factories.drafters.heads.attached import AttachedHead
from autodeploy.factories.drafters.heads.factory import HeadFactory
from autodeploy.factories.drafters.kinds import KINDS, DrafterKind, parallel_names
from autodeploy.factories.target.causal_lm import CausalLMFactory


@dataclass
class Setting:
    """A loader takes what it needs: files of its own, or the target's checkpoint, modules and layout."""

    config: SpeculativeConfig
    engine: EngineConfig
    target: CausalLMFactory
    tokenizer: object

    @functools.cached_property
    def files(self) -> HeadFactory:
        """Those of `speculative_model`, which are fetched only now."""
        return HeadFactory(
            self.config.speculative_model,
            self.engine.skip_loading_weights,
            revision=self.config.revision,
            trust_remote_code=self.engine.trust_remote_code,
            hf_config_path=self.config.hf_config_path,
        )

    @functools.cached_property
    def kind(self) -> DrafterKind:
        """The checkpoint decides. A config that states another method is refused."""
        stated = KINDS.get(self.config.method or "")
        if stated and stated.trusts_config:
            return stated
        files = self.files
        kind = KINDS["draft_model"]
        if not (files.location.is_file() or is_adapter(files.location)):  # Only language models come in these forms.
            kind = files.kind or (None if files.shapes else stated) or kind
        if self.config.method not in (None, kind.method):
            raise ValueError(
                f"{files.name} is {kind.name}, not {stated.name if stated else self.config.method}: "
                f"use {kind.config.__name__}, or a dict with the method {kind.method!r} or with none"
            )
        return kind

    @functools.cached_property
    def head(self) -> AttachedHead:
        return AttachedHead(self.files, self.config, self.target, self.tokenizer)

    def refuse_head_options(self, reason: str) -> None:
        """For a drafter that has no choice of hidden states or of RoPE."""
        for option in ("eagle3_layers_to_capture", "rope_theta"):
            if getattr(self.config, option) is not None:
                raise ValueError(f"{option} {reason}")


def load_drafter(
    config: SpeculativeConfig, engine: EngineConfig, target: CausalLMFactory, tokenizer: object
) -> Drafter:
    setting = Setting(config, engine, target, tokenizer)
    if isinstance(config, ParallelDraftingConfig) and not setting.kind.is_parallel:
        raise ValueError(
            f"parallel_drafting=True needs {parallel_names()}, and {config.name} drafts one level in each pass"
        )
    return setting.kind.load(setting)
