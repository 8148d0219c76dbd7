"""The reports of a finished run: the result, the model card and the plot."""

import dataclasses
import io
import json
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from autodeploy.train.config import TrainConfig
from autodeploy.train.target.teacher import Teacher
from autodeploy.train.trainer import Progress

# They change where the head goes or what is shown, and not what it learns.
_INCIDENTAL = ("overwrite", "keep_data", "progress")
_CARD = """---
base_model: {quoted_name}
tags: [eagle3, speculative-decoding]
---

# EAGLE-3 draft head

This head drafts for one target, and never changes that model's output:

    autodeploy chat {name} --draft HEAD

It has {layout}. It reads the outputs of layers {layers}, counted from 0, drafts among
{draft_vocab_size:,} tokens, and uses {embedding} embedding.

## Training

    {command}

That took {result.minutes:.1f} minutes, data included: {result.data_tokens:,} tokens, labelled by the target, and
{result.steps:,} steps. The figures are for a chain, on the target's greedy answers to held-out prompts.

{table}
"""
_PLOT = "\n![Loss and held-out acceptance during training](training.png)\n"


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train_head`.

    Acceptance rates are per position of a chain, on held-out text: the fraction of chains accepted up to there.
    `initial_acceptance` is that of `init`, and empty without one.
    """

    output: Path
    acceptance: list[float]
    engine_acceptance: list[float]
    data_tokens: int
    steps: int
    minutes: float
    initial_acceptance: list[float] = dataclasses.field(default_factory=list)


def _word(value: object) -> str:
    """Quotes a value as one shell word, on one line."""
    return shlex.quote("".join(char if char.isprintable() else "?" for char in str(value)))


def _public_name(name: str) -> str:
    """A Hub id, or a folder's name without the path to it."""
    return Path(name).expanduser().resolve().name if Path(name).expanduser().exists() else name


def _command(teacher: Teacher, config: TrainConfig, processes: int) -> str:
    words = ["autodeploy"] if processes == 1 else ["torchrun", f"--nproc-per-node={processes}", "-m", "autodeploy"]
    words += ["train", _word(_public_name(teacher.target.name)), "--output", "HEAD"]
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name == "prompts" and value is not None:
            value = Path(value).name if isinstance(value, str | os.PathLike) else "FILE"
        if field.name == "init" and teacher.init:
            value = _public_name(teacher.init.name)
        if value != field.default and field.name not in _INCIDENTAL:
            words.append(f"--{field.name.replace('_', '-')}")
            if value is not True:
                values = value if field.name == "layers" else [value]
                words += [f"{item:g}" if isinstance(item, float) else _word(item) for item in values]
    return " ".join(words)


def card(result: TrainingResult, teacher: Teacher, config: TrainConfig, processes: int, *, plotted: bool) -> bytes:
    name, init = _public_name(teacher.target.name), teacher.init
    layers = ", ".join(map(str, teacher.layers))
    positions = range(len(result.acceptance))
    figures = {"Before this run": result.initial_acceptance} if init else {}
    figures |= {"Trainer": result.acceptance, "Engine, with int8 drafter weights": result.engine_acceptance}
    table = [
        ["Accepted up to position", *(str(at + 1) for at in positions)],
        ["---"] * (len(positions) + 1),
        *(
            [label, *(f"{rates[at]:.1%}" if at < len(rates) else "-" for at in positions)]
            for label, rates in figures.items()
        ),
    ]
    text = _CARD.format(
        quoted_name=json.dumps(name),
        name=_word(name),
        layout=f"the layout of {_word(_public_name(init.name))}, which it started from"
        if init
        else "SpecForge's layout",
        embedding="its own" if init and not init.borrows_embedding else "the target's",
        layers=layers,
        draft_vocab_size=teacher.draft_vocab_size,
        command=_command(teacher, config, processes),
        result=result,
        table="\n".join(f"| {' | '.join(row)} |" for row in table),
    )
    if plotted:
        text += _PLOT
    return text.encode()


def plot(progress: Progress) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    left.plot(range(1, len(progress.losses) + 1), progress.losses, linewidth=0.6)
    left.set(xlabel="Step", title="Cross-entropy of the first draft")
    steps = [check["step"] for check in progress.checks]
    for at, rates in enumerate(zip(*(check["acceptance"] for check in progress.checks), strict=False), 1):
        right.plot(steps, [100 * rate for rate in rates], marker=".", label=f"Position {at}")
    right.set(xlabel="Step", title="Held-out acceptance, %", ylim=(0, None))
    right.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(image := io.BytesIO(), format="png", dpi=90)
    return image.getvalue()
