"""Check a model's weights, its compiled logits, the equality of its outputs, and its drafter."""

import argparse
import json
import shutil
import textwrap
from collections.abc import Iterator

from autodeploy.base.errors import CheckpointError, UnsupportedModelError
from autodeploy.base.flag_values import positive
from autodeploy.base.log import logger, warning_once
from autodeploy.check.deployment import Deployment
from autodeploy.check.prompts import default_prompts
from autodeploy.check.verdict import Verdict
from autodeploy.check.verdicts import ANSWER_TOKENS, NAMES, verdicts
from autodeploy.cli import flags, options, rows
from autodeploy.text.prompt_rows import PromptRow, answer_fields, warn_of_unused

_MAX_PROMPTS = 256
_INDENT = 22


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_prompt_options(parser, required=False)
    parser.add_argument(
        "--max-tokens",
        type=positive,
        default=ANSWER_TOKENS,
        metavar="N",
        help="per answer that the drafter is scored on (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def _given_prompts(args: argparse.Namespace) -> list[PromptRow] | None:
    if args.prompt is None and args.prompts is None:
        if args.raw or args.limit:
            raise ValueError(f"{'--raw' if args.raw else '--limit'} applies to your own prompts: give --prompts")
        return None
    prompts = rows.rows_from(args)
    if len(prompts) > _MAX_PROMPTS:
        raise ValueError(f"{args.prompts} has {len(prompts):,} prompts, and a check takes {_MAX_PROMPTS}: pass --limit")
    warn_of_unused(prompts, lambda row: [*row.ids, *answer_fields(row)])
    return prompts


def _verdicts(args: argparse.Namespace) -> Iterator[tuple[str, Verdict]]:
    if args.max_tokens < 3:
        raise ValueError("--max-tokens must be 3 or more, since an answer's first and last tokens are not drafted")
    prompts = _given_prompts(args)
    try:
        deployment = Deployment(args.model, options.llm_options(args))
    except (CheckpointError, UnsupportedModelError) as error:
        yield NAMES[0], Verdict("They do not load.", [str(error)])
        yield from ((name, Verdict("The weights cannot run.", is_skipped=True)) for name in NAMES[1:])
        return
    if prompts is None:
        encoded = default_prompts(deployment)
    else:
        encoded = [prompt.token_ids for prompt in rows.encoded(deployment.encoder, prompts, raw=args.raw)]
    yield from verdicts(deployment, encoded, args.max_tokens)


def _print(name: str, verdict: Verdict) -> None:
    """A setting to copy stays on one line."""
    status = verdict.status.upper() if verdict.findings else verdict.status
    width = max(shutil.get_terminal_size((160, 0)).columns, 2 * _INDENT)
    start = f"{name.capitalize():13}{status}"
    for index, line in enumerate(verdict.lines()):
        indents = {"initial_indent": start.ljust(_INDENT), "subsequent_indent": " " * (_INDENT + 2 * bool(index))}
        print(textwrap.fill(line, width, **indents, break_long_words=False, break_on_hyphens=False), flush=True)  # type: ignore[arg-type]
        start = ""
    if setting := verdict.details.get("better_setting"):
        print(f"{'':{_INDENT}}Add this to --speculative-config: {json.dumps(setting)}")


@warning_once()
def run(args: argparse.Namespace) -> int:
    found = {}
    for name, verdict in _verdicts(args):
        found[name] = verdict
        logger.info("%s: %s", name.capitalize(), verdict.status)
    has_passed = not any(verdict.findings for verdict in found.values())
    if args.json:
        checks = {name: verdict.as_json() for name, verdict in found.items()}
        print(json.dumps({"model": args.model, "passed": has_passed, **checks}, indent=2))
    else:
        for name, verdict in found.items():
            _print(name, verdict)
    return 0 if has_passed else 1
