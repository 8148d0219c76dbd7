"""Spells flags, and reads their values."""

import argparse
import json
import re
from fractions import Fraction
from typing import Any

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer; got {text!r}")
    return int(text)


def token_count(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if parts := re.fullmatch(r"(\d{1,18}(?:\.\d{1,6})?)([kmKM]?)", text):
        count = Fraction(parts[1]) * _UNITS[parts[2]]
        if count.denominator == 1 and count > 0:
            return int(count)
    raise argparse.ArgumentTypeError(f"must be a positive integer, which may end in k or K; got {text!r}")


def context_length(text: str) -> int | None:
    return None if text in ("auto", "-1") else token_count(text)


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def json_object(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise argparse.ArgumentTypeError(f"must be a JSON object; got {text!r}")
    return fields
