"""The seeds of rollouts."""

import random
from typing import Any


class Seeds:
    """They follow from the trainer's seed and step alone, so a run that is repeated or resumed has the same."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._step: int | None = None
        self._series: dict[bool, random.Random] = {}  # Training has its own, which no evaluation moves on.

    def draw(self, count: int) -> list[int]:
        trainer = self._trainer
        if trainer.state.global_step != self._step:
            self._step, self._series = trainer.state.global_step, {}
        is_training = trainer.model.training
        start = f"{trainer.args.seed} {trainer.accelerator.process_index} {self._step} {is_training}"
        series = self._series.setdefault(is_training, random.Random(start))
        return [series.getrandbits(63) for _ in range(count)]
