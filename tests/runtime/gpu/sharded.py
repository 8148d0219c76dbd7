"""Under torchrun: two emulated GPUs share a model, and must give the tokens of one CPU."""

import sys

from autodeploy import LLM, SamplingParams
from tests.runtime.gpu.emulation import emulated
from tests.runtime.gpu.engine_checks import TREE, on_gpu

if __name__ == "__main__":
    target, prompt, params = sys.argv[1], [1, 2, 3], SamplingParams(max_tokens=10)
    with emulated(), on_gpu(target, {"model": target, **TREE}, world_size=2, max_num_tokens=8) as llm:
        [result] = llm.generate(prompt, params)
    assert result.outputs[0].token_ids == LLM(target, dtype="float32").generate(prompt, params)[0].outputs[0].token_ids
    assert result.metrics.accepted > 2
