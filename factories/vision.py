"""Computes image embeddings by running a model's processor and vision tower in transformers, up to the decoder."""

import functools
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from autodeploy.core.ambient import plain_torch
from autodeploy.core.chat.control_tokens import leading_tokens, marked
from autodeploy.core.errors import CheckpointError, UnsupportedModelError, summary
from autodeploy.core.images import PromptImage
from autodeploy.core.threads import one_thread
from autodeploy.factories import hub
from autodeploy.factories.causal_lm import CausalLMFactory
from autodeploy.factories.hollow import StreamWeights

_SETTINGS = ("processor_config.json", "preprocessor_config.json")
_MAX_CACHED_IMAGES = 8  # Each turn of a conversation brings the earlier ones again.


class _DecoderReached(Exception):
    """Stops the forward pass at the decoder, and carries the decoder's arguments."""

    pass


def _stop(_: torch.nn.Module, args: Any, kwargs: Any) -> None:
    raise _DecoderReached(args, kwargs)


def _is_plain(name: str, given: Any, length: int) -> bool:
    """Whether a decoder argument describes nothing but a plain causal sequence."""
    if not isinstance(given, torch.Tensor | dict | list | tuple):
        return True
    if name == "position_ids":
        return isinstance(given, torch.Tensor) and given.tolist() == [list(range(length))]
    return name == "attention_mask" and isinstance(given, torch.Tensor) and given.tolist() == [[1] * length]


class Vision:
    """The `ImageReader` of a vision-language model.

    Each image is run alone and on one thread, so its embeddings depend on nothing else.
    """

    def __init__(self, target: CausalLMFactory) -> None:
        self._target = target
        self._lock = threading.Lock()
        self._recent: OrderedDict[bytes, torch.Tensor] = OrderedDict()

    @classmethod
    def of(cls, target: CausalLMFactory) -> "Vision | None":
        has_processor = any(map(target.has_file, _SETTINGS))
        return cls(target) if has_processor and target.image_token is not None else None

    @property
    def chat_template(self) -> Any:
        return self._processor.chat_template

    def expand(self, text: str, images: Sequence[Any], *, add_special_tokens: bool, is_marked: bool) -> list[int]:
        """Tokenizes the prompt, with each image's marker expanded into that image's placeholder tokens."""
        mark = str(self._processor.image_token)
        if (marks := text.replace(marked(mark), "").count(mark)) != len(images):
            raise ValueError(
                f"the prompt has {len(images)} images, and {marks} times the text {mark!r}, which marks an image's "
                "place. The messages' own text must not hold it, and the chat template must give one for each image"
            )
        if not is_marked:
            return self._inputs(text, images, add_special_tokens=add_special_tokens)["input_ids"][0].tolist()
        ids = self._inputs(text, images, add_special_tokens=False, sanitize_control_tokens=True)["input_ids"][
            0
        ].tolist()
        return (leading_tokens(self._processor.tokenizer) if add_special_tokens else []) + ids

    def place(self, ids: Sequence[int], images: Sequence[Any]) -> tuple[PromptImage, ...]:
        """Pairs each image's embeddings with the positions of its placeholder tokens."""
        positions = [at for at, token in enumerate(ids) if token == self._target.image_token]
        placed = []
        for image in images:
            digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
            states = self._cached_embeddings(digest, image)
            placed.append(PromptImage(positions[: len(states)], states, digest))
            del positions[: len(states)]
        if positions or any(len(item.positions) != len(item.states) for item in placed):
            raise UnsupportedModelError(f"{self._target.name} gives an image other tokens beside others than alone")
        return tuple(placed)

    @functools.cached_property
    def _processor(self) -> Any:
        target = self._target
        try:
            return hub.from_pretrained(
                transformers.AutoProcessor,
                target.folder,
                target.folder_name,
                trust_remote_code=target.trust_remote_code,
            )
        except Exception as error:
            raise CheckpointError(f"the processor in {target.folder} cannot be loaded: {summary(error)}") from error

    @functools.cached_property
    def _model(self) -> tuple[Any, dict[torch.Tensor, str]]:
        """The hollow model, whose weights are read at each use, and their names.

        Text is embedded as zeros, which shows whether anything modifies it before the decoder.
        """
        model, names = self._target.hollow_model()
        embedding = model.get_input_embeddings()
        embedding.forward = lambda ids: torch.zeros(*ids.shape, embedding.embedding_dim)
        model.get_decoder().register_forward_pre_hook(_stop, with_kwargs=True)
        return model, names

    def _inputs(self, text: str, images: Sequence[Any], **options: Any) -> Any:
        try:
            return self._processor(text=text, images=list(images), return_tensors="pt", **options)
        except CheckpointError:
            raise
        except Exception as error:
            raise ValueError(f"the processor of {self._target.name} refused an image: {summary(error)}") from error

    def _cached_embeddings(self, digest: bytes, image: Any) -> torch.Tensor:
        with self._lock:
            if digest not in self._recent:
                with plain_torch(), one_thread():
                    self._recent[digest] = self._embeddings(image)
            self._recent.move_to_end(digest)
            if len(self._recent) > _MAX_CACHED_IMAGES:
                self._recent.popitem(last=False)
            return self._recent[digest]

    def _embeddings(self, image: Any) -> torch.Tensor:
        model, names = self._model
        inputs = self._inputs(str(self._processor.image_token), [image])
        is_image = inputs["input_ids"][0] == self._target.image_token
        args = ()
        kwargs = {}
        with self._target._refusing("take images"):
            try:
                with torch.no_grad(), StreamWeights(names, self._target.weights):
                    model(**inputs, use_cache=False)
            except _DecoderReached as reached:
                args, kwargs = reached.args
            states = kwargs.pop("inputs_embeds", None)
            unusual = [name for name, given in kwargs.items() if not _is_plain(name, given, len(is_image))]
            if args or unusual or states is None or states[0, ~is_image].any():
                raise ValueError(f"they reach its decoder through {', '.join(unusual) or 'more than their own tokens'}")
        return states[0, is_image].float()
