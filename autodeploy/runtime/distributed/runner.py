"""The model runner of rank 0, which has the other ranks run their share of each step."""

import weakref

from autodeploy.core.step import StepOutputs
from autodeploy.core.step_inputs import StepInputs
from autodeploy.runtime.distributed.group import TensorParallelGroup
from autodeploy.runtime.distributed.lockstep import Leader, StepMessage
from autodeploy.runtime.model_runner import DrafterSeconds, ModelRunner


class TensorParallelRunner(ModelRunner):
    """Wraps this rank's runner. Steps cannot be interrupted, since the other ranks would be left in the middle.

    `forward_inputs` and `commit_inputs` name the arguments of their two graphs. The second is empty without trees.
    """

    def __init__(
        self, local: ModelRunner, ranks: TensorParallelGroup, forward_inputs: list[str], commit_inputs: list[str]
    ) -> None:
        self.local = local
        self.leader = Leader(ranks)
        self.row_buckets = local.row_buckets
        self._ranks = ranks
        self._forward_inputs = forward_inputs
        self._commit_inputs = commit_inputs
        self._commit: dict[str, object] = {}  # The last step's, which travels with the next.
        self._close = weakref.finalize(self, self.leader.close)

    def execute(self, inputs: StepInputs) -> StepOutputs:
        return self.local.unpad(self.run(self.local.pad(inputs)), inputs)

    def run(self, padded: StepInputs) -> StepOutputs:
        # Ranks that this one has started share its cores.
        threads = max(self.num_threads // self._ranks.size, 1) if self._ranks.is_spawned else None
        self.local.num_threads = threads or self.num_threads
        arrays = padded.named()
        forward = {name: arrays[name] for name in self._forward_inputs}
        with self.leader.stepping(StepMessage(self._commit, forward, threads, self.local.graph_key(padded))):
            outputs = self.local.run(padded)
        arrays["paths"] = outputs.accepted.paths
        self._commit = {name: arrays[name].copy() for name in self._commit_inputs}
        self.num_captures = self.local.num_captures
        return outputs

    def drafter_seconds(self) -> DrafterSeconds:
        return self.local.drafter_seconds()

    def check_health(self) -> None:
        self._ranks.check()

    def close(self) -> None:
        self._close()
