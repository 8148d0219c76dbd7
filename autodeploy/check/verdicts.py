"""Runs the checks in order."""

from collections.abc import Callable, Iterator

from autodeploy.check.compilation import check_compilation
from autodeploy.check.deployment import Deployment
from autodeploy.check.drafter import check_drafter
from autodeploy.check.equality import check_equality
from autodeploy.check.verdict import Verdict
from autodeploy.check.weights import can_run, check_weights

NAMES = "weights", "compilation", "equality", "drafter"
ANSWER_TOKENS = 128
COMPARED_PROMPTS = 3
"""Of a longer list, the check of equality takes the first few, since it runs each a dozen times."""


def verdicts(
    deployment: Deployment, prompts: list[list[int]], max_tokens: int = ANSWER_TOKENS
) -> Iterator[tuple[str, Verdict]]:
    weights = check_weights(deployment)
    yield "weights", weights
    later: dict[str, Callable[[], Verdict]] = {
        "compilation": lambda: check_compilation(deployment, prompts),
        "equality": lambda: check_equality(deployment, prompts[:COMPARED_PROMPTS]),
        "drafter": lambda: check_drafter(deployment, prompts, max_tokens),
    }
    for name, check in later.items():
        yield name, check() if can_run(weights) else Verdict("The weights cannot run.", is_skipped=True)
