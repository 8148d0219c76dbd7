"""Each draft's acceptance probability, learnt from what its source claimed and what the target then said.

`kernels/host/drafts.cpp` does the arithmetic, for a whole batch at a time.
"""

import numpy as np

# The drafter's first child and its later ones, a suffix draft, and for a node that has children from both sources: one
# from the drafter alone, from the index alone, and from both.
_NUM_KINDS = 6
_BINS_PER_KIND = 9
_PRIOR_COUNT = 4  # A source's claim counts as this many outcomes.
_MOST_LOOSE_CLAIMS = 16


class AcceptanceStats:
    """Calibrates the probabilities that the drafter and the suffix index claim.

    A kind's tally holds how many of its drafts were right, and how many were claimed to be. That soon shows a useless
    source. A bin of like claims holds how much more often still its drafts are accepted, and the outcomes behind that.
    """

    def __init__(self) -> None:
        self.tallies = np.zeros((_NUM_KINDS, 2), np.float32)
        self.bins = np.zeros((_NUM_KINDS * _BINS_PER_KIND, 2), np.float32)
        self.loosen()

    def forget(self) -> None:
        self.tallies[:] = self.bins[:] = 0
        self.loosen()

    def loosen(self) -> None:
        """Lets the next few outcomes outweigh all that is known."""
        self.bins[:, 1] = _PRIOR_COUNT
        self.tallies *= np.minimum(_MOST_LOOSE_CLAIMS / np.maximum(self.tallies[:, 1:], 1), 1)
