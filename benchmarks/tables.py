"""Prints and plots what `compare` measured. A side's plain counterpart is named by what precedes its comma."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.peers import Answer

Answers = dict[str, list[Answer]]


def decode_rate(answers: list[Answer]) -> float:
    return sum(len(answer.token_ids) - 1 for answer in answers) / sum(answer.decode_seconds for answer in answers)


def print_totals(answers: Answers, prompt_tokens: int) -> None:
    print("| Engine | Decode, tok/s | Prefill, tok/s | Answers equal to its plain ones |\n|---|---|---|---|")
    for name, own in answers.items():
        plain = answers[name.split(",")[0]]
        equal = sum(a.token_ids == b.token_ids for a, b in zip(own, plain, strict=True))
        prefill = prompt_tokens / sum(answer.prefill_seconds for answer in own)
        print(
            f"| {name} | {decode_rate(own):.2f} | {prefill:.1f} | {'' if own is plain else f'{equal} of {len(own)}'} |"
        )


def _by_task(answers: list[Answer], tasks: list[str]) -> list[float]:
    pairs = list(zip(answers, tasks, strict=True))
    return [decode_rate([answer for answer, own in pairs if own == task]) for task in dict.fromkeys(tasks)]


def print_tasks(answers: Answers, tasks: list[str]) -> None:
    print(f"| Decode, tok/s | {' | '.join(dict.fromkeys(tasks))} |\n" + "|---" * (1 + len(set(tasks))) + "|")
    for name, own in answers.items():
        print(f"| {name} | {' | '.join(f'{rate:.1f}' for rate in _by_task(own, tasks))} |")


def plot_tasks(answers: Answers, tasks: list[str], path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes, places, width = figure.subplots(), np.arange(len(set(tasks))), 0.85 / len(answers)
    for index, (name, own) in enumerate(answers.items()):
        axes.bar(places + (index - (len(answers) - 1) / 2) * width, _by_task(own, tasks), width, label=name)
    axes.set_xticks(places, list(dict.fromkeys(tasks)))
    axes.set_ylabel("Decode, tokens a second")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)
