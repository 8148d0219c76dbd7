"""Every private name of TRL that we use. Each fails by name if it is missing."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from unittest import mock

import torch
from trl.generation.vllm_generation import VLLMGeneration

NO_IMAGES = "rollouts cannot have images, since the engine takes those only in a chat"


class Generation(VLLMGeneration, abc.ABC):
    """What TRL's trainers ask for rollouts, without vLLM. Its attributes are the trainer's settings."""

    @abc.abstractmethod
    def start(self) -> None:
        """Starts an engine, or connects to one."""

    def named_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The model as a checkpoint, with shards gathered and adapters merged. Every process must read all of it."""
        return self._iter_named_params()

    def weights_on_cpu(self) -> dict[str, torch.Tensor]:
        """Copies, since a gathered weight lasts only until the next one is read."""
        return {name: weight.detach().to("cpu", copy=True).contiguous() for name, weight in self.named_weights()}

    def tell_context_length(self, length: int | None) -> None:
        """The trainer's loop over tool calls looks for it in vLLM's engine."""
        self.llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=SimpleNamespace(max_model_len=length)))

    def _init_vllm(self) -> None:
        self.start()
        self.accelerator.wait_for_everyone()


@contextlib.contextmanager
def generating_by(make_generation: Callable[..., Generation]) -> Iterator[None]:
    """A trainer that is made within this takes its rollouts from there. TRL has no argument for that."""
    with (
        mock.patch("trl.trainer.grpo_trainer.VLLMGeneration", make_generation),
        mock.patch("trl.trainer.grpo_trainer.is_vllm_available", return_value=True),
        mock.patch("trl.generation.vllm_client.is_vllm_available", return_value=True),
    ):
        yield
