"""Teaches a model to answer in short words, by GRPO on exact rollouts: python -m examples.grpo"""

import re
from collections.abc import Callable
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig

from autodeploy.trl import GRPOTrainer

THINGS = "a river", "a violin", "an owl", "a volcano", "a library", "a bicycle", "a comet", "a desert"
QUESTIONS = "What is {}?", "Describe {}.", "Tell me about {}.", "Explain what {} is."


def short_words(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """The share of each answer's words that have at most four letters."""
    answers = [re.findall(r"\w+", message["content"]) for [message] in completions]
    return [sum(len(word) <= 4 for word in words) / max(len(words), 1) for words in answers]


def make_trainer(
    model: Any, speculative_config: Any = "auto", reward: Callable[..., list[float]] = short_words, **settings: Any
) -> GRPOTrainer:
    chats = [[{"role": "user", "content": question.format(thing)}] for thing in THINGS for question in QUESTIONS]
    config = {
        "output_dir": "grpo-run",
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_max_model_length": 128,
        "max_completion_length": 32,
        "num_generations": 8,
        "per_device_train_batch_size": 16,
        "max_steps": 20,
        "learning_rate": 5e-5,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,
        "activation_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
    }
    return GRPOTrainer(
        model,
        reward_funcs=reward,
        args=GRPOConfig(**config | settings),
        train_dataset=Dataset.from_dict({"prompt": chats}),
        engine_options={"speculative_config": speculative_config},
    )


if __name__ == "__main__":
    make_trainer("HuggingFaceTB/SmolLM2-135M-Instruct").train()
