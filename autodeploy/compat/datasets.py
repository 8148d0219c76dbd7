"""The prompts for vLLM's speculative decoding script: random tokens, or a file's."""

import argparse
import itertools
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autodeploy.base.errors import warn_caller
from autodeploy.base.validation import check_integer
from autodeploy.text.prompt_rows import row_of, warn_of_unused
from autodeploy.text.record_files import read_records

_FILE_DATASETS = "custom", "spec_bench"
_RANDOM_PROMPTS = 1000


@dataclass(frozen=True)
class SampleRequest:
    prompt: str
    prompt_len: int
    multi_modal_data: None = None


def add_dataset_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dataset-name", default="random", help="random, or with a file custom or spec_bench")
    parser.add_argument("--dataset-path", type=Path, help="a prompt file")
    parser.add_argument("--num-prompts", type=int, help=f"(default: all of a file, or {_RANDOM_PROMPTS})")
    parser.add_argument("--skip-chat-template", action="store_true", help="take a file's prompts as they are")
    parser.add_argument("--random-input-len", type=int, default=1024, help="tokens drawn for a random prompt")
    parser.add_argument("--seed", type=int, default=0, help="for random prompts")


def _random_prompts(args: argparse.Namespace, tokenizer: Any) -> list[str]:
    if args.dataset_path is not None:
        raise ValueError("--dataset-path needs --dataset-name custom or spec_bench")
    check_integer("--random-input-len", args.random_input_len, 1)
    ordinary = sorted(set(range(tokenizer.vocab_size)) - set(tokenizer.all_special_ids))
    draws = random.Random(args.seed)
    count = args.num_prompts or _RANDOM_PROMPTS
    return [tokenizer.decode(draws.choices(ordinary, k=args.random_input_len)) for _ in range(count)]


def _file_prompts(args: argparse.Namespace, tokenizer: Any) -> list[str]:
    """In the file's order. None is repeated, since suffix drafts would then flatter the acceptance rate."""
    if args.dataset_path is None:
        raise ValueError(f"--dataset-name {args.dataset_name} needs --dataset-path")
    records = list(itertools.islice(read_records(Path(args.dataset_path)), args.num_prompts))
    prompts = [record.prompt() for record in records]
    warn_of_unused(map(row_of, records), lambda row: [*row.chat_fields, *row.sampling])
    if len(prompts) < (args.num_prompts or 1):
        warn_caller(f"{args.dataset_path} has only {len(prompts)} prompts")
    if args.skip_chat_template:
        return prompts
    questions = ([{"role": "user", "content": prompt}] for prompt in prompts)
    return [tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) for chat in questions]


def get_samples(args: argparse.Namespace, tokenizer: Any) -> list[SampleRequest]:
    check_integer("--num-prompts", args.num_prompts, 1)
    if args.dataset_name not in ("random", *_FILE_DATASETS):
        raise ValueError(
            f"--dataset-name {args.dataset_name} is not supported: save its prompts in a file, "
            "and pass --dataset-name custom --dataset-path FILE"
        )
    if getattr(args, "enable_multimodal_chat", False):
        raise ValueError("these prompts are text, not conversations: leave out --backend openai-chat")
    prompts = (_random_prompts if args.dataset_name == "random" else _file_prompts)(args, tokenizer)
    return [SampleRequest(text, len(tokenizer.encode(text, add_special_tokens=False))) for text in prompts]
