"""A request's settings."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from autodeploy.core.validation import KnownKeywords, check_flags, check_integer, check_number, is_integer


@dataclass(kw_only=True)
class SamplingParams(KnownKeywords):
    """vLLM's field names, with `None` for unset. Decoding is greedy; settings that would sample are refused.

    `max_tokens=None` runs to the engine's `max_seq_len`. `logprobs=k` returns the k best tokens at each
    position, and -1 all of them. `speculate=False` turns drafting off for this request, and `trace=True`
    records each verified tree.
    """

    max_tokens: int | None = 256
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] | None = None
    logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    speculate: bool = True
    trace: bool = False

    def __post_init__(self) -> None:
        check_integer("max_tokens", self.max_tokens, 1)
        check_number("temperature", self.temperature, 0, math.inf)
        check_number("top_p", self.top_p, 0, 1)
        check_integer("top_k", self.top_k, -1)
        check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        check_integer("logprobs", self.logprobs, -1)
        flags = [field for field in dataclasses.fields(self) if field.type is bool]
        for flag in flags:
            check_flags(self, flag.name)
            if getattr(self, flag.name) is None:
                setattr(self, flag.name, flag.default)
        if self.stop_token_ids is not None:
            if not isinstance(self.stop_token_ids, list | tuple | set) or not all(map(is_integer, self.stop_token_ids)):
                raise ValueError(f"stop_token_ids must be a list of integers; got {self.stop_token_ids!r}")
            self.stop_token_ids = list(self.stop_token_ids)
        given = [name for name in ("temperature", "top_p", "top_k") if getattr(self, name) is not None]
        if given and not (self.temperature == 0 or self.top_p == 0 or self.top_k == 1):
            raise ValueError(
                f"{given[0]}={getattr(self, given[0])} asks for sampling, and this version decodes greedily: "
                "leave it unset, or set temperature=0"
            )
