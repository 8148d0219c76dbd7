"""Runs transformers' own assisted generation, with ASD as its acceptance rule.

That loop accepts a draft when it is the argmax of the processed scores. So the rule is applied as a last logits
processor, which lifts a draft that it accepts above the rest. The scores are put back once the block is decided.
"""

import copy
from typing import Any

import torch
from transformers import GenerationMixin

from autodeploy.base import private_transformers
from autodeploy.core.asd import AsdLimits, asd_limits
from autodeploy.kernels import ops
from autodeploy.kernels.ops.sampling import Row

_KNOBS = ("assistant_asd_budget", "assistant_asd_local_ratio", "assistant_asd_max_mismatches")
_DRAFT_SOURCES = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")


class _Rule:
    """The ASD acceptance rule as a logits processor. It hooks a candidate generator to see its drafts."""

    def __init__(self, source: Any, limits: AsdLimits) -> None:
        self._propose = source.get_candidates
        self._learn = source.update_candidate_strategy
        source.get_candidates = self._get_candidates
        source.update_candidate_strategy = self._update
        self._limits = limits
        self._start = 0
        self._is_open = False
        self._drafts: list[int] = []
        self._lifted: list[tuple[int, float, float]] = []  # Each relaxed draft's place, score and regret.

    def _get_candidates(self, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        candidates, logits = self._propose(input_ids, *args, **kwargs)
        self._start = input_ids.shape[1]
        self._is_open = True
        self._lifted = []
        self._drafts = candidates[0, self._start :].tolist()
        return candidates, logits

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        place = input_ids.shape[1] - self._start
        if not self._is_open or place == len(self._drafts) or (draft := self._drafts[place]) == int(scores.argmax()):
            return scores
        logits = scores.float().cpu().repeat(2, 1)
        rows = torch.tensor([Row(0, 0, 0), Row(0, 1, 1, parent=0, token=draft, reach=len(self._drafts) - place)])
        limits = self._limits.after(sum(regret for _, _, regret in self._lifted), len(self._lifted))
        chosen = logits.argmax(1)
        regrets = ops.relax_asd(chosen, logits, rows, torch.tensor([limits], dtype=torch.float32))
        self._is_open = int(chosen[0]) == draft
        if not self._is_open:
            return scores
        self._lifted.append((place, float(logits[0, draft]), float(regrets[0])))
        return scores.index_fill(1, torch.tensor([draft], device=scores.device), torch.inf)

    def _update(self, input_ids: torch.Tensor, scores: torch.Tensor, matches: Any) -> None:
        for place, score, regret in self._lifted:
            scores[0, place, self._drafts[place]] = score
            self._limits = self._limits.after(regret)
        self._is_open = False
        self._learn(input_ids, scores, matches)


def generate(model: Any, **arguments: Any) -> Any:
    """`model.generate` with ASD. It takes the same arguments, and the three `assistant_asd_` options."""

    def setting(name: str) -> Any:
        configs = arguments.get("generation_config"), model.generation_config
        values = arguments.get(name), *(getattr(config, name, None) for config in configs)
        return next((value for value in values if value is not None), None)

    budget, local_ratio, max_mismatches = map(setting, _KNOBS)
    limits = asd_limits(budget, local_ratio, max_mismatches, prefix="assistant_asd_")
    arguments = {name: value for name, value in arguments.items() if name not in _KNOBS}
    if limits is None:
        return GenerationMixin.generate(model, **arguments)
    if setting("do_sample") or (setting("num_beams") or 1) > 1:
        raise ValueError("assistant_asd_budget applies to greedy decoding: pass do_sample=False and one beam")
    if setting("assistant_ensemble_weight") is not None:
        raise ValueError("assistant_asd_budget and assistant_ensemble_weight are different rules: drop one")
    if not any(map(setting, _DRAFT_SOURCES)):
        raise ValueError("assistant_asd_budget needs drafts: pass assistant_model or prompt_lookup_num_tokens")

    def source_with_rule(usual: Any, /, *, logits_processor: Any, **rest: Any) -> Any:
        source = usual(logits_processor=type(logits_processor)(logits_processor), **rest)
        logits_processor.append(_Rule(source, limits))
        return source

    if arguments.get("logits_processor") is not None:  # The caller's list may become the one that is added to.
        arguments["logits_processor"] = copy.copy(arguments["logits_processor"])
    return GenerationMixin.generate(private_transformers.with_candidate_generator(model, source_with_rule), **arguments)
