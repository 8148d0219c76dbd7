"""What a model must do to count as working."""

import torch

from autodeploy import LLM, SamplingParams
from tests.models import eager_logits, engine_logprobs, outcome, random_prompts, solo, speculative

TREE = {"use_dynamic_tree": True, "dynamic_tree_max_topK": 2, "max_total_draft_tokens": 6}
PARAMS = SamplingParams(max_tokens=14, logprobs=2, ignore_eos=True)
PROMPTS = random_prompts(4, 5, 40)


def assert_equals_transformers(folder, model, **options):
    """Over 60 positions, in chunks. Log-probabilities are logits up to a constant."""
    [prompt] = random_prompts(1, 40, 40)
    with LLM(folder, dtype="float32", max_num_tokens=23, **options) as llm:
        ids, logprobs = engine_logprobs(llm, prompt, 20)
    torch.testing.assert_close(logprobs, eager_logits(model, prompt, ids).log_softmax(1), atol=1e-4, rtol=0)


def assert_speculation_is_exact(folder):
    """The model drafts trees for itself, in a batch."""
    with LLM(folder) as plain, speculative(folder, folder, 3, TREE | {"quantization": None}, max_num_tokens=29) as llm:
        results = llm.generate(PROMPTS, PARAMS)
        assert list(map(outcome, results)) == solo(plain, PROMPTS, PARAMS), "speculation changed the output"
    assert sum(result.metrics.accepted for result in results) > 15, "too few drafts were accepted"
