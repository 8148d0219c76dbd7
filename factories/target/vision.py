"""Opens what a vision-language model needs for images: its processor and its tower, or why it cannot take any."""

import functools
import site
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from autodeploy.base import disk_cache
from autodeploy.base.ambient import plain_torch
from autodeploy.base.errors import CheckpointError, UnsupportedModelError, summary
from autodeploy.base.threads import one_thread
from autodeploy.chat.control_tokens import leading_tokens, marked
from autodeploy.chat.images import blank_image
from autodeploy.factories.checkpoint import hub
from autodeploy.factories.checkpoint.model_files import PROCESSOR_FILES, describing_files
from autodeploy.factories.target.causal_lm import CausalLMFactory
from autodeploy.factories.target.vision_tower import NeedsMoreThanEmbeddings, Tower, rehearse

_REHEARSAL_SIZE = 224, 224


class Vision:
    """The `ImageReader` of a model that takes images."""

    def __init__(self, target: CausalLMFactory, processor: Any) -> None:
        assert target.image_token is not None
        self.name = target.name
        self.image_token = target.image_token
        self._processor = processor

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
        inputs = self._inputs(text, images, add_special_tokens=False, sanitize_control_tokens=True)
        leading = leading_tokens(self._processor.tokenizer) if add_special_tokens else []
        return leading + inputs["input_ids"][0].tolist()

    def inputs_for(self, image: Any) -> Any:
        """The model's arguments for a prompt of this image alone."""
        return self._inputs(str(self._processor.image_token), [image])

    def _inputs(self, text: str, images: Sequence[Any], **options: Any) -> Any:
        try:
            return self._processor(text=text, images=list(images), return_tensors="pt", **options)
        except Exception as error:
            raise ValueError(f"the processor of {self.name} refused an image: {summary(error)}") from error


class TextOnly:
    """The `ImageReader` of a model whose images are refused. `processor` has that one's template, if it loads."""

    def __init__(self, image_token: int, reason: str, processor: dict[str, Any] | None) -> None:
        self.image_token = image_token
        self._reason = reason
        self._processor = processor

    @property
    def chat_template(self) -> Any:
        if self._processor is None:
            raise CheckpointError(self._reason)
        return self._processor["chat_template"]

    def expand(self, text: str, images: Sequence[Any], *, add_special_tokens: bool, is_marked: bool) -> list[int]:
        raise (CheckpointError if self._processor is None else UnsupportedModelError)(self._reason)


class TowerEmbedder:
    """An `ImageEmbedder`. Each image runs alone and on one thread, so its embeddings depend on nothing else."""

    def __init__(self, target: CausalLMFactory, vision: Vision) -> None:
        self._vision = vision
        self._tower = Tower(target)
        self.weights = self._tower.weights  # An update replaces its tensors.
        self.image_token = vision.image_token
        self.bytes_per_token = self._tower.bytes_per_token

    def embed(self, image: Any) -> torch.Tensor:
        with plain_torch(), one_thread():
            inputs = self._vision.inputs_for(image)
            try:
                return self._tower.embeddings(inputs)
            except MemoryError:
                raise
            except Exception as error:
                raise UnsupportedModelError(f"{self._vision.name} cannot take images: {summary(error)}") from error


def _load_processor(target: CausalLMFactory) -> Any:
    trusted = target.trust_remote_code
    return hub.from_pretrained(transformers.AutoProcessor, target.folder, target.folder_name, trust_remote_code=trusted)


def _without_processor(target: CausalLMFactory, error: Exception) -> dict[str, Any]:
    return {"reason": f"the processor in {target.folder} cannot be loaded: {summary(error)}", "processor": None}


def _refusal(target: CausalLMFactory, load: Callable[[], Vision]) -> dict[str, Any] | None:
    """`TextOnly`'s arguments, if it can be told already that no image would be taken."""
    try:
        vision = load()
    except (OSError, MemoryError):  # These may pass.
        raise
    except Exception as error:
        return _without_processor(target, error)
    try:
        rehearse(target, lambda: vision.inputs_for(blank_image(_REHEARSAL_SIZE)))
    except NeedsMoreThanEmbeddings as error:
        reason = f"{target.name} cannot take images: {error}"
        return {"reason": reason, "processor": {"chat_template": vision.chat_template}}
    except Exception:  # The rehearsal does not suit this model, so only a real image will tell.
        return None
    return None


def open_vision(target: CausalLMFactory) -> Vision | TextOnly | None:
    """`None` for a model without a tower and a processor.

    A refusal is kept in the compile cache, so a model that takes only text starts without its processor and its tower.
    """
    if target.image_token is None or not any(map(target.has_file, PROCESSOR_FILES)):
        return None
    load = functools.cache(lambda: Vision(target, _load_processor(target)))
    # A processor may need a further package, and installing one changes its folder.
    packages = map(Path, [*site.getsitepackages(), site.getusersitepackages()])
    files = disk_cache.file_identities([*describing_files(target.folder, code=target.trust_remote_code), *packages])
    try:
        key = ["images", target.name, target.structure_key(), files]
        if (refusal := disk_cache.remembered(key, lambda: _refusal(target, load))) is None:
            return load()
    except OSError as error:
        refusal = _without_processor(target, error)
    return TextOnly(target.image_token, **refusal)
