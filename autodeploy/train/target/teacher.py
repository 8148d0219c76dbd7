"""The target model of a training run."""

import functools
import hashlib
import os

import torch
from torch import Tensor

from autodeploy.base import device
from autodeploy.compiler.recorder import Recorder
from autodeploy.core.config import EngineConfig, KvCacheConfig
from autodeploy.core.interfaces import FINAL_NORM
from autodeploy.factories.target.models import open_model
from autodeploy.kernels.quantized_tensor import QuantizedTensor
from autodeploy.text.prompts import PromptEncoder
from autodeploy.train.config import TrainConfig, captured_layers
from autodeploy.train.initial_head import InitialHead

_DEFAULT_MAX_SEQ_LEN = 2048
_MIN_DRAFT_VOCAB_SIZE = 6144


class Teacher:
    """The target, with its tokenizer and the run's settings that depend on it.

    Labels are stored as the hidden state after the final norm, from which the LM head gives the logits.
    """

    def __init__(self, model: str | os.PathLike[str], config: TrainConfig) -> None:
        self.target = target = open_model(model, revision=config.revision, trust_remote_code=config.trust_remote_code)
        if target.adapter_map and any(f"{name}.weight" in target.layout for name in target.adapter_map.branches):
            raise ValueError(
                f"{model} adapts the embedding or the LM head, which training reads whole: merge it with PEFT first"
            )
        self.tokenizer = target.load_tokenizer()
        self._device_name = config.device
        self.device = device.torch_device(config.device)
        self.stop_ids = target.stop_ids(self.tokenizer)
        self.init = None if config.init is None else InitialHead(config.init, target, self.tokenizer)
        if self.init and config.layers is None:
            self.layers = self.init.layers
        else:
            self.layers = sorted(captured_layers("layers", config.layers, target.layout.layers))
        if len(set(self.layers)) < 3:
            raise ValueError(f"layers must be three different ones; got {self.layers}")
        self.max_seq_len = config.max_seq_len or min(_DEFAULT_MAX_SEQ_LEN, target.max_positions)
        self.encoder = PromptEncoder(self.tokenizer, target.vocab_size, self.max_seq_len)
        self.has_chat_template = self.encoder.chat_formats.has_template
        default_size = min(max(target.vocab_size // 8, _MIN_DRAFT_VOCAB_SIZE), target.vocab_size)
        if self.init:
            default_size = self.init.config.draft_vocab_size
        self.draft_vocab_size = config.draft_vocab_size or default_size
        limits = {"max_seq_len": target.max_positions, "draft_vocab_size": max(target.vocab_size, default_size)}
        for name, limit in limits.items():
            if getattr(self, name) > limit:
                raise ValueError(f"{name} is {getattr(self, name)}, but {target.name} has only {limit}")
        if self.init:
            for name, kept in (("layers", self.init.layers), ("draft_vocab_size", default_size)):
                if getattr(self, name) != kept:
                    raise ValueError(f"{name} is {getattr(self, name)}, but init keeps its own, {kept}: leave it out")

    def fingerprint(self) -> str:
        """A hash of the first values of each tensor, which identifies the checkpoint wherever its files lie."""
        digest = hashlib.sha256()
        adapter = self.target.adapter
        for checkpoint in filter(None, (self.target.checkpoint, adapter.checkpoint if adapter else None)):
            for key, entry in sorted(checkpoint.entries.items()):
                tensor = checkpoint.read(key)
                if isinstance(tensor, QuantizedTensor):  # Only its first row is dequantised.
                    tensor = tensor.movedim(tensor.input_dim, -1).flatten(0, -2)[0]
                start = tensor.flatten()[:256].double()
                digest.update(f"{key} {entry.shape}".encode() + start.numpy().tobytes())
        return digest.hexdigest()

    def recorder(self) -> Recorder:
        """An engine that records each token's auxiliary hidden states, followed by its final hidden state."""
        cache = KvCacheConfig(tokens_per_block=8)  # Small pages let generated prompts share their prefix.
        config = EngineConfig(
            self.target.name, device=self._device_name, max_seq_len=self.max_seq_len, kv_cache_config=cache
        )
        return Recorder(config, self.target, (*(layer + 1 for layer in self.layers), FINAL_NORM))

    @functools.cached_property
    def embedding(self) -> Tensor:
        return self._read(self.target.layout.embedding)

    @functools.cached_property
    def lm_head(self) -> tuple[Tensor, Tensor]:
        """The LM head's weight and bias."""
        layout = self.target.layout
        weight = self.embedding if layout.output == layout.embedding else self._read(layout.output)
        return weight, self._read(layout.output_bias) if layout.output_bias else torch.zeros(len(weight))

    def free_weights(self) -> None:
        for name in ("embedding", "lm_head"):
            vars(self).pop(name, None)

    def logit_scale(self, recorder: Recorder) -> float:
        """The slope from the LM head's output to the model's logits, fitted on the top tokens.

        Some models scale or soft-cap their logits.
        """
        recording = recorder.start([1, 0, 1], max_tokens=1, logprobs=min(16, self.target.vocab_size))
        [top_logprobs] = recording.wait().logprobs or []
        weight, bias = self.lm_head
        raw = weight[list(top_logprobs)] @ recording.states()[-1, -weight.shape[1] :] + bias[list(top_logprobs)]
        raw = raw - raw.mean()
        logprobs = torch.tensor([logprob for logprob, _ in top_logprobs.values()])
        slope = float(raw @ (logprobs - logprobs.mean()) / (raw @ raw))
        return float(f"{slope:.3g}") if slope > 0 else 1.0

    def _read(self, name: str) -> Tensor:
        return self.target.weights.read(name).to(torch.float32, copy=True)
