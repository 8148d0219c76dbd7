"""Rollouts from `autodeploy serve`, which reads each step's weights from the trainer's folder."""

import functools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

from accelerate.utils import broadcast_object_list, is_peft_model
from safetensors.torch import save_file
from trl.generation.vllm_client import VLLMClient
from trl.generation.vllm_generation import select_adapter_sync

from autodeploy.base.errors import warn_caller
from autodeploy.trl.candidates import split_ranked
from autodeploy.trl.private_trl import NO_IMAGES, Generation
from autodeploy.trl.seeds import Seeds

_REQUESTS_AT_ONCE = 64  # TRL's client keeps this many connections.


class _Client(VLLMClient):
    def __init__(self, seeds: Seeds, **settings: Any) -> None:
        super().__init__(**settings)
        self._seeds = seeds

    def get_server_info(self) -> dict[str, Any]:
        """`generate` finds each draw's candidates from logprobs, if those are processed."""
        server = super().get_server_info()
        model = server["model_config"]
        model["return_sampling_mask"] = model["logprobs_mode"] == "processed_logprobs"
        return server

    def our_server_info(self, field: str) -> int:
        """One of the fields that vLLM's lacks."""
        return self.session.get(f"{self.base_url}/server_info").json()[field]

    def image_features(self, *_: Any) -> NoReturn:
        raise ValueError(NO_IMAGES)

    def generate(
        self, prompts: list[list[int]], generation_kwargs: dict[str, Any], return_sampling_mask: bool, **settings: Any
    ) -> dict[str, Any]:
        """Each prompt has its own seed, so that a run can be repeated. No more go at once than the server holds."""
        if return_sampling_mask:
            settings["logprobs"] = (settings | generation_kwargs)["top_k"]
        generate = functools.partial(super().generate, **settings)

        def sample(prompt: list[int], seed: int) -> dict[str, Any]:
            return generate([prompt], generation_kwargs=generation_kwargs | {"seed": seed})

        room = self.our_server_info("max_samples") // settings["n"]
        with ThreadPoolExecutor(min(max(room, 1), _REQUESTS_AT_ONCE)) as pool:
            answers = list(pool.map(sample, prompts, self._seeds.draw(len(prompts))))
        joined = {name: [row for answer in answers for row in answer[name]] for name in answers[0]}
        if return_sampling_mask:
            split = split_ranked(joined["completion_ids"], joined["logprobs"], joined["logprob_token_ids"])
            joined["logprobs"], joined["logprob_token_ids"], joined["sampling_mask"] = split
        return joined

    def update_weights_from(self, folder: str) -> None:
        reply = self.session.post(f"{self.base_url}/update_weights_from_disk", json={"model_path": folder})
        if not reply.ok:
            raise RuntimeError(f"The server refused the new weights, with status {reply.status_code}: {reply.text}")


class ServedGeneration(Generation):
    """The main process talks to the server. TRL's own code gathers the prompts, and publishes LoRA adapters."""

    def __init__(self, seeds: Seeds, **settings: Any) -> None:
        self._seeds = seeds
        self._output_folder = Path(settings["lora_sync_output_dir"]).absolute()
        super().__init__(**settings)

    def start(self) -> None:
        outcome: bool | Exception = False
        try:
            outcome = self.accelerator.is_main_process and self._connect()
        except Exception as error:  # Every process raises it, so that none is left waiting.
            outcome = error
        [outcome] = broadcast_object_list([outcome])
        if isinstance(outcome, Exception):
            raise outcome
        self.lora_sync = outcome

    def sync_weights(self) -> None:
        if self.lora_sync:
            super().sync_weights()
        elif self.accelerator.is_main_process:
            self._send_checkpoint()
        else:
            for _ in self.named_weights():  # Gathering shards takes every process.
                pass

    def _connect(self) -> bool:
        """Returns whether the server will be sent an adapter, in place of all the weights."""
        url = self.server_base_url or f"http://{self.server_host}:{self.server_port}"
        self.vllm_client = _Client(self._seeds, base_url=url, connection_timeout=self.server_timeout)
        server = self.vllm_client.get_server_info()
        sends_adapter = is_peft_model(self.model) and select_adapter_sync(server, self.model, max_staleness=0)
        if sends_adapter and self.vllm_client.our_server_info("weights_version"):
            warn_caller(
                "The server's weights have been updated since it started, and only the adapter will be sent. Unless "
                "they are this model's base, restart the server, or the rollouts will be those of another model."
            )
        return sends_adapter

    def _send_checkpoint(self) -> None:
        self._output_folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".policy-", dir=self._output_folder) as folder:
            save_file(self.weights_on_cpu(), Path(folder, "model.safetensors"))
            self.vllm_client.update_weights_from(folder)
