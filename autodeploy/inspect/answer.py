"""A greedy answer to a prompt, with the tree that each of its steps verified."""

from dataclasses import dataclass

from autodeploy.core.sampling import SamplingParams
from autodeploy.llm import LLM


@dataclass(frozen=True)
class TreeNode:
    token: int
    text: str
    parent: int
    accepted: bool
    sources: dict[str, float]


@dataclass(frozen=True)
class Answer:
    prompt: str
    text: str
    token_ids: list[int]
    steps: int
    trees: list[list[TreeNode]]


def answer(llm: LLM, prompt: list[int], max_tokens: int) -> Answer:
    [result] = llm.generate(prompt, SamplingParams(max_tokens=max_tokens, temperature=0, trace=True))
    decode = llm.get_tokenizer().decode
    trees = [
        [
            TreeNode(token, decode([token]), parent, node in entry.accepted, sources)
            for node, (token, parent, sources) in enumerate(
                zip(entry.tokens, entry.parents, entry.sources, strict=True)
            )
        ]
        for entry in result.trace or ()
    ]
    [output] = result.outputs
    return Answer(decode(prompt), output.text, output.token_ids, result.metrics.steps, trees)
