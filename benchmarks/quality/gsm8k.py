"""Few-shot GSM8K, greedy and one request at a time: plain, speculative and ASD, taking turns on each question.

A chat model gets the examples as earlier turns: SmolLM2 answers the bare text with an end of sequence.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from tqdm import tqdm

from autodeploy import LLM, RequestOutput, SamplingParams
from autodeploy.base.flag_values import positive
from autodeploy.cli.rates import rates_of, shown

_STOPS = ["Question", "Assistant:", "<|separator|>"]


def _rows(path: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines() if line.strip()]


def _number(text: str) -> int | None:
    digits = re.findall(r"\d+", text.replace(",", ""))
    return int(digits[-1]) if digits else None


def _prompt(llm: LLM, shots: list[dict[str, str]], question: str) -> str | list[int]:
    turns = [text for row in shots for text in (f"Question: {row['question']}\nAnswer:", row["answer"])]
    turns.append(f"Question: {question}\nAnswer:")
    if not llm.tokenizer.chat_template:
        return "".join(f" {text}\n\n" if index % 2 else text for index, text in enumerate(turns))
    roles = "user", "assistant"
    messages = [{"role": roles[index % 2], "content": text} for index, text in enumerate(turns)]
    return llm.engine_client.encoder.encode_chat(messages, add_generation_prompt=True).token_ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", required=True)
    parser.add_argument("--questions", type=Path, required=True, help="JSON Lines with a question and an answer")
    parser.add_argument("--shots", type=Path, required=True, help="the same, for the examples")
    parser.add_argument("--limit", type=positive, default=50)
    parser.add_argument("--asd-budget", type=float, default=2.0)
    args = parser.parse_args()
    shots, rows = _rows(args.shots), _rows(args.questions)[: args.limit]
    sides: dict[str, dict[str, Any]] = {
        "Speculative": {},
        "Plain": {"speculate": False},
        f"ASD, budget {args.asd_budget:g}": {"asd_budget": args.asd_budget},
    }
    results: dict[str, list[RequestOutput]] = {name: [] for name in sides}
    with LLM(args.model, speculative_config={"model": args.draft}) as llm:
        for index, row in enumerate(tqdm(rows, "Timing")):
            for name in list(sides)[:: -1 if index % 2 else 1]:
                params = SamplingParams(max_tokens=256, stop=_STOPS, **sides[name])
                results[name] += llm.generate(_prompt(llm, shots, row["question"]), params)

    print(
        "| Decoding | Correct | Equal to plain | Decode, tok/s | Tokens per step | Mean regret |\n" + "|---" * 6 + "|"
    )
    for name, outputs in results.items():
        correct = sum(
            _number(r.outputs[0].text) == _number(row["answer"]) for r, row in zip(outputs, rows, strict=True)
        )
        equal = sum(a.outputs[0] == b.outputs[0] for a, b in zip(outputs, results["Plain"], strict=True))
        rates, regret = rates_of(outputs), sum(result.metrics.asd_regret for result in outputs) / len(outputs)
        speed = f"{shown(rates.decode_tokens_per_second, '.2f')} | {shown(rates.tokens_per_step, '.2f')}"
        print(f"| {name} | {correct} of {len(rows)} | {equal} of {len(rows)} | {speed} | {regret:.2f} |")


if __name__ == "__main__":
    main()
