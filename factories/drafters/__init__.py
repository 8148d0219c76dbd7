"""One file per kind of drafter, and the choice between them."""

import functools
import importlib
import pkgutil

from autodeploy.core.config import EngineConfig
from autodeploy.core.interfaces import Drafter
from autodeploy.core.speculative import CONFIGS, NGRAM_METHODS, SpeculativeConfig
from autodeploy.factories.checkpoint.lora.adapter import is_adapter
from autodeploy.factories.drafters.custom import CustomHead, DraftHead
from autodeploy.factories.drafters.heads.detect import NAMES
from autodeploy.factories.drafters.loading import LOADERS, Loader, Setting
from autodeploy.factories.target.causal_lm import CausalLMFactory

for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")

# Later built-in methods are not among these, since programs may have registered their names already.
_RESERVED = "", "draft_model", "eagle", "eagle3", "dflash", *NGRAM_METHODS
_BUILT_IN_CONFIGS = frozenset(CONFIGS.values())
_REGISTERED: dict[str | None, Loader] = {}


def register_drafter(method: str, head: type[DraftHead]) -> type[SpeculativeConfig]:
    """Makes a kind of head available as that `method` of `speculative_config`, and returns its config class."""
    if not isinstance(method, str) or method in _RESERVED:
        raise ValueError(f"method must be a name that no built-in drafter has; got {method!r}")
    if not (isinstance(head, type) and issubclass(head, DraftHead)):
        raise ValueError(f"head must be a subclass of DraftHead; got {head!r}")
    _REGISTERED[method] = functools.partial(CustomHead, head)
    CONFIGS[method] = type(f"{head.__name__}DecodingConfig", (SpeculativeConfig,), {"method": method})
    return CONFIGS[method]


def _detected_method(setting: Setting) -> str:
    """The checkpoint decides. A config that states another method is refused."""
    stated = setting.config.method
    if stated == "mtp":  # Its head lies among a language model's tensors, or is a Gemma assistant.
        return stated
    files = setting.files
    if files.location.is_file() or is_adapter(files.location):  # Only language models come in these forms.
        method = "draft_model"
    else:
        method = files.method or (None if files.shapes else stated) or "draft_model"
    if stated not in (None, method):
        raise ValueError(
            f"{files.name} is {NAMES[method]}, not {NAMES.get(stated, stated)}: "
            f"use {CONFIGS[method].__name__}, or a dict with the method {method!r} or with none"
        )
    return method


def load_drafter(
    config: SpeculativeConfig, engine: EngineConfig, target: CausalLMFactory, tokenizer: object
) -> Drafter:
    setting = Setting(config, engine, target, tokenizer)
    if type(config) not in _BUILT_IN_CONFIGS and config.method in _REGISTERED:
        setting.method = str(config.method)
        return _REGISTERED[config.method](setting)
    setting.method = _detected_method(setting)
    return LOADERS[setting.method](setting)
