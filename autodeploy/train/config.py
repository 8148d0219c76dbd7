"""The settings of a training run."""

import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from autodeploy.base.device import chosen_device
from autodeploy.base.validation import KnownKeywords, check_flags, check_integer, check_number, is_integer, plain_number
from autodeploy.factories.drafters.methods.eagle import EAGLE3


@dataclass(frozen=True, kw_only=True)
class TrainConfig(KnownKeywords):
    """`train_head`'s options, with `None` for unset; docs/guide/training.md describes them."""

    prompts: Any = None
    init: str | os.PathLike[str] | None = None
    minutes: float = 60
    own_prompts: float | None = None
    max_data_tokens: int | None = None
    max_answer_tokens: int = 256
    max_seq_len: int | None = None
    skip_bad_rows: bool = False
    layers: Sequence[int] | None = None
    draft_vocab_size: int | None = None
    unroll: int = 4
    epochs: float = 20
    seed: int = 0
    device: Any = None
    overwrite: bool = False
    keep_data: bool = False
    progress: bool = True
    revision: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        self._default_unset_fields()
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, numbers.Real) and not isinstance(value, bool):  # NumPy's cannot be stored as JSON.
                object.__setattr__(self, field.name, plain_number(value))
        object.__setattr__(self, "device", chosen_device(self.device))
        check_number("minutes", self.minutes, 0.01, 1e6)
        check_number("epochs", self.epochs, 0.01, 1e6)
        check_number("own_prompts", self.own_prompts, 0, 1)
        check_integer("max_data_tokens", self.max_data_tokens, 1)
        check_integer("max_answer_tokens", self.max_answer_tokens, 2)
        check_integer("max_seq_len", self.max_seq_len, 8)
        check_integer("draft_vocab_size", self.draft_vocab_size, 2)
        check_integer("unroll", self.unroll, 1, 16)
        check_integer("seed", self.seed, 0, 2**63 - 1)
        check_flags(self, "skip_bad_rows", "overwrite", "keep_data", "progress", "trust_remote_code")
        if self.init is not None and not (isinstance(self.init, str | os.PathLike) and str(self.init)):
            raise ValueError(f"init must be a head's Hub id or folder; got {self.init!r:.80}")
        if self.prompts is None and self.synthetic_fraction < 1:
            raise ValueError("own_prompts below 1 needs prompts, from which the rest would come")
        if self.prompts is not None and self.synthetic_fraction == 1:
            raise ValueError("own_prompts=1 would leave prompts unused: lower it, or drop prompts")

    @property
    def synthetic_fraction(self) -> float:
        """The fraction of the prompts that the target generates itself."""
        if self.own_prompts is not None:
            return float(self.own_prompts)
        return 1.0 if self.prompts is None else 0.0


def captured_layers(name: str, given: Any, depth: int) -> list[int]:
    """Validates the three layers whose outputs a head reads, counted from 0. `name` is the argument's, for errors."""
    if given is None:
        if (boundaries := EAGLE3.default_layers(depth)) is None:
            raise ValueError(f"a model of {depth} layers has no default layers to capture: name three in {name}")
        return [boundary - 1 for boundary in boundaries]
    is_three = isinstance(given, list | tuple) and len(given) == 3
    if not (is_three and all(is_integer(layer) and 0 <= layer < depth for layer in given)):
        raise ValueError(f"{name} must be three layer numbers from 0 to {depth - 1}; got {given!r:.80}")
    return [int(layer) for layer in given]
