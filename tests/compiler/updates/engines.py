"""What the tests of updates compare."""

import torch
from safetensors.torch import load_file

from autodeploy import LLM, SamplingParams
from tests.models import outcome, random_prompts, save_edited

PROMPTS = random_prompts(3, 18, 40)  # Each fills a page, so a stale prefix cache would show.
PARAMS = [
    SamplingParams(
        max_tokens=12, logprobs=2, temperature=0.7 * n, seed=n, ignore_eos=True, detokenize=False, trace=True
    )
    for n in range(3)
]


def engine(model, head=None, **options):
    """`head` is a drafter's folder, or its options."""
    if head is not None:
        fields = head if isinstance(head, dict) else {"model": head}
        options["speculative_config"] = {"max_draft_len": 3, "suffix_drafts": False, **fields}
    return LLM(model, transforms={"check": False}, **options)


def answers(llm):
    return list(map(outcome, llm.generate(PROMPTS, PARAMS)))


def answers_and_drafts(llm):
    results = llm.generate(PROMPTS, PARAMS)
    assert sum(result.metrics.accepted for result in results) > 0
    return list(map(outcome, results)), [[step.tokens for step in result.trace] for result in results]


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def save_trained(source, folder, picks=lambda name: True):
    """A copy in which each tensor that is picked has moved by a fifth of its spread."""

    def train(tensors):
        generator = torch.Generator().manual_seed(3)
        for name, tensor in sorted(tensors.items()):
            if tensor.is_floating_point() and picks(name):
                noise = torch.randn(tensor.shape, generator=generator) * tensor.float().std(
                    -1, correction=0, keepdim=True
                )
                tensors[name] = (tensor + 0.2 * noise).to(tensor.dtype)

    return save_edited(source, folder, train)
