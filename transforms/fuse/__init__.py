"""Joins row ops, so that fewer kernels run."""
