"""What a training run needs of its target."""

import functools
import hashlib
import os

import torch
from torch import Tensor

from autodeploy.core import device
from autodeploy.core.config import EngineConfig, KvCacheConfig
from autodeploy.core.interfaces import FINAL_NORM
from autodeploy.factories.causal_lm import CausalLMFactory
from autodeploy.factories.tokenizer import load_tokenizer
from autodeploy.train.config import TrainConfig, captured_layers
from autodeploy.train.recorder import Recorder

_USUAL_LENGTH = 2048
_SMALLEST_DRAFT_VOCABULARY = 6144


class Teacher:
    """Labels are stored as the state after the final norm, from which the output layer gives the logits."""

    def __init__(self, model: str | os.PathLike[str], config: TrainConfig) -> None:
        self.target = target = CausalLMFactory(
            model, revision=config.revision, trust_remote_code=config.trust_remote_code
        )
        self.tokenizer = load_tokenizer(target.folder, trust_remote_code=config.trust_remote_code)
        self._device_name, self.device = config.device, device.torch_device(config.device)
        self.stop_ids = target.stop_ids(self.tokenizer)
        self.layers = sorted(captured_layers("layers", config.layers, target.layout.layers))
        if len(set(self.layers)) < 3:
            raise ValueError(f"layers must be three different ones; got {self.layers}")
        self.max_seq_len = config.max_seq_len or min(_USUAL_LENGTH, target.max_positions)
        usual = min(max(target.vocab_size // 8, _SMALLEST_DRAFT_VOCABULARY), target.vocab_size)
        self.draft_vocab_size = config.draft_vocab_size or usual
        for name, limit in (("max_seq_len", target.max_positions), ("draft_vocab_size", target.vocab_size)):
            if getattr(self, name) > limit:
                raise ValueError(f"{name} is {getattr(self, name)}, but {target.name} has only {limit}")

    @property
    def chats(self) -> bool:
        return bool(getattr(self.tokenizer, "chat_template", None))

    def fingerprint(self) -> str:
        """Tells checkpoints apart by the start of each tensor, wherever their files lie."""
        digest, checkpoint = hashlib.sha256(), self.target.checkpoint
        for key, entry in sorted(checkpoint.entries.items()) if checkpoint else ():
            start = checkpoint.read(key).flatten()[:256].double()  # type: ignore[union-attr]
            digest.update(f"{key} {entry.shape}".encode() + start.numpy().tobytes())
        return digest.hexdigest()

    def recorder(self) -> Recorder:
        """Its states are the head's features, then the final state."""
        cache = KvCacheConfig(tokens_per_block=8)  # Small pages let prompts that it writes share their opening.
        config = EngineConfig(
            self.target.name, device=self._device_name, max_seq_len=self.max_seq_len, kv_cache_config=cache
        )
        return Recorder(config, self.target, (*(layer + 1 for layer in self.layers), FINAL_NORM))

    @functools.cached_property
    def embedding(self) -> Tensor:
        return self._read(self.target.layout.embedding)

    @functools.cached_property
    def output(self) -> tuple[Tensor, Tensor]:
        """The output layer's weight and bias."""
        layout = self.target.layout
        weight = self.embedding if layout.output == layout.embedding else self._read(layout.output)
        return weight, self._read(layout.output_bias) if layout.output_bias else torch.zeros(len(weight))

    def forget_weights(self) -> None:
        for name in ("embedding", "output"):
            vars(self).pop(name, None)

    def logit_scale(self, recorder: Recorder) -> float:
        """Some models scale or cap what their output layer gives. This is the slope among the best tokens."""
        recording = recorder.start([1, 0, 1], max_tokens=1, logprobs=min(16, self.target.vocab_size))
        [ranking], (weight, bias) = recording.wait().rankings, self.output
        raw = weight[list(ranking)] @ recording.states()[-1, -weight.shape[1] :] + bias[list(ranking)]
        raw, logprobs = raw - raw.mean(), torch.tensor([logprob for logprob, _ in ranking.values()])
        slope = float(raw @ (logprobs - logprobs.mean()) / (raw @ raw))
        return float(f"{slope:.3g}") if slope > 0 else 1.0

    def _read(self, name: str) -> Tensor:
        return self.target.weights.read(name).to(torch.float32, copy=True)
