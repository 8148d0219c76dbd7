"""Checks prompts and conversations, and turns them into token ids."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from autodeploy.core.errors import summary
from autodeploy.core.validation import is_integer

Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]

# Longer text is refused before it is tokenised. No vocabulary averages anywhere near this.
_MAX_CHARACTERS_PER_TOKEN = 128


class Encoded(NamedTuple):
    text: str | None
    token_ids: list[int]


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


def _text_message(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"each message must be a dict with a 'role' and a 'content'; got {message!r:.200}")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "\n".join(str(part.get("text", "")) for part in content)
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise ValueError(f"a message's 'content' must be text, or a list of text parts; got {content!r:.200}")
    return {**message, "content": content}


class PromptEncoder:
    def __init__(self, tokenizer: Any, vocab_size: int, max_seq_len: int) -> None:
        self._tokenizer, self._vocab_size, self._max_seq_len = tokenizer, vocab_size, max_seq_len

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
        messages = [_text_message(message) for message in conversation]
        tokenizer = self._require_tokenizer()
        if not (template_options.get("chat_template") or tokenizer.chat_template):
            raise ValueError("this model's tokenizer has no chat template: pass chat_template, or use generate()")
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False, **template_options)
        except Exception as error:  # Templates raise whatever they like.
            raise ValueError(f"the chat template refused the conversation: {summary(error)}") from error
        return self._encode_text(text, add_special_tokens=False)

    def check_ids(self, name: str, ids: Iterable[Any]) -> None:
        for token in ids:
            if not (is_integer(token) and 0 <= token < self._vocab_size):
                raise ValueError(
                    f"{name} has the token id {token!r}, outside the vocabulary (0 to {self._vocab_size - 1})"
                )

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
        return ValueError(
            f"the prompt is too long: it has {size}, and max_seq_len (max_model_len) allows {self._max_seq_len} "
            "tokens for prompt and answer together"
        )

    def _require_tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise ValueError("this LLM has no tokenizer: give the prompt as token ids, or pass tokenizer= to LLM")
        return self._tokenizer
