"""A profile's figures as sentences and table cells, for the terminal and for the page."""

from collections.abc import Iterator

from autodeploy.inspect.listing import short_format
from autodeploy.inspect.profile import Cost, PassProfile, Profile, StepProfile

COLUMNS = "Weights", "Calls", "ms", "Share", "MB", "GB/s"
_TRUSTED_RATIOS = 0.9, 1.1


def setting(profile: Profile) -> str:
    threads = f"{profile.threads} thread{'s' * (profile.threads > 1)}"
    return f"{threads} with {profile.isa} kernels, after a prompt of {profile.prompt_tokens} tokens"


def step_heading(step: StepProfile) -> str:
    if step.kind == "plain":
        return "Plain step"
    passes = f", {step.draft_passes:.1f} draft passes" if step.draft_passes else ""
    return f"Speculative step: {step.rows:.1f} rows verified{passes}, {step.tokens:.2f} tokens"


def step_sum(step: StepProfile) -> str:
    parts = {profile.total.name: profile.total.seconds for profile in step.passes}
    parts |= {"schedule": step.schedule_seconds, "binding": step.binding_seconds, "commit": step.commit_seconds}
    terms = (f"{name} {1e3 * seconds:.2f}" for name, seconds in parts.items())
    return f"{' + '.join(terms)} = {1e3 * step.parts_seconds:.2f} ms"


def step_ratio(step: StepProfile) -> str:
    counts = f"{step.profiled_steps} profiled and {step.unprofiled_steps} unprofiled steps, in turns"
    ratio = f"That is {step.ratio:.1%} of an unprofiled step's {1e3 * step.unprofiled_seconds:.2f} ms ({counts})."
    if _TRUSTED_RATIOS[0] <= step.ratio <= _TRUSTED_RATIOS[1]:
        return ratio
    return f"{ratio} So these times are unreliable: raise --max-tokens, or use an idle machine."


def cells(cost: Cost, total: Cost) -> list[str]:
    """One for each of `COLUMNS`."""
    moved = (cost.bytes_per_second or 0) * cost.seconds
    return [
        ", ".join(dict.fromkeys(map(short_format, cost.weight_formats))) if cost is not total else "",
        f"{cost.calls:.1f}".removesuffix(".0"),
        f"{1e3 * cost.seconds:.3f}",
        f"{cost.seconds / total.seconds:.1%}",
        f"{moved / 1e6:.3f}" if moved else "-",
        f"{moved / cost.seconds / 1e9:.1f}" if moved else "-",
    ]


def _table(heading: str, costs: list[Cost], total: Cost) -> Iterator[str]:
    rows = [[heading, *COLUMNS], *([cost.name, *cells(cost, total)] for cost in costs), ["all", *cells(total, total)]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        names = map(str.ljust, row[:2], widths[:2])
        figures = map(str.rjust, row[2:], widths[2:])
        yield "  ".join([*names, *figures])


def _tables(profile: PassProfile) -> Iterator[str]:
    for grouping, costs in (("module", profile.modules), ("op", profile.ops)):
        yield from _table(f"{profile.total.name.capitalize()}, by {grouping}", costs, profile.total)
        yield ""


def profile_lines(profile: Profile) -> list[str]:
    """The sums come last, where a terminal leaves them in view."""
    lines = [f"Profile, for one step on {setting(profile)}", ""]
    lines += [line for step in profile.steps for forward in step.passes for line in _tables(forward)]
    for step in profile.steps:
        lines += [step_heading(step), f"  {step_sum(step)}", f"  {step_ratio(step)}"]
    return lines + profile.notes
