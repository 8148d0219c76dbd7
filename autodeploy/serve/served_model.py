"""What a server must know of an engine's options."""

from typing import NamedTuple, Self

from autodeploy.core.generation_config import GenerationConfig
from autodeploy.llm import LLM


class ServedModel(NamedTuple):
    name: str
    max_batch_size: int
    has_public_pool: bool  # Of suffix drafts.
    generation: GenerationConfig

    @classmethod
    def of(cls, llm: LLM) -> Self:
        speculation = llm.config.speculative_config
        suffixes = speculation.suffixes if speculation else None
        has_public_pool = bool(suffixes and suffixes.is_public_pool)
        return cls(str(llm.config.model), llm.config.max_batch_size, has_public_pool, llm._generation_config)
