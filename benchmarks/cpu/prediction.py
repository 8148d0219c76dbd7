"""Times `prediction` against suffix drafts alone: greedy, one request at a time, taking turns on each prompt.

A near copy is the plain answer with every twentieth word replaced, dropped or given a neighbour, in turn. The unrelated
text is the answer to the prompt before. Each side has an engine of its own, and so a planner of its own.
"""

import itertools
import re

from autodeploy import LLM, SamplingParams
from benchmarks.lib import tables
from benchmarks.lib.options import parser_for
from benchmarks.lib.prompts import encode_prompts, read_prompts
from benchmarks.lib.sides import ENGINE_OPTIONS, OurSide, take_turns

_WORDS_PER_EDIT = 20
_EDITS = " something", "", " perhaps{}"


def near_copy(text: str) -> str:
    words = re.findall(r"\s*\S+", text)
    for at, edit in zip(range(_WORDS_PER_EDIT // 2, len(words), _WORDS_PER_EDIT), itertools.cycle(_EDITS)):
        words[at] = edit.format(words[at])
    return "".join(words)


def main() -> None:
    parser = parser_for(__doc__, needs_draft=False)
    args = parser.parse_args()
    texts = read_prompts(args.prompts)[: args.limit]
    if args.draft or len(texts) < 2:
        parser.error("it needs at least two prompts, and takes no --draft")
    drafting = {"method": "suffix", "is_public_pool": False}
    alone, near, unrelated = (LLM(args.model, speculative_config=drafting, **ENGINE_OPTIONS) for _ in range(3))
    prompts = encode_prompts(alone, texts)
    params = SamplingParams(max_tokens=args.max_tokens, speculate=False)
    answers = [result.outputs[0].text for result in alone.generate(prompts, params)]
    keys = list(map(tuple, prompts))
    near_copies = dict(zip(keys, map(near_copy, answers), strict=True))
    others = dict(zip(keys, answers[-1:] + answers[:-1], strict=True))
    sides = {
        tables.PLAIN: OurSide(alone, speculate=False),
        '"auto" alone': OurSide(alone, speculate=True),
        "With a near copy": OurSide(near, speculate=True, predictions=near_copies),
        "With an unrelated text": OurSide(unrelated, speculate=True, predictions=others),
    }
    take_turns(sides, prompts, args.max_tokens)
    tables.print_speculation({name: side.results for name, side in sides.items()})


if __name__ == "__main__":
    main()
