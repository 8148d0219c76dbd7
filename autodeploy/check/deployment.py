"""A model with its engine's options: what is checked. Checks open one engine at a time, so that a model fits once."""

import dataclasses
import functools
import os
import random
from collections.abc import Mapping
from typing import Any

import torch

from autodeploy.base.ambient import compiling
from autodeploy.compat.options import engine_config
from autodeploy.compiler.build import open_drafter, open_target, open_tokenizer
from autodeploy.compiler.recorder import Recorder
from autodeploy.core.config import EngineConfig
from autodeploy.core.interfaces import Drafter
from autodeploy.core.speculative import DecodingConfig, SpeculativeConfig
from autodeploy.factories.checkpoint import hub
from autodeploy.factories.drafters.methods.mtp.drafter import settle_auto
from autodeploy.llm import LLM
from autodeploy.text.prompts import PromptEncoder
from autodeploy.transforms.settings import Pipeline

Model = str | os.PathLike[str] | torch.nn.Module
_CHAIN_LENGTH = 4
_TREE_FIELDS = "max_total_draft_tokens", "max_concurrency", "draft_len_schedule"
_DRAFTERS_TREE_FIELDS = "eagle_choices", "dynamic_tree_max_topK"


def _resolved(config: EngineConfig) -> EngineConfig:
    """Asks the Hub once, so that every engine has the same files."""

    def resolved(name: str | os.PathLike[str], revision: str | None) -> hub.Resolved:
        weights = not config.skip_loading_weights
        return hub.Resolved(
            str(name), hub.resolve(name, revision=revision, weights=weights, code=config.trust_remote_code)
        )

    if not isinstance(config.model, torch.nn.Module):
        config = dataclasses.replace(config, model=resolved(config.model, config.revision))
    if isinstance(speculation := config.speculative_config, SpeculativeConfig) and speculation.speculative_model:
        drafter = resolved(speculation.speculative_model, speculation.revision)
        config = dataclasses.replace(
            config, speculative_config=dataclasses.replace(speculation, speculative_model=drafter)
        )
    return config


class Deployment:
    """`options` are `LLM`'s. Their `seed` also fixes the tokens that the checks make up."""

    @compiling()
    def __init__(self, model: Model, options: Mapping[str, Any]) -> None:
        config = engine_config(model, options)
        Pipeline(config.transforms)  # Refuses wrong settings now.
        if config.world_size > 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ValueError("a check starts its own ranks for world_size: run it without torchrun")
        config = _resolved(config)
        self.target = open_target(config)
        self.config = settle_auto(config, self.target)
        self.tokenizer = open_tokenizer(config, self.target)
        open_drafter(dataclasses.replace(config, speculative_config=None), self.target, None)  # As for max_seq_len.
        self.seed = config.seed or 0
        self.max_seq_len = config.max_seq_len or self.target.max_positions
        self.encoder = PromptEncoder(self.tokenizer, self.target.vocab_size, self.max_seq_len, None)

    @functools.cached_property
    def drafter(self) -> Drafter | None:
        """It has no graphs, and has loaded nothing."""
        with compiling():
            return open_drafter(self.config, self.target, self.tokenizer)

    def transforms(self, *, check: bool) -> dict[str, Any]:
        """The user's, with or without the check that ends compilation."""
        given: Any = self.config.transforms
        return {**(given or {}), "check": check}

    def go_on_unchecked(self) -> None:
        """Lets later engines start, although their logits are known to be wrong."""
        self.config = dataclasses.replace(self.config, transforms=self.transforms(check=False))

    def open(self, **changes: Any) -> LLM:
        config = dataclasses.replace(self.config, **changes)
        options = {field.name: getattr(config, field.name) for field in dataclasses.fields(EngineConfig)}
        return LLM(options.pop("model"), **options)

    def hidden_states(self, texts: list[list[int]], boundaries: tuple[int, ...]) -> list[torch.Tensor]:
        """What the engine captures at each token of each text, in float32."""
        config = dataclasses.replace(self.config, speculative_config=None, transforms=self.transforms(check=False))
        recorder = Recorder(config, self.target, boundaries)
        try:
            recordings = [recorder.start(tokens, max_tokens=1) for tokens in texts]
            return [recording.states().float() for recording in recordings]
        finally:
            recorder.stop()

    def chain(self) -> DecodingConfig:
        """Its drafts as a chain of a fixed length, which no timer can switch off and no suffix drafts can help."""
        speculation = self.config.speculative_config
        assert speculation is not None
        fields: dict[str, Any] = dict.fromkeys(_TREE_FIELDS)
        if isinstance(speculation, SpeculativeConfig):
            fields |= dict.fromkeys(_DRAFTERS_TREE_FIELDS) | {"use_dynamic_tree": False, "suffix_drafts": False}
        length = speculation.max_draft_len or min(_CHAIN_LENGTH, self.drafter.shape.depth if self.drafter else 32)
        return dataclasses.replace(speculation, max_draft_len=length, **fields)

    def random_ids(self, count: int, purpose: object) -> list[int]:
        generator = random.Random(f"{self.seed} {purpose}")
        return [generator.randrange(self.target.vocab_size) for _ in range(count)]
