"""The ordered list of conversations that a run generates. It depends only on the seed and the user's rows."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autodeploy.train.data.dataset import Row

_HELD_OUT_EVERY = 7
_MAX_HELD_OUT = 48
# Labels are the target's whole distributions, so sampling only decides how varied the text is.
_TEMPERATURES = 0.2, 0.9


class Task(NamedTuple):
    """One conversation to generate."""

    number: int
    row: Row | None  # `None` if the target is to generate the prompt too.
    held_out: bool
    temperature: float
    seed: int


def plan(rows: Sequence[Row], synthetic_fraction: float, seed: int) -> Iterator[Task]:
    """Yields the tasks: each row once, then the prompts again. A held-out row gets one greedy answer, and no other."""
    rng = random.Random(seed)
    unused = list(rows)
    rng.shuffle(unused)
    reusable: list[Row] = []
    repeats = 0
    for number in itertools.count():
        held_out = number % _HELD_OUT_EVERY == 0 and number < _MAX_HELD_OUT * _HELD_OUT_EVERY
        if rng.random() < synthetic_fraction or (synthetic_fraction and not (unused or reusable)):
            row = None
        elif unused:
            row = unused.pop()
            if held_out:
                row = row._replace(ids=row.ids[: row.answer_start])
            elif row.is_prompt:
                reusable.append(row)
        elif reusable:
            row = reusable[repeats % len(reusable)]
            held_out = False
            repeats = repeats + 1
        else:
            return
        yield Task(number, row, held_out, 0 if held_out else rng.uniform(*_TEMPERATURES), rng.getrandbits(62))
