"""Prints and plots what sides measured. A side's plain counterpart is named by what precedes its comma."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from autodeploy import RequestOutput
from autodeploy.cli.rates import rates_of, ratio, shown
from benchmarks.lib.peers import Answer

Answers = dict[str, list[Answer]]
PLAIN = "Plain"


def decode_rate(answers: list[Answer]) -> float:
    return sum(len(answer.token_ids) - 1 for answer in answers) / sum(answer.decode_seconds for answer in answers)


def print_totals(answers: Answers, prompt_tokens: int) -> None:
    print("| Engine | Decode, tok/s | Prefill, tok/s | Answers equal to its plain ones |\n|---|---|---|---|")
    for name, given in answers.items():
        plain = answers[name.split(",")[0]]
        equal = sum(a.token_ids == b.token_ids for a, b in zip(given, plain, strict=True))
        prefill = prompt_tokens / sum(answer.prefill_seconds for answer in given)
        agreement = "" if given is plain else f"{equal} of {len(given)}"
        print(f"| {name} | {decode_rate(given):.2f} | {prefill:.1f} | {agreement} |")


def print_speculation(results: dict[str, list[RequestOutput]]) -> None:
    """Each side's speed and acceptance, beside the side that is named `PLAIN`."""
    columns = "Decode, tok/s", "Against plain", "Prefill, tok/s", "Tokens per step", "Drafts accepted", "At position 1"
    print(f"| Drafts | {' | '.join(columns)} | Answers as plain |\n" + "|---" * (2 + len(columns)) + "|")
    plain = results[PLAIN]
    for name, given in results.items():
        rates = rates_of(given)
        speed_up = ratio(rates.decode_tokens_per_second, rates_of(plain).decode_tokens_per_second)
        equal = sum(a.outputs[0].token_ids == b.outputs[0].token_ids for a, b in zip(given, plain, strict=True))
        cells = [
            shown(rates.decode_tokens_per_second, ".2f"),
            f"{shown(speed_up, '.2f')}x",
            shown(rates.prefill_tokens_per_second, ".1f"),
            shown(rates.tokens_per_step, ".2f"),
            shown(rates.acceptance_rate, ".1%"),
            shown(next(iter(rates.acceptance_per_position), None), ".1%"),
        ]
        print(f"| {name} | {' | '.join(cells)} | {equal} of {len(given)} |")


def _by_task(answers: list[Answer], tasks: list[str]) -> list[float]:
    pairs = list(zip(answers, tasks, strict=True))
    return [decode_rate([answer for answer, kind in pairs if kind == task]) for task in dict.fromkeys(tasks)]


def print_tasks(answers: Answers, tasks: list[str]) -> None:
    print(f"| Decode, tok/s | {' | '.join(dict.fromkeys(tasks))} |\n" + "|---" * (1 + len(set(tasks))) + "|")
    for name, given in answers.items():
        print(f"| {name} | {' | '.join(f'{rate:.1f}' for rate in _by_task(given, tasks))} |")


def plot_tasks(answers: Answers, tasks: list[str], path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes, places, width = figure.subplots(), np.arange(len(set(tasks))), 0.85 / len(answers)
    for index, (name, given) in enumerate(answers.items()):
        axes.bar(places + (index - (len(answers) - 1) / 2) * width, _by_task(given, tasks), width, label=name)
    axes.set_xticks(places, list(dict.fromkeys(tasks)))
    axes.set_ylabel("Decode, tokens a second")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)
