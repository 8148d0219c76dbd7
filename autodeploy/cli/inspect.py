"""Show what compiling does to a model and its drafter. Only --prompt needs their weights."""

import argparse
from pathlib import Path

from autodeploy import LLM, SamplingParams
from autodeploy.cli import flags, options
from autodeploy.core.compat import engine_config
from autodeploy.core.staging import staging_folder
from autodeploy.core.validation import check_choice
from autodeploy.inspect.inspection import Inspection
from autodeploy.inspect.listing import difference
from autodeploy.inspect.page import render_page
from autodeploy.inspect.summary import summary_lines

_MAX_TOKENS = 48


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_options(parser)
    flags.add_draft_options(parser)
    flags.add_precision_options(parser)
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--after", metavar="PASS", help="print the graph after this pass")
    shown.add_argument("--diff", metavar="PASS", help="print what this pass changed")
    parser.add_argument(
        "--graph", metavar="NAME", help="for --after and --diff (default: the first graph that has the pass)"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page with the step graph and every diff")
    parser.add_argument("--prompt", metavar="TEXT", help="answer this, and add each step's tree to the page")
    parser.add_argument(
        "--max-tokens", type=flags.positive, metavar="N", help=f"of that answer (default: {_MAX_TOKENS})"
    )
    parser.add_argument("--raw", action="store_true", help="do not wrap the prompt in the model's chat template")


def _check(args: argparse.Namespace) -> None:
    if args.graph and not (args.after or args.diff):
        raise ValueError("--graph needs --after or --diff")
    if args.prompt is None and (args.max_tokens or args.raw):
        raise ValueError("--max-tokens and --raw need --prompt")
    if args.prompt is not None and not (args.prompt and args.html and options.speculative_config(args)):
        raise ValueError("--prompt shows trees of drafts on the page, so it needs some text, --html and --draft")
    if args.html and (args.html.is_dir() or not args.html.parent.is_dir()):
        raise OSError(f"--html must name a file in a folder that exists; got {args.html}")


def _one_pass(inspection: Inspection, args: argparse.Namespace) -> list[str]:
    name = args.after or args.diff
    listings = inspection.listings
    check_choice("--graph", args.graph or "target", listings)
    graphs = [listings[args.graph]] if args.graph else list(listings.values())
    pass_names = dict.fromkeys(pass_name for graph in graphs for pass_name in graph)
    check_choice("--after" if args.after else "--diff", name, pass_names)
    graph = next(graph for graph in graphs if name in graph)
    earlier = [[], *graph.values()][list(graph).index(name)]
    return graph[name] if args.after else difference(earlier, graph[name]) or [f"{name} changed nothing."]


def _page(inspection: Inspection, args: argparse.Namespace) -> str:
    if args.prompt is None:
        return render_page(inspection)
    with LLM(args.model, **options.llm_options(args)) as llm:
        params = SamplingParams(max_tokens=args.max_tokens or _MAX_TOKENS, trace=True)
        [result] = llm.generate(options.encode_prompts(llm, [args.prompt], raw=args.raw), params)
        return render_page(inspection, result, llm.tokenizer)


def run(args: argparse.Namespace) -> int:
    _check(args)
    is_one_pass = bool(args.after or args.diff)
    inspection = Inspection(
        engine_config(args.model, options.llm_options(args) | {"device": "cpu"}),
        keep_listings=is_one_pass or bool(args.html),
    )
    print("\n".join(_one_pass(inspection, args) if is_one_pass else summary_lines(inspection)))
    if args.html:
        with staging_folder(args.html.parent) as staging:
            (staged := staging / "page").write_text(_page(inspection, args), "utf-8", errors="replace")
            staged.replace(args.html)
    return 0
