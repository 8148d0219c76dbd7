"""The prompts that checks run when the user brings none. They ask for long answers, of several kinds."""

from typing import Any

from autodeploy.check.deployment import Deployment
from autodeploy.text.prompts import split_prompts

_NOTICE = (
    "The town library will close for repairs from the third of March until the end of April. The roof above the "
    "reading room has leaked since the autumn storms, and the heating is forty years old. While the work goes on, a "
    "van with about two thousand books will stop in the market square on Tuesdays and Saturdays, from nine until two. "
    "Books that are due during the closure may be kept without a fine. The children's story hour moves to the school "
    "hall, and the computers move to the council office, where they must be booked a day ahead. The repairs will cost "
    "more than was planned, because the builders found rot in two beams. The council has agreed to pay the difference, "
    "but has put off the new cycle path for a year. The library hopes to reopen with longer hours on Thursdays."
)
_FUNCTION = (
    "def merge(left, right):\n    result = []\n    while left and right:\n        if left[0] <= right[0]:\n"
    "            result.append(left.pop(0))\n        else:\n            result.append(right.pop(0))\n"
    "    return result + left + right"
)
_QUESTIONS = (
    "Explain how a refrigerator keeps food cold.",
    f"Summarise this notice for someone who has not read it.\n\n{_NOTICE}",
    "Write a Python function that counts the words in a text file, and explain it.",
    "A baker makes 14 trays of 12 rolls and sells all but 23. How many does she sell? Show each step.",
    "Write a short story about a lighthouse keeper who receives a letter.",
    f"What does this function do, and how could it be made faster?\n\n{_FUNCTION}",
    "What are the main differences between a virus and a bacterium?",
    "Write an email that asks a colleague to move next week's meeting.",
    f"{_NOTICE}\n\nI borrow books every week and use the computers. What should I do in March, and why?",
    "Plan three days of simple dinners for two people.",
    "Why did people build canals before there were railways?",
    "A train covers 180 km in 2 hours, then 120 km in 2 more. Work out its average speed, step by step.",
    "Give advice to someone who is about to run their first long race.",
    "Describe the water cycle to a child of ten.",
    "Compare renting a home with buying one.",
    "List the steps for changing a bicycle tyre.",
)


def default_prompts(deployment: Deployment) -> list[list[int]]:
    """Cut to leave half of a short context for the answer. A model without a tokenizer gets random ids."""
    if deployment.tokenizer is None:
        prompts = [deployment.random_ids(5 + 7 * index, index) for index in range(len(_QUESTIONS))]
    else:
        encoder = deployment.encoder.unlimited()
        prompts = [encoder.encode_question(question).token_ids for question in _QUESTIONS]
    context = min(deployment.max_seq_len, deployment.config.kv_cache_config.max_tokens or deployment.max_seq_len)
    return [prompt[-max(context // 2, 1) :] for prompt in prompts]


def encoded_prompts(deployment: Deployment, prompts: Any) -> list[list[int]]:
    """The user's, as `LLM.generate` takes them."""
    if not (each := split_prompts(prompts)):
        raise ValueError("prompts is empty: give at least one, or None for the built-in ones")
    return [deployment.encoder.encode(prompt).token_ids for prompt in each]
