"""Compares strict with approximate assisted generation in transformers, taking turns on each prompt."""

import difflib
import time
from collections import Counter
from typing import Any

import torch
import transformers

import autodeploy
from benchmarks.lib.options import parser_for
from benchmarks.lib.prompts import read_prompts


def _run(model: Any, draft: Any, inputs: Any, budget: float, max_tokens: int, totals: Any) -> list[int]:
    ours = {"custom_generate": autodeploy.CUSTOM_GENERATE, "trust_remote_code": True, "assistant_asd_budget": budget}
    start = time.perf_counter()
    with (
        model.register_forward_hook(lambda *_: totals.update(passes=1)),
        draft.register_forward_hook(lambda *_: totals.update(drafted=1)),
    ):
        out = model.generate(**inputs, assistant_model=draft, do_sample=False, max_new_tokens=max_tokens, **ours)
    tokens = out[0, inputs["input_ids"].shape[1] :].tolist()
    totals.update(seconds=time.perf_counter() - start, tokens=len(tokens))
    return tokens


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--budget", type=float, default=2.0)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model, draft = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for name in (args.model, args.draft)
    )
    prompts = read_prompts(args.prompts)[: args.limit]
    totals: dict[float, Any] = {0: Counter(), args.budget: Counter()}
    for index, prompt in enumerate(prompts):
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        answers = {
            budget: _run(model, draft, inputs, budget, args.max_tokens, totals[budget])
            for budget in list(totals)[:: -1 if index % 2 else 1]
        }
        for budget, tokens in answers.items():
            totals[budget].update(overlap=difflib.SequenceMatcher(None, answers[0], tokens, autojunk=False).ratio())

    print("| Budget | Tok/s, with prefill | Drafts accepted | Tokens shared with strict |\n" + "|---" * 4 + "|")
    for budget, total in totals.items():
        accepted, overlap = (total["tokens"] - total["passes"]) / total["drafted"], total["overlap"] / len(prompts)
        print(f"| {budget:g} | {total['tokens'] / total['seconds']:.2f} | {accepted:.0%} | {overlap:.0%} |")


if __name__ == "__main__":
    main()
