"""What a `quantization_config` says that a layer's tensors cannot show."""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.base.validation import is_integer
from autodeploy.factories.checkpoint.quantized.config_keys import Statement, statements

_WITH_INVERSE_SCALES = "fp8", "mxfp8", "modelopt", "compressed-tensors", "auto-round", "quark"
_METHODS = "gptq", "awq", "fbgemm_fp8", "mxfp4", "bitsandbytes", *_WITH_INVERSE_SCALES
_ALIASES = {"gptq_marlin": "gptq", "awq_marlin": "awq", "intel/auto-round": "auto-round"}

# The labels for each way in which `qweight` and `qzeros` are packed.
_LABELS = {
    "gptq": ("gptq", "auto_round:auto_gptq", "auto_round:gptq", "auto"),
    "gptq_v2": ("gptq_v2", "auto_round", "auto_round:gptqmodel"),
    "awq": ("gemm", "auto_round:auto_awq", "auto_round:awq"),
}
_PACKINGS = {label: packing for packing, labels in _LABELS.items() for label in labels}
_DEFAULT_PACKINGS = {"gptq": "gptq", "auto-round": "gptq", "awq": "awq"}

_DEFAULT_FP8_BLOCK = [128, 128]
# Quark's algorithms that leave nothing to apply at run time.
_FOLDED_ALGORITHMS = "awq", "smooth", "autosmoothquant", "gptq", "gptaq", "qronos", "autoround"
_QUARK_AXES = {"per_channel": [0], "per_group": [1, -1]}


def _listed(problems: Iterable[object]) -> str:
    texts = list(map(str, problems))
    return "; ".join(texts[:4]) + (f"; and {len(texts) - 4} more" if len(texts) > 4 else "")


def _method_of(config: Mapping[str, Any]) -> Any:
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    return config.get("quant_method") or ("modelopt" if config.keys() & {"quant_algo", "quantization"} else None)


