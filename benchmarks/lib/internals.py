"""What benchmarks read of an engine beyond its public interface."""

from collections import Counter
from typing import Any

from autodeploy import LLM
from autodeploy.runtime.engine import Engine
from autodeploy.runtime.model_runner import CpuModelRunner


def engine_of(llm: LLM) -> Engine:
    assert llm.engine_client.engine is not None
    return llm.engine_client.engine


def kernel_seconds(llm: LLM) -> Any:
    """The time spent in each kind of kernel so far, as a `Counter`."""
    runner = engine_of(llm).runner
    assert isinstance(runner, CpuModelRunner)
    totals: Any = Counter()
    for executor in runner.executors:
        totals.update(executor.kernel_seconds())
    return totals
