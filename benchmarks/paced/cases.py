"""The loads that are measured, and the share of time for which each should keep the device busy."""

import dataclasses
import random
from collections.abc import Iterator
from typing import Any

from benchmarks.paced.model import FIRST_MERGED, Model

_MAX_SEQ_LEN = 2048
_LINE = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "count": {"type": "integer"}, "is_gift": {"type": "boolean"}},
    "required": ["name", "count", "is_gift"],
    "additionalProperties": False,
}
_ORDER = {
    "type": "object",
    "properties": {
        "customer": {"type": "string"},
        "status": {"enum": ["open", "paid", "shipped"]},
        "lines": {"type": "array", "items": _LINE, "minItems": 4},
        "note": {"type": "string"},
    },
    "required": ["customer", "status", "lines", "note"],
    "additionalProperties": False,
}


@dataclasses.dataclass(frozen=True)
class Case:
    """Each of its clients sends its next request as soon as the last has ended."""

    title: str
    step_seconds: float
    clients: int
    target: float | None
    drafting: Any = None  # A `speculative_config`. A dict gets the head as its model.
    prompt_tokens: tuple[int, int] = (32, 128)
    answer_tokens: tuple[int, int] = (100, 300)
    json_schema: dict[str, Any] | None = None
    is_served: bool = False

    def engine_options(self, model: Model) -> dict[str, Any]:
        drafting = self.drafting | {"model": str(model.head)} if isinstance(self.drafting, dict) else self.drafting
        options = {"device": "cuda", "skip_loading_weights": True, "transforms": {"check": False}}
        return options | {"speculative_config": drafting, "max_batch_size": self.clients, "max_seq_len": _MAX_SEQ_LEN}

    def requests(self, model: Model, client: int) -> Iterator[tuple[list[int], dict[str, Any]]]:
        """A client's prompts and sampling parameters. Its first answer is cut short, as if it had begun earlier."""
        rng = random.Random(client)
        max_tokens = rng.randint(1, self.answer_tokens[1])
        ending = {"json_schema": self.json_schema} if self.json_schema else {"ignore_eos": True}
        while True:
            prompt = rng.choices(range(FIRST_MERGED, model.vocab_size), k=rng.randint(*self.prompt_tokens))
            yield prompt, {"max_tokens": max_tokens, "temperature": 1.0, "seed": rng.getrandbits(60), **ending}
            max_tokens = rng.randint(*self.answer_tokens)


_ALONE = Case("Batch 1, plain", 0.0025, 1, 0.95, answer_tokens=(500, 1000))
_HEAD = {"method": "eagle3"}
_CHAIN = _HEAD | {"max_draft_len": 3, "suffix_drafts": False}
CASES = {
    "plain": _ALONE,
    "auto": dataclasses.replace(_ALONE, title='Batch 1, "auto"', drafting="auto"),
    "planner": dataclasses.replace(_ALONE, title="Batch 1, a head under the planner", drafting=_HEAD),
    "chain": dataclasses.replace(_ALONE, title="Batch 1, a head's chain of 3", drafting=_CHAIN, target=None),
    "churn": Case("Batch 256, joining and ending", 0.007, 256, 0.9),
    "served": Case("64 served streams", 0.007, 64, 0.85, is_served=True),
    "schemas": Case("64 requests with a JSON schema", 0.007, 64, 0.85, json_schema=_ORDER),
}
