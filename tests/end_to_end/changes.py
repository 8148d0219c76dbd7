"""What the property test does to an engine's weights while its requests are running. Each change ends as it began."""

import itertools

import torch
import transformers
from safetensors.torch import load_file

from autodeploy import LoRARequest
from tests.adapters import save_adapter
from tests.factories.checkpoint.quantized.originals import DATA
from tests.models import outcome


def _float_twin(model):
    """Something of the model's shape that PEFT can adapt."""
    if not model.is_relative_to(DATA):
        return model
    if model.is_dir():
        config = transformers.AutoConfig.from_pretrained(model)
    else:
        config = transformers.AutoConfig.from_pretrained(model.parent, gguf_file=model.name)
    vars(config).pop("quantization_config", None)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def save_adapters(model, folder):
    """Three, of different ranks. The last is a DoRA, whose gains follow the base's weights."""
    twin = _float_twin(model)
    kinds = {"thin": {"rank": 2}, "wide": {"rank": 8, "use_rslora": True}, "dora": {"rank": 3, "use_dora": True}}
    for seed, (name, options) in enumerate(kinds.items()):
        save_adapter(twin, folder / name, seed=seed, **options)
    return [LoRARequest(name, 1, folder / name) for name in kinds]


class WeightChanges:
    def __init__(self, llm, model, drafter):
        self._llm, self._model, self._drafter = llm, model, drafter
        turns = self._other_weights, self._light_sleep, self._same_drafter, self._deep_sleep, self._other_weights
        self.num_changed = 0  # The answers that other weights have changed.
        self._turns = itertools.cycle(turns)

    def make_next(self, requests):
        """`requests` are those that are running, each with its adapter and its solo run."""
        next(self._turns)(requests)

    def _other_weights(self, requests):
        """Fills the caches from other weights, under the same prompts. Only some tensors are given."""
        if not self._model.is_dir():
            self._llm.update_weights(self._model)
            return
        stored = load_file(self._model / "model.safetensors")
        floats = {name: tensor for name, tensor in stored.items() if "norm" in name or "embed" in name}
        self._llm.update_weights((name, -tensor) for name, tensor in floats.items())
        for request, adapter, solo in requests:
            [result] = self._llm.generate(*request, **adapter)
            assert result.weights_version == self._llm.weights_version
            self.num_changed += outcome(result) != outcome(solo)
        self._llm.update_weights(floats)

    def _light_sleep(self, _):
        self._llm.sleep(1)
        self._llm.wake_up()

    def _same_drafter(self, _):
        if self._drafter:
            self._llm.update_weights(self._drafter, drafter=True)

    def _deep_sleep(self, _):
        self._llm.sleep(2)
        self._llm.wake_up(["weights"])
        self._llm.update_weights(self._model)
        self._llm.wake_up(["kv_cache"])
