"""Greedy and seeded answers of the test models: `python -m tests.release.tokens` prints them as they were pinned."""

import json
import tempfile
from pathlib import Path

from autodeploy import LLM, SamplingParams
from tests.end_to_end.architectures.tiny import tiny_of
from tests.models import MEDIUM, SMALL, random_prompts

TINY_MODELS = ["llama", "mistral", "gemma3_text", "gpt_oss", "llama4_text", "deepseek_v3"]
REAL_MODELS = [SMALL, MEDIUM]
SAMPLING = [
    {},
    {"temperature": 0.8, "seed": 1},
    {"temperature": 1.2, "seed": 2**40, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2, "n": 2},
]


def answers(name, folder, **options):
    """The results for a tiny model, which is saved in `folder`, or for a real one."""
    if name in REAL_MODELS:
        model, prompts = name, ["The three primary colours are", "def fibonacci(n):\n", "Once upon a time"]
    else:
        tiny_of(name).save_pretrained(folder)
        model, prompts = folder, random_prompts(3, 20, 40)
    params = [SamplingParams(max_tokens=32, ignore_eos=True, logprobs=1, **fields) for fields in SAMPLING]
    with LLM(model, **options) as llm:
        return llm.generate(prompts, params)


def token_ids(results):
    return [" ".join(map(str, output.token_ids)) for result in results for output in result.outputs]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        pinned = {name: token_ids(answers(name, Path(root) / name)) for name in (*TINY_MODELS, *REAL_MODELS)}
    print(json.dumps(pinned, indent=1))
