"""One file per kind of drafter, and the choice between them."""

import functools
from collections.abc import Callable

from autodeploy.core.config import EngineConfig
from autodeploy.core.interfaces import Drafter
from autodeploy.core.speculative import CONFIGS, NGRAM_METHODS, SpeculativeConfig
from autodeploy.factories.causal_lm import CausalLMFactory
from autodeploy.factories.drafters.base import Setting
from autodeploy.factories.drafters.custom import CustomHead, DraftHead
from autodeploy.factories.drafters.dflash import DFlash
from autodeploy.factories.drafters.draft_model import DraftModel
from autodeploy.factories.drafters.eagle import Eagle
from autodeploy.factories.heads.detect import NAMES
from autodeploy.factories.heads.factory import EagleDrafterFactory
from autodeploy.factories.lora.adapter import is_adapter

_DRAFTERS: dict[str, Callable[[Setting], Drafter]] = {
    "draft_model": DraftModel,
    "eagle": Eagle,
    "eagle3": Eagle,
    "dflash": DFlash,
}


def register_drafter(method: str, head: type[DraftHead]) -> type[SpeculativeConfig]:
    """Makes a kind of head available as that `method` of `speculative_config`, and returns its config class."""
    if not isinstance(method, str) or method in ("", *NAMES, *NGRAM_METHODS):
        raise ValueError(f"method must be a name that no built-in drafter has; got {method!r}")
    if not (isinstance(head, type) and issubclass(head, DraftHead)):
        raise ValueError(f"head must be a subclass of DraftHead; got {head!r}")
    _DRAFTERS[method] = functools.partial(CustomHead, head)
    CONFIGS[method] = type(f"{head.__name__}DecodingConfig", (SpeculativeConfig,), {"method": method})
    return CONFIGS[method]


def load_drafter(
    config: SpeculativeConfig, engine: EngineConfig, target: CausalLMFactory, tokenizer: object
) -> Drafter:
    """The checkpoint decides the method. A config that states another is refused, unless it is a registered one."""
    files = EagleDrafterFactory(
        config.speculative_model,
        engine.skip_loading_weights,
        revision=config.revision,
        trust_remote_code=engine.trust_remote_code,
        hf_config_path=config.hf_config_path,
    )
    registered = None if config.method in NAMES else config.method
    if files.location.is_file() or is_adapter(files.location):  # Only language models come in these forms.
        method = "draft_model"
    else:
        method = registered or files.method or (None if files.shapes else config.method) or "draft_model"
    if config.method not in (None, method):
        raise ValueError(
            f"{files.name} is {NAMES[method]}, not {NAMES.get(config.method, config.method)}: "
            f"use {CONFIGS[method].__name__}, or a dict with the method {method!r} or with none"
        )
    return _DRAFTERS[method](Setting(config, engine, files, target, tokenizer, method))
