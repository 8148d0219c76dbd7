"""Offline batches through Ray Data."""

import dataclasses
import json
import os
from typing import Any

import pyarrow
import ray

from autodeploy.base.validation import check_integer
from autodeploy.core.outputs import record_of
from autodeploy.core.sampling import SamplingParams
from autodeploy.runtime.output.stream import RequestStream
from autodeploy.scale.cluster import Replica, plan_replicas
from autodeploy.text.prompts import implied_by

BATCH_SIZE = 64
_RETRIES = 5
_COLUMNS = {
    "generated_text": ("text", pyarrow.string()),
    "generated_tokens": ("token_ids", pyarrow.list_(pyarrow.int64())),
    "finish_reason": ("finish_reason", pyarrow.string()),
    "error": ("error", pyarrow.string()),
}


def _set(fields: Any) -> Any:
    """Arrow gives every row the fields of all the others, as nulls."""
    if isinstance(fields, dict):
        return {name: _set(value) for name, value in fields.items() if value is not None}
    return list(map(_set, fields)) if isinstance(fields, list) else fields


class Generate:
    """Ray runs a batch again if its replica dies, and drops what that had given."""

    def __init__(self, replica: Replica, params: SamplingParams, as_chat: bool) -> None:
        self._llm = replica.open()
        self._params = params
        self._as_chat = as_chat

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        inputs = [name for name in ("prompt", "messages", "sampling_params") if name in batch.column_names]
        if not {"prompt", "messages"} & set(inputs):
            raise ValueError(f"the dataset needs a column 'prompt' or 'messages'; it has {batch.column_names}")
        if taken := [name for name in (*_COLUMNS, "details") if name in batch.column_names]:
            raise ValueError(f"the dataset already has a column {taken[0]!r}, which would be overwritten: rename it")
        started = [self._start(_set(row)) for row in batch.select(inputs).to_pylist()]
        records = [row if isinstance(row, dict) else record_of(row.result) for row in started]
        for column, (name, kind) in _COLUMNS.items():
            batch = batch.append_column(column, pyarrow.array([record.pop(name, None) for record in records], kind))
        return batch.append_column("details", pyarrow.array(map(json.dumps, records), pyarrow.string()))

    def _start(self, row: dict[str, Any]) -> RequestStream | dict[str, Any]:
        encoder = self._llm.engine_client.encoder
        try:
            fields = row.get("sampling_params", {})
            if not isinstance(fields := json.loads(fields) if isinstance(fields, str) else fields, dict):
                raise ValueError("a row's sampling_params must be a dict or its JSON")
            if isinstance(row.get("sampling_params"), dict) and isinstance(fields.get("json_schema"), dict):
                raise ValueError("a row's json_schema must be JSON text, since a table would merge it with the others'")
            params = SamplingParams(**dataclasses.asdict(self._params) | fields) if fields else self._params
            if params.n != 1 or ("prompt" in row) == ("messages" in row):
                raise ValueError("a row needs either a prompt or messages, and gets one answer, so n must be 1")
            if "messages" in row:
                prompt = encoder.encode_chat(row["messages"], add_generation_prompt=True, **implied_by(params))
            elif self._as_chat:
                prompt = encoder.encode_question(row["prompt"], params)
            else:
                prompt = encoder.encode(row["prompt"])
            return self._llm.engine_client.start(prompt, params, streaming=False)
        except (ValueError, RecursionError) as error:
            return {"error": str(error)}


def generate_dataset(
    dataset: "ray.data.Dataset",
    model: str | os.PathLike[str],
    sampling_params: SamplingParams | None = None,
    *,
    replicas: int = 1,
    threads: int | None = None,
    batch_size: int = BATCH_SIZE,
    as_chat: bool = False,
    **llm_options: Any,
) -> "ray.data.Dataset":
    """Adds an answer to each row's `prompt` or `messages`. Like any step of a dataset, it runs when that is read."""
    check_integer("batch_size", batch_size, 1)
    if not isinstance(params := sampling_params or SamplingParams(), SamplingParams) or params.n != 1:
        raise ValueError("sampling_params must be a SamplingParams whose n is 1: repeat a row for more answers")
    replica = plan_replicas(model, llm_options, replicas, threads)
    return on_replicas(dataset, Generate, (params, as_chat), replica, replicas, batch_size)


def on_replicas(
    dataset: "ray.data.Dataset", worker: type, arguments: tuple[Any, ...], replica: Replica, count: int, batch_size: int
) -> "ray.data.Dataset":
    """Gives each batch, as a table, to one of `count` actors. Each is a `worker(replica, *arguments)`."""
    return dataset.map_batches(
        worker,
        batch_size=batch_size,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=count),
        fn_constructor_args=(replica, *arguments),
        max_restarts=-1,
        max_task_retries=_RETRIES,
        **replica.resources,
    )
