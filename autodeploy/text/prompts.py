"""Checks prompts and conversations, and turns them into token ids."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, Protocol, TypedDict

from autodeploy.base.errors import PromptTooLongError, warn_caller
from autodeploy.base.validation import check_choice, check_unicode, is_integer, is_within
from autodeploy.chat.control_tokens import encode_marked
from autodeploy.chat.format import ChatFormats
from autodeploy.chat.images import MAX_IMAGES, MAX_TOTAL_PIXELS, read_image
from autodeploy.chat.messages import Message
from autodeploy.chat.prompt import AnswerPlan, ChatOptions, chat_prompt
from autodeploy.core.sampling import SamplingParams

Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Tokenize = Callable[[str], list[int]]

# Longer text is refused before it is tokenised, which takes about a second and 100 MB for a million characters.
_MAX_CHARACTERS_PER_TOKEN = 16
_CHARACTERS_ALWAYS_TRIED = 2**18
# A longer text is first counted in pieces of this size, until it is too long. A cut adds fewer tokens than the slack.
_PIECE_CHARACTERS, _SLACK_PER_PIECE = 2**15, 64
_USUAL_CHARACTERS_PER_TOKEN = 4
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


class Encoded(NamedTuple):
    text: str | None
    token_ids: list[int]
    images: tuple[Any, ...] = ()  # PIL images, in the order of their tokens.
    cache_salt: str | None = None  # It is checked with the rest of the request.
    plan: AnswerPlan | None = None  # A chat has one.

    def warn_of_unread_calls(self) -> None:
        if self.plan and self.plan.unread_calls:
            warn_caller(f"Calls will be left in the content, since {self.plan.unread_calls}")


class ImageReader(Protocol):
    image_token: int

    @property
    def chat_template(self) -> Any: ...

    def expand(self, text: str, images: Sequence[Any], *, add_special_tokens: bool, is_marked: bool) -> list[int]:
        """The ids of a text, with as many tokens for each image as that needs."""


def _as_list(items: Any) -> Any:
    """Arrays and tensors become lists; anything else stays as it is."""
    return items.tolist() if hasattr(items, "tolist") else items


def _check_keys(prompt: Mapping[str, Any]) -> None:
    if "multi_modal_data" in prompt:
        raise ValueError("a prompt's 'multi_modal_data' is not supported: give images to chat(), in a message")
    if not prompt.keys() & {"prompt", "prompt_token_ids"} or prompt.keys() - _PROMPT_KEYS:
        raise ValueError(
            f"a prompt dict must have 'prompt' or 'prompt_token_ids', and may have 'cache_salt'; got {list(prompt)}"
        )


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


def implied_by(params: Any) -> dict[str, Any]:
    """The options of `encode_chat` that follow from a request's sampling parameters, which are checked later."""
    if not isinstance(params, SamplingParams):
        return {}
    budget = params.thinking_token_budget
    return {"has_format": params._grammar is not None, "has_thinking_budget": is_within(budget, 1, math.inf)}


