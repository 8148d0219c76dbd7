"""`autodeploy check`, as assertions for your tests. `options` are `LLM`'s; see docs/guide/checking.md."""

from collections.abc import Mapping, Sequence
from typing import Any

from autodeploy.check.compilation import check_compilation
from autodeploy.check.deployment import Deployment, Model
from autodeploy.check.equality import check_equality
from autodeploy.check.prompts import default_prompts, encoded_prompts
from autodeploy.check.verdict import Verdict, failing_on_refusal
from autodeploy.check.verdicts import COMPARED_PROMPTS
from autodeploy.check.weights import check_lone_head, check_weights, lone_head
from autodeploy.text.prompts import Prompt

__all__ = ["assert_matches_transformers", "assert_same_output", "assert_weights_load"]


def _require(verdict: Verdict) -> None:
    __tracebackhide__ = True  # pytest then shows the caller's line.
    if verdict.findings:
        raise AssertionError("\n".join(verdict.lines()))


def _with_drafter(drafter: Model, options: Mapping[str, Any]) -> dict[str, Any]:
    fields = options.get("speculative_config") or {}
    if not isinstance(fields, Mapping) or fields.keys() & {"model", "speculative_model", "speculative_model_dir"}:
        raise ValueError(
            "with target=, the first argument is the drafter, and speculative_config a dict of its other fields"
        )
    return {**options, "speculative_config": {**fields, "model": drafter}}


def assert_weights_load(model_or_head: Model, target: Model | None = None, **options: Any) -> None:
    """Every tensor has its key, and is finite and trained. With a `target`, the first argument is its drafter."""
    __tracebackhide__ = True

    def check() -> Verdict:
        if target is not None:
            return check_weights(Deployment(target, _with_drafter(model_or_head, options)))
        if head := lone_head(model_or_head, options):
            return check_lone_head(head)
        return check_weights(Deployment(model_or_head, options))

    _require(failing_on_refusal(check)())


def assert_matches_transformers(model: Model, **options: Any) -> None:
    """The engine's log-probabilities are those of transformers, past the model's windows and over several pages."""
    __tracebackhide__ = True

    def check() -> Verdict:
        deployment = Deployment(model, options)
        return check_compilation(deployment, default_prompts(deployment))

    _require(failing_on_refusal(check)())


def assert_same_output(
    model: Model, speculative_config: Any, prompts: Prompt | Sequence[Prompt] | None = None, **options: Any
) -> None:
    """Ids and log-probabilities equal those of plain decoding, in any batch, in chunks and from the prefix cache."""
    __tracebackhide__ = True

    def check() -> Verdict:
        deployment = Deployment(model, {"speculative_config": speculative_config, **options})
        encoded = (
            default_prompts(deployment)[:COMPARED_PROMPTS] if prompts is None else encoded_prompts(deployment, prompts)
        )
        return check_equality(deployment, encoded)

    _require(failing_on_refusal(check)())
