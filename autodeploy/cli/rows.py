"""The rows that `--prompt` or `--prompts` gives, with the flags that apply to each."""

import argparse
import itertools
from collections.abc import Sequence

from autodeploy import SamplingParams
from autodeploy.base.log import logger
from autodeploy.cli import options
from autodeploy.text.prompt_rows import PromptRow, row_of
from autodeploy.text.prompts import Encoded, PromptEncoder
from autodeploy.text.record_files import read_records


def rows_from(args: argparse.Namespace) -> list[PromptRow]:
    if args.prompt == "":
        raise ValueError("--prompt is empty")
    if args.prompts is None:
        return [PromptRow("", args.prompt)]
    if rows := list(map(row_of, itertools.islice(read_records(args.prompts), args.limit))):
        return rows
    raise ValueError(f"{args.prompts} holds no prompts")


def encoded(
    encoder: PromptEncoder, rows: Sequence[PromptRow], params: Sequence[SamplingParams] = (), *, raw: bool
) -> list[Encoded]:
    prompts = []
    for row, row_params in itertools.zip_longest(rows, params):
        with row.naming_its_place():
            prompts.append(row.encoded(encoder, row_params, raw=raw))
    return prompts


def params_of(
    row: PromptRow, args: argparse.Namespace, *, speculate: bool = True, seed: int | None = None
) -> SamplingParams:
    """As `options.params_from`, with the row's own fields in place of the flags'."""
    replaced = dict.fromkeys(row.sampling) | {"sampling_params": (args.sampling_params or {}) | row.sampling}
    with row.naming_its_place():
        return options.params_from(argparse.Namespace(**vars(args) | replaced), speculate=speculate, seed=seed)


def checked_params(rows: Sequence[PromptRow], args: argparse.Namespace) -> list[SamplingParams]:
    """Each row's. It logs the settings of the command that a row replaces."""
    shared = options.params_from(args)
    params = [params_of(row, args) if row.sampling else shared for row in rows]
    unset = SamplingParams(max_tokens=None)
    replaced: dict[str, str] = {}
    for row, row_params in zip(rows, params, strict=True):
        for name in row.sampling:
            if getattr(shared, name) not in (getattr(unset, name), getattr(row_params, name)):
                replaced.setdefault(name, row.place)
    for name, place in replaced.items():
        logger.warning("%s: a row's own %s replaces the command's %.80r.", place, name, getattr(shared, name))
    return params
