"""`train_head`, end to end: generate data, train, measure in the engine, publish."""

import importlib.util
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from autodeploy.base import device
from autodeploy.base.errors import AutodeployWarning, CheckpointError
from autodeploy.core.outputs import rates_per_position
from autodeploy.core.sampling import SamplingParams
from autodeploy.factories.checkpoint.hub import Resolved
from autodeploy.llm import LLM
from autodeploy.train import report
from autodeploy.train.config import TrainConfig
from autodeploy.train.data import dataset
from autodeploy.train.data.generation import generate_data
from autodeploy.train.data.shards import Entry, can_train_on, read_entries
from autodeploy.train.data_parallel import DataParallelGroup, data_parallel_group
from autodeploy.train.report import TrainingResult
from autodeploy.train.run import Run, check_output
from autodeploy.train.student import Student
from autodeploy.train.target.teacher import Teacher
from autodeploy.train.trainer import Progress, Trainer


def _can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def _identity(teacher: Teacher, given: list[dataset.Row], config: TrainConfig) -> dict[str, Any]:
    """The settings and fingerprints that a resumed run must match."""
    return {
        "model": teacher.fingerprint(),
        "prompts": dataset.fingerprint(given),
        "init": teacher.init and teacher.init.fingerprint(),
        "own_prompts": config.synthetic_fraction,
        **{name: getattr(teacher, name) for name in ("layers", "max_seq_len", "draft_vocab_size")},
        **{name: getattr(config, name) for name in ("max_answer_tokens", "max_data_tokens", "unroll", "seed")},
    }


@torch.enable_grad()
def _train_and_stage(
    run: Run, teacher: Teacher, config: TrainConfig, entries: list[Entry], ranks: DataParallelGroup
) -> Progress:
    student = Student(teacher, run.logit_scale)
    trainer = Trainer(student, entries, run, config, ranks)
    trainer.train()
    ranks.run_on_rank0(lambda: run.stage(student.files()))
    return trainer.progress


def _engine_acceptance(head: Path, teacher: Teacher, config: TrainConfig, entries: list[Entry]) -> list[float]:
    """The exported head's acceptance rate per position, measured in the engine on the held-out prompts."""
    held_out = [entry for entry in entries if entry.held_out]
    target = teacher.target
    prompts = [entry.tokens()[: entry.answer_start].tolist() for entry in held_out]
    lengths = [min(entry.length + 1 - entry.answer_start, config.max_answer_tokens) for entry in held_out]
    options = {
        "max_seq_len": teacher.max_seq_len,
        "trust_remote_code": config.trust_remote_code,
        "device": config.device,
    }
    drafting = {"model": head, "max_draft_len": config.unroll}
    with LLM(Resolved(target.name, target.location), speculative_config=drafting, **options) as llm:
        results = llm.generate(prompts, [SamplingParams(max_tokens=length, detokenize=False) for length in lengths])
    return rates_per_position([result.metrics for result in results])


def _finish(
    run: Run, teacher: Teacher, config: TrainConfig, entries: list[Entry], progress: Progress, processes: int
) -> TrainingResult:
    minutes = run.seconds / 60
    run.log("Checking the head in the engine")
    try:
        measured = _engine_acceptance(run.staging, teacher, config, entries)
    except MemoryError as error:
        warnings.warn(f"The head could not be checked in the engine: {error}", AutodeployWarning, stacklevel=1)
        measured = []
    sizes = sum(entry.length for entry in entries), len(progress.losses), minutes
    initial = progress.checks[0]["acceptance"] if teacher.init else []
    result = TrainingResult(run.output, progress.checks[-1]["acceptance"], measured, *sizes, initial)
    run.stage({"README.md": report.card(result, teacher, config, processes, plotted=_can_plot())})
    if _can_plot():
        run.stage({"training.png": report.plot(progress)})
    run.publish()
    if sum(result.acceptance) < sum(initial):
        message = f"The new head is accepted less often than {config.init} on held-out text. More prompts may help."
        warnings.warn(message, AutodeployWarning, stacklevel=1)
    return result


def train_head(model: str | os.PathLike[str], output: str | os.PathLike[str], **options: Any) -> TrainingResult:
    """Trains an EAGLE-3 head for `model` into the folder `output`, resuming the run there if there is one.

    The options are the fields of `TrainConfig`. In a process group, every process makes the same call.
    """
    config = TrainConfig(**options)
    if not isinstance(output, str | os.PathLike) or not str(output):
        raise ValueError(f"output must be a folder's path; got {output!r}")
    folder = Path(output).expanduser()
    check_output(folder, overwrite=config.overwrite)
    if not _can_plot():
        message = "No plot will be saved, since matplotlib is missing. It comes with autodeploy[train]."
        warnings.warn(message, AutodeployWarning, stacklevel=2)
    teacher = Teacher(model, config)
    if teacher.init and folder.exists() and folder.samefile(teacher.init.folder):
        raise ValueError(f"output is the folder of init, {folder}, which a run must leave as it is: choose another")
    given = dataset.read_rows(config, teacher)
    with data_parallel_group() as ranks, Run(folder, _identity(teacher, given, config), config, ranks) as run:
        if run.data_seconds is None:
            generate_data(run, teacher, given, config, ranks)
        entries = read_entries(run.shards)
        if not can_train_on(entries):
            raise CheckpointError(f"{run.shards} has lost its data. Delete {run.shards.parent} to start again")
        device.release_memory()
        run.log(f"Training on {sum(entry.length for entry in entries):,} tokens of {len(entries):,} conversations")
        progress = _train_and_stage(run, teacher, config, entries, ranks)
        teacher.free_weights()
        device.release_memory()
        return ranks.run_on_rank0(lambda: _finish(run, teacher, config, entries, progress, ranks.world_size))
