"""The settings of speculation. None of them changes a request's output."""

import os
import sys
import warnings
from collections.abc import Collection, Sequence
from dataclasses import InitVar, dataclass
from typing import Any, ClassVar

from autodeploy.core.errors import AutodeployWarning
from autodeploy.core.tree import MAX_DEPTH, MAX_DRAFTS, MAX_TOP_K, TreeShape, sorted_paths
from autodeploy.core.validation import KnownKeywords, check_choice, check_flags, check_integer, check_number, is_integer

_DYNAMIC_DEPTH = 8


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig(KnownKeywords):
    """The fields that all methods share; docs/drafters.md describes them. Here the checkpoint gives the method."""

    method: ClassVar[str | None] = None

    speculative_model: str | os.PathLike[str] = ""
    max_draft_len: int | None = None
    quantization: str | None = "auto"
    revision: str | None = None
    max_model_len: int | None = None
    allow_tokenizer_mismatch: bool = False
    eagle_choices: Sequence[Sequence[int]] | str | None = None
    use_dynamic_tree: bool = False
    dynamic_tree_max_topK: int | None = None
    max_total_draft_tokens: int | None = None
    eagle3_one_model: bool = True
    eagle3_layers_to_capture: Collection[int] | None = None
    rope_theta: float | None = None
    speculative_model_dir: InitVar[str | os.PathLike[str] | None] = None

    def __post_init__(self, speculative_model_dir: str | os.PathLike[str] | None) -> None:
        if speculative_model_dir:
            if self.speculative_model:
                raise ValueError("speculative_model_dir is another name for speculative_model: give only one")
            self._set(speculative_model=speculative_model_dir)
        if not self.speculative_model:
            raise ValueError("speculative_model is required: give the drafter's Hub id or folder")
        check_integer("max_draft_len", self.max_draft_len, 1, MAX_DEPTH)
        check_integer("max_total_draft_tokens", self.max_total_draft_tokens, 1, MAX_DRAFTS)
        check_integer("dynamic_tree_max_topK", self.dynamic_tree_max_topK, 1, MAX_TOP_K)
        check_integer("the drafter's max_model_len", self.max_model_len, 2)
        check_number("rope_theta", self.rope_theta, 1, sys.float_info.max)
        check_choice("the drafter's quantization", self.quantization, ("auto", "int8", None))
        check_flags(self, "allow_tokenizer_mismatch", "use_dynamic_tree", "eagle3_one_model")
        self._set(eagle3_one_model=self.eagle3_one_model in (True, None))
        self._check_layers()
        self._settle_tree()

    def tree_shape(self, deepest: int | None = None) -> TreeShape | None:
        """`None` leaves the length of a chain to the engine. `deepest` is the drafter's limit, if it has one."""
        if deepest is not None and (self.max_draft_len or 0) > deepest:
            raise ValueError(
                f"max_draft_len is {self.max_draft_len}, but {self.speculative_model} drafts at most {deepest} tokens"
            )
        if self.dynamic_tree_max_topK and self.max_total_draft_tokens:
            depth = self.max_draft_len or min(_DYNAMIC_DEPTH, deepest or _DYNAMIC_DEPTH)
            return TreeShape.dynamic(depth, self.dynamic_tree_max_topK, self.max_total_draft_tokens)
        if self.eagle_choices is not None:
            return TreeShape.static(sorted_paths(self.eagle_choices))
        return TreeShape.chain(self.max_draft_len) if self.max_draft_len else None

    def _set(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _check_layers(self) -> None:
        if (layers := self.eagle3_layers_to_capture) is None:
            return
        is_listed = isinstance(layers, list | tuple | set | frozenset) and layers
        if not is_listed or not all(is_integer(layer) and layer >= -1 for layer in layers):
            raise ValueError(f"eagle3_layers_to_capture must hold layer numbers from 0, or -1; got {layers!r:.80}")

    def _settle_tree(self) -> None:
        if self.use_dynamic_tree:
            if self.eagle_choices is not None:
                raise ValueError("eagle_choices and use_dynamic_tree=True exclude each other: drop one")
            if not (self.dynamic_tree_max_topK and self.max_total_draft_tokens):
                raise ValueError("use_dynamic_tree=True needs dynamic_tree_max_topK and max_total_draft_tokens")
        elif self.dynamic_tree_max_topK:
            raise ValueError("dynamic_tree_max_topK needs use_dynamic_tree=True")
        elif self.eagle_choices is not None:
            paths = sorted_paths(self.eagle_choices)
            sizes = {"max_draft_len": len(paths[-1]), "max_total_draft_tokens": len(paths)}
            if reset := [f"{name} to {size}" for name, size in sizes.items() if vars(self)[name] not in (None, size)]:
                warnings.warn(f"eagle_choices resets {' and '.join(reset)}", AutodeployWarning, stacklevel=4)
            self._set(eagle_choices=paths, **sizes)
        elif self.max_total_draft_tokens not in (None, self.max_draft_len):
            raise ValueError(
                "In a chain, max_total_draft_tokens must equal max_draft_len. For a tree, set use_dynamic_tree=True"
            )


class DraftTargetDecodingConfig(SpeculativeConfig):
    """Speculation with a smaller model that shares the target's tokenizer."""

    method = "draft_model"


class EagleDecodingConfig(SpeculativeConfig):
    """Speculation with an EAGLE-1 or EAGLE-2 head, which reads the target's final state."""

    method = "eagle"


class Eagle3DecodingConfig(EagleDecodingConfig):
    """Speculation with an EAGLE-3 head, which reads the states of several of the target's layers."""

    method = "eagle3"


class DFlashDecodingConfig(SpeculativeConfig):
    """Speculation with a DFlash head, which drafts a block of tokens in one pass."""

    method = "dflash"


CONFIGS: dict[str | None, type[SpeculativeConfig]] = {
    config.method: config
    for config in (
        DraftTargetDecodingConfig,
        EagleDecodingConfig,
        Eagle3DecodingConfig,
        DFlashDecodingConfig,
        SpeculativeConfig,
    )
}
