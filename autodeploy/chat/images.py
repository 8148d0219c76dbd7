"""The images in a conversation: PIL objects or data URLs. Nothing is ever fetched or opened by name."""

import base64
import binascii
import contextlib
import io
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from autodeploy.base.errors import summary

MAX_IMAGES = 64
MAX_TOTAL_PIXELS = 2**27
_MAX_URL_LENGTH = 2**25
_MAX_PIXELS = 2**25
_MAX_ASPECT = 200  # Processors scale the shorter side up.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
PART_TYPES = ("image", "image_url", "image_pil")


class PromptImage(NamedTuple):
    """The positions of an image's tokens in the prompt, and the embedding that replaces each one's."""

    positions: list[int]
    states: torch.Tensor
    digest: bytes
    image: Any = None  # It is embedded again if the weights change before its request starts.
    generation: int = 0  # The image cache's.


class ImageEmbedder(Protocol):
    image_token: int
    bytes_per_token: int

    def embed(self, image: Any) -> torch.Tensor:
        """A row for each of the image's tokens, which depends on its pixels alone. Threads may call this together."""


def blank_image(size: tuple[int, int]) -> Any:
    from PIL import Image

    return Image.new("RGB", size)


def _bytes_of(url: str) -> bytes:
    if len(url) > _MAX_URL_LENGTH:
        raise ValueError(f"an image's data URL has {len(url):,} characters, and the limit is {_MAX_URL_LENGTH:,}")
    header, _, data = url.strip().partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise ValueError(f"an image must be a PIL image or a base64 data URL, and is never fetched; got {url!r:.80}")
    try:
        return base64.b64decode("".join(data.split()).rstrip("=") + "==", altchars="-_")
    except (binascii.Error, ValueError) as error:
        raise ValueError(f"an image's data URL is not valid base64: {error}") from error


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"an image cannot be read as {', '.join(_FORMATS)}: {summary(error)}") from error


def open_image(part: Mapping[str, Any]) -> Any:
    """The image of a message's part, in the form of OpenAI, vLLM or transformers. Only its header has been read."""
    try:
        from PIL import Image
    except ImportError as error:
        raise ValueError("images need Pillow: pip install 'autodeploy[images]'") from error
    given = part.get(part["type"], part.get("url"))
    given = given.get("url") if isinstance(given, Mapping) else given
    if not isinstance(given, str | Image.Image):
        raise ValueError(f"an image must be a PIL image or a data URL; got {given!r:.80}")
    with _decoding():
        image = Image.open(io.BytesIO(_bytes_of(given)), formats=_FORMATS) if isinstance(given, str) else given
    if not 0 < image.width * image.height <= _MAX_PIXELS or max(image.size) > _MAX_ASPECT * min(image.size):
        raise ValueError(
            f"an image has {image.width} x {image.height} pixels. The limits are {_MAX_PIXELS:,} in all, "
            f"and sides of {_MAX_ASPECT} to 1"
        )
    return image


def read_image(part: Mapping[str, Any]) -> Any:
    """Upright, and in RGB."""
    image = open_image(part)
    from PIL import Image, ImageOps

    with _decoding():
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # Converting would clip it to white.
            image = image.point(lambda level: level / 256)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