class PromptEncoder:
    def __init__(self, tokenizer: Any, vocab_size: int, max_seq_len: int, vision: ImageReader | None = None) -> None:
        self.tokenizer, self.vocab_size, self.max_seq_len, self._vision = tokenizer, vocab_size, max_seq_len, vision
        self._max_characters = max(max_seq_len * _MAX_CHARACTERS_PER_TOKEN, _CHARACTERS_ALWAYS_TRIED)
        self.takes_images = vision is not None
        self.chat_formats = ChatFormats(tokenizer, prefers_parts=vision is not None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process learns the chat formats for itself."""
        return PromptEncoder, (self.tokenizer, self.vocab_size, self.max_seq_len, self._vision)

    def encode(
        self, prompt: Any, *, add_special_tokens: bool = True, truncate_prompt_tokens: int | None = None
    ) -> Encoded:
        """`truncate_prompt_tokens` keeps that many of the last tokens; -1 keeps all that leave room for an answer."""
        check_choice("add_special_tokens", add_special_tokens, (True, False))
        keep = self._num_kept(truncate_prompt_tokens)
        salt = None
        if isinstance(prompt, Mapping):
            _check_keys(prompt)
            salt = prompt.get("cache_salt")
            prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
        if isinstance(prompt, str):
            encode = functools.partial(self._tokenize, add_special_tokens=add_special_tokens)
            return self._encode_text(prompt, keep, encode)._replace(cache_salt=salt)
        if not isinstance(prompt := _as_list(prompt), list | tuple | range):
            raise ValueError(f"a prompt must be text or a list of token ids; got {type(prompt).__name__}")
        return Encoded(None, self._checked(prompt[-keep:] if keep else prompt), cache_salt=salt)

    def encode_chat(
        self,
        conversation: Conversation,
        *,
        add_special_tokens: bool = False,
        truncate_prompt_tokens: int | None = None,
        **chat_options: Any,
    ) -> Encoded:
        """The other options are `ChatOptions`' fields."""
        options = ChatOptions(**chat_options)
        check_choice("add_special_tokens", add_special_tokens, (True, False))
        keep = self._num_kept(truncate_prompt_tokens)
        if not isinstance(conversation, list | tuple) or not conversation:
            raise ValueError("a conversation must be a non-empty list of messages")
        messages, vision = list(map(Message.checked, conversation)), self._vision
        image_parts = [part for message in messages for part in message.parts if part["type"] != "text"]
        if image_parts or not keep:  # Then all of the text is tokenised.
            num_characters = sum(message.num_characters for message in messages)
            self._check_characters(num_characters + options.checked_tools.num_characters)
        images = self._images(image_parts)
        tokenizer = self._require_tokenizer()
        template = options.chat_template
        if vision and not template and (images or not tokenizer.chat_template):
            template = vision.chat_template
        form = self.chat_formats.of(template, options.response_template, has_tools=bool(options.tools))
        text, marked_text, plan = chat_prompt(form, messages, options)
        # A processor's template may leave the first token to the tokenizer.
        is_bare = vision is not None and not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
        how: Any = {"add_special_tokens": add_special_tokens or is_bare, "is_marked": marked_text is not None}
        encoded = self._encode_text(marked_text or text, keep, functools.partial(self._tokenize, **how))
        if vision and images:
            encoded = self._with_images(vision, images, text, vision.expand(marked_text or text, images, **how), keep)
        return encoded._replace(text=text if encoded.text == marked_text else encoded.text, plan=plan)

    def _with_images(
        self, vision: ImageReader, images: list[Any], text: str, ids: list[int], keep: int | None
    ) -> Encoded:
        kept = self._checked(ids[-keep:] if keep else ids)
        if len(kept) == len(ids):
            return Encoded(text, kept, tuple(images))
        if (first := ids.index(vision.image_token)) < len(ids) - len(kept):
            raise ValueError(
                f"truncate_prompt_tokens would cut an image: it keeps {len(kept)} tokens, "
                f"and the first image starts {len(ids) - first} before the end"
            )
        return Encoded(self.tokenizer.decode(kept), kept, tuple(images))

    def encode_question(self, text: Any, params: SamplingParams | None = None) -> Encoded:
        """As a user's message if the model has a chat template, and otherwise as it is."""
        if not self.chat_formats.has_template:
            return self.encode(text)
        return self.encode_chat([{"role": "user", "content": text}], add_generation_prompt=True, **implied_by(params))

    def unlimited(self) -> "PromptEncoder":
        """An encoder for counting tokens, which takes any prompt that is short enough to be tokenised."""
        twin = copy.copy(self)
        twin.max_seq_len = self._max_characters
        return twin

    def check_ids(self, name: str, ids: Iterable[Any]) -> None:
        for token in ids:
            if not (is_integer(token) and 0 <= token < self.vocab_size):
                raise ValueError(
                    f"{name} has the token id {token!r}, outside the vocabulary (0 to {self.vocab_size - 1})"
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
        if count > self._max_characters:
            raise self._too_long(f"{count} characters", count // _USUAL_CHARACTERS_PER_TOKEN)

    def _num_kept(self, asked: Any) -> int | None:
        if asked is None:
            return None
        if not (is_integer(asked) and (asked == -1 or 1 <= asked <= self.max_seq_len)):
            raise ValueError(
                f"truncate_prompt_tokens must be -1, or an integer from 1 to {self.max_seq_len}; got {asked!r:.80}"
            )
        most = self.max_seq_len - 1
        return most if asked == -1 else min(int(asked), most)

    def _encode_end(self, text: str, keep: int, encode: Tokenize) -> Encoded:
        """The last `keep` tokens. Of a long text, only an end that has some more than those is tokenised."""
        check_unicode("the prompt", text)
        tokenizer = self._require_tokenizer()
        size = max(keep * _USUAL_CHARACTERS_PER_TOKEN, _PIECE_CHARACTERS)
        while True:
            ids = encode(text[-size:])
            if size >= len(text) or len(ids) >= keep + _SLACK_PER_PIECE:
                kept = self._checked(ids[-keep:])
                return Encoded(text if len(ids) <= keep else tokenizer.decode(kept), kept)
            if size >= self._max_characters:
                raise self._too_long(f"{len(text)} characters", len(text) // _USUAL_CHARACTERS_PER_TOKEN)
            size = min(2 * size, self._max_characters)

    def _encode_text(self, text: str, keep: int | None, encode: Tokenize) -> Encoded:
        if not text:
            return Encoded(text, self._checked([]))
        if keep:
            return self._encode_end(text, keep, encode)
        self._check_characters(len(text))
        check_unicode("the prompt", text)
        if len(text) > max(self.max_seq_len, _PIECE_CHARACTERS):
            count = 0
            for start in range(0, len(text), _PIECE_CHARACTERS):
                count += len(encode(text[start : start + _PIECE_CHARACTERS])) - _SLACK_PER_PIECE
                if count >= self.max_seq_len:
                    estimate = count * len(text) // min(start + _PIECE_CHARACTERS, len(text))
                    raise self._too_long(f"over {count} tokens", estimate)
        return Encoded(text, self._checked(encode(text)))

    def _checked(self, ids: Sequence[Any]) -> list[int]:
        if not ids:
            raise ValueError("the prompt is empty: give at least one token")
        if len(ids) >= self.max_seq_len:
            raise self._too_long(f"{len(ids)} tokens", len(ids))
        self.check_ids("the prompt", ids)
        return [int(token) for token in ids]

    def _too_long(self, size: str, num_tokens: int) -> ValueError:
        error = PromptTooLongError(
            f"the prompt is too long: it has {size}, and max_seq_len (max_model_len) allows {self.max_seq_len} "
            "tokens for prompt and answer together"
        )
        error.num_tokens = num_tokens
        return error

    def _tokenize(self, text: str, *, add_special_tokens: bool, is_marked: bool = False) -> list[int]:
        tokenizer = self._require_tokenizer()
        if is_marked:
            return encode_marked(tokenizer, text, add_special_tokens=add_special_tokens)
        return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _require_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise ValueError("this LLM has no tokenizer: give the prompt as token ids, or pass tokenizer= to LLM")
        return self.tokenizer
