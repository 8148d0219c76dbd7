"""TRL's `GRPOTrainer`, with this engine in vLLM's place."""

from collections.abc import Mapping
from typing import Any

import trl

from autodeploy.llm import LLM
from autodeploy.trl.colocated import ColocatedGeneration
from autodeploy.trl.private_trl import Generation, generating_by
from autodeploy.trl.seeds import Seeds
from autodeploy.trl.served import ServedGeneration


class GRPOTrainer(trl.GRPOTrainer):
    """Takes TRL's arguments, with `use_vllm=True` in its config. `engine_options` are those of a colocated `LLM`."""

    def __init__(self, *args: Any, engine_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        def make_generation(**settings: Any) -> Generation:
            if "seed" in settings["generation_kwargs"]:
                raise ValueError("a seed in generation_kwargs would make a prompt's rollouts equal: set GRPOConfig's")
            if settings["mode"] == "colocate":
                return ColocatedGeneration(engine_options or {}, Seeds(self), **settings)
            if settings["mode"] != "server":
                raise ValueError(f"vllm_mode must be 'colocate' or 'server'; got {settings['mode']!r}")
            if engine_options:
                raise ValueError("engine_options are for vllm_mode='colocate': give a server its flags instead")
            return ServedGeneration(Seeds(self), **settings)

        with generating_by(make_generation):
            super().__init__(*args, **kwargs)
        if not self.use_vllm:
            raise ValueError("set use_vllm=True in GRPOConfig, or TRL takes no rollouts from an engine")

    @property
    def llm(self) -> LLM:
        """The colocated engine, for its metrics or for a new drafter."""
        return self.vllm_generation.engine
