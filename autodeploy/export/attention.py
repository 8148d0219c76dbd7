"""Attention in standard ONNX, over explicit caches and under the caller's mask."""

import functools
from typing import Any

import numpy as np

from autodeploy.export.row_ops import Value
from autodeploy.export.writer import Writer


class Attention:
    """Adds the inputs and outputs of one layer's cache with each call."""

    def __init__(self, writer: Writer, *, has_context: bool) -> None:
        self._w, self._layers, self._has_context = writer, 0, has_context
        writer.input("mask", np.bool_, "tokens", "present")
        writer.input("past_positions", np.int64, "past")
        self._mask = functools.cache(self._narrowed)

    def __call__(self, call: Any) -> str:
        """`call` is an `AttentionCall`, with values in place of its nodes."""
        q, k, v, heads, spec = call.q, call.k, call.v, call.kv_heads, call.spec
        w, group = self._w, q.width // k.width
        keys, values = self._cached("key", k, call.context_k, heads), self._cached("value", v, call.context_v, heads)
        self._layers += 1
        queries = w("Transpose", w.rows(q, heads, group, k.width // heads), perm=[1, 2, 0, 3])
        scores = w("Mul", w("MatMul", queries, w("Transpose", keys, perm=[0, 1, 3, 2])), spec.scale)
        if spec.softcap:
            scores = w("Mul", w("Tanh", w("Div", scores, spec.softcap)), spec.softcap)
        scores = w("Where", self._mask(**spec.lookback._asdict()), scores, -np.inf)
        if spec.sinks:
            column = w("Concat", w("Shape", scores, end=3), [1], axis=0)
            scores = w("Concat", scores, w("Expand", w.rows(spec.sinks, group, 1, 1), column), axis=3)
        weights = w("Softmax", scores)
        mixed = w("MatMul", w("Slice", weights, [0], [-1], [3]) if spec.sinks else weights, values)
        return w.rows(w("Transpose", mixed, perm=[2, 0, 1, 3]), group * v.width)

    def _cached(self, side: str, new: Value, context: Value | None, heads: int) -> str:
        w, width = self._w, new.width // heads
        past = w.input(f"past_{side}_{self._layers}", np.float32, heads, "past", width)
        added = [w("Transpose", w.rows(rows, heads, width), perm=[1, 0, 2]) for rows in (context, new) if rows]
        present = w("Concat", past, *added, axis=1)
        w.output(f"present_{side}_{self._layers}", present, np.float32, heads, "present", width)
        return w("Unsqueeze", present, [1])

    def _narrowed(self, window: int, chunk: int) -> str:
        """Windows and chunks count positions, so the caller's mask need only describe the tree."""
        w, mask = self._w, "mask"
        if not window and not chunk:
            return mask
        keys = w("Concat", "past_positions", *["context_positions"] * self._has_context, "positions", axis=0)
        queries = w.rows("positions", 1)
        if window:
            mask = w("And", mask, w("Less", w("Sub", queries, keys), window))
        return w("And", mask, w("Equal", w("Div", queries, chunk), w("Div", keys, chunk))) if chunk else mask
