"""Checks prompts and conversations, and turns them into token ids."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from autodeploy.core.errors import PromptTooLongError, summary
from autodeploy.core.images import MAX_IMAGES, MAX_TOTAL_PIXELS, PART_TYPES, PromptImage, read_image
from autodeploy.core.validation import is_integer

Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]

# Longer text is refused before it is tokenised. No vocabulary averages anywhere near this.
_MAX_CHARACTERS_PER_TOKEN = 128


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


def _parts(message: Any) -> list[Mapping[str, Any]] | None:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"each message must be a dict with a 'role' and a 'content'; got {message!r:.200}")
    if (content := message.get("content")) is None and message.get("tool_calls"):
        return None
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list) or not all(
        isinstance(p, Mapping) and p.get("type") in ("text", *PART_TYPES) for p in parts
    ):
        raise ValueError(f"a message's 'content' must be text, or a list of text and image parts; got {content!r:.200}")
    return parts


def _for_template(parts: list[Mapping[str, Any]], *, as_parts: bool) -> Any:
    texts = [str(part.get("text", "")) if part["type"] == "text" else None for part in parts]
    if not as_parts:
        return "\n".join(text or "" for text in texts)
    return [{"type": "image"} if text is None else {"type": "text", "text": text} for text in texts]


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
        contents, vision = list(map(_parts, conversation)), self._vision
        images = self._images([part for parts in contents for part in parts or () if part["type"] != "text"])
        messages = [
            {**message, "content": None if parts is None else _for_template(parts, as_parts=vision is not None)}
            for message, parts in zip(conversation, contents, strict=True)
        ]
        tokenizer = self._require_tokenizer()
        if vision and not template_options.get("chat_template") and (images or not tokenizer.chat_template):
            template_options["chat_template"] = vision.chat_template
        if not (template_options.get("chat_template") or tokenizer.chat_template):
            raise ValueError("this model's tokenizer has no chat template: pass chat_template, or use generate()")
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False, **template_options)
        except Exception as error:  # Templates raise whatever they like.
            raise ValueError(f"the chat template refused the conversation: {summary(error)}") from error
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

    def _images(self, parts: list[Mapping[str, Any]]) -> list[Any]:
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

    def _encode_text(self, text: str, *, add_special_tokens: bool) -> Encoded:
        if len(text) > self._max_seq_len * _MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{len(text)} characters")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from error
        ids = (
            self._require_tokenizer().encode(text, add_special_tokens=add_special_tokens, verbose=False) if text else []
        )
        return Encoded(text, self._checked(ids))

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
