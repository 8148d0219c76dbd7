"""Train an EAGLE-3 head for a model. Run the same command again to resume."""

import argparse
import dataclasses
import os
import shlex
from pathlib import Path

import torch

from autodeploy.base.flag_values import flag_of
from autodeploy.train import train_head
from autodeploy.train.config import TrainConfig

_NUMBERS = {
    "minutes": (float, "for data and training together"),
    "own_prompts": (float, "the fraction of prompts, from 0 to 1, that the model generates itself beside --prompts"),
    "max_data_tokens": (int, "stop generating data at this many tokens"),
    "max_answer_tokens": (int, "per answer that the model generates"),
    "epochs": (float, "end after this many passes over the data, if time is left"),
    "draft_vocab_size": (int, "the tokens that the head can draft (default: an eighth, and at least 6144)"),
    "unroll": (int, "the draft depth that it is trained for"),
    "seed": (int, "for the data and the starting weights"),
}
_FLAGS = {
    "skip_bad_rows": "name and leave out empty, malformed and over-long rows, instead of stopping",
    "overwrite": "replace a head, or a run with other settings, in the output folder",
    "keep_data": "keep the stored hidden states, to train on them again",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="the head's folder")
    parser.add_argument(
        "--prompts", type=Path, metavar="FILE", help="prompts or conversations (default: the model generates its own)"
    )
    parser.add_argument("--init", metavar="HEAD", help="an EAGLE-3 head to go on training, by its Hub id or folder")
    for name, (kind, text) in _NUMBERS.items():
        default = getattr(TrainConfig, name)
        if default is not None:
            text += f" (default: {default})"
        parser.add_argument(flag_of(name), type=kind, metavar="N", help=text)
    parser.add_argument("--layers", type=int, nargs=3, metavar="N", help="the layers whose outputs it reads, from 0")
    for name, text in _FLAGS.items():
        parser.add_argument(flag_of(name), action="store_true", help=text)


def run(args: argparse.Namespace) -> int:
    for name in ("adapter", "hf_config_path", "hf_overrides"):
        if vars(args)[name] is not None:
            raise ValueError(f"train does not take {flag_of(name)}: give a folder that loads without it")
    if args.threads:
        torch.set_num_threads(args.threads)
    settings = {field.name: vars(args).get(field.name) for field in dataclasses.fields(TrainConfig)}
    result = train_head(args.model, args.output, **settings)
    if os.environ.get("RANK", "0") == "0":
        measured = {"before": result.initial_acceptance} if args.init else {}
        measured |= {"trainer": result.acceptance, "engine": result.engine_acceptance}
        for source, rates in measured.items():
            print(f"Held-out acceptance per position, {source}: {', '.join(f'{rate:.1%}' for rate in rates) or '-'}")
        print(f"Try it: {shlex.join(['autodeploy', 'chat', args.model, '--draft', str(result.output)])}")
    return 0
