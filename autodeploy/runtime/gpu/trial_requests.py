"""Makes real steps for the start-up check, by running two short requests through an engine of their own."""

import random
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from autodeploy.core.interfaces import Drafter
from autodeploy.core.kv_cache_spec import CacheSpec, StateSpec
from autodeploy.core.sampling import SamplingParams
from autodeploy.core.speculative import SpeculativeConfig
from autodeploy.core.step import StepOutputs
from autodeploy.core.step_inputs import StepInputs
from autodeploy.runtime import request
from autodeploy.runtime.cache.manager import KVCacheManager
from autodeploy.runtime.cache.pool import PagePool
from autodeploy.runtime.engine import Engine
from autodeploy.runtime.gpu.step_shapes import StepLimits
from autodeploy.runtime.model_runner import DrafterSeconds, ModelRunner
from autodeploy.runtime.scheduler import Scheduler
from autodeploy.runtime.spec_decode.drafter_scheduler import DrafterScheduler
from autodeploy.runtime.spec_decode.manager import SpecDecodeManager

NUM_RANKED = 8
PROMPT_LENGTH = 72  # Beyond 64 rows, a library's products come between our kernels.
_STEPS = 3  # A prefill, a tree, and a step that reads what that has committed.


class _Forwarding(ModelRunner):
    """An engine gives an error to its requests alone, so this keeps it."""

    def __init__(self, run_step: Callable[[StepInputs], StepOutputs]) -> None:
        self.error: BaseException | None = None
        self._run_step = run_step

    def run(self, padded: StepInputs) -> StepOutputs:
        try:
            return self._run_step(padded)
        except BaseException as error:
            self.error = error
            raise

    def drafter_seconds(self) -> DrafterSeconds:
        return DrafterSeconds()


class TrialRequests(NamedTuple):
    """The two have the same shapes and other tokens, so a kernel that reads too early finds the other's values."""

    specs: Sequence[CacheSpec]
    drafter: Drafter | None
    limits: StepLimits
    page_size: int
    vocab_size: int
    max_slots: int  # For a sequence and its drafts.
    rope_switches: Collection[int]

    def page_counts(self) -> dict[str, int]:
        """What the caches must hold."""
        num_slots = self._max_length + self.limits.max_tree_size
        if self.drafter:
            num_slots += self.drafter.spare_nodes + self.drafter.num_lookahead_slots
        num_pages = -(-num_slots // self.page_size)
        return {spec.name: 1 if isinstance(spec, StateSpec) else num_pages for spec in self.specs}

    def run(self, run_step: Callable[[StepInputs], StepOutputs]) -> None:
        """The inputs that `run_step` is given last only until it returns."""
        runner = _Forwarding(run_step)
        params = SamplingParams(temperature=1, top_p=0.9, logprobs=min(NUM_RANKED, self.vocab_size))
        length = max(self._max_length - self._answer_length, 1)
        for seed in range(2):
            prompt = random.Random(seed).choices(range(self.vocab_size), k=length)
            engine = self._engine(runner)
            engine.add([request.Sequence(request.Request(prompt, params, self._max_length, {}, seed, lambda _: None))])
            for _ in range(_STEPS):
                engine.step()
                if error := runner.error or engine.fault:
                    raise error

    @property
    def _answer_length(self) -> int:
        return _STEPS * (1 + self.limits.depth)

    @property
    def _max_length(self) -> int:
        wanted = min(PROMPT_LENGTH, self.limits.max_rows) + self._answer_length
        return min(wanted, self.max_slots - (self.drafter.spare_nodes if self.drafter else 0))

    def _engine(self, runner: ModelRunner) -> Engine:
        page_counts = self.page_counts()
        pools = {spec: PagePool(page_counts[spec.name]) for spec in self.specs}
        shift = self.drafter.token_shift if self.drafter else 0
        kv_cache = KVCacheManager(pools, self.page_size, enable_prefix_caching=False, draft_token_shift=shift)
        max_rows = self.limits.max_rows
        spec_decode = None
        if self.drafter:  # A planner might choose not to draft, so the depth is fixed.
            depth = self.limits.depth
            fixed = SpeculativeConfig(speculative_model="trial", max_draft_len=depth, draft_len_schedule={1: depth})
            drafting = DrafterScheduler(self.drafter, kv_cache, max_rows, may_pause=False)
            spec_decode = SpecDecodeManager(fixed, drafting, kv_cache, runner, self.vocab_size)
        scheduler = Scheduler(
            kv_cache, spec_decode, max_batch_size=1, max_num_tokens=max_rows, rope_switches=self.rope_switches
        )
        return Engine(runner, scheduler, self.vocab_size)
