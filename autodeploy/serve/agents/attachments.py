"""Decides what becomes of a message's files, sounds, videos and images.

Text files are read. What the model cannot read is refused if the user has just sent it, since the answer would be about
something unseen. Anywhere else it stays in an agent's history, where a refusal would end the session, so the model is
told that it is missing.
"""

import base64
from collections.abc import Sequence
from typing import Any

from autodeploy.chat.images import PART_TYPES
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Json, log_ignored

_KINDS = {"file": "document", "input_audio": "audio", "audio_url": "audio", "video_url": "video"}
_TEXT_TYPES = "text/", "application/json", "application/xml", "application/yaml", "application/x-yaml"


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def file_part(data_url: str | None = None, name: str | None = None) -> Json:
    """Without data, it is a file that is stored elsewhere."""
    return {"type": "file", "file": {"file_data": data_url, "filename": name}}


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in PART_TYPES


def left_out(kind: str) -> Json:
    log_ignored("unreadable content of the kind", kind)
    return text_part(f"[Left out: this model cannot read this {kind}.]")


def _file_text(file: Any) -> str | None:
    """Its name and text, if it is UTF-8 text in a data URL."""
    if not (isinstance(file, dict) and isinstance(url := file.get("file_data"), str)):
        return None
    header, _, data = url.partition(";base64,")
    if not header.removeprefix("data:").startswith(_TEXT_TYPES):
        return None
    try:
        text = base64.b64decode("".join(data.split()), validate=True).decode("utf-8-sig")
    except ValueError:
        return None
    return f"{file['filename']}\n{text}" if file.get("filename") else text


def _is_elsewhere(image: Json) -> bool:
    given = image.get(image["type"], image.get("url"))
    url = given.get("url") if isinstance(given, dict) else given
    return isinstance(url, str) and url.lstrip()[:5].lower() != "data:"


def _readable(part: Any, *, is_new: bool, takes_images: bool) -> Any:
    """A part that is malformed, or a new image, is the prompt encoder's to judge."""
    if not (isinstance(part, dict) and isinstance(kind := part.get("type"), str)):
        return part
    if is_image(part):
        return part if is_new or (takes_images and not _is_elsewhere(part)) else left_out("image")
    if kind == "refusal" and isinstance(part.get("refusal"), str):
        return text_part(part["refusal"])
    if kind == "file" and (text := _file_text(part.get("file"))) is not None:
        return text_part(text)
    if kind not in _KINDS:
        return part
    if is_new:
        message = (
            f"The model cannot read the {_KINDS[kind]} in the last message. Send plain text, in the request itself"
        )
        raise ApiError(400, message + ": nothing is converted, fetched or stored", param="messages")
    return left_out(_KINDS[kind])


def _new_message(messages: Sequence[Json]) -> int | None:
    """The place of what the user has just sent. Agents put a tool's files in a user's message, after its result."""
    spoken = [at for at, message in enumerate(messages) if message["role"] in ("user", "assistant", "tool")]
    roles = [messages[at]["role"] for at in spoken[-2:]]
    return spoken[-1] if roles[-1:] == ["user"] and "tool" not in roles else None


def with_readable_parts(messages: Sequence[Json], *, takes_images: bool) -> list[Json]:
    new = _new_message(messages)

    def readable(at: int, message: Json) -> Json:
        if not isinstance(parts := message.get("content"), list):
            return message
        return message | {"content": [_readable(part, is_new=at == new, takes_images=takes_images) for part in parts]}

    return [readable(*placed) for placed in enumerate(messages)]
