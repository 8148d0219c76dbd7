"""Computes an image's embeddings by running a vision-language model in transformers, up to its decoder."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.factories.target.hollow import StreamWeights
from autodeploy.kernels.private_torch import remove_forward_hooks
from autodeploy.kernels.quantized_tensor import as_plain


class _DecoderReached(Exception):
    """Stops the forward pass at the decoder, and carries the decoder's arguments."""


class NeedsMoreThanEmbeddings(ValueError):
    """Images reach the decoder in a way that the compiled one cannot take."""

    def __init__(self, way: str) -> None:
        super().__init__(f"they reach its decoder through {way}")


def _stop(_: torch.nn.Module, args: Any, kwargs: Any) -> None:
    raise _DecoderReached(args, kwargs)


def _is_plain(name: str, given: Any, length: int) -> bool:
    """Whether a decoder argument describes nothing but a plain causal sequence."""
    if not isinstance(given, torch.Tensor | dict | list | tuple):
        return True
    if name == "position_ids":
        return isinstance(given, torch.Tensor) and given.tolist() == [list(range(length))]
    return name == "attention_mask" and isinstance(given, torch.Tensor) and given.tolist() == [[1] * length]


def _up_to_decoder(target: CausalLMFactory) -> tuple[Any, dict[torch.Tensor, str]]:
    """A hollow model. Text is embedded as zeros, which shows whether anything modifies it before the decoder."""
    model, names = target.hollow_model()
    if not hasattr(embedding := model.get_input_embeddings(), "embedding_dim"):
        raise NeedsMoreThanEmbeddings(f"a {type(embedding).__name__}, in place of its embedding")
    remove_forward_hooks(embedding)  # An adapter's branch, which the engine adds to the text.
    embedding.forward = lambda ids: torch.zeros(*ids.shape, embedding.embedding_dim)
    model.get_decoder().register_forward_pre_hook(_stop, with_kwargs=True)
    return model, names


@torch.no_grad()
def _decoder_input(model: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
    """The embedding of each token of the processor's `inputs`."""
    args, kwargs = (), {}
    try:
        model(**inputs, use_cache=False)
    except _DecoderReached as reached:
        args, kwargs = reached.args
    states = kwargs.pop("inputs_embeds", None)
    unusual = [name for name, given in kwargs.items() if not _is_plain(name, given, inputs["input_ids"].shape[1])]
    if args or unusual or states is None:
        raise NeedsMoreThanEmbeddings(", ".join(unusual) or "more than their own tokens")
    return states[0]


def rehearse(target: CausalLMFactory, make_inputs: Callable[[], Mapping[str, Any]]) -> None:
    """A run without weights, which skips every layer. That is enough for it to raise `NeedsMoreThanEmbeddings`."""
    model, _ = _up_to_decoder(target)
    for layers in (module for module in model.modules() if isinstance(module, torch.nn.ModuleList)):
        for layer in layers:
            layer.forward = lambda hidden_states, *args, **kwargs: hidden_states
    _decoder_input(model, make_inputs())


class Tower:
    """All of a model that comes before its decoder, with a copy of those weights. Threads may run it together."""

    def __init__(self, target: CausalLMFactory) -> None:
        self._model, self._names = _up_to_decoder(target)
        self._image_token = target.image_token
        embedding = self._model.get_input_embeddings()
        self.bytes_per_token: int = embedding.embedding_dim * torch.float32.itemsize
        compiled = [embedding, self._model.get_decoder(), self._model.get_output_embeddings()]
        present = [part for part in compiled if part is not None]
        in_engine = {tensor for part in present for tensor in part.state_dict(keep_vars=True).values()}
        held = [name for placeholder, name in self._names.items() if placeholder not in in_engine]
        self.weights = {name: as_plain(target.weights.read(name)).clone() for name in held}

    def embeddings(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        """Those of the image's tokens, among the processor's `inputs` for one image."""
        with StreamWeights(self._names, self._read):
            states = _decoder_input(self._model, inputs)
        is_image = inputs["input_ids"][0] == self._image_token
        if states[~is_image].any():
            raise NeedsMoreThanEmbeddings("more than their own tokens")
        return states[is_image].float()

    def _read(self, name: str) -> torch.Tensor:
        if name not in self.weights:
            raise NeedsMoreThanEmbeddings(f"its own weight {name}")
        return self.weights[name]
