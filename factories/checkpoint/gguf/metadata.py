"""Refuses the metadata keys that nothing reads and that are not known to be harmless.

An architecture's keys are accounted for where the config is made, and `tokenizer.*` where the tokenizer is.
"""

import re
from typing import Any

from autodeploy.base.errors import UnsupportedModelError
from autodeploy.factories.checkpoint.gguf.generation import GENERATION_KEYS
from autodeploy.factories.checkpoint.gguf.header import Metadata
from autodeploy.factories.checkpoint.keymap import listed

_READ = re.compile(r"general\.(architecture|type)|split\.(count|tensors\.count)|tokenizer\..*")
_HARMLESS = re.compile(
    r"""
    general\.(file_type|quantization_version|parameter_count|size_label|version)  # Each tensor states its own type.
    | general\.(base_model|dataset|source|license)\..*
    | general\.tensor_extra\.(name|prec_a4)  # Which matrices may have their activations rounded to 4 bits.
    | (quantize|imatrix|mradermacher|unsloth|training)\..*  # How the file was made, and by whom.
    | clip\..*  # An encoder of images or sound.
    """,
    re.VERBOSE,
)
_NOT_DESCRIPTIONS = "general.sampling.", "general.tensor_extra."


def listed_keys(metadata: Metadata) -> str:
    return listed(f"{key}={value!r:.40}" for key, value in metadata.items())


def unknown_keys_error(name: str, unknown: Metadata) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{name} has metadata that could change its results, and that would be left out: {listed_keys(unknown)}. "
        "If you know that a key changes nothing, remove it with gguf-new-metadata --remove-metadata"
    )


def _is_description(key: str, value: Any) -> bool:
    """Publishers add their own names, licences, tags and links to those that the format lists."""
    is_text = all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))
    return is_text and key.startswith("general.") and not key.startswith(_NOT_DESCRIPTIONS)


def check_metadata(metadata: Metadata, name: str) -> None:
    architecture = f"{metadata['general.architecture']}."
    unknown = {
        key: value
        for key, value in metadata.items()
        if not (key in GENERATION_KEYS or key.startswith(architecture) or _READ.fullmatch(key))
        and not (_HARMLESS.fullmatch(key) or _is_description(key, value))
    }
    if unknown:
        raise unknown_keys_error(name, unknown)
