"""Decides what becomes of a message's files, sounds, videos and images.

Text files are read. What the model cannot read is refused if the user has just sent it, since the answer would be about
something unseen. Anywhere else it stays in an agent's history, where a refusal would end the session, so the model is
told that it is missing.
"""

import base64
import mimetypes
from collections.abc import Sequence
from typing import Any

from autodeploy.chat.images import MAX_IMAGES, MAX_TOTAL_PIXELS, PART_TYPES, open_image, read_image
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
    """Its name and text, if it is UTF-8 text. In bare base64, only its name tells its type."""
    if not (isinstance(file, dict) and isinstance(url := file.get("file_data"), str)):
        return None
    header, _, data = url.rpartition(";base64,")
    media_type = header.removeprefix("data:") or mimetypes.guess_type(str(file.get("filename")))[0] or ""
    if not media_type.startswith(_TEXT_TYPES):
        return None
    try:
        text = base64.b64decode("".join(data.split()), validate=True).decode("utf-8-sig")
    except ValueError:
        return None
    return f"{file['filename']}\n{text}" if file.get("filename") else text


class _PastImages:
    """Decodes one conversation's images. Those beyond its limits are left for the prompt encoder to refuse."""

    def __init__(self) -> None:
        self._count = 0
        self._pixels = 0

    def readable(self, part: Json) -> Json:
        if self._count >= MAX_IMAGES or self._pixels > MAX_TOTAL_PIXELS:
            return part
        try:
            opened = open_image(part)
            self._count += 1
            self._pixels += opened.width * opened.height
            return {"type": "image", "image": read_image({"type": "image", "image": opened})}
        except ValueError:
            return left_out("image")


def _readable(part: Any, images: _PastImages | None, *, is_new: bool) -> Any:
    """A part that is malformed, or a new image, is the prompt encoder's to judge."""
    if not (isinstance(part, dict) and isinstance(kind := part.get("type"), str)):
        return part
    if is_image(part):
        if is_new:
            return part
        return images.readable(part) if images else left_out("image")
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
    images = _PastImages() if takes_images else None

    def readable(at: int, message: Json) -> Json:
        if not isinstance(parts := message.get("content"), list):
            return message
        return message | {"content": [_readable(part, images, is_new=at == new) for part in parts]}

    return [readable(*placed) for placed in enumerate(messages)]
