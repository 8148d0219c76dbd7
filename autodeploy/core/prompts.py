"""Checks prompts and conversations, and turns them into token ids."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from autodeploy.core import chat
from autodeploy.core.errors import PromptTooLongError
from autodeploy.core.images import MAX_IMAGES, MAX_TOTAL_PIXELS, PromptImage, read_image
from autodeploy.core.validation import is_integer

Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]

# Longer text is refused before it is tokenised, which takes about a second and 100 MB for a million characters.
_MAX_CHARACTERS_PER_TOKEN = 16
_CHARACTERS_ALWAYS_TRIED = 2**18
# A longer text is first counted in pieces of this size, until it is too long. A cut adds fewer tokens than the slack.
_PIECE_CHARACTERS, _SLACK_PER_PIECE = 2**15, 64


class Encoded(NamedTuple):
    text: str | None
    token_ids: list[int]
    images: tuple[PromptImage, ...] = ()


class ImageReader(Protocol):
    @property
    def chat_template(self) -> Any: ...

    def expand(self, text: str, images: Sequence[Any], *, add_special_tokens: bool) -> list[int]:
        """The ids of a text, with as many tokens for each image as that needs."""

    def place(self, ids: Sequence[int], images: Sequence[Any]) -> tuple[PromptImage, ...]: ...


def _as_list(items: Any) -> Any:
    """Arrays and tensors become lists; anything else stays as it is."""
    return items.tolist() if hasattr(items, "tolist") else items


def split_prompts(prompts: Any) -> list[Any]:
    """One prompt or many, as a list. An empty list is an empty batch."""
    prompts = _as_list(prompts)
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    return [items] if items and is_integer(items[0]) else items


def split_conversations(messages: Any) -> list[Conversation]:
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("messages must be a non-empty list of {'role', 'content'} dicts, or a list of such lists")
    return [messages] if isinstance(messages[0], Mapping) else list(messages)


class PromptEncoder:
    def __init__(self, tokenizer: Any, vocab_size: int, max_seq_len: int, vision: ImageReader | None = None) -> None:
        self._tokenizer, self._vocab_size, self._max_seq_len, self._vision = tokenizer, vocab_size, max_seq_len, vision

    def encode(self, prompt: Any) -> Encoded:
        if isinstance(prompt, Mapping):
            if list(prompt) not in (["prompt"], ["prompt_token_ids"]):
                raise ValueError(f"a prompt dict must have one key, 'prompt' or 'prompt_token_ids'; got {list(prompt)}")
            [prompt] = prompt.values()
        if isinstance(prompt, str):
            return self._encode_text(prompt, add_special_tokens=True)
        if not isinstance(prompt := _as_list(prompt), list | tuple | range):
            raise ValueError(f"a prompt must be text or a list of token ids; got {type(prompt).__name__}")
        return Encoded(None, self._checked(prompt))

    def encode_chat(self, conversation: Conversation, **template_options: Any) -> Encoded:
        if not isinstance(conversation, list | tuple) or not conversation:
            raise ValueError("a conversation must be a non-empty list of messages")
        messages, vision = list(map(chat.Message.checked, conversation)), self._vision
        self._check_characters(sum(message.num_characters for message in messages))
        images = self._images([part for message in messages for part in message.parts if part["type"] != "text"])
        tokenizer = self._require_tokenizer()
        if vision and not template_options.get("chat_template") and (images or not tokenizer.chat_template):
            template_options["chat_template"] = vision.chat_template
        if not (template_options.get("chat_template") or tokenizer.chat_template):
            raise ValueError("this model's tokenizer has no chat template: pass chat_template, or use generate()")
        template = functools.partial(tokenizer.apply_chat_template, tokenize=False, **template_options)
        text = chat.render(template, messages, prefers_parts=vision is not None)
        # A processor's template may leave the first token to the tokenizer.
        is_bare = vision is not None and not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
        encoded = self._encode_text(text, add_special_tokens=is_bare)
        if not (vision and images):
            return encoded
        ids = self._checked(vision.expand(text, images, add_special_tokens=is_bare))
        return Encoded(text, ids, vision.place(ids, images))

    def encode_question(self, text: Any) -> Encoded:
        """As a user's message if the model has a chat template, and otherwise as it is."""
        if not getattr(self._tokenizer, "chat_template", None):
            return self.encode(text)
        return self.encode_chat([{"role": "user", "content": text}], add_generation_prompt=True)

    def chat_templates(self) -> list[Any]:
        return [getattr(source, "chat_template", None) for source in (self._tokenizer, self._vision)]

    def check_ids(self, name: str, ids: Iterable[Any]) -> None:
        for token in ids:
            if not (is_integer(token) and 0 <= token < self._vocab_size):
                raise ValueError(
                    f"{name} has the token id {token!r}, outside the vocabulary (0 to {self._vocab_size - 1})"
                )

    def _images(self, parts: Sequence[Mapping[str, Any]]) -> list[Any]:
        if parts and self._vision is None:
            raise ValueError("a message's 'content' has an image, but this model has no vision tower with a processor")
        if len(parts) > MAX_IMAGES:
            raise ValueError(f"the conversation has {len(parts)} images, and the limit is {MAX_IMAGES}")
        images, pixels = [], 0
        for image in map(read_image, parts):
            images.append(image)
            if (pixels := pixels + image.width * image.height) > MAX_TOTAL_PIXELS:
                raise ValueError(f"the conversation's images have more than the limit of {MAX_TOTAL_PIXELS:,} pixels")
        return images

    def _check_characters(self, count: int) -> None:
        if count > max(self._max_seq_len * _MAX_CHARACTERS_PER_TOKEN, _CHARACTERS_ALWAYS_TRIED):
            raise self._too_long(f"{count} characters")

    def _encode_text(self, text: str, *, add_special_tokens: bool) -> Encoded:
        self._check_characters(len(text))
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from error
        if not text:
            return Encoded(text, self._checked([]))
        encode = functools.partial(self._require_tokenizer().encode, verbose=False)
        if len(text) > max(self._max_seq_len, _PIECE_CHARACTERS):
            count = 0
            for start in range(0, len(text), _PIECE_CHARACTERS):
                count += len(encode(text[start : start + _PIECE_CHARACTERS])) - _SLACK_PER_PIECE
                if count >= self._max_seq_len:
                    raise self._too_long(f"over {count} tokens")
        return Encoded(text, self._checked(encode(text, add_special_tokens=add_special_tokens)))

    def _checked(self, ids: Sequence[Any]) -> list[int]:
        if not ids:
            raise ValueError("the prompt is empty: give at least one token")
        if len(ids) >= self._max_seq_len:
            raise self._too_long(f"{len(ids)} tokens")
        self.check_ids("the prompt", ids)
        return [int(token) for token in ids]

    def _too_long(self, size: str) -> ValueError:
        return PromptTooLongError(
            f"the prompt is too long: it has {size}, and max_seq_len (max_model_len) allows {self._max_seq_len} "
            "tokens for prompt and answer together"
        )

    def _require_tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise ValueError("this LLM has no tokenizer: give the prompt as token ids, or pass tokenizer= to LLM")
        return self._tokenizer
