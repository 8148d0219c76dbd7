"""Which guesses at the next step the host may use."""

import pytest

from autodeploy.core.step_inputs import INPUT_SPECS, Span, StepInputs
from autodeploy.runtime.gpu.run_ahead import Guess, RunAhead, rewritten

TREES_OF_TWO_LEVELS = RunAhead(page_size=8, num_lookahead_slots=3, max_depth=2)


def step_with(num_cached, slots):
    given = {"spans": [Span(0, 5, num_cached, num_cached)], "target_state_slots": [slots]}
    return StepInputs.from_lists({name: [] for name in INPUT_SPECS} | given)


@pytest.mark.parametrize(("num_cached", "fits"), [(9, True), (11, True), (12, False), (15, False)])
def test_a_guess_may_lack_only_a_checkpoint_that_no_accepted_path_reaches(num_cached, fits):
    """The checkpoint at 16 tokens was planned after the guess. A step adds up to 3, and a drafter reads 1 more."""
    before = step_with(num_cached, [0, 1, -1, -1])
    guess = Guess(before, rewritten(before), TREES_OF_TWO_LEVELS)
    assert guess.fits(step_with(num_cached, [1, 0, -1, 4])) == fits
