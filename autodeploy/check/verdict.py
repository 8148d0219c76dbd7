"""The result of one check."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ParamSpec

from autodeploy.base.errors import CheckpointError, UnsupportedModelError

P = ParamSpec("P")


@dataclass
class Verdict:
    """It passes unless it has `findings`. `notes` say what else was seen, or was not tried, and `details` is JSON."""

    summary: str
    findings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    is_skipped: bool = False

    @property
    def status(self) -> str:
        return "skipped" if self.is_skipped else "failed" if self.findings else "passed"

    def lines(self) -> list[str]:
        return [self.summary, *(f"! {finding}" for finding in self.findings), *(f"- {note}" for note in self.notes)]

    def as_json(self) -> dict[str, Any]:
        stated = {"status": self.status, "summary": self.summary, "findings": self.findings, "notes": self.notes}
        return stated | self.details


def failing_on_refusal(check: Callable[P, Verdict]) -> Callable[P, Verdict]:
    """A model that the engine refuses, or that overflows in it, is a finding. A wrong argument is still an error."""

    @functools.wraps(check)
    def run(*args: P.args, **kwargs: P.kwargs) -> Verdict:
        try:
            return check(*args, **kwargs)
        except (CheckpointError, UnsupportedModelError, FloatingPointError) as error:
            return Verdict("The check could not finish.", [str(error)])

    return run
