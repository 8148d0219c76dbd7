"""What changes an answer or a head's acceptance: rounding, approximate rules and training."""
