"""Applies `hf_overrides` to a model's config, as if its config.json had been edited."""

import copy
import difflib
from collections.abc import Mapping
from typing import Any

_ROPE_FIELDS = {"rope_parameters", "rope_scaling", "rope_theta"}
_KEPT_BY_EVERY_ROPE_TYPE = "rope_theta", "partial_rotary_factor"


def _rope_parameters(current: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Configs spell RoPE in two ways. Overriding one with the other would lose the base, without a word."""
    given = dict(overrides.get("rope_parameters") or overrides.get("rope_scaling") or {})
    if "rope_theta" in overrides:
        given["rope_theta"] = overrides["rope_theta"]
    if any(isinstance(parameters, Mapping) for parameters in current.values()):
        if not given or not given.keys() <= current.keys():
            kinds = " and ".join(current)
            raise ValueError(f"hf_overrides must give this model's rope_parameters by layer type: {kinds}")
        changed = {kind: _rope_parameters(current[kind], {"rope_parameters": given[kind]}) for kind in given}
        return {**current, **changed}
    if "type" in given:
        given["rope_type"] = given.pop("type")
    if any(overrides.get(name, {}) is None for name in ("rope_parameters", "rope_scaling")):
        given.setdefault("rope_type", "default")
    if given.get("rope_type", current.get("rope_type")) != current.get("rope_type"):
        current = {name: current[name] for name in _KEPT_BY_EVERY_ROPE_TYPE if name in current}
    return {**current, **given}


def _check_name(name: str, config: Any, fields: Mapping[str, Any]) -> None:
    if name in fields or hasattr(config, name) or name in ("eos_token_id", "quantization_config"):
        return
    owners = [part for part in config.sub_configs if hasattr(getattr(config, part), name)]
    nearest = difflib.get_close_matches(name, [*fields, *vars(config)], n=1)
    hint = f" Put it under {owners[0]!r}." if owners else f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(f"hf_overrides has the field {name!r}, which a {config.model_type} config does not.{hint}")


def overridden_fields(config: Any, fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The `fields` from which transformers made `config`, with the overrides. Those of a sub-config are merged."""
    result = copy.deepcopy(dict(fields))
    for name, value in overrides.items():
        if name in _ROPE_FIELDS and (current := getattr(config, "rope_parameters", None)):
            result = {field: stated for field, stated in result.items() if field not in _ROPE_FIELDS}
            result["rope_parameters"] = _rope_parameters(current, overrides)
        elif name in config.sub_configs and isinstance(value, Mapping):
            result[name] = overridden_fields(getattr(config, name), fields.get(name) or {}, value)
        else:
            _check_name(name, config, fields)
            result[name] = copy.deepcopy(value)
    return result
