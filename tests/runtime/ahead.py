"""Has a CPU engine schedule as a GPU's does: each step starts before the one before it is committed."""

import copy

import numpy as np

from autodeploy.core.step import Logprobs
from autodeploy.runtime.model_runner import StartedStep, follow_on
from tests.models import engine_of


def _without_padding(step):
    """A CPU's kernels take none. Returns the number of nodes."""
    rows, nodes = step.spans[:, 1].sum(), np.count_nonzero(step.nodes[:, 0] >= 0)
    for name in ("logit_rows", "logprob_counts"):
        setattr(step, name, np.delete(getattr(step, name), range(nodes, len(step.nodes))))
    step.tokens, step.positions, step.rope_lengths = step.tokens[:rows], step.positions[:rows], step.rope_lengths[:rows]
    step.nodes, step.node_paths = step.nodes[:nodes], step.node_paths[:nodes]
    return nodes


def run_ahead(llm):
    """Returns a list that receives, for each step, whether the step before had yet to be read."""
    runner, overlapped = engine_of(llm).runner, []
    last = {"outputs": None, "is_read": True}

    def start(inputs):
        overlapped.append(not last["is_read"])
        step, mine = copy.deepcopy(inputs), {"is_read": False}
        if step.follows is not None:
            follow_on(step, last["outputs"])
        nodes = _without_padding(step)

        def run():
            nonlocal last
            step.masks = inputs.masks
            outputs = runner.execute(step)
            logprobs = (np.insert(x, [nodes] * (len(inputs.nodes) - nodes), 0, axis=0) for x in outputs.logprobs)
            mine["outputs"] = outputs._replace(logprobs=Logprobs(*logprobs))
            last = mine

        def wait():
            mine["is_read"] = True
            return mine["outputs"]

        if not len(inputs.masks):
            run()
        return StartedStep(wait, run)

    runner.runs_ahead, runner.start = True, start
    return overlapped
