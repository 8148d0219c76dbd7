"""What a model must do to count as working."""

import torch
import transformers

from autodeploy import LLM, SamplingParams
from autodeploy.factories.target import state_tracing
from tests.models import eager_logits, engine_logprobs, outcome, random_prompts, solo, speculative

TREE = {"use_dynamic_tree": True, "dynamic_tree_max_topK": 2, "max_total_draft_tokens": 6}
PARAMS = SamplingParams(max_tokens=14, logprobs=2, ignore_eos=True)
PROMPTS = random_prompts(4, 5, 40)


@torch.no_grad()
def decoded_logits(model, prompt, generated):
    """As `eager_logits`, on the one-token path. A hybrid's chunked path differs from it by more than the tolerance."""
    tokens = torch.tensor([prompt + generated[:-1]])
    cache = transformers.DynamicCache(config=model.config)
    rows = [
        model(input_ids=token, position_ids=torch.tensor([[position]]), cache=cache, use_cache=True).logits[0]
        for position, token in enumerate(tokens.split(1, 1))
    ]
    return torch.cat(rows[len(prompt) - 1 :])


def assert_equals_transformers(folder, model, **options):
    """Over 60 positions, in chunks. Log-probabilities are logits up to a constant."""
    [prompt] = random_prompts(1, 40, 40)
    with LLM(folder, dtype="float32", max_num_tokens=23, **options) as llm:
        ids, logprobs = engine_logprobs(llm, prompt, 20)
    limits = {tuple(module.time_step_limit) for module in model.modules() if hasattr(module, "time_step_limit")}
    is_limited = bool(limits - {(0, torch.inf)})  # Transformers' one-token path leaves the limit out.
    reference = decoded_logits if state_tracing.has_states(model) and not is_limited else eager_logits
    torch.testing.assert_close(logprobs, reference(model, prompt, ids).log_softmax(1), atol=1e-4, rtol=0)


def assert_speculation_is_exact(folder):
    """The model drafts trees for itself, in a batch."""
    with LLM(folder) as plain, speculative(folder, folder, 3, TREE | {"quantization": None}, max_num_tokens=29) as llm:
        results = llm.generate(PROMPTS, PARAMS)
        assert list(map(outcome, results)) == solo(plain, PROMPTS, PARAMS), "speculation changed the output"
    assert sum(result.metrics.accepted for result in results) > 15, "too few drafts were accepted"
