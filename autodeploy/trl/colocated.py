"""Rollouts from an engine in the trainer's own process."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch.distributed.fsdp import FSDPModule
from trl.generation.vllm_generation import extract_logprobs

from autodeploy.base.validation import without_none
from autodeploy.core.sampling import SamplingParams
from autodeploy.core.structured_outputs import StructuredOutputsParams
from autodeploy.llm import LLM
from autodeploy.trl.candidates import split_ranked
from autodeploy.trl.private_trl import NO_IMAGES, Generation
from autodeploy.trl.seeds import Seeds

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class ColocatedGeneration(Generation):
    """Each of the trainer's processes has an engine on its own device."""

    def __init__(self, engine_options: Mapping[str, Any], seeds: Seeds, **settings: Any) -> None:
        self._seeds = seeds
        self._engine_options = engine_options
        super().__init__(**settings)

    def start(self) -> None:
        if self.tensor_parallel_size != 1:
            raise ValueError("vllm_tensor_parallel_size must be 1: for several ranks, use vllm_mode='server'")
        device = self.accelerator.device
        dtype = _AUTOCAST_TYPES.get(self.accelerator.mixed_precision, self.model.dtype)
        options = {
            "tokenizer": getattr(self.processing_class, "tokenizer", self.processing_class),
            "device": str(device) if device.type == "cuda" else "cpu",
            "dtype": dtype,
            "logprobs_mode": "processed_logprobs",
        }
        # Under vLLM's names, unless the user has given one of ours.
        limits = {
            ("max_model_len", "max_seq_len"): self.max_model_length,
            ("max_num_seqs", "max_batch_size"): self.max_num_seqs,
            ("gpu_memory_utilization", "kv_cache_config"): self.gpu_memory_utilization,
        }
        options |= {name: value for (name, ours), value in limits.items() if ours not in self._engine_options}
        self.engine = LLM(self._plain_model(dtype), **options | dict(self._engine_options))
        self.tell_context_length(self.engine.config.max_seq_len)
        self._has_weights = True
        self.sleep()

    def sync_weights(self) -> None:
        self.engine.update_weights(self.named_weights())
        self._has_weights = True

    def generate(self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None) -> tuple:
        """The trainer has repeated each prompt `num_generations` times. The prefix cache computes it once."""
        if images and any(images):
            raise ValueError(NO_IMAGES)
        if not self._has_weights:
            self.sync_weights()
        if self.engine.is_sleeping():
            self.engine.wake_up()
        fields = self._sampling_fields()
        params = [SamplingParams(seed=seed, **fields) for seed in self._seeds.draw(len(prompts))]
        with profiler or contextlib.nullcontext():
            results = self.engine.generate([{"prompt_token_ids": ids} for ids in prompts], params)
        completions = [result.outputs[0].token_ids for result in results]
        if self.return_sampling_mask:
            return prompts, completions, *split_ranked(completions, *extract_logprobs(results))
        return prompts, completions, *extract_logprobs(results), None

    def sleep(self) -> None:
        if self.enable_sleep_mode and self._has_weights:
            self.engine.sleep(level=2)
            self._has_weights = False

    def _plain_model(self, dtype: torch.dtype) -> torch.nn.Module:
        """A copy of the policy on the CPU, without the trainer's wrappers, patches, shards and quantisation."""
        base = self.model.get_base_model() if is_peft_model(self.model) else self.model
        config = copy.deepcopy(base.config)
        vars(config).pop("quantization_config", None)
        # FSDP gives a model a subclass of its own.
        kind: Any = next(kind for kind in type(base).__mro__ if not issubclass(kind, FSDPModule))
        model = kind.from_pretrained(None, config=config, state_dict=self.weights_on_cpu(), dtype=dtype)
        model.generation_config, model.name_or_path = base.generation_config, base.name_or_path
        return model

    def _sampling_fields(self) -> dict[str, Any]:
        names = "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logprobs"
        fields = without_none({name: getattr(self, name) for name in names})
        fields |= {"max_tokens": self.max_completion_length, **self.generation_kwargs}
        if self.return_sampling_mask:
            fields["logprobs"] = fields["top_k"]
        if self.structured_outputs_regex is not None:
            fields["structured_outputs"] = StructuredOutputsParams(regex=self.structured_outputs_regex)
        return fields
