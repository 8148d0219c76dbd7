"""Runs examples/grpo.py twice with one seed, without drafts and with them, and compares the two runs.

The exit status is 1 unless every rollout is the same, drafts were accepted and the reward has risen.
"""

import argparse
import statistics
import sys
import tempfile
from typing import Any, NamedTuple

from examples.grpo import make_trainer, short_words

_GAP = "sampling/sampling_logp_difference"  # TRL's name for the distance between the engine's logprobs and its own.


class Run(NamedTuple):
    rollouts: list[list[list[int]]]
    log: list[dict[str, float]]
    accepted: int

    def column(self, name: str) -> list[float]:
        return [entry[name] for entry in self.log if name in entry]


def train(model: str, drafter: Any, **settings: Any) -> Run:
    rollouts = []

    def reward(completion_ids: list[list[int]], **others: Any) -> list[float]:
        rollouts.append(completion_ids)
        return short_words(**others)

    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(model, drafter, reward, output_dir=folder, **settings)
        trainer.train()
    with trainer.llm as llm:
        counters: list[Any] = [metric for metric in llm.get_metrics() if metric.name.endswith("num_accepted_tokens")]
    return Run(rollouts, trainer.state.log_history, sum(counter.value for counter in counters))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", default="tests/data/smollm2-135m-eagle3")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--bf16", action="store_true", help="train in mixed precision, on a bfloat16 engine")
    args = parser.parse_args()
    settings = {"max_steps": args.steps, "bf16": args.bf16}
    plain = train(args.model, None, **settings)
    drafted = train(args.model, {"model": args.draft, "max_draft_len": 3}, **settings)

    same = sum(first == second for first, second in zip(plain.rollouts, drafted.rollouts, strict=True))
    tokens = sum(len(ids) for step in drafted.rollouts for ids in step)
    rewards, quarter = plain.column("reward"), max(args.steps // 4, 1)
    early, late = statistics.mean(rewards[:quarter]), statistics.mean(rewards[-quarter:])
    print(f"Steps with the same rollouts: {same} of {args.steps}. {drafted.accepted} of {tokens} tokens were drafts.")
    print(f"Reward: {early:.2f} in the first {quarter} steps, {late:.2f} in the last {quarter}.")
    mean_gap, worst_gap = statistics.mean(plain.column(f"{_GAP}/mean")), max(plain.column(f"{_GAP}/max"))
    print(f"A token's logprob differs from the trainer's by {mean_gap:.1e} on average, and {worst_gap:.1e} at most.")
    return 0 if same == args.steps and drafted.accepted and late > early else 1


if __name__ == "__main__":
    sys.exit(main())