class Scheme:
    """A config whose keys are all accounted for. `name` is the model's.

    What only some layers need to know is refused only when one of them asks.
    """

    def __init__(self, config: Mapping[str, Any], name: str) -> None:
        self._config = config
        self._name = name
        method = _method_of(config)
        if not isinstance(method, str):
            raise self.refusal(f"quant_method is {method!r:.80}, and must name a method")
        self.method = _ALIASES.get(method.lower(), method.lower())
        stated = list(statements(config))
        self._stated = [statement for statement in stated if statement.is_about_weights]
        if problems := [problem for statement in stated if (problem := statement.problem)]:
            raise self.refusal(_listed([f"quant_method is {method!r}"] * (not self.is_known) + problems))
        self.block_heights, self.group_sizes = self._sizes()
        # What every layer must have. A tool that lost it while saving leaves codes that still decode.
        groups = self._values("weights")
        self.needs_zero_points = bool(groups) and all(group.get("symmetric") is False for group in groups)
        self.needs_group_index = self._reorders_inputs(groups)
        # DeepSeek multiplies by `weight_scale_inv`, and GPTQModel divides.
        self.scales_divide = bool(self._find("weight_scale_semantics", "weight_scale_method"))
        if self.scales_divide:
            for semantics in config.get("weight_scale_semantics"), *self._values("weight_scale_semantics"):
                self._require("weight_scale_semantics", semantics, ["inverse"])
        if self.method in ("gptq", "awq"):
            is_awq = self.packing == "awq"
            option = f"the number of {self.method.upper()} bits"
            self._require(option, config.get("bits", config.get("w_bit")), [4] if is_awq else [4, 8])
        self._check_quark()

    @property
    def is_known(self) -> bool:
        return self.method in _METHODS

    @functools.cached_property
    def packing(self) -> str:
        """A key of `_LABELS`. GPTQ's two versions have the same tensors, and so have AWQ's orders of outputs."""
        labels = self._find("checkpoint_format", "format", "packing_format")
        labels += [found for found in self._find("version") if self.method == "awq" or found.value == "gptq_v2"]
        if self.method == "auto-round" and not labels:  # It once named the packing in `backend`.
            labels = [found for found in self._find("backend") if str(found.value).startswith("auto_round")]
        packings = {_PACKINGS.get(str(label.value).lower()) for label in labels} or {_DEFAULT_PACKINGS.get(self.method)}
        if len(packings) > 1 or (packing := packings.pop()) is None:
            tool = f"the {self.method.upper()} " if self.method in ("gptq", "awq") else ""
            said = _listed(f"{tool}{label}" for label in labels) or f"quant_method is {self.method!r}"
            raise self.refusal(f"{said}, so qweight is not known to be one of 'gptq', 'gptq_v2' and AWQ's 'gemm'")
        if packing == "awq" and "pack_method" in self._config:  # Quark's, whose codes are signed without zero points.
            self._require("pack_method", self._config["pack_method"], ["reorder"])
            self._require("zero_point, beside a pack_method,", self._config.get("zero_point", True), [True])
        return packing

    def check_scale(self, end: str) -> None:
        """Raises unless `scales_divide` is known to hold for the scales whose keys have this end."""
        if self.scales_divide and end != "_scale_inv":
            raise self.refusal(f"weight_scale_semantics is 'inverse', but a layer has a weight{end}")
        if end == "_scale_inv" and not self.scales_divide and self.method not in _WITH_INVERSE_SCALES:
            raise self.refusal(f"quant_method is {self.method!r}, whose weight_scale_inv may multiply or divide")

    def refusal(self, problem: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{self._name} is quantised in a way that is not supported. In its quantization_config, {problem}"
        )

    def _find(self, *keys: str) -> list[Statement]:
        return [statement for statement in self._stated if statement.key in keys]

    def _values(self, key: str) -> list[Any]:
        return [statement.value for statement in self._find(key)]

    def _require(self, option: str, value: Any, supported: Collection[Any]) -> None:
        if value not in list(supported):
            raise self.refusal(f"{option} is {value!r:.80}, and only {', '.join(map(repr, supported))} can be run")

    def _sizes(self) -> tuple[set[int], set[int]]:
        """The numbers of outputs, and of inputs, that are said to share a scale in any layer."""
        blocks = [_DEFAULT_FP8_BLOCK] if self.method == "fp8" and "weight_block_size" not in self._config else []
        for stated in self._find("group_size", "q_group_size", "weight_block_size", "block_structure", "block_size"):
            blocks.append(block := [1, stated.value] if is_integer(stated.value) else stated.value)
            if not isinstance(block, list | tuple) or len(block) != 2 or not all(map(is_integer, block)):
                raise TypeError(f"{stated}, and must be one integer or two")
        return {height for height, _ in blocks if height > 0}, {width for _, width in blocks if width > 0}

    def _reorders_inputs(self, groups: list[Mapping[str, Any]]) -> bool:
        """`groups` are the settings of each group of layers, in compressed-tensors."""
        if groups:
            return all(group.get("actorder") in ("group", "dynamic") for group in groups)
        is_reordered = self._config.get("desc_act") and all(self._values("desc_act"))
        return bool(is_reordered) and not any(self._values("static_groups"))

    def _check_quark(self) -> None:
        """Its integers are transposed, and its scales may run along either axis of a square matrix."""
        for algorithms in self._values("algo_config"):
            for algorithm in algorithms:
                self._require("a name in algo_config", algorithm.get("name"), _FOLDED_ALGORITHMS)
        for path, _, stated, _ in self._find("weight"):
            for weight in stated if isinstance(stated, list) else [stated]:
                self._require(f"{path}.dtype", weight.get("dtype"), ["fp8_e4m3", "fp4"])
                if axes := _QUARK_AXES.get(weight.get("qscheme")):
                    self._require(f"{path}.ch_axis", weight.get("ch_axis"), axes)


def scheme_of(config: Mapping[str, Any], name: str) -> Scheme:
    try:
        return Scheme(config, name)
    except (AttributeError, TypeError) as error:
        raise UnsupportedModelError(f"{name} has a malformed quantization_config: {error}") from error
