"""Generates the kernels of row ops, one for each `Region`. An op that runs alone is a region of one member.

`primitives` spells the ops with a few kinds of vector, `writer` turns those into lines of Triton, `source` shares a
row among programs, and `launcher` runs the result. The lines call the functions of `functions`.
"""
