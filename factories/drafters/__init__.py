"""One file per kind of drafter, and the choice between them."""

from collections.abc import Callable

from autodeploy.core.config import EngineConfig
from autodeploy.core.interfaces import Drafter
from autodeploy.core.speculative import CONFIGS, SpeculativeConfig
from autodeploy.factories.causal_lm import CausalLMFactory
from autodeploy.factories.drafters.base import Setting
from autodeploy.factories.drafters.dflash import DFlash
from autodeploy.factories.drafters.draft_model import DraftModel
from autodeploy.factories.drafters.eagle import Eagle
from autodeploy.factories.heads.detect import NAMES
from autodeploy.factories.heads.factory import EagleDrafterFactory

_DRAFTERS: dict[str, Callable[[Setting], Drafter]] = {
    "draft_model": DraftModel,
    "eagle": Eagle,
    "eagle3": Eagle,
    "dflash": DFlash,
}


def load_drafter(
    config: SpeculativeConfig, engine: EngineConfig, target: CausalLMFactory, tokenizer: object
) -> Drafter:
    """The checkpoint decides the method. A config that states another is refused."""
    files = EagleDrafterFactory(
        config.speculative_model,
        engine.skip_loading_weights,
        revision=config.revision,
        trust_remote_code=engine.trust_remote_code,
    )
    method = files.method or (None if files.shapes else config.method) or "draft_model"
    if config.method not in (None, method):
        raise ValueError(
            f"{files.name} is {NAMES[method]}, not {NAMES[str(config.method)]}: use {CONFIGS[method].__name__}, "
            f"or a dict with the method {method!r} or with none"
        )
    return _DRAFTERS[method](Setting(config, engine, files, target, tokenizer))
