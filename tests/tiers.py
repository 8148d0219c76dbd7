"""Cases that only `make test-all` runs: slow ones, beside which a quicker one takes the same path."""

import pytest


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def usually_without(slow, cases):
    assert set(slow) <= set(cases)
    return [thorough(case) if case in slow else case for case in cases]
