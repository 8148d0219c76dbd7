"""What a drafter is loaded from, and the table of each method's loader."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from autodeploy.core.config import EngineConfig
from autodeploy.core.interfaces import Drafter
from autodeploy.core.speculative import SpeculativeConfig
from autodeploy.factories.drafters.heads.factory import HeadFactory
from autodeploy.factories.target.causal_lm import CausalLMFactory


@dataclass
class Setting:
    """A loader takes what it needs: files of its own, or the target's checkpoint, modules and layout."""

    config: SpeculativeConfig
    engine: EngineConfig
    target: CausalLMFactory
    tokenizer: object
    method: str = ""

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

    def refuse_head_options(self, reason: str) -> None:
        """For a drafter that has no choice of hidden states or of RoPE."""
        for option in ("eagle3_layers_to_capture", "rope_theta"):
            if getattr(self.config, option) is not None:
                raise ValueError(f"{option} {reason}")


Loader = Callable[[Setting], Drafter]
LOADERS: dict[str, Loader] = {}
L = TypeVar("L", bound=Loader)


def loads(*methods: str) -> Callable[[L], L]:
    """Declares a class or a function as the loader of these methods. Every file in this folder is imported."""

    def declare(loader: L) -> L:
        LOADERS.update(dict.fromkeys(methods, loader))
        return loader

    return declare
