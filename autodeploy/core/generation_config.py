"""The sampling settings that a checkpoint recommends."""

from collections.abc import Mapping
from typing import Any

from autodeploy.core.errors import CheckpointError
from autodeploy.core.sampling import SamplingParams

_FOR_SAMPLING = "temperature", "top_p", "top_k", "min_p"


def recommended_params(stated: Mapping[str, Any]) -> SamplingParams:
    """`stated` is a generation_config.json. What it leaves out keeps `SamplingParams`' default."""
    fields = {"repetition_penalty": stated.get("repetition_penalty"), "max_tokens": stated.get("max_new_tokens")}
    if stated.get("do_sample") is not False:
        fields |= {name: stated.get(name) for name in _FOR_SAMPLING}
    if stated.get("do_sample") and fields["temperature"] is None:
        fields["temperature"] = 1.0
    given: dict[str, Any] = {name: value for name, value in fields.items() if value is not None}
    try:
        return SamplingParams(**given)
    except ValueError as error:
        raise CheckpointError(f"in the model's generation_config.json, {error}") from error
