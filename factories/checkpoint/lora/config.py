"""Reads the settings of a PEFT LoRA adapter, and refuses those that are not implemented."""

import functools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autodeploy.base.errors import CheckpointError, UnsupportedModelError
from autodeploy.base.json_files import read_json_object
from autodeploy.base.validation import is_integer, is_within

_IMPLEMENTED = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "modules_to_save"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "base_model_name_or_path", "revision"),
}
# These matter only in training, or say no more than the stored tensors' names do.
_WITHOUT_EFFECT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "fan_in_fan_out"),
    *("lora_dropout", "inference_mode", "auto_mapping", "peft_version", "megatron_core", "qalora_group_size"),
    *("runtime_config", "merge_weights"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),  # `init_lora_weights` decides.
}
_NOTES = "unsloth_"  # Unsloth adds fields that say how it trained. PEFT ignores them.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    # The others, such as PiSSA, OLoRA and LoftQ, change the base model's weights.
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
}


@functools.lru_cache(2**14)  # EVA writes a pattern for each layer, and a large model's overflow the cache of `re`.
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})$")


def _for_module(patterns: dict[str, Any], module: str, default: Any) -> Any:
    return next((value for pattern, value in patterns.items() if _compiled(pattern).match(module)), default)


@dataclass(frozen=True)
class LoraConfig:
    """The fields of an adapter_config.json. Modules go by their names in the adapter's tensors."""

    fields: dict[str, Any]

    @classmethod
    def read(cls, file: Path) -> "LoraConfig":
        fields = read_json_object(file, CheckpointError)
        unsupported = [name for name, choices in _CHOICES.items() if fields.get(name) not in choices]
        known = _IMPLEMENTED | _WITHOUT_EFFECT | _CHOICES.keys()
        unsupported += [
            name for name, value in fields.items() if value and name not in known and not name.startswith(_NOTES)
        ]
        if unsupported:
            name = unsupported[0]
            raise UnsupportedModelError(
                f"{file} has {name}={fields.get(name)!r:.80}, which is not supported. "
                "Merge the adapter into its base with PEFT, and give the merged model"
            )
        config = cls(fields)
        config._check_values(file)
        return config

    @property
    def uses_dora(self) -> bool:
        return bool(self.fields.get("use_dora"))

    @property
    def modules_to_save(self) -> list[str]:
        return self.fields.get("modules_to_save") or []

    def rank(self, module: str) -> int:
        return _for_module(self.fields.get("rank_pattern") or {}, module, self.fields.get("r", 8))

    def scaling(self, module: str) -> float:
        alpha = _for_module(self.fields.get("alpha_pattern") or {}, module, self.fields.get("lora_alpha", 8))
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.fields.get("use_rslora") else rank)

    def has_own_copy(self, name: str) -> bool:
        """Whether a tensor was trained as a copy, apart from any that it is tied to in the base model."""
        is_saved = any(f"{module}." in name for module in self.modules_to_save)
        return is_saved and not self.fields.get("ensure_weight_tying")

    def _check_values(self, file: Path) -> None:
        rules = {
            ("r", "rank_pattern"): lambda value: is_integer(value) and value > 0,
            ("lora_alpha", "alpha_pattern"): lambda value: is_within(value, -1e9, 1e9),
        }
        for (name, by_module), is_valid in rules.items():
            if not is_valid(self.fields.get(name, 8)):
                raise CheckpointError(f"{file} has the invalid {name} {self.fields[name]!r:.80}")
            patterns = self.fields.get(by_module) or {}
            if not isinstance(patterns, dict) or not all(map(is_valid, patterns.values())):
                raise CheckpointError(f"{file} has the invalid {by_module} {patterns!r:.80}")
            for pattern in patterns:
                try:
                    _compiled(pattern)
                except re.error as error:
                    raise CheckpointError(f"{file} has the invalid pattern {pattern!r:.80} in {by_module}") from error
        saved = self.modules_to_save
        if not isinstance(saved, list) or not all(isinstance(module, str) for module in saved):
            raise CheckpointError(f"{file} has the invalid modules_to_save {saved!r:.80}")
