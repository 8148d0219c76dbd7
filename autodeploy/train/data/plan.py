"""Which conversations a run is to have, in order. The plan depends only on the seed and the user's rows."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autodeploy.train.data.dataset import Row

_HELD_OUT_EVERY, _HELD_OUT = 7, 48
# Labels are the target's whole distributions, so sampling only decides how varied the text is.
_TEMPERATURES = 0.2, 0.9


class Task(NamedTuple):
    number: int
    row: Row | None  # `None` if the target is to write the prompt too.
    held_out: bool
    temperature: float
    seed: int


def plan(rows: Sequence[Row], own_share: float, seed: int) -> Iterator[Task]:
    """Uses each row once, then has the prompts answered again. A held-out row gets a greedy answer, and no other."""
    rng, unused = random.Random(seed), list(rows)
    rng.shuffle(unused)
    reusable: list[Row] = []
    repeats = 0
    for number in itertools.count():
        held_out = number % _HELD_OUT_EVERY == 0 and number < _HELD_OUT * _HELD_OUT_EVERY
        if rng.random() < own_share or (own_share and not (unused or reusable)):
            row = None
        elif unused:
            row = unused.pop()
            if held_out:
                row = row._replace(ids=row.ids[: row.answer_start])
            elif row.is_prompt:
                reusable.append(row)
        elif reusable:
            row, held_out, repeats = reusable[repeats % len(reusable)], False, repeats + 1
        else:
            return
        yield Task(number, row, held_out, 0 if held_out else rng.uniform(*_TEMPERATURES), rng.getrandbits(62))
