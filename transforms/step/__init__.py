"""Makes the step graph out of the target's graph and the drafter's."""
