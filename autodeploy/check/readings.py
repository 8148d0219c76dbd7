"""The ways in which a head could read its target, and the search for one that is clearly better than its config's."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.core.interfaces import FINAL_NORM
from autodeploy.core.speculative import NAMED_BOUNDARIES
from autodeploy.factories.drafters.methods.eagle import EAGLE3

_USUAL_ROPE_BASES = 1e4, 1e5, 5e5, 1e6
_SHIFTS = -1, 1, -2, 2
_MOST_MOVES = 3
# A reading is clearly better if it wins by both: the first rules out chance, and the second a gain too small to matter.
_MIN_STANDARD_ERRORS = 4
_MIN_ACCEPTANCE_GAIN = 0.005
_RELATED_TOKENS = 16  # Neighbouring tokens' scores are not independent, so the error is estimated from runs of them.


class Reading(NamedTuple):
    boundaries: tuple[int, ...]
    rope_theta: float

    def settings(self, beside: "Reading | None" = None) -> dict[str, Any]:
        """As fields of `speculative_config`, less those that it shares with `beside`."""
        names = {boundary: name for name, boundary in NAMED_BOUNDARIES.items()}
        layers = [names.get(boundary, boundary - 1) for boundary in self.boundaries]
        fields = {"eagle3_layers_to_capture": layers, "rope_theta": self.rope_theta}
        shared = beside.settings() if beside else {}
        return {name: value for name, value in fields.items() if value != shared.get(name)}


class Score(NamedTuple):
    """For each token of the answers: whether the head's first choice was that token, and its log-probability."""

    is_right: Tensor
    logprobs: Tensor

    @property
    def acceptance(self) -> float:
        return float(self.is_right.float().mean())

    def is_clearly_above(self, other: "Score") -> bool:
        gains = torch.stack([run.sum() for run in (self.logprobs - other.logprobs).split(_RELATED_TOKENS)])
        is_certain = len(gains) > 2 and gains.mean() > _MIN_STANDARD_ERRORS * gains.std() / math.sqrt(len(gains))
        return bool(is_certain) and self.acceptance >= other.acceptance + _MIN_ACCEPTANCE_GAIN


class Neighbourhood:
    """The readings near the `stated` one, on a target with this many `layers` and that RoPE base."""

    def __init__(self, stated: Reading, layers: int, target_rope_theta: float | None) -> None:
        self.stated = stated
        self._rope_bases = sorted({*_USUAL_ROPE_BASES, target_rope_theta or stated.rope_theta})
        ladder = [*range(layers + 1), FINAL_NORM]
        rungs = [ladder.index(boundary) for boundary in stated.boundaries]
        shifted = ([rung + shift for rung in rungs] for shift in (0, *_SHIFTS))
        choices = [
            tuple(ladder[at] for at in rungs) for rungs in shifted if 0 <= min(rungs) <= max(rungs) < len(ladder)
        ]
        # Transformers' `hidden_states` has the last layer's only after the final norm, and a hook has it before.
        other_side = {layers: FINAL_NORM, FINAL_NORM: layers}
        choices += [tuple(other_side.get(boundary, boundary) for boundary in choice) for choice in choices]
        if len(stated.boundaries) == 3 and (default := EAGLE3.default_layers(layers)):
            choices.append(default)
        self._choices = list(dict.fromkeys(choices))
        self.boundaries = tuple(sorted({boundary for choice in self._choices for boundary in choice}))

    def around(self, reading: Reading) -> Iterable[Reading]:
        yield from (reading._replace(boundaries=choice) for choice in self._choices)
        yield from (reading._replace(rope_theta=base) for base in self._rope_bases)

    def search(self, score: Callable[[Reading], Score]) -> tuple[Reading, dict[Reading, Score]]:
        """The best reading, and all that were scored. One thing changes at a time, and only for a clear gain."""
        best = self.stated
        scores: dict[Reading, Score] = {}
        for _ in range(_MOST_MOVES):
            scores |= {reading: score(reading) for reading in dict.fromkeys(self.around(best)) if reading not in scores}
            better = [reading for reading in self.around(best) if scores[reading].is_clearly_above(scores[best])]
            if not better:
                break
            best = max(better, key=lambda reading: float(scores[reading].logprobs.mean()))
        return best, scores
