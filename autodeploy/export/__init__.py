"""Writes a target and its drafter as ONNX."""
