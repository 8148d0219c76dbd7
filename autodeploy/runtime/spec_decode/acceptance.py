"""Each draft's acceptance probability, learnt from what its source claimed and what the target then said.

`kernels/host/drafts.cpp` does the arithmetic, for a whole batch at a time.
"""

import numpy as np

# The drafter's first child and its later ones, a suffix draft, and for a node that has children from both sources: one
# from the drafter alone, from the index alone, and from both.
_NUM_KINDS = 6
_BINS_PER_KIND = 9
_PRIOR_COUNT = 4  # A source's claim counts as this many outcomes.


class AcceptanceStats:
    """Calibrates the probabilities that the drafter and the suffix index claim, in bins of like claims.

    A bin holds how much more often than claimed its drafts are accepted, and the number of outcomes behind that.
    """

    def __init__(self) -> None:
        self.bins = np.zeros((_NUM_KINDS * _BINS_PER_KIND, 2), np.float32)
        self.loosen()

    def loosen(self) -> None:
        """Lets the next few outcomes outweigh all that is known."""
        self.bins[:, 1] = _PRIOR_COUNT
