"""The fields of the speculative decoding configs, none of which changes a request's output.

The class of each method that has a model or a head stands beside its drafter, in `factories/drafters/methods/`.
"""

import math
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import InitVar, dataclass
from typing import Any, ClassVar

from autodeploy.base.errors import warn_caller
from autodeploy.base.validation import KnownKeywords, check_choice, check_flags, check_integer, check_number, is_integer
from autodeploy.core.interfaces import FINAL_NORM
from autodeploy.core.tree import MAX_DEPTH, MAX_DRAFTS, MAX_TOP_K, TreeShape, sorted_paths
from autodeploy.kernels.weight_format import QUANTIZATIONS

NGRAM_METHODS = ("ngram", "suffix", "auto")
NAMED_BOUNDARIES: dict[int | str, int] = {"embedding": 0, "final_norm": FINAL_NORM}
"""What `eagle3_layers_to_capture` may hold beside layers' numbers."""
_DYNAMIC_DEPTH = 8
_LONGEST_NGRAM = 1024


class PooledSalt(str):
    """A `cache_salt` whose requests draft from each other's text. Those with any other salt use no pool."""


@dataclass(frozen=True, kw_only=True)
class DecodingConfig(KnownKeywords):
    """The fields that all methods share. docs/guide/drafters.md describes those of every config."""

    method: ClassVar[str | None] = None

    max_draft_len: int | None = None
    max_total_draft_tokens: int | None = None
    max_concurrency: int | None = None
    draft_len_schedule: Mapping[int, int] | None = None

    @property
    def name(self) -> str:
        return str(self.method)

    @property
    def suffixes(self) -> "NGramDecodingConfig | None":
        """The settings of its suffix drafts, if it makes any."""
        raise NotImplementedError

    @property
    def is_automatic(self) -> bool:
        """Whether the planner sizes its trees."""
        return self.max_draft_len is None and self.max_total_draft_tokens is None

    @property
    def follows_load(self) -> bool:
        return self.is_automatic or self.max_concurrency is not None or self.draft_len_schedule is not None

    def depth_limit(self, batch_size: int) -> float:
        if self.max_concurrency is not None and batch_size > self.max_concurrency:
            return 0
        schedule = self.draft_len_schedule
        return schedule[max(size for size in schedule if size <= batch_size)] if schedule else math.inf

    def _set(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _check_sizes(self) -> None:
        check_integer("max_draft_len", self.max_draft_len, 1, MAX_DEPTH)
        check_integer("max_total_draft_tokens", self.max_total_draft_tokens, 1, MAX_DRAFTS)
        check_integer("max_concurrency", self.max_concurrency, 1)
        if (given := self.draft_len_schedule) is None:
            return
        form = "draft_len_schedule must map batch sizes, from 1, to draft lengths, such as {1: 4, 8: 2, 32: 0}"
        pairs = given.items() if isinstance(given, Mapping) else ()
        # JSON has only text for keys.
        schedule = {int(k) if isinstance(k, str) and k.isdecimal() and len(k) < 10 else k: v for k, v in pairs}
        is_valid = all(is_integer(k) and k >= 1 and is_integer(v) and v >= 0 for k, v in schedule.items())
        if not is_valid or len(schedule) != len(pairs) or not 1 <= schedule.get(1, 0) <= MAX_DEPTH:
            raise ValueError(f"{form}, with 1 to {MAX_DEPTH} for a lone request; got {given!r:.80}")
        self._set(draft_len_schedule=schedule, max_draft_len=self.max_draft_len or schedule[1])

    def _check_schedule(self) -> None:
        if (schedule := self.draft_len_schedule) and not schedule[1] == max(schedule.values()) == self.max_draft_len:
            raise ValueError(
                f"draft_len_schedule must map 1 to max_draft_len ({self.max_draft_len}), and no batch size to more; "
                f"got {schedule!r:.80}"
            )


@dataclass(frozen=True, kw_only=True)
class NGramDecodingConfig(DecodingConfig):
    """N-gram (prompt lookup) speculation: it drafts what followed earlier occurrences of the text's suffix."""

    method = "ngram"

    min_matching_ngram_size: int = 1
    max_matching_ngram_size: int | None = None
    is_public_pool: bool = True
    max_pool_bytes: int = 2**25
    is_keep_all: InitVar[bool | None] = None
    is_use_oldest: InitVar[bool | None] = None

    def __post_init__(self, is_keep_all: bool | None, is_use_oldest: bool | None) -> None:
        self._default_unset_fields()
        self._check_sizes()
        self._check_schedule()
        check_integer("max_matching_ngram_size", self.max_matching_ngram_size, 0, _LONGEST_NGRAM)
        longest = self.max_matching_ngram_size or _LONGEST_NGRAM
        check_integer("min_matching_ngram_size", self.min_matching_ngram_size, 1, longest)
        check_integer("max_pool_bytes", self.max_pool_bytes, 2**10, 2**36)
        check_flags(self, "is_public_pool")
        given = {"is_keep_all": is_keep_all, "is_use_oldest": is_use_oldest}
        if unused := [f"{name}={value!r}" for name, value in given.items() if value is not None]:
            warn_caller(f"These arguments have no effect, since all recent matches vote: {', '.join(unused)}")

    @property
    def suffixes(self) -> "NGramDecodingConfig":
        return self


class AutoDecodingConfig(NGramDecodingConfig):
    """What "auto" stands for until the model is open: these suffix drafts, and its MTP head if it has one."""


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig(DecodingConfig):
    """The fields of the methods that have a model or a head. Here the checkpoint gives the method."""

    needs_model: ClassVar[bool] = True

    speculative_model: str | os.PathLike[str] = ""
    suffix_drafts: bool | NGramDecodingConfig | Mapping[str, Any] | None = None
    quantization: str | None = "auto"
    revision: str | None = None
    hf_config_path: str | os.PathLike[str] | None = None
    max_model_len: int | None = None
    allow_tokenizer_mismatch: bool = False
    eagle_choices: Sequence[Sequence[int]] | str | None = None
    use_dynamic_tree: bool = False
    dynamic_tree_max_topK: int | None = None
    eagle3_one_model: bool = True
    eagle3_layers_to_capture: Collection[int | str] | None = None
    rope_theta: float | None = None
    speculative_model_dir: InitVar[str | os.PathLike[str] | None] = None

    def __post_init__(self, speculative_model_dir: str | os.PathLike[str] | None) -> None:
        if speculative_model_dir:
            if self.speculative_model:
                raise ValueError("speculative_model_dir is another name for speculative_model: give only one")
            self._set(speculative_model=speculative_model_dir)
        if not self.speculative_model and self.needs_model:
            raise ValueError("speculative_model is required: give the drafter's Hub id or folder")
        self._check_sizes()
        check_integer("dynamic_tree_max_topK", self.dynamic_tree_max_topK, 1, MAX_TOP_K)
        check_integer("the drafter's max_model_len", self.max_model_len, 2)
        check_number("rope_theta", self.rope_theta, 1, sys.float_info.max)
        check_choice("the drafter's quantization", self.quantization, ("auto", *QUANTIZATIONS, None))
        check_flags(self, "allow_tokenizer_mismatch", "use_dynamic_tree", "eagle3_one_model")
        self._set(eagle3_one_model=self.eagle3_one_model in (True, None))
        self._check_layers()
        self._settle_tree()
        self._check_schedule()
        self._settle_suffixes()

    @property
    def name(self) -> str:
        return str(self.speculative_model or "its MTP head")

    @property
    def suffixes(self) -> NGramDecodingConfig | None:
        if isinstance(self.suffix_drafts, NGramDecodingConfig):
            return self.suffix_drafts
        return _PLAIN_SUFFIXES if (self.is_automatic if self.suffix_drafts is None else self.suffix_drafts) else None

    def tree_shape(self, deepest: int | None = None) -> TreeShape | None:
        """The draft tree's shape, or `None` to leave it to the planner. `deepest` is the drafter's limit, if any."""
        if deepest is not None and (self.max_draft_len or 0) > deepest:
            raise ValueError(f"max_draft_len is {self.max_draft_len}, but {self.name} drafts at most {deepest} tokens")
        if self.dynamic_tree_max_topK and self.max_total_draft_tokens:
            depth = self.max_draft_len or min(_DYNAMIC_DEPTH, deepest or _DYNAMIC_DEPTH)
            return TreeShape.dynamic(depth, self.dynamic_tree_max_topK, self.max_total_draft_tokens)
        if self.eagle_choices is not None:
            return TreeShape.static(sorted_paths(self.eagle_choices))
        return TreeShape.chain(self.max_draft_len) if self.max_draft_len else None

    def _settle_suffixes(self) -> None:
        if isinstance(self.suffix_drafts, Mapping):
            self._set(suffix_drafts=NGramDecodingConfig(**self.suffix_drafts))
        if not isinstance(given := self.suffix_drafts, NGramDecodingConfig | bool | None):
            raise ValueError(f"suffix_drafts must be True, False, an NGramDecodingConfig or a dict; got {given!r:.80}")
        if isinstance(given, NGramDecodingConfig) and (given.max_concurrency or given.draft_len_schedule):
            raise ValueError(
                "max_concurrency and draft_len_schedule apply to all drafts: move them out of suffix_drafts"
            )

    def _check_layers(self) -> None:
        if (layers := self.eagle3_layers_to_capture) is None:
            return
        is_listed = isinstance(layers, list | tuple | set | frozenset) and layers
        if not is_listed or not all(
            layer in NAMED_BOUNDARIES if isinstance(layer, str) else is_integer(layer) and layer >= -1
            for layer in layers
        ):
            raise ValueError(
                "eagle3_layers_to_capture must hold layer numbers from 0, -1, 'embedding' or 'final_norm'; "
                f"got {layers!r:.80}"
            )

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
                warn_caller(f"eagle_choices resets {' and '.join(reset)}")
            self._set(eagle_choices=paths, **sizes)
        elif self.max_total_draft_tokens not in (None, self.max_draft_len):
            raise ValueError(
                "In a chain, max_total_draft_tokens must equal max_draft_len. For a tree, set use_dynamic_tree=True"
            )


class ParallelDraftingConfig(SpeculativeConfig):
    """`parallel_drafting=True` without a method: the checkpoint gives one, and it must be of a parallel head."""


_PLAIN_SUFFIXES = NGramDecodingConfig()
