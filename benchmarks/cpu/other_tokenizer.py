"""A draft model with another tokenizer against plain decoding: greedy, one request at a time, taking turns."""

import argparse
from typing import Any

from autodeploy import LLM
from benchmarks.lib import tables
from benchmarks.lib.options import parser_for
from benchmarks.lib.prompts import encode_prompts, read_prompts
from benchmarks.lib.sides import ENGINE_OPTIONS, UNSHARED_DRAFTS, OurSide, take_turns

_DRAFTS: dict[str, dict[str, Any]] = {
    "The drafter alone, planned": {"suffix_drafts": False},
    "The drafter and the text, planned": UNSHARED_DRAFTS,
    "The drafter alone, chain of 2": {"max_draft_len": 2},
}


def _engine(args: argparse.Namespace, fields: dict[str, Any]) -> LLM:
    drafting = {"model": args.draft, "allow_tokenizer_mismatch": True, **fields}
    return LLM(args.model, speculative_config=drafting, **ENGINE_OPTIONS)


def main() -> None:
    args = parser_for(__doc__).parse_args()
    engines = {name: _engine(args, fields) for name, fields in _DRAFTS.items()}
    *_, unplanned = engines.values()  # Plain requests would teach a planner.
    sides = {tables.PLAIN: OurSide(unplanned, speculate=False)}
    sides |= {name: OurSide(llm, speculate=True) for name, llm in engines.items()}
    prompts = encode_prompts(unplanned, read_prompts(args.prompts)[: args.limit])
    take_turns(sides, prompts, args.max_tokens)
    tables.print_speculation({name: side.results for name, side in sides.items()})


if __name__ == "__main__":
    main()
