"""Show what compiling does to a model and its drafter, and where a step's time goes."""

import argparse
import json
from pathlib import Path
from typing import Any

from autodeploy import LLM
from autodeploy.base.device import chosen_device
from autodeploy.base.flag_values import positive
from autodeploy.base.log import warning_once
from autodeploy.base.staging import staging_folder
from autodeploy.base.validation import check_choice
from autodeploy.cli import options
from autodeploy.compat.options import engine_config
from autodeploy.inspect import findings
from autodeploy.inspect.answer import Answer, answer
from autodeploy.inspect.difference import difference_lines
from autodeploy.inspect.inspection import Inspection
from autodeploy.inspect.listing import lines_of
from autodeploy.inspect.page import render_page
from autodeploy.inspect.profile import Profile, measure
from autodeploy.inspect.profile_tables import profile_lines
from autodeploy.inspect.summary import escaped, summary_lines
from autodeploy.text.prompt_rows import PromptRow

_MAX_TOKENS = 48
_PROFILED_PROMPT = "Explain how a bicycle's gears work."
_PROFILED_IDS = list(range(1, 17))  # For a model without a tokenizer.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--after", metavar="PASS", help="print the graph after this pass")
    shown.add_argument("--diff", metavar="PASS", help="print what this pass changed")
    parser.add_argument(
        "--graph", metavar="NAME", help="for --after and --diff (default: the first graph that has the pass)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page with the step graph and every diff")
    parser.add_argument("--profile", action="store_true", help="load the weights, and time each op and module")
    parser.add_argument(
        "--prompt", metavar="TEXT", help="load the weights, and answer this: for each step's tree, and for --profile"
    )
    parser.add_argument("--max-tokens", type=positive, metavar="N", help=f"of that answer (default: {_MAX_TOKENS})")
    parser.add_argument("--raw", action="store_true", help="do not wrap the prompt in the model's chat template")


def _shows_trees(args: argparse.Namespace) -> bool:
    return bool(args.prompt and (args.html or args.json) and options.speculative_config(args))


def _check(args: argparse.Namespace) -> None:
    for name in ("after", "diff", "graph", "prompt"):
        if getattr(args, name) == "":
            raise ValueError(f"--{name} is empty")
    if args.graph and not (args.after or args.diff):
        raise ValueError("--graph needs --after or --diff")
    if not (args.prompt or args.profile) and (args.max_tokens or args.raw or args.tokenizer):
        raise ValueError("--max-tokens, --raw and --tokenizer need --prompt or --profile")
    if args.prompt and not (args.profile or _shows_trees(args)):
        raise ValueError("--prompt needs --profile, or else --draft with --html or --json, which show its trees")
    if args.html and (args.html.is_dir() or not args.html.parent.is_dir()):
        raise OSError(f"--html must name a file in a folder that exists; got {args.html}")
    if args.profile and (device := chosen_device(args.device)) != "cpu":
        raise ValueError(
            f"--profile times a CPU's kernels, and the model would run on {device}, which replays each step as one "
            "CUDA graph. Pass --device cpu, or use a GPU profiler such as Nsight Systems"
        )


def _one_pass(inspection: Inspection, args: argparse.Namespace) -> tuple[list[str], dict[str, Any]]:
    """What --after or --diff shows, as text and as data."""
    name = args.after or args.diff
    listings = inspection.listings
    check_choice("--graph", args.graph or "target", listings)
    graphs = [args.graph] if args.graph else list(listings)
    pass_names = dict.fromkeys(pass_name for graph in graphs for pass_name in listings[graph])
    check_choice("--after" if args.after else "--diff", name, pass_names)
    graph = next(graph for graph in graphs if name in listings[graph])
    if args.after:
        return lines_of(listings[graph][name]), {"after": findings.graph_after(graph, name, listings[graph][name])}
    hunks = inspection.difference(graph, name)
    lines = difference_lines(hunks) or [f"{name} changed nothing."]
    return lines, {"diff": findings.graph_difference(graph, name, hunks)}


def _prompt(llm: LLM, args: argparse.Namespace) -> list[int]:
    """The built-in one is cut to leave half of a short context for the answer."""
    if args.prompt:
        return PromptRow("", args.prompt).encoded(llm.engine_client.encoder, raw=args.raw).token_ids
    prompt = _PROFILED_IDS
    if llm.tokenizer is not None:
        prompt = PromptRow("", _PROFILED_PROMPT).encoded(llm.engine_client.encoder.unlimited(), raw=args.raw).token_ids
    return prompt[-((llm.config.max_seq_len or 0) // 2) :]


def _run_model(args: argparse.Namespace) -> tuple[Answer | None, Profile | None]:
    if not (args.prompt or args.profile):
        return None, None
    with LLM(args.model, **options.llm_options(args)) as llm:
        prompt, max_tokens = _prompt(llm, args), args.max_tokens or _MAX_TOKENS
        profile = measure(llm, prompt, max_tokens) if args.profile else None
        return answer(llm, prompt, max_tokens) if _shows_trees(args) else None, profile


@warning_once()
def run(args: argparse.Namespace) -> int:
    _check(args)
    is_one_pass = bool(args.after or args.diff)
    inspection = Inspection(
        engine_config(args.model, options.llm_options(args)),
        keep_listings=is_one_pass or bool(args.html),
    )
    lines, of_one_pass = _one_pass(inspection, args) if is_one_pass else (summary_lines(inspection), {})
    if not args.json:
        print("\n".join(map(escaped, lines)), flush=True)
    answered, profile = _run_model(args)
    if args.json:
        print(json.dumps(findings.findings(inspection, answered, profile) | of_one_pass, indent=2))
    elif profile:
        print("", *map(escaped, profile_lines(profile)), sep="\n")
    if args.html:
        with staging_folder(args.html.parent) as staging:
            page = render_page(inspection, answered, profile)
            (staged := staging / "page").write_text(page, "utf-8", errors="replace")
            staged.replace(args.html)
    return 0
