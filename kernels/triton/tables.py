"""Reads the fields of the tables in `ops/sampling.py` by name. A row that is padding has the request -1."""

from collections.abc import Sequence

import triton
import triton.language as tl
from autodeploy.kernels.ops.sampling import Factors, Row, Rule, Settings
from autodeploy.kernels.triton.launch import Value
from triton.language import constexpr

ROW, SETTINGS, FACTORS = (constexpr(len(table._fields)) for table in (Row, Settings, Factors))
EXACT, RATIO_TEST = constexpr(int(Rule.EXACT)), constexpr(int(Rule.RATIO_TEST))


def _columns(fields: Sequence[str], names: str) -> list[constexpr]:
    return [constexpr(fields.index(name)) for name in names.split()]


REQUEST, OFFSET, DEPTH, MASK, PARENT, TOKEN, REACH = _columns(
    Row._fields, "request offset depth mask parent token reach"
)
SEED, SAMPLE, RULE, TOP_K, LENGTH = _columns(Settings._fields, "seed sample rule top_k length")
PROMPT_LENGTH, MIN_LENGTH, FIRST_BIAS = _columns(Settings._fields, "prompt_length min_length first_bias")
FIRST_ID, BIASED, STOPS, HISTORY = _columns(Settings._fields, "first_id biased stops history")
TEMPERATURE, TOP_P, MIN_P, REPETITION = _columns(Factors._fields, "temperature top_p min_p repetition_penalty")
FREQUENCY, PRESENCE = _columns(Factors._fields, "frequency_penalty presence_penalty")
THRESHOLD_SINGLE, THRESHOLD_ACC = _columns(Factors._fields, "threshold_single threshold_acc")


@triton.jit
def described(rows: Value, settings: Value, factors: Value, row: Value) -> tuple[Value, Value, Value, Value]:
    """Pointers to a row's three records, and its temperature, which for padding is 0."""
    request = tl.load(rows + row * ROW + REQUEST)
    numbers = factors + tl.maximum(request, 0) * FACTORS
    temperature = tl.load(numbers + TEMPERATURE, request >= 0, 0.0)
    return rows + row * ROW, settings + tl.maximum(request, 0) * SETTINGS, numbers, temperature
