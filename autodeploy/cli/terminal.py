"""Prints what a model writes."""

import re
import sys

from autodeploy import RequestOutput
from autodeploy.runtime.output.stream import RequestStream

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write(text: str) -> None:
    """On a terminal, control characters are spelled out, so that generated text cannot command it."""
    if sys.stdout.isatty():
        text = _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def stream_text(stream: RequestStream) -> RequestOutput:
    try:
        for result in stream:
            write(result.outputs[0].text_diff)
    finally:
        stream.abort()
        print(flush=True)
    return stream.result()
