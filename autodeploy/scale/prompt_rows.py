"""Answers the rows of a prompt file on Ray's replicas."""

import json
import logging
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow
import ray

from autodeploy.core.sampling import SamplingParams
from autodeploy.runtime.output.stream import RequestStream
from autodeploy.scale.batches import BATCH_SIZE, on_replicas
from autodeploy.scale.cluster import Replica, plan_replicas
from autodeploy.text.prompt_rows import PromptRow, answer_of


class _Answer:
    """Rows travel pickled, since a table would give each the fields of all the others."""

    def __init__(self, replica: Replica, raw: bool) -> None:
        self._llm = replica.open()
        self._raw = raw

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        started = [self._start(*pickle.loads(request)) for request in batch["request"].to_pylist()]
        answers = [entry if isinstance(entry, dict) else answer_of(entry.result) for entry in started]
        return pyarrow.table({"answer": list(map(json.dumps, answers))})

    def _start(self, row: PromptRow, params: SamplingParams) -> RequestStream | dict[str, Any]:
        client = self._llm.engine_client
        try:
            return client.start(row.encoded(client.encoder, params, raw=self._raw), params, streaming=False)
        except ValueError as error:
            return {"error": str(error)}


def answers_in_order(
    requests: Sequence[tuple[PromptRow, SamplingParams]],
    model: str,
    llm_options: dict[str, Any],
    *,
    replicas: int,
    threads: int | None,
    raw: bool,
) -> Iterator[dict[str, Any]]:
    """What `answer_of` gives for each row."""
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order, context.enable_progress_bars = True, False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    size = min(-(-len(requests) // replicas), BATCH_SIZE)
    pickled = list(map(pickle.dumps, requests))
    blocks = [pyarrow.table({"request": pickled[start : start + size]}) for start in range(0, len(pickled), size)]
    replica = plan_replicas(model, llm_options, replicas, threads)
    try:
        answers = on_replicas(ray.data.from_arrow(blocks), _Answer, (raw,), replica, replicas, size)
        yield from (json.loads(row["answer"]) for row in answers.iter_rows())
    except ray.exceptions.RayError as error:
        raise ValueError(f"The replicas failed: {str(error).strip().splitlines()[-1]}") from error
