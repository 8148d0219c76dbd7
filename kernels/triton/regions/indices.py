"""Finds the arithmetic that gives an array's entries from their places, so that a kernel needs no table of them.

Triton also reads from such arithmetic which loads are contiguous.
"""

import functools
import math

import numpy as np


@functools.cache
def divisors(number: int) -> list[int]:
    """The largest first."""
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)}, reverse=True)


def _digit(place: str, unit: int, radix: int, *, is_last: bool) -> str:
    quotient = place if unit == 1 else f"{place} // {unit}"
    return quotient if is_last else f"{quotient} % {radix}"


def formula(values: np.ndarray, place: str) -> str | None:
    """A sum of multiples of the digits of `place`, in some mixed radix. Negative values may come out as anything."""
    places = np.flatnonzero(values >= 0)
    known = values[places]
    terms, unit, length = [], 1, len(values)
    while length > 1:
        gaps, rises = np.diff(places), np.diff(known)
        stride = int(rises[gaps == 1][0]) if (gaps == 1).any() else 0
        breaks = np.flatnonzero(rises != stride * gaps)
        before, after = places[breaks], places[breaks + 1]
        radix = next(radix for radix in divisors(length) if (before // radix != after // radix).all())
        if radix == 1:
            return None
        if stride:
            digit = _digit(place, unit, radix, is_last=radix == length)
            terms.append(digit if stride == 1 else f"{digit} * {stride}")
        known = known - stride * (places % radix)
        places, firsts = np.unique(places // radix, return_index=True)
        known, unit, length = known[firsts], unit * radix, length // radix
    return " + ".join([*terms, str(known[0])] if known[0] or not terms else terms)


def conditions(flags: np.ndarray, place: str) -> list[str] | None:
    """Bounds on the digits of `place`, which all hold just where a flag is set. Some flag must be."""
    found, unit = [], 1
    while not flags.all():
        for radix in divisors(len(flags))[:-1]:
            table = flags.reshape(-1, radix)
            rows, columns = np.asarray(table.any(1)), np.flatnonzero(table.any(0))
            low, end = columns[0], columns[-1] + 1
            if table[rows, low:end].all():
                break
        else:
            return None
        digit = _digit(place, unit, radix, is_last=radix == len(flags))
        found += [f"({digit} >= {low})"] * bool(low) + [f"({digit} < {end})"] * bool(end < radix)
        flags, unit = rows, unit * radix
    return found
