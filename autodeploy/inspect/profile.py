"""Where a step's time goes: the mean time and traffic of each op and module, in plain, verify and draft passes."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from autodeploy.base.log import track
from autodeploy.core.step import Phase
from autodeploy.inspect.listing import op_name
from autodeploy.inspect.step_timing import StepClock, TimedOp, TimedStep
from autodeploy.inspect.traffic import Traffic
from autodeploy.kernels import native
from autodeploy.llm import LLM
from autodeploy.transforms.ir.graph import aten, weight_format
from autodeploy.transforms.ir.module_names import any_layer, module_name

_PHASES = 0, 2, 1, 3  # One for each answer. Two in a row profile opposite steps.
_WARM_UP_TOKENS = 16
_TOO_FEW_DRAFTS = "Too few steps verified drafts to profile them. Raise --max-tokens, or fix a size with --draft-len."


@dataclass(frozen=True)
class Cost:
    """The mean for one step of a group of ops. The bytes are `None` if some op's are unknown, except in a total."""

    name: str
    weight_formats: list[str]
    calls: float
    seconds: float
    weight_bytes: float | None
    cache_bytes: float | None
    activation_bytes: float | None
    bytes_per_second: float | None


@dataclass(frozen=True)
class PassProfile:
    """`total` is named "plain", "verify" or "draft". The last holds all the drafter's passes in a step."""

    total: Cost
    modules: list[Cost]
    ops: list[Cost]


@dataclass(frozen=True)
class StepProfile:
    """Means over the profiled steps of one kind. `ratio` is `parts_seconds / unprofiled_seconds`."""

    kind: str
    profiled_steps: int
    unprofiled_steps: int
    rows: float
    tokens: float
    draft_passes: float
    passes: list[PassProfile]
    schedule_seconds: float
    binding_seconds: float
    commit_seconds: float
    parts_seconds: float
    unprofiled_seconds: float
    ratio: float


@dataclass(frozen=True)
class Profile:
    threads: int
    isa: str
    prompt_tokens: int
    max_tokens: int
    steps: list[StepProfile]
    notes: list[str]


def _is_drafting(node: Node) -> bool:
    return node.meta["phase"] != Phase.VERIFY


def _module(node: Node) -> str:
    if node.target is aten.narrow.default:
        return "(views)"
    if "graph" in node.meta:
        return any_layer(module_name(node)) or "(outside modules)"
    if _is_drafting(node):
        return "(growing trees)"
    return "(cache commit)" if op_name(node).startswith("commit_") else "(sampling, acceptance)"


def _cost(name: str, ops: list[TimedOp], num_steps: int, *, is_total: bool = False) -> Cost:
    formats = sorted({form for node in {op.node for op in ops} if (form := weight_format(node))})
    seconds = sum(op.seconds for op in ops) / num_steps
    known: list[Traffic] = [op.traffic for op in ops if op.traffic is not None]
    if not known or (len(known) < len(ops) and not is_total):
        return Cost(name, formats, len(ops) / num_steps, seconds, None, None, None, None)
    weights, cache, activations = (sum(column) / num_steps for column in zip(*known, strict=True))
    rate = (weights + cache + activations) / seconds
    return Cost(name, formats, len(ops) / num_steps, seconds, weights, cache, activations, rate)


def _costs_by(name_of: Callable[[Node], str], ops: list[TimedOp], num_steps: int) -> list[Cost]:
    names = {node: name_of(node) for node in {op.node for op in ops}}
    groups = defaultdict(list)
    for op in ops:
        groups[names[op.node]].append(op)
    return sorted((_cost(*group, num_steps) for group in groups.items()), key=lambda cost: -cost.seconds)


def _pass_profile(name: str, ops: list[TimedOp], num_steps: int) -> PassProfile:
    total = _cost(name, ops, num_steps, is_total=True)
    return PassProfile(total, _costs_by(_module, ops, num_steps), _costs_by(op_name, ops, num_steps))


def summarise(kind: str, steps: Sequence[TimedStep]) -> StepProfile | None:
    """Each profiled step is set against the unprofiled ones of as many rows and calls, and left out if there are none.

    Under the planner, steps differ so much in size that the plain means of the two sides would say little.
    """
    unprofiled = defaultdict(list)
    for step in steps:
        if step.parts is None:
            unprofiled[step.rows, step.calls].append(step.seconds)
    profiled = [step for step in steps if step.parts and (step.rows, step.calls) in unprofiled]
    if not profiled:
        return None
    parts = [step.parts for step in profiled if step.parts]
    by_pass = defaultdict(list)
    for op in (op for part in parts for op in part.ops):
        by_pass["plain" if kind == "plain" else "draft" if _is_drafting(op.node) else "verify"].append(op)
    passes = [_pass_profile(name, ops, len(parts)) for name, ops in by_pass.items()]
    on_host = [(part.schedule, part.binding, part.commit) for part in parts]
    schedule, binding, commit = map(statistics.fmean, zip(*on_host, strict=True))
    parts_seconds = schedule + binding + sum(profile.total.seconds for profile in passes) + commit
    whole = statistics.fmean(statistics.fmean(unprofiled[step.rows, step.calls]) for step in profiled)
    return StepProfile(
        kind=kind,
        profiled_steps=len(profiled),
        unprofiled_steps=sum(len(unprofiled[size]) for size in {(step.rows, step.calls) for step in profiled}),
        rows=statistics.fmean(step.rows for step in profiled),
        tokens=statistics.fmean(step.tokens for step in profiled),
        draft_passes=statistics.fmean(part.draft_passes for part in parts),
        passes=passes,
        schedule_seconds=schedule,
        binding_seconds=binding,
        commit_seconds=commit,
        parts_seconds=parts_seconds,
        unprofiled_seconds=whole,
        ratio=parts_seconds / whole,
    )


def measure(llm: LLM, prompt: list[int], max_tokens: int) -> Profile:
    """Answers the prompt several times, plainly and with drafts in turns. The engine is an idle one on a CPU."""
    clock = StepClock(llm)
    kinds = ["plain", "speculative"] if llm.config.speculative_config else ["plain"]
    steps: dict[str, list[TimedStep]] = {kind: [] for kind in kinds}
    # Buffers grow, and the planner learns this machine's costs.
    list(clock.decode(prompt, max(max_tokens, _WARM_UP_TOKENS), speculate=len(kinds) > 1, phase=0))
    for phase, kind in track([(phase, kind) for phase in _PHASES for kind in kinds], "Profiling"):
        timed = clock.decode(prompt, max_tokens, speculate=kind != "plain", phase=phase)
        steps[kind] += [step for step in timed if kind == "plain" or step.rows > 1]
    profiles = {kind: summarise(kind, timings) for kind, timings in steps.items()}
    if profiles["plain"] is None:
        raise ValueError("the answer has no step after its first token: raise --max-tokens, or shorten the prompt")
    notes = [] if all(profiles.values()) else [_TOO_FEW_DRAFTS]
    measured = [profile for profile in profiles.values() if profile]
    return Profile(torch.get_num_threads(), native.active_isa(), len(prompt), max_tokens, measured, notes)
