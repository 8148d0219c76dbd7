"""TRL's `GRPOTrainer`, with this engine in vLLM's place."""

from collections.abc import Mapping
from typing import Any

import trl

from autodeploy.llm import LLM
from autodeploy.trl.colocated import ColocatedGeneration
from autodeploy.trl.private_trl import Generation, generating_by
from autodeploy.trl.seeds import Seeds
from autodeploy.trl.served import ServedGeneration

_NOT_IN_GENERATION_KWARGS = {
    "seed": "would make a prompt's rollouts equal: set GRPOConfig's",
    "n": "would pair rollouts with the wrong prompts: set GRPOConfig's num_generations",
    "logprobs": "would make TRL take the best token's logprob for the drawn one's",
}


def _check_sampling(settings: Mapping[str, Any]) -> None:
    """Refuses the settings under which a run would go on, and learn from wrong logprobs."""
    given = settings["generation_kwargs"]
    for name in sorted(given.keys() & _NOT_IN_GENERATION_KWARGS.keys()):
        raise ValueError(f"{name!r} in generation_kwargs {_NOT_IN_GENERATION_KWARGS[name]}")
    if settings["return_sampling_mask"] and ((top_k := given.get("top_k", settings["top_k"])) or 0) <= 0:
        raise ValueError(
            f"top_k must be positive, since it bounds the candidates of a truncated draw; got {top_k}. "
            "Or set vllm_importance_sampling_correction=False"
        )


class GRPOTrainer(trl.GRPOTrainer):
    """Takes TRL's arguments, with `use_vllm=True` in its config. `engine_options` are those of a colocated `LLM`."""

    def __init__(self, *args: Any, engine_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        def make_generation(**settings: Any) -> Generation:
            _check_sampling(settings)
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
        if not isinstance(self.vllm_generation, ColocatedGeneration):
            raise AttributeError("only a trainer with vllm_mode='colocate' has an llm: this one's engine is a server's")
        return self.vllm_generation.engine
