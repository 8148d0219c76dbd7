"""Compares dynamic trees with chains of as many drafts, and times acceptance and the cache commit."""

import argparse
from collections import Counter
from typing import Any

from autodeploy import LLM, RequestOutput, SamplingParams
from autodeploy.base.flag_values import positive
from autodeploy.cli.rates import rates_of
from benchmarks.lib.internals import kernel_seconds
from benchmarks.lib.options import parser_for
from benchmarks.lib.prompts import encode_prompts, read_prompts

_ACCEPTANCE = ("argmax", "unpack_trees", "build_tree", "verify_tree_greedy", "accepted_paths", "commit_path")


def _arguments() -> argparse.Namespace:
    parser = parser_for(__doc__)
    parser.add_argument("--drafts", type=positive, nargs="+", default=[4, 8, 16], help="the sizes to compare")
    parser.add_argument("--top-k", type=positive, default=4)
    return parser.parse_args()


def _acceptance_seconds(llm: LLM) -> float:
    seconds = kernel_seconds(llm)
    return sum(seconds[kernel] for kernel in _ACCEPTANCE)


def _compare(args: argparse.Namespace, drafts: int) -> None:
    tree = {"use_dynamic_tree": True, "dynamic_tree_max_topK": args.top_k, "max_total_draft_tokens": drafts}
    shapes: dict[str, dict[str, Any]] = {"Chain": {"max_draft_len": drafts}, "Tree": tree}
    engines = {
        name: LLM(args.model, speculative_config={"model": args.draft, **shape}) for name, shape in shapes.items()
    }
    results: dict[str, list[RequestOutput]] = {name: [] for name in (*engines, "Plain")}
    accepting: Any = Counter()
    for index, ids in enumerate(encode_prompts(engines["Tree"], read_prompts(args.prompts)[: args.limit])):
        for name in list(results)[:: -1 if index % 2 else 1]:
            llm = engines.get(name, engines["Chain"])
            before = _acceptance_seconds(llm)
            results[name] += llm.generate(ids, SamplingParams(max_tokens=args.max_tokens, speculate=name in engines))
            accepting[name] += _acceptance_seconds(llm) - before

    plain_rate = rates_of(results["Plain"]).decode_tokens_per_second or 0
    for name, llm in engines.items():
        llm.shutdown()
        rates, pairs = rates_of(results[name]), zip(results[name], results["Plain"], strict=True)
        equal = sum(drafted.outputs[0].token_ids == plain.outputs[0].token_ids for drafted, plain in pairs)
        per_step = accepting[name] / sum(result.metrics.steps for result in results[name])
        print(
            f"| {name} of {drafts} | {rates.tokens_per_step:.2f} | "
            f"{(rates.decode_tokens_per_second or 0) / plain_rate:.2f}x | "
            f"{per_step * 1e3:.2f} ms, {per_step * plain_rate:.2%} | {equal} of {len(results[name])} |",
            flush=True,
        )


def main() -> None:
    args = _arguments()
    columns = "Tokens per step", "Speed against plain", "Accept and commit; share of a plain step", "Answers equal"
    print(f"| Drafts | {' | '.join(columns)} |\n" + "|---" * 5 + "|")
    for drafts in args.drafts:
        _compare(args, drafts)


if __name__ == "__main__":
    main()
